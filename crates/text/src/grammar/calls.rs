//! Writes the grammar of tool calls in a model's syntax.

use std::collections::HashSet;

use serde_json::Value;
use tokenmill_core::Result;

use super::{
    lark::{LarkWriter, fixed, quoted},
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

/// The rules for the calls of one reply.
pub(super) struct Calls<'a> {
    pub call_format: &'a ToolCallFormat,
    /// Each tool's name, and the rule for its arguments.
    tools: Vec<(&'a str, String)>,
    /// What comes between a name and its arguments.
    lead: String,
    /// The rule for any tool's name and then its arguments.
    name_first: String,
    /// The rule for any tool's arguments and then its name. It matches nothing if the syntax has no such order.
    arguments_first: String,
    /// The rule for all that follows the first call.
    rest: String,
}

impl Trigger {
    /// The body of a terminal that matches what [`Marker::find`] does.
    pub(super) fn pattern(&self) -> String {
        let piece = |piece: &MarkerPart| match piece {
            MarkerPart::Text(text) => quoted(text) + " ",
            MarkerPart::Gap(_) => r"/\s*/ ".into(),
            MarkerPart::Id => ID_CHARACTER.repeat(CALL_ID.len()),
        };
        self.marker.pieces().iter().map(piece).collect()
    }
}

/// A marker as part of a rule. A gap may be omitted but not widened, or a model that favours white space would fill
/// each one.
fn flexible(marker: &Marker) -> String {
    let piece = |piece: &MarkerPart| match piece {
        MarkerPart::Text(text) => fixed(text),
        MarkerPart::Gap(written) => optional(written),
        MarkerPart::Id => ID_CHARACTER.repeat(CALL_ID.len()),
    };
    marker.pieces().iter().map(piece).collect()
}

fn optional(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("({})? ", fixed(text)) }
}

impl<'a> Calls<'a> {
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
                Arguments::Keyed(keyed) => {
                    let members = keyed_members(writer, keyed, tool, |writer, schema| {
                        value(writer, schema, Notation::Arguments)
                    })?;
                    let rule = writer.count_parts(members.listed.len()).and_then(|()| members.in_any_order(writer));
                    rule.map_err(|cause| refusal(&label, &cause))?
                }
            };
            tools.push((tool.name(), arguments));
        }
        let lead = match &syntax.arguments {
            Arguments::Json(lead) => writer.rule(&(flexible(&Marker::new(lead)) + "\"\"")),
            _ => String::new(),
        };
        let named = tools.iter().map(|(name, arguments)| format!("{}{lead} {arguments}", fixed(name)));
        let name_first = writer.rule(&Vec::from_iter(named).join(" | "));
        let mut arguments_first = String::from("NEVER");
        if let Some(reversed) = syntax.reversed() {
            let lead = writer.rule(&flexible(&Marker::new(&reversed.name_lead)));
            let named =
                tools.iter().map(|(name, arguments)| format!("{arguments} {lead} {}", fixed(&format!("{name}\""))));
            arguments_first = writer.rule(&Vec::from_iter(named).join(" | "));
        }
        let rest = rest(writer, call_format, &name_first, &arguments_first);
        Ok(Self { call_format, tools, lead, name_first, arguments_first, rest })
    }

    /// The calls from their first character.
    pub fn whole(&self) -> String {
        let syntax = &self.call_format.syntax;
        let mut first = format!("{}{}", flexible(&syntax.open_marker(&syntax.open)), self.name_first);
        if let Some(reversed) = syntax.reversed() {
            first += &format!(" | {}{}", flexible(&syntax.open_marker(&reversed.open)), self.arguments_first);
        }
        format!("({first}) {}", self.rest)
    }

    /// The calls from the end of a trigger.
    pub fn after(&self, trigger: &Trigger) -> String {
        let first = match &trigger.next {
            AfterTrigger::Name(begun) if begun.is_empty() => self.name_first.clone(),
            AfterTrigger::Name(begun) => self.any_tool(|name, arguments| {
                Some(format!("{}{} {arguments}", fixed(name.strip_prefix(begun)?), self.lead))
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

    fn any_tool(&self, body: impl Fn(&str, &str) -> Option<String>) -> String {
        Vec::from_iter(self.tools.iter().filter_map(|(name, arguments)| body(name, arguments))).join(" | ")
    }
}

/// A rule for any further calls, and the marker that closes the last.
fn rest(writer: &mut LarkWriter, call_format: &ToolCallFormat, name_first: &str, arguments_first: &str) -> String {
    let syntax = &call_format.syntax;
    let marker = |text: &str| flexible(&Marker::new(text));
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
    let space = optional(&after_close[..after_close.len() - after_close.trim_start().len()]);
    writer.rule(&format!("({more})* {close} {space}"))
}

/// The arguments of a syntax that has a tag for each. `json` writes the rule for one that is not a bare string.
fn keyed_members(
    writer: &mut LarkWriter,
    keyed: &Keyed,
    tool: &Tool,
    mut json: impl FnMut(&mut LarkWriter, &Value) -> Result<String>,
) -> Result<Members> {
    let parameters = tool.parameters();
    let required: HashSet<&str> =
        parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let [first, next, last, empty] =
        [&keyed.first, &keyed.next, &keyed.last, &keyed.empty].map(|marker| writer.marker(marker));
    let mut members = Members { punctuation: Punctuation { first, next, last, empty }, ..Members::default() };
    for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
        let forms = ArgumentKinds::of(schema).unwrap_or_default();
        let literals = keyed.literals(&forms);
        let mut values = Vec::new();
        if forms.is_text() {
            let Delimiters { start, end } = &keyed.text;
            let mut exact = Vec::from_iter(forms.choices.iter().map(|choice| format!("{choice}{end}")));
            for literal in &literals {
                match literal.written.strip_prefix(start) {
                    Some(rest) => exact.push(rest.to_owned()),
                    None => values.push(fixed(&literal.written)),
                }
            }
            values.push(fixed(start) + &writer.bare_text(&forms.texts, exact.into_iter(), end));
        } else {
            let Delimiters { start, end } = &keyed.json;
            values.push(format!("{}{} {}", fixed(start), json(writer, schema)?, fixed(end)));
            let not_json = literals.iter().filter(|literal| literal.written != format!("{start}{}{end}", literal.json));
            values.extend(not_json.map(|literal| fixed(&literal.written)));
        }
        let value = writer.rule(&values.join(" | "));
        members.listed.push(Member { key: vec![fixed(key)], value, is_required: required.contains(key.as_str()) });
    }
    Ok(members)
}
