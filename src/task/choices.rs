//! Checks a prompt against its settings, and submits it for generation. Several choices for one prompt (`n` in the
//! OpenAI API) share its tokens and its compiled grammar.

use std::fmt;

use tokenmill_core::{Field, PAGE_SIZE, Result, ensure, error};
use tokenmill_engine::{CacheScope, Request, Sampler, SamplerStage, SamplingParams};
use tokenmill_models::{SamplingDefaults, TokenRules};
use tokenmill_text::{
    Detokenizer, GrammarMatcher, PreparedPrompt, ReplyConstraints, ReplyStart, StopRules, check_cancelled,
};

use super::{
    dry::DryPenalty,
    generate::{GenerateTask, PromptScoring, ReasoningBudget},
    logits_hook::HookState,
    token_rules::{AllowedTokens, TokenRulesProcessor},
};
use crate::{Model, Prompt, Settings, Stream, ToolChoice, sampler_chain, settings::check_samplers};

/// What is added to the seed for each further choice. It keeps them apart from the first choices of nearby seeds.
const SEED_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

impl Model {
    /// Starts a reply. Read the stream token by token, or call [`Stream::finish`] for all of it.
    pub fn generate(&self, prompt: impl Into<Prompt>, settings: &Settings) -> Result<Stream> {
        let mut prompt = CheckedPrompt::new(self, prompt.into(), settings)?;
        prompt.compile_grammar()?;
        Ok(prompt.start(0))
    }

    /// Does all that can fail before generating, for several prompts with the same settings, and starts none of them.
    /// A server can then count their tokens, and run all of them or none.
    pub fn prepare<'a>(
        &'a self,
        prompts: impl IntoIterator<Item = impl Into<Prompt>>,
        settings: &'a Settings,
    ) -> Result<PreparedRequest<'a>> {
        let mut checked: Vec<CheckedPrompt> = Vec::new();
        for prompt in prompts {
            let mut prompt = CheckedPrompt::new(self, prompt.into(), settings)?;
            check_cancelled()?;
            match checked.last().filter(|last| last.has_grammar_of(&prompt)) {
                Some(last) => prompt.grammar.clone_from(&last.grammar),
                None => prompt.compile_grammar()?,
            }
            checked.push(prompt);
        }
        check_cancelled()?;
        Ok(PreparedRequest(checked))
    }
}

/// Prompts that [`Model::prepare`] has tokenized and checked, with their grammars compiled.
pub struct PreparedRequest<'a>(Vec<CheckedPrompt<'a>>);

impl PreparedRequest<'_> {
    /// The number of tokens in all the prompts.
    pub fn prompt_tokens(&self) -> usize {
        self.0.iter().map(|prompt| prompt.prepared.tokens.len()).sum()
    }

    /// Starts `choices` replies to each prompt (`n` in the OpenAI API), in the order of the prompts. The first of each is
    /// the reply that [`Model::generate`] gives with the same seed.
    pub fn generate(&self, choices: usize) -> Vec<Stream> {
        self.0.iter().flat_map(|prompt| (0..choices as u64).map(|choice| prompt.start(choice))).collect()
    }
}

impl fmt::Debug for PreparedRequest<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PreparedRequest").field("prompt_tokens", &self.prompt_tokens()).finish_non_exhaustive()
    }
}

/// A prompt that has been tokenized, with settings that the model can honour.
struct CheckedPrompt<'a> {
    model: &'a Model,
    settings: &'a Settings,
    prepared: PreparedPrompt,
    /// The prompt as the engine takes it, which all its choices share.
    request: Request,
    sampling: SamplingParams,
    chain: Option<Vec<SamplerStage>>,
    allowed_tokens: Option<AllowedTokens>,
    stop_strings: Vec<String>,
    stop_ids: Vec<u32>,
    reasoning_budget: Option<ReasoningBudget>,
    grammar: Option<GrammarMatcher>,
}

impl<'a> CheckedPrompt<'a> {
    fn new(model: &'a Model, prompt: Prompt, settings: &'a Settings) -> Result<Self> {
        let info = model.info();
        let config = model.text().generation_config();
        let greedy = SamplingDefaults::default();
        let mut sampling = settings.sampling(if info.gives_logits { &config.sampling } else { &greedy })?;
        sampling.seed = settings.seed.or(config.seed).unwrap_or(sampling.seed);
        let chain = sampler_chain::build(settings, &mut sampling)?;
        check_samplers(&sampling, chain.is_some(), config)?;
        let stop_strings = settings.stop_strings(config)?;
        check_needs_for_logits(model, &prompt, settings, &sampling)?;
        settings.validate_prompt(&prompt)?;
        let prepared = model.prepare_prompt(&prompt, settings, usize::from(settings.max_tokens != Some(0)))?;
        ensure!(
            prepared.images.is_empty() || settings.prompt_logprobs.is_none(),
            InvalidInput,
            "the tokens of an image have no logprobs; drop the prompt's logprobs"
        );
        let biased: Vec<u32> = settings.logit_bias.iter().map(|&(id, _)| id).collect();
        let allowed = settings.allowed_token_ids.as_deref();
        for (name, ids) in [
            ("logit-bias", &biased[..]),
            ("allowed-token-ids", allowed.unwrap_or_default()),
            ("stop-token-ids", &settings.stop_token_ids),
        ] {
            info.check_ids(ids, true).map_err(|cause| error!(InvalidInput, "{name}: {cause}"))?;
        }
        let own_stops = info.stop_tokens.iter().map(|(id, _)| id).chain(&prepared.stop_ids);
        let stop_ids = own_stops.filter(|_| !settings.ignore_eos).chain(&settings.stop_token_ids).copied().collect();

        Ok(Self {
            model,
            settings,
            reasoning_budget: reasoning_budget(model, &prepared, settings)?,
            request: model.uncached_request(&prepared, settings)?,
            prepared,
            sampling,
            chain,
            allowed_tokens: allowed.map(|ids| AllowedTokens::new(ids, info.vocabulary)),
            stop_strings,
            stop_ids,
            grammar: None,
        })
    }

