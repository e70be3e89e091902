//! `tokenmill batch`: answers a file of requests, or the rows of a table. The output is the state, so a run may be killed at any moment.

mod execute;
mod fingerprint;
mod model_set;
mod output_file;
mod progress;
mod record;
mod request;
mod resumable_file;
mod resume_plan;
mod table;

use std::path::{Path, PathBuf};

use tokenmill::{LoadOptions, Result};
use tokenmill_core::ensure;

use super::models::ModelListArgs;
use crate::{failure::Outcome, input_file::InputFile, output::note, overwrite::ReadFiles};
use fingerprint::Snapshot;
use model_set::{KnownNames, ModelSet};
use output_file::OutputFile;
use progress::{Counts, Progress, counted};
use resume_plan::{ResumePlan, Shard};

const CACHE_HELP: &str =
    "Memory for each model's running requests and cached prefixes [default: for --parallel of the longest requests]";

#[derive(clap::Args)]
#[command(mut_arg("cache_memory", |arg| arg.help(CACHE_HELP)))]
#[command(
    after_help = r#"With --prompt, INPUT is a table in CSV, TSV or JSON Lines, and the output is that table with columns for the answers:
  tokenmill batch tickets.csv --prompt "Classify this ticket: {{ body }}" --json-schema ticket.json --output answers.csv

Without it, each line of INPUT is a request to /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings or /v1/rerank:
  {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [{"role": "user", "content": "Hi"}]}}

Each gets one line of output, with an answer or an error, as soon as it is done."#
)]
pub struct Args {
    /// A file with one request on each line, a table for --prompt, or - for stdin
    input: PathBuf,
    /// Where the answers go; if a run was cut short, the same command finishes this file [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Answer again the lines that were changed or cut off, in place of their earlier answers
    #[arg(long, requires = "output")]
    redo: bool,
    /// Answer only part I of N, counted from 0; give each part an output of its own
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    shard: Shard,
    /// The most replies of one model that are generated at once
    #[arg(long, value_name = "N", default_value_t = 16)]
    parallel: usize,
    #[command(flatten)]
    table: table::Args,
    #[command(flatten)]
    models: ModelListArgs,
}

impl Args {
    /// It is `None` for stdout.
    fn output_path(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| path.as_os_str() != "-")
    }
}

pub fn run(args: &Args) -> Outcome {
    if let Some(prompt) = &args.table.prompt {
        return table::run(args, prompt);
    }
    let is_table =
        args.input.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv") || it.eq_ignore_ascii_case("tsv"));
    ensure!(
        !is_table,
        InvalidInput,
        "a table needs a prompt over its columns, as in: --prompt \"Summarize: {{{{ text }}}}\""
    );
    ensure!(
        args.table == table::Args::default(),
        InvalidInput,
        "--system and the sampling flags go with --prompt; a request has its settings in its `body`"
    );
    let names = args.models.names()?;
    let options = args.models.options(args.parallel);
    // The files are checked before a long load, and the output is not changed until all has been checked.
    let input = InputFile::open(&args.input)?;
    let snapshots: Vec<_> = args.models.files(&options)?.into_iter().map(Snapshot::take).collect();
    let output = args.output_path();
    check_output(output, &args.input, &options, &snapshots)?;
    let (mut output_file, records) = OutputFile::open(output, input.readers)?;
    let known = KnownNames { names: &names, aliases: args.models.aliases(), has_adapters: !options.lora.is_empty() };
    let mut plan = ResumePlan::new(&input, args.shard, &known, records, &output_file.name, args.redo)?;
    let models = ModelSet::load(&args.models, args.parallel, names, options, &snapshots, &plan.stats)?;
    plan.check_models(&models, &output_file.name)?;
    output_file.repair(&plan.stale)?;

    if !plan.stale.is_empty() {
        note!("Removed {}: repeats, or lines to answer again.", counted(plan.stale.len() as u64, "record"));
    }

    let counts = Counts { pending: plan.pending.len() as u64, answered: plan.answered, rejected: plan.rejected };
    let mut progress = Progress::start(counts, args.parallel);
    execute::run(&input, &plan.pending, &models, args.parallel, |record| {
        output_file.append(&record.to_line())?;
        let error = record.api_error().map(|api_error| (api_error.code, api_error.message.as_str()));
        progress.count(record.line_id.line, record.kind(), error);
        Ok(())
    })?;
    output_file.finish()?;
    progress.finish(&output_file.name)
}

/// Rejects an output that the job also reads. [`OutputFile`] rejects any other file that is not the output of a job.
fn check_output(output: Option<&Path>, input: &Path, options: &LoadOptions, snapshots: &[Snapshot]) -> Result<()> {
    let mut inputs = ReadFiles::default();
    if input.as_os_str() == "-" {
        inputs.add_stdin();
    } else {
        inputs.add(Some(input), "the input");
    }
    inputs.add(options.chat_template.as_deref(), "the input of --chat-template");
    for snapshot in snapshots {
        inputs.add_model(&snapshot.files);
    }
    match output {
        Some(path) => inputs.check(path, "--output"),
        None => inputs.check_stdout(),
    }
}
