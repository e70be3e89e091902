//! The one form that every protocol translates a request to, and the parts of that translation that they share.

use std::hash::{BuildHasher, RandomState};

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokenmill::{Chat, Logprobs, Message, Prompt, Reply, Settings, StopReason, Token, Tool, ToolCall, internal};

use super::{
    Field, JsonText, Refusal, Result, Served,
    json_text::{JsonList, RawJson},
};

const MAX_INPUTS: usize = 2048;

/// Ends every refusal of token ids to embed, since LangChain sends those of OpenAI's tokenizer unless it is told not to.
const LANGCHAIN_REMEDY: &str =
    ". LangChain's OpenAIEmbeddings sends text if it is given check_embedding_ctx_length=False";

pub enum Work {
    Generate(Box<Job>),
    /// The ids of each text.
    Embed(Vec<Vec<u32>>, WriteVectors),
    /// The answer needs no engine.
    Done(JsonText),
}

impl Work {
    pub fn done(answer: &Value) -> Self {
        Self::Done(JsonText::of(answer))
    }
}

/// Makes an answer from the vectors of some texts and their number of tokens.
pub type WriteVectors = Box<dyn FnOnce(Vec<Vec<f32>>, usize) -> JsonText + Send>;

pub struct Job {
    pub prompts: Vec<Prompt>,
    pub settings: Settings,
    /// The replies to each prompt. They are numbered prompt by prompt.
    pub choices: usize,
    pub streams: bool,
    pub writer: Box<dyn Writer>,
    /// The fields that hold the prompt and the schema, for refusals.
    pub prompt_field: &'static str,
    pub schema_field: &'static str,
}

/// Turns replies into a protocol's JSON. A stream calls the first four methods, each of which gives its events.
pub trait Writer: Send {
    fn begin(&mut self, _replies: &[&Reply]) -> Vec<Value> {
        Vec::new()
    }

    fn token(&mut self, choice: usize, token: &Token) -> Vec<Value>;

    fn finish(&mut self, choice: usize, reply: &Reply) -> Vec<Value>;

    fn end(&mut self, _replies: &[&Reply]) -> Vec<Value> {
        Vec::new()
    }

    /// Takes the logprobs of a token of an answer that is not streamed.
    fn keep_logprobs(&mut self, _choice: usize, _logprobs: &Logprobs) {}

    /// The size of the text that it holds for the answer, or for events that are still to come.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// The answer to a request that is not streamed.
    fn whole(&mut self, replies: &[&Reply]) -> Value;

    /// The event that ends a stream that has failed, unless that is the protocol's usual error.
    fn failure(&mut self, _refusal: &Refusal) -> Option<Value> {
        None
    }

    /// The text of an event or an answer that this writer made.
    fn serialize(&self, value: &Value) -> JsonText;
}

/// A placeholder for a call's arguments as the model wrote them, for the protocols in which they are an object. There is none
/// for a call that was cut short.
pub fn arguments_object(arguments: &str, raw: &mut RawJson) -> Option<Value> {
    serde_json::from_str::<IgnoredAny>(arguments).ok()?;
    // A line break can only be between values, and would end an event.
    Some(raw.hold(arguments.replace(['\n', '\r'], " ").as_str().into()))
}

