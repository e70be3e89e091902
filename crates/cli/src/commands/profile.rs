//! Prints the report of `--profile`, for `run` and `transcribe`.

use std::time::Instant;

use tokenmill::Model;

use crate::output::note;

/// `tokens` is the number of tokens that were computed, if it is known. `arrivals` has the time of each token of the reply.
pub fn show_profile(model: &Model, tokens: Option<usize>, arrivals: &[Instant]) {
    let mut ops = model.profile();
    ops.sort_by_key(|op| std::cmp::Reverse(op.time));
    let total: f64 = ops.iter().map(|op| op.time.as_secs_f64()).sum();
    note!("{:<22}{:>8}{:>12}{:>15}{:>8}", "op", "calls", "total ms", tokens.map_or("", |_| "ms per token"), "share");
    for op in ops {
        let seconds = op.time.as_secs_f64();
        let each = tokens.map_or(String::new(), |tokens| format!("{:.3}", 1e3 * seconds / tokens.max(1) as f64));
        let share = 100.0 * seconds / total.max(f64::MIN_POSITIVE);
        note!("{:<22}{:>8}{:>12.2}{each:>15}{share:>7.1}%", op.name, op.calls, 1e3 * seconds);
    }
    let mut gaps: Vec<_> = arrivals.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort();
    if let (Some(fastest), Some(slowest)) = (gaps.first(), gaps.last()) {
        note!(
            "time per reply token: {:.2?} median, {fastest:.2?} fastest, {slowest:.2?} slowest",
            gaps[gaps.len() / 2]
        );
    }
}
