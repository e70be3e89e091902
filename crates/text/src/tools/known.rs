//! The call syntaxes that cannot be learned by probing, since their published templates leave out the tools or the
//! calls, or number the calls. Each is recognised by a token and by its template's source.

use super::{Arguments, CALL_INDEX, CallSyntax};

const DEEPSEEK_TAG: &str = "<｜tool▁calls▁begin｜>";
const GRANITE_TAG: &str = "<|tool_call|>";
const KIMI_TAG: &str = "<|tool_calls_section_begin|>";
const LFM2_TAG: &str = "<|tool_call_start|>";

/// The syntax of a model that has these tokens and this template, if it is one of those here.
pub(crate) fn known_syntax(is_token: impl Fn(&str) -> bool, template: &str) -> Option<CallSyntax> {
    let has = |tag: &str| is_token(tag) && template.contains(tag);
    if has(DEEPSEEK_TAG) {
        Some(if template.contains("```json") { deepseek_v3() } else { deepseek_v3_1() })
    } else if has(KIMI_TAG) {
        Some(kimi_k2())
    } else if has(GRANITE_TAG) && template.contains("available_tools") {
        Some(granite_3())
    } else if has(LFM2_TAG) || (is_token(LFM2_TAG) && template.contains("List of tools: ")) {
        Some(lfm2())
    } else {
        None
    }
}

/// DeepSeek R1 has it too.
fn deepseek_v3() -> CallSyntax {
    let start = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>";
    let end = "\n```<｜tool▁call▁end｜>";
    CallSyntax {
        open: format!("{DEEPSEEK_TAG}{start}"),
        arguments: Arguments::Json("\n```json\n".into()),
        separator: Some(format!("{end}\n{start}")),
        close: format!("{end}<｜tool▁calls▁end｜>"),
    }
}

fn deepseek_v3_1() -> CallSyntax {
    let start = "<｜tool▁call▁begin｜>";
    let end = "<｜tool▁call▁end｜>";
    CallSyntax {
        open: format!("{DEEPSEEK_TAG}{start}"),
        arguments: Arguments::Json("<｜tool▁sep｜>".into()),
        separator: Some(format!("{end}{start}")),
        close: format!("{end}<｜tool▁calls▁end｜>"),
    }
}

fn granite_3() -> CallSyntax {
    CallSyntax {
        open: format!("{GRANITE_TAG}[{{\"name\": \""),
        arguments: Arguments::Json("\", \"arguments\": ".into()),
        separator: Some("}, {\"name\": \"".into()),
        close: "}]".into(),
    }
}

fn kimi_k2() -> CallSyntax {
    let start = "<|tool_call_begin|>functions.";
    let end = "<|tool_call_end|>";
    CallSyntax {
        open: format!("{KIMI_TAG}{start}"),
        arguments: Arguments::Json(format!(":{CALL_INDEX}<|tool_call_argument_begin|>")),
        separator: Some(format!("{end}{start}")),
        close: format!("{end}<|tool_calls_section_end|>"),
    }
}

fn lfm2() -> CallSyntax {
    CallSyntax {
        open: format!("{LFM2_TAG}["),
        arguments: Arguments::Python,
        separator: Some(", ".into()),
        close: "]<|tool_call_end|>".into(),
    }
}
