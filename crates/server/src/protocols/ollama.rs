//! Ollama's routes under `/api`.

use std::{sync::Arc, time::Instant};

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokenmill::{Chat, Logprobs, Prompt, Reply, Token};

use super::{common, openai};
use crate::{
    error::Result,
    inference::{GenerateRequest, InferenceRequest, ProtocolWriter, ServedModel, arguments_object, was_cut_short},
    json::{JsonField, JsonList, JsonText, RawJson, merged, short_float, with_list},
};

/// How far back Ollama's repeat penalty looks, unless the request or the model says.
const REPEAT_WINDOW: usize = 64;

/// `/api/chat`.
pub fn chat(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    let list = body.get("messages");
    common::check_chat_size(body, &list)?;
    let messages = list.objects()?.iter().map(message).collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Ok(OllamaWriter::new(true, served).loaded());
    }
    let mut chat = common::chat(&list, messages)?;
    chat.continues = chat.messages.len() > 1
        && chat.messages.last().is_some_and(|last| last.role() == "assistant" && !last.content().is_empty());
    chat.set_tools(common::tools(&body.get("tools"))?);
    generate_request(body, thinking(chat, body, served)?, true, served)
}

fn message(message: &JsonField) -> Result<Value> {
    message.unsupported(&["images"], "send text only")?;
    Ok(json!({
        "role": message.get("role").required_word(&["system", "user", "assistant", "tool"])?,
        "content": message.get("content").text()?.unwrap_or_default(),
        "reasoning_content": message.get("thinking").text()?.filter(|reasoning| !reasoning.is_empty()),
        "tool_calls": common::history_tool_calls(&message.get("tool_calls"))?,
        "name": message.get("tool_name").text()?,
        "tool_call_id": message.get("tool_call_id").text()?,
    }))
}

/// `/api/generate`.
pub fn generate(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    body.unsupported(&["images", "width", "height", "steps"], "send text only")?;
    body.unsupported(&["suffix", "template"], "write the whole prompt yourself, and set `raw`")?;
    body.unsupported(&["context"], "hold a conversation through /api/chat")?;
    let Some(text) = body.get("prompt").text()?.filter(|text| !text.is_empty()) else {
        return Ok(OllamaWriter::new(false, served).loaded());
    };
    let prompt = if body.get("raw").is_on()? || !served.model.info().has_chat_template {
        body.unsupported(&["system", "think"], "a raw prompt has no template to put it in")?;
        Prompt::Raw(text.into())
    } else {
        let system = body.get("system").text()?.filter(|text| !text.is_empty()).map(tokenmill::Message::system);
        thinking(Chat::new(system.into_iter().chain([tokenmill::Message::user(text)]).collect()), body, served)?
    };
    generate_request(body, prompt, false, served)
}

fn thinking(mut chat: Chat, body: &JsonField, served: &ServedModel) -> Result<Prompt> {
    let think = body.get("think");
    let is_level = |value: &Value| ["low", "medium", "high", "max"].iter().any(|level| value == level).then_some(true);
    if let Some(is_on) =
        think.read("true, false, low, medium, high or max", |value| value.as_bool().or(is_level(value)))?
    {
        common::set_thinking(&mut chat, &think, is_on, think.value.as_str(), served)?;
    }
    Ok(chat.into())
}

