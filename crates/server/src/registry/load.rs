//! Loads a model for a request, after making room for it.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use tokenmill::{Error, ErrorKind, LoadOptions, Model, ModelInfo};

use super::{
    ModelSpec,
    pool::{Pool, lock},
};
use crate::{
    disclosure::without_paths,
    error::{ApiError, Result},
    flags::message_with_flags,
    inference::ServedModel,
    logger::LogLevel,
};

/// As much as the main thread has.
pub(super) const STACK_BYTES: usize = 8 << 20;

/// How long a load waits for memory that busy models hold.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// Other models are unloaded before a context that was not set is cut to less than this.
const USEFUL_CONTEXT: usize = 4096;

pub(super) fn load(pool: &Pool, spec: &ModelSpec) -> Result<ServedModel> {
    let deadline = Instant::now() + MAX_WAIT;
    loop {
        let loading = lock(&pool.loading);
        let others = Vec::from_iter(pool.resident().iter().map(|served| served.model.info().clone()));
        let mut options = spec.options.clone();
        // A budget is for the whole process, and the other models have yet to take some of their share.
        let promised: u64 = others.iter().map(|info| info.working_memory).sum();
        options.memory = options.memory.map(|bytes| bytes.saturating_sub(promised));
        // A model that is alone gets what there is, and streams the rest of its weights.
        if others.is_empty() || fits_beside(&others, spec, &options).map_err(|cause| load_error(spec, &cause))? {
            return load_with(pool, spec, &options);
        }
        if !pool.evict(&spec.name) {
            drop(loading);
            if !pool.wait_for_idle(deadline) {
                let message =
                    format!("{} does not fit the memory beside the models that are in use; try again soon", spec.name);
                return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).with_code("out_of_memory"));
            }
        }
    }
}

/// Whether a model would run well in the memory that is free now. It fails for one that no memory would help.
fn fits_beside(others: &[ModelInfo], spec: &ModelSpec, options: &LoadOptions) -> tokenmill::Result<bool> {
    let shares_gpu = others.iter().any(|other| other.gpu.is_some());
    let unconstrained = match ModelInfo::read_metadata(&spec.files.path, options) {
        Err(cause) if shares_gpu && cause.kind() != ErrorKind::Model => return Ok(false),
        read => read?,
    };
    // A context that was asked for is never cut.
    let least_cache = (spec.options.context.unwrap_or(0) as u64).saturating_mul(unconstrained.cache_bytes_per_token);
    let can_ever_fit = spec.options.memory.is_none_or(|budget| least_cache < budget);
    let info = match ModelInfo::read(&spec.files.path, options) {
        // The options have passed their checks, so it is the memory that is short.
        Err(cause) if cause.kind() == ErrorKind::InvalidInput && can_ever_fit => return Ok(false),
        read => read?,
    };
    let is_short_of_gpu =
        shares_gpu && info.gpu.is_some() && options.gpu_layers.is_none() && info.gpu_layers < info.layers;
    Ok(info.streamed_bytes == 0 && info.context >= unconstrained.context.min(USEFUL_CONTEXT) && !is_short_of_gpu)
}

fn load_with(pool: &Pool, spec: &ModelSpec, options: &LoadOptions) -> Result<ServedModel> {
    let started = Instant::now();
    let model = Model::load_with(&spec.files.path, options).map_err(|cause| load_error(spec, &cause))?;
    let ModelInfo { context, device, device_reason, warnings, .. } = model.info();
    let name = &spec.name;
    for warning in warnings {
        pool.logger.message(LogLevel::Warn, &format!("{name}: {warning}"));
    }
    let seconds = started.elapsed().as_secs_f64();
    let message =
        format!("Loaded {name} in {seconds:.1} s: a context of {context} tokens, on {device} ({device_reason})");
    pool.logger.message(LogLevel::Info, &message);

    let mut served = ServedModel::new(name.clone(), name, model, pool.capacity, pool.logger);
    served.has_disk_cache = options.cache_dir.is_some();
    served.defaults = spec.defaults.clone();
    Ok(served)
}

/// Tells a client why a model cannot be loaded, with the model's name in place of its path. A cause that names any other
/// file goes only to the log.
pub(super) fn load_error(spec: &ModelSpec, cause: &Error) -> ApiError {
    let whole = message_with_flags(cause);
    let path = spec.files.path.to_string_lossy();
    let named = whole.strip_prefix(&format!("{path}: ")).unwrap_or(&whole).replace(&*path, &spec.name);
    let shown = without_paths(&named);
    let error = ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{} cannot be loaded: {shown}", spec.name));
    ApiError { hidden_cause: Some(whole.as_str().into()), ..error.with_code("model_load_failed") }
}
