//! Gives work to an engine, and sends its results to the client. When the client leaves, all of this is dropped, which
//! cancels the work.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::poll_fn,
    sync::{Arc, atomic::Ordering},
    task::Poll,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokenmill::{Reply, Stream, Token, internal};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Protocol, Record, Refusal, Result, Served, json_response, json_text_response,
    metrics::Time,
    off_thread,
    work::{Job, Work, WriteVectors, Writer, was_cut_short},
};

/// How long a stream of events may be silent before it gets a comment, which keeps proxies from closing it.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

/// Texts are embedded in runs of about this many tokens, between which a client that has left is noticed.
const EMBEDDED_TOKENS: usize = 512;

pub struct Started {
    account: Account,
    task: Task,
}

enum Task {
    Generate { streams: Vec<Stream>, writer: Box<dyn Writer>, is_streamed: bool },
    Embed(Vec<Vec<u32>>, WriteVectors),
    Done(Value),
}

/// A request's place in its model's queue, and its part in the log and the metrics.
struct Account {
    served: Arc<Served>,
    record: Arc<Record>,
    _places: Option<OwnedSemaphorePermit>,
}

impl Account {
    fn count_tokens(&self, counts: [usize; 3]) {
        self.record.server.metrics.count_tokens(&self.served, counts);
        self.record.note(|facts| {
            facts.tokens.get_or_insert_default().iter_mut().zip(counts).for_each(|(sum, count)| *sum += count)
        });
    }

    fn time(&self, kind: Time, since: Instant) {
        self.record.server.metrics.time(&self.served, kind, since.elapsed());
    }
}

/// Tokenizes and compiles what is left to, so it must not run on the network's thread.
pub fn start(work: Work, served: &Arc<Served>, record: Arc<Record>) -> Result<Started> {
    let (places, task) = match work {
        Work::Generate(job) => {
            let places = served.admit(job.prompts.len() * job.choices)?;
            (
                Some(places),
                Task::Generate { streams: submit(&job, served)?, writer: job.writer, is_streamed: job.streams },
            )
        }
        Work::Embed(texts, write) => (Some(served.admit(1)?), Task::Embed(texts, write)),
        Work::Done(answer) => (None, Task::Done(answer)),
    };
    Ok(Started { account: Account { served: served.clone(), record, _places: places }, task })
}

