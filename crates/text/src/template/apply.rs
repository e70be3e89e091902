//! Applies a model's chat template: with tools, the thinking switch, and a final message that is to be continued.
//!
//! What a template supports is found by probing: made-up messages are rendered, and the output is searched for them.

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value, json};
use tokenmill_core::{Field, OptionName, Result, ensure, error};
use tokenmill_models::{ImageMarkup, Placeholders};

use super::{
    Template, content_parts,
    declarations::fit_to_harmony,
    effort::{self, adapt_effort},
    history,
    images::{ImageForm, ImageMarks},
    past_calls::adapt_calls,
    splices::Splices,
    thinking::{ENABLE_THINKING, ThinkingMode, find_switch, start_harmony_reply},
    tool_results::order_results,
    turns::adapt_turns,
};
use crate::{
    chat::{AnswerFormat, Chat},
    harmony,
    quoting::quoted,
    reasoning::{ReasoningTags, ReplyStart},
    schema::Unenforced,
    tokenizer::Vocabulary,
    tools::{self, CallSyntax, NativeTools, Tool, ToolCallFormat, ToolChoice},
};

/// How much of what follows an answer is tokenized to find the token that ends a turn.
const MAX_TURN_END_BYTES: usize = 256;

/// The most of a chat's variables that are looked for in the template's source.
const MAX_CHECKED_VARIABLES: usize = 32;

/// A model's named templates, and what probing has found out about them.
pub(crate) struct ChatTemplates {
    named: Vec<(String, Template)>,
    /// The name and the text of each variable such as `bos_token`.
    special_tokens: Vec<(String, String)>,
    /// Whether the user gave the template, in place of the model's.
    is_replaced: bool,
    /// The model's call syntax, if it is one that probing cannot learn.
    known_syntax: Option<CallSyntax>,
    native_tools: OnceLock<Option<NativeTools>>,
    thinking_switch: OnceLock<Option<&'static str>>,
    /// Whether the template takes a message's text only as a list of parts.
    needs_lists: OnceLock<bool>,
    pub reasoning_tags: &'static ReasoningTags,
    /// Whether the model's replies are in the Harmony format, which has channels in place of reasoning tags.
    pub is_harmony: bool,
}

/// The prompt text of a chat.
pub(crate) struct RenderedChat {
    /// Special tokens from the messages are escaped in it, so only those that the template wrote become control tokens.
    pub text: String,
    /// The images, for which the text has marks.
    pub images: ImageMarks,
    pub reply_start: ReplyStart,
    pub may_think: bool,
    pub call_format: Option<ToolCallFormat>,
    /// Whether the chat has tools that the template ignored.
    pub lost_tools: bool,
    /// What the chat asks for that had no effect, a sentence each.
    pub warnings: Vec<String>,
}

/// How a chat's tools are shown to the model, and how it may call them.
#[derive(Default)]
struct ToolPlan<'a> {
    /// The model's own syntax, unless the built-in one is used.
    native: Option<&'a NativeTools>,
    /// Whether the tools go into the template's `tools` variable. Otherwise they are described in a message.
    template_declares_tools: bool,
    call_format: Option<ToolCallFormat>,
    unenforced: Unenforced,
}

