//! Frames a chat with a model's templates: its tools, its thinking switch, and an answer that is to be continued.

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value, json};
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::Placeholders;

use super::{
    Template, content_parts,
    history::{self, Splices},
    tool_results::order_results,
};
use crate::{
    chat::{Chat, RESERVED_VARIABLES},
    reasoning::{ReasoningTags, ReplyStart},
    tokenizer::Vocabulary,
    tools::{self, CallSyntax, Tool, ToolCallFormat, ToolChoice},
};

/// How much of what follows an answer is tokenized to find the token that ends a turn.
const MAX_TURN_END_BYTES: usize = 256;

pub(crate) struct ChatTemplates {
    named: Vec<(String, Template)>,
    special_tokens: Vec<(String, String)>,
    /// Whether the user gave the template, in place of the model's.
    is_replaced: bool,
    syntax: OnceLock<Option<Arc<CallSyntax>>>,
    /// Whether the template takes a message's text only as a list of parts.
    needs_lists: OnceLock<bool>,
    pub reasoning_tags: &'static ReasoningTags,
}

/// A rendered chat.
pub(crate) struct RenderedChat {
    /// It is shielded: only what the template itself wrote can become a control token.
    pub text: String,
    pub reply_start: ReplyStart,
    pub may_think: bool,
    pub call_format: Option<ToolCallFormat>,
    /// Whether the chat has tools of which the text says nothing.
    pub lost_tools: bool,
}

impl ChatTemplates {
    pub fn new(
        named: Vec<(String, Template)>,
        special_tokens: Vec<(String, String)>,
        is_replaced: bool,
        vocabulary: &Vocabulary,
    ) -> Self {
        let is_written = |tag: &str| named.iter().any(|(_, template)| template.contains(tag));
        let reasoning_tags = ReasoningTags::choose(is_written, |tag| vocabulary.id(tag).is_some());
        Self {
            named,
            special_tokens,
            is_replaced,
            syntax: OnceLock::new(),
            needs_lists: OnceLock::new(),
            reasoning_tags,
        }
    }

    pub fn pick(&self, for_tools: bool) -> Result<&Template> {
        let named = |wanted: &str| self.named.iter().find(|(name, _)| name == wanted).map(|(_, template)| template);
        named("tool_use").filter(|_| for_tools).or_else(|| named("default")).ok_or_else(|| {
            error!(Model, "this model has no chat template; use a raw prompt (--raw) or give one (--chat-template)")
        })
    }

    pub fn can_think(&self, vocabulary: &Vocabulary) -> bool {
        vocabulary.id(self.reasoning_tags.start).is_some()
            || self.pick(false).is_ok_and(|template| template.reads("enable_thinking"))
    }

    /// The model's own call syntax.
    pub fn syntax(&self) -> Option<&Arc<CallSyntax>> {
        self.syntax
            .get_or_init(|| tools::find_syntax(|messages, tools| self.probe(messages, tools)).map(Arc::new))
            .as_ref()
    }

    fn probe(&self, messages: Vec<Value>, tools: &[Value]) -> Option<String> {
        self.pick(true).ok()?.render(&self.variables(messages, tools, false)).ok()
    }

    /// The token with which the template ends the assistant's turn, or else opens the user's next one.
    pub fn end_of_turn(&self, vocabulary: &Vocabulary) -> Option<u32> {
        let template = self.pick(false).ok()?;
        let messages = [
            json!({"role": "user", "content": "Go"}),
            json!({"role": "assistant", "content": "probe_answer"}),
            json!({"role": "user", "content": "probe_next"}),
        ];
        for len in [2, 3] {
            let text = template.render(&self.variables(messages[..len].to_vec(), &[], false)).ok()?;
            let after = text.split_once("probe_answer")?.1.trim_start();
            let after = &after[..after.floor_char_boundary(MAX_TURN_END_BYTES)];
            let ids = vocabulary.encode(&Vocabulary::escape_raw(after)).ok()?;
            let is_visible = |id: &u32| vocabulary.bytes(*id).is_some_and(|bytes| !bytes.trim_ascii().is_empty());
            if let Some(id) = ids.into_iter().find(is_visible) {
                return vocabulary.is_added(id).then_some(id);
            }
        }
        None
    }

    fn variables(&self, mut messages: Vec<Value>, tools: &[Value], opens_reply: bool) -> Map<String, Value> {
        let needs_lists = || {
            let Some(template) = self.pick(false).ok().filter(|template| template.reads("text")) else { return false };
            content_parts::needs_lists(&|messages| template.render(&self.plain_variables(messages, &[], true)).ok())
        };
        if *self.needs_lists.get_or_init(needs_lists) {
            content_parts::wrap_in_lists(&mut messages);
        }
        self.plain_variables(messages, tools, opens_reply)
    }

