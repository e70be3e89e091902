//! Writes the grammar of a whole reply in llguidance's Lark: a free thought, then text, a JSON value or calls.

use std::collections::HashSet;

use serde_json::Value;
use tokenmill_core::Result;

use super::schema::prepare;
use crate::{
    Tool,
    text::{Opening, ThoughtTags},
    tools::{Arguments, CALL_ID, Calling, Forms, Keyed, Text},
};

/// What a reply must look like.
pub(crate) struct Shape<'a> {
    pub opening: Opening,
    /// Whether a reply may open a thought of its own.
    pub may_think: bool,
    pub tags: &'a ThoughtTags,
    pub schema: Option<&'a Value>,
    pub calling: Option<&'a Calling>,
}

/// Takes out of a lenient schema what cannot be enforced.
pub(super) type Loosen<'a> = &'a mut dyn FnMut(Value) -> Value;

pub(super) struct Writer<'a> {
    pub rules: String,
    /// Whether there is a rule for any value in Gemma 4's notation.
    pub has_anything: bool,
    count: usize,
    /// The limits on a string's length that have their terminals.
    counted: HashSet<(u64, Option<u64>)>,
    /// Each schema that was used, with what messages call it.
    schemas: Vec<(String, Value)>,
    /// Whether the schema that is being written is lenient.
    is_lenient: bool,
    loosen: Loosen<'a>,
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Fixed text, a character at a time. The lexer never backs up, so longer pieces would hide the ones that they start with.
pub(super) fn fixed(text: &str) -> String {
    text.chars().map(|character| quoted(character.encode_utf8(&mut [0; 4])) + " ").collect()
}

/// Fixed text of a syntax, in which the model may write an id of its own.
fn mark(text: &str) -> String {
    Vec::from_iter(text.split(CALL_ID).map(fixed)).join(&"/[A-Za-z0-9]/ ".repeat(CALL_ID.len()))
}

impl Shape<'_> {
    /// Returns the grammar, and the schemas in it by name.
    pub(super) fn write(&self, loosen: Loosen) -> Result<(String, Vec<(String, Value)>)> {
        let mut writer = Writer {
            rules: String::new(),
            has_anything: false,
            count: 0,
            counted: HashSet::new(),
            schemas: Vec::new(),
            is_lenient: false,
            loosen,
        };
        let (start, end) = (quoted(self.tags.start), quoted(self.tags.end));
        let mut answers = Vec::new();
        let has_free_text = self.schema.is_none() && self.calling.is_some_and(|calling| !calling.forced);
        if let Some(schema) = self.schema {
            let value = writer.json(schema, "the JSON schema")?;
            answers.extend(self.calling.is_none_or(|calling| !calling.forced).then(|| format!("GAP? {value}")));
        }
        if let Some(calling) = self.calling {
            let (open, trigger) = (&calling.syntax.open, calling.syntax.trigger());
            let calls = if calling.tools.is_empty() { None } else { Some(writer.calls(calling)?) };
            if !has_free_text {
                answers.extend(calls.map(|calls| format!("GAP? {}{calls}", fixed(open))));
            } else {
                let before = if calling.follows_text { "ANY" } else { r"/\s*/" };
                writer.rules += &format!(
                    "THINKING: /\\s*/ {start} ANY\nTRIGGERED: {before} {}\n\
                     TEXT: /(?s:.+)/ & ~THINKING & ~(TRIGGERED ANY)\nLEAD: TRIGGERED & ~THINKING\nlead[lazy]: LEAD\n",
                    quoted(trigger)
                );
                answers.push("TEXT?".into());
                answers.extend(calls.map(|calls| format!("lead {}{calls}", fixed(&open[trigger.len()..]))));
            }
        }
        let thought = match self.opening {
            Opening::Thought => writer.lazy(&format!("ANY {end}")),
            // The lexer never backs up, so the tag must be cut up as finely as what could come in its place.
            Opening::Reply if self.may_think && has_free_text => writer.lazy(&format!("GAP? {start} ANY {end}")) + "?",
            Opening::Reply if self.may_think => {
                format!("(GAP? {}{})?", fixed(self.tags.start), writer.lazy(&format!("ANY {end}")))
            }
            _ => String::new(),
        };
        let head = format!("start: {thought} ({})\nANY: /(?s:.*)/\nGAP: /[ \\n]{{1,2}}/\n", answers.join(" | "));
        Ok((head + &writer.rules, writer.schemas))
    }
}

