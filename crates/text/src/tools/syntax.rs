//! A model's tool call syntax: `open`, a name, its arguments, then `separator` and the next name, or else `close`.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    BareString, CALL_INDEX, Marker, MarkerPart, Tool,
    bare_string::{MAX_MIN_LENGTH, TEXT_KEYWORDS},
    gemma4_args, is_name_character, python_args,
};
use crate::{
    harmony::{CHANNEL, CONSTRAIN, MESSAGE, TOOL_NAMESPACE},
    schema::{GRAMMAR_KEYWORD, allowed_types, enum_values, visit},
};

/// Keywords of JSON Schema that constrain nothing.
const ANNOTATIONS: [&str; 6] = ["$schema", "$comment", "title", "description", "default", "examples"];

/// Whether a schema has no keywords but these and annotations.
pub(super) fn has_only(schema: &Value, known: &[&str]) -> bool {
    schema.as_object().into_iter().flatten().all(|(key, _)| known.contains(&&**key) || ANNOTATIONS.contains(&&**key))
}

/// Whether an object schema explicitly allows properties that it does not list.
pub(super) fn is_open(schema: &Value) -> bool {
    schema.get("additionalProperties").is_some_and(|more| *more != false)
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallSyntax {
    pub open: String,
    pub arguments: Arguments,
    /// There is none if the model makes one call at a time.
    pub separator: Option<String>,
    pub close: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Arguments {
    /// This text, then a JSON object.
    Json(String),
    /// A tag for each argument, as in XML.
    Keyed(Keyed),
    /// An object in [`gemma4_args`] notation, with this marker around its strings.
    Gemma4(String),
    /// Keyword arguments in parentheses, in [`python_args`] notation.
    Python,
}

/// A part of the text of a call.
pub(crate) enum CallPiece {
    /// Fixed text of the syntax, whose control tokens count.
    Marker(String),
    /// Text from a request.
    Text(String),
}

/// A syntax with a tag for each argument. An argument is `first` or `next`, its key, and its value between delimiters.
/// After the arguments comes `last`, or `empty` if there were none.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Keyed {
    pub first: String,
    pub next: String,
    /// The delimiters of a string, which is written bare: without quotes or escapes.
    pub text: Delimiters,
    /// The delimiters of any other value, which is written as JSON.
    pub json: Delimiters,
    pub last: String,
    pub empty: String,
    /// Whether lists and objects are JSON too, and not in a notation of the model's own.
    pub nests: bool,
    /// The ways to write null, with their markers: that of JSON, and Python's if the template has it.
    pub nulls: Vec<String>,
    /// Whether the template writes `True` and `False`, as Python does.
    pub has_python_booleans: bool,
}

/// The texts before and after a value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Delimiters {
    pub start: String,
    pub end: String,
}

/// A keyed argument that is null, true or false.
pub(crate) struct Literal {
    /// As the model writes it, with its markers.
    pub written: String,
    pub json: &'static str,
}

/// The markers of a call that is a JSON object, when its arguments come before its name.
pub(crate) struct Reversed {
    pub open: String,
    pub separator: Option<String>,
    /// What comes between the arguments and the name. A quote follows the name.
    pub name_lead: String,
}

/// The kinds of value that the schema of a keyed argument allows.
#[derive(Default)]
pub(crate) struct ArgumentKinds<'a> {
    /// The strings in its `enum` or `const`.
    pub choices: Vec<&'a str>,
    /// The constraints on any other strings that it allows.
    pub texts: Vec<BareString>,
    pub has_null: bool,
    booleans: Vec<bool>,
    /// Whether it allows a value that is neither a string nor null.
    has_others: bool,
    /// Whether it allows an array or an object.
    nests: bool,
}

