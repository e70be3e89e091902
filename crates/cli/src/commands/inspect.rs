//! `tokenmill inspect`: what a model is and what it needs, without loading it.

use std::path::PathBuf;

use indicatif::{HumanBytes, HumanCount};
use serde_json::{Map, json};
use tokenmill::{Device, Draft, Gpu, Kv, LoadOptions, ModelInfo};

use crate::{
    Outcome,
    options::{Loading, hardware},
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
    loading: Loading,
}

fn weight_bytes(info: &ModelInfo) -> u64 {
    info.weight_types.iter().map(|(_, bytes)| bytes).sum()
}

/// The weights, and one sequence of so many tokens.
fn full_bytes(info: &ModelInfo, context: usize) -> u64 {
    let cache = info.cache_bytes_per_token.saturating_mul(context as u64);
    (weight_bytes(info) + info.cache_bytes_per_sequence).saturating_add(cache)
}

pub fn gpu_json(gpu: &Gpu) -> serde_json::Value {
    json!({"name": gpu.name, "api": gpu.api, "kind": gpu.kind, "free_bytes": gpu.free_memory, "kernels": gpu.kernels})
}

pub fn run(args: Args) -> Outcome {
    let (path, options) = (args.path.as_deref().unwrap_or(args.loading.path()), args.loading.options());
    let info = ModelInfo::read(path, &options)?;
    output::warn(&info.warnings);
    let (weights, full) = (weight_bytes(&info), full_bytes(&info, info.context));
    // Each other choice, if the model allows it without a download.
    let with = |is_open: bool, change: fn(&mut LoadOptions)| {
        let mut options = options.clone();
        (options.offline, options.memory, options.device) = (true, None, Device::Cpu);
        (options.gpu_layers, options.gpu_adapter, options.gpu_kernels) = (None, None, None);
        change(&mut options);
        is_open
            .then(|| tokenmill::internal::outline(path, &options).ok())
            .flatten()
            .map(|other| full_bytes(&other, info.context))
    };
    let with_q8 = with(options.kv != Kv::Q8, |options| options.kv = Kv::Q8);
    let with_mtp = with(matches!(options.draft, Draft::Auto), |options| options.draft = Draft::Mtp);
    let gpus = tokenmill::gpus();
    if args.json {
        return output::print_line(json!({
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
            "weight_types": info.weight_types.iter().map(|(name, bytes)| (name.clone(), json!(bytes))).collect::<Map<_, _>>(),
            "stop_tokens": info.stop_tokens.iter().map(|(id, text)| json!({"id": id, "text": text})).collect::<Vec<_>>(),
            "chat_template": info.has_chat_template,
            "thinking": info.can_think,
            "logits": info.gives_logits,
            "speech": info.transcribes,
            "pooling": info.pooling,
            "memory": {"weight_bytes": weights, "cache_bytes_per_token": info.cache_bytes_per_token, "cache_bytes_per_sequence": info.cache_bytes_per_sequence, "full_context_bytes": full,
                "with_kv_q8_bytes": with_q8, "with_mtp_bytes": with_mtp, "least_budget_bytes": info.least_memory, "streamed_bytes": info.streamed_bytes},
            "draft": info.draft,
            "warnings": info.warnings,
            "device": info.device,
            "kernels": info.kernels,
            "threads": info.threads,
            "gpu": info.gpu.as_ref().map(gpu_json),
            "gpu_layers": info.gpu_layers,
            "adapters": Vec::from_iter(gpus.iter().map(gpu_json)),
        }));
    }
    let types: Vec<_> =
        info.weight_types.iter().map(|(name, bytes)| format!("{name} {}", HumanBytes(*bytes))).collect();
    let stops: Vec<_> = info.stop_tokens.iter().map(|(id, text)| format!("{id} {text:?}")).collect();
    let (weights, each, full) = (HumanBytes(weights), HumanBytes(info.cache_bytes_per_token), HumanBytes(full));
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
    let choices = [
        ("with --kv q8", with_q8.map(in_all)),
        ("with --draft mtp", with_mtp.map(in_all)),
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
            Some(pooling) => {
                ("embeddings", format!("{} values, by {pooling} pooling; use `tokenmill serve`", info.width))
            }
            None if info.transcribes => ("speech", "yes; use `tokenmill transcribe`".to_owned()),
            None => ("chat template", if info.has_chat_template { "yes" } else { "no; use --raw" }.to_owned()),
        },
        ("memory", format!("{weights} of weights{state} and {each} per token: {full} with a full context")),
    ];
    let mut adapters = Vec::from_iter(gpus.iter().enumerate().map(|(number, gpu)| {
        let free = gpu.free_memory.map_or(String::new(), |bytes| format!(", {} free", HumanBytes(bytes)));
        ("gpu adapter", format!("{number}: {} ({}, {}{free}; {})", gpu.name, gpu.kind, gpu.api, gpu.kernels))
    }));
    if adapters.is_empty() {
        adapters.push(("gpu adapter", "none".to_owned()));
    }
    let choices = choices.into_iter().filter_map(|(name, value)| Some((name, value?)));
    // A Core ML bundle may not show these.
    let is_known = |(name, _): &(&str, String)| ![("layers", info.layers), ("heads", info.heads)].contains(&(*name, 0));
    let rows = rows
        .into_iter()
        .filter(is_known)
        .chain(choices)
        .chain([("drafts", info.draft.to_owned()), ("device", hardware(&info))])
        .chain(adapters);
    output::print_table(&Vec::from_iter(rows.map(|(name, value)| [name.to_owned(), value])))
}
