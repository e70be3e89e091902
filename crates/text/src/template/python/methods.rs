//! The methods of Python's types that `minijinja-contrib` lacks, or has with another meaning or fewer arguments.

use minijinja::{
    Error, Value,
    value::{Kwargs, ValueKind, from_args},
};

use super::{MAX_WIDTH, invalid, sizes};

/// Calls a method, or returns `None` if it is not implemented here.
pub(super) fn call(value: &Value, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    Ok(match (value.as_str(), value.kind(), method) {
        (Some(text), ..) => return of_string(text, method, arguments),
        (_, ValueKind::Seq | ValueKind::Map, "copy") => Some(value.clone()),
        (_, ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            Some(value.try_iter()?.position(|item| item == *wanted).ok_or_else(|| invalid("not in the list"))?.into())
        }
        _ => None,
    })
}

fn of_string(text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    let parts = |split: Option<(&str, &str)>, otherwise: [&str; 3]| -> Result<Value, Error> {
        Ok(Value::from_iter(
            split.map_or(Ok(otherwise), |(before, after)| argument().map(|middle| [before, middle, after]))?,
        ))
    };
    Ok(Some(match method {
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => parts(text.split_once(argument()?), [text, "", ""])?,
        "rpartition" => parts(text.rsplit_once(argument()?), ["", "", text])?,
        "split" | "rsplit" => split(text, method == "rsplit", arguments)?,
        "find" | "rfind" | "index" | "rindex" | "startswith" | "endswith" => search(text, method, arguments)?,
        "title" => {
            let words = text.split_inclusive(|character: char| !character.is_alphabetic());
            let words = words.map(|word| word.split_at(word.ceil_char_boundary(1)));
            words.map(|(first, rest)| first.to_uppercase() + &rest.to_lowercase()).collect::<String>().into()
        }
        "casefold" => text.to_uppercase().to_lowercase().into(),
        "swapcase" => {
            let swap = |it: char| {
                if it.is_uppercase() { it.to_lowercase().to_string() } else { it.to_uppercase().to_string() }
            };
            text.chars().map(swap).collect::<String>().into()
        }
        "ljust" | "rjust" | "center" => {
            let (width, fill): (usize, Option<&str>) = from_args(arguments)?;
            pad(text, method, width, fill.unwrap_or(" "))?.into()
        }
        "zfill" => {
            let (width,): (usize,) = from_args(arguments)?;
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            (sign.to_owned() + &pad(digits, "rjust", width.saturating_sub(sign.len()), "0")?).into()
        }
        _ => return Ok(None),
    }))
}

pub(super) fn pad(text: &str, method: &str, width: usize, fill: &str) -> Result<String, Error> {
    if width > MAX_WIDTH || fill.chars().count() != 1 {
        return Err(invalid(format!("{method} takes a width of up to {MAX_WIDTH}, and one character")));
    }
    let missing = width.saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    Ok([&fill.repeat(before), text, &fill.repeat(missing - before)].concat())
}

fn split(text: &str, backwards: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, limit, options): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let separator = options.get::<Option<&str>>("sep")?.or(separator);
    let limit = options.get::<Option<i64>>("maxsplit")?.or(limit).and_then(|limit| usize::try_from(limit).ok());
    options.assert_all_used()?;
    let mut rest = text;
    let mut pieces = Vec::new();
    loop {
        let cut = match (separator, backwards) {
            (Some(""), _) => return Err(invalid("empty separator")),
            (Some(separator), false) => rest.split_once(separator),
            (Some(separator), true) => rest.rsplit_once(separator).map(|(rest, piece)| (piece, rest)),
            (None, false) => {
                rest = rest.trim_start();
                rest.split_once(char::is_whitespace)
            }
            (None, true) => {
                rest = rest.trim_end();
                rest.rsplit_once(char::is_whitespace).map(|(rest, piece)| (piece, rest))
            }
        };
        let Some((piece, after)) = cut.filter(|_| Some(pieces.len()) != limit) else { break };
        sizes::check(pieces.len() * sizes::ITEM_BYTES)?;
        pieces.push(piece);
        rest = after;
    }
    pieces.extend(Some(rest).filter(|rest| separator.is_some() || !rest.is_empty()));
    if backwards {
        pieces.reverse();
    }
    Ok(pieces.into_iter().collect())
}

/// `find`, `index`, `startswith` and their kin. Their optional start and end count characters, as in a slice.
fn search(text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<isize>, Option<isize>) = from_args(arguments)?;
    let byte = |place: isize| match usize::try_from(place) {
        Ok(place) => text.char_indices().nth(place).map_or(text.len(), |(at, _)| at),
        Err(_) => text.char_indices().nth_back(place.unsigned_abs() - 1).map_or(0, |(at, _)| at),
    };
    let start = start.map_or(0, byte);
    let part = text.get(start..end.map_or(text.len(), byte)).unwrap_or_default();
    let not_text = || invalid(format!("{method} takes a string"));
    if method.ends_with("with") {
        let forms = if wanted.kind() == ValueKind::Seq { wanted.try_iter()?.collect() } else { vec![wanted.clone()] };
        let forms: Vec<&str> = forms.iter().map(Value::as_str).collect::<Option<_>>().ok_or_else(not_text)?;
        return Ok(forms
            .iter()
            .any(|form| if method == "endswith" { part.ends_with(form) } else { part.starts_with(form) })
            .into());
    }
    let wanted = wanted.as_str().ok_or_else(not_text)?;
    match if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) } {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if method.ends_with("find") => Ok((-1).into()),
        None => Err(invalid("substring not found")),
    }
}
