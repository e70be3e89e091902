//! The regular expressions of `pattern`, which are JavaScript's.

/// As in JavaScript, `\d` and `\w` are ASCII.
pub(crate) fn in_rust_syntax(pattern: &str) -> String {
    llguidance::regex_to_lark(&escape_for_rust(pattern), "dw")
}

/// Escapes what is plain text in JavaScript and Python, but has a meaning in Rust's regular expressions.
pub(crate) fn escape_for_rust(pattern: &str) -> String {
    let mut escaped = String::new();
    let mut is_in_class = false;
    let mut rest = pattern;
    while let Some(first) = rest.chars().next() {
        let through = |end: char| rest.find(end).map_or(rest.len(), |at| at + 1);
        // The length of the next piece, and what replaces it if anything does.
        let (len, replacement) = match (first, is_in_class) {
            ('\\', _) => match rest[1..].chars().next() {
                Some('p' | 'P' | 'u' | 'x') if rest[2..].starts_with('{') => (through('}'), None),
                Some('Z') => (2, Some(r"\z")),
                Some('<') => (2, Some("<")),
                Some('>') => (2, Some(">")),
                next => (1 + next.map_or(0, char::len_utf8), None),
            },
            ('[', false) if is_any_character(rest) => (3, Some("(?s:.)")),
            ('[', false) => {
                is_in_class = true;
                // A bracket at the start of a class is one of its characters.
                let opening = ["[^]", "[]"].into_iter().find(|opening| rest.starts_with(opening)).unwrap_or("[");
                (opening.len(), None)
            }
            ('[', true) => posix_class_len(rest).map_or((1, Some(r"\[")), |len| (len, None)),
            (']', true) => {
                is_in_class = false;
                (1, None)
            }
            ('&', true) => (1, Some(r"\&")),
            ('~', true) => (1, Some(r"\~")),
            ('{', false) if !is_count(&rest[1..]) => (1, Some(r"\{")),
            ('{', false) if rest.starts_with("{,") => (1, Some("{0")),
            _ => (first.len_utf8(), None),
        };
        escaped += replacement.unwrap_or(&rest[..len]);
        rest = &rest[len..];
    }
    escaped
}

/// Whether a text starts with JavaScript's `[^]`, and not with Python's `[^]...]`.
fn is_any_character(text: &str) -> bool {
    text.strip_prefix("[^]").is_some_and(|rest| rest.chars().find(|next| matches!(next, '[' | ']')) != Some(']'))
}

/// The length of a class such as `[:alpha:]` at the start of a text.
fn posix_class_len(text: &str) -> Option<usize> {
    let rest = text.strip_prefix("[:")?.trim_start_matches(|letter: char| letter.is_ascii_lowercase());
    Some(text.len() - rest.strip_prefix(":]")?.len())
}

/// Whether what follows a `{` makes it a repetition, as `2,5}` does.
fn is_count(text: &str) -> bool {
    let rest = text.trim_start_matches(|character: char| character.is_ascii_digit() || character == ',');
    rest.starts_with('}') && text[..text.len() - rest.len()].contains(|character: char| character.is_ascii_digit())
}

/// A pattern with the lookaheads after its `^` made into patterns of their own. zod and Pydantic write such lookaheads,
/// which a grammar can enforce as an intersection.
pub(crate) struct Lookaheads {
    /// The patterns that must be found. The last is what follows the lookaheads.
    pub required: Vec<String>,
    /// The patterns that must not be found.
    pub excluded: Vec<String>,
}

impl Lookaheads {
    pub fn split(pattern: &str) -> Self {
        let mut split = Self { required: Vec::new(), excluded: Vec::new() };
        // With alternatives at the top, the lookaheads would belong to only the first.
        let is_splittable = pattern.starts_with("^(?") && find_at_top(pattern, '|').is_none();
        let mut rest = if is_splittable { &pattern[1..] } else { pattern };
        while is_splittable
            && let Some((opening @ ("(?=" | "(?!"), inside)) = rest.split_at_checked(3)
            && let Some(end) = find_at_top(inside, ')')
        {
            let list = if opening == "(?=" { &mut split.required } else { &mut split.excluded };
            list.push(format!("^(?:{})", inside[..end].trim_start_matches('^')));
            rest = &inside[end + 1..];
        }
        split.required.push(if is_splittable { format!("^{rest}") } else { rest.to_owned() });
        split
    }

    /// Whether some look-around is left, which no grammar enforces.
    pub fn looks_around(&self) -> bool {
        let mut patterns = self.required.iter().chain(&self.excluded);
        patterns.any(|pattern| ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|opening| pattern.contains(opening)))
    }
}

/// The offset of the first `wanted` that is not escaped, in a class, or in a group.
fn find_at_top(pattern: &str, wanted: char) -> Option<usize> {
    let mut depth = 0;
    let mut is_in_class = false;
    let mut characters = pattern.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '[' | ']' => is_in_class = character == '[',
            _ if is_in_class => {}
            _ if character == wanted && depth == 0 => return Some(at),
            '(' => depth += 1,
            ')' => depth -= 1,
            _ => {}
        }
    }
    None
}
