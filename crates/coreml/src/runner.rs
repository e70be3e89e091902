//! Feeds the engine's steps to a bundle's functions, which take one token or one full batch.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::Instant,
};

use tokenmill_core::{Batch, Limits, OpTime, PAGE_SIZE, Result, Runner, StateEdit, ensure, error};

use crate::{
    Bundle, Executor,
    bundle::{Feeding, Head, Input, Place, Stage},
    program::{Function, Part},
    tensor::{Tensor, zeros},
};

/// A step of single tokens has no more than this, so that a cancelled request soon ends.
const SINGLE_ROWS: usize = 16;

/// A loaded [`Stage`].
struct Call {
    function: usize,
    states: usize,
    inputs: Vec<Input>,
    outputs: Vec<String>,
    path: PathBuf,
    /// Its entry in the profile.
    entry: usize,
}

pub(crate) struct BundleRunner {
    executor: Box<dyn Executor>,
    passes: [Vec<Call>; 4],
    head_call: Option<Call>,
    head: Head,
    feeding: Feeding,
    limits: Limits,
    /// For each set of states, a function that declares all of it.
    owners: Vec<usize>,
    /// The sequence as of the last step.
    tokens: Vec<u32>,
    /// Whether the states hold exactly that. They do not at first, or after a failure.
    is_sound: bool,
    logits: Vec<f32>,
    profile: Vec<OpTime>,
}

/// Profiles have static names. There are few of them, and each is kept once.
fn interned(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    name
}

/// The stages whose functions own the sets of states: one for all if it declares every state, or else one for each chunk.
fn owners<'a>(parts: &[Part], stages: &[&'a Stage]) -> Result<Vec<&'a Stage>> {
    let states = |stage: &Stage| &parts[stage.place.part].functions[stage.place.function].states;
    let covers = |owner: &Stage, stage: &Stage| {
        states(stage)
            .iter()
            .all(|state| states(owner).iter().any(|own| own.name == state.name && own.kind == state.kind))
    };
    let owner_of =
        |members: &[&'a Stage]| members.iter().copied().find(|owner| members.iter().all(|stage| covers(owner, stage)));
    if let Some(owner) = owner_of(stages) {
        return Ok(vec![owner]);
    }
    let chunks = stages.iter().filter_map(|stage| stage.chunk).max().map_or(0, |last| last + 1);
    let own = |chunk: usize| {
        let members = Vec::from_iter(stages.iter().copied().filter(|stage| stage.chunk == Some(chunk)));
        owner_of(&members).ok_or_else(|| {
            let path = parts[members[0].place.part].path.display();
            error!(Model, "the functions of {path} declare different states; use parts of one conversion")
        })
    };
    (0..chunks).map(own).collect()
}

impl BundleRunner {
    pub fn new(bundle: Bundle, mut executor: Box<dyn Executor>, context: usize) -> Result<Self> {
        let Bundle { parts, passes, head_stage, head, feeding, .. } = bundle;
        // ANEMLL's own runtimes take the states from a chunk's prefill, and from a monolithic model's infer.
        let order = if head_stage.is_some() { [1, 0, 2, 3] } else { [0, 1, 2, 3] };
        let stages = Vec::from_iter(order.iter().flat_map(|&pass| &passes[pass]).chain(&head_stage));
        let owners = owners(&parts, &stages)?;

        let mut places = Vec::from_iter(stages.iter().map(|stage| stage.place));
        places.sort_by_key(|place| (place.part, place.function));
        places.dedup();
        let number = |place: Place| places.iter().position(|&own| own == place).unwrap_or_default();
        let (mut profile, mut entries) = (Vec::new(), HashMap::new());
        let mut call = |stage: &Stage| {
            let part = &parts[stage.place.part];
            let entry = *entries.entry(stage.name.clone()).or_insert_with(|| {
                profile.push(OpTime::new(interned(&stage.name)));
                profile.len() - 1
            });
            Call {
                function: number(stage.place),
                states: stage.chunk.filter(|_| owners.len() > 1).unwrap_or(0),
                inputs: stage.inputs.clone(),
                outputs: part.functions[stage.place.function].outputs.iter().map(|port| port.name.clone()).collect(),
                path: part.path.clone(),
                entry,
            }
        };
        let (calls, head_call) =
            (passes.each_ref().map(|pass| pass.iter().map(&mut call).collect()), head_stage.as_ref().map(&mut call));

        // Each part is dropped once it is loaded, and with it any unzipped weights that were packed.
        for (index, part) in parts.into_iter().enumerate() {
            let used = places.iter().filter(|place| place.part == index);
            let functions: Vec<&Function> = used.map(|place| &part.functions[place.function]).collect();
            executor.load(&part, &functions).map_err(|error| error.in_file(&part.path))?;
        }
        let rows = if feeding.batch > 1 { feeding.batch } else { SINGLE_ROWS };
        let limits = Limits {
            rows,
            output_rows: rows.min(SINGLE_ROWS),
            sequences: 1,
            context,
            // The pages hold nothing. The extra one is for the engine's copy of a partial page.
            pages: context.div_ceil(PAGE_SIZE) + 1,
            vocabulary: head.vocabulary,
            unpaged: Some(feeding.rewinds_within),
            ..Limits::default()
        };
        let (owners, tokens, logits) =
            (owners.iter().map(|stage| number(stage.place)).collect(), Vec::new(), Vec::new());
        Ok(Self {
            executor,
            passes: calls,
            head_call,
            head,
            feeding,
            limits,
            owners,
            tokens,
            is_sound: false,
            logits,
            profile,
        })
    }

