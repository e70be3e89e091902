//! The [`Runner`] of an ANEMLL bundle. It splits each step into calls of the bundle's functions, which take either one
//! token or one full prefill batch.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::Instant,
};

use tokenmill_core::{Batch, Limits, OpTime, PAGE_SIZE, Result, Runner, StateEdit, ensure, error};

use crate::{
    Bundle, Executor,
    bundle::{FunctionId, INFER, INFER_ROTATE, LmHead, PREFILL, PREFILL_ROTATE, PrefillPolicy, Stage, StageInput},
    program::{Function, Part},
    tensor::{Tensor, zeros},
};

/// The most tokens in a step when they are fed one at a time, so that a cancelled request stops soon.
const SINGLE_ROWS: usize = 16;

/// A loaded [`Stage`].
struct LoadedStage {
    function: usize,
    states: usize,
    inputs: Vec<StageInput>,
    outputs: Vec<String>,
    path: PathBuf,
    /// The index of its entry in the profile.
    entry: usize,
}

pub(crate) struct BundleRunner {
    executor: Box<dyn Executor>,
    passes: [Vec<LoadedStage>; 4],
    head_call: Option<LoadedStage>,
    head: LmHead,
    policy: PrefillPolicy,
    limits: Limits,
    /// For each state set, a function that declares all its states.
    owners: Vec<usize>,
    /// The tokens of the sequence after the last step.
    tokens: Vec<u32>,
    /// The input embeddings that stand for some of them, by their positions.
    embeds: BTreeMap<usize, Vec<f32>>,
    /// Whether the states hold exactly `tokens`. That is false at first, and after a failed step.
    states_are_valid: bool,
    logits: Vec<f32>,
    profile: Vec<OpTime>,
}

/// Makes the `'static` name that a profile entry needs. There are few names, and each is leaked only once.
fn interned(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(name);
    name
}

/// Picks the stage whose function creates each state set. There is one set if some stage declares every state, and
/// otherwise one set per chunk.
fn owners<'a>(parts: &[Part], stages: &[&'a Stage]) -> Result<Vec<&'a Stage>> {
    let states = |stage: &Stage| &parts[stage.function_id.part].functions[stage.function_id.function].states;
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
            let path = parts[members[0].function_id.part].path.display();
            error!(Model, "the functions of {path} declare different states; use parts of one conversion")
        })
    };
    (0..chunks).map(own).collect()
}

