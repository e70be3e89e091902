//! Holds a reply to a JSON Schema or to a call syntax, by masking the tokens that llguidance rules out.

mod lark;
mod loosen;
mod schema;
mod terse;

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
use tokenmill_core::{Result, error};

pub(crate) use lark::Shape;
use loosen::Loosener;
pub(crate) use schema::{tidy, visit};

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
        // Otherwise errors would quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, end })
    }

    /// Refuses a shape that cannot be enforced, naming the schema at fault and its keyword.
    pub fn guide(&self, shape: &Shape, stop_ids: &[u32]) -> Result<Guide> {
        let compile = || {
            let guide = |grammar: TopLevelGrammar| {
                let parser = catch_unwind(AssertUnwindSafe(|| self.factory.create_parser(grammar)));
                let mut matcher = Matcher::new(parser);
                let allowed = matcher.compute_mask_or_eos().map_err(|cause| brief(&cause))?;
                Ok::<_, String>(Guide { matcher, allowed, end: self.end, stop_ids: stop_ids.to_vec() })
            };
            let compiles = |schema| guide(TopLevelGrammar::from_json_schema(schema)).is_ok();
            let mut loosener = Loosener::new(&compiles);
            // Lenient schemas are tried as they are, then without the parts that fail, and then in outline.
            let attempts: [lark::Loosen; 3] =
                [&mut |schema| schema, &mut |schema| loosener.loosen(schema), &mut loosen::outline];
            let (mut tried, mut whole) = (String::new(), String::new());
            for loosen in attempts {
                let (grammar, schemas) = shape.write(loosen)?;
                if grammar == tried {
                    continue;
                }
                match guide(TopLevelGrammar::from_lark(grammar.clone())) {
                    Ok(guide) => return Ok(guide),
                    Err(cause) => (tried, whole) = (grammar, cause),
                }
                let strict = schemas.into_iter().filter(|(_, schema)| schema["x-guidance"]["lenient"] == false);
                for (place, schema) in strict {
                    guide(TopLevelGrammar::from_json_schema(schema))
                        .map_err(|cause| schema::refusal(&place, &cause))?;
                }
            }
            Err(schema::refusal(if shape.schema.is_some() { "the schema" } else { "the list of `tools`" }, &whole))
        };
        thread::scope(|scope| match thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile) {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(cause) => Err(error!(Runtime, "cannot start a thread to compile the schema: {cause}")),
        })
    }
}

/// The start of a message, on one line.
fn brief(cause: &impl std::fmt::Display) -> String {
    let text = cause.to_string();
    let text = text.split("<backtrace>").next().unwrap_or_default();
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(300).collect()
}

/// Follows one reply through its grammar.
#[cfg_attr(fuzzing, derive(Clone))]
pub(crate) struct Guide {
    matcher: Matcher,
    allowed: SimpleVob,
    end: u32,
    stop_ids: Vec<u32>,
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

    /// Takes a token that was allowed and is not a stop token. Returns whether the reply is now complete.
    pub fn accept(&mut self, id: u32) -> Result<bool> {
        let next = self.matcher.consume_token(id).and_then(|()| self.matcher.compute_mask_or_eos());
        self.allowed = next.map_err(|cause| schema::refusal("the schema", &brief(&cause)))?;
        Ok(self.allowed.first_bit_set() == Some(self.end as usize))
    }
}

#[cfg(test)]
mod tests;
