//! The tests that are ignored need an adapter, such as lavapipe, which they pass off as a card of any kind and size.

use std::{
    cell::Cell,
    fs,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    path::Path,
};

use tempfile::TempDir;
use tokenmill_core::{Batch, CacheKind, Limits, Op, ReferenceDevice, Segment, StateEdit, Weight};

use super::{fit::DRIVER_BYTES, verdict::Phases, verdict_cache::Attempts, *};
use crate::load::{
    place::budget::{USUAL_CONTEXT, largest_where},
    resolve::{Backend, ResolvedModel, resolve},
};

const CONTEXT: usize = 100_000;

/// A tiny model, as if it had been trained for a long context and any sliding window were wide.
fn model(name: &str) -> ResolvedModel {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tiny").join(name);
    let mut model = resolve(&folder, &LoadOptions::default()).unwrap();
    if let Backend::Plan(architecture) = &mut model.backend
        && architecture.writes_text()
    {
        architecture.sizes.context = CONTEXT;
        for window in architecture.plan.caches.iter_mut().filter_map(|cache| cache.window.as_mut()) {
            *window = 4096;
        }
    }
    model
}

fn kernels(names: &str, prefill: f64, decode: f64) -> KernelResult {
    KernelResult { layer: Phases { prefill, decode }, ..KernelResult::untried(names.parse().unwrap()) }
}

fn verdict(right_kernels: &[KernelResult]) -> Verdict {
    let cpu_layer = Phases { prefill: 10.0, decode: 1.0 };
    Verdict { cpu_layer, right_kernels: right_kernels.into(), has_wrong_kernels: false }
}

#[test]
fn batch_invariance_is_given_up_only_for_more_than_a_tenth_of_prefill() {
    let best = |right_kernels: &[KernelResult], must_be_invariant| {
        let best = verdict(right_kernels).best_kernels("X", must_be_invariant);
        best.map_or_else(|error| error.to_string(), |best| best.features.to_string())
    };
    let invariant = kernels("dot", 1.0, 1.0);
    assert_eq!(best(&[invariant, kernels("matrices", 0.92, 1.0)], false), "dot");
    assert_eq!(best(&[invariant, kernels("matrices", 0.9, 1.0)], false), "subgroups,f16,matrices");
    assert_eq!(best(&[invariant, kernels("matrices", 0.3, 1.0)], true), "dot");
    // This card offers cooperative matrices, but has no matrix units.
    assert_eq!(best(&[invariant, kernels("f16", 0.7, 1.0), kernels("matrices", 3.0, 1.0)], false), "f16");

    let reordered = KernelResult { is_batch_invariant: false, ..invariant };
    assert!(best(&[reordered], true).contains("other bits in other batches; drop `batch_invariant`"));
    assert!(best(&[], false).contains("X gives wrong results"));
}

#[test]
fn a_gpu_must_win_both_phases_with_its_overhead() {
    let is_faster = |kernels: KernelResult, layers| verdict(&[]).speedup(&kernels, layers).is_faster();
    assert!(is_faster(kernels("dot", 9.0, 0.9), 1));
    assert!(!is_faster(kernels("dot", 1.0, 1.1), 1));
    assert!(!is_faster(kernels("dot", 11.0, 0.1), 1));
    let with_overhead = KernelResult { overhead: Phases { prefill: 0.0, decode: 2.0 }, ..kernels("dot", 1.0, 0.5) };
    assert_eq!([3, 5].map(|layers| is_faster(with_overhead, layers)), [false, true]);
}

