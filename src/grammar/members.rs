//! Writes the rules for the members of an object, in the schema's order or in any.
//!
//! They are parametric rules, which carry 64 bits of state: here a bit for each key that has come, and a count of members.

use super::lark::{Writer, repeated};

/// The low bits of the parameter, which say what keys have come.
const KEY_BITS: usize = 48;

/// The high bits, which count members.
const COUNT: &str = "[48:64]";
const MAX_COUNT: u64 = u16::MAX as u64;

/// An object that lists more keys than there are bits takes a grammar for every 48 of them.
const MAX_KEYS: usize = 1024;

pub(super) struct Member {
    /// The rule for its key and its value.
    pub rule: String,
    pub is_required: bool,
}

#[derive(Default)]
pub(super) struct Members {
    pub listed: Vec<Member>,
    /// The rule for a member with any other key, if there may be some.
    pub unlisted: Option<String>,
    pub fewest: u64,
    pub most: Option<u64>,
}

/// What goes around the members, each as part of a rule.
pub(super) struct Punctuation {
    /// What comes before the first member, and before a later one.
    pub first: String,
    pub next: String,
    /// What follows the last member, and what stands alone if there is none.
    pub last: String,
    pub empty: String,
}

fn count_is(comparison: &str, count: u64) -> String {
    format!("{comparison}({COUNT}, {})", count.min(MAX_COUNT))
}

fn count_required(members: &[Member]) -> u64 {
    members.iter().filter(|member| member.is_required).count() as u64
}

impl Members {
    /// Whether some object has as many members as are asked for.
    pub fn is_satisfiable(&self) -> bool {
        let fewest = self.fewest.max(count_required(&self.listed));
        fewest <= self.capacity().unwrap_or(MAX_COUNT).min(MAX_COUNT)
    }

    /// The most members that there can be.
    fn capacity(&self) -> Option<u64> {
        let listed = self.unlisted.is_none().then_some(self.listed.len() as u64);
        listed.into_iter().chain(self.most).min()
    }

    fn may_be_empty(&self) -> bool {
        self.fewest == 0 && count_required(&self.listed) == 0
    }

