//! The `tokenmill` command. Results go to stdout, and everything else to stderr.
//!
//! It is a library only so that the Python module can hold the program too. It has no API but [`run`].

mod commands;
mod environment;
mod failure;
mod input;
mod input_file;
mod llama_flags;
mod log;
mod options;
mod output;
mod overwrite;
mod permissions;
mod signals;
mod stderr;

use std::{ffi::OsString, io, panic};

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};
use tokenmill::ErrorKind;
use tokenmill_cpu::CpuDevice;

use commands::{
    batch, bench, chat, completions, doctor, embed, hub, inspect, launch, perplexity, quantize, rerank, run, running,
    serve, tokenize, transcribe,
};
use failure::{FAILURE, Failure, INTERRUPTED, SUCCESS, USAGE_ERROR};
use output::note;

/// Runs language and speech models on your own hardware.
#[derive(Parser)]
#[command(name = "tokenmill", version, max_term_width = 100, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// It names the kernels that this CPU gets. Finding them may run a self-test, so that is left until it is asked for.
fn version() -> String {
    let kernels = CpuDevice::kernel_names().first().copied().unwrap_or("no");
    format!("tokenmill {} ({kernels} kernels)", env!("CARGO_PKG_VERSION"))
}

const EXAMPLES: &str = "\
Examples:
  tokenmill run \"Why is the sky blue?\"        Download a small model, once, and ask it
  tokenmill chat Qwen/Qwen3-0.6B              Talk to a model from the Hugging Face hub
  tokenmill run -m model.gguf Summarize < a.txt
  tokenmill embed notes.txt -o notes.npy      Turn each line into a vector
  tokenmill transcribe meeting.m4a            Write down what is said
  tokenmill serve                             Serve every model on this machine at http://127.0.0.1:8080
  tokenmill launch codex -m model.gguf        Run a coding agent on a model

Add --help to a command to see its options.";

#[derive(Subcommand)]
enum Command {
    /// Answer one prompt
    Run(Box<run::Args>),
    /// Hold a conversation
    Chat(Box<chat::Args>),
    /// Serve models to OpenAI, Anthropic, Ollama and llama.cpp clients, and to a chat page
    Serve(serve::Args),
    /// Run a coding agent on a local model: claude, codex, opencode or aider
    Launch(launch::Args),
    /// Answer a file of OpenAI batch requests; a second run finishes what is missing
    Batch(batch::Args),
    /// Turn each line of a file into a vector, for search
    Embed(embed::Args),
    /// Sort the lines of a file by their relevance to a query
    Rerank(rerank::Args),
    /// Write down what is said in audio files
    Transcribe(transcribe::Args),
    /// Measure how fast a model reads a prompt and writes a reply
    Bench(bench::Args),
    /// Measure how well a model predicts a text file; lower is better
    Perplexity(perplexity::Args),
    /// Quantize a float model, and save it as a GGUF file
    Quantize(quantize::Args),
    /// Print the token ids of a text
    Tokenize(tokenize::Args),
    /// Describe a model, the memory that it needs and where it would run
    Inspect(inspect::Args),
    /// Check this machine's CPU and GPUs for wrong results, and measure them; it downloads nothing
    Doctor(doctor::Args),
    /// Download a model from the Hugging Face hub, or update it
    Pull(hub::PullArgs),
    /// List the models on this machine, whichever tool downloaded them
    #[command(alias = "ls")]
    List(hub::ListArgs),
    /// Delete a model from the Hugging Face cache
    Rm(hub::RemoveArgs),
    /// List the models that a running server has loaded
    Ps(running::PsArgs),
    /// Have a running server unload a model
    Stop(running::StopArgs),
    /// Print a script that completes commands, options and models in a shell
    Completions(completions::Args),
}

