//! Tries a GPU on a few of a model's own layers: compares its results with the CPU's, and times both.
//!
//! Each layer runs alone on the same made-up input, so no other weights are read and no errors pile up. The input is a
//! [`Probe`]: a prompt, and a tail deep in the context that is run in steps of several sizes.

use std::{
    collections::{BTreeSet, HashSet},
    ops::Range,
    time::{Duration, Instant},
};

use sysinfo::System;
use tokenmill_core::{Batch, Device, Op, Plan, Result, Rows, Segment, Stage};
use tokenmill_gpu::{Adapter, Features, kernels_version};

use super::{
    probe::{Probe, noise},
    verdict::{KernelResult, Phases, Verdict},
    verdict_cache::Attempts,
};
use crate::{
    LoadOptions,
    load::{place::Layout, resolve::Architectures},
};

/// The layers should have more bytes than any cache holds, as a whole model has.
const ENOUGH_BYTES: usize = 128 << 20;

/// Past this, a layer is added only if it has other ops, and not for its weight types.
const MANY_BYTES: usize = 1 << 30;
const MAX_LAYERS: usize = 12;

/// The size of the input's values. It is small, so that the output is mostly what the layer adds to it.
const INPUT_SCALE: f32 = 0.03;

/// The largest error of the median row and of any row, relative to the row's length. With real weights, rounding inputs to
/// 8 bits has given up to 0.02 and 0.12. A wrong row has about 1.
const MEDIAN_TOLERANCE: f32 = 0.15;
const ROW_TOLERANCE: f32 = 0.5;

/// If one set of kernels takes this many times as long as the CPU, no other will win, and trying them would take long.
const HOPELESS_SLOWDOWN: f64 = 10.0;

/// Each phase is timed for about this long, which also lets a GPU raise its clock.
const TIMING: Duration = Duration::from_millis(if cfg!(test) { 0 } else { 200 });

pub(super) struct Trial<'a> {
    architectures: Architectures<'a>,
    /// The stages to try, those that matter most first.
    stages: Vec<usize>,
    probe: Probe,
}

/// A layer, or a stand-in for none, as stage 1 of its own plan.
struct Layer {
    plan: Plan,
    /// The input for all rows of the probe.
    input: Vec<f32>,
}

/// Layers that are compiled for one device.
struct Compiled<'a> {
    trial: &'a Trial<'a>,
    layers: &'a [Layer],
    segments: Vec<Box<dyn Segment>>,
}

/// The output of each layer, for all rows.
type Outputs = Vec<Vec<f32>>;

impl<'a> Trial<'a> {
    /// A trial of at most `max_count` of the model's last `layers` layers.
    pub fn new(architectures: Architectures<'a>, layers: usize, max_count: usize) -> Self {
        let model = architectures.model;
        let all = model.sizes.layers;
        let mut stages = choose_stages(&model.plan, 1 + all - layers..1 + all);
        stages.truncate(max_count.min(MAX_LAYERS));
        let options = LoadOptions { parallel: Some(1), ..LoadOptions::default() };
        let limits = Layout::with_rows(architectures, Probe::ROWS, Probe::ROWS, &options).model.limits;
        let probe = Probe::new(&model.plan, limits);
        Self { architectures, stages, probe }
    }

    /// Everything that the verdict depends on.
    pub fn key(&self, adapter: &Adapter, candidates: &[Features]) -> String {
        let Architectures { model, cpu, .. } = self.architectures;
        let plan = &model.plan;
        let types = BTreeSet::from_iter(self.stages.iter().flat_map(|&stage| weight_types(plan, stage)));
        let bytes: usize = self.stages.iter().map(|&stage| stage_bytes(plan, stage)).sum();
        let kv = if plan.caches.iter().any(|cache| cache.is_q8) { "q8" } else { "f16" };
        let candidates = Vec::from_iter(candidates.iter().map(Features::to_string)).join(" or ");
        // Metal reports no driver, since that is part of the system.
        let driver = Some(adapter.driver.clone()).filter(|driver| !driver.is_empty()).or_else(System::os_version);
        [
            format!("tokenmill {} with shaders {:016x}", env!("CARGO_PKG_VERSION"), kernels_version()),
            format!("{} ({}, {}) with {candidates}", adapter.name, adapter.api, driver.unwrap_or_default()),
            format!("{} threads of {}", cpu.threads(), cpu.kernels()),
            format!("{} of width {} with {kv} KV", model.family, model.sizes.width),
            format!("{} layers of {bytes} bytes in {}", self.stages.len(), Vec::from_iter(types).join(", ")),
        ]
        .join("; ")
    }

