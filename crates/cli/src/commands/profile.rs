//! Prints the report of `--profile`, for `run`, `transcribe` and `bench`.

use std::time::{Duration, Instant};

use tokenmill::{Model, OpTime};

use crate::output::note;

/// `tokens` is the number of tokens that were computed, if it is known. `arrivals` has the time of each token of the reply.
pub fn show_profile(model: &Model, tokens: Option<usize>, arrivals: &[Instant]) {
    let mut ops = model.profile();
    ops.sort_by_key(|op| std::cmp::Reverse(op.time));
    let total: f64 = ops.iter().map(|op| op.time.as_secs_f64()).sum();
    note!("{:<22}{:>8}{:>12}{:>15}{:>8}", "op", "calls", "total ms", tokens.map_or("", |_| "ms per token"), "share");
    for op in &ops {
        let seconds = op.time.as_secs_f64();
        let each = tokens.map_or(String::new(), |tokens| format!("{:.3}", 1e3 * seconds / tokens.max(1) as f64));
        let share = 100.0 * seconds / total.max(f64::MIN_POSITIVE);
        note!("{:<22}{:>8}{:>12.2}{each:>15}{share:>7.1}%", op.name, op.calls, 1e3 * seconds);
    }
    show_regions(&ops, model.info().threads);
    let mut gaps: Vec<_> = arrivals.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort();
    if let (Some(fastest), Some(slowest)) = (gaps.first(), gaps.last()) {
        note!(
            "time per reply token: {:.2?} median, {fastest:.2?} fastest, {slowest:.2?} slowest",
            gaps[gaps.len() / 2]
        );
    }
}

/// Shows how the CPU's parallel regions were cut into tasks, and the speed-up that this allows on `threads` cores.
fn show_regions(ops: &[OpTime], threads: usize) {
    if ops.iter().all(|op| op.regions.is_empty()) {
        return;
    }
    note!(
        "\n{:<32}{:>8}{:>12}{:>8}{:>12}{:>10}",
        "parallel region",
        "calls",
        "work ms",
        "tasks",
        "longest µs",
        "speed-up"
    );
    let mut serial = Duration::ZERO;
    let mut work = Duration::ZERO;
    let mut least_time = Duration::ZERO;
    for op in ops.iter().filter(|op| op.dispatches == 0) {
        serial += op.time.saturating_sub(op.regions.iter().map(|region| region.elapsed).sum());
        for region in &op.regions {
            let calls = region.regions as f64;
            note!(
                "{:<32}{:>8}{:>12.2}{:>8.0}{:>12.1}{:>10.1}",
                format!("{}: {}", op.name, region.name),
                region.regions,
                1e3 * region.work.as_secs_f64(),
                region.tasks as f64 / calls,
                1e6 * region.longest_task.as_secs_f64() / calls,
                ratio(region.work, region.least_time)
            );
            work += region.work;
            least_time += region.least_time;
        }
    }
    note!("{:<40}{:>12.2}", "outside any region", 1e3 * serial.as_secs_f64());
    let bound = ratio(serial + work, serial + least_time);
    note!("bound on the speed-up with {threads} threads, if memory keeps up: {bound:.1}");
}

fn ratio(time: Duration, other: Duration) -> f64 {
    time.div_duration_f64(other.max(Duration::from_nanos(1)))
}
