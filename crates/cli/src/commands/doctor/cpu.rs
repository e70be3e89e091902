//! Checks each of the CPU's kernel paths, and measures its memory bandwidth and how it scales with threads.

use serde_json::json;
use tokenmill::Result;
use tokenmill_cpu::CpuDevice;
use tokenmill_synthetic::read_rate;

use super::{
    checks::{Checks, Tally},
    report::{Finding, Report, Status},
    speed::{Speed, SpeedModel},
};
use crate::failure::Outcome;

/// The memory that is read to measure the bandwidth. It is more than the caches of nearly any CPU hold.
const BANDWIDTH_BYTES: usize = 512 << 20;
const BANDWIDTH_ROUNDS: usize = 5;

pub fn check_kernels(checks: &Checks, report: &mut Report) -> Outcome {
    // The first path of those that promise the same bits as each other, with its results.
    let mut first: Option<(&str, Vec<u32>)> = None;
    for name in CpuDevice::kernel_names() {
        let device = CpuDevice::new(Some(name), None)?;
        let tally = match tally(&device, checks) {
            Ok(tally) => tally,
            Err(cause) => {
                report.add(Finding::failed("cpu", name, &cause))?;
                continue;
            }
        };
        let mut finding = tally.finding("cpu", name, checks.0.len());
        if finding.status == Status::Ok && !tally.varying.is_empty() {
            finding.status = Status::Wrong;
            finding.text = format!("the bits depend on the batch for {}", tally.varying.join(", "));
        }
        if finding.status == Status::Ok && device.arithmetic() == "cpu" {
            let (other, bits) = first.get_or_insert_with(|| (name, tally.bits.clone()));
            if *bits != tally.bits {
                finding.status = Status::Wrong;
                finding.text = format!("the bits differ from those of {other}");
            }
        }
        report.add(finding)?;
    }
    Ok(())
}

fn tally(device: &CpuDevice, checks: &Checks) -> Result<Tally> {
    let mut tally = Tally::default();
    checks.0.iter().try_for_each(|check| tally.check(device, check))?;
    Ok(tally)
}

/// Measures the default kernels with 1, 2, 4 and more threads, up to the default number.
pub fn measure(model: &SpeedModel, report: &mut Report) -> Outcome {
    let most = CpuDevice::new(None, None)?.threads();
    let counts = Vec::from_iter((0..).map(|power| 1 << power).take_while(|&threads| threads < most).chain([most]));

    let memory = vec![1_u64; BANDWIDTH_BYTES / size_of::<u64>()];
    let bandwidth = |threads| (0..BANDWIDTH_ROUNDS).map(|_| read_rate(threads, &memory)).fold(0.0, f64::max);
    let [one, all] = [1, most].map(bandwidth);
    drop(memory);
    let text = format!("{:.1} GB/s with one thread, and {:.1} GB/s with {most}", one / 1e9, all / 1e9);
    let figures = json!({"bytes_per_second": all, "one_thread_bytes_per_second": one});
    report.add(Finding::new("speed", "memory bandwidth", Status::Info, text).with(figures))?;

    let mut one_thread: Option<Speed> = None;
    for threads in counts {
        let device = CpuDevice::new(None, Some(threads))?;
        let subject = format!("{}, {threads} thread{}", device.kernels(), if threads > 1 { "s" } else { "" });
        let speed = match model.speed_on(&device) {
            Ok(speed) => speed,
            Err(cause) => return report.add(Finding::failed("speed", subject, &cause)),
        };
        let base = *one_thread.get_or_insert(speed);
        let mut text = speed.to_string();
        if threads > 1 {
            let [prefill, decode] = [speed.prefill / base.prefill, speed.decode / base.decode];
            text += &format!("; {prefill:.2} and {decode:.2} times one thread");
        }
        let mut figures = speed.to_json();
        figures["threads"] = threads.into();
        report.add(Finding::new("speed", subject, Status::Info, text).with(figures))?;
    }
    Ok(())
}
