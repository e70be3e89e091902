//! Advice on mapped memory, and what the system says of the memory that there is, in bytes.

use std::{fs, ops::Range, path::Path};

use memmap2::{Mmap, MmapMut};

/// Has the system bring part of a file into its own cache.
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

/// Huge pages fault in faster, and spare the TLB. Only Linux takes this advice.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn prefer_huge_pages(mapping: &MmapMut) {
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
}

/// The most that this process has ever held. Only Linux tells.
pub fn peak_memory() -> Option<u64> {
    field(&fs::read_to_string("/proc/self/status").ok()?, "VmHWM:").map(|kibibytes| kibibytes << 10)
}

/// How much more this process can take, of a machine that has `total` and calls `available` free, or 0 if it cannot say.
pub fn usable_memory(available: u64, total: u64) -> u64 {
    let free = match available {
        0 => u64::MAX,
        // Other systems make room by compressing idle programs, and do not count that.
        _ if !cfg!(target_os = "linux") => available.max(total / 3 * 2),
        _ => available,
    };
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    room_in_groups(Path::new("/sys/fs/cgroup"), &groups).map_or(free, |room| room.min(free))
}

/// The least room in any control group that the process is in, of either version. Cached files make way.
fn room_in_groups(mount: &Path, groups: &str) -> Option<u64> {
    let rooms = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limits, usage, prefix): (_, &[&str], _, _) = match controllers {
            "" => (mount.to_owned(), &["memory.max", "memory.high"], "memory.current", ""),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), &["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")
            }
            _ => return None,
        };
        // A container may see its own group as the root, under the name that the host gives it.
        let rooms = Path::new(path.trim_start_matches('/')).ancestors().filter_map(|group| {
            let read = |file: &str| fs::read_to_string(root.join(group).join(file)).unwrap_or_default();
            let number = |file: &str| read(file).trim().parse::<u64>().ok();
            let (limit, statistics) = (limits.iter().copied().filter_map(number).min()?, read("memory.stat"));
            let cached = ["active_file", "inactive_file"].map(|name| field(&statistics, &format!("{prefix}{name}")));
            Some(limit.saturating_sub(number(usage).unwrap_or(0).saturating_sub(cached.iter().flatten().sum())))
        });
        rooms.min()
    });
    rooms.min()
}

/// The number after the first word of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| words.next().filter(|&first| first == name).and(words.next()))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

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
