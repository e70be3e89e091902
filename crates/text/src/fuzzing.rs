//! Reads a fuzzer's bytes as a reply that may call tools, both freely and under the grammar.

use std::{cell::OnceCell, path::Path};

use serde_json::{Value, json};

use crate::{
    AnswerFormat, Chat, Detokenizer, GrammarCompiler, GrammarMatcher, Message, PreparedPrompt, Prompt,
    ReplyConstraints, ReplyStart, TextProcessor, Token, Tool, ToolCallFormat, ToolChoice, reply::ToolCallParser,
};

const TEMPLATES: [&str; 6] = ["tagged", "keyed", "marked", "listed", "bare", "terse"];

/// It is past the vocabulary of every tiny model.
const STOP: u32 = 512;

/// A request with tools, ready for its first token.
struct Request {
    tokenizer: TextProcessor,
    words: Vec<Vec<u8>>,
    reply_start: ReplyStart,
    call_format: ToolCallFormat,
    matcher: GrammarMatcher,
}

impl Request {
    fn new(fixtures: &Path, template: &str, choice: ToolChoice) -> Self {
        let chat_template = Some(fixtures.join(format!("templates/{template}.jinja")));
        let model = fixtures.join(if template == "terse" { "tiny/gemma4" } else { "tiny/qwen3" });
        let tokenizer = TextProcessor::open(model, chat_template.as_deref()).unwrap();
        let properties = json!({
            "port": {"type": "string"}, "ports": {"type": ["string", "null"]}, "unit": {"enum": ["m", "ft"]},
            "days": {"type": "array", "items": {"type": "number"}}, "notes": {"type": "object"}, "on": {"type": "boolean"},
        });
        let tide = Tool::new("tide", "", json!({"properties": properties, "required": ["port"]}));
        let mut chat = Chat::new(vec![Message::user("Go")]);
        chat.set_tools(vec![tide.unwrap(), Tool::new("tides", "", Value::Null).unwrap()]);
        chat.tool_choice = choice;
        let PreparedPrompt { reply_start, may_think, call_format, .. } =
            tokenizer.prepare(&Prompt::from(chat), AnswerFormat::Text, None).unwrap();
        let words = Vec::from_iter((0..STOP).map(|id| tokenizer.reply_bytes(id, true)));
        let constraints = ReplyConstraints {
            reply_start,
            may_think,
            tags: tokenizer.reasoning_tags(),
            schema: None,
            is_lenient: false,
            grammar: None,
            call_format: call_format.as_ref(),
        };
        let matcher = GrammarCompiler::new(words.clone()).unwrap().compile(&constraints, &[STOP]).unwrap();
        Self { tokenizer, words, reply_start, call_format: call_format.unwrap(), matcher }
    }

    /// No text may make the parser panic or hang, even text that the grammar would have ruled out.
    fn read_freely(&self, reply: &str, piece: usize) {
        let mut parser = ToolCallParser::new(self.call_format.clone());
        let letters = Vec::from_iter(reply.chars());
        for piece in letters.chunks(piece) {
            parser.push(&mut Token { text: piece.iter().collect(), ..Token::default() }, false);
        }
        parser.push(&mut Token::default(), true);
    }

    /// Follows the reply as closely as the grammar allows. If that ends it, every call must be whole.
    fn read_constrained(&self, mut reply: &[u8], longest: usize) {
        let mut matcher = self.matcher.clone();
        let mut calls = Vec::<(String, String)>::new();
        let mut detokenizer =
            Detokenizer::new(&self.tokenizer, Vec::new(), self.reply_start).constrained(Some(self.call_format.clone()));
        loop {
            let allowed = Vec::from_iter((0..STOP).filter(|&id| matcher.allows(id)));
            let word = |id: &u32| &self.words[*id as usize];
            let next = allowed.iter().filter(|id| word(id).len() <= longest && reply.starts_with(word(id)));
            let (id, len) = match (next.max_by_key(|id| word(id).len()), reply.first()) {
                (Some(id), _) => (*id, word(id).len()),
                (None, Some(&byte)) if !allowed.is_empty() => (allowed[usize::from(byte) % allowed.len()], 1),
                _ if matcher.allows(STOP) => (STOP, 0),
                _ => return,
            };
            reply = &reply[len..];
            for (index, part) in detokenizer.push(id, id != STOP, id == STOP).tool_calls {
                calls.extend((index == calls.len()).then(|| (part.name, String::new())));
                calls[index].1 += &part.arguments;
            }
            if id == STOP {
                break;
            }
            matcher.accept(id).unwrap();
        }
        assert!(!self.call_format.forced || !calls.is_empty());
        for (name, arguments) in calls {
            // JSON allows larger numbers and deeper nesting than `Value` does.
            let value = match serde_json::from_str::<Value>(&arguments) {
                Err(cause) if ["out of range", "recursion"].iter().any(|it| cause.to_string().contains(it)) => continue,
                value => value.expect(&arguments),
            };
            assert!(
                (name == "tide" && value["port"].is_string()) || (name == "tides" && value == json!({})),
                "{value}"
            );
        }
    }
}

/// The first byte chooses the template and whether a call is required, and the second how the reply is cut.
pub fn tool_calls(input: &[u8], fixtures: &Path) {
    thread_local!(static REQUESTS: [OnceCell<Request>; 2 * TEMPLATES.len()] = Default::default());
    let [choice, piece, reply @ ..] = input else { return };
    REQUESTS.with(|requests| {
        let index = usize::from(*choice) % requests.len();
        let piece = 1 + usize::from(*piece);
        let choice = if index % 2 == 0 { ToolChoice::Auto } else { ToolChoice::Required };
        let request = requests[index].get_or_init(|| Request::new(fixtures, TEMPLATES[index / 2], choice));
        request.read_freely(&String::from_utf8_lossy(reply), piece);
        request.read_constrained(reply, piece);
    });
}
