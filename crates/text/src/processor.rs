//! A model's tokenizer and chat templates together: turns a prompt into token ids.

use std::{borrow::Cow, mem, path::Path, sync::Arc};

use tokenmill_core::{ErrorKind, Field, OptionName, Result, ensure, error};
use tokenmill_image::{Size, name_image};
use tokenmill_models::{GenerationConfig, GgufText, ImageProcessor, TextConfig, read_text};

use crate::{
    PairTemplate,
    chat::{AnswerFormat, Chat, Message, Prompt},
    grammar::special_token_bytes,
    harmony,
    images::{ImageSupport, PromptImage, cannot_see},
    infill::{FimTokens, Infill, InfillPart},
    reasoning::{ReasoningTags, ReplyStart},
    template::{ChatTemplates, Piece, RenderedChat, Template},
    tokenizer::Vocabulary,
    tools::ToolCallFormat,
};

/// The maximum size of a prompt after the chat template is applied.
const MAX_PROMPT_BYTES: usize = 16 << 20;

/// A prompt up to this size is tokenized in full, so that an overflow error can give its exact length. For a longer
/// one, tokenizing stops once the context is exceeded.
const MAX_COUNTED_BYTES: usize = 256 << 10;

/// The most tokens that an empty reasoning block at the end of a prompt can take.
const MAX_EMPTY_REASONING_TOKENS: usize = 16;

/// A tokenized prompt, with what the detokenizer and the grammar need to know about its reply.
pub struct PreparedPrompt {
    /// The ids that the model is given, with any BOS.
    pub tokens: Vec<u32>,
    /// The images for which those ids have placeholders.
    pub images: Vec<PromptImage>,
    /// Where the prompt leaves the reply.
    pub reply_start: ReplyStart,
    /// Whether the reply may open a reasoning block of its own.
    pub may_think: bool,
    /// The tool calls that the reply may make.
    pub call_format: Option<ToolCallFormat>,
    /// Tokens that end this reply, beside the model's stop tokens.
    pub stop_ids: Vec<u32>,
    /// What the prompt asks for that had no effect, a sentence each.
    pub warnings: Vec<String>,
}

