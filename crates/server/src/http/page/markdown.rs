//! Parses a reply's Markdown for the chat page, with pulldown-cmark.
//!
//! The result is a flat JSON list from which the page builds DOM nodes, so nothing is ever parsed as HTML. A string is
//! a text node, an object opens the element `tag` with the other members as its properties, and `null` closes it.
//! A `pre` also has the `language` of its code.

use std::ops::Range;

use pulldown_cmark::{Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use super::highlight;

/// The longest text. The page shows a longer reply as plain text.
const MAX_TEXT_BYTES: usize = 1 << 20;

/// The longest result.
const MAX_JSON_BYTES: usize = 4 << 20;

/// The deepest nesting of elements. What lies deeper is shown as it was written.
const MAX_DEPTH: usize = 32;

/// The most cells in all tables together. With more, tables are shown as they were written.
const MAX_CELLS: usize = 1 << 18;

/// The most code that is highlighted in one text, since highlighting makes it many times longer. The rest is plain.
const MAX_HIGHLIGHTED_BYTES: usize = 64 << 10;

const LINK_SCHEMES: [&str; 3] = ["http:", "https:", "mailto:"];

/// Returns `None` if the text or the result is over its limit.
pub fn to_nodes(text: &str) -> Option<String> {
    if text.len() > MAX_TEXT_BYTES {
        return None;
    }
    let mut options = Options::ENABLE_STRIKETHROUGH;
    options.set(Options::ENABLE_TABLES, most_cells(text) <= MAX_CELLS);
    let mut writer = NodeWriter { source: text, ..NodeWriter::default() };
    let mut events = Parser::new_ext(text, options).into_offset_iter().peekable();
    while let Some((event, span)) = events.next() {
        let next = events.peek().map(|(next, _)| next);
        writer.event(event, span, next);
        if writer.json.len() > MAX_JSON_BYTES {
            return None;
        }
    }
    writer.flush_text();
    Some(format!("[{}]", writer.json))
}

/// An upper bound on the cells of all tables. The parser pads short rows, so cells can far outnumber bytes.
fn most_cells(text: &str) -> usize {
    let cells = |block: &str| {
        let columns = block.lines().map(|line| line.matches('|').count()).max().unwrap_or(0);
        columns.saturating_mul(block.split(['\n', '\r']).count())
    };
    text.split("\n\n").map(cells).fold(0, usize::saturating_add)
}

#[derive(Default)]
struct NodeWriter<'source> {
    source: &'source str,
    /// The items of the list so far.
    json: String,
    /// Text that is not yet in `json`. Adjacent pieces become one node.
    text: String,
    /// What to write at the end of each tag that is open.
    endings: Vec<Ending<'source>>,
    /// How many tags are open in one that is shown as it was written, including that one.
    skipped_depth: usize,
    /// The columns of the current table, and the position in it.
    alignments: Vec<Alignment>,
    column: usize,
    is_in_table_head: bool,
    /// The length of all code blocks so far.
    code_bytes: usize,
}

enum Ending<'source> {
    /// Closes this many elements.
    Close(usize),
    Text(&'source str),
    /// Closes a code block in this language.
    Code(String),
}