    /// Tries each candidate on the device that `open` gives. The `fallback` is tried if none of them is both right and
    /// batch-invariant. It fails if no kernels are right and some ended in an error.
    pub fn run(
        &self,
        open: impl Fn(Features) -> Result<Box<dyn Device>>,
        candidates: &[Features],
        fallback: Option<Features>,
        attempts: &mut Attempts,
    ) -> Result<Verdict> {
        let layers = Vec::from_iter(self.stages.iter().map(|&stage| self.layer(stage)));
        let mut cpu = self.compile(self.architectures.cpu, &layers)?;
        let expected = cpu.outputs(self.probe.tail().len())?;
        let cpu_layer = cpu.time()?;
        drop(cpu);

        let mut verdict = Verdict { cpu_layer, right_kernels: Vec::new(), has_wrong_kernels: false };
        let mut failure = None;
        for (index, &features) in candidates.iter().chain(&fallback).enumerate() {
            let has = |is_so: &dyn Fn(&KernelResult) -> bool| verdict.right_kernels.iter().any(is_so);
            let is_hopeless = has(&|kernels| kernels.layer.prefill > HOPELESS_SLOWDOWN * cpu_layer.prefill);
            if has(&|kernels| kernels.is_batch_invariant) && (is_hopeless || index == candidates.len()) {
                break;
            }
            match attempts.make(features, || self.try_kernels(&*open(features)?, features, &layers, &expected)) {
                Ok(Some(result)) => verdict.right_kernels.push(result),
                result => {
                    verdict.has_wrong_kernels = true;
                    failure = failure.or(result.err());
                }
            }
        }
        failure.filter(|_| verdict.right_kernels.is_empty()).map_or(Ok(verdict), Err)
    }

    /// It is `None` if a result is wrong.
    fn try_kernels(
        &self,
        device: &dyn Device,
        features: Features,
        layers: &[Layer],
        expected: &Outputs,
    ) -> Result<Option<KernelResult>> {
        let mut gpu = self.compile(device, layers)?;
        let at_once = gpu.outputs(self.probe.tail().len())?;
        let in_fours = gpu.outputs(4)?;
        let one_by_one = gpu.outputs(1)?;
        for outputs in [&at_once, &in_fours, &one_by_one] {
            let mut compared = layers.iter().zip(outputs).zip(expected);
            if !compared.all(|((layer, found), expected)| self.is_close(layer, found, expected)) {
                return Ok(None);
            }
        }
        let with_overhead = gpu.time()?;
        let overhead = self.compile(device, &[self.no_layer()])?.time()?;
        let has_exact_drafts = in_fours == one_by_one;
        Ok(Some(KernelResult {
            features,
            is_batch_invariant: features.is_batch_invariant() && has_exact_drafts && at_once == one_by_one,
            has_exact_drafts,
            overhead,
            layer: with_overhead.zip(overhead, |all, overhead| (all - overhead).max(0.0)),
        }))
    }

    /// Whether the rows of a layer's output are close to the CPU's. The tail is judged by itself, since it has other kernels.
    fn is_close(&self, layer: &Layer, found: &[f32], expected: &[f32]) -> bool {
        let width = expected.len() / self.probe.rows();
        let errors = Vec::from_iter(found.chunks(width).zip(expected.chunks(width)).map(relative_error));
        // Where two experts nearly tie, a rounding decides which one a token gets, so single rows may be far off.
        let has_experts = layer.plan.ops(1..2).any(|(_, op)| matches!(op, Op::Moe { .. }));
        let row_tolerance = if has_experts { f32::MAX } else { ROW_TOLERANCE };
        let is_median_close =
            |errors: &[f32]| errors.iter().filter(|&&error| error > MEDIAN_TOLERANCE).count() <= errors.len() / 2;
        let (prompt, tail) = errors.split_at(self.probe.tail().start);
        errors.iter().all(|&error| error <= row_tolerance) && is_median_close(prompt) && is_median_close(tail)
    }

    fn layer(&self, stage: usize) -> Layer {
        let mut plan = Plan { draft_head: None, ..self.architectures.model.plan.clone() };
        plan.stages.truncate(stage + 1);
        let [_, plan] = plan.split(stage);
        self.with_input(plan)
    }

    /// A plan that does next to nothing, so that its time is that of any step's submission and transfers.
    fn no_layer(&self) -> Layer {
        let mut plan = Plan::default();
        let [input, output] = [(); 2].map(|()| plan.value(Rows::All, self.architectures.model.sizes.width));
        plan.stages.push(Stage { ops: Vec::new(), output: input });
        plan.stages.push(Stage { ops: vec![("trial", Op::Scale { input, factor: 2.0, output })], output });
        self.with_input(plan)
    }

