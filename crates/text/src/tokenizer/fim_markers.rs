//! The spellings of the tokens for fill in the middle (FIM).

/// How models spell the tokens that come before the prefix, the suffix and the middle.
pub(crate) const MARKERS: [[&str; 3]; 7] = [
    // Qwen and CodeGemma.
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // StarCoder and Granite.
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    // SantaCoder.
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    // DeepSeek.
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    // GLM.
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    // Code Llama, with and without SentencePiece's space.
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["<PRE>", "<SUF>", "<MID>"],
];

/// The tokens that come before the name of a repository, and before each of its files.
pub(crate) const REPOSITORY_MARKERS: [&str; 3] = ["<|repo_name|>", "<repo_name>", "<reponame>"];
pub(crate) const FILE_MARKERS: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];

/// Other tokens with which a model ends the middle. An instruction-tuned model may not list them as EOS.
pub(crate) const ENDINGS: [&str; 5] = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>", "<EOT>"];

/// Whether an added token marks a part of a FIM prompt. Some models do not flag those as special.
pub(super) fn is_marker(spelling: &str) -> bool {
    MARKERS.as_flattened().iter().chain(&REPOSITORY_MARKERS).chain(&FILE_MARKERS).any(|&marker| marker == spelling)
}