impl<'a> ArgumentKinds<'a> {
    /// Returns `None` if the schema's strings cannot be enforced when they are written bare.
    pub fn of(schema: &'a Value) -> Option<Self> {
        let listed = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"]));
        let mut forms = Self::default();
        for form in listed.map_or(std::slice::from_ref(schema), Vec::as_slice) {
            let is_plain = ["allOf", "anyOf", "oneOf"].iter().all(|&key| form.get(key).is_none());
            if let Some(choices) = enum_values(form) {
                let is_exact = has_only(form, &["type", "enum", "const"]);
                let is_json = !choices.iter().any(|choice| choice.is_string() || choice.is_null());
                if choices.is_empty() || !(is_exact || is_json) {
                    return None;
                }
                forms.choices.extend(choices.iter().filter_map(|&choice| choice.as_str()));
                forms.booleans.extend(choices.iter().filter_map(|choice| choice.as_bool()).filter(|_| is_plain));
                forms.has_null |= choices.iter().any(|choice| choice.is_null());
                forms.has_others |= choices.iter().any(|choice| !choice.is_string() && !choice.is_null());
                forms.nests |= choices.iter().any(|choice| choice.is_array() || choice.is_object());
                continue;
            }
            for kind in allowed_types(form)? {
                match kind {
                    "string" if has_only(form, &[&["type"][..], &TEXT_KEYWORDS].concat()) => {
                        forms.texts.push(BareString::of(form)?)
                    }
                    "string" if has_only(form, &["type", GRAMMAR_KEYWORD]) => {
                        forms.texts.push(BareString::of_grammar(&form[GRAMMAR_KEYWORD])?)
                    }
                    "string" => return None,
                    "null" if is_plain => forms.has_null = true,
                    _ => forms.has_others = true,
                }
                if kind == "boolean" && is_plain {
                    forms.booleans.extend([true, false]);
                }
                forms.nests |= matches!(kind, "array" | "object");
            }
        }
        Some(forms)
    }

    /// Whether it is written as a bare string, unless it is null.
    pub fn is_text(&self) -> bool {
        !self.choices.is_empty() || !self.texts.is_empty()
    }
}

impl CallSyntax {
    /// The syntax that is taught to a model without one. It is that of Hermes and Qwen, which many models have seen in
    /// training.
    pub fn built_in() -> Self {
        let open = "<tool_call>\n{\"name\": \"";
        let close = "}\n</tool_call>";
        let arguments = Arguments::Json("\", \"arguments\": ".into());
        let separator = Some(format!("{close}\n{open}"));
        Self { open: open.into(), arguments, separator, close: close.into() }
    }

    /// The usual form of a Harmony call. Its grammar and its parser know the other forms too.
    pub fn harmony() -> Self {
        Self {
            open: format!("{CHANNEL}commentary to={TOOL_NAMESPACE}"),
            arguments: Arguments::Json(format!(" {CONSTRAIN}json{MESSAGE}")),
            separator: None,
            close: String::new(),
        }
    }

    /// The tag with which `open` starts. Without one, no text can come before a call.
    pub fn tag(&self) -> Option<&str> {
        let end = match self.open.chars().next()? {
            '<' => self.open.find('>'),
            '[' if self.open[1..].starts_with(|next: char| next.is_ascii_uppercase()) => self.open.find(']'),
            _ => None,
        };
        Some(&self.open[..=end?])
    }

    /// `open`, or its [reversed](Self::reversed) form, as models write it. White space may follow the tag.
    pub fn open_marker(&self, open: &str) -> Marker {
        match self.tag().and_then(|tag| Some((tag, open.strip_prefix(tag)?))) {
            Some((tag, rest)) if !rest.trim().is_empty() => {
                Marker::new(tag).then(&[MarkerPart::Gap(String::new())]).then(Marker::new(rest).pieces())
            }
            _ => Marker::new(open),
        }
    }

    /// The markers for a call whose arguments come before its name. That order exists if a call is a JSON object after
    /// a tag.
    pub fn reversed(&self) -> Option<Reversed> {
        let (Arguments::Json(lead), Some(_)) = (&self.arguments, self.tag()) else { return None };
        let arguments_key = lead.strip_prefix("\",")?.trim_start();
        let name_key = &self.open[self.open.rfind("\"name\"")?..];
        let swap = |marker: &str| Some(format!("{}{arguments_key}", marker.strip_suffix(name_key)?));
        Some(Reversed {
            open: swap(&self.open)?,
            separator: self.separator.as_deref().and_then(swap),
            name_lead: format!(", {name_key}"),
        })
    }

    /// Whether each call has its number within the chat, as in Kimi K2.
    pub fn numbers_calls(&self) -> bool {
        matches!(&self.arguments, Arguments::Json(lead) if lead.contains(CALL_INDEX))
    }

    /// Writes the calls of one turn as the model would. Each is a name and its arguments, and the chat has had
    /// `earlier_calls` before them.
    pub fn write_calls(&self, calls: &[(&str, &Value)], earlier_calls: usize) -> Vec<CallPiece> {
        let mut pieces = Vec::new();
        for (index, &(name, arguments)) in calls.iter().enumerate() {
            let opening = self.separator.as_ref().filter(|_| index > 0).unwrap_or(&self.open);
            pieces.extend([CallPiece::Marker(opening.clone()), CallPiece::Text(name.to_owned())]);
            if let Arguments::Json(lead) = &self.arguments {
                pieces.push(CallPiece::Marker(lead.replace(CALL_INDEX, &(earlier_calls + index).to_string())));
            }
            pieces.push(CallPiece::Text(match self.arguments {
                Arguments::Python => python_args::write(arguments),
                // The other notations are learned from a template that writes them.
                _ => python_args::write_value(arguments, &[]),
            }));
        }
        pieces.push(CallPiece::Marker(self.close.clone()));
        pieces
    }

