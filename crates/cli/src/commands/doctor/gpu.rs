//! Checks each GPU adapter with each set of kernels that a model might get, and measures the real ones.

use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use serde_json::json;
use tokenmill::Result;
use tokenmill_cpu::CpuDevice;
use tokenmill_gpu::{Adapter, Features, GpuDevice, Kind, missing_kernel};

use super::{
    checks::{Checks, Tally},
    report::{Finding, Report, Status},
    speed::SpeedModel,
};
use crate::failure::Outcome;

/// A check is left out if it might not end this long after the start of the command. Nearly all of the time goes on
/// compiling shaders, which drivers cache, so a second run gets further.
const DEADLINE: Duration = Duration::from_secs(40);

/// Kernels that are checked at all get so many checks. They are a matmul and attention.
const LEAST_CHECKS: usize = 2;

/// This is so little work for a submission that the checks are cut up as a large model's steps are.
const SUBMISSION_FLOPS: u64 = 4_000_000;

pub fn check_adapters(checks: &Checks, model: &SpeedModel, report: &mut Report) -> Outcome {
    let adapters = Adapter::all();
    if adapters.is_empty() {
        return report.add(Finding::new("gpu", "none", Status::Skipped, "no driver offers a GPU"));
    }
    let mut jobs = Vec::new();
    for (number, adapter) in adapters.iter().enumerate() {
        let Adapter { name, api, driver, kind, free_memory, .. } = adapter;
        let free = free_memory.map_or(String::new(), |bytes| format!(", {} free", HumanBytes(bytes)));
        let text = format!("{name} ({}, {}{free})", kind.name(), format!("{api} {driver}").trim_end());
        let figures =
            json!({"name": name, "api": api, "driver": driver, "kind": kind.name(), "free_bytes": free_memory});
        report.add(Finding::new("gpu", format!("adapter {number}"), Status::Info, text).with(figures))?;
        match adapter.check() {
            Ok(()) => jobs.extend(adapter.candidates().into_iter().map(|features| (number, adapter, features))),
            Err(cause) => {
                let mut finding = Finding::failed("gpu", format!("adapter {number}"), &cause);
                finding.status = Status::Skipped;
                report.add(finding)?;
            }
        }
    }

    for (index, &(number, adapter, features)) in jobs.iter().enumerate() {
        // A software adapter gets a third of a real one's share of the time that is left.
        let shares = |adapter: &Adapter| if adapter.kind == Kind::Software { 1 } else { 3 };
        let all_shares: u32 = jobs[index..].iter().map(|&(_, adapter, _)| shares(adapter)).sum();
        let left = DEADLINE.saturating_sub(report.started().elapsed());
        let subject = format!("{number}: {features}");
        if index > 0 && left.is_zero() {
            report.add(Finding::new("gpu", subject, Status::Skipped, "there was no time; run this again"))?;
            continue;
        }
        let findings = check_kernels(adapter, features, checks, model, left * shares(adapter) / all_shares, &subject);
        for finding in findings.unwrap_or_else(|cause| vec![Finding::failed("gpu", &subject, &cause)]) {
            report.add(finding)?;
        }
    }
    Ok(())
}

fn check_kernels(
    adapter: &Adapter,
    features: Features,
    checks: &Checks,
    model: &SpeedModel,
    time: Duration,
    subject: &str,
) -> Result<Vec<Finding>> {
    let device = GpuDevice::open(adapter, features, CpuDevice::new(None, None)?.threads(), false)?;
    // A software adapter would take minutes to measure, and tell nothing. A real one needs a part of the time for that.
    let is_measured = adapter.kind != Kind::Software;
    let deadline = Instant::now() + if is_measured { time * 3 / 4 } else { time };

    let has_kernels = |plan: &tokenmill_core::Plan| missing_kernel(plan, 0..plan.stages.len()).is_none();
    let possible = Vec::from_iter(checks.0.iter().filter(|check| has_kernels(&check.plan)));
    let mut tally = Tally::default();
    let mut slowest_op = Duration::ZERO;
    for check in &possible {
        let ops = check.plan.ops(0..check.plan.stages.len()).count() as u32;
        let started = Instant::now();
        if tally.count < LEAST_CHECKS || started + slowest_op * ops < deadline {
            tally.check(&device.with_submission_flops(SUBMISSION_FLOPS), check)?;
            slowest_op = slowest_op.max(started.elapsed() / ops);
        }
    }

    let mut findings = vec![tally.finding("gpu", subject, possible.len())];
    if is_measured {
        findings.push(match model.speed_on(&device) {
            Ok(speed) => Finding::new("speed", subject, Status::Info, speed.to_string()).with(speed.to_json()),
            Err(cause) => Finding::failed("speed", subject, &cause),
        });
    }
    Ok(findings)
}