impl<'source> NodeWriter<'source> {
    fn event(&mut self, event: Event, span: Range<usize>, next: Option<&Event>) {
        match event {
            Event::Start(_) if self.skipped_depth > 0 => self.skipped_depth += 1,
            Event::End(_) if self.skipped_depth > 0 => self.skipped_depth -= 1,
            _ if self.skipped_depth > 0 => {}
            Event::Start(tag) => self.start(tag, span, matches!(next, Some(Event::End(_)))),
            Event::End(_) => match self.endings.pop() {
                Some(Ending::Close(count)) => self.close(count),
                Some(Ending::Text(text)) => self.text += text,
                Some(Ending::Code(language)) => self.end_code(&language),
                None => {}
            },
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                let ends_block = matches!(next, Some(Event::End(TagEnd::CodeBlock | TagEnd::HtmlBlock)));
                self.text += text.strip_suffix('\n').filter(|_| ends_block).unwrap_or(&text);
            }
            Event::Code(code) => {
                self.open(&json!({"tag": "code"}));
                self.text += &code;
                self.close(1);
            }
            Event::SoftBreak | Event::HardBreak => self.text.push('\n'),
            Event::Rule => {
                self.open(&json!({"tag": "hr"}));
                self.close(1);
            }
            _ => self.text += &self.source[span],
        }
    }

    fn start(&mut self, tag: Tag, span: Range<usize>, is_empty: bool) {
        if self.endings.len() == MAX_DEPTH {
            return self.show_as_written(span);
        }
        if let Some(marks) = self.literal_marks(&tag, span.clone()) {
            self.text += marks;
            return self.endings.push(Ending::Text(marks));
        }
        let element = match tag {
            Tag::Paragraph | Tag::HtmlBlock => json!({"tag": "p"}),
            Tag::Heading { level, .. } => json!({"tag": level.to_string()}),
            Tag::BlockQuote(_) => json!({"tag": "blockquote"}),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => return self.start_code(&info),
            Tag::CodeBlock(CodeBlockKind::Indented) => return self.start_code(""),
            Tag::List(Some(start)) => json!({"tag": "ol", "start": start}),
            Tag::List(None) => json!({"tag": "ul"}),
            Tag::Item => json!({"tag": "li"}),
            Tag::Table(alignments) => {
                self.alignments = alignments;
                json!({"tag": "table"})
            }
            Tag::TableHead | Tag::TableRow => {
                self.is_in_table_head = tag == Tag::TableHead;
                self.column = 0;
                json!({"tag": "tr"})
            }
            Tag::TableCell => self.next_cell(),
            Tag::Emphasis => json!({"tag": "em"}),
            Tag::Strong => json!({"tag": "strong"}),
            Tag::Strikethrough => json!({"tag": "del"}),
            // An image becomes a link too, since loading it would tell its host what the model put in the address.
            Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. } => {
                match link(link_type, &dest_url) {
                    Some(link) if !is_empty => link,
                    _ => return self.show_as_written(span),
                }
            }
            _ => return self.show_as_written(span),
        };
        self.open(&element);
        self.endings.push(Ending::Close(1));
    }

    /// The marks of what CommonMark reads as emphasis, if a model more likely meant them as text: those in `2*3*4`,
    /// `x**2+y**2`, `__init__` and `~5~`.
    fn literal_marks(&self, tag: &Tag, span: Range<usize>) -> Option<&'source str> {
        let written = &self.source[span.clone()];
        let follows_word = self.source[..span.start].ends_with(|it: char| it.is_ascii_alphanumeric());
        let is_identifier = || written.starts_with('_') && written.chars().all(|it| it.is_alphanumeric() || it == '_');
        match tag {
            Tag::Emphasis if follows_word => written.get(..1),
            Tag::Strong if follows_word || is_identifier() => written.get(..2),
            Tag::Strikethrough if !written.starts_with("~~") => written.get(..1),
            _ => None,
        }
    }

    /// `info` is what follows the opening fence, such as `rust,no_run`.
    fn start_code(&mut self, info: &str) {
        let language = info.split([' ', '\t', ',', ':']).next().unwrap_or_default();
        self.open(&json!({"tag": "pre", "language": language}));
        self.open(&json!({"tag": "code"}));
        self.endings.push(Ending::Code(language.to_owned()));
    }

    fn end_code(&mut self, language: &str) {
        let code = std::mem::take(&mut self.text);
        self.code_bytes += code.len();
        let language = if self.code_bytes <= MAX_HIGHLIGHTED_BYTES { language } else { "" };
        for (class, text) in highlight::pieces(language, &code) {
            if let Some(class) = class {
                self.open(&json!({"tag": "span", "className": class}));
                self.text += text;
                self.close(1);
            } else {
                self.text += text;
            }
        }
        self.close(2);
    }

    fn next_cell(&mut self) -> Value {
        let mut cell = json!({"tag": if self.is_in_table_head { "th" } else { "td" }});
        match self.alignments.get(self.column) {
            Some(Alignment::Center) => cell["className"] = "center".into(),
            Some(Alignment::Right) => cell["className"] = "right".into(),
            _ => {}
        }
        self.column += 1;
        cell
    }

    fn show_as_written(&mut self, span: Range<usize>) {
        self.text += &self.source[span];
        self.skipped_depth = 1;
    }

    fn open(&mut self, element: &Value) {
        self.flush_text();
        self.push(element);
    }

    fn close(&mut self, count: usize) {
        self.flush_text();
        for _ in 0..count {
            self.push(&Value::Null);
        }
    }

    fn flush_text(&mut self) {
        if !self.text.is_empty() {
            let text = std::mem::take(&mut self.text);
            self.push(&text.into());
        }
    }

    fn push(&mut self, item: &Value) {
        if !self.json.is_empty() {
            self.json.push(',');
        }
        self.json += &item.to_string();
    }
}

