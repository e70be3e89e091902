//! Turns prompts into requests for the engine. The choices for one prompt share its tokens and its compiled grammar.

use tokenmill_core::{PAGE_SIZE, Result, error};
use tokenmill_models::{SamplingDefaults, TokenRules};
use tokenmill_text::{Detokenizer, GrammarMatcher, PreparedPrompt, ReplyConstraints, ReplyStart, check_cancelled};

use crate::{
    Model, Prompt, Settings, Stream, ToolChoice,
    configured_prompt::for_settings,
    engine::{CacheScope, Generation, ReplyRules, Request, Sampler, Sampling, Task},
    settings::check_samplers,
};

/// What is added to the seed for each further choice. It keeps them apart from the first choices of nearby seeds.
const SEED_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Starts `choices` replies to each prompt, numbered prompt by prompt. The first is the reply that the seed gives alone.
///
/// Nothing is started unless all can be. The streams hand out logprobs with their tokens, and keep none in their replies.
pub fn generate_choices(
    model: &Model,
    prompts: Vec<Prompt>,
    settings: &Settings,
    choices: usize,
) -> Result<Vec<Stream>> {
    let mut checked: Vec<CheckedPrompt> = Vec::new();
    for prompt in prompts {
        let mut prompt = CheckedPrompt::new(model, prompt, settings)?;
        check_cancelled()?;
        match checked.last().filter(|last| last.has_grammar_of(&prompt)) {
            Some(last) => prompt.guide.clone_from(&last.guide),
            None => prompt.compile_grammar()?,
        }
        checked.push(prompt);
    }
    check_cancelled()?;
    let all = checked.iter().flat_map(|prompt| (0..choices as u64).map(|choice| prompt.start(choice)));
    Ok(all.map(Stream::without_logprobs).collect())
}

/// A prompt that has been tokenized, with settings that the model can honour.
pub(crate) struct CheckedPrompt<'a> {
    model: &'a Model,
    settings: &'a Settings,
    prepared: PreparedPrompt,
    sampling: Sampling,
    stop_strings: Vec<String>,
    stop_ids: Vec<u32>,
    thought_limit: Option<(usize, u32)>,
    guide: Option<GrammarMatcher>,
}

impl<'a> CheckedPrompt<'a> {
    pub fn new(model: &'a Model, prompt: Prompt, settings: &'a Settings) -> Result<Self> {
        let (info, tokenizer) = (model.info(), model.tokenizer());
        let config = tokenizer.generation_config();
        let greedy = SamplingDefaults::default();
        let sampling = settings.sampling(if info.gives_logits { &config.sampling } else { &greedy })?;
        check_samplers(&sampling, config)?;
        let stop_strings = settings.stop_strings(config)?;
        let prompt = for_settings(prompt, settings);
        let may_call = matches!(prompt.prompt(), Prompt::Chat(chat) if !chat.tools().is_empty() && chat.tool_choice != ToolChoice::None);
        let uses_of_logits = [
            (sampling.temperature > 0.0 && sampling.top_k != 1, "sampling (temperature, top-k, top-p or min-p)"),
            (
                sampling.repeat_penalty != 1.0 || sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0,
                "a penalty",
            ),
            (!settings.logit_bias.is_empty(), "a logit bias"),
            (settings.log_probabilities.is_some(), "log-probabilities"),
            (settings.json_schema.is_some(), "a JSON schema"),
            (may_call, "tools"),
            (config.rules != TokenRules::default(), "the bans and biases in its generation_config.json"),
        ];
        uses_of_logits.iter().filter(|(is_asked, _)| *is_asked).try_for_each(|(_, what)| model.require_logits(what))?;
        let prepared = model.prepare(&prompt, 1)?;
        let biased: Vec<u32> = settings.logit_bias.iter().map(|&(id, _)| id).collect();
        model.check_ids(&biased, true).map_err(|cause| error!(InvalidInput, "logit-bias: {cause}"))?;
        let stop_ids = info.stop_tokens.iter().map(|&(id, _)| id).filter(|_| !settings.ignore_eos).collect();

        let may_think = prepared.may_think || prepared.reply_start == ReplyStart::Reasoning;
        let thought_limit = settings.max_thinking_tokens.filter(|_| may_think).map(|limit| {
            let end = tokenizer.reasoning_end_id().filter(|&id| (id as usize) < info.vocabulary);
            end.map(|end| (limit, end)).ok_or_else(|| {
                error!(InvalidInput, "this model has no token that ends a thought; drop the limit on thinking")
            })
        });
        let thought_limit = thought_limit.transpose()?;
        Ok(Self { model, settings, prepared, sampling, stop_strings, stop_ids, thought_limit, guide: None })
    }

