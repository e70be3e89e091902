//! `/v1/completions`: continues raw text with no chat template, or with `suffix` fills in a gap.

use std::mem;

use serde_json::{Map, Value, json};
use tokenmill::{Infill, Logprobs, Prompt, Reply, Token, Tokenizer};

use super::{
    output::Envelope,
    params::{MAX_CHOICES, choices, schema, settings},
};
use crate::{
    error::Result,
    inference::{Caller, GenerateRequest, InferenceRequest, ProtocolWriter, ServedModel, was_cut_short},
    json::{JsonField, JsonList, JsonText, MAX_BODY_BYTES, RawJson, short_float},
    protocols::common,
};

const OBJECT: &str = "text_completion";

/// The lists that make up the logprobs of a choice.
const LISTS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

/// OpenAI's default for `max_tokens`, on this route only.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn completions(body: &JsonField, served: &ServedModel, caller: &Caller) -> Result<InferenceRequest> {
    let mut prompts = prompts(body, served)?;
    let mut settings = settings(body, "max_tokens", served)?;
    settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS.max(settings.min_tokens.unwrap_or(0)));
    let schema = schema(&body.get("response_format"), Some("json_schema"))?;
    let schema_field = common::read_structure(body, schema, "response_format", &mut settings)?;
    settings.log_probabilities = body.get("logprobs").count(0..=20)?;
    let choices = choices(body, prompts.len(), &settings)?;
    let echoes = body.get("echo").is_on()?;
    settings.prompt_logprobs = settings.log_probabilities.filter(|_| echoes);
    common::truncate_prompts(body, &mut prompts, &settings, served, caller)?;

    let tokenizer = served.model.tokenizer().clone();
    let echo = |prompt| if echoes { tokenizer.render(prompt) } else { Ok(String::new()) };
    let echoes =
        prompts.iter().map(echo).collect::<Result<_, _>>().map_err(|error| body.get("prompt").wrap_error(error))?;
    let writer = Box::new(CompletionWriter {
        envelope: Envelope::new(body, "cmpl-", choices, served)?,
        echoes,
        has_logprobs: settings.log_probabilities.is_some(),
        prompt_tokenizer: settings.prompt_logprobs.map(|_| tokenizer),
        states: vec![ChoiceState::default(); prompts.len() * choices],
        raw: RawJson::default(),
    });
    let is_streaming = body.get("stream").is_on()?;
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts,
        settings,
        choices,
        is_streaming,
        writer,
        prompt_field: "prompt",
        schema_field,
    })))
}

fn prompts(body: &JsonField, served: &ServedModel) -> Result<Vec<Prompt>> {
    let field = body.get("suffix");
    let suffix = field.text()?.filter(|suffix| !suffix.is_empty());
    if suffix.is_some() {
        common::check_can_infill(&field, served)?;
        body.unsupported(&["echo"], "leave it out when there is a `suffix`")?;
        body.get("add_special_tokens").only(true.into())?;
    }
    let adds_bos = body.get("add_special_tokens").flag()? != Some(false);
    let prompt = |text: &JsonField| match (text.value.as_str(), suffix) {
        (Some(text), None) if adds_bos => Ok(Prompt::Raw(text.into())),
        (Some(raw), None) => {
            served.model.tokenizer().encode_raw(raw).map(Prompt::Ids).map_err(|error| text.wrap_error(error))
        }
        (Some(text), Some(suffix)) => Ok(Prompt::Infill(Infill::new(text, suffix))),
        (None, None) => common::token_ids(text, served).map(Prompt::Ids),
        (None, Some(_)) => Err(text.must_be("a string when there is a `suffix`")),
    };
    let texts = common::texts(&body.get("prompt"), MAX_CHOICES)?;
    // Each prompt has a copy of the suffix.
    if suffix.is_some_and(|suffix| suffix.len() * texts.len() > MAX_BODY_BYTES) {
        return Err(field.invalid("is too long for so many prompts; send fewer at once"));
    }
    texts.iter().map(prompt).collect()
}

struct CompletionWriter {
    envelope: Envelope,
    /// For each prompt, the text that precedes its replies: the prompt with `echo`, and otherwise nothing.
    echoes: Vec<String>,
    has_logprobs: bool,
    /// It is there if the logprobs start with those of the prompt.
    prompt_tokenizer: Option<Tokenizer>,
    states: Vec<ChoiceState>,
    raw: RawJson,
}

/// What has been written of one choice.
#[derive(Clone, Default)]
struct ChoiceState {
    /// Whether the prompt has been echoed, as far as that is asked for.
    has_begun: bool,
    /// The `text_offset` of the next token, in characters.
    offset: usize,
    /// The logprobs that have not been sent.
    lists: [JsonList; LISTS.len()],
}

