//! What the system says of its memory, in bytes.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokenmill_core::{os, physical_footprint};

/// The memory that this process holds, or 0 if that is unknown.
pub(super) fn resident() -> u64 {
    physical_footprint().unwrap_or_else(resident_set_size)
}

fn resident_set_size() -> u64 {
    let Ok(pid) = sysinfo::get_current_pid() else { return 0 };
    let mut system = System::new();
    let kind = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kind);
    system.process(pid).map_or(0, |process| process.memory())
}

/// How much more it can take without swapping or being killed.
pub(super) fn available() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    os::usable_memory(system.available_memory(), system.total_memory(), resident())
}