impl BundleRunner {
    pub fn new(bundle: Bundle, mut executor: Box<dyn Executor>, context: usize) -> Result<Self> {
        let embed_width = Some(bundle.summary()).filter(|it| it.takes_embeds).map_or(0, |it| it.sizes.width);
        let Bundle { parts, passes, head_stage, head, policy, .. } = bundle;
        // ANEMLL's own runtimes take the states from a chunk's prefill, and from a monolithic model's infer.
        let order = if head_stage.is_some() {
            [PREFILL, INFER, INFER_ROTATE, PREFILL_ROTATE]
        } else {
            [INFER, PREFILL, INFER_ROTATE, PREFILL_ROTATE]
        };
        let stages = Vec::from_iter(order.iter().flat_map(|&pass| &passes[pass]).chain(&head_stage));
        let owners = owners(&parts, &stages)?;

        let mut function_ids = Vec::from_iter(stages.iter().map(|stage| stage.function_id));
        function_ids.sort_by_key(|function_id| (function_id.part, function_id.function));
        function_ids.dedup();
        let number =
            |function_id: FunctionId| function_ids.iter().position(|&own| own == function_id).unwrap_or_default();
        let mut profile = Vec::new();
        let mut entries = HashMap::new();
        let mut call = |stage: &Stage| {
            let part = &parts[stage.function_id.part];
            let entry = *entries.entry(stage.name.clone()).or_insert_with(|| {
                profile.push(OpTime::new(interned(&stage.name)));
                profile.len() - 1
            });
            LoadedStage {
                function: number(stage.function_id),
                states: stage.chunk.filter(|_| owners.len() > 1).unwrap_or(0),
                inputs: stage.inputs.clone(),
                outputs: part.functions[stage.function_id.function]
                    .outputs
                    .iter()
                    .map(|port| port.name.clone())
                    .collect(),
                path: part.path.clone(),
                entry,
            }
        };
        let calls = passes.each_ref().map(|pass| pass.iter().map(&mut call).collect());
        let head_call = head_stage.as_ref().map(&mut call);

        // Each part is dropped once it is loaded, and with it any unzipped weights that were packed.
        for (index, part) in parts.into_iter().enumerate() {
            let used = function_ids.iter().filter(|function_id| function_id.part == index);
            let functions: Vec<&Function> = used.map(|function_id| &part.functions[function_id.function]).collect();
            executor.load(&part, &functions).map_err(|error| error.in_file(&part.path))?;
        }
        let rows = if policy.batch > 1 { policy.batch } else { SINGLE_ROWS };
        let limits = Limits {
            rows,
            output_rows: rows.min(SINGLE_ROWS),
            input_embed_rows: if embed_width > 0 { rows } else { 0 },
            input_embed_width: embed_width,
            sequences: 1,
            context,
            // The pages have no memory behind them. The extra one is for the engine's copy of a partial page.
            pages: context.div_ceil(PAGE_SIZE) + 1,
            vocabulary: head.vocabulary,
            unpaged: Some(policy.rewinds_within),
            ..Limits::default()
        };
        let owners = owners.iter().map(|stage| number(stage.function_id)).collect();
        Ok(Self {
            executor,
            passes: calls,
            head_call,
            head,
            policy,
            limits,
            owners,
            tokens: Vec::new(),
            embeds: BTreeMap::new(),
            states_are_valid: false,
            logits: Vec::new(),
            profile,
        })
    }

    /// Feeds the tokens from position `at` on, and computes the logits of those from `first_output` on.
    fn feed(&mut self, mut at: usize, first_output: usize) -> Result<()> {
        let PrefillPolicy { context, batch, pads, rotates_from, rewinds_within, has_last_token } = self.policy;
        let end = self.tokens.len();
        while at < end {
            let is_rotated = rotates_from.is_some_and(|window| at >= window);
            let (infer, prefill) = if is_rotated { (INFER_ROTATE, PREFILL_ROTATE) } else { (INFER, PREFILL) };
            let has_room = at + batch <= rotates_from.filter(|_| !is_rotated).unwrap_or(context);
            // A prefill call yields no logits, except in some bundles for its last token. So it may include a token
            // whose logits are needed only as that last token, or if the state can be rewound to feed it again.
            let ends_on_output = has_last_token && at + batch == first_output + 1;
            let reach = first_output + usize::from(ends_on_output || at + batch <= rewinds_within);
            let len = reach.min(end).saturating_sub(at).min(batch);
            let is_batch =
                len > 1 && has_room && (len == batch || (pads && !is_rotated)) && !self.passes[prefill].is_empty();
            if is_batch {
                let gives_logits = ends_on_output && len == batch;
                self.pass(prefill, at..at + len, batch, gives_logits)?;
                at = if gives_logits { at + len } else { first_output.min(at + len) };
            } else {
                self.pass(infer, at..at + 1, 1, at >= first_output)?;
                at += 1;
            }
        }
        Ok(())
    }

