//! The regular expressions of `pattern`, which are JavaScript's.

/// As in JavaScript, `\d` and `\w` are ASCII.
pub(crate) fn in_rust_syntax(pattern: &str) -> String {
    llguidance::regex_to_lark(pattern, "dw")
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
