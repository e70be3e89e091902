//! Prints a reply, for `run` and `chat`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokenmill::{ModelInfo, Reply, Result, StopReason, Stream, Token, Tokenizer};
use tokenmill_core::error;
use tokenmill_server::{
    cutoff::{Cutoff, CutoffCause, RequiredOutput},
    tool_call_json,
};

use crate::{
    failure::Outcome,
    output::{self, note},
    signals, stderr,
};

/// What happened while a reply was streamed.
pub struct Streamed {
    /// The time of each token.
    pub arrivals: Vec<Instant>,
    pub was_interrupted: bool,
}

/// Prints a reply as it comes. Ctrl-C cancels the reply and not the program.
pub fn stream(tokens: &mut Stream, quiet: bool) -> Outcome<Streamed> {
    let canceller = tokens.canceller();
    let mut arrivals = Vec::new();
    let timed = tokens.inspect(|_| arrivals.push(Instant::now()));
    let (printed, was_interrupted) = signals::cancelling(canceller, || print_tokens(timed, quiet));
    printed?;
    Ok(Streamed { arrivals, was_interrupted })
}

/// Prints the reasoning to stderr and the answer to stdout, and ends the line. If `quiet`, it only waits for the end.
fn print_tokens(tokens: impl Iterator<Item = Result<Token>>, quiet: bool) -> Outcome {
    let mut thinking = false;
    let mut line_is_open = false;
    // An error just ends this loop, so that the line is ended. The caller gets it again when it finishes the reply.
    for Token { text, reasoning, .. } in tokens.map_while(Result::ok).filter(|_| !quiet) {
        if !reasoning.is_empty() {
            stderr::eprint_dim(&reasoning);
            thinking = true;
        }
        if !text.is_empty() {
            if std::mem::take(&mut thinking) {
                stderr::eprint("\n\n");
            }
            output::print(&text)?;
            line_is_open = !text.ends_with('\n');
        }
    }
    if thinking {
        stderr::eprint("\n");
    }
    if line_is_open { output::print("\n") } else { Ok(()) }
}

/// Prints the reply as JSON on stdout. Without `as_json`, it prints the tool calls there, and the timings on stderr.
pub fn print_summary(reply: &Reply, info: &ModelInfo, load: Duration, as_json: bool) -> Outcome {
    output::warn(&reply.warnings);
    if as_json {
        return output::print_line(to_json(reply, info, load));
    }
    // A program may run each line that it reads, so calls are printed only if none is unfinished.
    if !reply.ends_inside_call {
        for call in &reply.tool_calls {
            output::print_line(tool_call_json(call))?;
        }
    }
    let timings = &reply.timings;
    let cached = if timings.cached_tokens > 0 { format!(" ({} cached)", timings.cached_tokens) } else { String::new() };
    let drafts = match timings.drafted_tokens {
        0 => String::new(),
        drafted => format!(", {} of {drafted} drafts accepted", timings.accepted_tokens),
    };
    stderr::eprint_dim(&format!(
        "[prompt: {} tokens{cached}, {:.1}/s | reply: {} tokens, {:.1}/s{drafts} | {} {} | ended: {}]\n",
        reply.prompt_ids.len(),
        timings.prefill_tokens_per_second(),
        reply.output_ids.len(),
        timings.decode_tokens_per_second(),
        info.device,
        info.kernels,
        reply.stop_reason,
    ));
    Ok(())
}

/// Fails if JSON or a tool call was cut off. Plain text that filled the context is still of use, and gets a warning.
pub fn check_ending(reply: &Reply, required: RequiredOutput, info: &ModelInfo, as_json: bool) -> Outcome {
    let context = info.context;
    let Some(Cutoff { part, cause }) = required.cutoff(reply) else {
        if reply.stop_reason == StopReason::Context && !as_json {
            note!("warning: the reply was cut short, because the context of {context} tokens is full");
        }
        return Ok(());
    };
    let (cause, remedy) = match cause {
        CutoffCause::MaxTokens => (format!("the limit of {} tokens", reply.output_ids.len()), "raise --max-tokens"),
        CutoffCause::Context if context < info.trained_context => {
            (format!("the context of {context} tokens"), "raise --context, or shorten the prompt")
        }
        CutoffCause::Context => (format!("the context of {context} tokens"), "shorten the prompt, or ask for less"),
        CutoffCause::StopString(text) => (format!("the stop string {text:?}"), "drop that --stop"),
    };
    Err(error!(Runtime, "the reply's {part} was cut short by {cause}; {remedy}").into())
}

/// Lists tokens on stderr, for `--show-tokens`.
pub fn show_tokens(title: &str, ids: &[u32], tokenizer: &Tokenizer) {
    note!("{title}: {} tokens", ids.len());
    for &id in ids {
        note!("{id:>8}  {:?}", tokenizer.spelling(id).unwrap_or_default());
    }
}

fn to_json(reply: &Reply, info: &ModelInfo, load: Duration) -> Value {
    json!({
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": reply.tool_calls.iter().map(tool_call_json).collect::<Value>(),
        "prompt_ids": reply.prompt_ids,
        "output_ids": reply.output_ids,
        "stop_reason": reply.stop_reason.to_string(),
        "device": info.device,
        "kernels": info.kernels,
        "timings": {
            "load_seconds": load.as_secs_f64(),
            "cached_tokens": reply.timings.cached_tokens,
            "prefill_seconds": reply.timings.prefill.as_secs_f64(),
            "prefill_tokens_per_second": reply.timings.prefill_tokens_per_second(),
            "decode_seconds": reply.timings.decode.as_secs_f64(),
            "decode_tokens_per_second": reply.timings.decode_tokens_per_second(),
            "drafted_tokens": reply.timings.drafted_tokens,
            "accepted_tokens": reply.timings.accepted_tokens,
        },
    })
}
