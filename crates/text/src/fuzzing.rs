//! Reads a fuzzer's bytes as a reply that may call tools, both freely and under the grammar.

use std::{cell::OnceCell, path::Path};

use serde_json::{Value, json};

use crate::{
    Calling, Chat, Detokenizer, Grammars, Guide, Message, Opening, Prepared, Prompt, Shape, TextProcessor, Token, Tool,
    ToolChoice, reply::Parser,
};

const TEMPLATES: [&str; 6] = ["tagged", "keyed", "marked", "listed", "bare", "terse"];

/// It is past the vocabulary of every tiny model.
const STOP: u32 = 512;

/// A request with tools, ready for its first token.
struct Request {
    tokenizer: TextProcessor,
    words: Vec<Vec<u8>>,
    opening: Opening,
    calling: Calling,
    guide: Guide,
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
        let Prepared { opening, may_think, calling, .. } = tokenizer.prepare(&Prompt::from(chat), None).unwrap();
        let words = Vec::from_iter((0..STOP).map(|id| tokenizer.reply_bytes(id, true)));
        let shape =
            Shape { opening, may_think, tags: tokenizer.thought_tags(), schema: None, calling: calling.as_ref() };
        let guide = Grammars::new(words.clone()).unwrap().guide(&shape, &[STOP]).unwrap();
        Self { tokenizer, words, opening, calling: calling.unwrap(), guide }
    }

    /// No text may make the parser panic or hang, even text that the grammar would have ruled out.
    fn read_freely(&self, reply: &str, piece: usize) {
        let (mut parser, letters) = (Parser::new(self.calling.clone()), Vec::from_iter(reply.chars()));
        for piece in letters.chunks(piece) {
            parser.push(&mut Token { text: piece.iter().collect(), ..Token::default() }, false);
        }
        parser.push(&mut Token::default(), true);
    }

    /// Follows the reply as closely as the grammar allows. If that ends it, every call must be whole.
    fn read_guided(&self, mut reply: &[u8], longest: usize) {
        let (mut guide, mut calls) = (self.guide.clone(), Vec::<(String, String)>::new());
        let mut detokenizer =
            Detokenizer::new(&self.tokenizer, Vec::new(), self.opening).guided(Some(self.calling.clone()));
        loop {
            let allowed = Vec::from_iter((0..STOP).filter(|&id| guide.allows(id)));
            let word = |id: &u32| &self.words[*id as usize];
            let next = allowed.iter().filter(|id| word(id).len() <= longest && reply.starts_with(word(id)));
            let (id, len) = match (next.max_by_key(|id| word(id).len()), reply.first()) {
                (Some(id), _) => (*id, word(id).len()),
                (None, Some(&byte)) if !allowed.is_empty() => (allowed[usize::from(byte) % allowed.len()], 1),
                _ if guide.allows(STOP) => (STOP, 0),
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
            guide.accept(id).unwrap();
        }
        assert!(!self.calling.forced || !calls.is_empty());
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
        let (index, piece) = (usize::from(*choice) % requests.len(), 1 + usize::from(*piece));
        let choice = if index % 2 == 0 { ToolChoice::Auto } else { ToolChoice::Required };
        let request = requests[index].get_or_init(|| Request::new(fixtures, TEMPLATES[index / 2], choice));
        request.read_freely(&String::from_utf8_lossy(reply), piece);
        request.read_guided(reply, piece);
    });
}
