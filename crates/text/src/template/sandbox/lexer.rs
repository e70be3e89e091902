//! Splits a template into tags, and each tag into tokens. It only finds boundaries, and leaves errors to MiniJinja.

use std::ops::Range;

use minijinja::Error;

use crate::template::limits::exceeded;

/// The most tokens in a template. The longest published ones have about 5,000.
pub(super) const MAX_TOKENS: usize = 1 << 15;

/// The most tokens in one tag. Compiling a tag can take quadratic time.
pub(super) const MAX_TAG_TOKENS: usize = 1 << 11;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenKind {
    Name,
    Number,
    String,
    /// An operator, a bracket or any other character.
    Sign,
}

pub(super) struct Token {
    pub kind: TokenKind,
    pub span: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TagKind {
    /// `{{ ... }}`
    Output,
    /// `{% ... %}`
    Statement,
    /// `{# ... #}`
    Comment,
    /// Everything from `{% raw %}` to `{% endraw %}`.
    Raw,
}

pub(super) struct Tag {
    pub kind: TagKind,
    /// Where its opening delimiter is in the source.
    pub start: usize,
    /// The whitespace control after that delimiter: `-`, `+` or nothing.
    pub control: &'static str,
    pub tokens: Vec<Token>,
    /// An upper bound on the literal text that is written between the tag before and the end of this one.
    pub text_bytes: usize,
}

pub(super) struct Lexed {
    pub tags: Vec<Tag>,
    /// Delimiters and runs of literal text count too.
    pub token_count: usize,
    /// Whether the source ends inside a tag, which is then not in `tags`.
    pub is_cut_short: bool,
}

pub(super) fn lex(source: &str) -> Result<Lexed, Error> {
    let mut lexer = Lexer { source, at: 0, token_count: 0, trims_next_text: false };
    let mut tags = Vec::new();
    while let Some((start, kind)) = lexer.find_tag() {
        let Some(tag) = lexer.tag(start, kind)? else {
            return Ok(Lexed { tags, token_count: lexer.token_count, is_cut_short: true });
        };
        // A tag with neither needs no check, and does not count towards the limit.
        if tag.text_bytes > 0 || matches!(tag.kind, TagKind::Output | TagKind::Statement) {
            tags.push(tag);
        }
    }
    Ok(Lexed { tags, token_count: lexer.token_count, is_cut_short: false })
}

struct Lexer<'source> {
    source: &'source str,
    at: usize,
    token_count: usize,
    /// Whether the last tag ended in `-`.
    trims_next_text: bool,
}

