//! The models of a job: the size of their KV caches, the names by which lines call them, and their fingerprints.

use std::{cell::OnceCell, path::Path, sync::Arc};

use tokenmill::{ErrorKind, LoadOptions, Model, ModelInfo, Result};
use tokenmill_core::{PAGE_SIZE, ensure};
use tokenmill_server::{
    ApiError, ModelKind, ServedModel, StatusCode, choose_model_by_name, name_matches,
    offline::{self, PendingResponse},
};

use super::{
    fingerprint::{self, Fingerprint, Snapshot},
    request::{BatchRequest, ModelTarget, RecordKey},
};
use crate::{
    commands::models::{CACHE_MEMORY, ModelListArgs},
    failure::Outcome,
    output::note,
};

/// Estimates for sizing the KV cache. If they are too low, some requests only wait for others.
const BYTES_PER_TOKEN: usize = 4;
const REPLY_TOKENS: u64 = 256;

/// What is known of the input's size before the models load.
#[derive(Default)]
pub struct InputStats {
    /// An estimate of the most tokens in one prompt and its reply.
    tokens: u64,
    /// Whether the prompts are known to start alike. The cache then keeps finished requests, to share parts of pages too.
    shares_prefix: bool,
}

impl InputStats {
    pub fn with_shared_prefix() -> Self {
        Self { shares_prefix: true, ..Self::default() }
    }

    pub fn add(&mut self, BatchRequest { route, body }: &BatchRequest, bytes: usize) {
        if route.model_kind == ModelKind::Text {
            let limit =
                ["max_completion_tokens", "max_tokens", "max_output_tokens"].iter().find_map(|key| body[key].as_u64());
            self.add_prompt(bytes, limit);
        }
    }

    pub fn add_prompt(&mut self, bytes: usize, max_tokens: Option<u64>) {
        self.tokens =
            self.tokens.max(max_tokens.unwrap_or(REPLY_TOKENS).saturating_add((bytes / BYTES_PER_TOKEN) as u64));
    }

    /// The memory for a model's KV cache: just what a full batch needs. Finished requests fill whatever the cache is
    /// given, so this keeps memory from growing with the number of lines, while shared prefixes still stay cached.
    fn cache_memory(&self, model: &Path, options: &LoadOptions, parallel: usize) -> Result<u64> {
        // Embeddings need no cache.
        if self.tokens == 0 {
            return Ok(0);
        }
        let info = ModelInfo::read_metadata(model, options)?;
        let tokens = (self.tokens.min(info.context as u64) + 1).next_multiple_of(PAGE_SIZE as u64) + PAGE_SIZE as u64;
        // Running requests always have one context's worth of KV cache, and allocate only the part that they use.
        if tokens.saturating_mul(parallel as u64) <= info.context as u64 && !self.shares_prefix {
            return Ok(0);
        }
        let pages = tokens * info.cache_bytes_per_token;
        // A model with sliding windows or recurrent layers gives half of its cache to their state.
        let each = if info.cache_bytes_per_sequence > 0 { 2 * pages.max(info.cache_bytes_per_sequence) } else { pages };
        Ok(each.saturating_mul(parallel as u64).min(if options.context.is_some() { u64::MAX } else { CACHE_MEMORY }))
    }
}

/// The names by which lines may call the models. They are known before the models load.
pub struct KnownNames<'a> {
    pub names: &'a [String],
    pub aliases: Vec<String>,
    /// Whether any of them is an adapter's.
    pub has_adapters: bool,
}

