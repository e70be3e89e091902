//! An ANEMLL bundle. This opens its parts, checks them against each other and against `meta.yaml`, and decides how to
//! prefill.
//!
//! A bundle has a part for the embeddings, one or more chunks of layers, and an LM head. In a monolithic bundle, one
//! part does it all.

mod folder;
mod head;
mod meta;
mod summary;
mod wiring;

use std::path::Path;

use tokenmill_core::{MappedFile, Result, Runner, ensure, error};
use tokenmill_models::safe_join;

use crate::{
    CoreMlPrefill, Target,
    portable::check_ops,
    program::{Function, Part},
    runner::BundleRunner,
};
pub use folder::Folder;
pub(crate) use head::LmHead;
pub(crate) use meta::EXTENSIONS;
pub use meta::{META, Meta};
pub use summary::Summary;
pub(crate) use wiring::StageInput;

/// The functions that a chunk may have. A pass through the model calls the same one in every chunk, and is identified
/// by its index here.
const FUNCTIONS: [&str; 4] = ["infer", "prefill", "infer_rotate", "prefill_rotate"];
pub(crate) const INFER: usize = 0;
pub(crate) const PREFILL: usize = 1;
pub(crate) const INFER_ROTATE: usize = 2;
pub(crate) const PREFILL_ROTATE: usize = 3;

/// The sliding window of the Gemma 3 bundles that predate the `sliding_window` key.
const GEMMA3_WINDOW: usize = 512;

/// The index of a part, and of a function within it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FunctionId {
    pub part: usize,
    pub function: usize,
}

/// One call in a pass through the model.
pub(crate) struct Stage {
    pub function_id: FunctionId,
    /// Its name in the profile.
    pub name: String,
    /// The chunk that it belongs to, if any.
    pub chunk: Option<usize>,
    /// Where each of the function's inputs comes from.
    pub inputs: Vec<StageInput>,
}

/// How tokens are fed to the bundle, given what its graphs allow and what the user asked for.
#[derive(Clone, Copy)]
pub(crate) struct PrefillPolicy {
    pub context: usize,
    /// The number of tokens in a call of `prefill`, or 1 if that function is not used.
    pub batch: usize,
    /// Whether a partial batch is padded. Otherwise its tokens are fed one at a time.
    pub pads: bool,
    /// The position from which the rotating functions take over.
    pub rotates_from: Option<usize>,
    /// The longest sequence whose state can still be rewound to any earlier position.
    pub rewinds_within: usize,
    /// Whether `prefill` gives the head's input for the batch's last token.
    pub has_last_token: bool,
}

/// A bundle that is ready to load.
pub struct Bundle {
    pub(crate) parts: Vec<Part>,
    /// For each of [`FUNCTIONS`], the stages up to the head. A pass that is not used is empty.
    pub(crate) passes: [Vec<Stage>; 4],
    /// The call of the LM head. A monolithic model has no separate one.
    pub(crate) head_stage: Option<Stage>,
    pub(crate) head: LmHead,
    pub(crate) policy: PrefillPolicy,
    target: Target,
    summary: Summary,
}

/// The parts, and the functions that were found in them.
struct BundleParts<'a> {
    meta: &'a Meta,
    parts: Vec<Part>,
    embeddings: Option<FunctionId>,
    /// For each of [`FUNCTIONS`], that function in every chunk. It is empty if no chunk has it.
    chunks: [Vec<FunctionId>; 4],
    head: Option<FunctionId>,
}

impl<'a> BundleParts<'a> {
    fn open(folder: &'a Folder) -> Result<Self> {
        let names = folder.meta.names(|name| folder.path.join(name).exists())?;
        let mut bundle =
            Self { meta: &folder.meta, parts: Vec::new(), embeddings: None, chunks: Default::default(), head: None };
        let mut open = |name: &String| {
            bundle.parts.push(Part::open(&safe_join(&folder.path, name)?)?);
            Ok(bundle.parts.len() - 1)
        };
        let embeddings = names.embeddings.as_ref().map(&mut open).transpose()?;
        let chunks =
            names.chunks.iter().map(|files| files.iter().map(&mut open).collect()).collect::<Result<Vec<Vec<_>>>>()?;
        let head = names.head.as_ref().map(open).transpose()?;

        let main = |part: usize| bundle.require(&[part], &["main"]);
        let embeddings = embeddings.map(main).transpose()?;
        let head = head.map(main).transpose()?;
        bundle.embeddings = embeddings;
        bundle.head = head;
        for (index, name) in FUNCTIONS.into_iter().enumerate() {
            // A chunk that was never merged with its prefill has only `main`.
            let names = if index == INFER { &[name, "main"][..] } else { &[name] };
            let is_needed = index == INFER || chunks.iter().any(|parts| bundle.require(parts, names).is_ok());
            let function_ids = chunks.iter().filter(|_| is_needed).map(|parts| bundle.require(parts, names));
            bundle.chunks[index] = function_ids.collect::<Result<_>>()?;
        }
        Ok(bundle)
    }