impl<'source> Lexer<'source> {
    fn rest(&self) -> &'source str {
        &self.source[self.at..]
    }

    fn find_tag(&self) -> Option<(usize, TagKind)> {
        self.rest().as_bytes().windows(2).enumerate().find_map(|(offset, pair)| {
            let kind = match pair {
                b"{{" => TagKind::Output,
                b"{%" => TagKind::Statement,
                b"{#" => TagKind::Comment,
                _ => return None,
            };
            Some((self.at + offset, kind))
        })
    }

    /// Reads the text up to `start`, and the tag there. Returns `None` if the tag is never closed.
    fn tag(&mut self, start: usize, kind: TagKind) -> Result<Option<Tag>, Error> {
        let control = control_of(&self.source[start + 2..]);
        let mut text = &self.source[self.at..start];
        if std::mem::take(&mut self.trims_next_text) {
            text = text.trim_start();
        }
        if control == "-" {
            text = text.trim_end();
        }
        self.at = start + 2 + control.len();

        let mut tag = Tag { kind, start, control, tokens: Vec::new(), text_bytes: text.len() };
        let is_closed = match (kind, after_keyword(self.rest(), "raw")) {
            (TagKind::Comment, _) => self.comment(),
            (TagKind::Statement, Some(content)) => self.raw_block(content, &mut tag),
            _ => self.tokens(&mut tag)?,
        };
        if tag.text_bytes > 0 {
            self.count_token(0)?;
        }
        Ok(is_closed.then_some(tag))
    }

    fn comment(&mut self) -> bool {
        let Some((body, _)) = self.rest().split_once("#}") else { return false };
        self.trims_next_text = body.ends_with('-');
        self.at += body.len() + 2;
        true
    }

    /// `content` is the source after `{% raw %}`.
    fn raw_block(&mut self, content: &str, tag: &mut Tag) -> bool {
        for (len, _) in content.match_indices("{%") {
            let inside = &content[len + 2..];
            if let Some(rest) = after_keyword(&inside[control_of(inside).len()..], "endraw") {
                tag.kind = TagKind::Raw;
                tag.text_bytes += len;
                self.at = self.source.len() - rest.len();
                return true;
            }
        }
        false
    }

    /// Reads a tag's tokens and its closing delimiter, and returns whether it has one.
    fn tokens(&mut self, tag: &mut Tag) -> Result<bool, Error> {
        let delimiter = if tag.kind == TagKind::Output { "}}" } else { "%}" };
        let mut open_brackets = 0;
        self.count_token(1)?;
        loop {
            self.at = self.source.len() - self.rest().trim_ascii_start().len();
            let rest = self.rest();
            let Some(first) = rest.chars().next() else { return Ok(false) };
            self.count_token(tag.tokens.len() + 2)?;

            let control = control_of(rest);
            if open_brackets == 0 && rest[control.len()..].starts_with(delimiter) {
                self.trims_next_text = control == "-";
                self.at += control.len() + delimiter.len();
                return Ok(true);
            }
            let (kind, len) = match first {
                '\'' | '"' => (TokenKind::String, string_len(rest)),
                '0'..='9' => (TokenKind::Number, number_len(rest, self.source[..self.at].ends_with('.'))),
                _ if is_in_name(first) => (TokenKind::Name, prefix_len(rest, is_in_name)),
                _ if matches!(rest.get(..2), Some("**" | "//" | "==" | "!=" | "<=" | ">=")) => (TokenKind::Sign, 2),
                _ => (TokenKind::Sign, 1),
            };
            match first {
                '(' | '[' | '{' => open_brackets += 1,
                ')' | ']' | '}' => open_brackets -= 1,
                _ => {}
            }
            tag.tokens.push(Token { kind, span: self.at..self.at + len });
            self.at += len;
        }
    }

    /// Counts a token that is at this position in its tag.
    fn count_token(&mut self, position: usize) -> Result<(), Error> {
        self.token_count += 1;
        if self.token_count > MAX_TOKENS || position > MAX_TAG_TOKENS {
            return Err(exceeded(&format!(
                "is over the limit of {MAX_TOKENS} words and signs, or {MAX_TAG_TOKENS} in a tag"
            )));
        }
        Ok(())
    }
}

fn control_of(text: &str) -> &'static str {
    ["-", "+"].into_iter().find(|control| text.starts_with(control)).unwrap_or_default()
}

/// If the text is the inside of a statement that holds only `keyword`, returns what follows the statement.
fn after_keyword<'source>(text: &'source str, keyword: &str) -> Option<&'source str> {
    let rest = text.trim_ascii_start().strip_prefix(keyword)?.trim_ascii_start();
    rest[control_of(rest).len()..].strip_prefix("%}")
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_' || !character.is_ascii()
}

fn prefix_len(text: &str, belongs: impl Fn(char) -> bool) -> usize {
    text.len() - text.trim_start_matches(belongs).len()
}

/// The length of the string literal that starts the text, or of all the text if the literal is never closed.
fn string_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    bytes.len().min(at + 1)
}

/// The length of the number that starts the text. An index, as in `rows.0.1`, has no fraction.
fn number_len(text: &str, is_index: bool) -> usize {
    let digits_end = |start: usize| start + prefix_len(&text[start..], |it| it.is_ascii_digit() || it == '_');
    match text.get(..2) {
        Some("0x" | "0X") => return 2 + prefix_len(&text[2..], |it| it.is_ascii_hexdigit() || it == '_'),
        Some("0b" | "0B" | "0o" | "0O") => return digits_end(2),
        _ => {}
    }
    let mut end = digits_end(0);
    if !is_index && let Some(fraction) = text[end..].strip_prefix('.') {
        let is_exponent = matches!(fraction.as_bytes(), [b'e' | b'E', b'+' | b'-' | b'0'..=b'9', ..]);
        let is_attribute = fraction.starts_with(|it: char| is_in_name(it) && !it.is_ascii_digit());
        if is_exponent || !is_attribute {
            end = digits_end(end + 1);
        }
    }
    if let Some(exponent) = text[end..].strip_prefix(['e', 'E']) {
        end = digits_end(end + 1 + control_of(exponent).len());
    }
    end
}