    /// Whether this syntax can express every value that these tools' parameters allow, and a grammar can enforce them
    /// in it.
    pub fn can_express(&self, tools: &[Tool]) -> bool {
        let (can_express, end) = match &self.arguments {
            Arguments::Json(_) => return true,
            Arguments::Python => return tools.iter().all(|tool| python_args::can_express(&tool.schema())),
            Arguments::Gemma4(quote) => {
                (tools.iter().all(|tool| gemma4_args::can_express(&tool.schema(), quote, 0)), quote)
            }
            Arguments::Keyed(keyed) => (tools.iter().all(|tool| keyed.can_express(tool.parameters())), &keyed.text.end),
        };
        let mut counted = HashSet::new();
        _ = visit(&mut tools.iter().map(Tool::schema).collect(), 0, &mut |fields| {
            let [min_count, max_count] = ["minLength", "maxLength"].map(|key| fields.get(key).and_then(Value::as_u64));
            counted.extend(min_count.map(|min_count| (min_count, max_count)));
            Ok(())
        });
        let total = counted.iter().map(|(min_count, _)| *min_count).fold(0, u64::saturating_add);
        // `minLength` can be enforced only if the first character of the end marker does not recur in it.
        let is_simple = end.chars().next().is_some_and(|first| end.matches(first).count() == 1);
        can_express && total <= if is_simple { MAX_MIN_LENGTH } else { 0 }
    }

    /// All its fixed texts, a line each.
    pub fn markers(&self) -> String {
        let mut markers = vec![&self.open, &self.close];
        markers.extend(&self.separator);
        match &self.arguments {
            Arguments::Json(marker) | Arguments::Gemma4(marker) => markers.push(marker),
            Arguments::Python => {}
            Arguments::Keyed(Keyed { first, next, text, json, last, empty, .. }) => {
                markers.extend([first, next, last, empty, &text.start, &text.end, &json.start, &json.end]);
            }
        }
        markers.into_iter().map(|marker| format!("{marker}\n")).collect()
    }
}

impl Keyed {
    /// The literals that an argument of these kinds may be.
    pub fn literals(&self, forms: &ArgumentKinds) -> Vec<Literal> {
        let nulls = self.nulls.iter().filter(|_| forms.has_null);
        let mut literals = Vec::from_iter(nulls.map(|null| Literal { written: null.clone(), json: "null" }));
        for &boolean in forms.booleans.iter().filter(|_| self.has_python_booleans) {
            let (python, json) = if boolean { ("True", "true") } else { ("False", "false") };
            literals.push(Literal { written: format!("{}{python}{}", self.json.start, self.json.end), json });
        }
        literals
    }

    fn can_express(&self, parameters: &Value) -> bool {
        let can_express = |forms: ArgumentKinds| {
            let is_clear = |choice: &&str| {
                let spelled = format!("{}{choice}{}", self.text.start, self.text.end);
                !(choice.contains(&self.text.end) || (forms.has_null && self.nulls.contains(&spelled)))
            };
            // A bare `7` could be a string or a number, so only null can stand beside strings.
            if forms.is_text() {
                !forms.has_others && forms.choices.iter().all(is_clear)
            } else {
                self.nests || !forms.nests
            }
        };
        let properties = &parameters["properties"];
        let mut required = parameters["required"].as_array().into_iter().flatten();
        has_only(parameters, &["type", "properties", "required", "additionalProperties"])
            && !is_open(parameters)
            && !parameters.to_string().contains("\"$ref\"")
            && (properties.is_object() || parameters.is_null())
            && (properties.as_object().into_iter().flatten()).all(|(key, schema)| {
                key.chars().all(is_name_character) && ArgumentKinds::of(schema).is_some_and(can_express)
            })
            && required.all(|key| key.as_str().is_some_and(|key| properties.get(key).is_some()))
    }

    /// Writes arguments as the model would. Probing compares this with what the template writes.
    pub(super) fn write(&self, arguments: &[(&str, Value)]) -> String {
        let mut written = String::new();
        for (key, value) in arguments {
            let (Delimiters { start, end }, value) = match value.as_str() {
                Some(text) => (&self.text, text.to_owned()),
                None => (&self.json, value.to_string()),
            };
            let lead = if written.is_empty() { &self.first } else { &self.next };
            written += &format!("{lead}{key}{start}{value}{end}");
        }
        written + if arguments.is_empty() { &self.empty } else { &self.last }
    }
}
