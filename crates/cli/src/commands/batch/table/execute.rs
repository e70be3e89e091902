//! Answers a table's rows with continuous batching, and writes them in their order.

use std::{
    collections::VecDeque,
    future::poll_fn,
    task::{Poll, ready},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokenmill::{ErrorKind, Model, Prompt, Reply, Result, Settings, StopReason, Stream};
use tokenmill_core::error;
use tokenmill_server::{
    cutoff::{CutoffCause, RequiredOutput},
    flags::message_with_flags,
};

use super::{
    super::{
        progress::Progress,
        record::RecordKind,
        request::{RecordKey, digest},
    },
    Job,
    cell::Row,
    layout::Spelled,
    output::TableOutput,
    stored::RowKeys,
};
use crate::{failure::Outcome, output};

/// The most rows, and bytes of them, that may wait for a slow row above them. A kill loses their answers.
const MAX_WAITING_ROWS: usize = 1024;
const MAX_WAITING_BYTES: usize = 64 << 20;

/// A row that has been read, and not yet written.
struct Waiting {
    line: u64,
    key: RecordKey,
    cells: Spelled,
    answer: Option<Spelled>,
}

impl Waiting {
    fn bytes(&self) -> usize {
        self.cells.iter().map(String::len).sum()
    }
}

/// What a run has done, beside its answers.
#[derive(Default)]
pub struct Totals {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// The answers in plain text that `--max-tokens` ended.
    pub at_token_limit: u64,
}

pub struct Run<'a> {
    pub job: &'a Job<'a>,
    pub model: &'a Model,
    pub progress: Progress,
    pub totals: Totals,
    /// Those that have been printed.
    pub warnings: Vec<String>,
}