/// Reads what `/api/chat` and `/api/generate` share: the options, the format and the streaming.
fn generate_request(body: &JsonField, prompt: Prompt, is_chat: bool, served: &ServedModel) -> Result<InferenceRequest> {
    let options = body.object("options")?;
    let prompt_field = if is_chat { "messages" } else { "prompt" };
    options.unsupported(&["mirostat"], "use `temperature` and `top_p`")?;
    options.get("tfs_z").only(1.into())?;
    options.get("typical_p").only(1.into())?;
    let mut settings = common::sampling(&options, &options.get("stop"))?;
    // In Ollama, a `seed` of -1 means a random one. A negative `num_predict` means no limit, and a negative
    // `repeat_last_n` the whole context.
    settings.seed = settings.seed.filter(|&seed| seed != u64::MAX);
    let limit = options.get("num_predict");
    settings.max_tokens = limit.integer(-2..=i64::MAX)?.and_then(|count| count.try_into().ok());
    settings.validate().map_err(|_| limit.must_be("1 or more, or -1 for no limit"))?;
    let asked =
        options.get("repeat_last_n").integer(-1..=i64::MAX)?.map(|count| count.try_into().unwrap_or(usize::MAX));
    settings.repeat_window = asked.or(served.model.info().default_repeat_window).or(Some(REPEAT_WINDOW));
    common::read_extensions(body, &mut settings)?;
    settings.log_probabilities = common::top_logprobs_wanted(body)?;
    settings.json_schema = body
        .get("format")
        .read("\"json\" or a JSON Schema", |format| match format {
            Value::Object(_) => Some(Some(format.clone())),
            _ if format == "json" => Some(Some(json!({"type": "object"}))),
            _ => (format == "").then_some(None),
        })?
        .flatten();

    let window = options.get("num_ctx");
    if let Some(context) =
        window.count(0..=i64::MAX)?.filter(|context| (1..served.model.info().context).contains(context))
    {
        let ids = served.model.encode_prompt(&prompt, &settings);
        let len = ids.map_err(|error| body.get(prompt_field).wrap_error(error))?.len();
        if len >= context {
            return Err(window
                .invalid(&format!("is {context}, but the prompt has {len} tokens; raise it, or shorten the prompt")));
        }
        settings.max_tokens = Some(settings.max_tokens.unwrap_or(usize::MAX).min(context - len));
    }
    let writer = Box::new(OllamaWriter::new(is_chat, served));
    let is_streaming = body.get("stream").flag()?.unwrap_or(true);
    Ok(InferenceRequest::Generate(Box::new(GenerateRequest {
        prompts: vec![prompt],
        settings,
        choices: 1,
        is_streaming,
        writer,
        prompt_field,
        schema_field: "format",
    })))
}

struct OllamaWriter {
    is_chat: bool,
    model: String,
    started: Instant,
    logprobs: JsonList,
    raw: RawJson,
}

impl OllamaWriter {
    fn new(is_chat: bool, served: &ServedModel) -> Self {
        Self {
            is_chat,
            model: served.name.clone(),
            started: Instant::now(),
            logprobs: JsonList::default(),
            raw: RawJson::default(),
        }
    }

    /// Clients send an empty request to have a model loaded.
    fn loaded(&self) -> InferenceRequest {
        InferenceRequest::ready(&merged(
            self.line("", "", &[], Vec::new()),
            json!({"done": true, "done_reason": "load"}),
        ))
    }

    fn line(&self, text: &str, reasoning: &str, logprobs: &[Logprobs], calls: Vec<Value>) -> Value {
        let mut output =
            if self.is_chat { json!({"role": "assistant", "content": text}) } else { json!({"response": text}) };
        if !reasoning.is_empty() {
            output["thinking"] = reasoning.into();
        }
        if !calls.is_empty() {
            output["tool_calls"] = calls.into();
        }
        let head = json!({"model": self.model, "created_at": Timestamp::now().to_string(), "done": false});
        let mut line = merged(head, if self.is_chat { json!({"message": output}) } else { output });
        if !logprobs.is_empty() {
            line["logprobs"] = logprobs.iter().map(openai::logprobs).collect();
        }
        line
    }

    /// Marks a line as the last, and adds the counts and timings.
    fn last(&self, line: Value, reply: &Reply) -> Value {
        let totals = json!({
            "done": true,
            "done_reason": if was_cut_short(reply) { "length" } else { "stop" },
            "total_duration": self.started.elapsed().as_nanos() as u64,
            "load_duration": 0,
            "prompt_eval_count": reply.prompt_ids.len(),
            "prompt_eval_duration": reply.timings.prefill.as_nanos() as u64,
            "eval_count": reply.output_ids.len(),
            // Clients divide by it.
            "eval_duration": reply.timings.decode.as_nanos().max(1) as u64,
        });
        merged(line, totals)
    }
}

/// Arguments are objects in this protocol, so calls are sent whole, and one that was cut short is not sent.
fn calls(reply: &Reply, raw: &mut RawJson) -> Vec<Value> {
    let calls = reply.tool_calls.iter().enumerate().filter_map(|(index, call)| {
        let arguments = arguments_object(&call.arguments, raw)?;
        Some(json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}))
    });
    calls.collect()
}

impl ProtocolWriter for OllamaWriter {
    fn token(&mut self, _choice: usize, token: &Token) -> Vec<Value> {
        let has_output = !token.text.is_empty() || !token.reasoning.is_empty() || token.logprobs.is_some();
        if !has_output {
            return Vec::new();
        }
        vec![self.line(&token.text, &token.reasoning, token.logprobs.as_slice(), Vec::new())]
    }

