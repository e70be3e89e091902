//! How each byte-level BPE vocabulary splits text into words. GGUF stores only a name for that, in `tokenizer.ggml.pre`.
//!
//! The patterns and flags are those that llama.cpp uses for each name, even where they differ from the model's own.

use tokenizers::{
    PreTokenizerWrapper, SplitDelimiterBehavior,
    pre_tokenizers::{
        byte_level::ByteLevel,
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
};

pub(super) struct PreTokenizerSpec {
    pub names: &'static [&'static str],
    /// Each pattern splits the words that the one before it has left.
    patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is taken whole, without merging.
    pub ignore_merges: bool,
    /// Whether the model expects BOS when the file does not say.
    pub adds_bos: bool,
}

impl PreTokenizerSpec {
    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self { names, patterns, ignore_merges: false, adds_bos: false }
    }

    const fn ignoring_merges(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn adding_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    pub fn build(&self) -> tokenizers::Result<Sequence> {
        let mut steps: Vec<PreTokenizerWrapper> = Vec::new();
        for &pattern in self.patterns {
            let split = Split::new(SplitPattern::Regex(pattern.to_owned()), SplitDelimiterBehavior::Isolated, false)?;
            steps.push(split.into());
        }
        steps.push(ByteLevel::new(false, false, false).into());
        Ok(Sequence::new(steps))
    }
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

// These three start a word where its case changes. Only ASCII letters count as having a case.
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?(?:[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+|[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*)|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_THOUSANDS: &str = r"[^\r\n\p{L}\p{N}]?(?:[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+|[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*)|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?(?:[\p{L}\p{M}&&[^a-z]]*[\p{L}\p{M}&&[^A-Z]]+|[\p{L}\p{M}&&[^a-z]]+[\p{L}\p{M}&&[^A-Z]]*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Digits, then Chinese and Japanese, then the rest.
const DEEPSEEK3: [&str; 3] = [
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// The CJK ideographs, up to Extension F.
macro_rules! han {
    () => {
        r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
    };
}

const KIMI_K2: &str = concat!(
    "[",
    han!(),
    r"]+|[^\r\n\p{L}\p{N}]?[\p{L}&&[^",
    han!(),
    r"]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);

/// A vocabulary that is saved gets the first name that fits it.
pub(super) const PRE_TOKENIZERS: &[PreTokenizerSpec] = &[
    PreTokenizerSpec::new(
        &[
            "gpt-2",
            "a.x-4.0",
            "exaone4",
            "gigachat",
            "granite-docling",
            "jais",
            "mellum",
            "modern-bert",
            "mpt",
            "olmo",
            "phi-2",
            "roberta-bpe",
            "trillion",
        ],
        &[GPT2],
    ),
    // Granite 3 has `refact`.
    PreTokenizerSpec::new(
        &["smollm", "codeshell", "command-r", "exaone", "mellum2", "minerva-7b", "refact", "starcoder"],
        &[r"\p{N}", GPT2],
    ),
    PreTokenizerSpec::new(&["llama-bpe", "falcon-h1", "falcon3", "lfm2", "llama-v3", "llama3", "midm-2.0"], &[LLAMA3])
        .ignoring_merges()
        .adding_bos(),
    PreTokenizerSpec::new(&["glm4", "glm5"], &[LLAMA3]).ignoring_merges(),
    // Phi-4 and Granite 4 have `dbrx`, and SmolLM3 has `smaug-bpe`.
    PreTokenizerSpec::new(&["dbrx", "chatglm-bpe", "smaug-bpe"], &[LLAMA3]),
    PreTokenizerSpec::new(
        &["qwen2", "deepseek-r1-qwen", "f2llmv2", "grok-2", "hunyuan", "kormo", "megrez", "solar-open", "stablelm2"],
        &[QWEN2],
    ),
    PreTokenizerSpec::new(&["qwen35"], &[QWEN35]),
    // Nemotron has `pixtral`.
    PreTokenizerSpec::new(&["tekken", "pixtral"], &[TEKKEN]).ignoring_merges().adding_bos(),
    PreTokenizerSpec::new(&["tekken-num3"], &[TEKKEN_THOUSANDS]).ignoring_merges().adding_bos(),
    // gpt-oss and Phi-4-mini have `gpt-4o`.
    PreTokenizerSpec::new(&["gpt-4o", "kanana2", "llama4", "minimax-m2"], &[GPT4O]),
    PreTokenizerSpec::new(&["deepseek-v3", "hunyuan-dense", "joyai-llm"], &DEEPSEEK3),
    PreTokenizerSpec::new(&["kimi-k2"], &[KIMI_K2]),
];
