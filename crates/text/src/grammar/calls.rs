//! Writes the grammar of tool calls in a model's syntax.

use std::collections::HashSet;

use serde_json::Value;
use tokenmill_core::Result;

use super::{
    lark::{LarkWriter, fixed_text, quoted},
    members::{Member, Members, Punctuation},
    schemas::Schemas,
    value::Notation,
};
use crate::{
    schema::refusal,
    tools::{
        AfterTrigger, ArgumentKinds, Arguments, CALL_ID, Delimiters, Keyed, Marker, MarkerPart, Tool, ToolCallFormat,
        Trigger,
    },
};

const ID_CHARACTER: &str = "/[A-Za-z0-9]/ ";

/// The most digits in the number of a call.
const MAX_INDEX_DIGITS: usize = 6;

/// The rules for the calls of one reply.
pub(super) struct ToolCallRules<'a> {
    pub call_format: &'a ToolCallFormat,
    /// Each tool's name, and the rule for its arguments.
    tools: Vec<(&'a str, String)>,
    /// The rule for the text between a name and its arguments.
    name_separator: String,
    /// The rule for any tool's name and then its arguments.
    name_first: String,
    /// The rule for any tool's arguments and then its name. It matches nothing if the syntax has no such order.
    arguments_first: String,
    /// The rule for everything after the first call.
    rest: String,
}

impl Trigger {
    /// The body of a terminal that matches what [`Marker::find`] does.
    pub(super) fn pattern(&self) -> String {
        let piece = |piece: &MarkerPart| match piece {
            MarkerPart::Text(text) => quoted(text) + " ",
            MarkerPart::Gap(_) => r"/\s*/ ".into(),
            MarkerPart::Id => ID_CHARACTER.repeat(CALL_ID.len()),
            MarkerPart::Index => "/[0-9]+/ ".into(),
        };
        self.marker.pieces().iter().map(piece).collect()
    }
}

/// A rule body for a marker. Its white space may be omitted but not extended, because a model that favours white space
/// would pad every gap.
fn marker_body(marker: &Marker) -> String {
    let piece = |piece: &MarkerPart| match piece {
        MarkerPart::Text(text) => fixed_text(text),
        MarkerPart::Gap(written) => optional(written),
        MarkerPart::Id => ID_CHARACTER.repeat(CALL_ID.len()),
        MarkerPart::Index => format!("(/[0-9]/){{1,{MAX_INDEX_DIGITS}}} "),
    };
    marker.pieces().iter().map(piece).collect()
}

fn optional(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("({})? ", fixed_text(text)) }
}

impl<'a> ToolCallRules<'a> {
    pub fn write(writer: &mut LarkWriter, schemas: &mut Schemas, call_format: &'a ToolCallFormat) -> Result<Self> {
        let syntax = &call_format.syntax;
        let mut tools = Vec::new();
        for (index, tool) in call_format.tools.iter() {
            let label = format!("the schema of `tools[{index}]` ({})", tool.name());
            let is_lenient = tool.is_lenient(call_format.forced);
            let mut value = |writer: &mut LarkWriter, schema: &Value, notation| {
                schemas.write(writer, schema, notation, &label, is_lenient)
            };
            let arguments = match &syntax.arguments {
                Arguments::Json(_) => value(writer, &tool.schema(), Notation::Arguments)?,
                Arguments::Gemma4(quote) => value(writer, &tool.schema(), Notation::Gemma4(quote))?,
                Arguments::Python => value(writer, &tool.schema(), Notation::Python)?,
                Arguments::Keyed(keyed) => {
                    let members = keyed_members(writer, keyed, tool, &label, |writer, schema| {
                        value(writer, schema, Notation::Arguments)
                    })?;
                    writer.count_parts(members.declared.len()).map_err(|cause| refusal(&label, &cause))?;
                    members.in_any_order(writer).map_err(|cause| refusal(&label, &cause))?
                }
            };
            tools.push((tool.name(), arguments));
        }
        let name_separator = match &syntax.arguments {
            Arguments::Json(name_separator) => writer.rule(&(marker_body(&Marker::new(name_separator)) + "\"\"")),
            _ => String::new(),
        };
        let named = tools.iter().map(|(name, arguments)| format!("{}{name_separator} {arguments}", fixed_text(name)));
        let name_first = writer.rule(&Vec::from_iter(named).join(" | "));
        let mut arguments_first = String::from("NEVER");
        if let Some(reversed) = syntax.reversed() {
            let name_separator = writer.rule(&marker_body(&Marker::new(&reversed.name_lead)));
            let named = tools
                .iter()
                .map(|(name, arguments)| format!("{arguments} {name_separator} {}", fixed_text(&format!("{name}\""))));
            arguments_first = writer.rule(&Vec::from_iter(named).join(" | "));
        }
        let rest = write_further_calls(writer, call_format, &name_first, &arguments_first);
        Ok(Self { call_format, tools, name_separator, name_first, arguments_first, rest })
    }

