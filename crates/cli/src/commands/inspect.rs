//! `tokenmill inspect`: what a model is and what it needs, without loading it.

use std::path::{Path, PathBuf};

use indicatif::{HumanBytes, HumanCount};
use serde_json::{Map, json};
use tokenmill::{Device, Draft, Gpu, Kv, LoadOptions, ModelInfo};

use crate::{
    failure::Outcome,
    options::{LoadArgs, hardware_and_reason},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The same as --model
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    path: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: LoadArgs,
}

fn weight_bytes(info: &ModelInfo) -> u64 {
    info.weight_types.iter().map(|(_, bytes)| bytes).sum()
}

/// The memory for the weights and the KV cache of one sequence of `context` tokens.
fn full_bytes(info: &ModelInfo, context: usize) -> u64 {
    let cache = info.cache_bytes_per_token.saturating_mul(context as u64);
    (weight_bytes(info) + info.cache_bytes_per_sequence).saturating_add(cache)
}

pub fn gpu_json(gpu: &Gpu) -> serde_json::Value {
    json!({"name": gpu.name, "api": gpu.api, "kind": gpu.kind, "free_bytes": gpu.free_memory, "kernels": gpu.kernels, "batch_invariant": gpu.is_batch_invariant})
}

/// The memory for a full context with other options. Each is `None` if it is chosen already, if the model does not allow
/// it, or if it would need a download.
struct Alternatives {
    with_kv_q8: Option<u64>,
    with_mtp: Option<u64>,
}

impl Alternatives {
    fn of(path: &Path, options: &LoadOptions, context: usize) -> Self {
        let bytes_with = |change: fn(&mut LoadOptions)| {
            let mut options = options.clone();
            options.offline = true;
            options.memory = None;
            options.device = Device::Cpu;
            options.gpu_layers = None;
            options.gpu_adapter = None;
            options.gpu_kernels = None;
            change(&mut options);
            ModelInfo::read_metadata(path, &options).ok().map(|info| full_bytes(&info, context))
        };
        let with_kv_q8 = if options.kv == Kv::Q8 { None } else { bytes_with(|options| options.kv = Kv::Q8) };
        let with_mtp =
            if options.draft == Draft::Auto { bytes_with(|options| options.draft = Draft::Mtp) } else { None };
        Self { with_kv_q8, with_mtp }
    }
}

pub fn run(args: Args) -> Outcome {
    let path = args.path.as_deref().unwrap_or(args.loading.path());
    let options = args.loading.options();
    let info = ModelInfo::read(path, &options)?;
    output::warn(&output::warnings_of(&info));
    let alternatives = Alternatives::of(path, &options, info.context);
    let gpus = tokenmill::gpus();
    if args.json { print_json(&info, &alternatives, &gpus) } else { print_table(&info, &alternatives, &gpus) }
}

fn print_json(info: &ModelInfo, alternatives: &Alternatives, gpus: &[Gpu]) -> Outcome {
    let weight_types: Map<_, _> = info.weight_types.iter().map(|(name, bytes)| (name.clone(), json!(bytes))).collect();
    let stop_tokens: Vec<_> = info.stop_tokens.iter().map(|(id, text)| json!({"id": id, "text": text})).collect();
    // Going through its text gives a number the digits of an f32, and leaves a whole one without a fraction.
    let number = |value: f32| value.to_string().parse().unwrap_or(serde_json::Value::Null);
    let sampling: Map<_, _> = info.default_sampling.iter().map(|&(name, value)| (name.into(), number(value))).collect();
    output::print_line(json!({
        "path": info.path.to_string_lossy(),
        "format": info.format,
        "family": info.family,
        "parameters": info.parameters,
        "layers": info.layers,
        "width": info.width,
        "heads": info.heads,
        "kv_heads": info.kv_heads,
        "head_size": info.head_size,
        "vocabulary": info.vocabulary,
        "context": info.context,
        "trained_context": info.trained_context,
        "weight_types": weight_types,
        "stop_tokens": stop_tokens,
        "sampling": sampling,
        "chat_template": info.has_chat_template,
        "thinking": info.can_think,
        "images": info.can_see,
        "logits": info.gives_logits,
        "speech": info.transcribes,
        "pooling": info.pooling,
        "dimensions": info.pooling.map(|_| info.dimensions),
        "prompt_names": info.prompt_names,
        "can_rerank": info.can_rerank(),
        "memory": {
            "weight_bytes": weight_bytes(info),
            "cache_bytes_per_token": info.cache_bytes_per_token,
            "cache_bytes_per_sequence": info.cache_bytes_per_sequence,
            "full_context_bytes": full_bytes(info, info.context),
            "with_kv_q8_bytes": alternatives.with_kv_q8,
            "with_mtp_bytes": alternatives.with_mtp,
            "least_budget_bytes": info.least_memory,
            "streamed_bytes": info.streamed_bytes,
        },
        "draft": info.draft,
        "lora": info.adapters,
        "coreml": info.coreml.map(|bundle| json!({"context": bundle.context, "batch_size": bundle.batch_size, "chunks": bundle.chunks})),
        "warnings": output::warnings_of(info),
        "device": info.device,
        "device_reason": info.device_reason,
        "kernels": info.kernels,
        "threads": info.threads,
        "gpu": info.gpu.as_ref().map(gpu_json),
        "gpu_layers": info.gpu_layers,
        "adapters": Vec::from_iter(gpus.iter().map(gpu_json)),
    }))
}