    fn needs_grammar(&self) -> bool {
        // Once a budget has ended a Harmony message of reasoning, the grammar keeps the model from starting another.
        let has_harmony_budget =
            self.reasoning_budget.is_some() && self.prepared.reply_start == ReplyStart::HarmonyHeader;
        let has_format = self.settings.json_schema.is_some() || self.settings.grammar.is_some();
        has_format || self.prepared.call_format.is_some() || has_harmony_budget
    }

    /// Whether another prompt with the same settings is known to need the same grammar.
    fn has_grammar_of(&self, other: &Self) -> bool {
        let own = &self.prepared;
        let other = &other.prepared;
        own.call_format.is_none()
            && other.call_format.is_none()
            && own.reply_start == other.reply_start
            && own.may_think == other.may_think
            && own.stop_ids == other.stop_ids
    }

    /// Compiles the schema, the grammar and the tools, if there are any. It must come before the first [start](Self::start).
    fn compile_grammar(&mut self) -> Result<()> {
        if self.needs_grammar() {
            let PreparedPrompt { reply_start, may_think, ref call_format, .. } = self.prepared;
            let constraints = ReplyConstraints {
                reply_start,
                may_think,
                tags: self.model.text().reasoning_tags(),
                schema: self.settings.json_schema.as_ref(),
                is_lenient: self.settings.lenient_schema,
                grammar: self.settings.grammar.as_ref(),
                call_format: call_format.as_ref(),
            };
            self.grammar = Some(self.model.grammars()?.compile(&constraints, &self.endings())?);
        }
        Ok(())
    }

    /// The stop tokens, and the special tokens that are given as stop strings.
    fn endings(&self) -> Vec<u32> {
        self.stop_ids.iter().copied().chain(self.detokenizer().stop_tokens()).collect()
    }

    fn detokenizer(&self) -> Detokenizer {
        let settings = self.settings;
        let stops = StopRules {
            strings: self.stop_strings.clone(),
            keeps_string: settings.keep_stop_string,
            min_tokens: settings.min_tokens.unwrap_or(0),
            min_indent: settings.min_indent,
        };
        let has_grammar = settings.grammar.is_some();
        // A text that follows a grammar may look like reasoning.
        let reply_start = match self.prepared.reply_start {
            ReplyStart::AssistantTurn if has_grammar && !self.prepared.may_think => ReplyStart::Plain,
            reply_start => reply_start,
        };
        let mut detokenizer = Detokenizer::new(self.model.text(), stops, reply_start)
            .keeping_special_tokens(settings.keep_special_tokens);
        if has_grammar {
            detokenizer = detokenizer.keeping_leading_space();
        }
        if self.needs_grammar() { detokenizer.constrained(self.prepared.call_format.clone()) } else { detokenizer }
    }

    fn sampler(&self, choice: u64) -> Sampler {
        let Self { model, settings, .. } = *self;
        let tokens = &self.prepared.tokens;
        let seed = self.sampling.seed.wrapping_add(choice.wrapping_mul(SEED_STEP));
        let mut sampler = Sampler::new(SamplingParams { seed, ..self.sampling }, settings.logit_bias.clone(), tokens)
            .with_id_limit(model.sampled_ids)
            .with_chain(self.chain.clone());
        let mut rules = model.text().generation_config().rules.clone();
        rules.min_new_tokens = settings.min_tokens.unwrap_or(0).max(rules.min_new_tokens);
        if let Some(processor) = TokenRulesProcessor::new(&rules, tokens, &self.endings()) {
            sampler = sampler.with_processor(processor);
        }
        if let Some(penalty) = DryPenalty::new(settings, model.text(), tokens) {
            sampler = sampler.with_processor(penalty);
        }
        if let Some(allowed) = self.allowed_tokens.clone() {
            sampler = sampler.with_processor(allowed);
        }
        sampler
    }