impl Writer<'_> {
    /// Adds a rule, and returns its name.
    pub fn rule(&mut self, attributes: &str, body: &str) -> String {
        self.count += 1;
        self.rules += &format!("rule{}{attributes}: {body}\n", self.count);
        format!("rule{}", self.count)
    }

    /// A rule for the shortest text that matches.
    fn lazy(&mut self, pattern: &str) -> String {
        let name = format!("PATTERN{}", self.count);
        self.rules += &format!("{name}: {pattern}\n");
        self.rule("[lazy]", &name)
    }

    /// A rule for a string as it is and the mark that ends it. It is one of `texts`, or else one of `exact`, which have
    /// their marks. They share one pattern, since the lexer never backs up.
    pub fn bare_text(&mut self, texts: &[Text], exact: impl Iterator<Item = String>, end: &str) -> String {
        let pattern = |text: &Text| match *text {
            Text::Formatted(ref pattern) => format!("/{pattern}/ {}", quoted(end)),
            Text::Counted(fewest, most) => self.counted(fewest, most, end),
        };
        let patterns = Vec::from_iter(texts.iter().map(pattern).chain(exact.map(|text| quoted(&text))));
        self.lazy(&patterns.join(" | "))
    }

    /// A pattern for some characters and the first `end`, whose own first character it has only once. Negation would
    /// say briefly that `end` must not come early, but llguidance runs out of fuel on that. So there is a terminal for
    /// each count of characters that are read, and of those among them that may be the start of `end`.
    fn counted(&mut self, fewest: u64, most: Option<u64>, end: &str) -> String {
        let (letters, limit) = (Vec::from_iter(end.chars()), most.unwrap_or(u64::MAX));
        let name = |read: u64, begun: usize| format!("TEXT_{fewest}_{limit}_{read}_{begun}");
        let rest = |read: u64, begun: usize| {
            let room = most.map_or(Some(String::new()), |most| Some(most.checked_sub(read)?.to_string()));
            let free = room.map(|room| format!("/(?s:.{{0,{room}}})/ {}", quoted(end)));
            match read - begun as u64 {
                start if start < fewest => (read <= limit && begun < letters.len()).then(|| name(read, begun)),
                start if start <= limit && begun > 0 => {
                    let others = free.map_or(String::new(), |free| format!(" | {free}"));
                    Some(format!("({}{others})", quoted(&String::from_iter(&letters[begun..]))))
                }
                _ => free,
            }
        };
        if self.counted.insert((fewest, most)) {
            for (start, begun) in (0..fewest).flat_map(|start| (0..letters.len()).map(move |begun| (start, begun))) {
                let (read, [first, next]) =
                    (start + begun as u64, [0, begun].map(|at| format!("\\x{{{:x}}}", letters[at] as u32)));
                let steps = [(format!("[^{first}{next}]"), 0), (first, 1), (next, begun + 1)];
                let steps =
                    steps.iter().filter_map(|(step, begun)| Some(format!("/{step}/ {}", rest(read + 1, *begun)?)));
                if read <= limit {
                    self.rules += &format!("{}: {}\n", name(read, begun), Vec::from_iter(steps).join(" | "));
                }
            }
        }
        rest(0, 0).unwrap_or_default()
    }

    pub fn json(&mut self, schema: &Value, place: &str) -> Result<String> {
        let schema = prepare(schema, place, self.is_lenient)?;
        let schema = if self.is_lenient { (self.loosen)(schema) } else { schema };
        let name = self.rule("", &format!("%json {schema}"));
        self.schemas.push((place.to_owned(), schema));
        Ok(name)
    }

    /// All that follows the syntax's `open`.
    fn calls(&mut self, calling: &Calling) -> Result<String> {
        let syntax = &calling.syntax;
        let mut calls = Vec::new();
        for (index, tool) in &calling.tools {
            self.is_lenient = tool.is_lenient(calling.forced);
            let place = format!("the schema of `tools[{index}]` ({})", tool.name());
            let arguments = match &syntax.arguments {
                Arguments::Json(lead) => mark(lead) + &self.json(&tool.schema(), &place)?,
                Arguments::Terse(quote) => self.terse(&tool.schema(), quote, &place)?,
                Arguments::Keyed(keyed) => self.keyed(keyed, tool, &place)?,
            };
            calls.push(fixed(tool.name()) + &arguments);
        }
        let call = self.rule("", &calls.join(" | "));
        let more = syntax.separator.as_ref().filter(|_| !calling.single).map(|text| format!("({}{call})*", mark(text)));
        Ok(format!("{call} {} {}", more.unwrap_or_default(), mark(&syntax.close)))
    }

    /// Arguments come in the order of the schema, as they do in JSON.
    fn keyed(&mut self, keyed: &Keyed, tool: &Tool, place: &str) -> Result<String> {
        let (parameters, mut fields) = (tool.parameters(), Vec::new());
        for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
            let (forms, [start, end]) = (Forms::of(schema).unwrap_or_default(), &keyed.text);
            let nulls = keyed.nulls.iter().filter(|_| forms.has_null);
            let (value, apart): (_, Vec<_>) = if forms.is_text() {
                let choices = forms.choices.iter().map(|choice| format!("{choice}{end}"));
                let alike = nulls.clone().filter_map(|null| null.strip_prefix(start).map(str::to_owned));
                let text = self.bare_text(&forms.texts, choices.chain(alike), end);
                (fixed(start) + &text, nulls.filter(|null| !null.starts_with(start)).collect())
            } else {
                let json = self.json(schema, place)?;
                (format!("{}{json} {}", fixed(&keyed.json[0]), fixed(&keyed.json[1])), nulls.skip(1).collect())
            };
            let apart = String::from_iter(apart.into_iter().map(|null| format!(" | {}", fixed(null))));
            fields.push((key, format!("({value}{apart})")));
        }
        Ok(self.fields(fields, &parameters["required"], [&keyed.first, &keyed.next], [&keyed.empty, &keyed.last]))
    }

    /// Keys in order, each followed by its rule, of which only the `required` must come. `leads` go before the first and
    /// before a later one. `ends` follow none and some.
    pub fn fields(
        &mut self,
        fields: Vec<(&String, String)>,
        required: &Value,
        leads: [&str; 2],
        ends: [&str; 2],
    ) -> String {
        // The rest of the list, if nothing has come yet and if something has. They are built from the end.
        let [mut alone, mut later] = ends.map(|end| fixed(end) + "\"\"");
        let required: HashSet<&str> = required.as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        for (key, value) in fields.into_iter().rev() {
            let present = self.rule("", &format!("{}{value} {later}", fixed(key)));
            let is_required = required.contains(key.as_str());
            [alone, later] = [(leads[0], alone), (leads[1], later)].map(|(lead, absent)| {
                let otherwise = if is_required { String::new() } else { format!(" | {absent}") };
                self.rule("", &format!("{}{present}{otherwise}", fixed(lead)))
            });
        }
        alone
    }
}