impl KnownNames<'_> {
    /// Rejects the job if a line is meant for another model.
    pub fn check(&self, request: &BatchRequest, line: u64, input: &str) -> Result<()> {
        let Some(name) = request.model() else {
            ensure!(
                !self.has_adapters,
                InvalidInput,
                "line {line} of {input} names no model, so no adapter would apply to it; set its `model` to one of: {}",
                self.names.join(", ")
            );
            return Ok(());
        };
        let is_known = self.names.iter().chain(&self.aliases).any(|known| name_matches(known, name));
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

pub struct ModelSet {
    models: Vec<Arc<ServedModel>>,
    /// For each model, the fingerprint of what decides its answers.
    fingerprints: Vec<Fingerprint>,
    /// For each model, that of its vision tower. It is computed only for a line with an image.
    vision_fingerprints: Vec<OnceCell<Result<Fingerprint>>>,
    /// The same fingerprints in version 1. They are computed only for an output that needs them.
    old_fingerprints: OnceCell<Result<Vec<Fingerprint>>>,
    options: LoadOptions,
    /// The fingerprint of the whole set, which covers what decides whether a line is rejected.
    pub fingerprint: Fingerprint,
}

impl ModelSet {
    /// There is a name and a snapshot for each model.
    pub fn load(
        args: &ModelListArgs,
        parallel: usize,
        names: Vec<String>,
        mut options: LoadOptions,
        snapshots: &[Snapshot],
        stats: &InputStats,
    ) -> Outcome<Self> {
        options.throughput_mode = true;
        let size_cache = |model: &Path, options: &mut LoadOptions| {
            if options.cache_memory.is_none() {
                options.cache_memory = Some(stats.cache_memory(model, options, parallel)?);
            }
            Ok(())
        };
        let models = args.load(names, options.clone(), 0, size_cache)?;
        let models: Vec<_> = models.into_iter().map(Arc::new).collect();
        if models.iter().filter_map(|served| served.model.info().gpu.as_ref()).any(|gpu| !gpu.is_batch_invariant) {
            note!("warning: on this GPU, answers can depend on how the work is split; --batch-invariant prevents that");
        }
        let mut fingerprints = Vec::new();
        let mut parts = vec![env!("CARGO_PKG_VERSION").to_owned()];
        for (index, served) in models.iter().enumerate() {
            // A job with adapters has one model, which comes before them.
            let own = match snapshots.get(index) {
                Some(snapshot) => snapshot.fingerprint(&served.model, &options)?,
                None => snapshots[0].adapter_fingerprint(fingerprints[0], index - 1, &options)?,
            };
            fingerprints.push(own);
            parts.push(format!("{own} {} {}", served.model.info().context, served.name));
            if served.model.info().can_see {
                parts.push(format!("images of {:?} tokens", options.image_tokens));
            }
        }
        let fingerprint = fingerprint::of_parts(&parts);
        let vision_fingerprints = vec![OnceCell::new(); models.len()];
        Ok(Self { models, fingerprints, vision_fingerprints, old_fingerprints: OnceCell::new(), options, fingerprint })
    }

    /// Whether an answer with this fingerprint came from the model that would take its request now. If the request names
    /// none of the models, one of them may have been renamed since, so any will do.
    pub fn would_answer(&self, target: &ModelTarget, fingerprint: Fingerprint) -> Result<bool> {
        let chosen = choose_model_by_name(&self.models, target.name.as_deref(), target.kind);
        let mut candidates = match chosen.ok().and_then(|served| self.index_of(served)) {
            Some(index) => index..index + 1,
            None => 0..self.models.len(),
        };
        for index in candidates.clone() {
            if self.fingerprint_of(index, target)? == fingerprint {
                return Ok(true);
            }
        }
        let old = self.old_fingerprints.get_or_init(|| {
            self.models.iter().map(|served| fingerprint::of_version_1(served.model.info(), &self.options)).collect()
        });
        let old = old.as_ref().map_err(Clone::clone)?;
        Ok(candidates.any(|index| self.models[index].parent.is_none() && old[index] == fingerprint))
    }

    /// The fingerprint of a model's answer to such a request.
    fn fingerprint_of(&self, index: usize, target: &ModelTarget) -> Result<Fingerprint> {
        let own = self.fingerprints[index];
        let model = &self.models[index].model;
        if target.has_images {
            let vision = self.vision_fingerprints[index].get_or_init(|| fingerprint::of_vision(model, &self.options));
            return Ok(fingerprint::of_parts(&[format!("{own} seeing with {}", vision.clone()?)]));
        }
        let context = model.info().context;
        Ok(if target.truncates { fingerprint::of_parts(&[format!("{own} truncated to {context}")]) } else { own })
    }

    /// The one model of a job, with all its adapters applied, and the fingerprint of both.
    pub fn with_all_adapters(&self) -> Result<(Model, Fingerprint)> {
        let model = &self.models[0].model;
        let adapters = Vec::from_iter(model.info().adapters.iter().map(String::as_str));
        let parts = Vec::from_iter(self.fingerprints.iter().map(Fingerprint::to_string));
        Ok((model.with_adapters(&adapters)?, fingerprint::of_parts(&parts)))
    }

    fn index_of(&self, served: &Arc<ServedModel>) -> Option<usize> {
        self.models.iter().position(|other| Arc::ptr_eq(other, served))
    }

    /// Fails if a model could answer no more lines.
    pub fn check_health(&self) -> Result<()> {
        let checked = self.models.iter().try_for_each(|served| served.check_available());
        checked.map_err(|cause| cause.with_kind(ErrorKind::Runtime).append("; run the same command again to go on"))
    }

    /// Submits a request, and also returns the fingerprint that its answer will have.
    pub fn begin(&self, request: BatchRequest, key: RecordKey) -> Result<(PendingResponse<'_>, Fingerprint), ApiError> {
        let pending = offline::begin(&self.models, request.route, &request.body, u128::from_be_bytes(key))?;
        let index = self.index_of(pending.served);
        let fingerprint = index.map_or(Ok(self.fingerprint), |index| self.fingerprint_of(index, &request.target()));
        let fingerprint =
            fingerprint.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string()))?;
        Ok((pending, fingerprint))
    }
}