impl PreparedPrompt {
    /// A prompt whose reply is plain text, with no reasoning and no tool calls.
    fn plain(tokens: Vec<u32>) -> Self {
        Self {
            tokens,
            images: Vec::new(),
            reply_start: ReplyStart::Plain,
            may_think: false,
            call_format: None,
            stop_ids: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

/// A model's vocabulary and chat template. Clones are cheap.
#[derive(Clone)]
pub struct TextProcessor(Arc<Parts>, Option<Arc<dyn ImageSupport>>);

struct Parts {
    vocabulary: Vocabulary,
    templates: ChatTemplates,
    /// The system prompt of a chat that does not start with one.
    system_prompt: Option<String>,
    /// What the model puts before the messages of every chat.
    first_messages: Vec<Message>,
    bos: Option<u32>,
    /// The EOS id, if the model asks for it after a text to embed.
    embedding_eos: Option<u32>,
    fim: FimTokens,
    /// The id and the text of each Harmony marker, if the model speaks that format.
    harmony_markers: Vec<(u32, &'static str)>,
    /// Each EOS id, with the file and key that gave it.
    stop_ids: Vec<(u64, String)>,
    /// EOS tokens that are given by their text.
    stop_names: Vec<String>,
    generation: GenerationConfig,
    warnings: Vec<String>,
}

impl TextProcessor {
    /// Loads a model's text side from a local file or folder.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn open(model: impl AsRef<Path>, chat_template: Option<&Path>) -> Result<Self> {
        let source = tokenmill_models::Source::open(model.as_ref())?;
        Self::new(source.text()?, source.path(), chat_template)
    }

    /// Builds the vocabulary and the templates. Errors name the path `model`. A `chat_template` file replaces the
    /// model's own templates.
    pub fn new(config: TextConfig, model: &Path, chat_template: Option<&Path>) -> Result<Self> {
        let TextConfig {
            vocabulary,
            added_tokens,
            tokenizer_options,
            templates,
            ollama_template,
            system_prompt,
            first_messages,
            special_tokens,
            add_bos,
            add_eos,
            stop_ids,
            stop_names,
            fim_ids,
            generation,
            samples,
            mut warnings,
            template_warning,
        } = config;
        let vocabulary = Vocabulary::new(vocabulary, &added_tokens, tokenizer_options, model)?;
        if let Some((id, token)) = samples.iter().find(|(id, token)| vocabulary.id(token) != Some(*id)) {
            let problem = error!(
                Model,
                "the tokenizer.json beside it is another model's, with no {token:?} at {id}; move that away"
            );
            return Err(problem.in_file(model));
        }
        warnings.extend(template_warning.filter(|_| chat_template.is_none()));
        let origin = format!("the chat template of {}", model.display());
        let templates = match (chat_template, ollama_template) {
            (Some(path), _) => {
                vec![("default".to_owned(), Template::new(&read_text(path)?, path.display().to_string()))]
            }
            (None, Some(template)) => vec![("default".to_owned(), Template::of_ollama(template, origin))],
            (None, None) => {
                templates.into_iter().map(|(name, text)| (name, Template::new(&text, origin.clone()))).collect()
            }
        };
        let special_id = |wanted: &str| {
            special_tokens.iter().find(|(name, _)| name == wanted).and_then(|(_, token)| vocabulary.id(token))
        };
        let bos = vocabulary.bos(special_id("bos_token"), add_bos);
        let embedding_eos = special_id("eos_token").filter(|_| add_eos);
        let templates = ChatTemplates::new(templates, special_tokens, chat_template.is_some(), &vocabulary);
        let fim = FimTokens::find(&vocabulary, fim_ids);
        let markers = harmony::MARKERS.into_iter().filter(|_| templates.is_harmony);
        let harmony_markers = markers.filter_map(|marker| Some((vocabulary.id(marker)?, marker))).collect();
        Ok(Self(
            Arc::new(Parts {
                vocabulary,
                templates,
                system_prompt,
                first_messages: first_messages.into_iter().map(Message::unchecked).collect(),
                bos,
                embedding_eos,
                fim,
                harmony_markers,
                stop_ids,
                stop_names,
                generation,
                warnings,
            }),
            None,
        ))
    }

    /// Has it take chats with images.
    pub fn with_images(self, support: Arc<dyn ImageSupport>) -> Self {
        Self(self.0, Some(support))
    }

    /// The image processor for a chat, if that has any image.
    fn image_processor(&self, chat: &Chat) -> Result<Option<&ImageProcessor>> {
        if !chat.messages.iter().any(Message::has_images) {
            return Ok(None);
        }
        let processor = self.1.as_ref().ok_or_else(cannot_see)?.processor()?;
        match processor.markup.required_tokens.iter().find(|token| self.0.vocabulary.id(token).is_none()) {
            Some(token) => {
                Err(error!(Model, "the tokenizer lacks {token}, which images need; use the model's own").public())
            }
            None => Ok(Some(processor)),
        }
    }

    /// Describes a model's text side for a GGUF file whose embedding table has `vocab_size` rows.
    pub fn to_gguf(
        config: TextConfig,
        model: &Path,
        name: String,
        family: &str,
        vocab_size: usize,
    ) -> Result<GgufText> {
        let templates = config.templates.clone();
        let special_tokens = config.special_tokens.clone();
        let text = Self::new(config, model, None)?;
        let vocabulary = text.vocabulary();
        let with_id = |(name, token): (String, String)| {
            Some((name, vocabulary.id(&token).filter(|&id| (id as usize) < vocab_size)?))
        };
        Ok(GgufText {
            name,
            vocabulary: vocabulary.to_gguf(vocab_size, family == "gemma4").map_err(|error| error.in_file(model))?,
            special_ids: special_tokens.into_iter().filter_map(with_id).collect(),
            bos: text.bos(),
            stop_ids: text.stop_ids(vocab_size)?,
            templates,
            generation: text.generation_config().clone(),
        })
    }

    /// What had to be assumed about the vocabulary or the template, a sentence each.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// The ids of plain text, with no BOS. Nothing in it becomes a control token.
    ///
    /// The text may be of any length, but is refused if over 512 KiB of it is only white space or a few long words.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.encode(&self.0.vocabulary.escape_special(text))
    }

    /// The ids of text in which control tokens are honoured, with no BOS added.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.encode(&Vocabulary::escape_raw(text))
    }

    /// The id that the model expects at the start of every text, if it expects one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos
    }