    fn require(&self, parts: &[usize], names: &[&str]) -> Result<FunctionId> {
        let find = |name: &&str, part: usize| {
            Some(FunctionId {
                part,
                function: self.parts[part].functions.iter().position(|function| function.name == *name)?,
            })
        };
        names.iter().find_map(|name| parts.iter().find_map(|&part| find(name, part))).ok_or_else(|| {
            let path = self.parts[parts[0]].path.display();
            error!(
                Model,
                "{path} has no function `{}`, so it is not this bundle's part; convert the model with ANEMLL", names[0]
            )
        })
    }

    fn function(&self, function_id: FunctionId) -> &Function {
        &self.parts[function_id.part].functions[function_id.function]
    }

    fn path(&self, function_id: FunctionId) -> &Path {
        &self.parts[function_id.part].path
    }

    /// The length of one axis of an input. `from_end` is 0 for the last axis.
    fn len_of(&self, function_id: FunctionId, input: &str, from_end: usize) -> Result<usize> {
        let function = self.function(function_id);
        let len = function.input(input).and_then(|port| *port.kind.shape.iter().rev().nth(from_end)?);
        len.filter(|&len| len > 0).ok_or_else(|| {
            let lacks = format!("`{}` takes no `{input}` of a fixed shape", function.name);
            error!(Model, "{lacks}, so this is a Core ML model of another kind; use a bundle that ANEMLL converted")
                .in_file(self.path(function_id))
        })
    }

    /// The length of the sliding-window layers' own KV cache, if they have one, and a function that declares it.
    fn local_cache(&self) -> Option<(FunctionId, usize)> {
        self.chunks[INFER].iter().find_map(|&function_id| {
            let state = self.function(function_id).states.iter().find(|state| state.name.ends_with("_local"))?;
            Some((function_id, (*state.kind.shape.iter().rev().nth(1)?)?))
        })
    }

    fn prefill_policy(&self, prefill: CoreMlPrefill, warnings: &mut Vec<String>) -> Result<PrefillPolicy> {
        let meta = self.meta;
        let first = self.chunks[INFER][0];
        let local = self.local_cache();
        let width = self.len_of(first, "causal_mask", 0)?;
        let declared_window = meta.count("sliding_window")?;
        let is_ring = meta.count("local_cache_length")?.is_some();
        if let Some(window) = declared_window
            && let Some((function_id, len)) = local
            && window != len
            && !is_ring
        {
            let can_rotate = !self.chunks[INFER_ROTATE].is_empty();
            ensure_agrees(!can_rotate && len >= window.min(width), || {
                meta.disagrees("sliding_window", window, self.path(function_id), &format!("has a local cache of {len}"))
            })?;
        }
        let usual = meta.prefix()?.starts_with("gemma3").then_some(GEMMA3_WINDOW);
        let window = declared_window.or(local.map(|(_, len)| len)).or(usual);

        // Gemma's mask is as wide as its longer cache, which may be more than the context.
        let mut context = meta.count("context_length")?.unwrap_or(width);
        let widest = [Some(context), window, meta.count("state_length")?].into_iter().flatten().max();
        let fact = format!("has a mask for {width} positions");
        ensure_agrees(context == width || widest == Some(width), || {
            meta.disagrees("context_length", context, self.path(first), &fact)
        })?;

        let never_rewinds = meta.flag("recurrent_state")? || is_ring;
        let rotates_from = window.filter(|&window| context > window && !self.chunks[INFER_ROTATE].is_empty());
        if let Some((_, len)) = local.filter(|&(_, len)| len < context && rotates_from.is_none() && !never_rewinds) {
            warnings.push(format!(
                "this bundle has no functions that rotate its window, so its context is {len} tokens, not {context}"
            ));
            context = len;
        }
        let mut batch = 1;
        if let Some(&function_id) = self.chunks[PREFILL].first() {
            batch = self.len_of(function_id, "causal_mask", 1)?;
            let declared = meta.count("batch_size")?.unwrap_or(batch);
            ensure_agrees(declared == batch, || {
                meta.disagrees("batch_size", declared, self.path(function_id), &format!("takes batches of {batch}"))
            })?;
        }

        let takes_mask = self.chunks[PREFILL]
            .first()
            .is_some_and(|&function_id| self.function(function_id).input("update_mask").is_some());
        let slices = meta.flag("prefill_dynamic_slice")?;
        let may_pad = !never_rewinds && !meta.flag("prefill_full_batches_only")?;
        let is_safe = slices || (takes_mask && meta.flag("update_mask_prefill")?);
        let has_last_token = meta.flag("prefill_last_token_output")?;
        let (batches, pads) = match prefill {
            CoreMlPrefill::Auto => (is_safe, has_last_token && slices),
            CoreMlPrefill::Single => (false, false),
            forced => {
                ensure!(
                    !self.chunks[PREFILL].is_empty(),
                    InvalidInput,
                    "{} has no `prefill` function for batches; set the Core ML prefill to single",
                    self.path(first).display()
                );
                ensure!(
                    is_safe || !meta.prefix()?.starts_with("gemma"),
                    InvalidInput,
                    "this Gemma bundle has neither `prefill_dynamic_slice` nor `update_mask_prefill` in meta.yaml, and such \
                     bundles write every batch at position 0; set the Core ML prefill to auto"
                );
                if !is_safe {
                    warnings.push("this bundle does not declare prefill in batches safe (no `prefill_dynamic_slice` or `update_mask_prefill` in meta.yaml), and some older ones then give wrong text".into());
                }
                if forced == CoreMlPrefill::Pad && !may_pad {
                    warnings.push("this bundle forbids padding, so the end of a prompt is read token by token".into());
                }
                (true, forced == CoreMlPrefill::Pad)
            }
        };
        Ok(PrefillPolicy {
            context,
            batch: if batches { batch } else { 1 },
            pads: pads && may_pad,
            rotates_from,
            rewinds_within: if never_rewinds { 0 } else { rotates_from.unwrap_or(usize::MAX) },
            has_last_token: has_last_token && self.head.is_some(),
        })
    }

