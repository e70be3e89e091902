//! The models of a job: the cache that they get, the names that lines call them by, and their fingerprints.

use std::{cell::OnceCell, path::Path, sync::Arc};

use tokenmill::{LoadOptions, Result, internal};
use tokenmill_core::{PAGE_SIZE, ensure};

use super::{
    Args,
    fingerprint::{self, Snapshot},
    record::Fingerprint,
    request::{Key, Request, Target},
};
use crate::{
    Outcome,
    commands::models::CACHE_MEMORY,
    output::note,
    server::{
        Need, Refusal, Served,
        direct::{self, Begun},
        is_called,
    },
};

/// Guesses, for the size of the cache. If they fall short, some requests wait for others.
const BYTES_PER_TOKEN: usize = 4;
const REPLY_TOKENS: u64 = 256;

/// What the whole input asks of the models.
#[derive(Default)]
pub struct Demand {
    /// A guess at the most tokens in a prompt and its reply.
    tokens: u64,
}

impl Demand {
    pub fn add(&mut self, Request { route, body }: &Request, bytes: usize) {
        if route.need == Need::Text {
            let limit =
                ["max_completion_tokens", "max_tokens", "max_output_tokens"].iter().find_map(|key| body[key].as_u64());
            self.tokens =
                self.tokens.max(limit.unwrap_or(REPLY_TOKENS).saturating_add((bytes / BYTES_PER_TOKEN) as u64));
        }
    }

    /// Finished requests fill whatever the cache is given. With only the room that a full batch needs anyway, memory
    /// does not grow with the number of lines, and the prefixes that they share still stay.
    fn cache_memory(&self, model: &Path, options: &LoadOptions, parallel: usize) -> Result<u64> {
        // Embeddings need no cache.
        if self.tokens == 0 {
            return Ok(0);
        }
        let info = internal::outline(model, options)?;
        let tokens = (self.tokens.min(info.context as u64) + 1).next_multiple_of(PAGE_SIZE as u64) + PAGE_SIZE as u64;
        // Running requests always have the room of one context, and take only what they use of that.
        if tokens.saturating_mul(parallel as u64) <= info.context as u64 {
            return Ok(0);
        }
        let pages = tokens * info.cache_bytes_per_token;
        // A model with windows or recurrent layers gives those half of its cache.
        let each = if info.cache_bytes_per_sequence > 0 { 2 * pages.max(info.cache_bytes_per_sequence) } else { pages };
        Ok(each.saturating_mul(parallel as u64).min(if options.context.is_some() { u64::MAX } else { CACHE_MEMORY }))
    }
}

/// What lines may call the models. This is known before they are loaded.
pub struct KnownNames<'a> {
    pub names: &'a [String],
    pub aliases: Vec<String>,
}

impl KnownNames<'_> {
    /// Refuses the job if a line is meant for another model.
    pub fn check(&self, request: &Request, line: u64, input: &str) -> Result<()> {
        let Some(name) = request.model() else { return Ok(()) };
        let is_known = self.names.iter().chain(&self.aliases).any(|known| is_called(known, name));
        let shown: String = name.chars().take(100).collect();
        ensure!(
            is_known,
            InvalidInput,
            "line {line} of {input} asks for the model {shown:?}, but this job has {}; load that model with -m, or let \
             another answer for it with --name {shown:?}",
            self.names.join(" and ")
        );
        Ok(())
    }
}

pub struct Lineup {
    models: Vec<Arc<Served>>,
    /// Of each model: what decides its answers.
    fingerprints: Vec<Fingerprint>,
    /// The same as version 1 had them. They are worked out only for an output that needs them.
    old_fingerprints: OnceCell<Result<Vec<Fingerprint>>>,
    options: LoadOptions,
    /// Of them all: what decides which lines are refused.
    pub fingerprint: Fingerprint,
}

impl Lineup {
    /// There is a name and a snapshot for each model.
    pub fn load(
        args: &Args,
        names: Vec<String>,
        mut options: LoadOptions,
        snapshots: &[Snapshot],
        demand: &Demand,
    ) -> Outcome<Self> {
        internal::favour_throughput(&mut options);
        let size_cache = |model: &Path, options: &mut LoadOptions| {
            if options.cache_memory.is_none() {
                options.cache_memory = Some(demand.cache_memory(model, options, args.parallel)?);
            }
            Ok(())
        };
        let models = args.models.load(names, options.clone(), 0, size_cache)?;
        let models: Vec<_> = models.into_iter().map(Arc::new).collect();
        if models.iter().any(|served| served.model.info().gpu.is_some()) {
            note!("warning: on a GPU, answers can depend on how the work is split; --device cpu makes them the same");
        }
        let mut fingerprints = Vec::new();
        let mut facts = vec![env!("CARGO_PKG_VERSION").to_owned()];
        for (served, snapshot) in models.iter().zip(snapshots) {
            let own = snapshot.fingerprint(&served.model, &options)?;
            fingerprints.push(own);
            facts.push(format!("{own} {} {}", served.model.info().context, served.name));
        }
        let fingerprint = fingerprint::of_facts(&facts);
        Ok(Self { models, fingerprints, old_fingerprints: OnceCell::new(), options, fingerprint })
    }

    /// Whether an answer with this fingerprint came from the model that would take its request now. If the request names
    /// none of the models, one of them may have been renamed since, so any will do.
    pub fn would_answer(&self, target: &Target, fingerprint: Fingerprint) -> Result<bool> {
        let need = if target.is_embedding { Need::Embeddings } else { Need::Text };
        let chosen = direct::choose(&self.models, target.name.as_deref(), need);
        let mut candidates = match chosen.ok().and_then(|served| self.index_of(served)) {
            Some(index) => index..index + 1,
            None => 0..self.models.len(),
        };
        if candidates.clone().any(|index| self.fingerprint_of(index, target) == fingerprint) {
            return Ok(true);
        }
        let old = self.old_fingerprints.get_or_init(|| {
            self.models.iter().map(|served| fingerprint::of_version_1(served.model.info(), &self.options)).collect()
        });
        let old = old.as_ref().map_err(Clone::clone)?;
        Ok(candidates.any(|index| old[index] == fingerprint))
    }

    /// The fingerprint of a model's answer to such a request.
    fn fingerprint_of(&self, index: usize, target: &Target) -> Fingerprint {
        let own = self.fingerprints[index];
        let context = self.models[index].model.info().context;
        if target.truncates { fingerprint::of_facts(&[format!("{own} truncated to {context}")]) } else { own }
    }

    fn index_of(&self, served: &Arc<Served>) -> Option<usize> {
        self.models.iter().position(|other| Arc::ptr_eq(other, served))
    }

    /// Fails if a model could answer no more lines.
    pub fn check_health(&self) -> Result<()> {
        let checked = self.models.iter().try_for_each(|served| internal::check_health(&served.model));
        checked.map_err(|cause| tokenmill_core::error!(Runtime, "{cause}; run the same command again to go on"))
    }

    /// Also returns the fingerprint of the model that took it.
    pub fn begin(&self, request: Request, key: Key) -> Result<(Begun<'_>, Fingerprint), Refusal> {
        let begun = direct::begin(&self.models, request.route, &request.body, u128::from_be_bytes(key))?;
        let index = self.index_of(begun.served);
        let fingerprint = index.map_or(self.fingerprint, |index| self.fingerprint_of(index, &request.target()));
        Ok((begun, fingerprint))
    }
}