fn decode(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl ChoiceState {
    /// What the next token adds to each of the [`LISTS`].
    fn items(&mut self, logprobs: &Logprobs) -> [Value; LISTS.len()] {
        // Tokens that are partial UTF-8 all decode to U+FFFD and so share a key. The likeliest of them keeps it.
        let mut top = Map::new();
        for candidate in logprobs.top_logprobs.iter().chain([&logprobs.chosen]) {
            top.entry(decode(&candidate.bytes)).or_insert(short_float(candidate.log_probability));
        }
        let offset = self.advance(&logprobs.chosen.bytes);
        [decode(&logprobs.chosen.bytes).into(), short_float(logprobs.chosen.log_probability), top.into(), offset.into()]
    }

    /// Moves the offset past a token, and returns where that token starts.
    fn advance(&mut self, bytes: &[u8]) -> usize {
        // Every byte but a UTF-8 continuation byte starts a character.
        let end = self.offset + bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        mem::replace(&mut self.offset, end)
    }

    fn keep(&mut self, items: &[Value; LISTS.len()]) {
        for (list, item) in self.lists.iter_mut().zip(items) {
            list.push(item);
        }
    }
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
    fn echo(&self, index: usize) -> String {
        self.echoes[index / self.envelope.choices].clone()
    }

    /// Starts a choice's lists with the logprobs of its prompt. Returns false if it has begun already.
    fn begin_choice(&mut self, index: usize, reply: &Reply) -> bool {
        let state = &mut self.states[index];
        if mem::replace(&mut state.has_begun, true) {
            return false;
        }
        if let Some(tokenizer) = &self.prompt_tokenizer {
            // Nothing predicts the first token. If it is a BOS that was added, it takes no room in the text.
            let first = tokenizer.token_bytes(reply.prompt_ids[0]).unwrap_or_default();
            if self.echoes[index / self.envelope.choices].as_bytes().starts_with(&first) {
                state.advance(&first);
            }
            state.keep(&[decode(&first).into(), Value::Null, Value::Null, 0.into()]);
            for logprobs in &reply.prompt_logprobs {
                let items = state.items(logprobs);
                state.keep(&items);
            }
        }
        true
    }

    /// A choice with the logprobs that have been kept for it, and with the prompt's ids if they are asked for.
    fn choice_from_start(&mut self, index: usize, text: String, reply: &Reply, ended: Option<&Reply>) -> Value {
        let lists = mem::take(&mut self.states[index].lists);
        let logprobs = self.has_logprobs.then(|| lists.map(|list| self.raw.hold(list.text())));
        let mut choice = choice(index, text, logprobs, ended);
        if self.envelope.returns_token_ids {
            choice["prompt_token_ids"] = self.raw.hold(JsonText::of(&reply.prompt_ids));
        }
        choice
    }

    /// The chunk that echoes the prompt, if it is due.
    fn opening_chunk(&mut self, index: usize, reply: &Reply) -> Option<Value> {
        let echo = self.begin_choice(index, reply).then(|| self.echo(index))?;
        if echo.is_empty() && !self.envelope.returns_token_ids {
            return None;
        }
        let choice = self.choice_from_start(index, echo, reply, None);
        Some(self.envelope.wrap(OBJECT, vec![choice]))
    }

    fn no_logprobs(&self) -> Option<[Value; LISTS.len()]> {
        self.has_logprobs.then(|| LISTS.map(|_| json!([])))
    }
}

impl ProtocolWriter for CompletionWriter {
    fn token(&mut self, index: usize, token: &Token, reply: &Reply) -> Vec<Value> {
        let mut chunks = Vec::from_iter(self.opening_chunk(index, reply));
        if !token.text.is_empty() || token.logprobs.is_some() || self.envelope.returns_token_ids {
            let items = token.logprobs.as_ref().map(|logprobs| self.states[index].items(logprobs));
            let logprobs = items.map(|items| items.map(|item| Value::Array(vec![item]))).or_else(|| self.no_logprobs());
            let mut choice = choice(index, token.text.clone(), logprobs, None);
            if self.envelope.returns_token_ids {
                choice["token_ids"] = json!([token.id]);
            }
            chunks.push(self.envelope.wrap(OBJECT, vec![choice]));
        }
        chunks
    }

    fn finish(&mut self, index: usize, reply: &Reply) -> Vec<Value> {
        let last = self.envelope.wrap(OBJECT, vec![choice(index, String::new(), self.no_logprobs(), Some(reply))]);
        self.opening_chunk(index, reply).into_iter().chain([last]).collect()
    }

    fn end(&mut self, replies: &[&Reply]) -> Vec<Value> {
        self.envelope.last_chunks(OBJECT, replies)
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let mut choices = Vec::new();
        for (index, reply) in replies.iter().enumerate() {
            self.begin_choice(index, reply);
            let mut choice = self.choice_from_start(index, self.echo(index) + &reply.text, reply, Some(reply));
            if self.envelope.returns_token_ids {
                choice["token_ids"] = self.raw.hold(JsonText::of(&reply.output_ids));
            }
            choices.push(choice);
        }
        self.envelope.with_usage(OBJECT, choices, replies)
    }

    fn keep_logprobs(&mut self, index: usize, logprobs: &Logprobs, reply: &Reply) {
        self.begin_choice(index, reply);
        let state = &mut self.states[index];
        let items = state.items(logprobs);
        state.keep(&items);
    }

    fn kept_bytes(&self) -> usize {
        let echoes: usize = self.echoes.iter().map(String::len).sum();
        let logprobs: usize = self.states.iter().flat_map(|state| &state.lists).map(JsonList::bytes).sum();
        echoes * self.envelope.choices + logprobs
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}
