//! OpenAI's routes, and the fields that several of them share.

pub mod audio;
mod chat;
mod completions;
mod responses;
mod responses_output;

use std::{collections::HashSet, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokenmill::{Chat, Logprobs, Prompt, Reply, Settings, TokenLogprob, ToolChoice, internal};

use super::{
    Field, JsonText, Need, Result, Route, Served,
    json_text::RawJson,
    work::{self, Job, Work, merged, new_id, short},
};

pub static ROUTES: [Route; 4] = [
    Route { path: "/v1/chat/completions", need: Need::Text, translate: chat::chat },
    Route { path: "/v1/completions", need: Need::Text, translate: completions::completions },
    Route { path: "/v1/responses", need: Need::Text, translate: responses::responses },
    Route { path: "/v1/embeddings", need: Need::Embeddings, translate: embeddings },
];

/// The most replies to one request. With log-probabilities, each alternative counts as another.
const MAX_CHOICES: usize = 128;

/// The most ids in an answer of `/render`, unless one context holds more.
const MAX_RENDERED_IDS: usize = 1 << 20;

/// Extensions of other servers, whose users would be misled if they were passed over.
const FOREIGN: [&str; 14] = [
    "grammar",
    "json_schema",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "min_tokens",
    "stop_token_ids",
    "bad_words",
    "use_beam_search",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    "chat_template",
];

/// It has the fields of Anthropic's list too, which is at the same route.
pub fn models(models: &[Arc<Served>]) -> Value {
    let [first, last] = [models.first(), models.last()].map(|served| served.map(|served| &served.name));
    let data: Value = models.iter().map(|served| model(served)).collect();
    json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last})
}

pub fn model(served: &Served) -> Value {
    json!({
        "id": served.name,
        "object": "model",
        "created": served.loaded.as_second(),
        "owned_by": "tokenmill",
        "max_model_len": served.model.info().context,
        "features": served.capabilities(),
        "type": "model",
        "display_name": served.name,
        "created_at": served.loaded.to_string(),
        "lifecycle": "active",
    })
}

/// The token ids that a request's prompts would have, in vLLM's shape. vllm-router asks for them to find the replica that
/// holds a prefix, and without them goes by load alone.
pub fn render(route: &Route, body: &Field, served: &Served) -> Result<Work> {
    let Work::Generate(job) = (route.translate)(body, served)? else { return Err(body.refuse("has no prompt")) };
    let Job { prompts, settings, prompt_field, .. } = *job;
    let field = body.get(prompt_field);
    let most = MAX_RENDERED_IDS.max(served.model.info().context);
    let mut total = 0;
    let mut raw = RawJson::default();
    let render = |prompt: Prompt| {
        let ids = internal::prompt_ids(&served.model, &internal::for_settings(prompt, &settings));
        let ids = ids.map_err(|error| field.blame(error))?;
        total += ids.len();
        if total > most {
            return Err(field.refuse(&format!("has over {most} tokens in all; send fewer prompts at once")));
        }
        Ok(json!({"model": served.name, "token_ids": raw.hold(JsonText::of(&ids))}))
    };
    let list = prompts.into_iter().map(render).collect::<Result<Value>>()?;
    // Only `prompt` can hold several.
    Ok(Work::Done(raw.serialize(if prompt_field == "prompt" { &list } else { &list[0] })))
}

