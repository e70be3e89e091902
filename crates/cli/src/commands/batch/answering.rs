//! Gives the engines enough requests that their batches stay full, and passes on each record as it is done.

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokenmill::Result;
use tokenmill_core::error;

use super::{
    input::{Input, Line},
    lineup::Lineup,
    record::{Content, Kind, Record, readable},
    request::Entry,
    survey::Task,
};
use crate::{Outcome, server::Need};

/// An encoder's steps are full with this many texts.
const TEXTS: usize = 32;

pub fn answer(
    input: &Input,
    tasks: &[Task],
    lineup: &Lineup,
    parallel: usize,
    mut deliver: impl FnMut(&Record) -> Outcome,
) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let runtime = runtime.map_err(|cause| error!(Runtime, "cannot start the job: {cause}"))?;
    let mut lines = input.lines()?;
    let mut entries = tasks.iter().map(|task| find(task, &mut lines, &input.name));
    let mut running = FuturesUnordered::new();
    // Replies, and texts to embed. A second batch of each waits, so that a place is taken in the step that frees it.
    let (mut busy, enough) = ([0, 0], [2 * parallel, 2 * TEXTS]);
    loop {
        let has_room = busy.iter().zip(enough).all(|(&busy, enough)| busy < enough);
        let record = if has_room && let Some(entry) = entries.next() {
            let Entry { label, request } = entry?;
            let refused = |label, content| Record { label, content, fingerprint: lineup.fingerprint };
            match request.map(|request| lineup.begin(request, label.key)) {
                Err(refusal) => refused(label, Content::BadLine(refusal)),
                Ok(Err(refusal)) => refused(label, Content::Error(refusal)),
                Ok(Ok((begun, fingerprint))) => {
                    let queue = usize::from(begun.served.kind() == Need::Embeddings);
                    busy[queue] += begun.sequences;
                    running.push(async move {
                        let record = match begun.answer.await.and_then(readable) {
                            Ok(body) => Record { label, content: Content::Answer(body), fingerprint },
                            Err(refusal) => refused(label, Content::Error(refusal)),
                        };
                        (record, queue, begun.sequences)
                    });
                    continue;
                }
            }
        } else {
            let Some((record, queue, sequences)) = runtime.block_on(running.next()) else { return Ok(()) };
            busy[queue] -= sequences;
            record
        };
        if record.kind() == Kind::Failure {
            lineup.check_health()?;
        }
        deliver(&record)?;
    }
}

/// Reads on to a task's line, which must be as the survey found it.
fn find(task: &Task, lines: &mut impl Iterator<Item = Result<Line>>, name: &str) -> Result<Entry> {
    let line = lines.find(|line| !line.as_ref().is_ok_and(|line| line.number < task.line)).transpose()?;
    let entry = line.map(|line| Entry::read(&line, |_| task.repeats));
    entry.filter(|entry| (entry.label.line, entry.label.key) == (task.line, task.key)).ok_or_else(|| {
        error!(Io, "line {} of {name} was changed during the run; run the same command again", task.line)
    })
}
