//! `tokenmill batch --prompt`: answers a prompt for each row of a table, and writes the table with the answers.

mod cell;
mod dialect;
mod execute;
mod input;
mod layout;
mod output;
mod stamp;
mod stored;
mod template;

use std::path::Path;

use serde_json::{Value, json};
use tokenmill::{Chat, Message, Model, Prompt, Result, Settings};
use tokenmill_core::{ensure, error};

use super::{
    check_output,
    fingerprint::{self, Fingerprint, Snapshot},
    model_set::{InputStats, ModelSet},
    output_file::OutputFile,
    progress::{Progress, counted},
    request::RecordKey,
    resume_plan::Shard,
};
use crate::{failure::Outcome, input_file::InputFile, options::SamplingArgs, output::note, permissions::Readers};
use cell::Row;
use execute::{Run, Totals};
use input::Table;
use layout::Layout;
use output::{Earlier, TableOutput};
use stored::RowKeys;
use template::Template;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Tables")]
#[group(id = "table")]
pub struct Args {
    /// The prompt for each row of a table, with {{ NAME }} for a column; it is a Jinja template
    #[arg(short, long, value_name = "TEMPLATE", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// Instructions for the model, the same for every row
    #[arg(long, alias = "system-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Have the model think before it answers; its thoughts are not kept
    #[arg(long, conflicts_with = "no_think")]
    think: bool,
    /// Have the model answer without thinking first
    #[arg(long)]
    no_think: bool,
    /// Start a CSV or TSV output with a byte order mark, without which Excel misreads letters such as é
    #[arg(long, requires = "prompt")]
    bom: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// What a table is asked.
struct Job<'a> {
    args: &'a Args,
    table: Table,
    shard: Shard,
    template: Template,
    settings: Settings,
    layout: Layout,
}

impl Job<'_> {
    /// The rows of its shard, each with its index in the whole table.
    fn rows(&self) -> Result<impl Iterator<Item = Result<(usize, Row)>>> {
        let rows = self.table.rows()?.enumerate().map(|(index, row)| Ok((index, row?)));
        Ok(rows.filter(|row| !row.as_ref().is_ok_and(|&(index, _)| !self.shard.has(index))))
    }

    fn chat(&self, question: &str) -> Prompt {
        let system = self.args.system.iter().map(Message::system);
        let mut chat = Chat::new(system.chain([Message::user(question)]).collect());
        chat.think = (self.args.think || self.args.no_think).then_some(self.args.think);
        chat.into()
    }

    /// A row's prompt, and the text of its question.
    fn prompt(&self, row: &Row) -> Result<(Prompt, String)> {
        let question = self.template.render(&row.cells).map_err(|problem| error!(InvalidInput, "{problem}"))?;
        ensure!(!question.trim().is_empty(), InvalidInput, "the prompt of this row is empty");
        Ok((self.chat(&question), question))
    }

    /// Reads every row once, for its key and for the size of the prompts.
    fn survey(&self) -> Result<(Vec<RecordKey>, InputStats)> {
        let mut row_keys = RowKeys::default();
        let mut keys = Vec::new();
        let mut stats = InputStats::with_shared_prefix();
        for row in self.rows()? {
            let (_, row) = row?;
            keys.push(row_keys.next(&self.layout.spell(&row.cells)));
            let bytes = self.template.render(&row.cells).map_or(0, |question| question.len());
            let max_tokens = self.settings.max_tokens.map(|tokens| tokens as u64);
            stats.add_prompt(bytes + self.args.system.as_ref().map_or(0, String::len), max_tokens);
        }
        Ok((keys, stats))
    }

    /// Refuses what no row could get, such as a schema that is not supported, before the output is changed.
    fn check_model(&self, model: &Model) -> Result<()> {
        model.prepare([self.chat("?")], &self.settings).map(drop)
    }

    /// Outputs store this, so its value must never change. An answer that a schema or a grammar shapes is whole or an error,
    /// so the limit on tokens is no part of it.
    fn fingerprint(&self, model: Fingerprint, grammar: Option<&str>) -> Fingerprint {
        let Self { args, settings, .. } = self;
        let max_tokens = settings.max_tokens.filter(|_| settings.json_schema.is_none() && grammar.is_none());
        let bits = |value: Option<f32>| value.map(f32::to_bits);
        let parts = json!([
            [args.prompt, args.system, args.think, args.no_think],
            [bits(settings.temperature), bits(settings.top_p), bits(settings.min_p), bits(settings.repeat_penalty)],
            [
                settings.top_k,
                settings.seed,
                max_tokens,
                settings.stop,
                settings.ignore_eos,
                settings.keep_special_tokens
            ],
            [settings.json_schema, grammar],
        ]);
        fingerprint::of_parts(&[format!("table 1 of {model}"), parts.to_string()])
    }
}