    fn needs_grammar(&self) -> bool {
        self.settings.json_schema.is_some() || self.prepared.call_format.is_some()
    }

    /// Whether another prompt with the same settings is known to need the same grammar.
    fn has_grammar_of(&self, other: &Self) -> bool {
        let (own, other) = (&self.prepared, &other.prepared);
        own.call_format.is_none()
            && other.call_format.is_none()
            && (own.reply_start, own.may_think) == (other.reply_start, other.may_think)
    }

    /// Compiles the schema and the tools, if there are any. It must come before the first [start](Self::start).
    pub fn compile_grammar(&mut self) -> Result<()> {
        if self.needs_grammar() {
            let PreparedPrompt { reply_start, may_think, ref call_format, .. } = self.prepared;
            let (tags, schema) = (self.model.tokenizer().reasoning_tags(), self.settings.json_schema.as_ref());
            let shape = ReplyConstraints { reply_start, may_think, tags, schema, call_format: call_format.as_ref() };
            let endings = Vec::from_iter(self.stop_ids.iter().copied().chain(self.detokenizer().stop_tokens()));
            self.guide = Some(self.model.grammars()?.compile(&shape, &endings)?);
        }
        Ok(())
    }

    fn detokenizer(&self) -> Detokenizer {
        let plain = Detokenizer::new(self.model.tokenizer(), self.stop_strings.clone(), self.prepared.reply_start)
            .keeping_special_tokens(self.settings.keep_special_tokens);
        if self.needs_grammar() { plain.constrained(self.prepared.call_format.clone()) } else { plain }
    }

    /// Submits the reply with this number.
    pub fn start(&self, choice: u64) -> Stream {
        let Self { model, settings, .. } = *self;
        let (tokens, config) = (&self.prepared.tokens, model.tokenizer().generation_config());
        let seed = self.sampling.seed.wrapping_add(choice.wrapping_mul(SEED_STEP));
        let sampler = Sampler::new(Sampling { seed, ..self.sampling }, settings.logit_bias.clone(), tokens);
        let generation = Generation {
            sampler: sampler
                .with_rules(ReplyRules::new(&config.rules, tokens, &self.stop_ids))
                .below(model.sampled_ids),
            detokenizer: self.detokenizer(),
            guide: self.guide.clone(),
            stop_ids: self.stop_ids.clone(),
            max_tokens: settings.max_tokens.or(config.max_new_tokens).unwrap_or(usize::MAX),
            thought_limit: self.thought_limit,
            alternatives: settings.log_probabilities,
        };
        let said = &tokens[..model.tokenizer().len_before_empty_reasoning(tokens)];
        let scope = CacheScope::new(settings.cache_salt.as_deref(), if model.has_private_prompts { said } else { &[] });
        let request = Request {
            tokens: tokens.clone(),
            task: Task::Generate(Box::new(generation)),
            keep: !settings.forget,
            bookmarks: self.bookmarks(),
        };
        Stream::new(model.engine.submit_in(request, scope), tokens.clone())
    }

    /// Where later prompts are likely to part from this one: after a long first turn, which is usually the system's, and
    /// at its end. A thought that it opens there will be missing from the history of the next turn.
    fn bookmarks(&self) -> Vec<usize> {
        let (model, tokens) = (self.model, &self.prepared.tokens);
        let first_turn = tokens.iter().position(|id| model.info().stop_tokens.iter().any(|(stop, _)| stop == id));
        // Other conversations may reuse only whole pages of a private prompt.
        let first_turn = first_turn.map(|at| if model.has_private_prompts { at / PAGE_SIZE * PAGE_SIZE } else { at });
        let end = model.tokenizer().len_before_empty_reasoning(tokens).min(tokens.len() - 1);
        first_turn.filter(|&at| (PAGE_SIZE..end).contains(&at)).into_iter().chain([end]).collect()
    }
}
