//! The machine's cores and NUMA nodes: how many threads are worth starting, and where shared memory should lie.
//!
//! Threads are not pinned. The system already gives each busy thread a fast core of its own if it can, and pinned
//! threads could not step aside for another model or program.

use std::{num::NonZero, thread};

/// The physical cores that the process may use, without those that have under half the speed of the fastest.
///
/// A second thread on a core (SMT) finds its vector units busy already. Work stealing makes good use of most efficiency
/// cores, but all the threads would wait for the last task of a very slow one.
pub(crate) fn useful_cores() -> usize {
    // The standard library's figure respects affinity masks and cgroup quotas, but counts SMT siblings.
    let allowed = thread::available_parallelism().map_or(1, NonZero::get);
    allowed.min(system::fast_cores().unwrap_or_else(num_cpus::get_physical))
}

#[cfg(not(sanitized))]
pub(crate) use system::interleave;

#[cfg(target_os = "linux")]
mod system {
    use std::{collections::BTreeSet, fs, ptr, sync::LazyLock};

    /// The most NUMA nodes that Linux supports.
    const MAX_NODES: usize = 1024;
    type NodeMask = [libc::c_ulong; MAX_NODES / libc::c_ulong::BITS as usize];

    /// One logical CPU.
    struct Cpu {
        /// The CPUs of its core, as Linux lists them.
        siblings: String,
        /// Its speed, relative to the others, if Linux reports it.
        capacity: Option<u32>,
    }

