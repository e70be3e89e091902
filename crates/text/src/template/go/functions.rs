//! The functions of Go's templates, and those that Ollama adds. `and` and `or` are the interpreter's, since they are lazy.

use std::cmp::Ordering;

use super::{Outcome, interpreter::Budget, value::Value};

pub(super) fn call(name: &str, arguments: &[Value], budget: &mut Budget) -> Outcome<Value> {
    let misused = || format!("calls `{name}` with arguments that it cannot take");
    let mut order = |a, b| compare(a, b, budget)?.ok_or_else(misused);
    let text = match (name, arguments) {
        ("not", [value]) => return Ok(Value::Bool(!value.is_true())),
        ("len", [value]) => return value.len().map(|len| Value::Int(len as i64)).ok_or_else(misused),
        ("eq", [first, others @ ..]) if !others.is_empty() => {
            let orders = others.iter().map(|other| order(first, other)).collect::<Outcome<Vec<_>>>()?;
            return Ok(Value::Bool(orders.contains(&Ordering::Equal)));
        }
        ("ne", [a, b]) => return Ok(Value::Bool(order(a, b)?.is_ne())),
        ("lt", [a, b]) => return Ok(Value::Bool(order(a, b)?.is_lt())),
        ("le", [a, b]) => return Ok(Value::Bool(order(a, b)?.is_le())),
        ("gt", [a, b]) => return Ok(Value::Bool(order(a, b)?.is_gt())),
        ("ge", [a, b]) => return Ok(Value::Bool(order(a, b)?.is_ge())),
        ("index", [whole, keys @ ..]) => return keys.iter().try_fold(whole.clone(), index).ok_or_else(misused),
        ("slice", [whole, bounds @ ..]) => {
            let part = slice(whole, bounds).ok_or_else(misused)?;
            let Value::Text(text) = &part else { return Ok(part) };
            return budget.spend(text.len()).map(|()| part);
        }
        ("print", _) => print(arguments, false, budget)?,
        ("println", _) => print(arguments, true, budget)? + "\n",
        ("printf", [Value::Text(format), values @ ..]) => printf(format, values, budget)?,
        ("json", [value]) => value.to_json(),
        ("toTypeScriptType", [property]) => typescript_type(property),
        ("currentDate", _) => date(0)?,
        ("yesterdayDate", _) => date(1)?,
        _ => return Err(format!("calls `{name}`, which is not supported with these arguments")),
    };
    budget.spend(text.len())?;
    Ok(text.as_str().into())
}

/// It is `None` for values that Go cannot compare.
fn compare(a: &Value, b: &Value, budget: &mut Budget) -> Outcome<Option<Ordering>> {
    Ok(match (a, b) {
        (Value::Int(a), Value::Int(b)) => Some(a.cmp(b)),
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        (Value::Text(a), Value::Text(b)) => {
            budget.spend(a.len().min(b.len()))?;
            Some(a.cmp(b))
        }
        (Value::Nil, Value::Nil) => Some(Ordering::Equal),
        (Value::Nil, _) => Some(Ordering::Less),
        (_, Value::Nil) => Some(Ordering::Greater),
        _ => None,
    })
}

fn position(value: &Value) -> Option<usize> {
    if let Value::Int(number) = *value { number.try_into().ok() } else { None }
}

fn index(whole: Value, key: &Value) -> Option<Value> {
    match (whole.plain(), key) {
        (Value::Map(_), Value::Text(key)) => whole.field(key).ok(),
        (Value::Text(text), _) => Some(Value::Int((*text.as_bytes().get(position(key)?)?).into())),
        _ => whole.items().get(position(key)?).cloned(),
    }
}

fn slice(whole: &Value, bounds: &[Value]) -> Option<Value> {
    let len = whole.len()?;
    let start = bounds.first().map_or(Some(0), position)?;
    let end = bounds.get(1).map_or(Some(len), position).filter(|&end| start <= end && end <= len)?;
    match whole.plain() {
        Value::Text(text) => text.get(start..end).map(Value::from),
        Value::List(items, range) => Some(Value::List(items.clone(), range.start + start..range.start + end)),
        _ => None,
    }
}

/// Unless it is to `always_space` them, Go puts a space only between two values that are not texts.
fn print(values: &[Value], always_space: bool, budget: &mut Budget) -> Outcome<String> {
    let is_text = |value: &Value| matches!(value, Value::Text(_));
    let mut text = String::new();
    for (at, value) in values.iter().enumerate() {
        if at > 0 && (always_space || !(is_text(value) || is_text(&values[at - 1]))) {
            text.push(' ');
        }
        budget.append(&mut text, &value.to_string())?;
    }
    Ok(text)
}

fn printf(format: &str, values: &[Value], budget: &mut Budget) -> Outcome<String> {
    let mut text = String::new();
    let mut values = values.iter();
    let mut rest = format;
    while let Some((plain, directive)) = rest.split_once('%') {
        let mut characters = directive.chars();
        let mut next = || values.next().ok_or("gives `printf` too few values");
        let piece = match characters.next() {
            Some('%') => "%".to_owned(),
            Some('s' | 'v' | 'd' | 't') => next()?.to_string(),
            Some('q') => serde_json::Value::from(next()?.to_string()).to_string(),
            _ => return Err("gives `printf` a verb other than %s, %v, %d, %t and %q, which is not supported".into()),
        };
        text += plain;
        budget.append(&mut text, &piece)?;
        rest = characters.as_str();
    }
    Ok(text + rest)
}

fn typescript_type(property: &Value) -> String {
    let field = |name| property.field(name).unwrap_or(Value::Nil);
    let of_json_type = |name: &Value| match name.to_string().as_str() {
        same @ ("string" | "boolean" | "null") => same.to_owned(),
        "number" | "integer" => "number".to_owned(),
        "array" => "any[]".to_owned(),
        "object" => "Record<string, any>".to_owned(),
        _ => "any".to_owned(),
    };
    let mut types = Vec::from_iter(field("AnyOf").items().iter().map(typescript_type));
    if types.is_empty() {
        types.extend(field("Type").items().iter().map(of_json_type));
    }
    if types.is_empty() { "any".to_owned() } else { types.join(" | ") }
}

fn date(days_ago: i64) -> Outcome<String> {
    let date = jiff::ZonedDateTime::now().date().checked_sub(jiff::Span::new().days(days_ago));
    date.map(|date| date.to_string()).map_err(|_| "asks for a date that is out of range".into())
}
