//! Runs the pending lines. It submits enough requests to keep the engines' batches full, and delivers each record as
//! soon as it is done.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokenmill::Result;
use tokenmill_core::error;
use tokenmill_server::ModelKind;

use super::{
    model_set::ModelSet,
    record::{OutputRecord, RecordContent, RecordKind, readable},
    request::ParsedLine,
    resume_plan::PendingLine,
};
use crate::{
    failure::Outcome,
    input_file::{InputFile, Line},
};

/// This many texts fill a batch of an embedding model or a reranker.
const TEXTS_PER_BATCH: usize = 32;

/// The sequences that have been submitted and have not finished.
#[derive(Default)]
struct InFlight {
    replies: usize,
    texts_to_embed: usize,
}

impl InFlight {
    fn count_for(&mut self, kind: ModelKind) -> &mut usize {
        if kind == ModelKind::Text { &mut self.replies } else { &mut self.texts_to_embed }
    }

    /// A second batch is kept waiting, so that continuous batching can refill a slot in the very step that frees it.
    fn wants_more(&self, parallel: usize) -> bool {
        self.replies < 2 * parallel && self.texts_to_embed < 2 * TEXTS_PER_BATCH
    }
}

pub fn run(
    input: &InputFile,
    pending: &[PendingLine],
    models: &ModelSet,
    parallel: usize,
    mut deliver: impl FnMut(&OutputRecord) -> Outcome,
) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let runtime = runtime.map_err(|cause| error!(Runtime, "cannot start the job: {cause}"))?;
    let mut lines = input.lines()?;
    let mut entries = pending.iter().map(|pending_line| find(pending_line, &mut lines, &input.name));
    let mut running = FuturesUnordered::new();
    let mut in_flight = InFlight::default();
    loop {
        let record = if in_flight.wants_more(parallel)
            && let Some(entry) = entries.next()
        {
            let ParsedLine { line_id, request } = entry?;
            let error_record = |line_id, content| OutputRecord { line_id, content, fingerprint: models.fingerprint };
            match request.map(|request| models.begin(request, line_id.key)) {
                Err(api_error) => error_record(line_id, RecordContent::BadLine(api_error)),
                Ok(Err(api_error)) => error_record(line_id, RecordContent::Error(api_error)),
                Ok(Ok((submitted, fingerprint))) => {
                    let kind = submitted.served.kind();
                    *in_flight.count_for(kind) += submitted.sequences;
                    running.push(async move {
                        let record = match submitted.response.await.and_then(readable) {
                            Ok(body) => OutputRecord { line_id, content: RecordContent::Answer(body), fingerprint },
                            Err(api_error) => error_record(line_id, RecordContent::Error(api_error)),
                        };
                        (record, kind, submitted.sequences)
                    });
                    continue;
                }
            }
        } else {
            let Some((record, kind, sequences)) = runtime.block_on(running.next()) else { return Ok(()) };
            *in_flight.count_for(kind) -= sequences;
            record
        };
        if record.kind() == RecordKind::ServerError {
            models.check_health()?;
        }
        deliver(&record)?;
    }
}

/// Skips ahead to a pending line, which must not have changed since the plan was made.
fn find(pending_line: &PendingLine, lines: &mut impl Iterator<Item = Result<Line>>, name: &str) -> Result<ParsedLine> {
    let line = lines.find(|line| !line.as_ref().is_ok_and(|line| line.number < pending_line.line)).transpose()?;
    let entry = line.map(|line| ParsedLine::read(&line, |_| pending_line.repeats));
    let PendingLine { line, key, .. } = *pending_line;
    entry
        .filter(|entry| entry.line_id.line == line && entry.line_id.key == key)
        .ok_or_else(|| error!(Io, "line {line} of {name} was changed during the run; run the same command again"))
}
