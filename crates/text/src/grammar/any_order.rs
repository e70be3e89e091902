//! Writes the rules for the members of an object in any order, with each listed one at most once.
//!
//! The rule's parameter has a bit for each key that has been seen. An object with more keys than bits is split into
//! groups. Each group has rules for the whole object, and the parser follows all groups in parallel. A group allows
//! only its own keys, but advances past any member that another group has allowed.

use super::{
    lark::LarkWriter,
    members::{Member, Members, OPTIONAL, Punctuation, optional_count_is},
};
use crate::schema::SchemaFault;

/// The low bits of the parameter, which say what keys have come.
const KEY_BITS: usize = 36;

/// The bits that count the required members.
const REQUIRED: &str = "[36:48]";

/// The rules nest once for each member that is listed or counted, and the work to end them is the square of that.
const MAX_MEMBERS: usize = 1024;

/// The bodies of the rules for a member and all that follows it.
#[derive(Default)]
struct Choices {
    required: Vec<String>,
    optional: Vec<String>,
}

impl Choices {
    fn add(&mut self, is_required: bool, body: String) {
        if is_required { self.required.push(body) } else { self.optional.push(body) }
    }

    /// The members of one group, each followed by the rule `rest`.
    fn of(group: &[Member], rest: &str) -> Self {
        let mut choices = Self::default();
        for (bit, member) in group.iter().enumerate() {
            choices.add(member.is_required, format!("{} {rest}::set_bit({bit}) %if bit_clear({bit})", member.body(0)));
        }
        choices
    }
}

impl Members {
    /// The rule for the members in any order.
    pub fn in_any_order(mut self, writer: &mut LarkWriter) -> Result<String, SchemaFault> {
        if self.listed.len() > MAX_MEMBERS {
            return Err(format!("an object has over {MAX_MEMBERS} `properties`").into());
        }
        let (min_count, max_count) = self.optional_limits();
        if !self.listed.is_empty() && max_count.unwrap_or(min_count) > MAX_MEMBERS as u64 {
            let keyword = if max_count.is_some() { "maxProperties" } else { "minProperties" };
            return Err(format!("`{keyword}` counts over {MAX_MEMBERS} optional properties, beside listed ones").into());
        }
        self.listed.sort_by_key(|member| !member.is_required);
        if let Some(rule) = writer.objects.get(&self) {
            return Ok(rule.clone());
        }
        let rule = match self.listed.len() {
            0 => self.in_order(writer),
            1..=KEY_BITS => {
                let rest = writer.name();
                self.counting(writer, Choices::of(&self.listed, &rest), &rest, true)
            }
            _ => self.in_groups(writer),
        };
        writer.objects.insert(self, rule.clone());
        Ok(rule)
    }

    fn in_groups(&self, writer: &mut LarkWriter) -> String {
        let (required, optional) = self.listed.split_at(self.required() as usize);
        let groups = Vec::from_iter(required.chunks(KEY_BITS).chain(optional.chunks(KEY_BITS)));
        // Each of these rules is one member of its group that may still come.
        let mut offers = Vec::new();
        for group in &groups {
            let offer = |(bit, member): (usize, &Member)| format!("{} %if bit_clear({bit})", member.body(0));
            let name = writer.name();
            writer.define(&format!("{name}::_"), &Vec::from_iter(group.iter().enumerate().map(offer)).join(" | "));
            offers.push(name);
        }
        let mut rules = Vec::new();
        for (own, group) in groups.iter().enumerate() {
            let rest = writer.name();
            let mut choices = Choices::of(group, &rest);
            choices.add(group[0].is_required, format!("{}::_ never", offers[own]));
            // With every bit set, an offer allows nothing. The parser still moves past it when the same rule ends for
            // its own group, since it does not compare parameters there.
            for other in (0..groups.len()).filter(|&other| other != own) {
                let body = format!("{}::{:#x} {rest}::_", offers[other], (1u64 << KEY_BITS) - 1);
                choices.add(groups[other][0].is_required, body);
            }
            // Each group counts all the members, so one is enough to tell when the object may end.
            rules.push(self.counting(writer, choices, &rest, own == 0));
        }
        writer.rule(&rules.join(" | "))
    }

    /// The rule for an object of these choices. It defines `rest`, which is all that follows a member.
    fn counting(&self, writer: &mut LarkWriter, mut choices: Choices, rest: &str, may_end: bool) -> String {
        let Punctuation { first, next, last, empty } = &self.punctuation;
        let required = self.required();
        let (min_count, max_count) = self.optional_limits();
        let max_count = max_count.or(self.unlisted.is_none().then_some(self.listed.len() as u64 - required));
        let lacks_required = format!("lt({REQUIRED}, {required})");
        let has_room = optional_count_is("lt", max_count.unwrap_or(u64::MAX));
        let has_enough = optional_count_is("ge", min_count);

        let member = writer.name();
        let mut bodies = Vec::from_iter((self.max_count != Some(0)).then(|| format!("{first} {member}::0x0")));
        let mut rests = Vec::new();
        let mut uncounted = String::new();
        match (&self.unlisted, max_count) {
            // Once no limit needs them counted, unlisted members are a plain repetition, which can have any length.
            (Some(unlisted), None) => {
                uncounted = writer.rule(&format!("({next} {unlisted})*"));
                rests.push(format!("{uncounted} {next} {member}::_ %if {has_enough}"));
                if min_count == 0 {
                    bodies.push(format!("{first} {unlisted} {rest}::0x0"));
                } else {
                    choices.add(false, format!("{unlisted} {rest}::_ %if {}", optional_count_is("le", min_count)));
                    rests.push(format!("{next} {member}::_ %if {}", optional_count_is("lt", min_count)));
                }
            }
            (unlisted, _) => {
                choices.optional.extend(unlisted.iter().map(|unlisted| format!("{unlisted} {rest}::_")));
                rests.push(format!("{next} {member}::_ %if or({lacks_required}, {has_room})"));
            }
        }
        if may_end {
            rests.push(format!("{uncounted} {last} %if and(ge({REQUIRED}, {required}), {has_enough})"));
        }
        if self.may_be_empty() {
            bodies.push(empty.clone());
        }

        // A member is counted as it starts. `rest` may be empty, and llguidance loses an increment before an empty
        // rule.
        let mut kinds = Vec::new();
        for (choices, count, condition) in
            [(choices.required, REQUIRED, lacks_required), (choices.optional, OPTIONAL, has_room)]
        {
            if !choices.is_empty() {
                let kind = writer.name();
                writer.define(&format!("{kind}::_"), &choices.join(" | "));
                kinds.push(format!("{kind}::incr({count}) %if {condition}"));
            }
        }
        writer.define(&format!("{member}::_"), &kinds.join(" | "));
        writer.define(&format!("{rest}::_"), &rests.join(" | "));
        writer.rule(&bodies.join(" | "))
    }
}