    /// A rule body for one or more calls, from the opening marker on.
    pub fn body_from_start(&self) -> String {
        let syntax = &self.call_format.syntax;
        let mut first = format!("{}{}", marker_body(&syntax.open_marker(&syntax.open)), self.name_first);
        if let Some(reversed) = syntax.reversed() {
            first += &format!(" | {}{}", marker_body(&syntax.open_marker(&reversed.open)), self.arguments_first);
        }
        format!("({first}) {}", self.rest)
    }

    /// A rule body for one or more calls, of which the text that matches `trigger` has already been generated.
    pub fn body_after_trigger(&self, trigger: &Trigger) -> String {
        let first = match &trigger.next {
            AfterTrigger::Name(name_prefix) if name_prefix.is_empty() => self.name_first.clone(),
            AfterTrigger::Name(name_prefix) => self.any_tool(|name, arguments| {
                Some(format!("{}{} {arguments}", fixed_text(name.strip_prefix(name_prefix)?), self.name_separator))
            }),
            AfterTrigger::Arguments(called) => {
                self.any_tool(|name, arguments| (name == called).then(|| arguments.into()))
            }
            AfterTrigger::ArgumentsFirst => self.arguments_first.clone(),
        };
        // The shortest text that matches a trigger leaves out a gap at its end.
        let gap = if matches!(trigger.marker.pieces().last(), Some(MarkerPart::Gap(_))) { "WS? " } else { "" };
        format!("{gap}({first}) {}", self.rest)
    }

    /// Joins the alternatives that `body` returns for each tool's name and the rule for its arguments.
    pub fn any_tool(&self, body: impl Fn(&str, &str) -> Option<String>) -> String {
        Vec::from_iter(self.tools.iter().filter_map(|(name, arguments)| body(name, arguments))).join(" | ")
    }
}

/// A rule for any further calls, and the marker that closes the last.
fn write_further_calls(
    writer: &mut LarkWriter,
    call_format: &ToolCallFormat,
    name_first: &str,
    arguments_first: &str,
) -> String {
    let syntax = &call_format.syntax;
    let marker = |text: &str| marker_body(&Marker::new(text));
    let close = marker(&syntax.close);
    let Some(separator) = syntax.separator.as_ref().filter(|_| !call_format.single) else {
        return writer.rule(&(close + "\"\""));
    };
    let mut more = format!("{}{name_first}", marker(separator));
    if let Some(separator) = syntax.reversed().and_then(|reversed| reversed.separator) {
        more += &format!(" | {}{arguments_first}", marker(&separator));
    }
    // A line break after a call does not commit the model to another.
    let after_close = separator.strip_prefix(&syntax.close).unwrap_or_default();
    let space_len = after_close.len() - after_close.trim_start().len();
    let space = optional(&after_close[..space_len]);
    writer.rule(&format!("({more})* {close} {space}"))
}

/// The members for a syntax that wraps each argument in tags. `json` writes the rule for an argument that is not a bare
/// string.
fn keyed_members(
    writer: &mut LarkWriter,
    keyed: &Keyed,
    tool: &Tool,
    label: &str,
    mut json: impl FnMut(&mut LarkWriter, &Value) -> Result<String>,
) -> Result<Members> {
    let parameters = tool.parameters();
    let required: HashSet<&str> =
        parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let punctuation = Punctuation {
        first: writer.marker(&keyed.first),
        next: writer.marker(&keyed.next),
        last: writer.marker(&keyed.last),
        empty: writer.marker(&keyed.empty),
    };
    let mut members = Members { punctuation, ..Members::default() };
    for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
        let kinds = ArgumentKinds::of(schema).unwrap_or_default();
        let literals = keyed.literals(&kinds);
        let mut values = Vec::new();
        if kinds.is_text() {
            let Delimiters { start, end } = &keyed.text;
            let mut exact = Vec::from_iter(kinds.choices.iter().map(|choice| format!("{choice}{end}")));
            for literal in &literals {
                match literal.written.strip_prefix(start) {
                    Some(rest) => exact.push(rest.to_owned()),
                    None => values.push(fixed_text(&literal.written)),
                }
            }
            let text =
                writer.bare_text(&kinds.texts, exact.into_iter(), end).map_err(|cause| refusal(label, &cause))?;
            values.push(fixed_text(start) + &text);
        } else {
            let Delimiters { start, end } = &keyed.json;
            values.push(format!("{}{} {}", fixed_text(start), json(writer, schema)?, fixed_text(end)));
            // The template may spell some values differently from JSON, such as `None` or `True`.
            for literal in &literals {
                if literal.written != format!("{start}{}{end}", literal.json) {
                    values.push(fixed_text(&literal.written));
                }
            }
        }
        let value = writer.rule(&values.join(" | "));
        members.declared.push(Member {
            key: vec![fixed_text(key)],
            value,
            is_required: required.contains(key.as_str()),
        });
    }
    Ok(members)
}
