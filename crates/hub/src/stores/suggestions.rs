//! Suggests a repository on the hub for a name from Ollama's library.

/// A model of Ollama's library, the pattern of its repositories, and the sizes that can stand for `{}` in that. The first
/// size is the one that Ollama calls `latest`.
const LIBRARY: [(&str, &str, &[&str]); 20] = [
    ("all-minilm", "sentence-transformers/all-MiniLM-L6-v2", &[]),
    ("gemma2", "bartowski/gemma-2-{}-it-GGUF", &["9b", "2b", "27b"]),
    ("gemma3", "ggml-org/gemma-3-{}-it-GGUF", &["4b", "270m", "1b", "12b", "27b"]),
    ("gemma4", "ggml-org/gemma-4-{}-it-GGUF", &["E4B", "E2B", "26B-A4B", "31B"]),
    ("glm-4.7-flash", "unsloth/GLM-4.7-Flash-GGUF", &[]),
    ("gpt-oss", "ggml-org/gpt-oss-{}-GGUF", &["20b", "120b"]),
    ("granite3.3", "ibm-granite/granite-3.3-{}-instruct-GGUF", &["8b", "2b"]),
    ("llama3.1", "bartowski/Meta-Llama-3.1-{}-Instruct-GGUF", &["8B", "70B"]),
    ("llama3.2", "bartowski/Llama-3.2-{}-Instruct-GGUF", &["3B", "1B"]),
    ("llama3.3", "bartowski/Llama-3.3-{}-Instruct-GGUF", &["70B"]),
    ("ministral-3", "mistralai/Ministral-3-{}-Instruct-2512-GGUF", &["8B", "3B", "14B"]),
    ("mistral", "bartowski/Mistral-{}-Instruct-v0.3-GGUF", &["7B"]),
    ("phi4", "bartowski/phi-4-GGUF", &[]),
    ("phi4-mini", "unsloth/Phi-4-mini-instruct-GGUF", &[]),
    ("qwen2.5", "Qwen/Qwen2.5-{}-Instruct-GGUF", &["7B", "0.5B", "1.5B", "3B", "14B", "32B", "72B"]),
    ("qwen2.5-coder", "Qwen/Qwen2.5-Coder-{}-Instruct-GGUF", &["7B", "0.5B", "1.5B", "3B", "14B", "32B"]),
    ("qwen3", "Qwen/Qwen3-{}-GGUF", &["8B", "0.6B", "1.7B", "4B", "14B", "30B-A3B", "32B", "235B-A22B"]),
    ("qwen3-coder", "unsloth/Qwen3-Coder-{}-Instruct-GGUF", &["30B-A3B", "480B-A35B"]),
    ("qwen3.5", "unsloth/Qwen3.5-{}-GGUF", &["9B", "0.8B", "2B", "4B", "27B", "35B-A3B", "122B-A10B"]),
    ("smollm2", "HuggingFaceTB/SmolLM2-{}-Instruct", &["1.7B", "135M", "360M"]),
];

/// What to use in place of a name that looks like one from Ollama's library.
pub fn suggest_hub_name(name: &str) -> Option<String> {
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
    let (model, tag) = name.split_once(':').unwrap_or((name, "latest"));
    let repository = match LIBRARY.iter().find(|(known, ..)| known.eq_ignore_ascii_case(model)) {
        Some((_, pattern, sizes)) => {
            // A tag such as `4b-instruct-q8_0` starts with the size.
            let first_word = |text: &str| text.split('-').next().map(str::to_lowercase);
            let size = sizes.iter().find(|size| first_word(size) == first_word(tag)).or(sizes.first());
            pattern.replace("{}", size.unwrap_or(&""))
        }
        None if name.contains(':') && is_word(model) && is_word(tag) => "owner/name-GGUF:Q4_K_M".to_owned(),
        None => return None,
    };
    Some(format!(
        "models are downloaded from the Hugging Face hub and not from Ollama, so pull one such as {repository}"
    ))
}
