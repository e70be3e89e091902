//! What the command line and the tests need beyond the public API. None of it is promised, and any release may change it.

pub use tokenmill_core::{OpTime, os::remedy_for_open_files};
use tokenmill_core::{OptionName, ensure};
pub use tokenmill_engine::Activity;
pub use tokenmill_text::{ChatSize, cancellable, is_reading_tokenizer, tool_json};

use crate::{LoadOptions, Model, ModelInfo, Reply, Result, options::Warnings};
pub use crate::{
    configured_prompt::{ConfiguredPrompt, for_settings},
    disclosure::public_message,
    load::{ModelFiles, SettingsFile, files_under, outline},
    speech::{cancel_audio_with, gap_before, language_name},
    task::{PreparedChoices, check_embedding, embedding_ids, prepare_choices, start_embedding},
};

/// What a model's engine is doing now.
pub fn activity(model: &Model) -> Activity {
    model.engine.activity()
}

/// Fails if a model could answer no request now, as after one of its files was overwritten.
pub fn check_health(model: &Model) -> Result<()> {
    model.engine.check_health()
}

/// The time spent in each kind of op since the model was loaded. A GPU gives that of whole steps, unless it was told to
/// [time its ops](time_gpu_ops).
pub fn profile(model: &Model) -> Vec<OpTime> {
    model.engine.profile()
}

/// Sets whether a GPU times each op, which slows it down.
pub fn time_gpu_ops(options: &mut LoadOptions, is_on: bool) {
    options.times_gpu_ops = is_on;
}

/// Sets a function to call when a download waits for another process, and when writes to the cache folder begin to fail.
pub fn on_warning(options: &mut LoadOptions, callback: impl Fn(&str) + Send + Sync + 'static) {
    options.warnings = Warnings::to(callback);
}

/// Sets what a model's warnings call the options that they name.
pub fn name_options(options: &mut LoadOptions, name_of: fn(OptionName) -> &'static str) {
    options.option_names = Some(name_of);
}

/// Makes every draft this long where it can be, whether or not that pays.
pub fn fix_draft_length(options: &mut LoadOptions, length: Option<usize>) {
    options.draft_length = length;
}

/// Fills every step with prefill, at the cost of inter-token latency.
pub fn favour_throughput(options: &mut LoadOptions) {
    options.throughput_mode = true;
}

/// Under a budget, the memory that a model may take beside its weights.
pub fn working_bytes(info: &ModelInfo) -> u64 {
    info.working_bytes
}

/// The source of the chat template that a model was loaded with.
pub fn chat_template(model: &Model) -> Option<&str> {
    model.tokenizer().chat_template()
}

/// The ids of a prompt, unless the model's context cannot hold them. A long one is then not tokenized to its end.
pub fn prompt_ids(model: &Model, prompt: &ConfiguredPrompt) -> Result<Vec<u32>> {
    let context = model.info().context;
    let ids = prompt.prepare(model.tokenizer(), Some(context))?.tokens;
    let len = ids.len();
    ensure!(
        len <= context,
        ContextOverflow,
        "the prompt has {len} tokens, and the context holds {context}; shorten the prompt"
    );
    Ok(ids)
}

/// Whether a reply ended in the name or the arguments of a call. One that ended in the name does not list that call.
pub fn ends_inside_call(reply: &Reply) -> bool {
    reply.ends_inside_call
}
