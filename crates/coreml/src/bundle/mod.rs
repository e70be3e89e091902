//! An ANEMLL bundle: its parts, checked against each other and against `meta.yaml`, and the way to feed them.

mod folder;
mod head;
mod meta;
mod summary;
mod wiring;

use std::path::Path;

use tokenmill_core::{MappedFile, Result, Runner, ensure, error};
use tokenmill_models::member;

use crate::{
    CoreMlPrefill, Target,
    portable::check_ops,
    program::{Function, Part},
    runner::BundleRunner,
};
pub use folder::Folder;
pub(crate) use head::Head;
pub(crate) use meta::EXTENSIONS;
pub use meta::{META, Meta};
pub use summary::Summary;
pub(crate) use wiring::Input;

/// The functions of a chunk. A pass has the index of its function here.
const FUNCTIONS: [&str; 4] = ["infer", "prefill", "infer_rotate", "prefill_rotate"];

/// Gemma 3 bundles from before `sliding_window` have this one.
const GEMMA3_WINDOW: usize = 512;

/// A function of a part, by their indices.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place {
    pub part: usize,
    pub function: usize,
}

/// One call in a pass through the model.
pub(crate) struct Stage {
    pub place: Place,
    /// What a profile calls it.
    pub name: String,
    /// The chunk that it belongs to, if any.
    pub chunk: Option<usize>,
    /// Where each of the function's inputs comes from.
    pub inputs: Vec<Input>,
}

/// What the graphs allow, and what was asked for.
#[derive(Clone, Copy)]
pub(crate) struct Feeding {
    pub context: usize,
    /// The tokens in a call of `prefill`, or 1 if that is not used.
    pub batch: usize,
    pub pads: bool,
    /// The position from which the rotating functions take over.
    pub rotates_from: Option<usize>,
    /// A state that holds no more positions than this can go back to any of them.
    pub rewinds_within: usize,
    /// Whether `prefill` gives the head's input for the batch's last token.
    pub has_last_token: bool,
}

/// A bundle that is ready to load.
pub struct Bundle {
    pub(crate) parts: Vec<Part>,
    /// For each of [`FUNCTIONS`], the stages up to the head. A pass that is not used is empty.
    pub(crate) passes: [Vec<Stage>; 4],
    /// A monolithic model has none apart.
    pub(crate) head_stage: Option<Stage>,
    pub(crate) head: Head,
    pub(crate) feeding: Feeding,
    target: Target,
    summary: Summary,
}

/// The parts, and the functions that were found in them.
struct Layout<'a> {
    meta: &'a Meta,
    parts: Vec<Part>,
    embeddings: Option<Place>,
    /// For each of [`FUNCTIONS`], that of every chunk, or nothing if a chunk lacks it.
    chunks: [Vec<Place>; 4],
    head: Option<Place>,
}

impl<'a> Layout<'a> {
    fn open(folder: &'a Folder) -> Result<Self> {
        let names = folder.meta.names(|name| folder.path.join(name).exists())?;
        let mut layout =
            Self { meta: &folder.meta, parts: Vec::new(), embeddings: None, chunks: Default::default(), head: None };
        let mut open = |name: &String| {
            layout.parts.push(Part::open(&member(&folder.path, name)?)?);
            Ok(layout.parts.len() - 1)
        };
        let embeddings = names.embeddings.as_ref().map(&mut open).transpose()?;
        let chunks =
            names.chunks.iter().map(|files| files.iter().map(&mut open).collect()).collect::<Result<Vec<Vec<_>>>>()?;
        let head = names.head.as_ref().map(open).transpose()?;

        let main = |part: usize| layout.require(&[part], &["main"]);
        (layout.embeddings, layout.head) = (embeddings.map(main).transpose()?, head.map(main).transpose()?);
        for (index, name) in FUNCTIONS.into_iter().enumerate() {
            // A chunk that was never merged with its prefill has only `main`.
            let names = if index == 0 { &[name, "main"][..] } else { &[name] };
            let is_needed = index == 0 || chunks.iter().any(|parts| layout.require(parts, names).is_ok());
            let places = chunks.iter().filter(|_| is_needed).map(|parts| layout.require(parts, names));
            layout.chunks[index] = places.collect::<Result<_>>()?;
        }
        Ok(layout)
    }

