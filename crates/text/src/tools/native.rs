//! A model's own call syntax, and how much of the work its chat template does.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{CallPiece, CallSyntax, Tool, probe, python_args::write_value};

pub(crate) struct NativeTools {
    pub syntax: Arc<CallSyntax>,
    /// Whether the template shows its `tools` variable. Otherwise they go in the [instructions](Self::instructions).
    pub template_declares_tools: bool,
    /// Whether the template shows a message's `tool_calls`. Otherwise they are written into its text.
    pub template_writes_calls: bool,
    pub is_harmony: bool,
}

impl NativeTools {
    pub fn harmony() -> Self {
        Self { is_harmony: true, ..Self::of_template(CallSyntax::harmony()) }
    }

    /// For a template that does all the work.
    fn of_template(syntax: CallSyntax) -> Self {
        Self { syntax: Arc::new(syntax), template_declares_tools: true, template_writes_calls: true, is_harmony: false }
    }

    /// Probes a template for its syntax, or for what it does with a `known` one. `render` applies it to some messages
    /// and tools.
    pub fn find(known: Option<&CallSyntax>, render: impl Fn(Vec<Value>, &[Value]) -> Option<String>) -> Option<Self> {
        let Some(syntax) = known else { return probe::find_syntax(&render).map(Self::of_template) };
        let template_writes_calls = probe::writes_calls(syntax, &render);
        (template_writes_calls || probe::shows_results(syntax, &render)).then(|| Self {
            template_declares_tools: probe::declares_tools(&render),
            template_writes_calls,
            ..Self::of_template(syntax.clone())
        })
    }

    /// As [`Self::find`], for Ollama's Go templates. Some show the tools only while the user has the last word.
    pub fn find_in_go_template(render: impl Fn(Vec<Value>, &[Value]) -> Option<String>) -> Option<Self> {
        let mut syntax = probe::syntax_of_turn(&render, &[])?;
        // Those for Qwen put all calls inside one pair of tags, but the model writes a pair for each.
        if syntax.open.starts_with("<tool_call>") && syntax.close.ends_with("</tool_call>") {
            syntax.separator = Some(format!("{}\n{}", syntax.close, syntax.open));
        }
        // Those for Mistral write a list without its commas, but the model writes JSON.
        if let Some(list_start) = syntax.open.find("[{")
            && syntax.close.starts_with('}')
        {
            syntax.separator = Some(format!("}}, {}", &syntax.open[list_start + 1..]));
        }
        (probe::declares_tools(&render) && probe::shows_results(&syntax, &render)).then(|| Self::of_template(syntax))
    }

    /// Describes the tools and the form of a call. The headings are those that DeepSeek V3.1 was trained on.
    pub fn instructions(&self, tools: &[Tool]) -> Vec<CallPiece> {
        let mut text = String::from("## Tools\nYou have access to the following tools:\n");
        for tool in tools {
            let description = tool.0["function"]["description"].as_str().unwrap_or_default();
            let parameters = write_value(&tool.schema(), &[]);
            text += &format!("\n### {}\nDescription: {description}\n\nParameters: {parameters}\n", tool.name());
        }
        text += "\nTo call a tool, use exactly this format, with arguments that follow the tool's Parameters:\n";
        let mut pieces = vec![CallPiece::Text(text)];
        pieces.extend(self.syntax.write_calls(&[("tool_name", &json!({"parameter": "value"}))], 0));
        pieces
    }
}
