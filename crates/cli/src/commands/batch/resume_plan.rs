//! Compares the input with the records that the output already holds, to find the lines that are left to answer.

use std::{collections::HashMap, fmt, str::FromStr};

use tokenmill::Result;
use tokenmill_core::{ensure, error};

use super::{
    fingerprint::Fingerprint,
    model_set::{InputStats, KnownNames, ModelSet},
    record::{RecordKind, StoredRecord},
    request::{BatchRequest, ModelTarget, ParsedLine, RecordKey, digest},
    resumable_file::StoredRecords,
};
use crate::input_file::InputFile;

/// One of several parts of a job. Lines that are not blank are assigned to the shards round-robin.
#[derive(Clone, Copy)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok())) {
            Some((index, count)) if index < count => Ok(Self { index, count }),
            Some((_, count @ 1..)) => Err(format!("shards are counted from 0, so the last is {}/{count}", count - 1)),
            _ => Err("write it as 0/4, which is the first of four".into()),
        }
    }
}

impl Shard {
    /// Whether it has the line with this index among those that are not blank.
    pub fn has(self, index: usize) -> bool {
        index % self.count == self.index
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

/// A line that needs a record.
pub struct PendingLine {
    pub line: u64,
    /// The line's key when the plan was made, which shows if the line has changed since.
    pub key: RecordKey,
    /// The earlier line that has the same `custom_id`.
    pub repeats: Option<u64>,
}

#[derive(Default)]
pub struct ResumePlan {
    /// In the order of the input.
    pub pending: Vec<PendingLine>,
    pub stats: InputStats,
    /// How many lines of this shard already have an answer.
    pub answered: u64,
    /// How many have an error that these models would give again.
    pub rejected: u64,
    /// The lines of the output to remove, in order. An answer is removed only if it is a duplicate, or is to be redone.
    pub stale: Vec<u64>,
    /// The stored errors of pending lines, by their line numbers in the input.
    errors: HashMap<u64, StoredRecord>,
    /// The origins of the stored answers, each with the first line of the output that has it.
    origins: HashMap<Origin, u64>,
}

/// The model that a request asked for, and the one that answered it.
#[derive(PartialEq, Eq, Hash)]
struct Origin {
    target: ModelTarget,
    fingerprint: Fingerprint,
}

impl ResumePlan {
    /// Every shard reads every line, since a `custom_id` can repeat one of another shard.
    ///
    /// With `redo`, the lines that were changed or cut off are answered again.
    pub fn new(
        input: &InputFile,
        shard: Shard,
        known: &KnownNames,
        records: StoredRecords,
        output: &str,
        redo: bool,
    ) -> Result<Self> {
        let mut stored = records.by_key;
        // The first line of each `custom_id`, by its digest.
        let mut ids = HashMap::<RecordKey, u64>::new();
        let mut plan = Self { stale: records.repeated, ..Self::default() };
        for (index, line) in input.lines()?.enumerate() {
            let line = line?;
            let earlier = |id: &str| {
                Some(*ids.entry(digest(&[id.as_bytes()])).or_insert(line.number)).filter(|&first| first != line.number)
            };
            let ParsedLine { line_id, request } = ParsedLine::read(&line, earlier);
            if let Ok(request) = &request {
                plan.stats.add(request, line.text.as_ref().map_or(0, Vec::len));
            }
            let answer = stored.remove(&line_id.key);
            let error = stored.remove(&line_id.error_key());
            let is_ours = shard.has(index);
            let pending_line = PendingLine { line: line_id.line, key: line_id.key, repeats: line_id.repeats };
            match (answer, error) {
                (Some(StoredRecord { line, .. }), _) | (_, Some(StoredRecord { line, .. })) if !is_ours => {
                    let remedy = "give each shard its own --output, and keep the order of the input";
                    return Err(error!(Io, "line {line} of {output} belongs to another shard than {shard}; {remedy}"));
                }
                _ if !is_ours => {}
                (Some(answer), error) => {
                    if redo && answer.is_cut_off {
                        plan.stale.push(answer.line);
                        plan.pending.push(pending_line);
                    } else {
                        plan.answered += 1;
                    }
                    let target = request.as_ref().map(BatchRequest::target).unwrap_or_default();
                    let origin = Origin { target, fingerprint: answer.fingerprint };
                    let first = plan.origins.entry(origin).or_insert(answer.line);
                    *first = answer.line.min(*first);
                    plan.stale.extend(error.map(|error| error.line));
                }
                (None, error) => {
                    // An unknown model stops the job, unless an earlier run has already recorded an error for the line.
                    if let (Ok(request), None) = (&request, error) {
                        known.check(request, line_id.line, &input.name)?;
                    }
                    plan.pending.push(pending_line);
                    match error {
                        Some(error) if redo && error.is_cut_off => plan.stale.push(error.line),
                        _ => plan.errors.extend(error.map(|error| (line_id.line, error))),
                    }
                }
            }
        }
        // The answers to lines that were changed, and then to lines that are gone.
        for is_changed in [true, false].into_iter().filter(|&is_changed| !(is_changed && redo)) {
            let is_stray = |record: &&StoredRecord| {
                record.kind == RecordKind::Answer && ids.contains_key(&record.id) == is_changed
            };
            let strays = stored.values().filter(is_stray).map(|record| record.line);
            if let Some(first) = strays.clone().min() {
                let (problem, remedy) = match is_changed {
                    true => ("have been changed in", "add --redo to answer them again"),
                    false => ("are not in", "delete those answers"),
                };
                return Err(error!(
                    Io,
                    "{output} has answers to requests that {problem} {} ({} in all, the first on its line {first}); {remedy}, \
                     or give another --output",
                    input.name,
                    strays.count()
                ));
            }
        }
        plan.stale.extend(stored.values().map(|record| record.line));
        Ok(plan)
    }

    /// Checks that these models are the ones that gave the stored answers. Stored errors that they would give again are
    /// kept, and the others are marked as stale.
    pub fn check_models(&mut self, models: &ModelSet, output: &str) -> Result<()> {
        let mut origins = Vec::from_iter(&self.origins);
        origins.sort_by_key(|&(_, line)| line);
        for (origin, line) in origins {
            ensure!(
                models.would_answer(&origin.target, origin.fingerprint)?,
                Io,
                "line {line} of {output} was answered with another model, or another config, tokenizer, chat template, \
                 --lora, --quant or --kv{}{}; use the same ones, or give another --output",
                if origin.target.has_images { ", or another mmproj file or --image-tokens" } else { "" },
                if origin.target.truncates { ", or was truncated to another --context" } else { "" }
            );
        }
        let errors = std::mem::take(&mut self.errors);
        self.pending.retain(|pending_line| {
            let Some(error) = errors.get(&pending_line.line) else { return true };
            let holds = error.kind == RecordKind::ClientError && error.fingerprint == models.fingerprint;
            if holds {
                self.rejected += 1
            } else {
                self.stale.push(error.line)
            }
            !holds
        });
        self.stale.sort_unstable();
        Ok(())
    }
}
