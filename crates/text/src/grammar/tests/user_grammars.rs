//! GBNF, Lark, regular expressions and choices: for an answer, and for the input of a custom tool.

use super::*;

/// A small language of patches, in the manner of those that coding agents give for a custom tool.
const PATCH: &str = r#"
start: "BEGIN" LF change+ "END" LF?
change: "file: " name LF line*
name: /(.+)/
line: ("+" | "-") /(.*)/ LF -> changed_line
%import common.LF
"#;

const NESTED: &str = r#"root ::= "(" root* ")" | "\"" [a-zé]+ "\"" "#;

#[track_caller]
fn assert_language(grammar: Result<Grammar>, valid: &[&str], invalid: &[&str]) {
    let compiled = Fixture { grammar: Some(grammar.unwrap()), ..Fixture::new(None) }.compile().unwrap();
    for text in valid {
        assert_eq!(compiled.parse(text), parsed_as("", text, &[]), "{text:?}");
    }
    for text in invalid {
        assert_eq!(compiled.parse(text), None, "{text:?}");
    }
}

#[test]
fn gbnf_is_read_as_in_llama_cpp() {
    let list = "\u{feff}# A list.\r\nroot ::= item (\r\n  \", \" item # Another.\r\n){1,2}\r\n\r\n\
                item ::= [^,0-9\\n] [\\x61-\\u0063]* | one-digit \".\" .\r\none-digit ::= [0-9]";
    assert_language(Grammar::new(list), &["xab, 1.é", "é, -c, 2.,"], &["xab", "xd, y", "a, a, a, a", "1, 2"]);
    assert_language(Grammar::new(NESTED), &["()", "(()(\"é\"))", "\"a\""], &["(", "(()", "())", "\"\"", " ()"]);
    assert_language(Grammar::new("root ::= root \"+\" root | \"1\""), &["1", "1+1+1+1"], &["1+", "+1"]);
    assert_language(Grammar::new("root ::= | \"a\" root \"b\""), &["", "aabb"], &["aab"]);
    assert_language(Grammar::new("root ::= \"a\"?"), &["", "a"], &["aa"]);
}