    fn finish(&mut self, _choice: usize, reply: &Reply) -> Vec<Value> {
        let calls = calls(reply, &mut self.raw);
        let mut lines = Vec::new();
        if !calls.is_empty() {
            lines.push(self.line("", "", &[], calls));
        }
        lines.push(self.last(self.line("", "", &[], Vec::new()), reply));
        lines
    }

    fn full_response(&mut self, replies: &[&Reply]) -> Value {
        let reply = replies[0];
        let calls = calls(reply, &mut self.raw);
        let mut line = self.line(&reply.text, reply.reasoning.as_deref().unwrap_or_default(), &[], calls);
        if self.logprobs.bytes() > 0 {
            line["logprobs"] = self.raw.hold(self.logprobs.text());
        }
        self.last(line, reply)
    }

    fn keep_logprobs(&mut self, _choice: usize, logprobs: &Logprobs) {
        self.logprobs.push(&openai::logprobs(logprobs));
    }

    fn kept_bytes(&self) -> usize {
        self.logprobs.bytes()
    }

    fn serialize(&self, value: &Value) -> JsonText {
        self.raw.serialize(value)
    }
}

fn numbers(vector: Vec<f32>) -> Value {
    vector.into_iter().map(short_float).collect()
}

fn normalized(vector: Vec<f32>) -> Vec<f32> {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.into_iter().map(|x| (f64::from(x) / length) as f32).collect()
}

/// `/api/embed`. As in Ollama, the vectors are L2-normalized whatever the model's config says.
pub fn embed(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    let input = body.get("input");
    let model = served.name.clone();
    let started = Instant::now();
    let is_empty = !input.is_set() || *input.value == "" || *input.value == json!([]);
    let texts = if is_empty { Vec::new() } else { common::embedding_inputs(body, &input, served)? };
    let write = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let total = started.elapsed().as_nanos() as u64;
        let response =
            json!({"model": model, "total_duration": total, "load_duration": 0, "prompt_eval_count": tokens});
        with_list(response, "embeddings", &vectors.into_iter().map(normalized).map(numbers).collect())
    };
    Ok(InferenceRequest::Embed(texts, Box::new(write)))
}

/// `/api/embeddings`, the older route, for one text. It returns the model's vector without normalizing it.
pub fn embed_one(body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    body.get("prompt").required_text()?;
    let write = |vectors: Vec<Vec<f32>>, _| JsonText::of(&json!({"embedding": numbers(vectors.concat())}));
    Ok(InferenceRequest::Embed(common::embedding_inputs(body, &body.get("prompt"), served)?, Box::new(write)))
}

fn details(served: &ServedModel) -> Value {
    let info = served.model.info();
    let millions = info.parameters as f64 / 1e6;
    json!({
        "parent_model": "",
        "format": info.format,
        "family": info.family,
        "families": [info.family],
        "parameter_size": if millions < 1e3 { format!("{millions:.2}M") } else { format!("{:.1}B", millions / 1e3) },
        "quantization_level": info.weight_types.first().map(|(name, _)| name),
    })
}

/// `/api/tags` and `/api/ps`.
pub fn tags(models: &[Arc<ServedModel>]) -> Value {
    let entry = |served: &Arc<ServedModel>| {
        json!({
            "name": served.name,
            "model": served.name,
            "modified_at": served.loaded.to_string(),
            "size": served.model.info().weight_types.iter().map(|(_, bytes)| bytes).sum::<u64>(),
            // Clients use it only to tell models apart, so it is that of the name.
            "digest": Sha256::digest(&served.name).iter().map(|byte| format!("{byte:02x}")).collect::<String>(),
            "details": details(served),
        })
    };
    json!({"models": models.iter().map(entry).collect::<Value>()})
}

/// `/api/show`.
pub fn show(_body: &JsonField, served: &ServedModel) -> Result<InferenceRequest> {
    let info = served.model.info();
    let sizes = [
        ("context_length", info.context),
        ("embedding_length", info.width),
        ("block_count", info.layers),
        ("vocab_size", info.vocabulary),
    ];
    let sizes = sizes.into_iter().map(|(key, size)| (format!("{}.{key}", info.family), size)).collect();
    let general = json!({"general.architecture": info.family, "general.parameter_count": info.parameters});
    Ok(InferenceRequest::ready(&json!({
        "modelfile": "",
        "parameters": "",
        "template": "",
        "modified_at": served.loaded.to_string(),
        "details": details(served),
        "model_info": merged(general, sizes),
        "capabilities": served.capabilities(),
    })))
}