    fn check_ops(&self, function_ids: &[FunctionId]) -> Result<()> {
        let used = |index: usize| {
            function_ids
                .iter()
                .filter(move |function_id| function_id.part == index)
                .map(|&function_id| self.function(function_id))
        };
        check_ops(self.parts.iter().enumerate().map(|(index, part)| (part, used(index).collect())))
    }
}

fn ensure_agrees(holds: bool, mismatch: impl FnOnce() -> tokenmill_core::Error) -> Result<()> {
    if holds { Ok(()) } else { Err(mismatch()) }
}

impl Bundle {
    /// Reads and checks every part. No weight is loaded.
    pub fn open(folder: &Folder, target: Target, prefill: CoreMlPrefill) -> Result<Self> {
        let bundle = BundleParts::open(folder)?;
        let mut warnings = Vec::new();
        let policy = bundle.prefill_policy(prefill, &mut warnings)?;
        let mut passes: [Vec<Stage>; 4] = Default::default();
        for (index, pass) in passes.iter_mut().enumerate() {
            let is_batch = matches!(index, PREFILL | PREFILL_ROTATE);
            let rotates = matches!(index, INFER_ROTATE | PREFILL_ROTATE);
            if (!is_batch || policy.batch > 1) && (!rotates || policy.rotates_from.is_some()) {
                *pass = bundle.pass(index, if is_batch { policy.batch } else { 1 }, policy.context)?;
            }
        }
        let head_stage = bundle.head_stage(&passes, policy)?;
        if let Target::Portable(_) = target {
            bundle.check_ops(&Vec::from_iter(
                passes.iter().flatten().chain(&head_stage).map(|stage| stage.function_id),
            ))?;
        }
        let head = bundle.head()?;
        if head.is_argmax {
            warnings.push("this bundle picks each token itself (`argmax_in_model`), so decoding is greedy".into());
        }
        let summary = bundle.summary(&head, policy, warnings)?;
        Ok(Self { parts: bundle.parts, passes, head_stage, head, policy, target, summary })
    }

    /// A description of the model.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The weight files that it reads from.
    pub fn files(&self) -> Vec<MappedFile> {
        self.parts.iter().flat_map(|part| part.files.clone()).collect()
    }

    /// Loads the weights, for sequences of up to `context` tokens.
    pub fn load(self, context: usize) -> Result<Box<dyn Runner>> {
        let executor = self.target.executor()?;
        Ok(Box::new(BundleRunner::new(self, executor, context)?))
    }
}
