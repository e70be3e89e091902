//! `/v1/completions`: continues raw text, with no chat template.

use serde_json::{Map, Value, json};
use tokenmill::{Logprobs, Prompt, Reply, Token};

use super::{
    output::Envelope,
    params::{MAX_CHOICES, choices, schema, settings},
};
use crate::{
    error::Result,
    inference::{GenerateRequest, InferenceRequest, ProtocolWriter, ServedModel, was_cut_short},
    json::{JsonField, JsonList, JsonText, RawJson, short_float},
    protocols::common,
};

const OBJECT: &str = "text_completion";

/// The lists that make up the logprobs of a choice.
const LISTS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

/// OpenAI's default for `max_tokens`, on this route only.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn completions(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    body.unsupported(&["suffix"], "write the model's own fill-in tokens in `prompt`")?;
    let prompt = |text: &JsonField| match text.value.as_str() {
        Some(text) => Ok(Prompt::Raw(text.into())),
        None => common::token_ids(text, served).map(Prompt::Ids),
    };
    let prompts = common::texts(&body.get("prompt"), MAX_CHOICES)?.iter().map(prompt).collect::<Result<Vec<_>>>()?;
    let mut settings = settings(body, &["max_tokens"], served)?;
    settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    settings.json_schema = schema(&body.get("response_format"), Some("json_schema"))?;
    settings.log_probabilities = body.get("logprobs").count(0..=20)?;
    let choices = choices(body, prompts.len(), &settings)?;
    let is_streaming = body.get("stream").is_on()?;

    let echo = body.get("echo");
    let has_logprobs = settings.log_probabilities.is_some();
    let echoes = if echo.is_on()? {
        if has_logprobs {
            return Err(echo.invalid("is not supported together with `logprobs`; drop one"));
        }
        let render =
            |prompt| served.model.tokenizer().render(prompt).map_err(|error| body.get("prompt").wrap_error(error));
        prompts.iter().map(render).collect()
    } else {
        Ok(vec![String::new(); prompts.len()])
    };
    let envelope = Envelope::new(body, "cmpl-", choices, served)?;
    let offsets = vec![0; prompts.len() * choices];
    let logprobs = vec![Default::default(); if has_logprobs { offsets.len() } else { 0 }];
    let writer = Box::new(CompletionWriter { envelope, echoes: echoes?, offsets, logprobs, raw: RawJson::default() });
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts,
        settings,
        choices,
        is_streaming,
        writer,
        prompt_field: "prompt",
        schema_field: "response_format",
    })))
}

struct CompletionWriter {
    envelope: Envelope,
    /// For each prompt, the text that precedes its replies: the prompt with `echo`, and otherwise nothing.
    echoes: Vec<String>,
    /// For each reply, the `text_offset` of its next token, in characters.
    offsets: Vec<usize>,
    /// The logprobs of each choice, if they were asked for.
    logprobs: Vec<[JsonList; LISTS.len()]>,
    raw: RawJson,
}

fn choice(index: usize, text: String, logprobs: Option<[Value; LISTS.len()]>, ended: Option<&Reply>) -> Value {
    let reason = ended.map(|reply| if was_cut_short(reply) { "length" } else { "stop" });
    let logprobs = logprobs.map_or(Value::Null, |lists| LISTS.into_iter().zip(lists).collect());
    Value::from_iter([
        ("index", index.into()),
        ("text", text.into()),
        ("logprobs", logprobs),
        ("finish_reason", reason.into()),
    ])
}

impl CompletionWriter {
    /// What the next token of a choice adds to each of the [`LISTS`].
    fn items(&mut self, index: usize, logprobs: &Logprobs) -> [Value; LISTS.len()] {
        let decode = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        // Tokens that are partial UTF-8 all decode to U+FFFD and so share a key. The likeliest of them keeps it.
        let mut top = Map::new();
        for candidate in logprobs.top_logprobs.iter().chain([&logprobs.chosen]) {
            top.entry(decode(&candidate.bytes)).or_insert(short_float(candidate.log_probability));
        }
        let offset = self.offsets[index];
        // Every byte but a UTF-8 continuation byte starts a character.
        self.offsets[index] += logprobs.chosen.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        [decode(&logprobs.chosen.bytes).into(), short_float(logprobs.chosen.log_probability), top.into(), offset.into()]
    }

    fn chunks(&mut self, index: usize, text: String, logprobs: Option<&Logprobs>, ended: Option<&Reply>) -> Vec<Value> {
        if text.is_empty() && logprobs.is_none() && ended.is_none() {
            return Vec::new();
        }
        let logprobs = match logprobs {
            Some(logprobs) => Some(self.items(index, logprobs).map(|item| Value::Array(vec![item]))),
            None => (!self.logprobs.is_empty()).then(|| LISTS.map(|_| json!([]))),
        };
        vec![self.envelope.wrap(OBJECT, vec![choice(index, text, logprobs, ended)])]
    }

    fn echo(&self, index: usize) -> String {
        self.echoes[index / self.envelope.choices].clone()
    }
}

impl ProtocolWriter for CompletionWriter {
    fn begin(&mut self, replies: &[&Reply]) -> Vec<Value> {
        (0..replies.len()).flat_map(|index| self.chunks(index, self.echo(index), None, None)).collect()
    }

    fn token(&mut self, choice: usize, token: &Token) -> Vec<Value> {
        self.chunks(choice, token.text.clone(), token.logprobs.as_ref(), None)
    }

    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value> {
        self.chunks(choice, String::new(), None, Some(reply))
    }

    fn end(&mut self, replies: &[&Reply]) -> Vec<Value> {
        self.envelope.last_chunks(OBJECT, replies)
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let choices = replies.iter().enumerate().map(|(index, reply)| {
            let logprobs =
                self.logprobs.get(index).map(|lists| lists.each_ref().map(|list| self.raw.hold(list.text())));
            choice(index, self.echo(index) + &reply.text, logprobs, Some(reply))
        });
        let choices = choices.collect();
        self.envelope.with_usage(OBJECT, choices, replies)
    }

    fn keep_logprobs(&mut self, choice: usize, logprobs: &Logprobs) {
        let items = self.items(choice, logprobs);
        for (list, item) in self.logprobs[choice].iter_mut().zip(&items) {
            list.push(item);
        }
    }

    fn kept_bytes(&self) -> usize {
        let echoes: usize = self.echoes.iter().map(String::len).sum();
        echoes * self.envelope.choices + self.logprobs.iter().flatten().map(JsonList::bytes).sum::<usize>()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
