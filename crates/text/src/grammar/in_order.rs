//! Writes the rules for the members of an object in the schema's order.
//!
//! The parser's work for one lexeme is quadratic in the number of open rules. So optional members are grouped into
//! blocks, and a block opens one rule for each branch in the trie of its keys, instead of one for each key.

use std::collections::BTreeMap;

use super::{
    lark::{LarkWriter, repeated},
    members::{Member, Members, OPTIONAL, Punctuation, optional_count_is},
};

/// The most members in a block. Its rules nest one level for each generated member, and all complete at once.
const BLOCK_LEN: usize = 256;

/// In a block's rules, the parameter is the index of the first member that may still come.
const POSITION: &str = "[0:16]";

impl Members {
    /// The rule for the declared members in the schema's order, followed by any additional ones.
    pub fn in_order(&self, writer: &mut LarkWriter) -> String {
        let Punctuation { first, next, .. } = &self.punctuation;
        let (min_count, max_count) = self.optional_limits();
        // A whole block counts as one member, so blocks can only be used if no limit is above 1.
        let block_len = if min_count <= 1 && max_count.is_none_or(|max_count| max_count <= 1) { BLOCK_LEN } else { 1 };
        let runs = self.declared.chunk_by(|one, other| one.is_required == other.is_required);
        let blocks = runs.flat_map(|run| run.chunks(if run[0].is_required { run.len() } else { block_len }));
        let blocks = Vec::from_iter(blocks);
        let first_required = blocks.iter().position(|block| block[0].is_required);

        // The separator before a member depends on whether it is the first. With no required member before it, only the
        // count can tell.
        let first_or_next = writer.name();
        let is_first = optional_count_is("eq", 0);
        let is_later = optional_count_is("gt", 0);
        writer.define(&format!("{first_or_next}::_"), &format!("{first} %if {is_first} | {next} %if {is_later}"));
        let separator = |index: usize| match first_required {
            Some(required) if required < index => next.clone(),
            _ if index == 0 => first.clone(),
            _ => format!("{first_or_next}::_"),
        };

        // Each rule matches the rest of the object from one block on, so the rules are written last to first.
        let optional_blocks = blocks.iter().filter(|block| !block[0].is_required).count() as u64;
        let mut rest = writer.name();
        writer.define(&format!("{rest}::_"), &self.endings(&separator(blocks.len()), optional_blocks).join(" | "));
        let mut optional_later = 0;
        for (index, block) in blocks.iter().enumerate().rev() {
            let separator = separator(index);
            let body = if block[0].is_required {
                let members = Vec::from_iter(block.iter().map(|member| member.body(0)));
                format!("{separator} {} {rest}::_", members.join(&format!(" {next} ")))
            } else {
                let members = optional_block(writer, block, next, max_count.is_none());
                let below_max = optional_count_is("lt", max_count.unwrap_or(u64::MAX));
                let needed = if self.additional.is_some() { 0 } else { min_count.saturating_sub(optional_later) };
                optional_later += 1;
                let reached_min = optional_count_is("ge", needed);
                format!("{separator} {members} {rest}::incr({OPTIONAL}) %if {below_max} | {rest}::_ %if {reached_min}")
            };
            rest = writer.name();
            writer.define(&format!("{rest}::_"), &body);
        }
        writer.rule(&format!("{rest}::0x0"))
    }

    /// The alternatives for what follows the declared members. The count of optional members is at most `counted`
    /// there.
    fn endings(&self, separator: &str, counted: u64) -> Vec<String> {
        let Punctuation { next, last, empty, .. } = &self.punctuation;
        let (min_count, max_count) = self.optional_limits();
        let reached_min = optional_count_is("ge", min_count.max(u64::from(self.required() == 0)));
        let mut endings = vec![format!("{last} %if {reached_min}")];
        if self.may_be_empty() {
            endings.push(format!("{empty} %if {}", optional_count_is("eq", 0)));
        }
        // The additional members are a plain repetition, which the parser follows at any length.
        if let Some(member) = self.additional.as_ref().filter(|_| max_count != Some(0)) {
            let highest = counted.min(max_count.unwrap_or(min_count).saturating_sub(1));
            for count in 0..=highest {
                let min_more = min_count.saturating_sub(count + 1);
                let max_more = max_count.map(|max_count| max_count - count - 1);
                let more = repeated(&format!("{next} {member}"), min_more, max_more);
                let comparison = if max_count.is_none() && count == highest { "ge" } else { "eq" };
                let applies = optional_count_is(comparison, count);
                endings.push(format!("{separator} {member} {more} {last} %if {applies}"));
            }
        }
        endings
    }
}

/// A rule body for one member of a block. With `allows_several`, later members of the block may follow it.
fn optional_block(writer: &mut LarkWriter, block: &[Member], next: &str, allows_several: bool) -> String {
    if let [member] = block {
        return member.body(0);
    }
    let after = writer.name();
    let members = key_tree(writer, block, (0..block.len()).collect(), 0, &after);
    let end = if allows_several { block.len() } else { 0 };
    writer.define(&format!("{after}::_"), &format!("\"\" | {next} {members}::_ %if lt({POSITION}, {end})"));
    writer.rule(&format!("{members}::0x0"))
}

/// The rule for the members at `indices`, from lexeme number `depth` of their keys on. The rule `after` follows each.
fn key_tree(writer: &mut LarkWriter, block: &[Member], indices: Vec<usize>, depth: usize, after: &str) -> String {
    let mut branches = BTreeMap::<&str, Vec<usize>>::new();
    for index in indices {
        branches.entry(&block[index].key[depth]).or_default().push(index);
    }
    let mut bodies = Vec::new();
    for (lexeme, indices) in branches {
        let last = indices[indices.len() - 1];
        let body = match indices.len() {
            1 => format!("{} {after}::{:#x}", block[last].body(depth), last + 1),
            _ => format!("{lexeme} {}::_", key_tree(writer, block, indices, depth + 1, after)),
        };
        bodies.push(format!("{body} %if le({POSITION}, {last})"));
    }
    let name = writer.name();
    writer.define(&format!("{name}::_"), &bodies.join(" | "));
    name
}