fn print_table(info: &ModelInfo, alternatives: &Alternatives, gpus: &[Gpu]) -> Outcome {
    let types: Vec<_> =
        info.weight_types.iter().map(|(name, bytes)| format!("{name} {}", HumanBytes(*bytes))).collect();
    let stops: Vec<_> = info.stop_tokens.iter().map(|(id, text)| format!("{id} {text:?}")).collect();
    let weights = HumanBytes(weight_bytes(info));
    let each = HumanBytes(info.cache_bytes_per_token);
    let full = HumanBytes(full_bytes(info, info.context));
    let state = match info.cache_bytes_per_sequence {
        0 => String::new(),
        bytes => format!(", up to {} per sequence", HumanBytes(bytes)),
    };
    let made = if matches!(info.format, "anemll" | "coreml") { "converted" } else { "trained" };
    let streamed = match info.streamed_bytes {
        0 => String::new(),
        bytes => format!("; as it is, {} of weights are streamed", HumanBytes(bytes)),
    };
    let in_all = |bytes: u64| format!("{} with a full context", HumanBytes(bytes));
    let describe_setting = |&(name, value): &(&str, f32)| match name {
        "temperature" if value == 0.0 => "greedy".to_owned(),
        _ => format!("{} {value}", name.replace('_', "-")),
    };
    let sampling = Vec::from_iter(info.default_sampling.iter().map(describe_setting)).join(", ");
    let choices = [
        ("with --kv q8", alternatives.with_kv_q8.map(in_all)),
        ("with --draft mtp", alternatives.with_mtp.map(in_all)),
        ("with --memory", info.least_memory.map(|bytes| format!("{}M or more{streamed}", bytes >> 20))),
    ];
    let rows = [
        ("path", format!("{} ({})", info.path.display(), info.format)),
        ("family", info.family.to_owned()),
        ("parameters", HumanCount(info.parameters).to_string()),
        ("layers", format!("{} of width {}", info.layers, info.width)),
        ("heads", format!("{} query and {} key, of size {}", info.heads, info.kv_heads, info.head_size)),
        ("vocabulary", format!("{} tokens", info.vocabulary)),
        ("context", format!("{} tokens ({made} for {})", info.context, info.trained_context)),
        ("weight types", types.join(", ")),
        ("stop tokens", if stops.is_empty() { "none".to_owned() } else { stops.join(", ") }),
        match info.pooling {
            Some(_) if info.reranks => ("reranker", "yes; use `tokenmill rerank`".to_owned()),
            Some(pooling) => {
                let names = info.prompt_names.join(", ");
                let prompts = if names.is_empty() { names } else { format!(", with the prompts {names}") };
                (
                    "embeddings",
                    format!("{} values, by {pooling} pooling{prompts}; use `tokenmill embed`", info.dimensions),
                )
            }
            None if info.transcribes => ("speech", "yes; use `tokenmill transcribe`".to_owned()),
            None => ("chat template", if info.has_chat_template { "yes" } else { "no; use --raw" }.to_owned()),
        },
        ("memory", format!("{weights} of weights{state} and {each} per token: {full} with a full context")),
    ];
    let images = info.can_see.then(|| ("images", "yes; use --image".to_owned()));
    let mut adapters = Vec::from_iter(gpus.iter().enumerate().map(|(number, gpu)| {
        let free = gpu.free_memory.map_or(String::new(), |bytes| format!(", {} free", HumanBytes(bytes)));
        ("gpu adapter", format!("{number}: {} ({}, {}{free}; {})", gpu.name, gpu.kind, gpu.api, gpu.kernels))
    }));
    if adapters.is_empty() {
        adapters.push(("gpu adapter", "none".to_owned()));
    }
    let choices = choices.into_iter().filter_map(|(name, value)| Some((name, value?)));
    // A Core ML bundle may not reveal its layers or heads, which are then 0.
    let is_known = |(name, _): &(&str, String)| ![("layers", info.layers), ("heads", info.heads)].contains(&(*name, 0));
    let rows = rows
        .into_iter()
        .filter(is_known)
        .chain(images)
        .chain(choices)
        .chain((info.pooling.is_none() && !info.transcribes).then_some(("sampling", sampling)))
        .chain(info.adapters.iter().map(|name| ("lora", name.clone())))
        .chain([("drafts", info.draft.to_owned()), ("device", hardware_and_reason(info))])
        .chain(adapters);
    output::print_table(&Vec::from_iter(rows.map(|(name, value)| [name.to_owned(), value])))
}