/// What a chat asks of the start of its reply.
struct ReplyRequest {
    think: Option<bool>,
    may_call: bool,
    /// Whether the chat has begun the answer itself.
    is_prefilled: bool,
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
        let source = |name: &str| named.iter().find(|(own, _)| own == name).map(|(_, template)| template.source());
        let is_control = |token: &str| vocabulary.id(token).is_some_and(|id| vocabulary.is_control(id));
        let is_harmony = harmony::is_used(is_control, source("default"));
        let tool_source = source("tool_use").or(source("default")).unwrap_or_default();
        let known_syntax = tools::known_syntax(is_control, tool_source);
        Self {
            named,
            special_tokens,
            is_replaced,
            known_syntax,
            native_tools: OnceLock::new(),
            thinking_switch: OnceLock::new(),
            needs_lists: OnceLock::new(),
            reasoning_tags,
            is_harmony,
        }
    }

    /// The `tool_use` template if it is asked for and exists, or else the `default` one.
    pub fn pick(&self, for_tools: bool) -> Result<&Template> {
        let named = |wanted: &str| self.named.iter().find(|(name, _)| name == wanted).map(|(_, template)| template);
        named("tool_use").filter(|_| for_tools).or_else(|| named("default")).ok_or_else(|| {
            error!(Model, "this model has no chat template")
                .public()
                .remedy("use a raw prompt ({}) or give one ({})", &[OptionName::RawPrompt, OptionName::ChatTemplate])
        })
    }

    pub fn can_think(&self, vocabulary: &Vocabulary) -> bool {
        self.is_harmony
            || (self.has_reasoning_token(vocabulary) && !self.omits_reasoning())
            || self.pick(false).is_ok_and(|template| template.reads(ENABLE_THINKING))
            || self.thinking_switch().is_some()
    }

    fn has_reasoning_token(&self, vocabulary: &Vocabulary) -> bool {
        vocabulary.id(self.reasoning_tags.start).is_some()
    }

    /// Whether the template provides for tools but never mentions reasoning. Granite 4 and Qwen3-Coder have such
    /// templates. They have the tokens for reasoning too, but would never close a block that was opened for them.
    fn omits_reasoning(&self) -> bool {
        let ReasoningTags { start, end, .. } = self.reasoning_tags;
        self.pick(false).is_ok_and(|it| it.reads("tools") && !it.contains(start) && !it.contains(end))
    }

    /// The variable that turns reasoning on and off, if the template has one.
    fn thinking_switch(&self) -> Option<&'static str> {
        let variables = || self.variables(vec![json!({"role": "user", "content": "Go"})], &[], true);
        *self.thinking_switch.get_or_init(|| find_switch(self.pick(false).ok()?, variables))
    }

    /// The model's native tool call syntax, if it has one.
    pub fn native_tools(&self) -> Option<&NativeTools> {
        let probe = |messages, tools: &[Value]| self.probe(messages, tools);
        let find = || match &self.known_syntax {
            _ if self.is_harmony => Some(NativeTools::harmony()),
            None if self.pick(true).is_ok_and(Template::is_go) => NativeTools::find_in_go_template(probe),
            known => NativeTools::find(known.as_ref(), probe),
        };
        self.native_tools.get_or_init(find).as_ref()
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

    fn variables(&self, mut messages: Vec<Value>, tools: &[Value], add_generation_prompt: bool) -> Map<String, Value> {
        let needs_lists = || {
            let Some(template) = self.pick(false).ok().filter(|template| template.reads("text")) else { return false };
            content_parts::needs_lists(&|messages| template.render(&self.plain_variables(messages, &[], true)).ok())
        };
        if *self.needs_lists.get_or_init(needs_lists) {
            content_parts::wrap_in_lists(&mut messages);
        }
        self.plain_variables(messages, tools, add_generation_prompt)
    }

    fn plain_variables(
        &self,
        messages: Vec<Value>,
        tools: &[Value],
        add_generation_prompt: bool,
    ) -> Map<String, Value> {
        let mut variables: Map<_, _> =
            self.special_tokens.iter().map(|(name, spelling)| (name.clone(), spelling.as_str().into())).collect();
        let tools = if tools.is_empty() { Value::Null } else { tools.into() };
        variables.insert("messages".into(), messages.into());
        variables.insert("tools".into(), tools);
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        variables.insert("documents".into(), Value::Null);
        variables
    }

    /// Whether the template renders a system message.
    fn has_system(&self) -> bool {
        let messages =
            vec![json!({"role": "system", "content": "probe_rules"}), json!({"role": "user", "content": "Go"})];
        let text = self.pick(false).and_then(|template| template.render(&self.variables(messages, &[], true)));
        text.is_ok_and(|text| text.contains("probe_rules"))
    }

    /// Renders a chat, up to where the model's reply starts.
    ///
    /// A template with a native call syntax may still refuse these tools or calls, as Llama's refuses two calls in one
    /// turn. The built-in syntax is then tried, unless the format is Harmony.
    ///
    /// A chat with images needs their `markup`. If the template does not take them as parts, they are put in its text.
    pub fn apply_chat_template(
        &self,
        chat: &Chat,
        answer: AnswerFormat,
        vocabulary: &Vocabulary,
        markup: Option<&ImageMarkup>,
    ) -> Result<RenderedChat> {
        let apply = |may_be_native| {
            let with_form = |form| self.apply_with(chat, answer, vocabulary, may_be_native, markup.zip(Some(form)));
            match with_form(ImageForm::Parts) {
                Err(_) if markup.is_some() => with_form(ImageForm::Inline),
                rendered => rendered,
            }
        };
        let uses_tools = !chat.tools.is_empty() || chat.messages.iter().any(|message| is_call_or_result(&message.0));
        match apply(true) {
            Err(error) if uses_tools && !self.is_harmony => apply(false).or(Err(error)),
            rendered => rendered,
        }
    }

    fn apply_with(
        &self,
        chat: &Chat,
        answer: AnswerFormat,
        vocabulary: &Vocabulary,
        may_be_native: bool,
        image_form: Option<(&ImageMarkup, ImageForm)>,
    ) -> Result<RenderedChat> {
        let mut images = ImageMarks::new();
        let mut messages: Vec<Value> = chat.messages.iter().map(|message| images.with_marks(message)).collect();
        let prefill = if chat.continues { messages.pop() } else { None };
        order_results(&mut messages)?;
        let has_calls = messages.iter().any(is_call_or_result);
        let uses_tools = has_calls || !chat.tools.is_empty();
        // A user who supplies both the template and its input gets what Transformers would render, except that tool
        // results are put in order.
        let is_verbatim = chat.is_from_file && self.is_replaced;
        if self.is_harmony {
            refuse_builtin_tools(chat)?;
        }

        let ToolPlan { native, template_declares_tools, call_format, unenforced } =
            if uses_tools { self.plan_tools(chat, answer, is_verbatim, may_be_native) } else { ToolPlan::default() };
        let offered: &[Tool] = if chat.tool_choice == ToolChoice::None { &[] } else { &chat.tools };
        let declared = if template_declares_tools { offered } else { &[] };
        let inlined = if template_declares_tools { &[] } else { offered };

        let template = self.pick(!declared.is_empty())?;
        let tools = if self.is_harmony && !is_verbatim && !declared.is_empty() {
            fit_to_harmony(declared, |tools| self.probe(vec![json!({"role": "user", "content": "Go"})], tools))
        } else {
            declared.iter().map(|tool| tool.0.clone()).collect()
        };
        let tools = Vec::from_iter(tools.iter().map(|tool| escape_special(tool, vocabulary)));
        let mut splices = Splices::new();
        let mut long_numbers = Placeholders::default();
        let samples = if tools.is_empty() { Vec::new() } else { tools::samples().into() };
        let render = |messages| template.render(&self.variables(messages, &samples, false)).ok();
        if is_verbatim {
            history::parse_exact_arguments(&mut messages, &mut long_numbers);
        } else {
            history::adapt_system_messages(&mut messages, uses_tools, &render)?;
            history::normalize_calls(&mut messages, &mut long_numbers)?;
            match native {
                Some(native) if has_calls => adapt_calls(&mut messages, native, &mut splices, &render),
                None if uses_tools => messages = tools::inline_tools(messages, inlined, self.has_system()),
                _ => {}
            }
            if let Some(native) = native.filter(|_| !inlined.is_empty()) {
                let instructions = splices.in_place(native.instructions(inlined));
                tools::add_instructions(&mut messages, &instructions, self.has_system());
            }
            adapt_turns(&mut messages, &render);
            history::adapt_reasoning(&mut messages, self.reasoning_tags, &render);
        }
        content_parts::adapt_parts(&mut messages, &render);
        let image_order = image_form.map(|(_, form)| images.adapt(&mut messages, form)).unwrap_or_default();

        let mut variables = self.variables(
            messages.into_iter().map(|message| escape_special(&message, vocabulary)).collect(),
            &tools,
            true,
        );
        let mut warnings = Vec::from_iter(unenforced.warning());
        let mut own_variables = chat.variables.clone();
        if !is_verbatim {
            warnings.extend(self.adapt_variables(template, &mut own_variables, chat.think));
        }
        variables.extend(own_variables.into_iter().map(|(name, value)| (name, escape_special(&value, vocabulary))));
        let prefill = prefill.as_ref().and_then(|message| message["content"].as_str()).unwrap_or_default();
        let switches = || [ENABLE_THINKING].into_iter().chain(self.thinking_switch());
        let think = chat.think.or(switches().find_map(|name| variables.get(name)?.as_bool()));
        ensure!(
            prefill.is_empty() || think != Some(true),
            InvalidInput,
            "an answer that is already begun cannot start with a thought"
        );
        let think = if prefill.is_empty() { think } else { Some(false) };
        if let Some(think) = think {
            variables.extend(switches().map(|name| (name.into(), think.into())));
        }
        let rendered = self.render(template, variables, vocabulary)?;
        let mut text =
            long_numbers.restore(splices.apply(rendered, |text| vocabulary.escape_special(text).into_owned()));
        if let Some((markup, form)) = image_form {
            text = images.restore(&text, form, &image_order, markup).ok_or_else(|| {
                error!(InvalidInput, "the chat template drops or repeats an image; put it in a message of the user")
            })?;
        }
        if text.trim().is_empty() {
            let error = error!(Model, "the chat template gave an empty prompt");
            return Err(error.public().remedy("give another ({})", &[OptionName::ChatTemplate]));
        }

        let may_call = call_format.as_ref().is_some_and(|format| !format.tools.is_empty());
        let request = ReplyRequest { think, may_call, is_prefilled: !prefill.is_empty() };
        let (reply_start, may_think) = self.start_reply(&mut text, template, request, vocabulary)?;
        text += &vocabulary.escape_special(prefill);
        Ok(RenderedChat {
            text,
            images,
            reply_start,
            may_think,
            call_format,
            lost_tools: !tools.is_empty() && !template.reads("tools"),
            warnings,
        })
    }

    /// Ends a rendered prompt so that the reply reasons or not, as was asked. Returns where that leaves the reply, and
    /// whether it may reason.
    fn start_reply(
        &self,
        prompt: &mut String,
        template: &Template,
        ReplyRequest { think, may_call, is_prefilled }: ReplyRequest,
        vocabulary: &Vocabulary,
    ) -> Result<(ReplyStart, bool)> {
        let has_token = self.has_reasoning_token(vocabulary);
        // The token is enough for a chat that insists on reasoning.
        let can_think = self.can_think(vocabulary) || (has_token && think == Some(true));
        let may_think = (can_think || has_token) && think != Some(false);
        if self.is_harmony {
            return Ok((start_harmony_reply(prompt, may_think, !may_call || is_prefilled), may_think));
        }
        let tags = self.reasoning_tags;
        if let Some(think) = think {
            ThinkingMode { template, tags, switch: self.thinking_switch(), can_think }.force(prompt, think)?;
        }
        let reply_start = if is_prefilled {
            ReplyStart::Plain
        } else if tags.is_open(prompt) {
            ReplyStart::Reasoning
        } else {
            ReplyStart::AssistantTurn
        };
        Ok((reply_start, may_think && !tags.is_closed(prompt)))
    }

    /// Fits a chat's own variables to the template. Returns warnings about those that do not have their effect.
    fn adapt_variables(
        &self,
        template: &Template,
        variables: &mut Map<String, Value>,
        think: Option<bool>,
    ) -> Vec<String> {
        let renders = |own: &Map<String, Value>| {
            let mut all = self.variables(vec![json!({"role": "user", "content": "Go"})], &[], true);
            all.extend(think.map(|think| (ENABLE_THINKING.into(), think.into())));
            all.extend(own.clone());
            // Harmony's template takes any word for a level.
            let is_known = |level: &Value| !self.is_harmony || harmony::EFFORTS.iter().any(|known| level == known);
            own.get(effort::VARIABLE).is_none_or(is_known) && template.render(&all).is_ok()
        };
        let mut warnings = Vec::from_iter(adapt_effort(variables, renders));
        // Thinking is switched in another way for a template that lacks the variable.
        let names = variables.keys().take(MAX_CHECKED_VARIABLES).filter(|&name| name != ENABLE_THINKING);
        let unread = names.filter(|name| !template.reads(name));
        warnings
            .extend(unread.map(|name| format!("`{}` had no effect, since the chat template lacks it", quoted(name))));
        warnings
    }

    /// Chooses between the model's native tool call syntax and the built-in one.
    fn plan_tools(&self, chat: &Chat, answer: AnswerFormat, is_verbatim: bool, may_be_native: bool) -> ToolPlan<'_> {
        let probe = |messages, tools: &[Value]| self.probe(messages, tools);
        let is_shown_all = is_verbatim
            || self.native_tools().is_some_and(|native| native.is_harmony || !native.template_declares_tools)
            || tools::shows_parameters(&chat.tools, probe);
        let may_be_native = may_be_native && is_shown_all;
        let mut unenforced = Unenforced::default();
        let is_forced = chat.tool_choice.is_forced();
        let enforced = Vec::from_iter(chat.tools.iter().map(|tool| tool.as_enforced(is_forced, &mut unenforced)));
        let native = self.native_tools().filter(|NativeTools { syntax, .. }| {
            // A call must not look like an answer in JSON.
            let is_unmistakable = answer == AnswerFormat::Text || syntax.open.starts_with('<');
            may_be_native && is_unmistakable && syntax.can_express(&enforced)
        });
        let template_declares_tools = is_verbatim
            || match native {
                Some(native) => native.template_declares_tools,
                None => may_be_native && tools::asks_for_built_in(probe),
            };
        let syntax = native.map_or_else(|| Arc::new(CallSyntax::built_in()), |native| native.syntax.clone());
        let call_format = allowed_calls(chat, answer, enforced, syntax);
        ToolPlan { native, template_declares_tools, call_format, unenforced }
    }

    /// Renders the template so that no message can inject a control token.
    ///
    /// A template that deletes from a text, or joins two texts, can bring the halves of a control token together. To
    /// detect that, it is also rendered with every possible start of a control token escaped. That second rendering is
    /// used only if the first has more control tokens, since templates search messages for `</think>`.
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
        let written = vocabulary.controls_in(&safe);
        let tags = [self.reasoning_tags.start, self.reasoning_tags.end];
        let is_injected =
            |(control, count): (&str, usize)| !tags.contains(&control) && Some(&count) > written.get(control);
        Ok(if vocabulary.controls_in(&text).into_iter().any(is_injected) { safe } else { text })
    }
}

