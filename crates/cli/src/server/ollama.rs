//! Ollama's routes under `/api`.

use std::{sync::Arc, time::Instant};

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokenmill::{Chat, Logprobs, Prompt, Reply, Token, internal};

use super::{
    Field, JsonText, Result, Served,
    json_text::{JsonList, RawJson},
    openai,
    work::{self, Job, Work, Writer, merged, short, was_cut_short},
};

/// How far back Ollama's repeat penalty looks, unless the request or the model says.
const REPEAT_WINDOW: usize = 64;

pub fn chat(body: &Field, served: &Served) -> Result<Work> {
    let list = body.get("messages");
    work::check_chat_size(body, &list)?;
    let messages = list.objects()?.iter().map(message).collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Ok(LineWriter::new(true, served).loaded());
    }
    let mut chat = work::chat(&list, messages)?;
    chat.continues = chat.messages.len() > 1
        && chat.messages.last().is_some_and(|last| last.role() == "assistant" && !last.content().is_empty());
    chat.set_tools(work::tools(&body.get("tools"))?);
    job(body, thinking(chat, body, served)?, true, served)
}

fn message(message: &Field) -> Result<Value> {
    message.unsupported(&["images"], "send text only")?;
    Ok(json!({
        "role": message.get("role").required_word(&["system", "user", "assistant", "tool"])?,
        "content": message.get("content").text()?.unwrap_or_default(),
        "reasoning_content": message.get("thinking").text()?.filter(|thought| !thought.is_empty()),
        "tool_calls": work::past_calls(&message.get("tool_calls"))?,
        "name": message.get("tool_name").text()?,
        "tool_call_id": message.get("tool_call_id").text()?,
    }))
}

pub fn generate(body: &Field, served: &Served) -> Result<Work> {
    body.unsupported(&["images", "width", "height", "steps"], "send text only")?;
    body.unsupported(&["suffix", "template"], "write the whole prompt yourself, and set `raw`")?;
    body.unsupported(&["context"], "hold a conversation through /api/chat")?;
    let Some(text) = body.get("prompt").text()?.filter(|text| !text.is_empty()) else {
        return Ok(LineWriter::new(false, served).loaded());
    };
    let prompt = if body.get("raw").is_on()? || !served.model.info().has_chat_template {
        body.unsupported(&["system", "think"], "a raw prompt has no template to put it in")?;
        Prompt::Raw(text.into())
    } else {
        let system = body.get("system").text()?.filter(|text| !text.is_empty()).map(tokenmill::Message::system);
        thinking(Chat::new(system.into_iter().chain([tokenmill::Message::user(text)]).collect()), body, served)?
    };
    job(body, prompt, false, served)
}

fn thinking(mut chat: Chat, body: &Field, served: &Served) -> Result<Prompt> {
    let think = body.get("think");
    let is_level = |value: &Value| ["low", "medium", "high", "max"].iter().any(|level| value == level).then_some(true);
    if let Some(is_on) =
        think.read("true, false, low, medium, high or max", |value| value.as_bool().or(is_level(value)))?
    {
        work::set_thinking(&mut chat, &think, is_on, think.value.as_str(), served)?;
    }
    Ok(chat.into())
}

fn job(body: &Field, prompt: Prompt, is_chat: bool, served: &Served) -> Result<Work> {
    let (options, prompt_field) = (body.object("options")?, if is_chat { "messages" } else { "prompt" });
    options.unsupported(&["mirostat"], "use `temperature` and `top_p`")?;
    ["tfs_z", "typical_p"].iter().try_for_each(|key| options.get(key).only(1.into()))?;
    let mut settings = work::sampling(&options, &options.get("stop"))?;
    // Here, negative numbers mean a new seed, no limit, and the whole context.
    settings.seed = settings.seed.filter(|&seed| seed != u64::MAX);
    let limit = options.get("num_predict");
    settings.max_tokens = limit.whole(-2..=i64::MAX)?.and_then(|count| count.try_into().ok());
    settings.validate().map_err(|_| limit.wrong("1 or more, or -1 for no limit"))?;
    let asked = options.get("repeat_last_n").whole(-1..=i64::MAX)?.map(|count| count.try_into().unwrap_or(usize::MAX));
    settings.repeat_window = asked.or(served.model.repeat_window()).or(Some(REPEAT_WINDOW));
    work::read_extensions(body, &mut settings)?;
    settings.log_probabilities = work::top_logprobs_wanted(body)?;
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
        let ids = internal::prompt_ids(&served.model, &internal::for_settings(prompt.clone(), &settings));
        let len = ids.map_err(|error| body.get(prompt_field).blame(error))?.len();
        if len >= context {
            return Err(window
                .refuse(&format!("is {context}, but the prompt has {len} tokens; raise it, or shorten the prompt")));
        }
        settings.max_tokens = Some(settings.max_tokens.unwrap_or(usize::MAX).min(context - len));
    }
    let (writer, streams) = (Box::new(LineWriter::new(is_chat, served)), body.get("stream").flag()?.unwrap_or(true));
    Ok(Work::Generate(Box::new(Job {
        prompts: vec![prompt],
        settings,
        choices: 1,
        streams,
        writer,
        prompt_field,
        schema_field: "format",
    })))
}

