//! Writes the grammar of a whole reply: unconstrained reasoning, then text, a JSON value, a text that follows a
//! grammar, or tool calls.

use serde_json::Value;
use tokenmill_core::{Field, Result};

use super::{
    calls::ToolCallRules,
    harmony::{self, Answer},
    lark::{LarkWriter, fixed_text, quoted},
    schemas::Schemas,
    string::Escapes,
    value::Notation,
};
use crate::{
    bnf::Grammar,
    reasoning::{ReasoningTags, ReplyStart},
    schema::{normalize, read_wrapped},
    tools::ToolCallFormat,
};

/// The white space that may come before reasoning, a JSON answer or a call that is the whole answer.
const LEADING_SPACE: &str = r"/[ \n]{1,2}/?";

/// The constraints on one reply.
pub struct ReplyConstraints<'a> {
    /// The state in which the reply starts, such as inside a reasoning block that the prompt has opened.
    pub reply_start: ReplyStart,
    /// Whether the reply may open a reasoning block of its own.
    pub may_think: bool,
    /// The model's reasoning tags.
    pub tags: &'a ReasoningTags,
    /// The JSON Schema that the answer must follow.
    pub schema: Option<&'a Value>,
    /// Whether the parts of that schema that cannot be enforced are ignored, not refused.
    pub is_lenient: bool,
    /// The grammar that the answer must follow. With one, there is no schema, and no tool may be called.
    pub grammar: Option<&'a Grammar>,
    /// The tool calls that the reply may make.
    pub call_format: Option<&'a ToolCallFormat>,
}

