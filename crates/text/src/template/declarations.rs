//! Fits the declarations of tools to Harmony's template, which writes them as TypeScript types. No other format can
//! stand in for it, so it must take every tool and show all its parameters.

use serde_json::Value;

use crate::{
    schema::visit,
    tools::{Tool, probes_in, tool_json},
};

/// The tools as the template is to get them. `render` applies the template to a short chat with some tools.
pub(super) fn fit_to_harmony(tools: &[Tool], render: impl Fn(&[Value]) -> Option<String>) -> Vec<Value> {
    let mut fitted = Vec::from_iter(tools.iter().map(|tool| with_text_fields(tool_json(tool).clone())));
    let hidden = hidden_parameters(&fitted, render);
    for ((fitted, tool), _) in fitted.iter_mut().zip(tools).zip(hidden).filter(|(_, is_hidden)| *is_hidden) {
        let description = &mut fitted["function"]["description"];
        let own = description.as_str().unwrap_or_default();
        *description = format!("{own}\n// JSON Schema of its parameters: {}", tool.parameters()).into();
    }
    fitted
}

/// The template adds descriptions and some defaults to a string, which fails unless they are strings.
fn with_text_fields(mut tool: Value) -> Value {
    let function = &mut tool["function"];
    if function["description"].is_null() {
        function["description"] = "".into();
    }
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    for (_, schema) in properties.into_iter().flatten() {
        let is_choice = schema.get("enum").is_some() || schema.get("oneOf").is_some();
        if let Some(default) = schema.get_mut("default").filter(|default| is_choice && !default.is_string()) {
            *default = default.to_string().into();
        }
    }
    tool
}

/// For each tool, whether the template leaves out the name of some property or the values of some `enum` or `const`. It
/// writes `any` for a `$ref`, an `anyOf` and a long type of items, and shows only the `enum` of a string.
fn hidden_parameters(tools: &[Value], render: impl Fn(&[Value]) -> Option<String>) -> Vec<bool> {
    let mut probes = tools.to_vec();
    let mut count = 0;
    let mut ranges = Vec::new();
    for tool in &mut probes {
        let start = count;
        if let Some(parameters) = tool.pointer_mut("/function/parameters") {
            _ = visit(parameters, 0, &mut |fields| {
                if let Some(Value::Object(properties)) = fields.get_mut("properties") {
                    // A longer name can only hide more, so nothing is taken for shown that is not.
                    let named = std::mem::take(properties).into_iter().zip(count..);
                    *properties = named.map(|((name, schema), at)| (format!("probe_{at}_{name}"), schema)).collect();
                    count += properties.len();
                }
                for (keyword, values) in fields.iter_mut().filter(|(key, _)| matches!(key.as_str(), "enum" | "const")) {
                    let probe = Value::from(format!("probe_{count}_{values}"));
                    *values = if keyword == "enum" { [probe].into() } else { probe };
                    count += 1;
                }
                Ok(())
            });
        }
        ranges.push(start..count);
    }
    let shown = render(&probes).map(|text| probes_in(&text)).unwrap_or_default();
    ranges.into_iter().map(|mut range| !range.all(|index| shown.contains(&index))).collect()
}