    /// A token's text, even if it is a control token. Bytes that are not whole characters become U+FFFD.
    pub fn spelling(&self, id: u32) -> Option<String> {
        Some(String::from_utf8_lossy(&self.token_bytes(id)?).into_owned())
    }

    /// The bytes of a token, even a control token, if the vocabulary has it.
    pub fn token_bytes(&self, id: u32) -> Option<Vec<u8>> {
        self.0.vocabulary.bytes(id)
    }

    /// The text that the model is given for a prompt. Unlike its tokens, it does not show which markers are real.
    pub fn render_for(&self, prompt: &Prompt, answer: AnswerFormat) -> Result<String> {
        answer.validate(prompt)?;
        match prompt {
            Prompt::Chat(chat) => {
                let rendered = self.render_chat(chat, answer)?;
                let image_token = self.image_processor(chat)?.map_or("", |processor| processor.markup.template_token);
                let mut text = self.decode(self.earlier_ids(chat))?;
                for piece in rendered.images.pieces(&rendered.text) {
                    match piece {
                        Piece::Text(piece) => text += &Vocabulary::unescape(piece),
                        Piece::Image(_) => text += image_token,
                    }
                }
                Ok(text)
            }
            Prompt::Raw(text) => Ok(text.clone()),
            Prompt::Ids(ids) => self.decode(ids),
            Prompt::Infill(infill) => {
                let spell = |part| match part {
                    InfillPart::Token(id) => self.decode(&[id]),
                    InfillPart::Text(text) => Ok(text.to_owned()),
                };
                self.0.fim.layout(infill)?.into_iter().map(spell).collect()
            }
        }
    }

    /// The text of some ids, without the space that SentencePiece puts before a text.
    pub fn decode_text(&self, ids: &[u32], keeps_special_tokens: bool) -> Result<String> {
        let vocabulary = &self.0.vocabulary;
        let kept = Vec::from_iter(ids.iter().copied().filter(|&id| keeps_special_tokens || !vocabulary.is_special(id)));
        if let Some(text) = vocabulary.decode_pieces(&kept) {
            return Ok(text);
        }
        let text = self.decode(&kept)?;
        Ok(text.strip_prefix(' ').filter(|_| vocabulary.prefixes_space).unwrap_or(&text).to_owned())
    }

    fn decode(&self, ids: &[u32]) -> Result<String> {
        let unknown = |id| error!(InvalidInput, "token id {id} is not in the vocabulary");
        let pieces = ids.iter().map(|&id| self.0.vocabulary.bytes(id).ok_or_else(|| unknown(id)));
        Ok(String::from_utf8_lossy(&pieces.collect::<Result<Vec<_>>>()?.concat()).into_owned())
    }

