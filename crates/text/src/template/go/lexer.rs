//! Cuts a Go template into text and actions, and each action into tokens.

use super::Outcome;

const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A keyword, a function, a number, `.`, or a variable or field with the fields that follow it, such as `$tool.Name`.
    Word(&'a str),
    Text(String),
    /// `:=`
    Declare,
    Assign,
    Comma,
    Pipe,
    Open,
    /// A closing parenthesis, and the fields that follow it.
    Close(&'a str),
}

pub(super) enum Piece<'a> {
    Text(&'a str),
    Action(Vec<Token<'a>>),
}

/// Comments are dropped, and so is the white space that `{{-` and `-}}` trim.
pub(super) fn lex(mut rest: &str) -> Outcome<Vec<Piece<'_>>> {
    let mut pieces = Vec::new();
    while let Some((mut text, action)) = rest.split_once("{{") {
        rest = action;
        if let Some(trimmed) = rest.strip_prefix('-').and_then(|rest| rest.strip_prefix(SPACE)) {
            text = text.trim_end_matches(SPACE);
            rest = trimmed;
        }
        pieces.push(Piece::Text(text));
        if let Some(comment) = rest.strip_prefix("/*") {
            rest = comment.split_once("*/").ok_or("has a comment without an end")?.1;
        }
        let tokens = action_tokens(&mut rest)?;
        pieces.extend((!tokens.is_empty()).then_some(Piece::Action(tokens)));
    }
    pieces.push(Piece::Text(rest));
    Ok(pieces)
}

/// Reads up to the end of an action, and past it.
fn action_tokens<'a>(rest: &mut &'a str) -> Outcome<Vec<Token<'a>>> {
    let mut tokens = Vec::new();
    loop {
        *rest = rest.trim_start_matches(SPACE);
        if let Some(after) = rest.strip_prefix("-}}") {
            *rest = after.trim_start_matches(SPACE);
            return Ok(tokens);
        }
        if let Some(after) = rest.strip_prefix("}}") {
            *rest = after;
            return Ok(tokens);
        }
        tokens.push(token(rest)?);
    }
}

fn token<'a>(rest: &mut &'a str) -> Outcome<Token<'a>> {
    let whole = *rest;
    let mut characters = whole.chars();
    let first = characters.next().ok_or("has an action without its `}}`")?;
    *rest = characters.as_str();
    Ok(match first {
        ':' if rest.starts_with('=') => {
            *rest = &rest[1..];
            Token::Declare
        }
        '=' => Token::Assign,
        ',' => Token::Comma,
        '|' => Token::Pipe,
        '(' => Token::Open,
        ')' => Token::Close(word(rest)),
        '"' => Token::Text(quoted_text(rest)?),
        '`' => {
            let (text, after) = rest.split_once('`').ok_or("has a string without an end")?;
            *rest = after;
            Token::Text(text.replace('\r', ""))
        }
        _ if first.is_alphanumeric() || "$._-+".contains(first) => {
            Token::Word(&whole[..first.len_utf8() + word(rest).len()])
        }
        _ => return Err(format!("has {first:?} in an action, which is not supported")),
    })
}

fn word<'a>(rest: &mut &'a str) -> &'a str {
    let len = rest.find(|next: char| !next.is_alphanumeric() && next != '_' && next != '.').unwrap_or(rest.len());
    let (word, after) = rest.split_at(len);
    *rest = after;
    word
}

/// Reads a string after its opening quote.
fn quoted_text(rest: &mut &str) -> Outcome<String> {
    let mut text = String::new();
    let mut characters = rest.chars();
    loop {
        match characters.next().ok_or("has a string without an end")? {
            '"' => break,
            '\\' => text.push(escaped(&mut characters).ok_or("has an escape in a string that is not supported")?),
            plain => text.push(plain),
        }
    }
    *rest = characters.as_str();
    Ok(text)
}

fn escaped(characters: &mut std::str::Chars) -> Option<char> {
    let kind = characters.next()?;
    let mut hexadecimal =
        |digits| char::from_u32(u32::from_str_radix(&characters.take(digits).collect::<String>(), 16).ok()?);
    match kind {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '"' | '\\' => Some(kind),
        'x' => hexadecimal(2).filter(char::is_ascii),
        'u' => hexadecimal(4),
        'U' => hexadecimal(8),
        _ => None,
    }
}