impl Run<'_> {
    /// `keys` has those of all the job's rows, as they were when it started.
    pub fn answer_rows(&mut self, keys: &[RecordKey], output: &mut TableOutput, parallel: usize) -> Outcome {
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        let runtime = runtime.map_err(|cause| error!(Runtime, "cannot start the job: {cause}"))?;
        if output.counts.pending > 1 {
            self.compute_shared_prefix()?;
        }
        let job = self.job;
        let changed = || error!(Io, "{} was changed during the run; run the same command again", job.table.file.name);
        let mut rows = job.rows()?;
        let mut row_keys = RowKeys::default();
        let mut unread = keys.iter().enumerate();
        let mut waiting = VecDeque::<Waiting>::new();
        let mut waiting_bytes = 0;
        let mut written = output.written;
        let mut running = FuturesUnordered::new();
        loop {
            // A second batch is kept in the engine, so that a slot is refilled in the very step that frees it.
            let has_room = waiting.len() < MAX_WAITING_ROWS.max(2 * parallel) && waiting_bytes < MAX_WAITING_BYTES;
            if has_room
                && running.len() < 2 * parallel
                && let Some((index, key)) = unread.next()
            {
                let (number, row) = rows.next().ok_or_else(changed)??;
                let cells = job.layout.spell(&row.cells);
                if row_keys.next(&cells) != *key {
                    return Err(changed().into());
                }
                if index < written {
                    continue;
                }
                let mut answer = output.earlier_answer(key)?;
                if answer.is_none() {
                    match self.start(number, &row) {
                        Ok(stream) => running.push(async move { (index, finish(stream).await) }),
                        Err(cause) => answer = Some(self.answer(row.line, Err(cause))?),
                    }
                }
                let row = Waiting { line: row.line, key: *key, cells, answer };
                waiting_bytes += row.bytes();
                waiting.push_back(row);
            } else {
                let Some((index, reply)) = runtime.block_on(running.next()) else { return Ok(()) };
                let row = &mut waiting[index - written];
                row.answer = Some(self.answer(row.line, reply)?);
            }
            while let Some(row) = waiting.pop_front_if(|row| row.answer.is_some()) {
                waiting_bytes -= row.bytes();
                written += 1;
                output.append(row.line, &row.key, row.cells, row.answer.unwrap_or_default())?;
            }
        }
    }

    /// Puts the tokens that the first prompts start with into the prefix cache. Otherwise each row of the first batch would
    /// compute them. A row that fails here fails again in its turn.
    fn compute_shared_prefix(&self) -> Result<()> {
        let prompts = self.job.rows()?.take(8).filter_map(|row| self.job.prompt(&row.ok()?.1).ok());
        let encoded = prompts.filter_map(|(prompt, _)| self.model.encode_prompt(&prompt, &self.job.settings).ok());
        let shared = encoded.reduce(|mut shared, ids| {
            shared.truncate(shared.iter().zip(ids).take_while(|&(&own, other)| own == other).count());
            shared
        });
        let one_token = Settings::default().with_max_tokens(1);
        let _ = self.model.generate(Prompt::Ids(shared.unwrap_or_default()), &one_token).and_then(Stream::finish);
        Ok(())
    }

    /// Without `--seed`, a row gets a seed from its prompt and its number, so that no restart changes its answer.
    fn start(&self, number: usize, row: &Row) -> Result<Stream> {
        let (prompt, text) = self.job.prompt(row)?;
        let mut settings = self.job.settings.clone();
        settings
            .seed
            .get_or_insert(u128::from_be_bytes(digest(&[text.as_bytes(), &(number as u64).to_le_bytes()])) as u64);
        self.model.generate(prompt, &settings)
    }

    /// The cells for a reply or an error. A fault of the engine stops the job, so that the next run tries the row again.
    fn answer(&mut self, line: u64, reply: Result<Reply>) -> Outcome<Spelled> {
        let (text, error) = match &reply {
            Ok(reply) => self.judge(reply),
            Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::ContextOverflow) => {
                (None, Some(message_with_flags(cause)))
            }
            Err(cause) => return Err(cause.clone().append("; run the same command again to go on").into()),
        };
        let cells = self.job.layout.answer(text, self.job.settings.json_schema.is_some(), error.clone());
        let kind = if self.job.layout.has_error(&cells) { RecordKind::ClientError } else { RecordKind::Answer };
        self.progress.count(line, kind, error.as_deref().map(|message| (None, message)));
        Ok(cells)
    }

    /// What can be used of a reply, and what is wrong with it.
    fn judge<'r>(&mut self, reply: &'r Reply) -> (Option<&'r str>, Option<String>) {
        self.totals.prompt_tokens += reply.prompt_ids.len();
        self.totals.cached_tokens += reply.timings.cached_tokens;
        for warning in &reply.warnings {
            if self.warnings.len() < 8 && !self.warnings.contains(warning) {
                output::warn(std::slice::from_ref(warning));
                self.warnings.push(warning.clone());
            }
        }
        let settings = &self.job.settings;
        let cut_short = |cause: CutoffCause| {
            let (cause, remedy) = match cause {
                CutoffCause::MaxTokens => ("the limit on tokens", "raise --max-tokens"),
                CutoffCause::Context => ("the context", "raise --context"),
                CutoffCause::StopString(_) => ("a stop string", "drop --stop"),
            };
            Some(format!("the answer was cut short by {cause}; {remedy}, and add --redo"))
        };
        if let Some(cutoff) = RequiredOutput::by_settings(settings).cutoff(reply) {
            return (None, cut_short(cutoff.cause));
        }
        let has_only_thought = reply.text.is_empty() && reply.reasoning.is_some();
        let error = match reply.stop_reason {
            StopReason::Context => cut_short(CutoffCause::Context),
            StopReason::Length if settings.max_tokens.is_none() || has_only_thought => {
                cut_short(CutoffCause::MaxTokens)
            }
            reason => {
                self.totals.at_token_limit += u64::from(reason == StopReason::Length);
                None
            }
        };
        (Some(&reply.text), error)
    }
}

async fn finish(mut stream: Stream) -> Result<Reply> {
    poll_fn(|context| {
        while let Some(token) = ready!(stream.poll_next(context)) {
            token?;
        }
        Poll::Ready(Result::<()>::Ok(()))
    })
    .await?;
    stream.finish()
}