    /// The tokens that a chat follows. In Harmony, the token that ended their answer gives way to `<|end|>`.
    fn earlier_ids<'a>(&self, chat: &'a Chat) -> &'a [u32] {
        match chat.earlier_ids.split_last() {
            Some((last, rest)) if !rest.is_empty() && self.harmony_stop_ids().any(|id| id == *last) => rest,
            _ => &chat.earlier_ids,
        }
    }

    /// Puts the model's own system prompt and messages before those of a chat, in Ollama's order.
    fn with_own_messages<'a>(&self, chat: &'a Chat) -> Cow<'a, Chat> {
        let has_system = chat.messages.first().is_some_and(|first| matches!(first.role(), "system" | "developer"));
        let system = self.0.system_prompt.as_ref().filter(|_| !has_system).map(Message::system);
        let mut chat = Cow::Borrowed(chat);
        if system.is_some() || !self.0.first_messages.is_empty() {
            chat.to_mut().messages.splice(..0, system.into_iter().chain(self.0.first_messages.iter().cloned()));
        }
        chat
    }

    /// Applies the chat template. For a chat that follows earlier tokens, the text starts where their answer ends.
    fn render_chat(&self, chat: &Chat, answer: AnswerFormat) -> Result<RenderedChat> {
        const EARLIER_ANSWER: &str = "probe_earlier_answer";
        let Parts { templates, vocabulary, .. } = &*self.0;
        let markup = self.image_processor(chat)?.map(|processor| &processor.markup);
        let Some(&last_id) = self.earlier_ids(chat).last() else {
            return templates.apply_chat_template(&self.with_own_messages(chat), answer, vocabulary, markup);
        };
        let mut chat = chat.clone();
        chat.messages.splice(..0, [Message::user("Go"), Message::assistant(EARLIER_ANSWER)]);
        let mut rendered = templates.apply_chat_template(&chat, answer, vocabulary, markup)?;
        let (_, rest) = rendered.text.split_once(EARLIER_ANSWER).ok_or_else(|| {
            error!(InvalidInput, "this chat template drops earlier answers, so it cannot go on from their tokens")
        })?;
        // An answer that ended by itself already has the token that ends a turn.
        let ending = self.spelling(last_id).filter(|_| vocabulary.is_added(last_id)).unwrap_or_default();
        rendered.text = rest.strip_prefix(&ending).unwrap_or(rest).to_owned();
        Ok(rendered)
    }

    /// Applies the chat template, tokenizes, and adds BOS if the model expects it.
    ///
    /// Given the model's `context`, a very long prompt is refused early. The caller must still check that the ids fit.
    pub fn prepare(&self, prompt: &Prompt, answer: AnswerFormat, context: Option<usize>) -> Result<PreparedPrompt> {
        answer.validate(prompt)?;
        match prompt {
            Prompt::Ids(ids) => Ok(PreparedPrompt::plain(ids.clone())),
            Prompt::Raw(text) => {
                self.encode_with_bos(&Vocabulary::escape_raw(text), context).map(PreparedPrompt::plain)
            }
            Prompt::Chat(chat) => {
                let rendered = self.render_chat(chat, answer)?;
                if rendered.lost_tools {
                    let error = error!(InvalidInput, "this chat template has no place for tools");
                    return Err(error.remedy(
                        "give them apart from the messages ({}), and a built-in prompt describes them",
                        &[OptionName::Tools],
                    ));
                }
                let plain = self.encode_chat(chat, &rendered, context)?;
                let RenderedChat { reply_start, may_think, call_format, warnings, .. } = rendered;
                Ok(PreparedPrompt { reply_start, may_think, call_format, warnings, ..plain })
            }
            Prompt::Infill(infill) => {
                let plain = PreparedPrompt::plain(self.encode_infill(infill, context)?);
                Ok(PreparedPrompt { stop_ids: self.0.fim.stop_ids.clone(), ..plain })
            }
        }
    }

    /// Tokenizes a rendered chat, and writes each image as the model's processor does.
    fn encode_chat(&self, chat: &Chat, rendered: &RenderedChat, context: Option<usize>) -> Result<PreparedPrompt> {
        let mut prompt = PreparedPrompt::plain(self.earlier_ids(chat).to_vec());
        let append = |tokens: &mut Vec<u32>, text: &str| {
            let encode = if tokens.is_empty() { Self::encode_with_bos } else { Self::encode_within };
            encode(self, text, context).map(|ids| tokens.extend(ids))
        };
        let Some(processor) = self.image_processor(chat)? else {
            append(&mut prompt.tokens, &rendered.text)?;
            return Ok(prompt);
        };

        // The placeholders are never read, and some GGUF vocabularies lack their token.
        let placeholder = self.0.vocabulary.id(processor.markup.placeholder).unwrap_or(0);
        let mut text = String::new();
        for piece in rendered.images.pieces(&rendered.text) {
            let image = match piece {
                Piece::Text(piece) => {
                    text += piece;
                    continue;
                }
                Piece::Image(image) => image.clone(),
            };
            let layout =
                processor.layout(Size::of(&image)).map_err(|error| name_image(error, &image, prompt.images.len()))?;
            let mut texts = processor.texts_around_tiles(&layout);
            let text_after = texts.pop().unwrap_or_default();
            let mut tiles = Vec::new();
            for text_before in texts {
                append(&mut prompt.tokens, &(mem::take(&mut text) + &text_before))?;
                let placeholders = prompt.tokens.len()..prompt.tokens.len() + layout.tokens.area();
                check_room_for_images(placeholders.end, context)?;
                prompt.tokens.resize(placeholders.end, placeholder);
                tiles.push(placeholders);
            }
            text = text_after;
            prompt.images.push(PromptImage { image, layout, tiles });
        }
        ensure!(!text.is_empty(), InvalidInput, "the prompt ends with an image; add text after it");
        append(&mut prompt.tokens, &text)?;
        Ok(prompt)
    }

    fn encode_infill(&self, infill: &Infill, context: Option<usize>) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(self.0.bos);
        let mut bytes = 0;
        for part in self.0.fim.layout(infill)? {
            match part {
                InfillPart::Token(id) => tokens.push(id),
                InfillPart::Text(text) => {
                    tokens.extend(self.encode_within(&self.0.vocabulary.escape_special(text), context)?);
                    bytes += text.len();
                }
            }
            if let Some(context) = context.filter(|_| bytes > MAX_COUNTED_BYTES) {
                check_lower_bound(tokens.len(), context)?;
            }
        }
        Ok(tokens)
    }

    /// About how many tokens a message takes in a prompt. The count may stop once it is over `max_tokens`.
    pub fn estimate_tokens(&self, message: &Message, max_tokens: usize) -> usize {
        const MARKERS_PER_MESSAGE: usize = 4;
        let calls = message.0.get("tool_calls").map(ToString::to_string).unwrap_or_default();
        let count = |text: &str| self.count_tokens(text, max_tokens);
        let image_tokens = |image| Some(self.1.as_ref()?.processor().ok()?.layout(Size::of(image)).ok()?.token_count());
        let images: usize = message.images().filter_map(image_tokens).sum();
        MARKERS_PER_MESSAGE + count(message.content()) + count(&calls) + images
    }

    /// The number of tokens in a text. The count may stop once it is over `max_tokens`.
    pub fn count_tokens(&self, text: &str, max_tokens: usize) -> usize {
        self.0.vocabulary.encode_start(&Vocabulary::escape_raw(text), max_tokens).map_or(max_tokens, |ids| ids.len())
    }

    /// Whether the model has the tokens for fill in the middle.
    pub fn can_infill(&self) -> bool {
        self.0.fim.are_present()
    }

    fn encode_with_bos(&self, text: &str, context: Option<usize>) -> Result<Vec<u32>> {
        ensure!(text.len() <= MAX_PROMPT_BYTES, ContextOverflow, "the prompt is over the limit of 16 MiB; shorten it");
        let mut tokens = self.encode_within(text, context)?;
        ensure!(!tokens.is_empty(), InvalidInput, "the prompt has no tokens; check it and the chat template");
        if let Some(bos) = self.0.bos
            && tokens[0] != bos
        {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    /// Encodes a prompt's text. A long one is refused as soon as it is known that the context cannot hold it.
    fn encode_within(&self, text: &str, context: Option<usize>) -> Result<Vec<u32>> {
        let vocabulary = &self.0.vocabulary;
        let Some(context) = context.filter(|_| text.len() > MAX_COUNTED_BYTES) else { return vocabulary.encode(text) };
        check_lower_bound(text.len() / vocabulary.longest_token(), context)?;
        let ids = vocabulary.encode_start(text, context)?;
        check_lower_bound(ids.len(), context)?;
        Ok(ids)
    }

    /// As [`Self::encode`], for the prompt of a transcript. The caller must still check that the ids fit.
    pub fn encode_for_context(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        self.encode_within(&self.0.vocabulary.escape_special(text), Some(context)).map_err(|cause| match cause.kind() {
            ErrorKind::ContextOverflow | ErrorKind::InvalidInput => {
                cause.with_kind(ErrorKind::InvalidInput).about(Field::Prompt)
            }
            _ => cause,
        })
    }

    /// The ids of plain text for an encoder. If there are more than `max_tokens`, the rest may be missing.
    pub fn encode_to_embed(&self, text: &str, max_tokens: usize) -> Result<Vec<u32>> {
        ensure!(text.len() <= MAX_COUNTED_BYTES, ContextOverflow, "the text is over the limit of 256 KiB; split it");
        self.0.vocabulary.encode_start(&self.0.vocabulary.escape_special(text), max_tokens)
    }

    /// The bytes that a token adds to a reply. A special token adds none, unless the reply is constrained by a grammar
    /// and the token is part of the tool call syntax. A grammar gets Harmony's markers in a form that no text has.
    pub fn reply_bytes(&self, id: u32, is_constrained: bool) -> Vec<u8> {
        let Parts { vocabulary, templates, .. } = &*self.0;
        if let Some(marker) = self.harmony_marker(id) {
            return if is_constrained { special_token_bytes(marker) } else { Vec::new() };
        }
        let visible = vocabulary.visible_bytes(id);
        if is_constrained
            && visible.is_empty()
            && let Some(native) = templates.native_tools()
            && let Some(bytes) = vocabulary.bytes(id)
            && native.syntax.markers().contains(&*String::from_utf8_lossy(&bytes))
        {
            return bytes;
        }
        visible
    }

    /// The Harmony marker that a token is, if the model speaks that format.
    pub(crate) fn harmony_marker(&self, id: u32) -> Option<&'static str> {
        self.0.harmony_markers.iter().find(|(own, _)| *own == id).map(|&(_, marker)| marker)
    }

    fn harmony_stop_ids(&self) -> impl Iterator<Item = u32> {
        let names = harmony::STOP_TOKENS.into_iter().filter(|_| self.0.templates.is_harmony);
        names.filter_map(|name| self.0.vocabulary.id(name))
    }

    /// The EOS and end-of-turn ids, ascending. `vocabulary` is the number of logits that the model gives.
    pub fn stop_ids(&self, vocabulary: usize) -> Result<Vec<u32>> {
        let mut ids: Vec<u32> = self.0.stop_names.iter().filter_map(|name| self.0.vocabulary.id(name)).collect();
        ids.extend(self.0.templates.end_of_turn(&self.0.vocabulary));
        ids.extend(self.harmony_stop_ids());
        ids.retain(|&id| (id as usize) < vocabulary);
        for (id, place) in &self.0.stop_ids {
            ensure!(
                *id < vocabulary as u64,
                Model,
                "{place} is {id}, but the model has {vocabulary} tokens; repair that file, or use the model's own tokenizer"
            );
            ids.push(*id as u32);
        }
        // Some files list `<|end|>`, which would stop a Harmony reply after its reasoning.
        ids.retain(|&id| self.harmony_marker(id).is_none());
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    /// The vocabulary size without its padding: one more than the last id below `vocabulary` that has a token.
    pub fn used_ids(&self, vocabulary: usize) -> usize {
        (0..vocabulary).rposition(|id| self.0.vocabulary.bytes(id as u32).is_some()).map_or(vocabulary, |last| last + 1)
    }

    /// The id of the control token with this text, if there is one.
    pub fn control_id(&self, spelling: &str) -> Option<u32> {
        self.0.vocabulary.id(spelling).filter(|&id| self.0.vocabulary.is_control(id))
    }

    /// The special ids that an embedding model has before and after every text, such as `[CLS]` and `[SEP]`.
    pub fn embedding_affixes(&self) -> [Vec<u32>; 2] {
        let affixes = self.0.vocabulary.encoder_affixes();
        if affixes.iter().any(|ids| !ids.is_empty()) {
            return affixes;
        }
        // A decoder's GGUF vocabulary has no post-processor, and asks for these by flags.
        [Vec::from_iter(self.0.bos), Vec::from_iter(self.0.embedding_eos)]
    }

    /// How a cross-encoder joins a query and a document, if its tokenizer says.
    pub fn pair_template(&self) -> Option<PairTemplate> {
        self.0.vocabulary.pair_template()
    }

    /// Whether there is a default chat template.
    pub fn has_chat_template(&self) -> bool {
        self.0.templates.pick(false).is_ok()
    }

    /// The source of the default chat template.
    pub fn chat_template(&self) -> Option<&str> {
        self.0.templates.pick(false).ok().map(Template::source)
    }

    /// Whether the model has a reasoning mode.
    pub fn can_think(&self) -> bool {
        self.0.templates.can_think(&self.0.vocabulary)
    }

    /// The tags around the model's reasoning.
    pub fn reasoning_tags(&self) -> &'static ReasoningTags {
        self.0.templates.reasoning_tags
    }

    /// The length of a prompt without the empty reasoning block, open or closed, that its template may have put at the
    /// end.
    pub fn len_before_empty_reasoning(&self, prompt: &[u32]) -> usize {
        if self.0.templates.is_harmony {
            let empty = self.encode_raw(harmony::EMPTY_ANALYSIS).unwrap_or_default();
            return prompt.strip_suffix(&empty[..]).filter(|rest| !rest.is_empty()).unwrap_or(prompt).len();
        }
        let tags = self.reasoning_tags();
        let start = self.0.vocabulary.id(tags.start);
        let is_empty_reasoning = |at: &usize| {
            let rest: String = prompt[at + 1..].iter().filter_map(|&id| self.spelling(id)).collect();
            let rest = rest.strip_prefix(tags.label).unwrap_or(&rest).trim();
            rest.is_empty() || rest == tags.end
        };
        let last_tokens = prompt.len().saturating_sub(MAX_EMPTY_REASONING_TOKENS).max(1)..prompt.len();
        last_tokens.filter(|&at| Some(prompt[at]) == start).find(is_empty_reasoning).unwrap_or(prompt.len())
    }

    /// The index of the token that ends a prompt's first turn, which is usually its system prompt. `is_stop` tells the
    /// model's stop tokens.
    pub fn end_of_first_turn(&self, prompt: &[u32], is_stop: impl Fn(u32) -> bool) -> Option<usize> {
        if !self.0.templates.is_harmony {
            return prompt.iter().position(|&id| is_stop(id));
        }
        // Harmony has a system message and a developer message, and ends neither with a stop token.
        let user = self.encode_raw(&[harmony::END, harmony::START, "user"].concat()).ok()?;
        prompt.windows(user.len().max(1)).position(|tokens| tokens == user)
    }

    /// The id of the tag that ends reasoning, if that is one token.
    pub fn reasoning_end_id(&self) -> Option<u32> {
        self.0.vocabulary.id(if self.0.templates.is_harmony { harmony::END } else { self.reasoning_tags().end })
    }

    /// The model's own defaults for generation.
    pub fn generation_config(&self) -> &GenerationConfig {
        &self.0.generation
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        &self.0.vocabulary
    }
}

/// Refuses a prompt whose images take it past the context, or past the most that any context holds.
fn check_room_for_images(tokens: usize, context: Option<usize>) -> Result<()> {
    check_lower_bound(tokens, context.unwrap_or(MAX_PROMPT_BYTES))
        .map_err(|error| error.append_options(", or lower {}", &[OptionName::ImageTokens]))
}

/// Refuses a prompt that is known to have at least this many tokens, if the context holds fewer.
fn check_lower_bound(tokens: usize, context: usize) -> Result<()> {
    if tokens <= context {
        return Ok(());
    }
    let error = error!(
        ContextOverflow,
        "the prompt has at least {tokens} tokens, and the context holds {context}; shorten the prompt"
    );
    Err(error.about(Field::PromptLength { tokens, context }))
}
