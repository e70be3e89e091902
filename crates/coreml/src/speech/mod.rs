//! The Core ML bundle of Qwen3-ASR: an encoder, an embedding, and a decoder in two parts or, in its first export, in
//! one.

mod runner;

use std::path::Path;

use tokenmill_core::{AudioShape, MappedFile, Result, Runner, ensure, error};
use tokenmill_models::{Sizes, read_optional_json, safe_join};

use crate::{
    CoreMlUnits, Summary, Target,
    bundle::EXTENSIONS,
    portable::check_ops,
    program::{Function, Part},
};
use runner::SpeechRunner;

/// The lengths that the first export's encoder takes.
const FRAMES: [usize; 9] = [100, 200, 400, 600, 800, 1000, 1500, 2000, 3000];

/// A bundle that is ready to load.
pub struct SpeechBundle {
    /// The encoder, the embedding, and then the decoder's parts.
    parts: Vec<Part>,
    /// The fixed number of token slots in each call of the decoder.
    slots: usize,
    /// The length of the decoder's KV cache. Its last `slots - 1` positions are scratch for padding tokens.
    positions: usize,
    shape: AudioShape,
    target: Target,
    /// The units for the encoder, if they are not those of the other parts.
    encoder_units: Option<CoreMlUnits>,
    summary: Summary,
}

/// The length of one axis of an input or an output, where `from_end` is 0 for the last. It is `None` if the axis is
/// dynamic.
fn len_of(part: &Part, name: &str, from_end: usize) -> Result<Option<usize>> {
    let function = &part.functions[0];
    let port = function.inputs.iter().chain(&function.outputs).find(|port| port.name == name);
    let len = port.and_then(|port| port.kind.shape.iter().rev().nth(from_end)).filter(|len| **len != Some(0));
    len.copied().ok_or_else(|| {
        error!(
            Model,
            "{} has no `{name}`, so it is not that part of Qwen3-ASR; download the bundle again",
            part.path.display()
        )
    })
}

impl SpeechBundle {
    /// Whether a folder is such a bundle, whole or not, given which names exist in it.
    pub fn is_among(exists: impl Fn(&str) -> bool) -> bool {
        let has = |stem: &str| EXTENSIONS.iter().any(|end| exists(&format!("{stem}{end}")));
        has("decoder_part1") || has("decoder_part2") || (has("encoder") && has("embedding"))
    }

    /// The name of each part, as a folder or an archive, given which names exist.
    pub fn parts(exists: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let find = |stem: &str| EXTENSIONS.iter().map(|end| format!("{stem}{end}")).find(|name| exists(name));
        let is_first_export = find("decoder").is_some() && find("decoder_part1").or(find("decoder_part2")).is_none();
        let decoders = if is_first_export { &["decoder"][..] } else { &["decoder_part1", "decoder_part2"] };
        let require = |stem: &&str| {
            find(stem).ok_or_else(|| error!(Model, "the part {stem}.mlmodelc is missing; download the whole bundle"))
        };
        ["encoder", "embedding"].iter().chain(decoders).map(require).collect()
    }