#[test]
fn a_verdict_is_remembered_by_its_key_and_a_damaged_one_is_made_again() {
    let folder = TempDir::new().unwrap();
    let expected = verdict(&[kernels("dot", 0.25, 0.5), kernels("matrices", 0.125, 0.5)]);
    // The second folder cannot be made, so that only the process remembers.
    fs::write(folder.path().join("file"), "").unwrap();
    for place in ["trials", "file/trials"] {
        let cache = VerdictCache { folder: Some(folder.path().join(place)) };
        let runs = Cell::new(0);
        let runs_after = |key: &str| {
            let run = |_: &mut Attempts| {
                runs.set(runs.get() + 1);
                Ok(expected.clone())
            };
            assert_eq!(cache.run(&format!("{place} {key}"), run).unwrap(), expected);
            runs.get()
        };
        assert_eq!(["driver 1", "driver 1", "driver 2", "driver 1"].map(runs_after), [1, 1, 2, 2]);
        if let Ok(files) = fs::read_dir(folder.path().join(place)) {
            files.for_each(|file| fs::write(file.unwrap().path(), b"{\"key\": \xff").unwrap());
            assert_eq!(["driver 1", "driver 1"].map(runs_after), [3, 3]);
        }
    }
}

#[test]
fn kernels_that_never_give_a_result_are_given_up_and_the_others_are_kept() {
    let folder = TempDir::new().unwrap();
    let cache = VerdictCache { folder: Some(folder.path().into()) };
    let [good, bad] = [kernels("dot", 1.0, 1.0), kernels("matrices", 1.0, 1.0)];
    let tried = Cell::new(0);
    let trial = |is_crash: bool| {
        cache.run("key", |attempts| {
            attempts.make(good.features, || Ok(Some(good)))?;
            let _ = attempts.make(bad.features, || {
                tried.set(tried.get() + 1);
                if is_crash { resume_unwind(Box::new(())) } else { Err(error!(Runtime, "out of memory")) }
            });
            Ok(verdict(&[good]))
        })
    };
    for is_crash in [false, true, false] {
        assert_eq!(catch_unwind(AssertUnwindSafe(|| trial(is_crash))).is_err(), is_crash);
        assert_eq!(cache.get("key"), None);
    }
    trial(true).unwrap();
    assert_eq!((tried.get(), cache.get("key")), (3, Some(verdict(&[good]))));
}

/// The CPU in place of a GPU, with a fault in the output of each step of some size.
struct Faulty {
    rows: Range<usize>,
    fault: fn(&mut [f32]),
}

struct FaultySegment {
    inner: Box<dyn Segment>,
    faulty: Faulty,
    output: Vec<f32>,
}

impl tokenmill_core::Device for Faulty {
    fn compile(&self, plan: &Plan, stages: Range<usize>, limits: &Limits) -> Result<Box<dyn Segment>> {
        let inner = tokenmill_cpu::CpuDevice::new(None, Some(1))?.compile(plan, stages, limits)?;
        Ok(Box::new(FaultySegment { inner, faulty: Self { rows: self.rows.clone(), ..*self }, output: Vec::new() }))
    }
}

impl Segment for FaultySegment {
    fn run(&mut self, batch: &Batch, input: &[f32]) -> Result<&[f32]> {
        self.output = self.inner.run(batch, input)?.to_vec();
        if self.faulty.rows.contains(&batch.tokens().len()) {
            (self.faulty.fault)(&mut self.output);
        }
        Ok(&self.output)
    }

    fn edit(&mut self, edit: StateEdit) -> Result<()> {
        self.inner.edit(edit)
    }

    fn hidden(&self, _: usize) -> Option<&[f32]> {
        None
    }

    fn draft(&mut self, batch: &Batch) -> Result<[&[f32]; 2]> {
        self.inner.draft(batch)
    }
}

fn trial_of(name: &str, open: impl Fn(Features) -> Result<Box<dyn tokenmill_core::Device>>) -> Result<Verdict> {
    let model = model(name);
    let layers = model.backend.sizes().layers;
    let trial = Trial::new(model.architectures().unwrap(), layers, 3);
    trial.run(open, &["dot".parse().unwrap()], Some(Features::default()), &mut Attempts::default())
}