pub fn submit(job: &Job, served: &Served) -> Result<Vec<Stream>> {
    let (mut streams, mut settings) = (Vec::new(), job.settings.clone());
    for (prompt, choice) in
        job.prompts.iter().flat_map(|prompt| (0..job.choices as u64).map(move |choice| (prompt, choice)))
    {
        // The first choice is the reply that the seed gives alone. The step keeps the others apart from nearby seeds.
        settings.seed = job.settings.seed.map(|seed| seed.wrapping_add(choice.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        streams.push(served.model.generate(prompt.clone(), &settings).map_err(|error| {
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
        })?);
    }
    Ok(streams)
}

impl Started {
    pub async fn respond(self, protocol: Protocol) -> Result<Response> {
        let Self { account, task } = self;
        let answer = match task {
            Task::Generate { streams, writer, is_streamed: true } => {
                return Ok(stream_events(Run::new(account, streams), writer, protocol));
            }
            Task::Generate { streams, mut writer, .. } => {
                let mut run = Run::new(account, streams);
                while run.next().await?.is_some() {}
                let write = move || {
                    let answer = writer.whole(&run.replies());
                    Ok(json_text_response(writer.serialize(&answer)))
                };
                off_thread(write).await?
            }
            Task::Embed(texts, write) => {
                let (vectors, tokens) = embed(&account, texts).await?;
                off_thread(move || Ok(json_response(&write(vectors, tokens)))).await?
            }
            Task::Done(answer) => json_response(&answer),
        };
        Ok(answer)
    }
}

async fn embed(account: &Account, texts: Vec<Vec<u32>>) -> Result<(Vec<Vec<f32>>, usize)> {
    let (mut texts, mut vectors, mut total) = (texts.into_iter().peekable(), Vec::new(), 0);
    while texts.peek().is_some() {
        let (mut run, mut tokens, model) = (Vec::new(), 0, account.served.model.clone());
        while let Some(ids) = texts.next_if(|_| tokens < EMBEDDED_TOKENS) {
            tokens += ids.len();
            run.push(ids);
        }
        vectors.extend(
            off_thread(move || internal::embed_ids(&model, &run).map_err(|error| Refusal::of_work(&error))).await?,
        );
        account.count_tokens([tokens, 0, 0]);
        total += tokens;
    }
    account.time(Time::Whole, account.record.arrived);
    Ok((vectors, total))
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

    /// The next token of any reply, or its end, with the reply's number. Nothing is lost if this is dropped unfinished.
    async fn next(&mut self) -> Result<Option<(usize, Option<Token>)>> {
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
        let (Some((choice, latest)), account) = (self.open.remove(place), &self.account) else { return Ok(None) };
        let (reply, arrived) = (self.streams[choice].so_far(), account.record.arrived);
        let token =
            item.transpose().map_err(|error| Refusal::of_work(&error)).inspect_err(|_| self.has_failed = true)?;
        if token.is_some() {
            account
                .time(if latest.is_some() { Time::BetweenTokens } else { Time::FirstToken }, latest.unwrap_or(arrived));
            account.count_tokens([if latest.is_some() { 0 } else { reply.prompt_ids.len() }, 0, 1]);
            account.record.note(|facts| facts.first_token = facts.first_token.or_else(|| Some(arrived.elapsed())));
            self.open.push_back((choice, Some(Instant::now())));
        } else {
            account.time(Time::Whole, arrived);
            for warning in &reply.warnings {
                account.record.server.log.write(format!("warning: {}: {warning}", account.served.name));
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
        let failure = internal::activity(&served.model).disk_failure;
        if let (false, Some(failure)) = (served.was_disk_failing.swap(failure.is_some(), Ordering::Relaxed), failure) {
            record.server.log.write(format!("warning: {failure}; replies are not affected"));
        }
    }
}

fn stream_events(run: Run, mut writer: Box<dyn Writer>, protocol: Protocol) -> Response {
    let frame = move |events: Vec<Value>, writer: &dyn Writer| -> String {
        let frame = |event: Value| {
            let json = writer.serialize(&event);
            match (protocol, event["type"].as_str()) {
                (Protocol::Ollama, _) => format!("{json}\n"),
                (_, Some(name)) => format!("event: {name}\ndata: {json}\n\n"),
                (_, None) => format!("data: {json}\n\n"),
            }
        };
        events.into_iter().map(frame).collect()
    };
    let opening = frame(writer.begin(&run.replies()), &*writer);
    let rest = stream::unfold(Some((run, writer)), move |state| async move {
        let (mut run, mut writer) = state?;
        let text = match tokio::time::timeout(HEARTBEAT, run.next()).await {
            Err(_) => (if protocol == Protocol::Ollama { "" } else { ":\n\n" }).to_owned(),
            Ok(Ok(Some((choice, Some(token))))) => frame(writer.token(choice, &token), &*writer),
            Ok(Ok(Some((choice, None)))) => frame(writer.finish(choice, run.streams[choice].so_far()), &*writer),
            Ok(Ok(None)) => {
                let done = if protocol == Protocol::OpenAi { "data: [DONE]\n\n" } else { "" };
                return Some((frame(writer.end(&run.replies()), &*writer) + done, None));
            }
            Ok(Err(refusal)) => {
                let event = writer.failure(&refusal).unwrap_or_else(|| refusal.json(protocol));
                return Some((frame(vec![event], &*writer), None));
            }
        };
        Some((text, Some((run, writer))))
    });
    let kind = if protocol == Protocol::Ollama { "application/x-ndjson" } else { "text/event-stream" };
    streaming(stream::iter([opening]).chain(rest), kind)
}

pub fn streaming(pieces: impl futures_util::Stream<Item = String> + Send + 'static, kind: &'static str) -> Response {
    let body = Body::from_stream(pieces.map(Ok::<_, Infallible>));
    // The last header asks nginx not to gather the stream up.
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}
