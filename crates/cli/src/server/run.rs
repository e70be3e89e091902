//! Gives work to an engine, and sends its results to the client. When the client leaves, all of this is dropped, which
//! cancels the work.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::poll_fn,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokenmill::{Reply, Stream, Token, internal};

use super::{
    JsonText, Protocol, Record, Refusal, Result, Served,
    account::Account,
    answer::AnswerRoom,
    embed,
    metrics::Time,
    work::{Job, Work, WriteVectors, Writer, was_cut_short},
};
use crate::log::{self, Level};

/// How long a stream of events may be silent before it gets a comment, which keeps proxies from closing it.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

pub struct Started {
    room: AnswerRoom,
    task: Task,
}

enum Task {
    /// The text is that of the first events.
    Stream(Run, Box<dyn Writer>, JsonText),
    Whole(Run, Box<dyn Writer>),
    Embed(Account, Vec<Vec<u32>>, WriteVectors),
    Done(JsonText),
}

/// Tokenizes and compiles what is left to, so it must not run on the network's thread.
pub fn start(work: Work, served: &Arc<Served>, record: Arc<Record>, protocol: Protocol) -> Result<Started> {
    let mut room = served.answer_room();
    let task = match work {
        Work::Generate(mut job) => {
            let account = Account::open(served, record, job.prompts.len() * job.choices)?;
            room.grow_for(&*job.writer)?;
            let run = Run::new(account, submit(&mut job, served)?);
            if job.streams {
                let opening = frame(job.writer.begin(&run.replies()), &*job.writer, protocol);
                Task::Stream(run, job.writer, opening)
            } else {
                Task::Whole(run, job.writer)
            }
        }
        Work::Embed(texts, write) => {
            let account = Account::open(served, record, 1)?;
            room.grow_to(texts.len() * served.model.info().width * embed::BYTES_PER_NUMBER)?;
            Task::Embed(account, texts, write)
        }
        Work::Done(answer) => {
            room.grow_to(answer.len())?;
            Task::Done(answer)
        }
    };
    Ok(Started { room, task })
}

/// Takes the prompts out of a job, and starts their replies.
pub fn submit(job: &mut Job, served: &Served) -> Result<Vec<Stream>> {
    let prompts = std::mem::take(&mut job.prompts);
    internal::generate_choices(&served.model, prompts, &job.settings, job.choices).map_err(|error| {
        let named = [
            ("`tool_choice`", "tool_choice"),
            ("`tools", "tools"),
            ("schema", job.schema_field),
            ("variable", "chat_template_kwargs"),
        ];
        let (message, is_input) = (error.to_string(), error.kind() == tokenmill::ErrorKind::InvalidInput);
        let field = named
            .into_iter()
            .find(|(word, _)| is_input && message.contains(word) && !message.contains("refuses these"));
        Refusal::of_request(&error, field.map_or(job.prompt_field, |(_, field)| field))
    })
}

impl Started {
    pub async fn respond(self, protocol: Protocol) -> Result<Response> {
        let Self { mut room, task } = self;
        let answer = match task {
            Task::Stream(run, writer, opening) => {
                return Ok(stream_events(Events { run, writer, room, protocol }, opening));
            }
            Task::Whole(mut run, mut writer) => {
                while let Some((choice, token)) = run.next().await? {
                    if let Some(token) = token {
                        room.keep(&mut *writer, choice, &token).inspect_err(|refusal| run.fail(refusal))?;
                    }
                }
                let server = run.account.record.server.clone();
                let write = move || {
                    let answer = writer.whole(&run.replies());
                    Ok(writer.serialize(&answer))
                };
                server.writing.run(room.bytes(), write).await?
            }
            Task::Embed(account, texts, write) => {
                let (vectors, tokens) = embed::in_turns(&account, texts).await?;
                account.record.server.writing.run(room.bytes(), move || Ok(write(vectors, tokens))).await?
            }
            Task::Done(answer) => answer,
        };
        Ok(room.send(answer))
    }
}

/// The replies of one request, while they are generated.
struct Run {
    account: Account,
    streams: Vec<Stream>,
    /// The replies that have not ended, in the order in which they are asked, each with the time of its latest token.
    open: VecDeque<(usize, Option<Instant>)>,
    has_failed: bool,
}

impl Run {
    fn new(account: Account, streams: Vec<Stream>) -> Self {
        Self { account, open: (0..streams.len()).map(|choice| (choice, None)).collect(), streams, has_failed: false }
    }

    fn replies(&self) -> Vec<&Reply> {
        self.streams.iter().map(Stream::so_far).collect()
    }

    fn fail(&mut self, refusal: &Refusal) {
        self.has_failed = true;
        self.account.record.note(|facts| facts.cause = Some(refusal.cause()));
    }