    /// Reads and checks every part. No weight is loaded.
    pub fn open(folder: &Path, target: Target) -> Result<Self> {
        let names = Self::parts(|name| folder.join(name).exists()).map_err(|error| error.in_file(folder))?;
        let parts = names.iter().map(|name| Part::open(&safe_join(folder, name)?)).collect::<Result<Vec<_>>>()?;
        for (index, part) in parts.iter().enumerate() {
            let known: &[&str] = match index {
                0 => &["mel", "mel_length"],
                1 => &["token_id"],
                _ => &["input_embeds", "positions", "position", "attention_mask"],
            };
            let fits = match &part.functions[..] {
                [only] => only.inputs.iter().all(|port| known.contains(&&*port.name)) && !only.outputs.is_empty(),
                _ => false,
            };
            ensure!(
                fits,
                Model,
                "{} is a Core ML model of another kind, which takes more than {}; use Qwen3-ASR's bundle",
                part.path.display(),
                known.join(", ")
            );
        }
        let path = folder.join("config.json");
        let last = &parts[parts.len() - 1];
        let config = read_optional_json(&path)?;
        // A size in the graph must agree with the config. One that the graph leaves dynamic must be in the config.
        let size = |key: &str, part: &Part, name: &str, from_end: usize| {
            let declared =
                config[key].get(0).unwrap_or(&config[key]).as_u64().filter(|declared| (1..1 << 24).contains(declared));
            match (declared.map(|declared| declared as usize), len_of(part, name, from_end)?) {
                (Some(declared), Some(len)) if declared != len => Err(error!(
                    Model,
                    "`{key}` is {declared}, but {} has {len}; use the files of one release",
                    part.path.display()
                )
                .in_file(&path)),
                (declared, len) => len
                    .or(declared)
                    .filter(|&len| len < 1 << 24)
                    .ok_or_else(|| error!(Model, "`{key}` is missing; download it again").in_file(&path)),
            }
        };
        let width = size("hidden_size", &parts[0], "audio_embeddings", 0)?;
        let vocabulary = size("vocab_size", last, "logits", 0)?;
        let slots = size("enumerated_t", &parts[2], "input_embeds", 1)?;
        let positions = size("max_seq_length", &parts[2], "attention_mask", 0)?;
        for part in &parts[2..] {
            for (name, from_end, expected) in
                [("input_embeds", 0, width), ("input_embeds", 1, slots), ("attention_mask", 0, positions)]
            {
                let len = len_of(part, name, from_end)?.unwrap_or(expected);
                ensure!(
                    len == expected,
                    Model,
                    "{}: `{name}` has a length of {len}, not {expected}; use the files of one release",
                    part.path.display()
                );
            }
        }
        len_of(&parts[1], "token_id", 0)?;
        ensure!(
            slots < positions,
            Model,
            "{}: {slots} slots leave nothing of {positions} positions",
            parts[2].path.display()
        );
        let bins = len_of(&parts[0], "mel", 1)?.unwrap_or(128);
        let max_frames = len_of(&parts[0], "mel", 0)?.unwrap_or(3000);
        ensure!(
            bins <= 1024 && (100..1 << 20).contains(&max_frames),
            Model,
            "{} takes no spectrogram of Qwen3-ASR",
            parts[0].path.display()
        );

        let functions: Vec<&Function> = parts.iter().map(|part| &part.functions[0]).collect();
        if let Target::Portable(_) = target {
            check_ops(parts.iter().map(|part| (part, vec![&part.functions[0]])))?;
        }
        let sizes = Sizes {
            layers: 0,
            width,
            heads: 0,
            kv_heads: 0,
            head_size: 0,
            vocabulary,
            context: positions - (slots - 1),
        };
        let mut summary =
            Summary::of("qwen3_asr", sizes, &functions, functions.iter().flat_map(|function| &function.states));
        summary.batch_size = slots;
        summary.chunks = parts.len() - 2;
        if functions[0].input("mel_length").is_none() {
            summary.warnings.push(
                "this early export's encoder attends to its padding, so expect more errors than from the current one"
                    .into(),
            );
        }
        let shape = AudioShape { bins, chunk_frames: 100, stride: 8, max_frames, width };
        Ok(Self { parts, slots, positions, shape, target, encoder_units: None, summary })
    }

    /// Lets Core ML choose the hardware for the encoder, as the bundle's own Swift runtime does by default. Its graph suits
    /// a GPU, while the decoder is fastest on the Neural Engine.
    pub fn with_encoder_on_any_units(self) -> Self {
        Self { encoder_units: Some(CoreMlUnits::All), ..self }
    }

    /// A description of the model.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The weight files that it reads from.
    pub fn files(&self) -> Vec<MappedFile> {
        self.parts.iter().flat_map(|part| part.files.clone()).collect()
    }

    /// The shape of the encoder's input and output.
    pub fn shape(&self) -> AudioShape {
        self.shape
    }

    /// Loads the weights, for sequences of up to `context` tokens, and warms the decoder up.
    pub fn load(self, context: usize) -> Result<Box<dyn Runner>> {
        Ok(Box::new(SpeechRunner::new(self, context)?))
    }
}