pub fn run(batch: &super::Args, prompt: &str) -> Outcome {
    let args = &batch.table;
    ensure!(batch.models.model.len() <= 1, InvalidInput, "a table is answered by one model; give -m once");
    let names = batch.models.names()?;
    let options = batch.models.options(batch.parallel);
    let (mut settings, grammar) = args.sampling.settings_and_grammar_text()?;
    // Without a type, a schema with properties would allow any other value too.
    if let Some(Value::Object(schema)) = settings.json_schema.as_mut().filter(|schema| schema["properties"].is_object())
    {
        schema.entry("type").or_insert("object".into());
    }

    // The table and the output are checked before a download and a long load, and the output is not changed until all is well.
    let table = Table::open(InputFile::open(&batch.input)?, prompt)?;
    let template = Template::new(prompt, &table.columns, &table.file.name)?;
    template.check(!table.is_json())?;
    let path = batch.output_path();
    let layout = Layout::new(&table, settings.json_schema.as_ref(), path)?;
    ensure!(!args.bom || !layout.is_json(), InvalidInput, "JSON Lines has no byte order mark; drop --bom");
    let job = Job { args, table, shard: batch.shard, template, settings, layout };
    let (keys, stats) = job.survey()?;
    ensure!(job.table.rows()?.next().is_some(), Io, "{} has a header, and no rows below it", job.table.file.name);
    let snapshots: Vec<_> = batch.models.files(&options)?.into_iter().map(Snapshot::take).collect();
    check_output(path, &batch.input, &options, &snapshots)?;
    let readers = job.table.file.readers;
    let is_resumable = |path: &&Path| path.is_file() || !path.exists();
    let open = |path| Earlier::open(path, readers.unwrap_or(Readers::Owner), &job.layout, &keys, batch.redo);
    let earlier = path.filter(is_resumable).map(open).transpose()?;

    let (model, model_fingerprint) =
        ModelSet::load(&batch.models, batch.parallel, names, options, &snapshots, &stats)?.with_all_adapters()?;
    job.check_model(&model)?;
    let fingerprint = job.fingerprint(model_fingerprint, grammar.as_deref());
    let header = format!("{}{}", if args.bom { "\u{feff}" } else { "" }, job.layout.header());
    let mut output = match earlier {
        Some(earlier) => TableOutput::resume(earlier, &job.layout, &header, &keys, fingerprint, batch.redo)?,
        None => TableOutput::stream(OutputFile::open(path, readers)?.0, &job.layout, &header, keys.len())?,
    };

    let progress = Progress::start(output.counts, batch.parallel);
    let mut run = Run { job: &job, model: &model, progress, totals: Totals::default(), warnings: Vec::new() };
    run.answer_rows(&keys, &mut output, batch.parallel)?;
    output.finish()?;
    let outcome = run.progress.finish(&path.map_or("stdout".into(), |path| path.display().to_string()));
    let Totals { prompt_tokens, cached_tokens, at_token_limit } = run.totals;
    if prompt_tokens > 0 {
        note!("The prompts had {prompt_tokens} tokens, of which {cached_tokens} came from the prefix cache.");
    }
    if at_token_limit > 0 {
        note!("warning: --max-tokens ended {}", counted(at_token_limit, "answer"));
    }
    outcome
}