/// Harmony's template can offer a browser and Python, whose calls no client would be given.
fn refuse_builtin_tools(chat: &Chat) -> Result<()> {
    if chat.variables.get("builtin_tools").is_none_or(|tools| tools.is_null() || *tools == json!([])) {
        return Ok(());
    }
    let error = error!(InvalidInput, "`builtin_tools` are not supported; offer them as functions in `tools`");
    Err(error.about(Field::TemplateVariables))
}

fn is_call_or_result(message: &Value) -> bool {
    message["role"] == "tool" || message.get("tool_calls").is_some()
}

fn allowed_calls(
    chat: &Chat,
    answer: AnswerFormat,
    enforced: Vec<Tool>,
    syntax: Arc<CallSyntax>,
) -> Option<ToolCallFormat> {
    let is_allowed = |tool: &Tool| match &chat.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => tool.name() == name,
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    let tools: Vec<_> = enforced.into_iter().enumerate().filter(|(_, tool)| is_allowed(tool)).collect();
    let is_named = matches!(chat.tool_choice, ToolChoice::Named(_));
    let follows_text = syntax.tag().is_some() && answer == AnswerFormat::Text;
    // If no tool may be called, the grammar is still needed to keep the call tag out of the text.
    (!tools.is_empty() || (follows_text && !chat.tools.is_empty())).then(|| ToolCallFormat {
        syntax,
        tools: tools.into(),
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
