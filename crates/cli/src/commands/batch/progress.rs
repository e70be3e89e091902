//! Says on stderr how far a job has come, how long it has left, and which lines went wrong.

use std::time::{Duration, Instant};

use indicatif::{FormattedDuration, ProgressBar};
use tokenmill_core::ensure;

use super::{
    record::{Kind, Record},
    survey::Survey,
};
use crate::{
    Outcome,
    output::{self, note},
};

/// Without a terminal there are lines in place of a bar. The time between them doubles, from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];

/// So many errors of each code are shown. The others are only in the output.
const SHOWN_ERRORS: usize = 5;

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    /// When the next line is due, from the start.
    due: Duration,
    /// The lines of this run, and those of them that are done.
    tasks: u64,
    done: u64,
    /// The lines of a batch end together, so the rate means little until this many are done.
    first_batch: u64,
    /// Of all runs.
    answered: u64,
    refused: u64,
    failed: u64,
    shown: Vec<Option<&'static str>>,
}

impl Progress {
    pub fn start(survey: &Survey, parallel: usize) -> Self {
        let (tasks, &Survey { answered, refused, .. }) = (survey.tasks.len() as u64, survey);
        let earlier = answered + refused;
        if !survey.stale.is_empty() {
            note!("Removed {}: repeats, or errors to try again.", counted(survey.stale.len() as u64, "record"));
        }
        if earlier > 0 {
            note!("Found {earlier} of {} done, with {tasks} left.", counted(earlier + tasks, "line"));
        }
        let bar = output::bar(earlier + tasks, "[{wide_bar}] {pos}/{len} lines{msg}").with_position(earlier);
        bar.tick();
        let (started, due, first_batch) = (Instant::now(), Duration::ZERO, tasks.div_ceil(2).min(parallel as u64));
        Self { bar, started, due, tasks, done: 0, first_batch, answered, refused, failed: 0, shown: Vec::new() }
    }

    pub fn count(&mut self, record: &Record) {
        self.done += 1;
        *match record.kind() {
            Kind::Answer => &mut self.answered,
            Kind::Refusal => &mut self.refused,
            Kind::Failure => &mut self.failed,
        } += 1;
        if let Some(refusal) = record.refusal()
            && self.shown.iter().filter(|&&code| code == refusal.code).count() < SHOWN_ERRORS
        {
            self.shown.push(refusal.code);
            let message: String = refusal.message.replace('\n', " ").chars().take(500).collect();
            self.bar.suspend(|| note!("warning: line {}: {message}", record.label.line));
        }
        self.bar.inc(1);
        if self.done >= self.first_batch {
            self.estimate();
        }
    }

    fn estimate(&mut self) {
        let elapsed = self.started.elapsed();
        let outlook = outlook(self.done, self.tasks - self.done, elapsed);
        if !self.bar.is_hidden() {
            self.bar.set_message(outlook);
        } else if elapsed >= self.due {
            note!("{}/{} lines{outlook}", self.bar.position(), self.bar.length().unwrap_or_default());
            self.due = elapsed + elapsed.clamp(PAUSES[0], PAUSES[1]);
        }
    }

    /// A line that is at fault does not fail the job, since running it again would not help. A job with no answer at all
    /// has failed, though.
    pub fn finish(self, output: &str) -> Outcome {
        self.bar.finish_and_clear();
        let (answers, errors) = (counted(self.answered, "answer"), counted(self.refused + self.failed, "error"));
        note!("Done in {:.1} s: {output} has {answers} and {errors}.", self.started.elapsed().as_secs_f64());
        let failed = counted(self.failed, "line");
        ensure!(self.failed == 0, Runtime, "the model failed on {failed}; the same command tries those again");
        let has_only_errors = self.answered == 0 && self.refused > 0;
        ensure!(!has_only_errors, Runtime, "no line was answered; the errors in {output} say what to mend");
        Ok(())
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn outlook(done: u64, rest: u64, elapsed: Duration) -> String {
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
        assert_eq!(outlook(50, 450, Duration::from_secs(10)), ", 5.0 a second, 00:01:30 left");
        assert_eq!(outlook(2, 150, Duration::from_secs(64)), ", 1.9 a minute, 01:20:00 left");
    }
}