    /// Feeds the tokens from `at` on, and gets the logits of those from `first_wanted` on.
    fn feed(&mut self, mut at: usize, first_wanted: usize) -> Result<()> {
        let (Feeding { context, batch, pads, rotates_from, rewinds_within, has_last_token }, end) =
            (self.feeding, self.tokens.len());
        while at < end {
            let is_rotated = rotates_from.is_some_and(|window| at >= window);
            let (infer, prefill) = if is_rotated { (2, 3) } else { (0, 1) };
            let has_room = at + batch <= rotates_from.filter(|_| !is_rotated).unwrap_or(context);
            // A batch gives no logits. It may take a wanted token only if that can be fed again, or is its last.
            let ends_on_wanted = has_last_token && at + batch == first_wanted + 1;
            let reach = first_wanted + usize::from(ends_on_wanted || at + batch <= rewinds_within);
            let len = reach.min(end).saturating_sub(at).min(batch);
            let is_batch =
                len > 1 && has_room && (len == batch || (pads && !is_rotated)) && !self.passes[prefill].is_empty();
            if is_batch {
                let gives_logits = ends_on_wanted && len == batch;
                self.pass(prefill, at..at + len, batch, gives_logits)?;
                at = if gives_logits { at + len } else { first_wanted.min(at + len) };
            } else {
                self.pass(infer, at..at + 1, 1, at >= first_wanted)?;
                at += 1;
            }
        }
        Ok(())
    }

    /// Runs one pass over the tokens at some positions, padded to `slots`.
    fn pass(&mut self, pass: usize, positions: Range<usize>, slots: usize, wants_logits: bool) -> Result<()> {
        let (first, tokens) = (positions.start, &self.tokens[positions]);
        let mut outputs: Vec<(&str, Tensor)> = Vec::new();
        let latest = |outputs: &[(&str, Tensor)], name: &str| {
            let found = outputs.iter().rfind(|(own, _)| *own == name).map(|(_, tensor)| tensor.clone());
            found.ok_or_else(|| error!(Model, "the bundle gave no `{name}`; convert the model again"))
        };
        for call in self.passes[pass].iter().chain(self.head_call.iter().filter(|_| wants_logits)) {
            let started = Instant::now();
            let input = |input: &Input| {
                Ok(match *input {
                    Input::Tokens => Tensor::new(
                        &[1, slots],
                        (0..slots).map(|slot| tokens.get(slot).map_or(0, |&id| id as i32)).collect(),
                    ),
                    Input::Positions => {
                        Tensor::new(&[slots], (first..first + slots).map(|position| position as i32).collect())
                    }
                    Input::FirstPosition => Tensor::new(&[1], vec![first as i32]),
                    Input::CausalMask(width) => {
                        let mut mask = zeros(&[slots, width])?;
                        (first + 1..)
                            .zip(mask.chunks_exact_mut(width))
                            .for_each(|(seen, row)| row[seen..].fill(f32::NEG_INFINITY));
                        Tensor::new(&[1, 1, slots, width], mask)
                    }
                    Input::UpdateMask(len) => {
                        let mut mask = zeros::<f32>(&[len, slots])?;
                        (0..tokens.len())
                            .filter(|slot| first + slot < len)
                            .for_each(|slot| mask[(first + slot) * slots + slot] = 1.0);
                        Tensor::new(&[1, 1, len, slots], mask)
                    }
                    Input::Earlier(index) => outputs[index].1.clone(),
                    Input::Last => latest(&outputs, "output_hidden_states")?,
                })
            };
            let inputs = call.inputs.iter().map(input).collect::<Result<_>>()?;
            let results =
                self.executor.predict(call.function, call.states, inputs).map_err(|error| error.in_file(&call.path))?;
            outputs.extend(call.outputs.iter().map(String::as_str).zip(results));
            let entry = &mut self.profile[call.entry];
            (entry.calls, entry.time) = (entry.calls + 1, entry.time + started.elapsed());
        }
        if wants_logits { self.head.read(|name| latest(&outputs, name), &mut self.logits) } else { Ok(()) }
    }
}

impl Runner for BundleRunner {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn step(&mut self, batch: &Batch) -> Result<&[f32]> {
        batch.check(&self.limits)?;
        self.logits.clear();
        for span in batch.spans() {
            let held = self.tokens.len();
            ensure!(
                span.start <= held,
                Runtime,
                "a step begins at position {}, past the {held} that were fed",
                span.start
            );
            let can_go_on =
                self.is_sound && span.start > 0 && (span.start == held || held <= self.feeding.rewinds_within);
            if !can_go_on {
                self.owners.iter().enumerate().for_each(|(states, &function)| self.executor.renew(states, function));
            }
            self.tokens.truncate(span.start);
            self.tokens.extend_from_slice(batch.tokens());
            self.is_sound = false;
            self.feed(if can_go_on { span.start } else { 0 }, span.end() - batch.output_rows().len())?;
            self.is_sound = true;
        }
        Ok(&self.logits)
    }

    fn edit(&mut self, _: StateEdit) -> Result<()> {
        Ok(())
    }

    fn profile(&self) -> Vec<OpTime> {
        self.profile.iter().filter(|entry| entry.calls > 0).cloned().collect()
    }
}