#[test]
fn a_trial_finds_wrong_results_and_changed_bits_in_steps_of_any_size() {
    let outcome = |rows: Range<usize>, fault: fn(&mut [f32])| {
        let verdict = trial_of("qwen3_5", |_| Ok(Box::new(Faulty { rows: rows.clone(), fault }))).unwrap();
        verdict.right_kernels.first().map(|kernels| (kernels.is_batch_invariant, kernels.has_exact_drafts))
    };
    let last_bit = |output: &mut [f32]| output.last_mut().into_iter().for_each(|last| *last = last.next_up());
    assert_eq!(outcome(0..0, last_bit), Some((true, true)));
    assert_eq!(outcome(9..99, last_bit), Some((false, true)));
    assert_eq!(outcome(2..9, last_bit), Some((false, false)));
    for rows in [1..2, 2..9, 9..99, 99..999] {
        assert_eq!(outcome(rows.clone(), |output| output[..64].fill(0.0)), None);
        assert_eq!(outcome(rows, |output| output[5] = f32::NAN), None);
    }
}

#[test]
fn a_trial_takes_every_kind_of_model_and_falls_back_to_the_plain_kernels() {
    for name in ["gemma4", "qwen3_5_moe", "bert", "whisper", "qwen3_asr"] {
        let open = |features: Features| -> Result<Box<dyn tokenmill_core::Device>> {
            let negate: fn(&Op, &Weight, &mut [f32]) = |_, _, input| input.iter_mut().for_each(|x| *x = -*x);
            Ok(Box::new(ReferenceDevice { round_input: features.dot.then_some(negate) }))
        };
        let Verdict { right_kernels, has_wrong_kernels, .. } = trial_of(name, open).unwrap();
        let [plain] = right_kernels[..] else { panic!("{name}: {right_kernels:?}") };
        assert!(has_wrong_kernels && plain.features == Features::default() && plain.is_batch_invariant, "{name}");
    }
    let error = trial_of("llama", |_| Err(error!(Runtime, "out of memory"))).unwrap_err();
    assert_eq!(error.to_string(), "out of memory");
}

/// The first adapter, passed off as a card of this kind with so much room.
fn adapter(kind: Kind, room: usize) -> Adapter {
    let mut adapter = Adapter::all().swap_remove(0);
    adapter.kind = kind;
    adapter.free_memory = Some(DRIVER_BYTES + room as u64);
    adapter
}

/// What a model would get before any trial.
fn choose(model: &ResolvedModel, adapter: Adapter, change: fn(&mut LoadOptions)) -> Result<GpuChoice> {
    let mut options = LoadOptions::default();
    change(&mut options);
    let architectures = model.architectures().unwrap();
    let cache = &VerdictCache { folder: None };
    Chooser { architectures, max_context: CONTEXT, options: &options, trials: Trials::Remembered, cache }
        .choose_among(vec![adapter])
}

fn layers(choice: &GpuChoice) -> usize {
    choice.offload.as_ref().map_or(0, |offload| offload.share.layers)
}

#[test]
#[ignore = "needs a GPU adapter"]
fn auto_takes_only_a_real_gpu_and_says_what_did_not_fit() {
    let model = model("qwen3_5");
    let all = model.backend.sizes().layers;
    let kinds = [Kind::Discrete, Kind::Unified, Kind::Integrated, Kind::Software];
    let choices = kinds.map(|kind| choose(&model, adapter(kind, 1 << 30), |_| ()).unwrap());
    assert_eq!(choices.each_ref().map(layers), [all, all, all, 0]);
    assert!(choices.iter().all(|choice| choice.warnings.is_empty()));

    let with = |room: usize| choose(&model, adapter(Kind::Discrete, room), |_| ()).unwrap();
    let short = largest_where(0, 1 << 30, |room| layers(&with(room)) < all);
    let split = with(short);
    let whole = with(short + (1 << 20));
    assert!((1..all).contains(&layers(&split)) && split.warnings[0].contains("the others run on the CPU"));
    assert!(whole.warnings[0].contains("the context is"));
    assert!((USUAL_CONTEXT + 1..CONTEXT).contains(&whole.offload.unwrap().share.capacity.context));
    assert!(layers(&with(0)) == 0 && with(0).error.is_some_and(|error| error.to_string().contains("has room for")));

    let refusal = choose(&model, adapter(Kind::Discrete, short), |options| options.device = Device::Gpu).map(drop);
    assert!(refusal.unwrap_err().to_string().contains(&format!("give `gpu_layers` {}", layers(&split))));
    let refusal = choose(&model, adapter(Kind::Software, 1 << 34), |options| options.gpu_layers = Some(1)).map(drop);
    assert!(refusal.unwrap_err().to_string().contains("no real GPU"));
}