impl ReplyConstraints<'_> {
    /// Returns the grammar that a reply must follow.
    pub(super) fn write(&self, schemas: &mut Schemas) -> Result<String> {
        let mut writer = LarkWriter::default();
        if let Some(grammar) = self.grammar {
            let answer = writer.user_grammar(grammar, "", Escapes::None);
            let start = if self.reply_start.is_harmony() {
                self.harmony_reply(&mut writer, Answer::Constrained(&answer), None)
            } else {
                self.exact_reply(&mut writer, &answer)
            };
            return Ok(writer.finish(&start));
        }
        let mut value = None;
        if let Some(schema) = self.schema {
            let label = "the JSON schema";
            let rule = read_wrapped(schema, label).and_then(|mut schema| {
                normalize(&mut schema, self.is_lenient, &mut schemas.unenforced);
                schemas.write(&mut writer, &schema, Notation::Answer, label, self.is_lenient)
            });
            value = Some(rule.map_err(|error| error.about(Field::Schema))?);
        }
        let call_format = self.call_format.filter(|call_format| !call_format.tools.is_empty());
        let calls = call_format.map(|call_format| ToolCallRules::write(&mut writer, schemas, call_format));
        let calls = calls.transpose().map_err(|error| error.about(Field::Tools))?;
        let is_forced = self.call_format.is_some_and(|call_format| call_format.forced);
        let start = if self.reply_start.is_harmony() {
            let value = value.map(|value| writer.rule(&format!("{LEADING_SPACE} {value}")));
            let answer =
                if is_forced { Answer::None } else { value.as_deref().map_or(Answer::Free, Answer::Constrained) };
            self.harmony_reply(&mut writer, answer, calls.as_ref())
        } else if value.is_none() && !is_forced {
            self.free_reply(&mut writer, calls.as_ref())
        } else {
            self.constrained_reply(&mut writer, value.filter(|_| !is_forced), calls.as_ref())
        };
        Ok(writer.finish(&start))
    }

    fn harmony_reply(&self, writer: &mut LarkWriter, answer: Answer, calls: Option<&ToolCallRules>) -> String {
        harmony::write(writer, self.reply_start, self.may_think, answer, calls)
    }

    /// The rule for any text, until a call begins. Outside a call the reply may end anywhere, even inside its
    /// reasoning.
    fn free_reply(&self, writer: &mut LarkWriter, calls: Option<&ToolCallRules>) -> String {
        let reasoning_start = format!(r"/\s*/ {}", quoted(self.tags.start));
        let answer = self.free_answer(writer, calls, "NEVER");
        match self.reply_start {
            ReplyStart::Reasoning => format!("{} | /(?s:.+)/?", self.reasoning(writer, "", &answer, calls)),
            ReplyStart::AssistantTurn => {
                let open_reasoning = writer.terminal(&format!("{reasoning_start} ANY"));
                let reasoning = self.reasoning(writer, &reasoning_start, &answer, calls);
                format!("{reasoning} | {open_reasoning} | {}", self.free_answer(writer, calls, &open_reasoning))
            }
            _ => answer,
        }
    }

    /// The rule for text that does not match the terminal `except`, optionally followed by calls.
    fn free_answer(&self, writer: &mut LarkWriter, calls: Option<&ToolCallRules>, except: &str) -> String {
        let mut text = format!("/(?s:.+)/ & ~{except}");
        let tag = self.call_format.and_then(|call_format| call_format.syntax.tag());
        if let (None, Some(tag)) = (calls, tag) {
            // No tool may be called, so the tag is forbidden at the start of a line. A sentence may still mention it.
            text += &format!(r#" & ~((/\s*/ | ANY "\n") {} ANY)"#, quoted(tag));
        }
        let mut answers = vec![writer.terminal(&text) + "?"];
        if let Some(calls) = calls {
            let before = if calls.call_format.follows_text { "ANY" } else { r"/\s*/" };
            for trigger in calls.call_format.answer_triggers() {
                let prefix = writer.lazy(&format!("{before} {} & ~{except}", trigger.pattern()));
                answers.push(format!("{prefix} {}", calls.body_after_trigger(&trigger)));
            }
        }
        writer.rule(&answers.join(" | "))
    }

    /// The rule for optional reasoning, followed only by the rule `value` or by calls.
    fn constrained_reply(
        &self,
        writer: &mut LarkWriter,
        value: Option<String>,
        calls: Option<&ToolCallRules>,
    ) -> String {
        let answers = Vec::from_iter(value.into_iter().chain(calls.map(ToolCallRules::body_from_start)));
        let answer = writer.rule(&format!("{LEADING_SPACE} ({})", answers.join(" | ")));
        match self.reply_start {
            ReplyStart::Reasoning => self.reasoning(writer, "", &answer, calls),
            // The lexer never backtracks, so the tag must be split into lexemes as finely as anything that could come
            // in its place.
            ReplyStart::AssistantTurn if self.may_think => {
                format!(
                    "{LEADING_SPACE} {}{} | {answer}",
                    fixed_text(self.tags.start),
                    self.reasoning(writer, "", &answer, calls)
                )
            }
            _ => answer,
        }
    }

    /// The rule for optional reasoning, followed only by the rule `answer`. White space may come before the answer only
    /// after reasoning, where it is dropped.
    fn exact_reply(&self, writer: &mut LarkWriter, answer: &str) -> String {
        let after_reasoning = format!("char10? char10? {answer}");
        match self.reply_start {
            ReplyStart::Reasoning => self.reasoning(writer, "", &after_reasoning, None),
            ReplyStart::AssistantTurn if self.may_think => {
                format!(
                    "{}{} | {answer}",
                    fixed_text(self.tags.start),
                    self.reasoning(writer, "", &after_reasoning, None)
                )
            }
            _ => answer.to_owned(),
        }
    }

    /// The rule for the pattern `start` followed by reasoning. The reasoning ends either with its end tag and the rule
    /// `answer`, or with a call.
    fn reasoning(&self, writer: &mut LarkWriter, start: &str, answer: &str, calls: Option<&ToolCallRules>) -> String {
        let closed = writer.lazy(&format!("{start} ANY {}", quoted(self.tags.end)));
        let mut endings = vec![format!("{closed} {answer}")];
        if let Some(calls) = calls {
            for trigger in calls.call_format.reasoning_triggers() {
                let prefix = writer.lazy(&format!("{start} ANY {}", trigger.pattern()));
                endings.push(format!("{prefix} {}", calls.body_after_trigger(&trigger)));
            }
        }
        writer.rule(&endings.join(" | "))
    }
}