    fn require(&self, parts: &[usize], names: &[&str]) -> Result<Place> {
        let find = |name: &&str, part: usize| {
            Some(Place {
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

    fn function(&self, place: Place) -> &Function {
        &self.parts[place.part].functions[place.function]
    }

    fn path(&self, place: Place) -> &Path {
        &self.parts[place.part].path
    }

    /// A length of an input, counted from its last axis.
    fn len_of(&self, place: Place, input: &str, from_end: usize) -> Result<usize> {
        let function = self.function(place);
        let len = function.input(input).and_then(|port| *port.kind.shape.iter().rev().nth(from_end)?);
        len.filter(|&len| len > 0).ok_or_else(|| {
            let lacks = format!("`{}` takes no `{input}` of a fixed shape", function.name);
            error!(Model, "{lacks}, so this is a Core ML model of another kind; use a bundle that ANEMLL converted")
                .in_file(self.path(place))
        })
    }

    /// The positions in the cache of the window layers, if they have one of their own.
    fn local_cache(&self) -> Option<(Place, usize)> {
        self.chunks[0].iter().find_map(|&place| {
            let state = self.function(place).states.iter().find(|state| state.name.ends_with("_local"))?;
            Some((place, (*state.kind.shape.iter().rev().nth(1)?)?))
        })
    }

    fn feeding(&self, prefill: CoreMlPrefill, warnings: &mut Vec<String>) -> Result<Feeding> {
        let (meta, first, local) = (self.meta, self.chunks[0][0], self.local_cache());
        let (width, declared_window) = (self.len_of(first, "causal_mask", 0)?, meta.count("sliding_window")?);
        let is_ring = meta.count("local_cache_length")?.is_some();
        if let Some((window, (place, len))) =
            declared_window.zip(local).filter(|(window, (_, len))| window != len && !is_ring)
        {
            let can_rotate = !self.chunks[2].is_empty();
            ensure_agrees(!can_rotate && len >= window.min(width), || {
                meta.disagrees("sliding_window", window, self.path(place), &format!("has a local cache of {len}"))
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
        let rotates_from = window.filter(|&window| context > window && !self.chunks[2].is_empty());
        if let Some((_, len)) = local.filter(|&(_, len)| len < context && rotates_from.is_none() && !never_rewinds) {
            warnings.push(format!(
                "this bundle has no functions that rotate its window, so its context is {len} tokens, not {context}"
            ));
            context = len;
        }
        let mut batch = 1;
        if let Some(&place) = self.chunks[1].first() {
            batch = self.len_of(place, "causal_mask", 1)?;
            let own = meta.count("batch_size")?.unwrap_or(batch);
            ensure_agrees(own == batch, || {
                meta.disagrees("batch_size", own, self.path(place), &format!("takes batches of {batch}"))
            })?;
        }

        let takes_mask =
            self.chunks[1].first().is_some_and(|&place| self.function(place).input("update_mask").is_some());
        let (slices, may_pad) =
            (meta.flag("prefill_dynamic_slice")?, !never_rewinds && !meta.flag("prefill_full_batches_only")?);
        let (is_safe, has_last_token) =
            (slices || (takes_mask && meta.flag("update_mask_prefill")?), meta.flag("prefill_last_token_output")?);
        let (batches, pads) = match prefill {
            CoreMlPrefill::Auto => (is_safe, has_last_token && slices),
            CoreMlPrefill::Single => (false, false),
            forced => {
                ensure!(
                    !self.chunks[1].is_empty(),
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
        Ok(Feeding {
            context,
            batch: if batches { batch } else { 1 },
            pads: pads && may_pad,
            rotates_from,
            rewinds_within: if never_rewinds { 0 } else { rotates_from.unwrap_or(usize::MAX) },
            has_last_token: has_last_token && self.head.is_some(),
        })
    }

    fn check_ops(&self, places: &[Place]) -> Result<()> {
        let used =
            |index: usize| places.iter().filter(move |place| place.part == index).map(|&place| self.function(place));
        check_ops(self.parts.iter().enumerate().map(|(index, part)| (part, used(index).collect())))
    }
}

fn ensure_agrees(holds: bool, fault: impl FnOnce() -> tokenmill_core::Error) -> Result<()> {
    if holds { Ok(()) } else { Err(fault()) }
}

impl Bundle {
    /// Reads and checks every part. No weight is loaded.
    pub fn open(folder: &Folder, target: Target, prefill: CoreMlPrefill) -> Result<Self> {
        let (layout, mut warnings) = (Layout::open(folder)?, Vec::new());
        let feeding = layout.feeding(prefill, &mut warnings)?;
        let mut passes: [Vec<Stage>; 4] = Default::default();
        for (index, pass) in passes.iter_mut().enumerate() {
            let (is_batch, rotates) = (index % 2 == 1, index >= 2);
            if (!is_batch || feeding.batch > 1) && (!rotates || feeding.rotates_from.is_some()) {
                *pass = layout.pass(index, if is_batch { feeding.batch } else { 1 }, feeding.context)?;
            }
        }
        let head_stage = layout.head_stage(&passes, feeding)?;
        if let Target::Portable(_) = target {
            layout.check_ops(&Vec::from_iter(passes.iter().flatten().chain(&head_stage).map(|stage| stage.place)))?;
        }
        let head = layout.head()?;
        if head.is_argmax {
            warnings.push("this bundle picks each token itself (`argmax_in_model`), so decoding is greedy".into());
        }
        let summary = layout.summary(&head, feeding, warnings)?;
        Ok(Self { parts: layout.parts, passes, head_stage, head, feeding, target, summary })
    }

    /// What the model is.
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