struct LineWriter {
    is_chat: bool,
    model: String,
    started: Instant,
    logprobs: JsonList,
    raw: RawJson,
}

impl LineWriter {
    fn new(is_chat: bool, served: &Served) -> Self {
        Self {
            is_chat,
            model: served.name.clone(),
            started: Instant::now(),
            logprobs: JsonList::default(),
            raw: RawJson::default(),
        }
    }

    /// Clients send an empty request to have a model loaded.
    fn loaded(&self) -> Work {
        Work::done(&merged(self.line("", "", &[], Vec::new()), json!({"done": true, "done_reason": "load"})))
    }

    fn line(&self, text: &str, thought: &str, logprobs: &[Logprobs], calls: Vec<Value>) -> Value {
        let mut output =
            if self.is_chat { json!({"role": "assistant", "content": text}) } else { json!({"response": text}) };
        if !thought.is_empty() {
            output["thinking"] = thought.into();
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
        let arguments = work::arguments_object(&call.arguments, raw)?;
        Some(json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}))
    });
    calls.collect()
}

impl Writer for LineWriter {
    fn token(&mut self, _choice: usize, token: &Token) -> Vec<Value> {
        let has_news = !token.text.is_empty() || !token.reasoning.is_empty() || token.logprobs.is_some();
        has_news
            .then(|| self.line(&token.text, &token.reasoning, token.logprobs.as_slice(), Vec::new()))
            .into_iter()
            .collect()
    }

    fn finish(&mut self, _choice: usize, reply: &Reply) -> Vec<Value> {
        let calls = calls(reply, &mut self.raw);
        let calls = Some(calls).filter(|calls| !calls.is_empty()).map(|calls| self.line("", "", &[], calls));
        calls.into_iter().chain([self.last(self.line("", "", &[], Vec::new()), reply)]).collect()
    }

    fn whole(&mut self, replies: &[&Reply]) -> Value {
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
    vector.into_iter().map(short).collect()
}

fn normalized(vector: Vec<f32>) -> Vec<f32> {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.into_iter().map(|x| (f64::from(x) / length) as f32).collect()
}

/// As in Ollama, the vectors have a length of 1 whatever the model says.
pub fn embed(body: &Field, served: &Served) -> Result<Work> {
    let (input, model, started) = (body.get("input"), served.name.clone(), Instant::now());
    let is_empty = !input.is_set() || *input.value == "" || *input.value == json!([]);
    let texts = if is_empty { Vec::new() } else { work::embedding_inputs(body, &input, served)? };
    let write = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let total = started.elapsed().as_nanos() as u64;
        let answer = json!({"model": model, "total_duration": total, "load_duration": 0, "prompt_eval_count": tokens});
        work::with_list(answer, "embeddings", &vectors.into_iter().map(normalized).map(numbers).collect())
    };
    Ok(Work::Embed(texts, Box::new(write)))
}

/// The older route, for one text. It gives the model's own vector.
pub fn embed_one(body: &Field, served: &Served) -> Result<Work> {
    body.get("prompt").required_text()?;
    let write = |vectors: Vec<Vec<f32>>, _| JsonText::of(&json!({"embedding": numbers(vectors.concat())}));
    Ok(Work::Embed(work::embedding_inputs(body, &body.get("prompt"), served)?, Box::new(write)))
}

fn details(served: &Served) -> Value {
    let (info, millions) = (served.model.info(), served.model.info().parameters as f64 / 1e6);
    json!({
        "parent_model": "",
        "format": info.format,
        "family": info.family,
        "families": [info.family],
        "parameter_size": if millions < 1e3 { format!("{millions:.2}M") } else { format!("{:.1}B", millions / 1e3) },
        "quantization_level": info.weight_types.first().map(|(name, _)| name),
    })
}

pub fn tags(models: &[Arc<Served>]) -> Value {
    let entry = |served: &Arc<Served>| {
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

pub fn show(_body: &Field, served: &Served) -> Result<Work> {
    let info = served.model.info();
    let sizes = [
        ("context_length", info.context),
        ("embedding_length", info.width),
        ("block_count", info.layers),
        ("vocab_size", info.vocabulary),
    ];
    let sizes = sizes.into_iter().map(|(key, size)| (format!("{}.{key}", info.family), size)).collect();
    Ok(Work::done(&json!({
        "modelfile": "",
        "parameters": "",
        "template": "",
        "modified_at": served.loaded.to_string(),
        "details": details(served),
        "model_info": merged(json!({"general.architecture": info.family, "general.parameter_count": info.parameters}), sizes),
        "capabilities": served.capabilities(),
    })))
}