#[test]
#[ignore = "needs a GPU adapter"]
fn layers_and_context_come_before_the_batch_and_idle_checkpoints_last() {
    let model = model("gemma4");
    let architectures = model.architectures().unwrap();
    let all = model.backend.sizes().layers;
    let card = adapter(Kind::Discrete, 0);
    let mut stages = Vec::new();
    for room in (0..80).map(|step| (4e6 * 1.07_f64.powi(step)) as u64) {
        let mut card = card.clone();
        card.free_memory = Some(DRIVER_BYTES + room);
        let Some(Offload { share, .. }) = choose(&model, card, |_| ()).unwrap().offload else { continue };
        let states = share.layout(architectures, &LoadOptions::default()).model.limits.count(CacheKind::Slots);
        if share.layers < all {
            continue;
        }
        let has =
            [share.capacity.context >= 32_768, share.parallel == 8, share.capacity.context == CONTEXT, states > 10];
        assert!(has.is_sorted_by(|earlier, later| earlier >= later), "{room}: {has:?}");
        stages.push(has.iter().filter(|&&has| has).count());
    }
    stages.dedup();
    assert_eq!(stages, [0, 1, 2, 3, 4]);
}

#[test]
#[ignore = "needs a GPU adapter"]
fn auto_tries_a_gpu_once_and_follows_the_verdict() {
    let model = model("qwen3");
    let folder = TempDir::new().unwrap();
    let choose = |options: &LoadOptions| {
        let architectures = model.architectures().unwrap();
        let cache = &VerdictCache { folder: Some(folder.path().into()) };
        let chooser = Chooser { architectures, max_context: 4096, options, trials: Trials::Run, cache };
        chooser.choose_among(vec![adapter(Kind::Discrete, 1 << 30)])
    };
    let (auto, ordered) = (LoadOptions::default(), LoadOptions { device: Device::Gpu, ..LoadOptions::default() });
    // No GPU is worth its overhead on so small a model.
    let slower = choose(&auto).unwrap();
    assert!(slower.offload.is_none() && slower.slower_gpu.is_some() && slower.reason.contains("had only"));
    assert!(layers(&choose(&ordered).unwrap()) > 0);

    let [file] = &Vec::from_iter(fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().path()))[..] else {
        panic!("there is not one verdict");
    };
    let mut json: serde_json::Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let measured = Verdict::from_json(&json["verdict"]).unwrap();
    assert!(!measured.has_wrong_kernels && measured.right_kernels[0].is_batch_invariant, "{measured:?}");

    let mut remember = |verdict: Verdict| {
        json["verdict"] = verdict.to_json();
        fs::write(file, json.to_string()).unwrap();
    };
    remember(verdict(&[KernelResult { has_exact_drafts: false, ..kernels("plain", 2.0, 0.5) }]));
    let faster = choose(&auto).unwrap();
    assert!(faster.reason.contains("5.00 times the CPU's speed in prefill and 2.00 in decode"));
    assert!(faster.offload.is_some_and(|offload| offload.gpu.kernels == "plain" && !offload.has_exact_drafts));

    remember(verdict(&[]));
    assert!(choose(&auto).unwrap().error.is_some_and(|error| error.to_string().contains("wrong results")));
    assert!(choose(&ordered).is_err());
}
