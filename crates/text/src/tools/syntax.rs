//! How calls are spelled: `open`, a name, its arguments, then `separator` and the next name, or else `close`.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    BareString, Marker, MarkerPart, Tool,
    bare_string::{MAX_MIN_LENGTH, TEXT_KEYWORDS},
    gemma4_args, is_name_character,
};
use crate::schema::{allowed_types, enum_values, visit};

/// Keywords of JSON Schema that constrain nothing.
const NOTES: [&str; 6] = ["$schema", "$comment", "title", "description", "default", "examples"];

pub(super) fn has_only(schema: &Value, known: &[&str]) -> bool {
    schema.as_object().into_iter().flatten().all(|(key, _)| known.contains(&&**key) || NOTES.contains(&&**key))
}

/// Whether an object asks for properties that it does not list.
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
    Keyed(Keyed),
    /// An object in [`gemma4_args`] notation, with this mark around its strings.
    Gemma4(String),
}

/// Each argument is `first` or `next`, its key, and its value between a pair of marks. After them comes `last`, or
/// `empty` if there were none.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Keyed {
    pub first: String,
    pub next: String,
    /// The marks around a string, which is written bare.
    pub text: [String; 2],
    /// The marks around any other value, which is written as JSON.
    pub json: [String; 2],
    pub last: String,
    pub empty: String,
    /// Whether lists and objects are JSON too, and not in a notation of the model's own.
    pub nests: bool,
    /// The ways to write null, with their marks: that of JSON, and Python's if the template has it.
    pub nulls: Vec<String>,
    /// Whether the template writes `True` and `False`, as Python does.
    pub has_python_booleans: bool,
}

/// A keyed argument that is null, true or false.
pub(crate) struct Literal {
    /// As the model writes it, with its marks.
    pub written: String,
    pub json: &'static str,
}

/// The marks of a call that is a JSON object, when its arguments come before its name.
pub(crate) struct Reversed {
    pub open: String,
    pub separator: Option<String>,
    /// What comes between the arguments and the name. A quote follows the name.
    pub name_lead: String,
}

/// What a keyed argument may be.
#[derive(Default)]
pub(crate) struct ArgumentKinds<'a> {
    /// The strings that are listed, and the kinds of string that are described.
    pub choices: Vec<&'a str>,
    pub texts: Vec<BareString>,
    pub has_null: bool,
    booleans: Vec<bool>,
    /// Whether it may be neither a string nor null, and whether it may be a list or an object.
    has_others: bool,
    nests: bool,
}

