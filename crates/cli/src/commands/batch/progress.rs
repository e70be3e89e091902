//! Reports a job's progress, its time left, and its failed lines on stderr.

use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, ProgressBar};
use tokenmill_core::ensure;

use super::record::RecordKind;
use crate::{
    failure::Outcome,
    output::{self, note},
};

/// Without a terminal, progress is printed as lines. The interval between them doubles, within these bounds.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// How many errors of each code are printed. The rest are only in the output.
const SHOWN_ERRORS: usize = 5;

/// How many lines a job has of each kind, when a run starts.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub pending: u64,
    pub answered: u64,
    pub rejected: u64,
}

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    /// When the next progress line is due, measured from `started`.
    due: Duration,
    /// The number of lines that this run has to answer.
    total: u64,
    /// How many of those are done.
    done: u64,
    /// The lines of a batch end together, so the rate means little until this many are done.
    first_batch: u64,
    /// These three count the records of earlier runs too.
    answered: u64,
    rejected: u64,
    failed: u64,
    /// The code of each error that has been printed.
    shown: Vec<Option<&'static str>>,
}

impl Progress {
    pub fn start(Counts { pending: total, answered, rejected }: Counts, parallel: usize) -> Self {
        let earlier = answered + rejected;
        if earlier > 0 {
            note!("Found {earlier} of {} done, with {total} left.", counted(earlier + total, "line"));
        }
        let bar = output::bar(earlier + total, "[{wide_bar}] {pos}/{len} lines{msg}").with_position(earlier);
        bar.tick();
        Self {
            bar,
            started: Instant::now(),
            due: Duration::ZERO,
            total,
            done: 0,
            first_batch: total.div_ceil(2).min(parallel as u64),
            answered,
            rejected,
            failed: 0,
            shown: Vec::new(),
        }
    }

    /// Counts a line of the input. `error` has the code and the message of its error.
    pub fn count(&mut self, line: u64, kind: RecordKind, error: Option<(Option<&'static str>, &str)>) {
        self.done += 1;
        match kind {
            RecordKind::Answer => self.answered += 1,
            RecordKind::ClientError => self.rejected += 1,
            RecordKind::ServerError => self.failed += 1,
        }
        if let Some((code, message)) = error
            && self.shown.iter().filter(|&&shown| shown == code).count() < SHOWN_ERRORS
        {
            self.shown.push(code);
            let message: String = message.replace('\n', " ").chars().take(500).collect();
            self.bar.suspend(|| note!("warning: line {line}: {message}"));
        }
        self.bar.inc(1);
        if self.done >= self.first_batch {
            self.estimate();
        }
    }

    fn estimate(&mut self) {
        let elapsed = self.started.elapsed();
        let estimate = rate_and_eta(self.done, self.total - self.done, elapsed);
        if !self.bar.is_hidden() {
            self.bar.set_message(estimate);
        } else if elapsed >= self.due {
            note!("{}/{} lines{estimate}", self.bar.position(), self.bar.length().unwrap_or_default());
            self.due = elapsed + elapsed.clamp(MIN_INTERVAL, MAX_INTERVAL);
        }
    }

    /// Prints the totals. Invalid lines do not fail the job, since running it again would not help, unless no line at all
    /// was answered.
    pub fn finish(self, output: &str) -> Outcome {
        self.bar.finish_and_clear();
        let answers = counted(self.answered, "answer");
        let errors = counted(self.rejected + self.failed, "error");
        note!("Done in {:.1} s: {output} has {answers} and {errors}.", self.started.elapsed().as_secs_f64());
        let failed = counted(self.failed, "line");
        ensure!(self.failed == 0, Runtime, "the model failed on {failed}; the same command tries those again");
        let has_only_errors = self.answered == 0 && self.rejected > 0;
        ensure!(!has_only_errors, Runtime, "no line was answered; the errors in {output} say what to mend");
        Ok(())
    }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn rate_and_eta(done: u64, rest: u64, elapsed: Duration) -> String {
    let rate = done as f64 / elapsed.as_secs_f64();
    let left = Duration::try_from_secs_f64((rest as f64 / rate).ceil()).unwrap_or_default();
    let (rate, unit) = if rate < 1.0 { (60.0 * rate, "minute") } else { (rate, "second") };
    format!(", {rate:.1} a {unit}, {} left", FormattedDuration(left))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_rate() {
        assert_eq!(rate_and_eta(50, 450, Duration::from_secs(10)), ", 5.0 a second, 00:01:30 left");
        assert_eq!(rate_and_eta(2, 150, Duration::from_secs(64)), ", 1.9 a minute, 01:20:00 left");
    }
}