fn embeddings(body: &Field, served: &Served) -> Result<Work> {
    let is_packed = body.get("encoding_format").word(&["float", "base64"])? == Some("base64");
    body.unsupported(&["truncate_prompt_tokens"], "set `truncate` to true")?;
    let (texts, model) = (work::embedding_inputs(body, &body.get("input"), served)?, served.name.clone());
    let write = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let data = vectors.into_iter().enumerate().map(|(index, vector)| {
            let embedding: Value = match is_packed {
                true => BASE64_STANDARD.encode(vector.iter().flat_map(|x| x.to_le_bytes()).collect::<Vec<_>>()).into(),
                false => vector.into_iter().map(short).collect(),
            };
            merged(json!({"object": "embedding", "index": index}), Value::from_iter([("embedding", embedding)]))
        });
        let answer =
            json!({"object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
        work::with_list(answer, "data", &data.collect())
    };
    Ok(Work::Embed(texts, Box::new(write)))
}

/// The sampling and ending fields of all three routes that generate.
fn settings(body: &Field, limit: &[&str], served: &Served) -> Result<Settings> {
    body.unsupported(&FOREIGN, "leave it out, and ask for JSON with a response format")?;
    body.unsupported(&["store", "background"], "this server keeps no requests, so set it to false")?;
    body.unsupported(&["moderation"], "leave it out")?;
    let mut settings = work::sampling(body, &body.get("stop"))?;
    work::read_extensions(body, &mut settings)?;
    settings.max_tokens = body.any(limit).count(1..=i64::MAX)?;
    let (bias, vocabulary) = (body.get("logit_bias"), served.model.info().vocabulary);
    for key in bias.map()?.into_iter().flat_map(|map| map.keys()) {
        let id = key.parse().ok().filter(|&id: &u32| (id as usize) < vocabulary);
        let id = id.ok_or_else(|| bias.refuse(&format!("must have token ids below {vocabulary} as its keys")))?;
        // A key may have any number of leading zeros, so a refusal spells the id anew.
        let field = Field { value: &bias.value[key], path: format!("logit_bias.{id}") };
        settings.logit_bias.extend(field.number(-100.0..=100.0)?.map(|bias| (id, bias)));
    }
    Ok(settings)
}

/// Reads `n`, for a request with this many prompts.
fn choices(body: &Field, prompts: usize, settings: &Settings) -> Result<usize> {
    let (field, each) = (body.get("n"), settings.log_probabilities.unwrap_or(0) + 1);
    let choices = field.count(1..=MAX_CHOICES as i64)?.unwrap_or(1);
    body.get("best_of").only(choices.into())?;
    if prompts * choices * each > MAX_CHOICES {
        return Err(field.refuse(&format!(
            "times the prompts, and times one more than any top log-probabilities, must be at most {MAX_CHOICES}"
        )));
    }
    Ok(choices)
}

/// Reads a response format. Chat keeps the schema one level down, in `wrapper`.
fn schema(format: &Field, wrapper: Option<&str>) -> Result<Option<Value>> {
    if format.map()?.is_none() {
        return Ok(None);
    }
    let schema = wrapper.map_or(Ok(format.clone()), |key| format.object(key))?.get("schema");
    Ok(match format.get("type").required_word(&["text", "json_object", "json_schema"])? {
        "text" => None,
        "json_object" => {
            Some(format.get("schema").map()?.map_or(json!({"type": "object"}), |schema| schema.clone().into()))
        }
        _ => Some(schema.map()?.ok_or_else(|| schema.wrong("a JSON Schema"))?.clone().into()),
    })
}

/// Reads the tools, the choice among them, and the template's variables, which chat and responses nearly share.
fn frame(chat: &mut Chat, body: &Field, effort: &Field, served: &Served) -> Result<()> {
    let (mut tools, field) = (work::tools(&body.get("tools"))?, body.get("tool_choice"));
    let name_of = |tool: &Field| {
        if tool.get("function").is_set() { tool.get("function") } else { tool.clone() }
            .get("name")
            .required_text()
            .map(str::to_owned)
    };
    let mode = |field: &Field| {
        Ok(match field.word(&["auto", "none", "required"])? {
            Some("none") => ToolChoice::None,
            Some("required") => ToolChoice::Required,
            _ => ToolChoice::Auto,
        })
    };
    chat.tool_choice = match field
        .value
        .is_object()
        .then(|| field.get("type").required_word(&["function", "allowed_tools"]))
        .transpose()?
    {
        None => mode(&field)?,
        Some("function") => ToolChoice::Named(name_of(&field)?),
        Some(_) => {
            let allowed = Some(field.get("allowed_tools")).filter(Field::is_set).unwrap_or(field);
            let names = allowed.get("tools").objects()?.iter().map(name_of).collect::<Result<HashSet<_>>>()?;
            tools.retain(|tool| names.contains(tool.name()));
            mode(&allowed.get("mode"))?
        }
    };
    chat.set_tools(tools);
    chat.single_tool_call = body.get("parallel_tool_calls").flag()? == Some(false);
    if let Some(level) = effort.word(&["none", "minimal", "low", "medium", "high", "xhigh", "max"])? {
        work::set_thinking(chat, effort, !matches!(level, "none" | "minimal"), Some(level), served)?;
    }
    let variables = body.get("chat_template_kwargs");
    chat.variables.extend(variables.map()?.into_iter().flatten().map(|(name, value)| (name.clone(), value.clone())));
    match variables.get("enable_thinking").flag()? {
        Some(is_on) if chat.think == Some(!is_on) => {
            Err(effort.refuse("contradicts `chat_template_kwargs.enable_thinking`; drop one"))
        }
        Some(is_on) => work::set_thinking(chat, &variables.get("enable_thinking"), is_on, None, served),
        None => Ok(()),
    }
}

pub(super) fn logprobs(logprobs: &Logprobs) -> Value {
    let entry = |TokenLogprob { bytes, log_probability, .. }: &TokenLogprob| json!({"token": String::from_utf8_lossy(bytes), "logprob": short(*log_probability), "bytes": bytes});
    merged(entry(&logprobs.chosen), json!({"top_logprobs": logprobs.top_logprobs.iter().map(entry).collect::<Value>()}))
}

/// What surrounds the choices of a completion, whole or in chunks.
struct Envelope {
    head: Value,
    choices: usize,
    streams_usage: bool,
}

impl Envelope {
    fn new(body: &Field, prefix: &str, choices: usize, served: &Served) -> Result<Self> {
        let head = json!({"id": new_id(prefix), "object": null, "created": jiff::Timestamp::now().as_second(), "model": served.name});
        Ok(Self { head, choices, streams_usage: body.object("stream_options")?.get("include_usage").is_on()? })
    }

    fn wrap(&self, object: &str, choices: Vec<Value>) -> Value {
        merged(self.head.clone(), Value::from_iter([("object", Value::from(object)), ("choices", choices.into())]))
    }

    /// A prompt is counted once, however many replies it has.
    fn with_usage(&self, object: &str, choices: Vec<Value>, replies: &[&Reply]) -> Value {
        let sum = |step: usize, count: fn(&Reply) -> usize| {
            replies.iter().step_by(step).map(|reply| count(reply)).sum::<usize>()
        };
        let (prompt, completion) =
            (sum(self.choices, |reply| reply.prompt_ids.len()), sum(1, |reply| reply.output_ids.len()));
        let usage = json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(self.choices, |reply| reply.timings.cached_tokens)},
            "completion_tokens_details": {"reasoning_tokens": sum(1, |reply| reply.timings.thinking_tokens)},
        });
        merged(self.wrap(object, choices), json!({"usage": usage}))
    }

    fn last_chunks(&self, object: &str, replies: &[&Reply]) -> Vec<Value> {
        self.streams_usage.then(|| self.with_usage(object, Vec::new(), replies)).into_iter().collect()
    }
}