#[test]
fn a_rule_that_ends_in_itself_is_a_repetition() {
    for list in [r#"item ("," list)?"#, r#"item "," list | item"#, r#"item ("," (list | item) | )"#] {
        let grammar = Grammar::new(&format!("root ::= list \".\"\nlist ::= {list}\nitem ::= [a-z]"));
        assert!(grammar.as_ref().unwrap().as_regex().is_some(), "{list}");
        assert_language(grammar, &["a.", "a,b,c."], &[".", "a,.", "ab."]);
    }
    assert_language(Grammar::new(r#"root ::= "(" root ")" root | """#), &["", "(())()"], &["(()", ")("]);
}

#[test]
fn regular_expressions_are_read_as_in_python_and_javascript() {
    for (pattern, valid, invalid) in [
        (r#"{"a": \d{,2}}\Z"#, r#"{"a": 12}"#, r#"{"a": 123}"#),
        (r"\[[^[\]]+]", "[a]", "[[a]"),
        (r"[^]x[]a]", "\nx]", "x]"),
        (r"[^]a]\<[a&&b~~]\p{Lu}", "b<&É", "]<&É"),
        ("<.*?>", "<>>", "<"),
    ] {
        assert_language(Grammar::regex(pattern), &[valid], &[invalid]);
    }
    assert_language(Grammar::new("start: /<.+?>/ \\\n '.'"), &["<a>.", "<>>."], &["<a>>.", "<>."]);
}

#[test]
fn a_longer_match_never_hides_an_alternative() {
    for ending in ["", " | \"(\" root \")\""] {
        let grammar = Grammar::new(&format!("root ::= [a-z]+ \"ab\" | \"abc\" \"1\" | \"a\" \"bc2\"{ending}"));
        assert_language(grammar, &["abab", "abc1", "abc2"], &["ab", "abc"]);
    }
}

#[test]
fn lark_is_read_with_its_imports_and_ignored_space() {
    let sums = "?start: sum\nsum: atom\n  | sum \"+\" atom // Left recursion.\natom: INT | \"pi\"i | \"(\" sum \")\" [\"!\"]\n\
         %import common.INT\n%import common.WS_INLINE\n%ignore WS_INLINE";
    assert_language(Grammar::new(sums), &["1+23", "(1 + Pi)! + 4"], &["1 2", "1 +", "p i", "1!"]);
    assert_language(Grammar::new("start: CODE ~ 2..3\nCODE: \"a\"..\"c\" /[0-9]/"), &["a1c2"], &["a1", "a1d2"]);
    let patch = "BEGIN\nfile: a.txt\n+one\n-\nEND";
    assert_language(Grammar::new(PATCH), &[patch], &["BEGIN\nEND", &patch.replace('+', "*")]);
}

#[test]
fn a_regex_or_a_choice_is_the_whole_answer() {
    assert_language(Grammar::regex(r"\d{2}-(a|bc)+"), &["12-abca"], &["12-", "x12-a", "12-a "]);
    assert_language(Grammar::regex("^(yes|no)$"), &["no"], &["non"]);
    assert_language(Grammar::choice(&["a.*", "a", "é\"\n"]), &["a.*", "a", "é\"\n"], &["ab", ""]);
}

#[test]
fn a_bad_grammar_is_refused_with_its_cause() {
    let deep = format!("root ::= {}\"a\"{}", "(".repeat(9999), ")".repeat(9999));
    for (text, cause) in [
        ("root ::= item", "no rule `item`"),
        ("item ::= \"a\"", "`root`"),
        ("root ::= \"a\"\nitem ::= \"b", "line 2"),
        ("root ::= [z-a]", "line 1"),
        ("root ::= \"a\"{3,2}", "line 1"),
        ("root ::= \"a\"{99999999999}", "line 1"),
        ("start: /(?<=a)b/", "look-"),
        ("start: /a.*?bc/", "lazy"),
        ("start: \"a\"\n%extend start: \"b\"", "`%extend`"),
        ("start: X\n%import other.X", "line 2"),
        (&deep, "64"),
        (&" ".repeat(300_000), "256 KiB"),
    ] {
        let message = Grammar::new(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let mut empty = Fixture { grammar: Grammar::new("root ::= root").ok(), ..Fixture::new(None) };
    empty.chat.think = Some(false);
    assert!(empty.compile().is_err_and(|error| error.to_string().contains("no text matches")));
}

#[test]
fn the_input_of_a_custom_tool_follows_its_grammar_in_every_syntax() {
    for (grammar, valid, invalid) in [
        (PATCH, "BEGIN\nfile: a \"b\".txt\n+\\é\nEND", "BEGIN\nfile: a\n*\nEND"),
        (NESTED, "((\"é\")())", "((\"é\")()"),
    ] {
        let schema = json!({"type": "string", "x-grammar": {"syntax": "lark", "definition": grammar}});
        let mut fixture = Fixture::new(None);
        fixture.chat.set_tools(vec![Tool::new("f", "", json!({"properties": {"input": schema}})).unwrap()]);
        let call = |text: &str| tagged("f", &json!({"input": text}).to_string());
        assert_eq!(fixture.parse(&call(valid)), parsed_as("", "", &[("f", json!({"input": valid}))]));
        assert_eq!(fixture.parse(&call(invalid)), None);
    }
    let schema = json!({"type": "string", "x-grammar": {"syntax": "lark", "definition": PATCH}});
    let keyed = with_argument_schema(Some("keyed"), schema);
    let patch = "BEGIN\nfile: \"a\"\n+b\nEND";
    assert_eq!(keyed.compile().unwrap().argument(Some("keyed"), patch), Some(patch.into()));
    assert_eq!(keyed.compile().unwrap().argument(Some("keyed"), "BEGIN\nEND"), None);
}