    fn with_input(&self, plan: Plan) -> Layer {
        let width = plan.shape(plan.stages[0].output).width;
        Layer { plan, input: noise(self.probe.rows() * width, INPUT_SCALE) }
    }

    fn compile<'b>(&'b self, device: &dyn Device, layers: &'b [Layer]) -> Result<Compiled<'b>> {
        let segments = layers.iter().map(|layer| device.compile(&layer.plan, 1..2, self.probe.limits()));
        Ok(Compiled { trial: self, layers, segments: segments.collect::<Result<_>>()? })
    }
}

impl Compiled<'_> {
    /// Runs the probe, with its tail in steps of `step_rows`.
    fn outputs(&mut self, step_rows: usize) -> Result<Outputs> {
        let mut outputs = vec![Vec::new(); self.layers.len()];
        for (rows, batch) in self.trial.probe.steps(step_rows) {
            self.step(&batch, rows, |layer, output| outputs[layer].extend_from_slice(output))?;
        }
        Ok(outputs)
    }

    /// The seconds that a layer takes on average. The probe must have been run, to fill the KV cache.
    fn time(&mut self) -> Result<Phases> {
        let probe = &self.trial.probe;
        Ok(Phases { prefill: self.time_step(&probe.prompt_step())?, decode: self.time_step(&probe.decode_step())? })
    }

    /// The best of several runs. Each gets other rows of the input, and so other experts, which are not in the caches.
    fn time_step(&mut self, batch: &Batch) -> Result<f64> {
        let len = batch.tokens().len();
        let started = Instant::now();
        let mut best = Duration::MAX;
        for first in (0..=self.trial.probe.rows() - len).cycle() {
            let begun = Instant::now();
            self.step(batch, first..first + len, |_, _| {})?;
            best = best.min(begun.elapsed());
            if started.elapsed() >= TIMING {
                break;
            }
        }
        Ok(best.as_secs_f64() / self.layers.len() as f64)
    }

    /// Runs some rows through each layer, and passes its index and its output to `take`.
    fn step(&mut self, batch: &Batch, rows: Range<usize>, mut take: impl FnMut(usize, &[f32])) -> Result<()> {
        for (index, (layer, segment)) in self.layers.iter().zip(&mut self.segments).enumerate() {
            let width = layer.input.len() / self.trial.probe.rows();
            take(index, segment.run(batch, &layer.input[rows.start * width..rows.end * width])?);
        }
        Ok(())
    }
}

/// Picks a layer for each list of ops, then one for each mix of weight types, and then any, as far as the sizes ask for.
fn choose_stages(plan: &Plan, among: Range<usize>) -> Vec<usize> {
    let ops_of = |stage: usize| {
        let kind_of_cache = |op: &Op| op.cache().map(|(cache, _)| plan.caches[cache].kind());
        Vec::from_iter(plan.ops(stage..stage + 1).map(|(_, op)| (std::mem::discriminant(op), kind_of_cache(op))))
    };
    let mut seen_ops = HashSet::new();
    let mut chosen = Vec::from_iter(among.clone().rev().filter(|&stage| seen_ops.insert(ops_of(stage))));
    let bytes = |chosen: &[usize]| chosen.iter().map(|&stage| stage_bytes(plan, stage)).sum::<usize>();
    for stage in among.clone().rev() {
        let has_new_types = chosen.iter().all(|&other| weight_types(plan, other) != weight_types(plan, stage));
        if has_new_types && bytes(&chosen) + stage_bytes(plan, stage) <= MANY_BYTES {
            chosen.push(stage);
        }
    }
    for stage in among.rev() {
        if !chosen.contains(&stage) && bytes(&chosen) < ENOUGH_BYTES {
            chosen.push(stage);
        }
    }
    chosen
}

fn stage_bytes(plan: &Plan, stage: usize) -> usize {
    let linears = plan.ops(stage..stage + 1).flat_map(|(_, op)| op.linear_weights());
    linears.map(|linear| linear.weight.rows() * linear.weight.row_bytes()).sum()
}

fn weight_types(plan: &Plan, stage: usize) -> BTreeSet<String> {
    let linears = plan.ops(stage..stage + 1).flat_map(|(_, op)| op.linear_weights());
    linears.map(|linear| linear.weight.dtype().to_string()).collect()
}

/// The length of the difference of two rows, relative to the length of the second.
fn relative_error((found, expected): (&[f32], &[f32])) -> f32 {
    let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    let length: f32 = expected.iter().map(|x| x * x).sum();
    (error / length.max(f32::MIN_POSITIVE)).sqrt()
}