    /// The next token of any reply, or its end, with the reply's number. Nothing is lost if this is dropped unfinished.
    async fn next(&mut self) -> Result<Option<(usize, Option<Token>)>> {
        // An engine may be faster than this thread, which must still get to the other connections.
        tokio::task::consume_budget().await;
        let ready = poll_fn(|context| {
            let mut polls = self
                .open
                .iter()
                .enumerate()
                .map(|(place, &(choice, _))| self.streams[choice].poll_next(context).map(|item| (place, item)));
            polls
                .find(Poll::is_ready)
                .map_or(if self.open.is_empty() { Poll::Ready(None) } else { Poll::Pending }, |ready| ready.map(Some))
        });
        let Some((place, item)) = ready.await else { return Ok(None) };
        let Some((choice, latest)) = self.open.remove(place) else { return Ok(None) };
        let token = item.transpose().map_err(|error| self.account.refusal(&error));
        let token = token.inspect_err(|refusal| self.fail(refusal))?;
        let account = &self.account;
        let (reply, arrived) = (self.streams[choice].so_far(), account.record.arrived);
        if token.is_some() {
            account
                .time(if latest.is_some() { Time::BetweenTokens } else { Time::FirstToken }, latest.unwrap_or(arrived));
            account.count_tokens([if latest.is_some() { 0 } else { reply.prompt_ids.len() }, 0, 1]);
            account.note_first_token();
            self.open.push_back((choice, Some(Instant::now())));
        } else {
            account.time(Time::Whole, arrived);
            for warning in &reply.warnings {
                log::message(Level::Warn, &format!("{}: {warning}", account.served.name));
            }
            account.count_tokens([0, reply.timings.cached_tokens, 0]);
            account.record.server.metrics.count_drafts(&account.served, &reply.timings);
            account
                .record
                .server
                .metrics
                .count_ending(&account.served, if was_cut_short(reply) { "length" } else { "stop" });
            account.record.note(|facts| facts.ending = Some(reply.stop_reason.to_string()));
        }
        Ok(Some((choice, token)))
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let Account { served, record, .. } = &self.account;
        if self.has_failed || !self.open.is_empty() {
            record.server.metrics.count_ending(served, if self.has_failed { "error" } else { "abort" });
            record.note(|facts| facts.ending = Some(if self.has_failed { "error" } else { "cancelled" }.into()));
        }
    }
}

/// The text of some events of a stream.
fn frame(events: Vec<Value>, writer: &dyn Writer, protocol: Protocol) -> JsonText {
    let mut text = JsonText::default();
    for event in events {
        match (protocol, event["type"].as_str()) {
            (Protocol::Ollama, _) => {}
            (_, Some(name)) => text.push_str(&format!("event: {name}\ndata: ")),
            (_, None) => text.push_str("data: "),
        }
        text.append(&writer.serialize(&event));
        text.push_str(if protocol == Protocol::Ollama { "\n" } else { "\n\n" });
    }
    text
}

/// A request that is being streamed.
struct Events {
    run: Run,
    writer: Box<dyn Writer>,
    room: AnswerRoom,
    protocol: Protocol,
}

impl Events {
    /// The events of the next token, or of the end of a reply. There are none once all replies have ended.
    async fn next(&mut self) -> Result<Option<Vec<Value>>> {
        Ok(match self.run.next().await? {
            Some((choice, Some(token))) => {
                self.room.grow_for(&*self.writer).inspect_err(|refusal| self.run.fail(refusal))?;
                Some(self.writer.token(choice, &token))
            }
            Some((choice, None)) => Some(self.writer.finish(choice, self.run.streams[choice].so_far())),
            None => None,
        })
    }

    /// The next text to send, and whether more follows.
    async fn next_text(&mut self) -> (JsonText, bool) {
        let protocol = self.protocol;
        match tokio::time::timeout(HEARTBEAT, self.next()).await {
            Err(_) => ((if protocol == Protocol::Ollama { "" } else { ":\n\n" }).into(), true),
            Ok(Ok(Some(events))) => (frame(events, &*self.writer, protocol), true),
            Ok(Ok(None)) => {
                let mut text = frame(self.writer.end(&self.run.replies()), &*self.writer, protocol);
                text.push_str(if protocol == Protocol::OpenAi { "data: [DONE]\n\n" } else { "" });
                (text, false)
            }
            Ok(Err(refusal)) => {
                let event = self.writer.failure(&refusal).unwrap_or_else(|| refusal.json(protocol));
                (frame(vec![event], &*self.writer, protocol), false)
            }
        }
    }
}

fn stream_events(events: Events, opening: JsonText) -> Response {
    let kind = if events.protocol == Protocol::Ollama { "application/x-ndjson" } else { "text/event-stream" };
    let rest = stream::unfold(Some(events), async |events| {
        let mut events = events?;
        let (text, has_more) = events.next_text().await;
        Some((text, has_more.then_some(events)))
    });
    streaming(stream::iter([opening]).chain(rest).flat_map(|text| stream::iter(text.into_chunks())), kind)
}

pub fn streaming(pieces: impl futures_util::Stream<Item = Bytes> + Send + 'static, kind: &'static str) -> Response {
    let body = Body::from_stream(pieces.map(Ok::<_, Infallible>));
    // The last header asks nginx not to gather the stream up.
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}
