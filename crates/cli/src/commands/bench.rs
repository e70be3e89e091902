//! `tokenmill bench`: times prefill and decode in the engine that `run` uses, by the wall clock, as llama-bench does.

use std::{panic::resume_unwind, thread, time::Instant};

use indicatif::HumanBytes;
use serde_json::json;
use tokenmill::{Device, Model, ModelInfo, Prompt, Result, Settings, Stream};
use tokenmill_core::{TRANSFERS, ensure, error};

use super::profile::show_profile;
use crate::{
    failure::Outcome,
    options::{LoadArgs, hardware},
    output,
};

const RUNS: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// The length of the prompt whose reading (prefill) is timed; 0 skips that
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    prompt_tokens: u32,
    /// The length of the reply whose writing (decode) is timed; 0 skips that
    #[arg(short, long, value_name = "N", default_value_t = 64)]
    new_tokens: u32,
    /// Start both after this many tokens of context
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Run this many sequences at once, and report their total
    #[arg(long, value_name = "N", default_value_t = 1)]
    parallel: usize,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Show the time per op on stderr, and the speed-up that --threads could give on as many cores
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    loading: LoadArgs,
}

pub fn run(args: &Args) -> Outcome {
    let prompt_tokens = args.prompt_tokens as usize;
    let new_tokens = args.new_tokens as usize;
    let depth = args.depth as usize;
    ensure!(
        prompt_tokens + new_tokens > 0,
        InvalidInput,
        "there is nothing to time; raise --prompt-tokens or --new-tokens"
    );
    let mut options = args.loading.without_drafts("this measures plain decoding, and `tokenmill run` times drafts")?;
    options.parallel = Some(args.parallel);
    options.profile = args.profile;
    let mut unlimited = args.loading.model_args.options();
    unlimited.context = options.context;
    unlimited.tokenizer.clone_from(&options.tokenizer);
    unlimited.device = Device::Cpu;
    let ModelInfo { trained_context, format, transcribes, .. } =
        ModelInfo::read_metadata(args.loading.path(), &unlimited)?;
    let available = options.context.unwrap_or(trained_context);
    ensure!(
        !transcribes,
        InvalidInput,
        "this is a speech model, which takes audio; time `tokenmill transcribe --profile`"
    );
    let is_bundle = format == "anemll";
    ensure!(
        !is_bundle || args.parallel == 1,
        InvalidInput,
        "a Core ML bundle runs one sequence at a time; drop --parallel"
    );
    let needed = depth + prompt_tokens.max(new_tokens + 1);
    ensure!(
        needed <= available,
        InvalidInput,
        "this takes {needed} tokens of context, and there are {available}; lower --depth, --prompt-tokens or --new-tokens"
    );
    options.context = Some(needed.max(2));
    let (model, load_time) = args.loading.load(&options)?;

    let batch = model.info().parallel;
    ensure!(
        batch == args.parallel,
        Runtime,
        "the GPU has room for {batch} sequences; lower --parallel or --gpu-layers"
    );

    let bench = Bench { model: &model, depth, sequences: args.parallel };
    let prefill = bench.best_rate(prompt_tokens, prompt_tokens.min(256), |len| bench.prefill(len))?;
    let decode = bench.best_rate(new_tokens, new_tokens.min(4), |len| bench.generate(1, len, true))?;

    if args.profile {
        show_profile(&model, None, &[]);
    }

    let info = model.info();
    let traffic = (info.gpu.is_some() && new_tokens > 0).then(|| bench.traffic(new_tokens.min(8))).transpose()?;
    if args.json {
        let step = traffic.map(|Traffic { dispatches, read, transferred }| {
            json!({"dispatches": dispatches, "bytes_read": read, "bytes_transferred": transferred})
        });
        return output::print_line(json!({
            "prefill_tokens_per_second": prefill,
            "decode_tokens_per_second": decode,
            "prompt_tokens": prompt_tokens,
            "new_tokens": new_tokens,
            "depth": depth,
            "parallel": args.parallel,
            "load_seconds": load_time.as_secs_f64(),
            "streamed_bytes": info.streamed_bytes,
            "device": info.device,
            "kernels": info.kernels,
            "threads": info.threads,
            "gpu": info.gpu.as_ref().map(super::inspect::gpu_json),
            "gpu_layers": info.gpu_layers,
            "gpu_decode_step": step,
        }));
    }
    let mut rows = vec![
        ["device".into(), hardware(info)],
        [
            "prefill".into(),
            format!("{prefill:.1} tokens/s ({} × {prompt_tokens} tokens at depth {depth})", args.parallel),
        ],
        ["decode".into(), format!("{decode:.1} tokens/s ({} × {new_tokens} tokens at depth {depth})", args.parallel)],
    ];
    if let Some(Traffic { dispatches, read, transferred }) = traffic {
        let rate = read as f64 * decode / args.parallel as f64 / 1e9;
        let read = HumanBytes(read);
        let transferred = HumanBytes(transferred);
        rows.push([
            "each step".into(),
            format!("{dispatches} dispatches read {read} ({rate:.1} GB/s), and {transferred} go to and fro"),
        ]);
    }
    output::print_table(&rows)
}