    pub fn fast_cores() -> Option<usize> {
        let read = |cpu: usize, file: &str| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}")).ok();
        // The affinity mask may name CPUs that are offline, which have no topology.
        let cpus = allowed("Cpus_allowed_list:")?.into_iter().filter_map(|cpu| {
            let siblings = read(cpu, "topology/thread_siblings_list")?;
            Some(Cpu { siblings, capacity: read(cpu, "cpu_capacity").and_then(|text| text.trim().parse().ok()) })
        });
        count_fast_cores(&Vec::from_iter(cpus))
    }

    fn count_fast_cores(cpus: &[Cpu]) -> Option<usize> {
        let fastest = cpus.iter().map(|cpu| cpu.capacity).max()?.unwrap_or(0);
        let fast = cpus.iter().filter(|cpu| cpu.capacity.is_none_or(|capacity| capacity >= fastest / 2));
        Some(BTreeSet::from_iter(fast.map(|cpu| &cpu.siblings)).len())
    }

    /// The CPUs or the nodes that this thread may use.
    fn allowed(field: &str) -> Option<Vec<usize>> {
        let status = fs::read_to_string("/proc/thread-self/status").ok()?;
        parse_list(status.lines().find_map(|line| line.strip_prefix(field))?)
    }

    /// Reads a list such as `0-3,8`.
    fn parse_list(text: &str) -> Option<Vec<usize>> {
        let mut items = Vec::new();
        for range in text.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            items.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
        }
        Some(items)
    }

    /// Spreads memory that all threads read over the NUMA nodes that they run on, so that every node's bandwidth is
    /// used. It must not have been touched yet. A policy that the user has set, as with `numactl`, is left alone.
    #[cfg_attr(sanitized, allow(dead_code))]
    pub fn interleave(memory: &[u8]) {
        static NODES: LazyLock<Option<Vec<usize>>> = LazyLock::new(nodes_with_our_cpus);
        if let Some(nodes) = NODES.as_ref().filter(|nodes| nodes.len() > 1)
            && policy_of(None) == Some(libc::MPOL_DEFAULT)
        {
            interleave_over(memory, nodes);
        }
    }

    fn nodes_with_our_cpus() -> Option<Vec<usize>> {
        let ours = BTreeSet::from_iter(allowed("Cpus_allowed_list:")?);
        let cpus_of =
            |node| parse_list(&fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).ok()?);
        let mut nodes = allowed("Mems_allowed_list:")?;
        nodes.retain(|&node| cpus_of(node).is_some_and(|cpus| cpus.iter().any(|cpu| ours.contains(cpu))));
        Some(nodes)
    }

    /// The NUMA policy of some memory, or else of this thread.
    fn policy_of(memory: Option<&[u8]>) -> Option<libc::c_int> {
        const MPOL_F_ADDR: usize = 2;
        let (address, flags) = memory.map_or((ptr::null(), 0), |memory| (memory.as_ptr(), MPOL_F_ADDR));
        let mut policy: libc::c_int = 0;
        // SAFETY: the call writes only to `policy`, since it is given no node mask.
        let result = unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, address, flags) };
        (result == 0).then_some(policy)
    }

    /// If the system refuses, as it does in most containers, each page lies near the thread that touches it first.
    fn interleave_over(memory: &[u8], nodes: &[usize]) {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask = NodeMask::default();
        for node in nodes.iter().filter(|&&node| node < MAX_NODES) {
            mask[node / BITS] |= 1 << (node % BITS);
        }
        let mode = libc::MPOL_INTERLEAVE as usize;
        // SAFETY: the call reads one bit fewer than it is told, which is the whole mask. It changes no contents.
        unsafe {
            libc::syscall(libc::SYS_mbind, memory.as_ptr(), memory.len(), mode, &raw const mask, MAX_NODES + 1, 0usize)
        };
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn lists_have_ranges_and_single_items() {
            assert_eq!(parse_list("\t0-2,8,10-11\n"), Some(vec![0, 1, 2, 8, 10, 11]));
            assert_eq!(parse_list("\n"), None);
        }

        #[test]
        fn siblings_and_very_slow_cores_get_no_thread() {
            let count = |cpus: &[(&str, Option<u32>)]| {
                let cpus = cpus.iter().map(|&(siblings, capacity)| Cpu { siblings: siblings.into(), capacity });
                count_fast_cores(&Vec::from_iter(cpus))
            };
            assert_eq!(count(&[("0,4", None), ("1,5", None), ("0,4", None)]), Some(2));
            assert_eq!(count(&[("0", Some(1024)), ("1", Some(700)), ("2", Some(397)), ("3", Some(397))]), Some(2));
            assert_eq!(count(&[("2", Some(397)), ("3", Some(397))]), Some(2));
            assert_eq!(count(&[]), None);
        }

        #[test]
        #[ignore = "needs a kernel that allows NUMA policies"]
        fn interleaving_sets_the_policy_of_the_memory() {
            let memory = memmap2::MmapMut::map_anon(1 << 16).unwrap();
            assert_eq!(policy_of(Some(&memory)), Some(libc::MPOL_DEFAULT));
            interleave_over(&memory, &nodes_with_our_cpus().unwrap());
            assert_eq!(policy_of(Some(&memory)), Some(libc::MPOL_INTERLEAVE));
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    /// All but the efficiency cores, which have about a third of the others' speed.
    #[cfg(target_os = "macos")]
    pub fn fast_cores() -> Option<usize> {
        let number = |name: &str| Some(u32::from_ne_bytes(sysctl(name)?.try_into().ok()?) as usize);
        let mut cores = 0;
        for level in 0..number("hw.nperflevels")? {
            if !sysctl(&format!("hw.perflevel{level}.name"))?.starts_with(b"Efficiency") {
                cores += number(&format!("hw.perflevel{level}.physicalcpu"))?;
            }
        }
        (cores > 0).then_some(cores)
    }

    #[cfg(target_os = "macos")]
    fn sysctl(name: &str) -> Option<Vec<u8>> {
        let name = std::ffi::CString::new(name).ok()?;
        let mut value = vec![0u8; 64];
        let mut len = value.len();
        // SAFETY: the call writes at most `len` bytes to `value`.
        let result = unsafe {
            libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &raw mut len, std::ptr::null_mut(), 0)
        };
        value.truncate(len);
        (result == 0).then_some(value)
    }

    #[cfg(not(target_os = "macos"))]
    pub fn fast_cores() -> Option<usize> {
        None
    }

    pub fn interleave(_: &[u8]) {}
}
