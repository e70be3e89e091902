//! `/v1/completions`: text to continue as it is, with no template.

use serde_json::{Map, Value, json};
use tokenmill::{Logprobs, Prompt, Reply, Token};

use super::{Envelope, MAX_CHOICES, choices, schema, settings};
use crate::server::{
    Field, JsonText, Result, Served,
    json_text::{JsonList, RawJson},
    work::{self, Job, Work, Writer, short, was_cut_short},
};

const OBJECT: &str = "text_completion";

/// The lists that make up the logprobs of a choice.
const LISTS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

/// What OpenAI's reference gives for this route alone.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn completions(body: &Field, served: &Served) -> Result<Work> {
    body.unsupported(&["suffix"], "write the model's own fill-in tokens in `prompt`")?;
    let prompt = |text: &Field| {
        text.value
            .as_str()
            .map_or_else(|| work::token_ids(text, served).map(Prompt::Ids), |text| Ok(Prompt::Raw(text.into())))
    };
    let prompts = work::texts(&body.get("prompt"), MAX_CHOICES)?.iter().map(prompt).collect::<Result<Vec<_>>>()?;
    let mut settings = settings(body, &["max_tokens"], served)?;
    settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    settings.json_schema = schema(&body.get("response_format"), Some("json_schema"))?;
    settings.log_probabilities = body.get("logprobs").count(0..=20)?;
    let (choices, streams) = (choices(body, prompts.len(), &settings)?, body.get("stream").is_on()?);

    let (echo, has_logprobs) = (body.get("echo"), settings.log_probabilities.is_some());
    let echoes = match echo.is_on()? {
        true if has_logprobs => return Err(echo.refuse("is not supported together with `logprobs`; drop one")),
        true => prompts
            .iter()
            .map(|prompt| served.model.tokenizer().render(prompt).map_err(|error| body.get("prompt").blame(error)))
            .collect(),
        false => Ok(vec![String::new(); prompts.len()]),
    };
    let (envelope, offsets) = (Envelope::new(body, "cmpl-", choices, served)?, vec![0; prompts.len() * choices]);
    let logprobs = vec![Default::default(); if has_logprobs { offsets.len() } else { 0 }];
    let writer = Box::new(TextWriter { envelope, echoes: echoes?, offsets, logprobs, raw: RawJson::default() });
    let (prompt_field, schema_field) = ("prompt", "response_format");
    Ok(Work::Generate(Box::new(Job { prompts, settings, choices, streams, writer, prompt_field, schema_field })))
}

struct TextWriter {
    envelope: Envelope,
    /// What comes before the replies to each prompt.
    echoes: Vec<String>,
    /// The characters that each reply's tokens have begun so far.
    offsets: Vec<usize>,
    /// Those of each choice, if they were asked for.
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

impl TextWriter {
    /// What the next token of a choice adds to each of the [`LISTS`].
    fn items(&mut self, index: usize, logprobs: &Logprobs) -> [Value; LISTS.len()] {
        let spell = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        // Parts of characters all look alike, and the likeliest of them keeps the key.
        let mut top = Map::new();
        for candidate in logprobs.top_logprobs.iter().chain([&logprobs.chosen]) {
            top.entry(spell(&candidate.bytes)).or_insert(short(candidate.log_probability));
        }
        let offset = self.offsets[index];
        self.offsets[index] += logprobs.chosen.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        [spell(&logprobs.chosen.bytes).into(), short(logprobs.chosen.log_probability), top.into(), offset.into()]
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

impl Writer for TextWriter {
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

    fn whole(&mut self, replies: &[&Reply]) -> Value {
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
        self.logprobs[choice].iter_mut().zip(&items).for_each(|(list, item)| list.push(item));
    }

    fn kept_bytes(&self) -> usize {
        let echoes: usize = self.echoes.iter().map(String::len).sum();
        echoes * self.envelope.choices + self.logprobs.iter().flatten().map(JsonList::bytes).sum::<usize>()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