impl<'a> ArgumentKinds<'a> {
    /// There are none if its strings cannot be written bare.
    pub fn of(schema: &'a Value) -> Option<Self> {
        let listed = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"]));
        let mut forms = Self::default();
        for form in listed.map_or(std::slice::from_ref(schema), Vec::as_slice) {
            let is_plain = ["allOf", "anyOf", "oneOf"].iter().all(|&key| form.get(key).is_none());
            if let Some(choices) = enum_values(form) {
                let is_exact = has_only(form, &["type", "enum", "const"]);
                let is_json = !choices.iter().any(|choice| choice.is_string() || choice.is_null());
                (!choices.is_empty() && (is_exact || is_json)).then_some(())?;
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
    /// What models without a syntax are taught. It is that of Hermes and Qwen, which many have met in training.
    pub fn built_in() -> Self {
        let (open, close) = ("<tool_call>\n{\"name\": \"", "}\n</tool_call>");
        let (arguments, separator) = (Arguments::Json("\", \"arguments\": ".into()), Some(format!("{close}\n{open}")));
        Self { open: open.into(), arguments, separator, close: close.into() }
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

    /// The other order of a call's two keys, if it is a JSON object after a tag.
    pub fn reversed(&self) -> Option<Reversed> {
        let (Arguments::Json(lead), Some(_)) = (&self.arguments, self.tag()) else { return None };
        let arguments_key = lead.strip_prefix("\",")?.trim_start();
        let name_key = &self.open[self.open.rfind("\"name\"")?..];
        let swap = |mark: &str| Some(format!("{}{arguments_key}", mark.strip_suffix(name_key)?));
        Some(Reversed {
            open: swap(&self.open)?,
            separator: self.separator.as_deref().and_then(swap),
            name_lead: format!(", {name_key}"),
        })
    }

    /// The text with which the template starts its calls.
    pub fn trigger(&self) -> &str {
        self.tag().unwrap_or(&self.open)
    }

    /// Whether it can say all that the parameters of these tools allow, under a grammar that enforces them.
    pub fn can_express(&self, tools: &[Tool]) -> bool {
        let (can_express, end) = match &self.arguments {
            Arguments::Json(_) => return true,
            Arguments::Gemma4(quote) => {
                (tools.iter().all(|tool| gemma4_args::can_express(&tool.schema(), quote, 0)), quote)
            }
            Arguments::Keyed(keyed) => (tools.iter().all(|tool| keyed.can_express(tool.parameters())), &keyed.text[1]),
        };
        let mut counted = HashSet::new();
        _ = visit(&mut tools.iter().map(Tool::schema).collect(), 0, &mut |fields| {
            let [min_count, max_count] = ["minLength", "maxLength"].map(|key| fields.get(key).and_then(Value::as_u64));
            counted.extend(min_count.map(|min_count| (min_count, max_count)));
            Ok(())
        });
        let total = counted.iter().map(|(min_count, _)| *min_count).fold(0, u64::saturating_add);
        // Characters can be counted only up to a mark that cannot start inside itself.
        let is_simple = end.chars().next().is_some_and(|first| end.matches(first).count() == 1);
        can_express && total <= if is_simple { MAX_MIN_LENGTH } else { 0 }
    }

    /// All its fixed texts, a line each.
    pub fn marks(&self) -> String {
        let mut marks = vec![&self.open, &self.close];
        marks.extend(&self.separator);
        match &self.arguments {
            Arguments::Json(mark) | Arguments::Gemma4(mark) => marks.push(mark),
            Arguments::Keyed(Keyed { first, next, text, json, last, empty, .. }) => {
                marks.extend([first, next, last, empty].into_iter().chain(text).chain(json));
            }
        }
        marks.into_iter().map(|mark| format!("{mark}\n")).collect()
    }
}

impl Keyed {
    /// The words that an argument of these forms may be.
    pub fn words(&self, forms: &ArgumentKinds) -> Vec<Literal> {
        let nulls = self.nulls.iter().filter(|_| forms.has_null);
        let mut words = Vec::from_iter(nulls.map(|null| Literal { written: null.clone(), json: "null" }));
        for &boolean in forms.booleans.iter().filter(|_| self.has_python_booleans) {
            let (python, json) = if boolean { ("True", "true") } else { ("False", "false") };
            words.push(Literal { written: format!("{}{python}{}", self.json[0], self.json[1]), json });
        }
        words
    }

    fn can_express(&self, parameters: &Value) -> bool {
        let can_express = |forms: ArgumentKinds| {
            let is_clear = |choice: &&str| {
                let spelled = format!("{}{choice}{}", self.text[0], self.text[1]);
                !(choice.contains(&self.text[1]) || (forms.has_null && self.nulls.contains(&spelled)))
            };
            // A bare `7` could be a string or a number, so only null can stand beside strings.
            match forms.is_text() {
                true => !forms.has_others && forms.choices.iter().all(is_clear),
                false => self.nests || !forms.nests,
            }
        };
        let (properties, mut required) =
            (&parameters["properties"], parameters["required"].as_array().into_iter().flatten());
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
            let ([start, end], value) =
                value.as_str().map_or((&self.json, value.to_string()), |text| (&self.text, text.into()));
            written +=
                &format!("{}{key}{start}{value}{end}", if written.is_empty() { &self.first } else { &self.next });
        }
        written + if arguments.is_empty() { &self.empty } else { &self.last }
    }
}
