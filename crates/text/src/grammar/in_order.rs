//! Writes the rules for the members of an object in the schema's order.
//!
//! The parser's work for one lexeme is the square of the number of rules that are open. So the optional members are
//! taken in blocks, and a block opens one rule for each way in which its keys go on, not one for each key.

use std::collections::BTreeMap;

use super::{
    lark::{LarkWriter, repeated},
    members::{Member, Members, OPTIONAL, Punctuation, optional_count_is},
};

/// The most members in a block. Its rules nest once for each member that is written, and all of them end together.
const BLOCK_LEN: usize = 256;

/// In a block's rules, the parameter is the index of the first member that may still come.
const POSITION: &str = "[0:16]";

impl Members {
    /// The rule for the listed members in their order, and then the others.
    pub fn in_order(&self, writer: &mut LarkWriter) -> String {
        let Punctuation { first, next, .. } = &self.punctuation;
        let (min_count, max_count) = self.optional_limits();
        // A block counts as one member, which is enough to tell none from some.
        let block_len = if min_count <= 1 && max_count.is_none_or(|max_count| max_count <= 1) { BLOCK_LEN } else { 1 };
        let runs = self.listed.chunk_by(|one, other| one.is_required == other.is_required);
        let blocks = runs.flat_map(|run| run.chunks(if run[0].is_required { run.len() } else { block_len }));
        let blocks = Vec::from_iter(blocks);
        let first_required = blocks.iter().position(|block| block[0].is_required);

        let either = writer.name();
        let is_first = optional_count_is("eq", 0);
        let is_later = optional_count_is("gt", 0);
        writer.define(&format!("{either}::_"), &format!("{first} %if {is_first} | {next} %if {is_later}"));
        let lead = |index: usize| match first_required {
            Some(required) if required < index => next.clone(),
            _ if index == 0 => first.clone(),
            _ => format!("{either}::_"),
        };

        // Each rule is the rest of the object from one block on, so they are written from the end.
        let optional_blocks = blocks.iter().filter(|block| !block[0].is_required).count() as u64;
        let mut rest = writer.name();
        writer.define(&format!("{rest}::_"), &self.endings(&lead(blocks.len()), optional_blocks).join(" | "));
        let mut optional_later = 0;
        for (index, block) in blocks.iter().enumerate().rev() {
            let lead = lead(index);
            let body = if block[0].is_required {
                let members = Vec::from_iter(block.iter().map(|member| member.body(0)));
                format!("{lead} {} {rest}::_", members.join(&format!(" {next} ")))
            } else {
                let some = some_of(writer, block, next, max_count.is_none());
                let has_room = optional_count_is("lt", max_count.unwrap_or(u64::MAX));
                let needed = if self.unlisted.is_some() { 0 } else { min_count.saturating_sub(optional_later) };
                optional_later += 1;
                let has_enough = optional_count_is("ge", needed);
                format!("{lead} {some} {rest}::incr({OPTIONAL}) %if {has_room} | {rest}::_ %if {has_enough}")
            };
            rest = writer.name();
            writer.define(&format!("{rest}::_"), &body);
        }
        writer.rule(&format!("{rest}::0x0"))
    }

    /// What may follow the listed members, of which up to `counted` have been counted.
    fn endings(&self, lead: &str, counted: u64) -> Vec<String> {
        let Punctuation { next, last, empty, .. } = &self.punctuation;
        let (min_count, max_count) = self.optional_limits();
        let has_enough = optional_count_is("ge", min_count.max(u64::from(self.required() == 0)));
        let mut endings = vec![format!("{last} %if {has_enough}")];
        if self.may_be_empty() {
            endings.push(format!("{empty} %if {}", optional_count_is("eq", 0)));
        }
        // The unlisted members are a plain repetition, which the parser follows at any length.
        if let Some(member) = self.unlisted.as_ref().filter(|_| max_count != Some(0)) {
            let highest = counted.min(max_count.unwrap_or(min_count).saturating_sub(1));
            for count in 0..=highest {
                let min_more = min_count.saturating_sub(count + 1);
                let max_more = max_count.map(|max_count| max_count - count - 1);
                let more = repeated(&format!("{next} {member}"), min_more, max_more);
                let applies =
                    optional_count_is(if max_count.is_none() && count == highest { "ge" } else { "eq" }, count);
                endings.push(format!("{lead} {member} {more} {last} %if {applies}"));
            }
        }
        endings
    }
}

/// Part of a rule for one member of a block, and for any later ones if it `may_go_on`.
fn some_of(writer: &mut LarkWriter, block: &[Member], next: &str, may_go_on: bool) -> String {
    if let [member] = block {
        return member.body(0);
    }
    let after = writer.name();
    let members = key_tree(writer, block, (0..block.len()).collect(), 0, &after);
    let end = if may_go_on { block.len() } else { 0 };
    writer.define(&format!("{after}::_"), &format!("\"\" | {next} {members}::_ %if lt({POSITION}, {end})"));
    writer.rule(&format!("{members}::0x0"))
}

/// The rule for the members at `indices`, from the piece of their keys at `depth`. The rule `after` follows each.
fn key_tree(writer: &mut LarkWriter, block: &[Member], indices: Vec<usize>, depth: usize, after: &str) -> String {
    let mut branches = BTreeMap::<&str, Vec<usize>>::new();
    for index in indices {
        branches.entry(&block[index].key[depth]).or_default().push(index);
    }
    let mut bodies = Vec::new();
    for (piece, indices) in branches {
        let last = indices[indices.len() - 1];
        let body = match indices.len() {
            1 => format!("{} {after}::{:#x}", block[last].body(depth), last + 1),
            _ => format!("{piece} {}::_", key_tree(writer, block, indices, depth + 1, after)),
        };
        bodies.push(format!("{body} %if le({POSITION}, {last})"));
    }
    let name = writer.name();
    writer.define(&format!("{name}::_"), &bodies.join(" | "));
    name
}
