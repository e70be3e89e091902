//! The limits, the refusals and the syntax of calls. `tests/library/ollama.rs` compares prompts with Ollama's.

use serde_json::json;

use super::GoTemplate;
use crate::tools::NativeTools;

fn render(source: &str) -> Result<String, String> {
    let variables = json!({"messages": [{"role": "user", "content": "café"}]});
    let template = GoTemplate::new(source.to_owned(), "t".into());
    template.render(variables.as_object().unwrap()).map_err(|error| error.to_string())
}

#[test]
fn a_fault_is_named() {
    let parentheses = format!("{{{{ {}1{} }}}}", "(".repeat(999), ")".repeat(999));
    for (source, expected) in [
        ("{{ if .Prompt }}", "without its `end`"),
        ("{{ end }}", "outside any block"),
        ("{{ .Prompt", "without its `}}`"),
        ("{{ \"a }}", "string without an end"),
        ("{{ $x }}", "`$x` without declaring"),
        ("{{ if 1 }}{{ $x := 1 }}{{ end }}{{ $x }}", "`$x` without declaring"),
        ("{{ template \"a\" }}", "`template`"),
        ("{{ urlquery .Prompt }}", "`urlquery`"),
        ("{{ slice .Prompt 4 }}", "`slice`"),
        ("{{ index .Messages 1 }}", "`index`"),
        ("{{ range .Messages }}{{ .Colour }}{{ end }}", "`Colour`"),
        (&"{{ if 1 }}".repeat(999), "levels deep"),
        (&parentheses, "levels deep"),
        ("{{ range 9999999999 }}{{ end }}", "too long"),
        ("{{ $x := .Prompt }}{{ range 64 }}{{ $x = print $x $x }}{{ end }}", "too much"),
    ] {
        let message = render(source).unwrap_err();
        assert!(message.contains(expected) && message.contains("give another"), "{message}");
    }
}

#[test]
fn every_prefix_of_a_template_gives_a_prompt_or_an_error() {
    let source = r#"{{- /* é */ -}} {{ range $i, $m := .Messages }}{{ (index $.Messages $i).Content | printf "\u00e9%q" }}{{ end }}"#;
    assert_eq!(render(source).unwrap(), "é\"café\"");
    let failures = source.char_indices().filter(|&(end, _)| render(&source[..end]).is_err()).count();
    assert!(failures > 100, "{failures}");
}

#[test]
fn calls_are_native_even_if_tools_are_shown_only_with_the_last_question() {
    let source = r#"{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}
        {{- if and $last (eq .Role "user") }}{{ $.Tools }}{{ end }}{{ .Role }}: {{ .Content }}
        {{- with .ToolCalls }}<tool_call>{{ range . }}{{ .Function.Name }} {{ .Function.Arguments }};{{ end }}</tool_call>
        {{- end }}{{ end }}"#;
    let template = GoTemplate::new(source.to_owned(), "t".into());
    let render =
        |messages, tools: &[_]| template.render(json!({"messages": messages, "tools": tools}).as_object()?).ok();
    let syntax = NativeTools::find_in_go_template(render).unwrap().syntax;
    assert_eq!([&syntax.open, &syntax.close], ["<tool_call>", ";</tool_call>"]);
    assert_eq!(syntax.separator.as_deref(), Some(";</tool_call>\n<tool_call>"));
}

#[test]
fn an_empty_answer_loses_no_question() {
    let said = |role: &str, content: &str| json!({"role": role, "content": content});
    let variables = json!({"messages": [said("user", "One"), said("assistant", ""), said("user", "Two")]});
    let template = GoTemplate::new("Q: {{ .Prompt }} A: {{ .Response }};".into(), "t".into());
    assert_eq!(template.render(variables.as_object().unwrap()).unwrap(), "Q: One A: ;Q: Two A: ");
}

#[test]
fn calls_in_a_list_are_parted_by_commas_even_if_the_template_writes_none() {
    let source = r#"{{ json .Tools }}{{ range .Messages }}<{{ .Role }}>{{ .Content }}{{ if .ToolCalls }}[CALLS] [
        {{- range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}]
        {{- end }}</s>{{ end }}"#;
    let template = GoTemplate::new(source.into(), "t".into());
    let render = |messages, tools: &[_]| {
        template.render(json!({"messages": messages, "tools": tools}).as_object().unwrap()).ok()
    };
    let native = NativeTools::find_in_go_template(render).unwrap();
    assert_eq!(native.syntax.separator.as_deref(), Some(r#"}, {"name": ""#));
}
