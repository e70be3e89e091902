//! Answers OpenAI's requests without HTTP, for bulk jobs. But for its time stamp, an answer depends only on its request.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Once},
    task::{Context, Poll, ready},
};

use axum::http::StatusCode;
use futures_util::{FutureExt, future::LocalBoxFuture};
use serde_json::{Value, json};
use tokenmill::{Reply, Stream};

use super::{
    Field, Need, Refusal, Result, Route, Served,
    answer::AnswerRoom,
    embed, models, openai, run,
    work::{Work, Writer, renumber},
};
use crate::{
    output,
    structured::{Cause, Cutoff, Required},
};

/// A request that has been accepted. Dropping it cancels the work.
pub struct Begun<'a> {
    pub served: &'a Arc<Served>,
    /// Its replies, or its texts to embed.
    pub sequences: usize,
    /// The text of its JSON.
    pub answer: LocalBoxFuture<'static, Result<String>>,
}

pub fn route(url: &Field) -> Result<&'static Route> {
    let found = openai::ROUTES.iter().find(|route| *url.value == route.path);
    found.ok_or_else(|| url.wrong(&format!("one of: {}", openai::ROUTES.each_ref().map(|route| route.path).join(", "))))
}

/// The model that would take a request whose `model` is `name`.
pub fn choose<'a>(models: &'a [Arc<Served>], name: Option<&str>, need: Need) -> Result<&'a Arc<Served>> {
    models::choose(models, &Field::body(&json!({"model": name}))?, need)
}

/// What the server would leave to chance comes from `key`: the seed, if there is none, and every id.
pub fn begin<'a>(models: &'a [Arc<Served>], route: &Route, body: &Value, key: u128) -> Result<Begun<'a>> {
    // As in the server, a panic fails one request. Otherwise every run of the job would end at the same line.
    let begun = catch_unwind(AssertUnwindSafe(|| accept(models, route, body, key)));
    let begun = begun.unwrap_or_else(|_| Err(Refusal::fault())).map_err(in_full)?;
    Ok(Begun { answer: begun.answer.map(|answer| answer.map_err(in_full)).boxed_local(), ..begun })
}

/// Whoever reads the output of a job also runs it, so no cause is hidden.
fn in_full(mut refusal: Refusal) -> Refusal {
    if let Some(cause) = refusal.hidden_cause.take() {
        refusal.message = cause.into();
    }
    refusal
}

fn accept<'a>(models: &'a [Arc<Served>], route: &Route, body: &Value, key: u128) -> Result<Begun<'a>> {
    let body = Field::body(body)?;
    body.unsupported(&["stream"], "a batch has whole answers, so leave it out")?;
    let served = models::choose(models, &body, route.need)?;
    let (sequences, answer) = match (route.translate)(&body, served)? {
        Work::Generate(mut job) => {
            job.settings.seed.get_or_insert(key as u64);
            // Only `/v1/completions` has several prompts, and it has no tools.
            let required = job.prompts.first().map(|prompt| Required::by(prompt, &job.settings));
            let streams = run::submit(&mut job, served)?;
            (streams.len(), write(streams, job.writer, required, key).boxed_local())
        }
        Work::Embed(texts, write) => {
            let (model, count, tokens) = (served.model.clone(), texts.len(), texts.iter().map(Vec::len).sum());
            let embed = async move {
                let mut vectors = Vec::new();
                for some in texts.chunks(embed::TEXTS_PER_TURN) {
                    vectors.extend(
                        embed::together(&model, some.to_vec()).await.map_err(|error| Refusal::of_work(&error))?,
                    );
                }
                Ok(write(vectors, tokens).into_string())
            };
            (count, embed.boxed_local())
        }
        Work::Done(answer) => (0, async { Ok(answer.into_string()) }.boxed_local()),
    };
    Ok(Begun { served, sequences, answer })
}

async fn write(
    streams: Vec<Stream>,
    mut writer: Box<dyn Writer>,
    required: Option<Required>,
    key: u128,
) -> Result<String> {
    let mut replies = finish(streams, &mut *writer).await?;
    // A wrong tokenizer would have the same said of every line.
    static WARNED: Once = Once::new();
    if let Some(reply) = replies.iter().find(|reply| !reply.warnings.is_empty()) {
        WARNED.call_once(|| output::warn(&reply.warnings));
    }
    if let Some(cutoff) = replies.iter().find_map(|reply| required?.cutoff(reply)) {
        return Err(incomplete(cutoff));
    }
    for (call, number) in replies.iter_mut().flat_map(|reply| &mut reply.tool_calls).zip(0..) {
        // Some templates take only ids of nine letters and digits.
        call.id = format!("{:09x}", key.wrapping_add(number) % (1 << 36));
    }
    // What was cached depends on the other requests.
    replies.iter_mut().for_each(|reply| reply.timings.cached_tokens = 0);
    let mut answer = writer.whole(&replies.iter().collect::<Vec<_>>());
    renumber(&mut answer["id"], key);
    for (item, number) in answer.get_mut("output").and_then(Value::as_array_mut).into_iter().flatten().zip(1..) {
        renumber(&mut item["id"], key.wrapping_add(number));
    }
    Ok(writer.serialize(&answer).into_string())
}

/// The server leaves it to its client to read `finish_reason`. In a batch, whatever has no error is taken for an answer.
fn incomplete(Cutoff { part, cause }: Cutoff) -> Refusal {
    let (cause, remedy) = match cause {
        Cause::MaxTokens => ("its limit on tokens", "raise that in the body"),
        Cause::Context => ("the context", "raise --context, or shorten the prompt"),
        Cause::StopString(_) => ("a stop string", "take that out of `stop`"),
    };
    let message = format!("the reply's {part} was cut short by {cause}; {remedy}");
    Refusal { code: Some("incomplete_reply"), ..Refusal::new(StatusCode::BAD_REQUEST, message) }
}

/// Reads all the streams side by side, since one that is left unread would pause.
async fn finish(mut streams: Vec<Stream>, writer: &mut dyn Writer) -> Result<Vec<Reply>> {
    let mut room = AnswerRoom::default();
    let mut read = |choice: usize, stream: &mut Stream, context: &mut Context| {
        while let Some(token) = ready!(stream.poll_next(context)) {
            room.keep(writer, choice, &token.map_err(|error| Refusal::of_work(&error))?)?;
        }
        Poll::Ready(Result::<()>::Ok(()))
    };
    poll_fn(|context| {
        let mut has_more = false;
        for (choice, stream) in streams.iter_mut().enumerate() {
            has_more |= read(choice, stream, context)?.is_pending();
        }
        if has_more { Poll::Pending } else { Poll::Ready(Result::<()>::Ok(())) }
    })
    .await?;
    streams.into_iter().map(|stream| stream.finish().map_err(|error| Refusal::of_work(&error))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_fails_only_its_request() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tiny/llama");
        let models = [Arc::new(Served::new("llama".into(), path, tokenmill::Model::load(path).unwrap(), 0, 1))];
        let route = Route { path: "/", need: Need::Text, translate: |_, _| panic!("on purpose") };
        let refusal = begin(&models, &route, &serde_json::json!({}), 0).err().unwrap();
        assert_eq!(refusal.status.as_u16(), 500);
    }
}
