//! The doctor's findings, as a Markdown table or as JSON.
//!
//! Each row of the table is printed as soon as it is known, so that it shows how far a run got if a driver crashes it.

use std::time::Instant;

use serde_json::{Value, json};

use crate::{
    failure::{Failure, Outcome},
    output,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// A fact or a measurement, which cannot be right or wrong.
    Info,
    Ok,
    Skipped,
    /// A result differs from the reference.
    Wrong,
    /// A check ended in an error.
    Failed,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Ok => "ok",
            Self::Skipped => "skipped",
            Self::Wrong => "wrong",
            Self::Failed => "failed",
        }
    }
}

/// One row of the table.
pub struct Finding {
    area: &'static str,
    subject: String,
    pub status: Status,
    pub text: String,
    /// An object with the numbers in `text`, for the JSON.
    figures: Value,
}

impl Finding {
    pub fn new(area: &'static str, subject: impl Into<String>, status: Status, text: impl Into<String>) -> Self {
        Self { area, subject: subject.into(), status, text: text.into(), figures: json!({}) }
    }

    pub fn failed(area: &'static str, subject: impl Into<String>, cause: &tokenmill::Error) -> Self {
        Self::new(area, subject, Status::Failed, tokenmill_server::flags::message_with_flags(cause))
    }

    pub fn with(self, figures: Value) -> Self {
        Self { figures, ..self }
    }

    fn to_json(&self) -> Value {
        let Self { area, subject, status, text, figures } = self;
        let mut json = json!({"area": area, "subject": subject, "status": status.name(), "text": text});
        for (name, figure) in figures.as_object().into_iter().flatten() {
            json[name] = figure.clone();
        }
        json
    }
}

pub struct Report {
    is_json: bool,
    started: Instant,
    findings: Vec<Finding>,
}

impl Report {
    pub fn start(is_json: bool) -> Outcome<Self> {
        if !is_json {
            print_row(["Area", "Subject", "Status", "Finding"])?;
            print_row(["------", &"-".repeat(SUBJECT_WIDTH), "-------", "-------"])?;
        }
        Ok(Self { is_json, started: Instant::now(), findings: Vec::new() })
    }

    /// When the run began.
    #[cfg(feature = "gpu")]
    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn add(&mut self, finding: Finding) -> Outcome {
        if !self.is_json {
            let status = if finding.status == Status::Info { "" } else { finding.status.name() };
            print_row([finding.area, &finding.subject, status, &finding.text])?;
        }
        self.findings.push(finding);
        Ok(())
    }

    /// Fails if any check did.
    pub fn finish(self) -> Outcome {
        let faults =
            self.findings.iter().filter(|finding| matches!(finding.status, Status::Wrong | Status::Failed)).count();
        let seconds = self.started.elapsed().as_secs_f64();
        if self.is_json {
            let findings = Vec::from_iter(self.findings.iter().map(Finding::to_json));
            output::print_line(json!({"ok": faults == 0, "seconds": seconds, "findings": findings}))?;
        } else if faults == 0 {
            output::print_line(format!("\nEvery result was right. This took {seconds:.0} s."))?;
        }
        if faults > 0 {
            output::error(&format!("{faults} of the checks did not pass; please put the whole output in a bug report"));
            return Err(Failure::Reported);
        }
        Ok(())
    }
}

const SUBJECT_WIDTH: usize = 30;

fn print_row(cells: [&str; 4]) -> Outcome {
    // A driver's text may hold either of these, which would break the table.
    let [area, subject, status, text] = cells.map(|cell| cell.replace(['|', '\n'], " "));
    output::print_line(format!("| {area:6} | {subject:SUBJECT_WIDTH$} | {status:7} | {text} |"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wrong_result_or_an_error_fails_the_command() {
        for status in [Status::Info, Status::Ok, Status::Skipped, Status::Wrong, Status::Failed] {
            let mut report = Report { is_json: true, started: Instant::now(), findings: Vec::new() };
            assert!(report.add(Finding::new("cpu", "avx2", status, "")).is_ok());
            let has_failed = matches!(report.finish(), Err(Failure::Reported));
            assert_eq!(has_failed, matches!(status, Status::Wrong | Status::Failed), "{status:?}");
        }
    }
}
