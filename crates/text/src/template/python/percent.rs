//! Python's `'text' % values`, for which MiniJinja has a filter and no operator.

/// The name of that filter here.
pub(super) const FILTER: &str = "percent";

/// Rewrites each `%` that follows a string in a tag as the filter.
pub(crate) fn with_percent_filters(source: &str) -> String {
    let mut result = String::new();
    let mut rest = source;
    let mut closer = None;
    while let Some(next) = rest.chars().next() {
        let mut len = next.len_utf8();
        match closer {
            None if rest.starts_with("{#") => len = rest.find("#}").unwrap_or(rest.len()),
            None => {
                closer = [("{{", "}}"), ("{%", "%}")].into_iter().find(|tag| rest.starts_with(tag.0)).map(|tag| tag.1)
            }
            Some(end) if rest.starts_with(end) => closer = None,
            Some(_) if matches!(next, '\'' | '"') => {
                len = string_len(rest);
                let after = rest[len..].trim_start().strip_prefix('%').filter(|after| !after.starts_with('}'));
                if let Some(after) = after.map(str::trim_start) {
                    let (operand, after) = after.split_at(operand_len(after));
                    result += &format!("{}|{FILTER}({operand})", &rest[..len]);
                    rest = after;
                    continue;
                }
            }
            Some(_) => {}
        }
        result += &rest[..len];
        rest = &rest[len..];
    }
    result
}

/// The length of the string literal that starts the text.
fn string_len(text: &str) -> usize {
    let bytes = text.as_bytes();
    let mut at = 1;
    while at < bytes.len() && bytes[at] != bytes[0] {
        at += if bytes[at] == b'\\' { 2 } else { 1 };
    }
    bytes.len().min(at + 1)
}

/// The length of a value with its attributes, calls, subscripts and filters.
fn operand_len(text: &str) -> usize {
    let mut at = 0;
    let mut depth = 0usize;
    while let Some(&byte) = text.as_bytes().get(at) {
        match byte {
            b'\'' | b'"' => at += string_len(&text[at..]) - 1,
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' if depth > 0 => depth -= 1,
            b' ' if text[..at].ends_with('|') || text[at + 1..].starts_with('|') => {}
            _ if depth > 0 || byte.is_ascii_alphanumeric() || b"_.|".contains(&byte) => {}
            _ => break,
        }
        at += 1;
    }
    at
}
