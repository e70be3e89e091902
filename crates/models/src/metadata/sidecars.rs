//! The small files beside a model's weights that change its results.

use std::path::Path;

use tokenmill_core::{Error, OptionName, Result, error};

use super::modules::{MODULE_LIST, dense_files, logit_score_file, pooling_file};
use crate::{checkpoint::config::is_assistant, files::read::read_optional_json};

/// The file by which PEFT marks a folder as holding an adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The values of `model_type` for the families that only embed or rerank.
const ENCODERS: [&str; 7] = ["bert", "camembert", "modernbert", "mpnet", "nomic_bert", "roberta", "xlm-roberta"];

/// An optional file beside a model's weights, which the loader reads if it is there.
pub struct Sidecar {
    /// Its name in the model's folder.
    pub name: String,
    /// Whether models of this kind have it as a rule, so that a copy without it is probably a partial download.
    pub is_usual: bool,
}

/// Refuses a folder with an adapter. Transformers would apply it, so the weights beside it are not the model.
pub fn refuse_adapter(folder: &Path) -> Result<()> {
    let path = folder.join(ADAPTER_CONFIG);
    if path.symlink_metadata().is_ok() {
        let error = not_a_model(&format!("{} describes", path.display()));
        return Err(error.append(", or move the file away to run weights that are already merged"));
    }
    Ok(())
}

/// The error for an adapter that was given as the model. `subject` starts its sentence.
pub(crate) fn not_a_model(subject: &str) -> Error {
    error!(Model, "{subject} a LoRA adapter")
        .remedy("load its base model, and give the adapter as {}", &[OptionName::Lora])
}

/// The sidecars of the model in a folder, as far as the files that are there can tell.
///
/// Without `with_weights`, they are only those that change how text is tokenized. A file that cannot be read counts as
/// empty here, and is reported when the model is loaded.
pub fn sidecars(folder: &Path, with_weights: bool) -> Vec<Sidecar> {
    let read = |name: &str| read_optional_json(&folder.join(name)).unwrap_or_default();
    let config = read("config.json");
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let pooling = pooling_file(folder);
    let is_classifier = config["architectures"][0].as_str().is_some_and(|it| it.ends_with("ForSequenceClassification"));
    let is_encoder = ENCODERS.contains(&model_type) || config["use_bidirectional_attention"] == true;
    let is_speech = matches!(model_type, "whisper" | "qwen3_asr");

    let mut usual = vec!["config.json"];
    let mut occasional = Vec::new();
    if with_weights {
        occasional.push(ADAPTER_CONFIG);
    }
    // A draft head uses the tokenizer and the sampling settings of the model that it drafts for.
    let is_draft_head = is_assistant(model_type);
    let tokenizer = read("tokenizer_config.json");
    if !is_draft_head {
        usual.push("tokenizer_config.json");
        occasional.push("tokenizer.json");
        let lists_added_tokens = tokenizer["added_tokens_decoder"].is_object();
        if tokenizer["eos_token"].is_null() || !lists_added_tokens {
            occasional.push("special_tokens_map.json");
        }
        if !lists_added_tokens {
            occasional.push("added_tokens.json");
        }
    }
    let writes_text = !is_encoder && pooling.is_none() && !is_speech && !is_draft_head;
    if is_speech || (writes_text && with_weights) {
        usual.push("generation_config.json");
    }
    if writes_text {
        occasional.extend(["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]);
        let has_template = !tokenizer["chat_template"].is_null()
            || folder.join("chat_template.jinja").exists()
            || folder.join("chat_template.json").exists();
        if tokenizer.is_object() && !has_template {
            usual.push("chat_template.jinja");
            occasional.push("chat_template.json");
        }
    }
    let dense = dense_files(folder).concat();
    let logit_score = logit_score_file(folder);
    if with_weights && (is_encoder || pooling.is_some()) {
        occasional.push("config_sentence_transformers.json");
        if is_classifier { &mut occasional } else { &mut usual }.push(MODULE_LIST);
        if folder.join(MODULE_LIST).exists() {
            if is_encoder { &mut usual } else { &mut occasional }.push("sentence_bert_config.json");
            usual.extend(pooling.iter().chain(&dense).map(String::as_str));
        }
    } else if with_weights && model_type == "qwen3" {
        // Nothing else tells Qwen3-Embedding from a model that writes text.
        occasional.extend([MODULE_LIST, "config_sentence_transformers.json"]);
        usual.extend(logit_score.as_deref());
    }

    let usual = usual.into_iter().map(|name| Sidecar { name: name.to_owned(), is_usual: true });
    usual.chain(occasional.into_iter().map(|name| Sidecar { name: name.to_owned(), is_usual: false })).collect()
}
