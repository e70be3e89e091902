//! Ends a streaming answer at a stop string, or at a line with too little indentation.

use super::start_of_partial;

/// What in the text of an answer ends it.
#[derive(Clone, Default)]
pub struct StopRules {
    /// The stop strings.
    pub strings: Vec<String>,
    /// Whether the stop string that ends the answer stays in it.
    pub keeps_string: bool,
    /// Stop strings count only after this many tokens.
    pub min_tokens: usize,
    /// The answer ends at a line that starts with fewer spaces and tabs than this.
    pub min_indent: usize,
}

impl From<Vec<String>> for StopRules {
    fn from(strings: Vec<String>) -> Self {
        Self { strings, ..Self::default() }
    }
}

/// The last stage of the stream filter.
pub(super) struct StopMatcher {
    rules: StopRules,
    /// The tokens so far.
    tokens: usize,
    /// The text that may be the start of a stop string.
    held: String,
    /// The index of the stop string that has appeared.
    found: Option<usize>,
    /// The indentation of the current line, while it has had nothing else.
    indent: Option<usize>,
    is_outdented: bool,
}

impl StopMatcher {
    pub fn new(rules: StopRules) -> Self {
        Self { rules, tokens: 0, held: String::new(), found: None, indent: None, is_outdented: false }
    }

    /// Takes the answer's text from one token. Returns what of it is final, and comes before the end.
    pub fn push(&mut self, text: &str, is_last: bool) -> String {
        self.tokens += 1;
        let outdent = self.find_outdent(text);
        self.is_outdented = outdent.is_some();
        self.held += &text[..outdent.unwrap_or(text.len())];

        let held = &self.held;
        // The stop that is completed first wins, so the result does not depend on where tokens end.
        let strings = (0..).zip(&self.rules.strings).filter(|_| self.tokens > self.rules.min_tokens);
        let found =
            strings.filter_map(|(index, stop)| held.find(stop).map(|start| (start + stop.len(), start, index))).min();
        self.found = found.map(|(.., index)| index);
        let final_len = match found {
            Some((end, ..)) if self.rules.keeps_string => end,
            Some((_, start, _)) => start,
            None if is_last || self.is_outdented => held.len(),
            None => self.rules.strings.iter().map(|stop| start_of_partial(held, stop)).min().unwrap_or(held.len()),
        };
        self.held.drain(..final_len).collect()
    }

    /// The offset of the first character that follows too little indentation.
    fn find_outdent(&mut self, text: &str) -> Option<usize> {
        for (at, character) in text.char_indices() {
            self.indent = match (self.indent, character) {
                (Some(indent), ' ' | '\t') => Some(indent + 1),
                (Some(indent), _) if indent < self.rules.min_indent => return Some(at),
                (_, '\n') => Some(0),
                _ => None,
            };
        }
        None
    }

    /// Records that the stop string with this index has appeared, unless another already has.
    pub fn stop_at(&mut self, index: usize) {
        self.found.get_or_insert(index);
    }

    pub fn stop_string(&self) -> Option<&str> {
        self.found.map(|index| &*self.rules.strings[index])
    }

    pub fn has_stopped(&self) -> bool {
        self.found.is_some() || self.is_outdented
    }
}