    fn plain_variables(&self, messages: Vec<Value>, tools: &[Value], opens_reply: bool) -> Map<String, Value> {
        let mut variables: Map<_, _> =
            self.special_tokens.iter().map(|(name, spelling)| (name.clone(), spelling.as_str().into())).collect();
        let tools = if tools.is_empty() { Value::Null } else { tools.into() };
        variables.extend(RESERVED_VARIABLES.map(String::from).into_iter().zip([
            messages.into(),
            tools,
            opens_reply.into(),
        ]));
        variables.insert("documents".into(), Value::Null);
        variables
    }

    fn has_system(&self) -> bool {
        let messages =
            vec![json!({"role": "system", "content": "probe_rules"}), json!({"role": "user", "content": "Go"})];
        let text = self.pick(false).and_then(|template| template.render(&self.variables(messages, &[], true)));
        text.is_ok_and(|text| text.contains("probe_rules"))
    }

    /// A template may have a syntax and still refuse these tools or calls, as Llama's does two calls in one turn.
    pub fn apply_chat_template(&self, chat: &Chat, vocabulary: &Vocabulary) -> Result<RenderedChat> {
        let uses_tools = !chat.tools.is_empty() || chat.messages.iter().any(|message| is_call_or_result(&message.0));
        match self.apply_with(chat, vocabulary, true) {
            Err(error) if uses_tools => self.apply_with(chat, vocabulary, false).or(Err(error)),
            rendered => rendered,
        }
    }

    fn apply_with(&self, chat: &Chat, vocabulary: &Vocabulary, may_be_native: bool) -> Result<RenderedChat> {
        let mut messages: Vec<Value> = chat.messages.iter().map(|message| message.0.clone()).collect();
        let begun = if chat.continues { messages.pop() } else { None };
        order_results(&mut messages)?;
        let mut declared: &[Tool] = if chat.tool_choice == ToolChoice::None { &[] } else { &chat.tools };
        let has_calls = messages.iter().any(is_call_or_result);
        // Someone who supplies both the template and its input gets what Transformers would render, but for the order
        // of results.
        let is_verbatim = chat.is_from_file && self.is_replaced;

        let (mut call_format, mut native, mut is_native) = (None, None, is_verbatim && !declared.is_empty());
        let uses_tools = has_calls || !chat.tools.is_empty();
        if uses_tools {
            let probe = |messages, tools: &[Value]| self.probe(messages, tools);
            let may_be_native = may_be_native && (is_verbatim || tools::shows_parameters(&chat.tools, probe));
            let enforced = Vec::from_iter(chat.tools.iter().map(|tool| tool.as_enforced(chat.tool_choice.is_forced())));
            native = self.syntax().filter(|syntax| {
                let is_unmistakable = !chat.answers_in_json || syntax.open.starts_with('<');
                may_be_native && is_unmistakable && syntax.can_express(&enforced)
            });
            if !is_verbatim {
                is_native = native.is_some() || (may_be_native && tools::asks_for_built_in(probe));
            }
            call_format =
                allowed_calls(chat, enforced, native.cloned().unwrap_or_else(|| Arc::new(CallSyntax::built_in())));
        }
        let described = if is_native { &[] } else { std::mem::take(&mut declared) };

        let template = self.pick(!declared.is_empty())?;
        let tools: Vec<_> = declared.iter().map(|tool| escape_special(&tool.0, vocabulary)).collect();
        let mut splices = Splices::default();
        let mut long_numbers = Placeholders::default();
        let samples = if tools.is_empty() { Vec::new() } else { tools::samples().into() };
        let render = |messages| template.render(&self.variables(messages, &samples, false)).ok();
        if is_verbatim {
            history::parse_exact_arguments(&mut messages, &mut long_numbers);
        } else {
            history::adapt_system_messages(&mut messages, &render)?;
            history::normalize_calls(&mut messages, &mut long_numbers)?;
            match native {
                Some(syntax) if has_calls => splices = history::adapt_calls(&mut messages, syntax, &render),
                None if uses_tools => messages = tools::inline_tools(messages, described, self.has_system()),
                _ => {}
            }
            history::adapt_reasoning(&mut messages, self.reasoning_tags, &render);
        }
        content_parts::adapt_parts(&mut messages, &render);
        let mut variables = self.variables(
            messages.into_iter().map(|message| escape_special(&message, vocabulary)).collect(),
            &tools,
            true,
        );
        variables.extend(chat.variables.iter().map(|(name, value)| (name.clone(), escape_special(value, vocabulary))));
        let begun = begun.as_ref().and_then(|message| message["content"].as_str()).unwrap_or_default();
        let think = chat.think.or(variables.get("enable_thinking").and_then(Value::as_bool));
        ensure!(
            begun.is_empty() || think != Some(true),
            InvalidInput,
            "an answer that is already begun cannot start with a thought"
        );
        let think = if begun.is_empty() { think } else { Some(false) };
        variables.extend(think.map(|think| ("enable_thinking".into(), think.into())));
        let rendered = long_numbers.restore(self.render(template, variables, vocabulary)?);
        let mut text = splices.apply(rendered, |lead| vocabulary.escape_special(lead).into_owned());
        ensure!(
            !text.trim().is_empty(),
            Model,
            "the chat template gave an empty prompt; give another (--chat-template)"
        );

        let (can_think, tags) = (self.can_think(vocabulary), self.reasoning_tags);
        if let Some(think) = think.filter(|_| !template.reads("enable_thinking")) {
            force_reasoning_mode(&mut text, tags, think, can_think)?;
        }
        let reply_start = match tags.is_open(&text) {
            _ if !begun.is_empty() => ReplyStart::Plain,
            true => ReplyStart::Reasoning,
            false => ReplyStart::AssistantTurn,
        };
        let may_think = can_think && think != Some(false) && !tags.is_closed(&text);
        text += &vocabulary.escape_special(begun);
        Ok(RenderedChat {
            text,
            reply_start,
            may_think,
            call_format,
            lost_tools: !tools.is_empty() && !template.reads("tools"),
        })
    }

