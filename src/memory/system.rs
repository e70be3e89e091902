//! What the system says of its memory, in bytes.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tokenmill_core::os;

/// What this process holds now, or 0 if that is unknown.
pub(super) fn resident() -> u64 {
    let (mut system, Ok(pid)) = (System::new(), sysinfo::get_current_pid()) else { return 0 };
    let kind = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kind);
    system.process(pid).map_or(0, |process| process.memory())
}

/// How much more it can take without swapping or being killed.
pub(crate) fn available() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    os::usable_memory(system.available_memory(), system.total_memory())
}