/// The element for a link, if its scheme is safe.
fn link(link_type: LinkType, destination: &str) -> Option<Value> {
    let url = if link_type == LinkType::Email { format!("mailto:{destination}") } else { destination.to_owned() };
    let has_scheme = |scheme: &str| url.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    let is_safe = LINK_SCHEMES.into_iter().any(has_scheme);
    is_safe.then(|| json!({"tag": "a", "href": url, "title": url, "target": "_blank", "rel": "noopener noreferrer"}))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The nodes, with each element as `tag{...}`, and a link as `a:URL{...}`.
    fn outline(text: &str) -> String {
        let nodes: Vec<Value> = serde_json::from_str(&to_nodes(text).unwrap()).unwrap();
        let show = |node: &Value| match node {
            Value::String(text) => text.clone(),
            Value::Null => "}".to_owned(),
            _ => {
                let href = node["href"].as_str().map(|href| format!(":{href}")).unwrap_or_default();
                format!("{}{href}{{", node["tag"].as_str().unwrap())
            }
        };
        nodes.iter().map(show).collect()
    }

    #[test]
    fn arithmetic_names_and_html_keep_every_character() {
        for text in [
            "2 * 3 * 4",
            "2*3*4",
            "x**2 + y**2",
            "snake_case_name and _private",
            "__init__ and __name__",
            "~5~ or ~10",
            "C:\\dir and a | b",
            "Vec<String> and <b>this</b>",
            "<script>\nalert(1)\n</script>",
            "**not yet closed",
        ] {
            assert_eq!(outline(text), format!("p{{{text}}}"));
        }
    }

    #[test]
    fn structure_is_parsed() {
        for (text, expected) in [
            ("# A\n*b* __c d__ ~~e~~ ***f***\n\n---", "h1{A}p{em{b} strong{c d} del{e} em{strong{f}}}hr{}"),
            ("``a ` b``", "p{code{a ` b}}"),
            ("1. a\n   - b\n     - c\n2. d", "ol{li{aul{li{bul{li{c}}}}}li{d}}"),
            ("| a | b |\n| - | -: |\n| `c\\|d` |", "table{tr{th{a}th{b}}tr{td{code{c|d}}td{}}}"),
            ("```text\nlet a = *b;\n\n# c", "pre{code{let a = *b;\n\n# c}}"),
            ("```\n```rust\na\n```", "pre{code{```rust\na}}"),
            ("> a\nb", "blockquote{p{a\nb}}"),
        ] {
            assert_eq!(outline(text), expected);
        }
    }

    #[test]
    fn code_is_highlighted_and_keeps_every_character() {
        for (text, code) in [
            ("```Python title\nif é:\n\treturn '<b>' # c\n```", "span{if} é:\n\tspan{return} span{'<b>'} span{# c}"),
            ("```rust,no_run\nlet a = \"open", "span{let} a = span{\"open}"),
            ("```c++\nreturn 1; // a", "span{return} span{1}; span{// a}"),
            ("```unknown\nreturn 1", "return 1"),
            ("    if a:\n        b**2", "if a:\n    b**2"),
        ] {
            assert_eq!(outline(text), format!("pre{{code{{{code}}}}}"));
        }

        let block = format!("```json\n{}\n```\n", "1,".repeat(MAX_HIGHLIGHTED_BYTES / 2));
        assert_eq!(outline(&block.repeat(2)).matches("span").count(), MAX_HIGHLIGHTED_BYTES / 2);
    }

    #[test]
    fn only_safe_schemes_become_links_and_no_image_loads() {
        assert_eq!(outline("[*a*](HTTPS://a.invalid/b_(c))"), "p{a:HTTPS://a.invalid/b_(c){em{a}}}");
        assert_eq!(outline("![a](http://a.invalid/a.png)"), "p{a:http://a.invalid/a.png{a}}");
        assert_eq!(outline("<a@a.invalid>"), "p{a:mailto:a@a.invalid{a@a.invalid}}");
        for text in [
            "[*a*](javascript:alert(1))",
            "[a](java&#115;cript:b)",
            "<javascript:b>",
            "![a](data:image/png,b)",
            "![](http://a.invalid/a.png)",
            "f[i](x)",
        ] {
            assert_eq!(outline(text), format!("p{{{text}}}"));
        }
    }

    #[test]
    fn depth_and_size_are_limited() {
        let deep = outline(&format!("{}a", ">".repeat(100_000)));
        assert_eq!(deep.matches('{').count(), 32);
        assert_eq!(deep.matches('>').count(), 100_000 - 32);

        let padded = format!("{}|\n{}|\n{}\n", "|a".repeat(500), "|-".repeat(500), "b\n".repeat(500));
        assert!(!outline(&padded.repeat(2)).contains("table"));

        assert!(to_nodes(&"a".repeat(1 << 20)).is_some());
        assert!(to_nodes(&"a".repeat((1 << 20) + 1)).is_none());
        assert!(to_nodes(&"#\n".repeat(1 << 19)).is_none());
    }
}