/// The work and the memory traffic of a GPU.
#[derive(Clone, Copy, Default)]
struct Traffic {
    dispatches: u64,
    /// The bytes of weights and KV cache that its kernels read.
    read: u64,
    /// The bytes that were copied between the host and the GPU.
    transferred: u64,
}

/// Each sequence's first `depth` tokens are computed once and kept in the prefix cache. Timed tokens are never cached.
struct Bench<'a> {
    model: &'a Model,
    depth: usize,
    sequences: usize,
}

impl Bench<'_> {
    /// The best rate of several runs of `work` on `len` tokens, in tokens per second, after a run on `warm_up` tokens.
    fn best_rate(&self, len: usize, warm_up: usize, work: impl Fn(usize) -> Result<()>) -> Result<f64> {
        if len == 0 {
            return Ok(0.0);
        }
        self.reach_depth()?;
        work(warm_up)?;
        let mut best = 0.0_f64;
        for _ in 0..RUNS {
            self.reach_depth()?;
            let started = Instant::now();
            work(len)?;
            best = best.max((len * self.sequences) as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    /// The mean traffic of one decode step, over `len` steps.
    fn traffic(&self, len: usize) -> Result<Traffic> {
        self.reach_depth()?;
        let before = self.total_traffic();
        self.generate(1, len, true)?;
        let after = self.total_traffic();
        let steps = len as u64;
        Ok(Traffic {
            dispatches: (after.dispatches - before.dispatches) / steps,
            read: (after.read - before.read) / steps,
            transferred: (after.transferred - before.transferred) / steps,
        })
    }

    fn total_traffic(&self) -> Traffic {
        let mut total = Traffic::default();
        for op in self.model.profile() {
            if op.name == TRANSFERS {
                total.transferred += op.bytes;
            } else {
                total.dispatches += op.dispatches;
                total.read += op.bytes;
            }
        }
        total
    }

    /// Puts each sequence's first `depth` tokens in the prefix cache. That costs one token if they are still there, but a
    /// Core ML state that cannot be rewound must prefill them all again.
    fn reach_depth(&self) -> Result<()> {
        if self.depth > 0 { self.generate(0, 1, false) } else { Ok(()) }
    }

    /// A prompt of `depth + len` arbitrary tokens. Sequences differ from their first token on, so they share no KV blocks.
    fn prompt(&self, sequence: usize, len: usize) -> Prompt {
        let vocabulary = self.model.info().vocabulary;
        Prompt::Ids((0..self.depth + len).map(|position| ((sequence + position * 7919) % vocabulary) as u32).collect())
    }

    fn prefill(&self, len: usize) -> Result<()> {
        thread::scope(|scope| {
            let start = |sequence| {
                thread::Builder::new().spawn_scoped(scope, move || self.model.logits(self.prompt(sequence, len)))
            };
            let requests: Result<Vec<_>, _> = (0..self.sequences).map(start).collect();
            let requests =
                requests.map_err(|cause| error!(Runtime, "cannot start a thread ({cause}); lower --parallel"))?;
            for request in requests {
                request.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            }
            Ok(())
        })
    }

    /// Generates `len` tokens after a prompt of `depth + fed` tokens. If `fed` is 1, that is exactly `len` decode steps.
    fn generate(&self, fed: usize, len: usize, timed: bool) -> Result<()> {
        let mut settings = Settings::default();
        settings.temperature = Some(0.0);
        settings.repeat_penalty = Some(1.0);
        settings.max_tokens = Some(len);
        settings.ignore_eos = true;
        settings.forget = timed;
        let streams = (0..self.sequences).map(|sequence| self.model.generate(self.prompt(sequence, fed), &settings));
        let mut streams: Vec<Stream> = streams.collect::<Result<_>>()?;
        // Read them round-robin, since a stream that is left unread pauses.
        for _ in 0..len {
            for stream in &mut streams {
                stream.next().transpose()?;
            }
        }
        for stream in streams {
            let cached = stream.finish()?.timings.cached_tokens;
            ensure!(
                !timed || cached == self.depth,
                Runtime,
                "the timed tokens began at depth {cached}, not {}",
                self.depth
            );
        }
        Ok(())
    }
}
