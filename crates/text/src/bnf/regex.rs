//! Reads a regular expression as a part of a grammar.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look, Repetition};

use super::Expr;
use crate::{quoting::quoted, schema::in_rust_syntax};

/// A class such as `\pL` takes a thousand times the memory of its text.
const MAX_PATTERN_BYTES: usize = 16 << 10;

/// Reads a regular expression that all of a text must match. An error completes the sentence "the grammar ...".
pub(super) fn parse(pattern: &str) -> Result<Expr, String> {
    convert(&read(pattern)?, true, true)
}

/// Reads a terminal of Lark. There, a lazy repetition ends the terminal as soon as it can.
pub(super) fn parse_terminal(pattern: &str) -> Result<Expr, String> {
    let parsed = read(pattern)?;
    let parsed = without_last_lazy(&parsed).unwrap_or(parsed);
    if has_lazy(&parsed) {
        return Err(r#"has a lazy repetition that cannot be enforced; use a negated class, as in /"[^"]*"/"#.into());
    }
    convert(&parsed, true, true)
}

fn read(pattern: &str) -> Result<Hir, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err("has a regular expression over the limit of 16 KiB; shorten it".into());
    }
    regex_syntax::parse(&in_rust_syntax(pattern)).map_err(|cause| {
        // The lines before the last quote the pattern as it was rewritten.
        let cause = cause.to_string();
        let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("has the regular expression `{}`, which cannot be read ({cause}); correct it", quoted(pattern))
    })
}

/// Rewrites an ending such as `.*?"` as `[^"]*"`.
fn without_last_lazy(pattern: &Hir) -> Option<Hir> {
    let HirKind::Concat(parts) = pattern.kind() else { return None };
    let [start @ .., repeated, last] = &parts[..] else { return None };
    let (HirKind::Repetition(lazy @ Repetition { max: None, greedy: false, .. }), HirKind::Literal(end)) =
        (repeated.kind(), last.kind())
    else {
        return None;
    };
    let HirKind::Class(Class::Unicode(mut class)) = lazy.sub.kind().clone() else { return None };
    let end: char = str::from_utf8(&end.0).ok()?.parse().ok()?;
    class.difference(&ClassUnicode::new([ClassUnicodeRange::new(end, end)]));
    let required = Repetition { max: Some(lazy.min), greedy: true, ..lazy.clone() };
    let more = Repetition { min: 0, max: None, greedy: true, sub: Hir::class(Class::Unicode(class)).into() };
    Some(Hir::concat([start, &[Hir::repetition(required), Hir::repetition(more), last.clone()]].concat()))
}

fn has_lazy(part: &Hir) -> bool {
    matches!(part.kind(), HirKind::Repetition(Repetition { greedy: false, min, max, .. }) if *max != Some(*min))
        || part.kind().subs().iter().any(has_lazy)
}

/// All of the text must match anyway, so `^` at the start and `$` at the end add nothing.
fn convert(part: &Hir, is_first: bool, is_last: bool) -> Result<Expr, String> {
    Ok(match part.kind() {
        HirKind::Empty => Expr::Literal(String::new()),
        HirKind::Look(Look::Start | Look::StartLF) if is_first => Expr::Literal(String::new()),
        HirKind::Look(Look::End | Look::EndLF) if is_last => Expr::Literal(String::new()),
        HirKind::Look(_) => {
            return Err("has an anchor or a word boundary inside a regular expression; remove it".into());
        }
        HirKind::Literal(literal) => Expr::Literal(String::from_utf8_lossy(&literal.0).into_owned()),
        HirKind::Class(Class::Unicode(class)) => Expr::Class(class.clone()),
        HirKind::Class(Class::Bytes(class)) => {
            Expr::Class(class.to_unicode_class().unwrap_or_else(ClassUnicode::empty))
        }
        HirKind::Capture(group) => convert(&group.sub, is_first, is_last)?,
        HirKind::Repetition(repetition) => {
            convert(&repetition.sub, false, false)?.repeated(repetition.min, repetition.max)
        }
        HirKind::Concat(parts) => {
            let each = |(index, part)| convert(part, is_first && index == 0, is_last && index + 1 == parts.len());
            Expr::Sequence(parts.iter().enumerate().map(each).collect::<Result<_, _>>()?)
        }
        HirKind::Alternation(parts) => {
            Expr::Choice(parts.iter().map(|part| convert(part, is_first, is_last)).collect::<Result<_, _>>()?)
        }
    })
}

/// The regular expression of a terminal in Lark's `common` library.
pub(super) fn common_terminal(name: &str) -> Option<String> {
    if let Some(unsigned @ ("INT" | "FLOAT" | "NUMBER")) = name.strip_prefix("SIGNED_") {
        return Some(format!("[+-]?({})", common_terminal(unsigned)?));
    }
    let pattern = match name {
        "DIGIT" => r"\d",
        "HEXDIGIT" => "[[:xdigit:]]",
        "INT" => r"\d+",
        "DECIMAL" => r"\d+\.\d*|\.\d+",
        "FLOAT" => r"\d+[eE][+-]?\d+|(\d+\.\d*|\.\d+)([eE][+-]?\d+)?",
        "NUMBER" => r"(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?",
        "ESCAPED_STRING" => r#""(\\.|[^"\\\n])*""#,
        "LCASE_LETTER" => "[[:lower:]]",
        "UCASE_LETTER" => "[[:upper:]]",
        "LETTER" => "[[:alpha:]]",
        "WORD" => "[[:alpha:]]+",
        "CNAME" => r"[[:alpha:]_]\w*",
        "WS_INLINE" => "[[:blank:]]+",
        "WS" => r"[[:blank:]\f\r\n]+",
        "CR" => r"\r",
        "LF" => r"\n",
        "NEWLINE" => r"(\r?\n)+",
        "SH_COMMENT" => "#.*",
        "CPP_COMMENT" => "//.*",
        "C_COMMENT" => r"/\*([^*]|\*+[^*/])*\*+/",
        "SQL_COMMENT" => "--.*",
        _ => return None,
    };
    Some(pattern.into())
}