    /// A template that deletes from a text, or joins two, can bring the halves of a control token together. Then it is
    /// given texts in which none can even start. That is not the rule, since templates look in them for `</think>`.
    fn render(&self, template: &Template, variables: Map<String, Value>, vocabulary: &Vocabulary) -> Result<String> {
        let text = template.render(&variables)?;
        let mut is_guarded = false;
        let guard = |(name, value): (String, Value)| {
            if self.special_tokens.iter().any(|(own, spelling)| *own == name && value == *spelling) {
                return (name, value);
            }
            let guarded = map_text(&value, &|text| vocabulary.escape_special_starts(text));
            is_guarded |= guarded != value;
            (name, guarded)
        };
        let guarded = Map::from_iter(variables.into_iter().map(guard));
        let Some(safe) = is_guarded.then(|| template.render(&guarded).ok()).flatten() else { return Ok(text) };
        let (written, tags) = (vocabulary.controls_in(&safe), [self.reasoning_tags.start, self.reasoning_tags.end]);
        let is_made_up =
            |(control, count): (&str, usize)| !tags.contains(&control) && Some(&count) > written.get(control);
        Ok(if vocabulary.controls_in(&text).into_iter().any(is_made_up) { safe } else { text })
    }
}

fn is_call_or_result(message: &Value) -> bool {
    message["role"] == "tool" || message.get("tool_calls").is_some()
}

/// A template without the switch is steered by writing the start of the reply for it.
fn force_reasoning_mode(text: &mut String, tags: &ReasoningTags, think: bool, can_think: bool) -> Result<()> {
    match (think, tags.is_open(text)) {
        (true, true) => {}
        (true, false) => {
            ensure!(can_think, InvalidInput, "this model has no thinking mode; drop the request to think");
            tags.open(text);
        }
        (false, true) => tags.close(text),
        (false, false) if can_think && !tags.is_closed(text) => {
            tags.open(text);
            tags.close(text);
        }
        (false, false) => {}
    }
    Ok(())
}

fn allowed_calls(chat: &Chat, enforced: Vec<Tool>, syntax: Arc<CallSyntax>) -> Option<ToolCallFormat> {
    let is_allowed = |tool: &Tool| match &chat.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name() == name,
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    let tools: Vec<_> = enforced.into_iter().enumerate().filter(|(_, tool)| is_allowed(tool)).collect();
    let is_named = matches!(chat.tool_choice, ToolChoice::Named(_));
    let follows_text = syntax.tag().is_some() && !chat.answers_in_json;
    // With no tool to call, all that is left to do is to keep the tag out of the text.
    (!tools.is_empty() || (follows_text && !chat.tools.is_empty())).then(|| ToolCallFormat {
        syntax,
        tools,
        forced: chat.tool_choice.is_forced(),
        single: is_named || chat.single_tool_call,
        follows_text,
    })
}

fn escape_special(value: &Value, vocabulary: &Vocabulary) -> Value {
    map_text(value, &|text| vocabulary.escape_special(text).into_owned())
}

fn map_text(value: &Value, change: &dyn Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => change(text).into(),
        Value::Array(items) => items.iter().map(|item| map_text(item, change)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (change(key), map_text(value, change))).collect(),
        other => other.clone(),
    }
}