    /// Splits off the unlisted members if no limit needs them counted. They are then a plain repetition, which the parser
    /// follows at any length, and a parametric rule only to some thousands.
    fn unlisted(&self) -> Unlisted<'_> {
        match &self.unlisted {
            None => Unlisted::None,
            Some(rule) if self.fewest == 0 && self.most.is_none() => Unlisted::Free(rule),
            Some(rule) => Unlisted::Counted(rule),
        }
    }

    /// The rule for an object that lists no keys.
    fn only_unlisted(&self, writer: &mut Writer, punctuation: &Punctuation) -> String {
        let Punctuation { first, next, last, empty } = punctuation;
        let mut bodies = Vec::new();
        if self.may_be_empty() {
            bodies.push(format!("{empty} \"\""));
        }
        if let Some(member) = self.unlisted.as_ref().filter(|_| self.most != Some(0)) {
            let most = self.most.map(|most| most.min(MAX_COUNT) - 1);
            let more = repeated(&format!("{next} {member}"), self.fewest.saturating_sub(1), most);
            bodies.push(format!("{first} {member} {more} {last}"));
        }
        writer.rule(&bodies.join(" | "))
    }

    /// The listed members in their order, and then the others.
    pub fn in_order(&self, writer: &mut Writer, punctuation: &Punctuation) -> String {
        if self.listed.is_empty() {
            return self.only_unlisted(writer, punctuation);
        }
        let Punctuation { first, next, last, empty } = punctuation;
        let most = self.most.unwrap_or(MAX_COUNT);
        let lead = writer.name();
        writer.define(
            &format!("{lead}::_"),
            &format!("{first} %if {} | {next} %if {}", count_is("eq", 0), count_is("gt", 0)),
        );

        // Each rule is the rest of the object from one key on, so they are written from the end.
        let mut rest = writer.name();
        let mut endings = vec![format!("{last} %if {}", count_is("ge", self.fewest.max(1)))];
        if self.may_be_empty() {
            endings.push(format!("{empty} %if {}", count_is("eq", 0)));
        }
        match self.unlisted() {
            Unlisted::None => {}
            Unlisted::Free(rule) => endings.push(format!("{lead}::_ {rule} ({next} {rule})* {last}")),
            Unlisted::Counted(rule) => {
                endings.push(format!("{lead}::_ {rule} {rest}::incr({COUNT}) %if {}", count_is("lt", most)));
            }
        }
        writer.define(&format!("{rest}::_"), &endings.join(" | "));
        let mut required_later = 0;
        for (later, member) in (0..).zip(self.listed.iter().rev()) {
            let mut body = format!("{lead}::_ {} {rest}::incr({COUNT})", member.rule);
            if member.is_required {
                required_later += 1;
            } else {
                let needed = if self.unlisted.is_some() { 0 } else { self.fewest.saturating_sub(later) };
                let has_room = count_is("lt", most.saturating_sub(required_later));
                body += &format!(" %if {has_room} | {rest}::_ %if {}", count_is("ge", needed));
            }
            rest = writer.name();
            writer.define(&format!("{rest}::_"), &body);
        }
        writer.rule(&format!("{rest}::0x0"))
    }

    /// The members in any order, and each listed one at most once.
    pub fn in_any_order(mut self, writer: &mut Writer, punctuation: &Punctuation) -> Result<String, String> {
        if self.listed.is_empty() {
            return Ok(self.only_unlisted(writer, punctuation));
        }
        if self.listed.len() > MAX_KEYS {
            return Err(format!("an object has over {MAX_KEYS} `properties`"));
        }
        self.listed.sort_by_key(|member| !member.is_required);
        let starts = (0..self.listed.len()).step_by(KEY_BITS);
        let bodies = starts.map(|start| self.tracking(writer, punctuation, start)).collect();
        Ok(writer.intersection(bodies))
    }

    /// The body of a rule that keeps track of the listed members from `start` on, as far as there are bits, and lets the
    /// others come freely. The required members are the first in the list.
    fn tracking(&self, writer: &mut Writer, punctuation: &Punctuation, start: usize) -> String {
        let Punctuation { first, next, last, empty } = punctuation;
        let tracked = start..self.listed.len().min(start + KEY_BITS);
        let required = count_required(&self.listed[tracked.clone()]);
        // One member and all after it, the same from the end of a counted member, and from the end of any.
        let member = writer.name();
        let counted = writer.name();
        let rest = writer.name();

        let has_room = self.room_for_optional(required);
        let mut members = Vec::new();
        for (index, Member { rule, is_required }) in self.listed.iter().enumerate() {
            let bit = index.wrapping_sub(start);
            members.push(match (tracked.contains(&index), is_required) {
                (true, true) => format!("{rule} {counted}::set_bit({bit}) %if bit_clear({bit})"),
                (true, false) => format!("{rule} {counted}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})"),
                (false, _) => format!("{rule} {counted}::_"),
            });
        }
        let mut bodies = vec![format!("{first} {member}::0x0")];
        let mut capacity = self.capacity().unwrap_or(MAX_COUNT);
        let mut uncounted = String::new();
        match self.unlisted() {
            Unlisted::None => {}
            Unlisted::Counted(rule) => members.push(format!("{rule} {counted}::_ %if {has_room}")),
            Unlisted::Free(rule) => {
                capacity = self.listed.len() as u64;
                uncounted = writer.rule(&format!("({next} {rule})*"));
                bodies.push(format!("{first} {rule} {uncounted} {rest}::0x0"));
            }
        }
        if capacity == 0 {
            bodies.clear();
        }
        if self.may_be_empty() {
            bodies.push(format!("{empty} \"\""));
        }

        let mut is_complete = count_is("ge", self.fewest);
        if required > 0 {
            is_complete = format!("and({is_complete}, is_ones([0:{required}]))");
        }
        writer.define(&format!("{member}::_"), &members.join(" | "));
        // Without a condition, llguidance would take this rule for another name of `rest`, and lose the increment.
        let always = count_is("ge", 0);
        writer.define(&format!("{counted}::_"), &format!("{uncounted} {rest}::incr({COUNT}) %if {always}"));
        writer.define(
            &format!("{rest}::_"),
            &format!("{next} {member}::_ %if {} | {last} \"\" %if {is_complete}", count_is("lt", capacity)),
        );
        bodies.join(" | ")
    }

    /// The condition that an optional member leaves room for those of the `required` ones that have not come.
    fn room_for_optional(&self, required: u64) -> String {
        let Some(most) = self.most else { return count_is("ge", 0) };
        let mut condition = count_is("lt", most - required);
        for come in 1..=required {
            let has_room = count_is("lt", most - required + come);
            condition = format!("or({condition}, and(bit_count_ge([0:{required}], {come}), {has_room}))");
        }
        condition
    }
}

enum Unlisted<'a> {
    None,
    /// The rule for members that may come in any number.
    Free(&'a str),
    /// The rule for members that count towards a limit.
    Counted(&'a str),
}