/// A run of one kind of output, for the protocols that list output in blocks.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Thought(&'a str),
    Text(&'a str),
    /// The start of a call.
    Call(&'a ToolCall),
    Arguments(&'a str),
}

impl<'a> Part<'a> {
    fn list(thought: &'a str, text: &'a str, calls: impl Iterator<Item = &'a ToolCall>) -> impl Iterator<Item = Self> {
        let calls = calls.flat_map(|call| [Self::Call(call), Self::Arguments(&call.arguments)]);
        [Self::Thought(thought), Self::Text(text)].into_iter().chain(calls).filter(|part| match part {
            Self::Thought(text) | Self::Text(text) | Self::Arguments(text) => !text.is_empty(),
            Self::Call(call) => !call.id.is_empty(),
        })
    }

    pub fn of_token(token: &'a Token) -> impl Iterator<Item = Self> {
        Self::list(&token.reasoning, &token.text, token.tool_calls.iter().map(|(_, call)| call))
    }

    pub fn of_reply(reply: &'a Reply) -> impl Iterator<Item = Self> {
        Self::list(reply.reasoning.as_deref().unwrap_or_default(), &reply.text, reply.tool_calls.iter())
    }
}

pub fn was_cut_short(reply: &Reply) -> bool {
    reply.stop_reason != StopReason::Stop
}

/// Whether a reply ended because it had made its calls.
pub fn awaits_results(reply: &Reply) -> bool {
    !reply.tool_calls.is_empty() && !was_cut_short(reply) && reply.stop_string.is_none()
}

pub fn new_id(prefix: &str) -> String {
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    format!("{prefix}{high:016x}{low:016x}")
}

/// Puts `number` in place of the random part of what [`new_id`] made.
pub fn renumber(id: &mut Value, number: u128) {
    if let Some(prefix) = id.as_str().and_then(|id| id.get(..id.len().checked_sub(32)?)) {
        *id = format!("{prefix}{number:032x}").into();
    }
}

/// The text of an answer that has one long list.
pub fn with_list(mut answer: Value, key: &str, list: &JsonList) -> JsonText {
    let mut raw = RawJson::default();
    answer[key] = raw.hold(list.text());
    raw.serialize(&answer)
}

/// A float with the digits that it needs as an f32, and no more.
pub fn short(number: f32) -> Value {
    number.to_string().parse::<f64>().map_or(Value::Null, Value::from)
}

/// Adds the fields of one object to another, or replaces them.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

/// Reads the sampling fields, which all the protocols spell alike where they have them.
pub fn sampling(source: &Field, stop: &Field) -> Result<Settings> {
    let mut settings = Settings::default();
    for stop in stop.one_or_many()? {
        settings.stop.extend(Some(stop.required_text()?).filter(|text| !text.is_empty()).map(str::to_owned));
    }
    settings.validate().map_err(|error| stop.blame(error))?;
    settings.temperature = source.get("temperature").number(0.0..=2.0)?;
    settings.top_k = source.get("top_k").count(-1..=i64::MAX)?;
    (settings.top_p, settings.min_p) = (source.get("top_p").number(0.0..=1.0)?, source.get("min_p").number(0.0..=1.0)?);
    settings.repeat_penalty = source.any(&["repeat_penalty", "repetition_penalty"]).number(0.01..=100.0)?;
    settings.presence_penalty = source.get("presence_penalty").number(-2.0..=2.0)?;
    settings.frequency_penalty = source.get("frequency_penalty").number(-2.0..=2.0)?;
    settings.seed =
        source.get("seed").read("a whole number", |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))?;
    settings.ignore_eos = source.get("ignore_eos").is_on()?;
    Ok(settings)
}

/// Reads the fields of vLLM that every route takes at the top of its body.
pub fn read_extensions(body: &Field, settings: &mut Settings) -> Result<()> {
    settings.keep_special_tokens = body.get("skip_special_tokens").flag()? == Some(false);
    let salt = body
        .get("cache_salt")
        .read("a string that is not empty", |salt| salt.as_str().filter(|salt| !salt.is_empty()))?;
    settings.cache_salt = salt.map(str::to_owned);
    Ok(())
}

/// A message's content as templates take it: one text, or a list of several.
pub fn content(parts: Vec<String>) -> Value {
    match &parts[..] {
        [] => "".into(),
        [text] => text.as_str().into(),
        _ => parts.into_iter().map(|text| json!({"type": "text", "text": text})).collect(),
    }
}

/// Reads `logprobs` and `top_logprobs`, as chat routes have them.
pub fn top_logprobs_wanted(body: &Field) -> Result<Option<usize>> {
    let (is_on, top) = (body.get("logprobs").is_on()?, body.get("top_logprobs"));
    match top.count(0..=20)? {
        Some(1..) if !is_on => Err(top.refuse("needs `logprobs` to be true")),
        count => Ok(is_on.then(|| count.unwrap_or(0))),
    }
}

pub fn tools(list: &Field) -> Result<Vec<Tool>> {
    list.items()?.map(|tool| Tool::from_json(tool.value.clone()).map_err(|error| tool.blame(error))).collect()
}

/// A call in a message, as templates take it.
pub fn past_call(id: Option<&str>, name: &str, arguments: &Field) -> Result<Value> {
    arguments.read("a JSON object, or a string that holds one", |value| {
        (value.is_object() || value.is_string()).then_some(())
    })?;
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.value}}))
}