/// Runs a command line, which starts with the program's name, and returns the exit code. It takes over the signals of
/// the process, so it must be the last thing that the process does.
pub fn run(words: impl Iterator<Item = OsString>) -> u8 {
    let cli = match parse(words) {
        Ok(cli) => cli,
        Err(error) if error.kind() == clap::error::ErrorKind::DisplayVersion => {
            return output::print_line(version()).map_or(FAILURE, |()| SUCCESS);
        }
        Err(error) => return explain_usage(&error),
    };
    signals::install();
    filter_panics();
    let outcome = match cli.command {
        Command::Run(args) => run::run(&args),
        Command::Chat(args) => chat::run(*args),
        Command::Serve(args) => serve::run(args),
        Command::Launch(args) => launch::run(args),
        Command::Batch(args) => batch::run(&args),
        Command::Embed(args) => embed::run(args),
        Command::Rerank(args) => rerank::run(args),
        Command::Transcribe(args) => transcribe::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Perplexity(args) => perplexity::run(&args),
        Command::Quantize(args) => quantize::run(args),
        Command::Tokenize(args) => tokenize::run(&args),
        Command::Inspect(args) => inspect::run(args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Pull(args) => hub::pull(args),
        Command::List(args) => hub::list(&args),
        Command::Rm(args) => hub::remove(&args),
        Command::Ps(args) => running::ps(&args),
        Command::Stop(args) => running::stop(&args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
    };
    let code = match outcome {
        Ok(()) => SUCCESS,
        Err(Failure::Reported) => FAILURE,
        Err(Failure::Exit(code)) => code,
        Err(Failure::Interrupted) => INTERRUPTED,
        Err(Failure::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => SUCCESS,
        Err(Failure::Output(cause)) => {
            output::error(&format!("cannot write the result: {cause}"));
            FAILURE
        }
        Err(Failure::Error(error)) => {
            output::library_error(&error);
            if error.kind() == ErrorKind::InvalidInput { USAGE_ERROR } else { FAILURE }
        }
    };
    log::flush();
    code
}

/// Parses the command line. A negative number counts as an option's value, so that the error about it names the option.
fn parse(words: impl Iterator<Item = OsString>) -> Result<Cli, clap::Error> {
    let lenient = |arg: Arg| {
        let takes_value = arg.get_action().takes_values();
        arg.allow_negative_numbers(takes_value)
    };
    let command = Cli::command().mut_subcommands(|command| command.mut_args(lenient));
    Cli::from_arg_matches(&environment::matches(command, &llama_flags::translate(words))?)
}

/// Silences panics of the `tokenizers` crate, which the library turns into ordinary errors.
///
/// Another panic's message may quote a model's text. The standard hook would neither escape that nor suit the server's
/// log, so in those cases the panic is reported as an error.
fn filter_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if tokenmill_text::is_reading_tokenizer() {
            return;
        }
        let text = info.to_string();
        if stderr::escape_controls(&text) == text && !log::is_started() { report(info) } else { output::error(&text) }
    }));
}

/// Prints help unchanged, and a usage error on one line.
fn explain_usage(error: &clap::Error) -> u8 {
    // clap gives its message only as text, with the usage and a pointer to the help.
    let text = error.to_string();
    let Some(mistake) = text.strip_prefix("error: ") else {
        let _ = error.print();
        return if error.use_stderr() { USAGE_ERROR } else { SUCCESS };
    };
    let is_boilerplate =
        |paragraph: &&str| paragraph.starts_with("Usage:") || paragraph.starts_with("For more information");
    let paragraphs = mistake.split("\n\n").filter(|paragraph| !is_boilerplate(paragraph));
    let mut paragraphs: Vec<_> =
        paragraphs.map(|paragraph| paragraph.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    paragraphs.extend(environment::variable_at_fault(error).map(|name| format!("it was set by {name}")));
    paragraphs.extend(llama_flags::hint(error));
    note!("error: {}; see --help", paragraphs.join("; "));
    USAGE_ERROR
}
