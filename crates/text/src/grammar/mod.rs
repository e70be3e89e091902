//! Constrained decoding (structured output), for JSON Schemas, grammars and tool calls.
//!
//! [`ReplyConstraints`] is written as a Lark grammar, [`GrammarCompiler`] compiles that with llguidance, and a
//! [`GrammarMatcher`] masks the logits of each step.

mod any_order;
mod calls;
mod check;
mod compile_thread;
mod constraints;
mod cost;
mod escapes;
mod harmony;
mod in_order;
mod keys;
mod lark;
mod lookahead;
mod matcher;
mod members;
mod normal_form;
mod number;
mod relax;
mod schemas;
mod string;
mod user_rules;
mod value;

use std::{panic::AssertUnwindSafe, sync::Arc};

use llguidance::{
    Logger, ParserFactory,
    api::{GrammarInit, TopLevelGrammar},
    panic_utils::catch_unwind,
    toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use serde_json::Value;
use tokenmill_core::{Field, Result, error};

pub use constraints::ReplyConstraints;
use lark::LarkWriter;
pub use matcher::GrammarMatcher;
use relax::SchemaRelaxer;
use schemas::{Relax, Schemas};
use value::Notation;

use crate::{
    cancellation::check_cancelled,
    harmony::MARKERS,
    quoting::brief,
    schema::{self, GRAMMAR_KEYWORD, SchemaFault},
};

/// llguidance numbers the symbols of a grammar in 16 bits, and adds a few of its own.
const MAX_SYMBOLS: usize = 65_500;

/// The budget for building the regular expressions of a grammar. llguidance calls its unit of work "fuel".
const INITIAL_FUEL: u64 = 16_000_000;

/// The fuel for one token mask. It keeps a pattern that passed the checks in [`cost`] from stalling the engine
/// indefinitely.
const MASK_FUEL: u64 = 64_000_000;

/// The most Earley items for one token mask, in a grammar that a user wrote. An ambiguous one needs ever more, and would
/// stall the other requests.
const MAX_USER_ITEMS: usize = 16_000_000;

const TOO_LARGE: &str = "its grammar is too large: it has too many different properties, values and patterns";

/// The bytes that stand for a token which a grammar matches by its id, and never as text.
pub(crate) fn special_token_bytes(spelling: &str) -> Vec<u8> {
    [&[TokTrie::SPECIAL_TOKEN_MARKER], spelling.as_bytes()].concat()
}

/// The vocabulary in the form that llguidance needs.
struct TrieTokenizer(TokTrie);

impl TokenizerEnv for TrieTokenizer {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, text: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(text)
    }

    /// With `false`, llguidance forces no tokens, so the model chooses how fixed text is tokenized.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// Compiles grammars for one model. It holds the token trie of the model's vocabulary.
pub struct GrammarCompiler {
    factory: ParserFactory,
    /// The end-of-sequence id that llguidance sees. It is past the vocabulary, and stands for every stop token.
    eos_id: u32,
}

impl GrammarCompiler {
    /// `token_bytes` has the bytes that each token adds to a reply. A token that adds none is never allowed.
    pub fn new(mut token_bytes: Vec<Vec<u8>>) -> Result<Self> {
        let eos_id = token_bytes.len() as u32;
        // llguidance reserves this byte, which never occurs in UTF-8, to mark special tokens.
        for bytes in &mut token_bytes {
            let is_marker = || MARKERS.iter().any(|marker| *bytes == special_token_bytes(marker));
            if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) && !is_marker() {
                bytes.clear();
            }
        }
        token_bytes.push(special_token_bytes("<end>"));
        let factory = catch_unwind(|| {
            let tokens: TokEnv =
                Arc::new(TrieTokenizer(TokTrie::from(&TokRxInfo::new(eos_id + 1, eos_id), &token_bytes)));
            ParserFactory::new_simple(&tokens)
        });
        let mut factory = factory.map_err(|_| {
            error!(Model, "this vocabulary cannot follow a grammar; drop the schema and the tools").public()
        })?;
        let limits = factory.quiet().limits_mut();
        // Otherwise errors would quote the reply.
        limits.verbose_errors = false;
        limits.initial_lexer_fuel = INITIAL_FUEL;
        limits.step_lexer_fuel = MASK_FUEL;
        // These limits would abort a reply midway. They are not needed, because the size of a grammar is limited while
        // it is written, and a matcher rebuilds its lexer when that grows too large.
        limits.max_items_in_row = usize::MAX;
        limits.step_max_items = usize::MAX / 2;
        limits.max_lexer_states = usize::MAX;
        // Precomputing would scan the vocabulary for every large lexeme, though a reply reaches only a few of them.
        limits.precompute_large_lexemes = false;
        Ok(Self { factory, eos_id })
    }

    /// Compiles the constraints of a reply. If they cannot be enforced, the error names the schema and the keyword at
    /// fault.
    pub fn compile(&self, constraints: &ReplyConstraints, stop_ids: &[u32]) -> Result<GrammarMatcher> {
        let tools = constraints.call_format.iter().flat_map(|format| format.tools.iter());
        let schemas = tools.map(|(_, tool)| &tool.0).chain(constraints.schema);
        let values = schemas.flat_map(schema::all_within);
        let (count, has_user_rules) = values.fold((0, constraints.grammar.is_some()), |(count, found), value| {
            (count + 1, found || value.get(GRAMMAR_KEYWORD).is_some())
        });
        compile_thread::run(count, || self.compile_on_this_thread(constraints, stop_ids, has_user_rules))
    }

    fn compile_on_this_thread(
        &self,
        constraints: &ReplyConstraints,
        stop_ids: &[u32],
        has_user_rules: bool,
    ) -> Result<GrammarMatcher> {
        let compiles = |schema| self.compile_alone(schema, Notation::Arguments).is_ok();
        let mut relaxer = SchemaRelaxer::new(&compiles);
        // Lenient schemas are tried as they are, then without the parts that fail, and then with only their type.
        let attempts: [Relax; 3] =
            [&mut |schema| schema, &mut |schema| relaxer.relax_schema(schema), &mut relax::keep_only_type];
        let mut previous_grammar = String::new();
        let mut failure = SchemaFault::from("");
        for relax_schema in attempts {
            check_cancelled()?;
            let mut schemas = Schemas::new(relax_schema);
            let grammar = match constraints.write(&mut schemas) {
                Err(_) if schemas.has_lenient_failure => continue,
                Ok(grammar) if grammar == previous_grammar => continue,
                grammar => grammar?,
            };
            match self.create_matcher(&grammar, stop_ids, has_user_rules) {
                Ok(matcher) => return Ok(matcher.with_warning(schemas.unenforced.warning())),
                Err(cause) => failure = cause,
            }
            previous_grammar = grammar;
            // If a strict schema fails on its own, relaxing the others cannot help, and the error can name it.
            for strict in schemas.strict {
                let notation = if strict.is_answer { Notation::Answer } else { Notation::Arguments };
                let field = if strict.is_answer { Field::Schema } else { Field::Tools };
                self.compile_alone(strict.schema, notation)
                    .map_err(|cause| schema::refusal(&strict.label, &cause).about(field))?;
            }
        }
        Err(match constraints.schema {
            _ if constraints.grammar.is_some() => schema::refusal("the grammar", &failure).about(Field::Grammar),
            Some(_) => schema::refusal("the schema", &failure).about(Field::Schema),
            None => schema::refusal("the list of `tools`", &failure).about(Field::Tools),
        })
    }

    /// Checks that one prepared schema compiles on its own.
    fn compile_alone(&self, schema: Value, notation: Notation) -> Result<(), SchemaFault> {
        check_cancelled().map_err(|cause| cause.to_string())?;
        check::check(&schema)?;
        let mut writer = LarkWriter::default();
        let rule = value::write(&mut writer, schema, notation)?;
        self.create_matcher(&writer.finish(&rule), &[], false).map(drop)
    }

    fn create_matcher(
        &self,
        grammar: &str,
        stop_ids: &[u32],
        has_user_rules: bool,
    ) -> Result<GrammarMatcher, SchemaFault> {
        let create = || {
            check_cancelled()?;
            let text = GrammarInit::Serialized(TopLevelGrammar::from_lark(grammar.into()));
            let (mut rules, lexer) =
                text.to_internal(Some(self.factory.tok_env().clone()), self.factory.limits().clone())?;
            if rules.num_symbols() > MAX_SYMBOLS {
                rules = rules.optimize();
            }
            check_cancelled()?;
            if rules.num_symbols() > MAX_SYMBOLS {
                return Ok(None);
            }
            let mut limits = self.factory.limits().clone();
            if has_user_rules {
                limits.step_max_items = MAX_USER_ITEMS;
            }
            let init = GrammarInit::Internal(rules, lexer);
            self.factory
                .create_parser_from_init_ext(init, Logger::new(0, 0), InferenceCapabilities::default(), limits)
                .map(Some)
        };
        let parser = catch_unwind(AssertUnwindSafe(create)).map_err(|cause| describe(&cause))?;
        GrammarMatcher::new(parser.ok_or(TOO_LARGE)?, self.eos_id, stop_ids)
    }
}

/// Rewords an error of llguidance for a user. Its errors are only text, so they are told apart by their wording.
fn describe(cause: &impl std::fmt::Display) -> SchemaFault {
    match cause.to_string() {
        text if text.starts_with("panic: ") => "a keyword in it has a value that cannot be read".into(),
        text if text.contains("too big (limit") || text.starts_with("fuel exhausted") => TOO_LARGE.into(),
        text if text.starts_with("lexer error") => "`pattern`: it takes too much work for one token".into(),
        text if text.contains("NoExtension") => "no text matches it".into(),
        text if text.contains("Too many items") => "it is so ambiguous that one token takes too much work".into(),
        text => SchemaFault::Foreign(brief(&text)),
    }
}

#[cfg(test)]
mod tests;