/// The `tool_calls` of a message, as OpenAI and Ollama both write them.
pub fn past_calls(list: &Field) -> Result<Value> {
    let call = |call: &Field| {
        let function = call.object("function")?;
        past_call(call.get("id").text()?, function.get("name").required_text()?, &function.get("arguments"))
    };
    list.objects()?.iter().map(call).collect()
}

/// Refuses a chat that is too large, before any of it is copied. `list` is the field with its messages.
pub fn check_chat_size(body: &Field, list: &Field) -> Result<()> {
    let count = list.value.as_array().map_or(0, Vec::len);
    internal::ChatSize::check_messages(count).map_err(|error| list.blame(error))?;
    let (mut size, others) = (internal::ChatSize::default(), ["system", "tools", "chat_template_kwargs"]);
    let mut fields = [list.clone()].into_iter().chain(others.map(|key| body.get(key))).filter(Field::is_set);
    fields.try_for_each(|field| size.add(field.value).map_err(|error| field.blame(error)))
}

/// Makes a chat of the messages that were read from `source`. Fields of theirs that are null are dropped.
pub fn chat(source: &Field, messages: Vec<Value>) -> Result<Chat> {
    if messages.is_empty() {
        return Err(source.wrong("a list of at least one message"));
    }
    let read = |mut message: Value| {
        message.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        Message::from_json(message).map_err(|error| source.blame(error))
    };
    Ok(Chat::new(messages.into_iter().map(read).collect::<Result<_>>()?))
}

/// Switches thinking on or off as `field` asks. A level goes to the template, which may have a use for it.
pub fn set_thinking(chat: &mut Chat, field: &Field, is_on: bool, level: Option<&str>, served: &Served) -> Result<()> {
    if is_on && !served.model.info().can_think {
        return Err(field.refuse("asks for thinking, which this model cannot do; leave it out"));
    }
    chat.think = Some(is_on);
    chat.variables.extend(level.filter(|_| is_on).map(|level| ("reasoning_effort".into(), level.into())));
    Ok(())
}

pub fn token_ids(list: &Field, served: &Served) -> Result<Vec<u32>> {
    let last = served.model.info().vocabulary as i64 - 1;
    list.items()?.map(|id| id.whole(0..=last)?.map(|id| id as u32).ok_or_else(|| id.wrong("a token id"))).collect()
}

/// The texts in a field that holds one or a list, where each is a string or a list of token ids.
pub fn texts<'a>(field: &Field<'a>, most: usize) -> Result<Vec<Field<'a>>> {
    let texts = if field.value[0].is_number() { vec![field.clone()] } else { field.one_or_many()? };
    let wrong = texts.iter().find(|text| !text.value.is_string() && !text.value.is_array());
    match wrong {
        Some(text) => Err(text.wrong("a string or a list of token ids")),
        None if (1..=most).contains(&texts.len()) => Ok(texts),
        None => Err(field.wrong(&format!("a string, or a list of 1 to {most} of them"))),
    }
}

/// Reads the input of an embedding route.
pub fn embedding_inputs(body: &Field, input: &Field, served: &Served) -> Result<Vec<Vec<u32>>> {
    body.get("dimensions").only(served.model.info().width.into())?;
    let truncates = body.get("truncate").is_on()?;
    let read_text = |field: &Field, text: &str| {
        internal::embedding_ids(&served.model, text, truncates).map_err(|error| {
            let mut refusal = field.blame(error);
            if refusal.code.is_some() && !truncates {
                refusal.message += ", or set `truncate` to true";
            }
            refusal
        })
    };
    let read_ids = |field: &Field| {
        let ids = token_ids(field, served)?;
        internal::check_embedding(&served.model, &ids).map_err(|error| field.blame(error))?;
        Ok(ids)
    };
    let read = |field: Field| match field.value.as_str() {
        Some("") => Err(field.refuse("is empty; give some text")),
        Some(text) => read_text(&field, text),
        None => read_ids(&field)
            .map_err(|refusal: Refusal| Refusal { message: refusal.message + LANGCHAIN_REMEDY, ..refusal }),
    };
    texts(input, MAX_INPUTS)?.into_iter().map(read).collect()
}
