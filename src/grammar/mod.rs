//! Holds a reply to a JSON Schema or to a call syntax, by masking the tokens that llguidance rules out.

mod calls;
mod escapes;
mod lark;
mod loosen;
mod members;
mod normal;
mod number;
mod schema;
mod shape;
mod string;
mod value;

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    thread,
};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    panic_utils::catch_unwind,
    toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use serde_json::Value;
use tokenmill_core::{Result, error};

use lark::Writer;
use loosen::Loosener;
use schema::{Loosen, Schemas};
pub(crate) use schema::{read_wrapped, tidy, visit};
pub(crate) use shape::Shape;
use value::Notation;

/// llguidance follows references by recursion. This much stack takes the longest chain that a schema may have.
const STACK_BYTES: usize = 256 << 20;

struct Tokens(TokTrie);

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, text: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(text)
    }

    /// The model, not the grammar, then chooses how fixed text is cut into tokens.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// One model's tokens, in the form that grammars need.
pub(crate) struct Grammars {
    factory: ParserFactory,
    /// An id past the vocabulary, which stands for every stop token.
    end: u32,
}

impl Grammars {
    /// `words` has the bytes that each token adds to a reply. One that adds none is never allowed.
    pub fn new(mut words: Vec<Vec<u8>>) -> Result<Self> {
        let end = words.len() as u32;
        // llguidance keeps this byte, which UTF-8 never has, for its own marks.
        words.iter_mut().filter(|word| word.contains(&TokTrie::SPECIAL_TOKEN_MARKER)).for_each(Vec::clear);
        words.push([&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<end>"[..]].concat());
        let factory = catch_unwind(|| {
            let tokens: TokEnv = Arc::new(Tokens(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
            ParserFactory::new_simple(&tokens)
        });
        let mut factory =
            factory.map_err(|cause| error!(Model, "this vocabulary cannot follow a grammar: {}", brief(&cause)))?;
        let limits = factory.quiet().limits_mut();
        // Otherwise errors would quote the reply.
        limits.verbose_errors = false;
        // The defaults are for keys that come in one order and one spelling.
        limits.max_items_in_row *= 8;
        limits.step_max_items *= 8;
        limits.initial_lexer_fuel *= 8;
        limits.step_lexer_fuel *= 8;
        Ok(Self { factory, end })
    }

    /// Refuses a shape that cannot be enforced, naming the schema at fault and its keyword.
    pub fn guide(&self, shape: &Shape, stop_ids: &[u32]) -> Result<Guide> {
        let compile = || self.compile(shape, stop_ids);
        thread::scope(|scope| match thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile) {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(cause) => Err(error!(Runtime, "cannot start a thread to compile the schema: {cause}")),
        })
    }

    fn compile(&self, shape: &Shape, stop_ids: &[u32]) -> Result<Guide> {
        let compiles = |schema| self.try_alone(schema, Notation::Arguments).is_ok();
        let mut loosener = Loosener::new(&compiles);
        // Lenient schemas are tried as they are, then without the parts that fail, and then in outline.
        let attempts: [Loosen; 3] = [&mut |schema| schema, &mut |schema| loosener.loosen(schema), &mut loosen::outline];
        let mut tried = Vec::new();
        let mut failure = String::new();
        for loosen in attempts {
            let mut schemas = Schemas::new(loosen);
            let grammars = match shape.write(&mut schemas) {
                Err(_) if schemas.has_lenient_failure => continue,
                Ok(grammars) if grammars == tried => continue,
                grammars => grammars?,
            };
            match self.start(&grammars, stop_ids) {
                Ok(guide) => return Ok(guide),
                Err(cause) => failure = cause,
            }
            tried = grammars;
            for strict in schemas.strict {
                let notation = if strict.is_answer { Notation::Answer } else { Notation::Arguments };
                self.try_alone(strict.schema, notation).map_err(|cause| schema::refusal(&strict.place, &cause))?;
            }
        }
        Err(schema::refusal(if shape.schema.is_some() { "the schema" } else { "the list of `tools`" }, &failure))
    }

    /// Compiles a prepared schema, to see whether it can be.
    fn try_alone(&self, schema: Value, notation: Notation) -> Result<(), String> {
        schema::check(&schema)?;
        let mut writer = Writer::default();
        let rule = value::write(&mut writer, schema, notation)?;
        self.start(&writer.finish(&rule), &[]).map(drop)
    }

    fn start(&self, grammars: &[String], stop_ids: &[u32]) -> Result<Guide, String> {
        let matcher = |grammar: &String| {
            let grammar = TopLevelGrammar::from_lark(grammar.clone());
            Matcher::new(catch_unwind(AssertUnwindSafe(|| self.factory.create_parser(grammar))))
        };
        let mut matchers = Vec::from_iter(grammars.iter().map(matcher));
        let allowed = allowed_by_all(&mut matchers)?;
        Ok(Guide { matchers, allowed, end: self.end, stop_ids: stop_ids.to_vec() })
    }
}

fn allowed_by_all(matchers: &mut [Matcher]) -> Result<SimpleVob, String> {
    let mut masks = matchers.iter_mut().map(|matcher| matcher.compute_mask_or_eos().map_err(|cause| brief(&cause)));
    let mut allowed = masks.next().transpose()?.unwrap_or_default();
    for mask in masks {
        allowed.and(&mask?);
    }
    Ok(allowed)
}

/// The start of a message, on one line.
fn brief(cause: &impl std::fmt::Display) -> String {
    let text = cause.to_string();
    let text = text.split("<backtrace>").next().unwrap_or_default();
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(300).collect()
}

/// Follows one reply through its grammar.
pub(crate) struct Guide {
    /// There are several if an object has more keys than one grammar can keep track of.
    matchers: Vec<Matcher>,
    allowed: SimpleVob,
    end: u32,
    stop_ids: Vec<u32>,
}

/// A clone has a lexer of its own. One that was shared would count the states of every reply against its limit.
impl Clone for Guide {
    fn clone(&self) -> Self {
        Self {
            matchers: self.matchers.iter().map(Matcher::deep_clone).collect(),
            allowed: self.allowed.clone(),
            end: self.end,
            stop_ids: self.stop_ids.clone(),
        }
    }
}

impl Guide {
    pub fn allows(&self, id: u32) -> bool {
        self.allowed.is_allowed(if self.stop_ids.contains(&id) { self.end } else { id })
    }

    /// Sets the logits of the tokens that may not come next to minus infinity.
    pub fn mask(&self, logits: &mut [f32]) {
        let stops: Vec<_> = self.stop_ids.iter().filter_map(|&id| Some((id, *logits.get(id as usize)?))).collect();
        for (logits, word) in logits.chunks_mut(32).zip(self.allowed.as_slice()).filter(|(_, word)| **word != u32::MAX)
        {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        for (id, logit) in stops {
            logits[id as usize] = if self.allows(id) { logit } else { f32::NEG_INFINITY };
        }
    }

    /// Takes a token that was allowed. Returns whether the reply is now complete.
    pub fn accept(&mut self, id: u32) -> Result<bool> {
        // A stop token has no text. One that a stop string spells does not end a thought, and so may come here.
        if self.stop_ids.contains(&id) {
            return Ok(false);
        }
        let consumed = self.matchers.iter_mut().try_for_each(|matcher| matcher.consume_token(id));
        let allowed = consumed.map_err(|cause| brief(&cause)).and_then(|()| allowed_by_all(&mut self.matchers));
        self.allowed = allowed.map_err(|cause| schema::refusal("the schema", &cause))?;
        Ok(self.allowed.first_bit_set() == Some(self.end as usize))
    }
}

#[cfg(test)]
mod tests;
