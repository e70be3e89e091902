//! `madvise` hints for mapped memory, and queries for used and available memory. All sizes are in bytes.

use std::{fs, ops::Range, path::Path};

use memmap2::{Mmap, MmapMut};

/// Asks the system to read part of a mapped file ahead into the page cache.
#[cfg_attr(not(unix), allow(unused_variables))]
pub(crate) fn prefetch(mapping: &Mmap, range: Range<usize>) {
    #[cfg(unix)]
    {
        // Linux reads no more than its read-ahead limit for one piece of advice, and this is the usual limit.
        const PIECE: usize = 128 << 10;
        for start in range.clone().step_by(PIECE) {
            let _ = mapping.advise_range(memmap2::Advice::WillNeed, start, PIECE.min(range.end - start));
        }
    }
}

/// Asks for huge pages, which fault in faster and cause fewer TLB misses. Only Linux takes this hint.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn prefer_huge_pages(mapping: &MmapMut) {
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
}

/// The peak resident memory of this process. Only Linux reports it.
pub fn peak_memory() -> Option<u64> {
    field(&fs::read_to_string("/proc/self/status").ok()?, "VmHWM:").map(|kibibytes| kibibytes << 10)
}

/// How much more memory this process can use, within its cgroup limits. `available` and `total` are the system's
/// figures, and `available` is 0 if it is unknown. `held` is what the process has already.
pub fn usable_memory(available: u64, total: u64, held: u64) -> u64 {
    let free = free_memory(std::env::consts::OS, available, total, held);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    room_in_groups(Path::new("/sys/fs/cgroup"), &groups).map_or(free, |room| room.min(free))
}

fn free_memory(os: &str, available: u64, total: u64, held: u64) -> u64 {
    // Other systems than Linux make room by compressing idle programs, and do not count that.
    let compressible = total / 3 * 2;
    match os {
        _ if available == 0 => u64::MAX,
        "linux" => available,
        // Its figure includes the pages that are in use, and so the weights that are loaded already.
        "macos" => available.max(compressible).saturating_sub(held),
        _ => available.max(compressible.saturating_sub(held)),
    }
}

/// The least free memory in any cgroup (v1 or v2) that the process belongs to. The page cache counts as free, since it
/// can be reclaimed.
fn room_in_groups(mount: &Path, groups: &str) -> Option<u64> {
    let rooms = groups.lines().filter_map(|line| {
        let (_id, rest) = line.split_once(':')?;
        let (controllers, path) = rest.split_once(':')?;
        let (root, files) = match controllers {
            "" => (mount.to_owned(), &CGROUP_V2),
            _ if controllers.split(',').any(|name| name == "memory") => (mount.join("memory"), &CGROUP_V1),
            _ => return None,
        };
        // A container may see its own group as the root, under the name that the host gives it.
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        ancestors.filter_map(|group| files.room(&root.join(group))).min()
    });
    rooms.min()
}

/// The names under which one version of cgroups reports memory.
struct CgroupFiles {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The fields of `memory.stat` that count the page cache.
    page_cache: [&'static str; 2],
}

const CGROUP_V1: CgroupFiles = CgroupFiles {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    page_cache: ["total_active_file", "total_inactive_file"],
};

const CGROUP_V2: CgroupFiles = CgroupFiles {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    page_cache: ["active_file", "inactive_file"],
};

impl CgroupFiles {
    /// The free memory of the cgroup in `folder`, if it has a limit.
    fn room(&self, folder: &Path) -> Option<u64> {
        let read = |file: &str| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let number = |file: &str| read(file).trim().parse::<u64>().ok();
        let limit = self.limits.iter().copied().filter_map(number).min()?;
        let statistics = read("memory.stat");
        let page_cache = self.page_cache.iter().filter_map(|name| field(&statistics, name)).sum();
        let used = number(self.usage).unwrap_or(0).saturating_sub(page_cache);
        Some(limit.saturating_sub(used))
    }
}

/// The number that follows `name` on the line that starts with it.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&first| first == name).and(words.next()))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_the_process_holds_is_not_free_as_well() {
        assert_eq!(free_memory("macos", 20, 24, 9), 11);
        assert_eq!(free_memory("macos", 10, 24, 9), 7);
        assert_eq!(free_memory("windows", 5, 24, 9), 7);
        assert_eq!(free_memory("linux", 5, 24, 9), 5);
    }

    #[test]
    fn the_tightest_group_counts_and_cached_files_do_not() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 300\ninactive_file 500\nactive_file 100\n"),
            ("pod/job/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.usage_in_bytes", "200\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ] {
            fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            fs::write(mount.path().join(file), text).unwrap();
        }
        let rooms = ["0::/pod/job\n", "4:cpu:/a\n3:memory:/docker/a\n0::/\n", "0::/\n"];
        assert_eq!(rooms.map(|groups| room_in_groups(mount.path(), groups)), [Some(700), Some(350), None]);
    }
}
