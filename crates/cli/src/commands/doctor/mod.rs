//! `tokenmill doctor`: checks every device of this machine against the scalar reference, and measures its speed.

mod checks;
#[cfg(any(target_os = "macos", all(test, unix)))]
mod coreml;
mod cpu;
#[cfg(feature = "gpu")]
mod gpu;
mod report;
mod speed;

use std::env::consts::ARCH;

use serde_json::json;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use self::{
    checks::Checks,
    report::{Finding, Report, Status},
    speed::SpeedModel,
};
use crate::failure::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    let mut report = Report::start(args.json)?;
    describe_system(&mut report)?;
    let checks = Checks::new()?;
    cpu::check_kernels(&checks, &mut report)?;
    let model = SpeedModel::new();
    report.add(Finding::new("speed", "model", Status::Info, SpeedModel::describe()))?;
    cpu::measure(&model, &mut report)?;

    #[cfg(target_os = "macos")]
    coreml::check_units(&mut report)?;
    #[cfg(not(target_os = "macos"))]
    report.add(Finding::new("coreml", "none", Status::Skipped, "Core ML needs macOS"))?;

    // The GPUs come last, since they get the time that is left.
    #[cfg(feature = "gpu")]
    gpu::check_adapters(&checks, &model, &mut report)?;
    #[cfg(not(feature = "gpu"))]
    report.add(Finding::new("gpu", "none", Status::Skipped, "this build has no GPU support"))?;
    report.finish()
}

fn describe_system(report: &mut Report) -> Outcome {
    let kinds = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::everything());
    let system = System::new_with_specifics(kinds);
    let os = System::long_os_version().unwrap_or_default();
    let version = env!("CARGO_PKG_VERSION");
    let finding = Finding::new("system", format!("tokenmill {version}"), Status::Info, format!("{os}, {ARCH}"));
    report.add(finding.with(json!({"version": version})))?;

    let name = system.cpus().first().map_or("", |cpu| cpu.brand().trim());
    let logical_cores = system.cpus().len();
    let memory = system.total_memory();
    let text = format!("{name}, {logical_cores} logical cores, {} of memory", indicatif::HumanBytes(memory));
    let figures = json!({"logical_cores": logical_cores, "memory_bytes": memory});
    report.add(Finding::new("system", "processor", Status::Info, text).with(figures))
}
