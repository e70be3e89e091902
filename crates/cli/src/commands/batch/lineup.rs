//! The models of a job: the cache that they get, the names that lines call them by, and their fingerprints.

use std::{path::Path, sync::Arc};

use tokenmill::{LoadOptions, Result, internal};
use tokenmill_core::PAGE_SIZE;

use super::{
    Args, fingerprint,
    record::Fingerprint,
    request::{Key, Request},
};
use crate::{
    Outcome,
    commands::models::CACHE_MEMORY,
    output::note,
    server::{
        Need, Refusal, Served,
        direct::{self, Begun},
        named,
    },
};

/// Guesses, for the size of the cache. If they fall short, some requests wait for others.
const BYTES_PER_TOKEN: usize = 4;
const REPLY_TOKENS: u64 = 256;

/// What the whole input asks of the models.
#[derive(Default)]
pub struct Demand {
    /// The `model` of the first request for each kind of model.
    names: Vec<(Need, Option<String>)>,
    /// A guess at the most tokens in a prompt and its reply.
    tokens: u64,
}

impl Demand {
    pub fn add(&mut self, Request { route, body }: &Request, bytes: usize) {
        if self.names.iter().all(|(need, _)| *need != route.need) {
            self.names.push((route.need, body["model"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)));
        }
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

pub struct Lineup {
    models: Vec<Arc<Served>>,
    /// Of each model: what decides its answers.
    fingerprints: Vec<Fingerprint>,
    /// Of them all: what decides which lines are refused.
    pub fingerprint: Fingerprint,
    /// Names that the input has for the one model of a kind.
    adopted: Vec<(Need, String)>,
}

impl Lineup {
    pub fn load(args: &Args, names: Vec<String>, demand: &Demand) -> Outcome<Self> {
        let mut options = args.models.options(args.parallel);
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
        let fingerprints = models.iter().map(|served| fingerprint::of_model(served.model.info(), &options));
        let fingerprints = fingerprints.collect::<Result<Vec<_>>>()?;
        let adopted = if args.models.are_named() { Vec::new() } else { adopt(&models, demand) };

        let each = models.iter().zip(&fingerprints);
        let each = each.map(|(served, own)| format!("{own} {} {}", served.model.info().context, served.name));
        let facts: Vec<_> = each
            .chain(adopted.iter().map(|(_, name)| name.clone()))
            .chain([env!("CARGO_PKG_VERSION").into()])
            .collect();
        let fingerprint = fingerprint::of_facts(&facts.iter().map(String::as_bytes).collect::<Vec<_>>());
        Ok(Self { models, fingerprints, fingerprint, adopted })
    }

    pub fn has(&self, fingerprint: Fingerprint) -> bool {
        self.fingerprints.contains(&fingerprint)
    }

    pub fn has_stopped(&self) -> bool {
        self.models.iter().any(|served| internal::activity(&served.model).has_stopped)
    }

    /// Also returns the fingerprint of the model that took it.
    pub fn begin(&self, Request { route, mut body }: Request, key: Key) -> Result<(Begun<'_>, Fingerprint), Refusal> {
        if self.adopted.iter().any(|(need, name)| *need == route.need && body["model"] == **name) {
            body["model"].take();
        }
        let begun = direct::begin(&self.models, route, &body, u128::from_be_bytes(key))?;
        let place = self.models.iter().position(|served| Arc::ptr_eq(served, begun.served));
        Ok((begun, place.map_or(self.fingerprint, |place| self.fingerprints[place])))
    }
}

/// A file for OpenAI names one of their models throughout. Where only one of ours could be meant, that one answers.
fn adopt(models: &[Arc<Served>], demand: &Demand) -> Vec<(Need, String)> {
    let adopt = |(need, name): &(Need, Option<String>)| {
        let name = name.as_ref().filter(|name| named(models, name).is_err())?;
        let [served] = models.iter().filter(|served| served.kind() == *need).collect::<Vec<_>>()[..] else {
            return None;
        };
        let shown: String = name.chars().take(100).collect();
        note!("warning: the input asks for the model {shown:?}, and {} answers in its place", served.name);
        Some((*need, name.clone()))
    };
    demand.names.iter().filter_map(adopt).collect()
}
