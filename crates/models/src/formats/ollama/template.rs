//! Chooses among a manifest's renderer, its Go template and the Jinja template of its GGUF file, as Ollama does.

use serde_json::Value;

use crate::metadata::text::{OllamaTemplate, TextConfig};

/// From this many billions of parameters, Gemma 4 gets an empty thought when it is not to think.
const GEMMA4_LARGE_BILLIONS: f64 = 12.0;

pub(super) fn choose(go: Option<&str>, config: &Value, text: &mut TextConfig) {
    let setting = |key: &str| config[key].as_str().unwrap_or_default();
    let jinja = text.templates.iter().find(|(name, source)| name == "default" && !source.is_empty());
    let jinja = jinja.map(|(_, source)| source.as_str());

    // A renderer is Go code that imitates the publisher's Jinja template. The Go template beside it is a placeholder.
    let renderer = setting("renderer");
    if !renderer.is_empty() {
        match (jinja, renderer_as_jinja(renderer, setting("model_type"))) {
            (Some(_), _) => {}
            (None, Some(source)) => text.templates = vec![("default".to_owned(), source)],
            (None, None) => text.ollama_template = Some(OllamaTemplate::UnknownRenderer(renderer.to_owned())),
        }
        return;
    }

    let Some(go) = go else { return };
    let is_parsed_by_ollama = !setting("parser").is_empty() || (go.contains("<|start|>") && go.contains("<|end|>"));
    if !is_parsed_by_ollama && jinja.is_some_and(|jinja| Features::of_jinja(jinja).exceed(Features::of_go(go))) {
        text.template_warning = Some(
            "the GGUF file's chat template does more for tools or thinking than the manifest's, so it is used, as in Ollama"
                .to_owned(),
        );
    } else {
        text.ollama_template = Some(OllamaTemplate::Go(go.to_owned()));
    }
}

/// Our own Jinja template for a renderer. `size` is the number of parameters, such as `4.3B`.
fn renderer_as_jinja(renderer: &str, size: &str) -> Option<String> {
    const GEMMA4: &str = include_str!("renderers/gemma4.jinja");
    const QWEN3_VL: &str = include_str!("renderers/qwen3_vl.jinja");
    const XML_TOOLS: &str = include_str!("renderers/xml_tools.jinja");
    let billions = size.strip_suffix('B').and_then(|number| number.parse().ok());
    let is_large = renderer == "gemma4-large" || (renderer == "gemma4" && billions >= Some(GEMMA4_LARGE_BILLIONS));
    Some(match renderer {
        "gemma4" | "gemma4-small" | "gemma4-large" => format!("{{%- set is_large = {is_large} %}}\n{GEMMA4}"),
        "glm-4.7" => include_str!("renderers/glm_4_7.jinja").to_owned(),
        "lfm2" | "lfm2-thinking" => include_str!("renderers/lfm2.jinja").to_owned(),
        "nemotron-3-nano" => [XML_TOOLS, include_str!("renderers/nemotron_3.jinja")].concat(),
        "qwen3-coder" => [XML_TOOLS, include_str!("renderers/qwen3_coder.jinja")].concat(),
        "qwen3.5" => [XML_TOOLS, include_str!("renderers/qwen3_5.jinja")].concat(),
        "qwen3-vl-instruct" => QWEN3_VL.to_owned(),
        "qwen3-vl-thinking" => format!("{{%- set thought_tags = ['<think>\\n', '\\n</think>\\n\\n'] %}}\n{QWEN3_VL}"),
        _ => return None,
    })
}

/// What a template provides for, judging by the words in its source.
#[derive(Clone, Copy)]
struct Features {
    tools: bool,
    thinking: bool,
    infill: bool,
    /// It writes both calls and their results.
    tool_round_trip: bool,
}

impl Features {
    fn of_jinja(source: &str) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| source.contains(word));
        let shows_results = has(&["tool_response", "tool_results", "== 'tool'", "== \"tool\"", "ipython"]);
        Self {
            tools: has(&["tools", "tool_call"]),
            thinking: has(&["<think>", "content.split("]) && has(&["</think>"]),
            infill: false,
            tool_round_trip: has(&["tool_calls", "assistant_tool_call"]) && shows_results,
        }
    }

    fn of_go(source: &str) -> Self {
        let has = |words: &[&str]| words.iter().any(|word| source.contains(word));
        let shows_results = has(&["eq .Role \"tool\"", "tool_response", "TOOL_RESULTS"]);
        Self {
            tools: has(&[".Tools"]),
            thinking: has(&[".Thinking"]),
            infill: has(&[".Suffix"]),
            tool_round_trip: has(&[".Tools"]) && has(&[".ToolCalls"]) && shows_results,
        }
    }

    fn exceed(self, other: Self) -> bool {
        let list = |features: Self| [features.tools, features.thinking, features.infill];
        let count = |features: Self| list(features).into_iter().filter(|&has| has).count();
        if count(self) > count(other) {
            self.tool_round_trip || !other.tool_round_trip
        } else {
            list(self) == list(other) && self.tool_round_trip && !other.tool_round_trip
        }
    }
}