    /// Submits the choice with this number.
    fn start(&self, choice: u64) -> Stream {
        let Self { model, settings, .. } = *self;
        let tokens = &self.prepared.tokens;
        let model_limit =
            model.text().generation_config().max_new_tokens.map(|limit| limit.max(settings.min_tokens.unwrap_or(0)));
        let scoring = |top_logprobs| PromptScoring { targets: tokens[1..].to_vec(), top_logprobs, found: Vec::new() };
        let task = GenerateTask {
            sampler: self.sampler(choice),
            hook: settings.logits_hook.clone().map(|hook| HookState::new(hook, tokens)),
            detokenizer: self.detokenizer(),
            grammar: self.grammar.clone(),
            stop_ids: self.stop_ids.clone(),
            shown_stop_ids: if settings.keep_stop_string { settings.stop_token_ids.clone() } else { Vec::new() },
            max_tokens: settings.max_tokens.or(model_limit).unwrap_or(usize::MAX),
            time_limit: settings.time_limit,
            started: None,
            reasoning_budget: self.reasoning_budget,
            top_logprobs: settings.log_probabilities,
            scores_every_token: settings.prompt_logprobs.is_some(),
            prompt_scoring: settings.prompt_logprobs.map(scoring).unwrap_or_default(),
        };

        // Reasoning that the template opens at the end of the prompt will be missing from the next turn's history.
        let history_len = model.text().len_before_empty_reasoning(tokens);
        let private_prompt = if model.private_prompts { &self.request.tokens[..history_len] } else { &[] };
        let request = Request {
            tokens: self.request.tokens.clone(),
            media: self.request.media.clone(),
            cacheable: !settings.forget,
            scope: CacheScope::new(settings.cache_salt.as_deref(), private_prompt),
            checkpoints: self.checkpoints(history_len),
            second_text: None,
        };
        let mut warnings = self.prepared.warnings.clone();
        warnings.extend(self.grammar.as_ref().and_then(GrammarMatcher::warning).map(str::to_owned));
        warnings.extend(sampler_chain::warning(settings));
        Stream::new(model.submit(request, task), tokens.clone(), warnings)
    }

    /// Where later prompts are likely to branch off: after a long first turn, which is usually the system prompt, and
    /// after the `history_len` tokens that the next turn will repeat.
    fn checkpoints(&self, history_len: usize) -> Vec<usize> {
        let tokens = &self.prepared.tokens;
        let end = history_len.min(tokens.len() - 1);
        let is_stop = |id: u32| self.model.info().stop_tokens.iter().any(|&(stop, _)| stop == id);
        let Some(mut first_turn) = self.model.text().end_of_first_turn(tokens, is_stop) else { return vec![end] };
        if self.model.private_prompts {
            // Other conversations may reuse only whole pages of a private prompt.
            first_turn = first_turn / PAGE_SIZE * PAGE_SIZE;
        }
        if (PAGE_SIZE..end).contains(&first_turn) { vec![first_turn, end] } else { vec![end] }
    }
}

/// Refuses all but plain greedy decoding for a model that gives no logits.
fn check_needs_for_logits(
    model: &Model,
    prompt: &Prompt,
    settings: &Settings,
    sampling: &SamplingParams,
) -> Result<()> {
    let may_call =
        matches!(prompt, Prompt::Chat(chat) if !chat.tools().is_empty() && chat.tool_choice != ToolChoice::None);
    let has_rules = model.text().generation_config().rules != TokenRules::default();
    for (is_asked, what) in [
        (!sampling.is_greedy(), "sampling (temperature, top-k, top-p or min-p)"),
        (sampler_chain::has_own_stages(settings) || settings.samplers.is_some(), "a chain of samplers"),
        (sampling.has_penalties() || settings.dry_multiplier > Some(0.0), "a penalty"),
        (settings.allowed_token_ids.is_some(), "a list of allowed tokens"),
        (settings.min_tokens > Some(0), "a least number of tokens"),
        (settings.grammar.is_some(), "a grammar"),
        (settings.logits_hook.is_some(), "a logits hook"),
        (!settings.logit_bias.is_empty(), "a logit bias"),
        (settings.log_probabilities.or(settings.prompt_logprobs).is_some(), "log-probabilities"),
    ] {
        if is_asked {
            model.require_logits(what)?;
        }
    }
    if settings.json_schema.is_some() {
        model.require_logits("a JSON schema").map_err(|error| error.about(Field::Schema))?;
    }
    if may_call {
        model.require_logits("tools").map_err(|error| error.about(Field::Tools))?;
    }
    if has_rules {
        model.require_logits("the bans and biases in its generation_config.json")?;
    }
    Ok(())
}

/// The limit on reasoning, if the settings have one and the reply may have reasoning.
fn reasoning_budget(model: &Model, prepared: &PreparedPrompt, settings: &Settings) -> Result<Option<ReasoningBudget>> {
    let may_think = prepared.may_think || prepared.reply_start == ReplyStart::Reasoning;
    let Some(max_tokens) = settings.max_thinking_tokens.filter(|_| may_think) else { return Ok(None) };
    let Some(end_id) = model.text().reasoning_end_id().filter(|&id| (id as usize) < model.info().vocabulary) else {
        return Err(error!(InvalidInput, "this model has no token that ends a thought; drop the limit on thinking"));
    };
    Ok(Some(ReasoningBudget { max_tokens, end_id }))
}