    /// Runs one pass over the tokens at some positions, padded to `slots`.
    fn pass(&mut self, pass: usize, positions: Range<usize>, slots: usize, wants_logits: bool) -> Result<()> {
        let first = positions.start;
        let tokens = &self.tokens[positions.clone()];
        let mut embeds = self.embeds.range(positions).peekable();
        let mut outputs: Vec<(&str, Tensor)> = Vec::new();
        let latest = |outputs: &[(&str, Tensor)], name: &str| {
            let found = outputs.iter().rfind(|(own, _)| *own == name).map(|(_, tensor)| tensor.clone());
            found.ok_or_else(|| error!(Model, "the bundle gave no `{name}`; convert the model again"))
        };
        for call in self.passes[pass].iter().chain(self.head_call.iter().filter(|_| wants_logits)) {
            let started = Instant::now();
            let input = |input: &StageInput| {
                Ok(match *input {
                    StageInput::Tokens => Tensor::new(
                        &[1, slots],
                        (0..slots).map(|slot| tokens.get(slot).map_or(0, |&id| id as i32)).collect(),
                    ),
                    StageInput::Positions => {
                        Tensor::new(&[slots], (first..first + slots).map(|position| position as i32).collect())
                    }
                    StageInput::FirstPosition => Tensor::new(&[1], vec![first as i32]),
                    StageInput::CausalMask(width) => {
                        let mut mask = zeros(&[slots, width])?;
                        for (visible, row) in (first + 1..).zip(mask.chunks_exact_mut(width)) {
                            row[visible..].fill(f32::NEG_INFINITY);
                        }
                        Tensor::new(&[1, 1, slots, width], mask)
                    }
                    StageInput::UpdateMask(len) => {
                        let mut mask = zeros::<f32>(&[len, slots])?;
                        for slot in (0..tokens.len()).filter(|slot| first + slot < len) {
                            mask[(first + slot) * slots + slot] = 1.0;
                        }
                        Tensor::new(&[1, 1, len, slots], mask)
                    }
                    StageInput::Earlier(index) => outputs[index].1.clone(),
                    StageInput::Last => latest(&outputs, "output_hidden_states")?,
                })
            };
            let inputs = call.inputs.iter().map(input).collect::<Result<_>>()?;
            let mut results =
                self.executor.predict(call.function, call.states, inputs).map_err(|error| error.in_file(&call.path))?;
            // Only a bundle whose first call looks up the embeddings is given any.
            if embeds.peek().is_some() {
                let rows = embeds.by_ref().map(|(position, row)| (position - first, &row[..]));
                results[0] = replace_rows(&results[0], rows)?;
            }
            outputs.extend(call.outputs.iter().map(String::as_str).zip(results));
            let entry = &mut self.profile[call.entry];
            entry.calls += 1;
            entry.time += started.elapsed();
        }
        if wants_logits { self.head.read(|name| latest(&outputs, name), &mut self.logits) } else { Ok(()) }
    }
}

/// Puts other embeddings in some slots of those that were looked up.
fn replace_rows<'a>(embeddings: &Tensor, rows: impl Iterator<Item = (usize, &'a [f32])>) -> Result<Tensor> {
    let mut values: Vec<f32> = embeddings.to_vec()?;
    for (slot, row) in rows {
        let place = values.get_mut(slot * row.len()..(slot + 1) * row.len());
        let place = place.filter(|_| embeddings.shape().last() == Some(&row.len()));
        place
            .ok_or_else(|| error!(Model, "the bundle's embeddings have another shape; feed it token ids"))?
            .copy_from_slice(row);
    }
    Ok(Tensor::new(embeddings.shape(), values))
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
            let can_resume =
                self.states_are_valid && span.start > 0 && (span.start == held || held <= self.policy.rewinds_within);
            if !can_resume {
                for (states, &function) in self.owners.iter().enumerate() {
                    self.executor.renew(states, function);
                }
            }
            self.tokens.truncate(span.start);
            self.tokens.extend_from_slice(batch.tokens());
            self.embeds.split_off(&span.start);
            for (position, row) in (span.start..).zip(span.rows.clone()) {
                let embed = batch.input_embed_for(row, self.limits.input_embed_width);
                self.embeds.extend(embed.map(|embed| (position, embed.to_vec())));
            }
            self.states_are_valid = false;
            let resume_at = if can_resume { span.start } else { 0 };
            self.feed(resume_at, span.end() - batch.output_rows().len())?;
            self.states_are_valid = true;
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
