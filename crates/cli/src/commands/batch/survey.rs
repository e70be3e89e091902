//! Sets the input against what the output holds, to find the lines that are left to answer.

use std::{collections::HashMap, fmt, str::FromStr};

use tokenmill::Result;
use tokenmill_core::{ensure, error};

use super::{
    input::Input,
    lineup::{Demand, KnownNames, Lineup},
    output_file::Records,
    record::{Fingerprint, Held, Kind},
    request::{Entry, Key, Request, Target, digest},
};

/// Lines that are not blank are dealt to the shards in turn.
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

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.index, self.count)
    }
}

/// A line that needs a record.
pub struct Task {
    pub line: u64,
    /// The key that it had in the survey.
    pub key: Key,
    pub repeats: Option<u64>,
}

#[derive(Default)]
pub struct Survey {
    /// In the order of the input.
    pub tasks: Vec<Task>,
    pub demand: Demand,
    /// The lines of this shard that have their answer, and those that have an error which still holds.
    pub answered: u64,
    pub refused: u64,
    /// The lines of the output that must go, in order. No answer goes unless it is there twice.
    pub stale: Vec<u64>,
    /// The errors of tasks, by their lines in the input.
    errors: HashMap<u64, Held>,
    /// Each that the answers have, with the first line of the output that has it.
    origins: HashMap<Origin, u64>,
}

/// The model that a request asked for, and the one that answered it.
#[derive(PartialEq, Eq, Hash)]
struct Origin {
    target: Target,
    fingerprint: Fingerprint,
}

impl Survey {
    /// Every shard reads every line, since a `custom_id` can repeat one of another shard.
    pub fn take(input: &Input, shard: Shard, known: &KnownNames, records: Records, output: &str) -> Result<Self> {
        let (mut held, mut ids) = (records.by_key, HashMap::<Key, u64>::new());
        let mut survey = Self { stale: records.repeated, ..Self::default() };
        for (place, line) in input.lines()?.enumerate() {
            let line = line?;
            let earlier = |id: &str| {
                Some(*ids.entry(digest(&[id.as_bytes()])).or_insert(line.number)).filter(|&first| first != line.number)
            };
            let Entry { label, request } = Entry::read(&line, earlier);
            if let Ok(request) = &request {
                survey.demand.add(request, line.text.as_ref().map_or(0, Vec::len));
            }
            let (answer, error) = (held.remove(&label.key), held.remove(&label.error_key()));
            let is_ours = place % shard.count == shard.index;
            match (answer, error) {
                (Some(Held { line, .. }), _) | (_, Some(Held { line, .. })) if !is_ours => {
                    let remedy = "give each shard its own --output, and keep the order of the input";
                    return Err(error!(Io, "line {line} of {output} belongs to another shard than {shard}; {remedy}"));
                }
                _ if !is_ours => {}
                (Some(answer), error) => {
                    survey.answered += 1;
                    let target = request.as_ref().map(Request::target).unwrap_or_default();
                    let origin = Origin { target, fingerprint: answer.fingerprint };
                    let first = survey.origins.entry(origin).or_insert(answer.line);
                    *first = answer.line.min(*first);
                    survey.stale.extend(error.map(|error| error.line));
                }
                (None, error) => {
                    // A line that already has an error does not hold up the rest of a job that has begun.
                    if let (Ok(request), None) = (&request, error) {
                        known.check(request, label.line, &input.name)?;
                    }
                    survey.tasks.push(Task { line: label.line, key: label.key, repeats: label.repeats });
                    survey.errors.extend(error.map(|error| (label.line, error)));
                }
            }
        }
        let strays = || held.values().filter(|record| record.kind == Kind::Answer).map(|record| record.line);
        if let Some(first) = strays().min() {
            return Err(error!(
                Io,
                "{output} has answers to requests that are not in {}, or have been changed ({} in all, the first on its \
                 line {first}); delete those answers, or give another --output",
                input.name,
                strays().count()
            ));
        }
        survey.stale.extend(held.values().map(|error| error.line));
        Ok(survey)
    }

    /// Checks that these are the models that began the job, and keeps the errors that they would give again.
    pub fn compare(&mut self, lineup: &Lineup, output: &str) -> Result<()> {
        let mut origins = Vec::from_iter(&self.origins);
        origins.sort_by_key(|&(_, line)| line);
        for (origin, line) in origins {
            ensure!(
                lineup.would_answer(&origin.target, origin.fingerprint)?,
                Io,
                "line {line} of {output} was answered with another model, or another config, tokenizer, chat template, \
                 --quant or --kv{}; use the same ones, or give another --output",
                if origin.target.truncates { ", or was truncated to another --context" } else { "" }
            );
        }
        let errors = std::mem::take(&mut self.errors);
        self.tasks.retain(|task| {
            let Some(error) = errors.get(&task.line) else { return true };
            let holds = error.kind == Kind::Refusal && error.fingerprint == lineup.fingerprint;
            if holds {
                self.refused += 1
            } else {
                self.stale.push(error.line)
            }
            !holds
        });
        self.stale.sort_unstable();
        Ok(())
    }
}
