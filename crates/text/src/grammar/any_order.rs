//! Writes the rules for an object whose members may come in any order, with each declared key at most once.
//!
//! A rule's parameter has a bit for each key that has been seen. If an object has more keys than there are bits, they
//! are split into groups. Each group has rules for the whole object, and the parser follows all groups in parallel. A
//! group allows only its own keys, but advances past any member that another group has allowed.

use super::{
    lark::LarkWriter,
    members::{Member, Members, OPTIONAL, Punctuation, optional_count_is},
};
use crate::schema::SchemaFault;

/// The number of low bits in the parameter that record which keys have been seen.
const KEY_BITS: usize = 36;

/// The bits that count the required members.
const REQUIRED: &str = "[36:48]";

/// The most members that may be declared or counted. The rules nest one level for each, and the parser's work at the
/// end of the object is quadratic in that depth.
const MAX_MEMBERS: usize = 1024;

/// The alternatives for the next member. Each is a rule body for that member and the rest of the object.
#[derive(Default)]
struct Alternatives {
    required: Vec<String>,
    optional: Vec<String>,
}

impl Alternatives {
    fn add(&mut self, is_required: bool, body: String) {
        if is_required { self.required.push(body) } else { self.optional.push(body) }
    }

    /// The members of one group, each followed by the rule `rest`.
    fn of(group: &[Member], rest: &str) -> Self {
        let mut alternatives = Self::default();
        for (bit, member) in group.iter().enumerate() {
            alternatives
                .add(member.is_required, format!("{} {rest}::set_bit({bit}) %if bit_clear({bit})", member.body(0)));
        }
        alternatives
    }
}

impl Members {
    /// The rule for the members in any order.
    pub fn in_any_order(mut self, writer: &mut LarkWriter) -> Result<String, SchemaFault> {
        if self.declared.len() > MAX_MEMBERS {
            return Err(format!("an object has over {MAX_MEMBERS} `properties`").into());
        }
        let (min_count, max_count) = self.optional_limits();
        if !self.declared.is_empty() && max_count.unwrap_or(min_count) > MAX_MEMBERS as u64 {
            let keyword = if max_count.is_some() { "maxProperties" } else { "minProperties" };
            return Err(format!("`{keyword}` counts over {MAX_MEMBERS} optional properties, beside listed ones").into());
        }
        self.declared.sort_by_key(|member| !member.is_required);
        if let Some(rule) = writer.objects.get(&self) {
            return Ok(rule.clone());
        }
        let rule = match self.declared.len() {
            0 => self.in_order(writer),
            1..=KEY_BITS => {
                let rest = writer.name();
                self.write_counting_rules(writer, Alternatives::of(&self.declared, &rest), &rest, true)
            }
            _ => self.in_groups(writer),
        };
        writer.objects.insert(self, rule.clone());
        Ok(rule)
    }

    /// The rule for an object with more than [`KEY_BITS`] declared keys.
    fn in_groups(&self, writer: &mut LarkWriter) -> String {
        let (required, optional) = self.declared.split_at(self.required() as usize);
        let groups = Vec::from_iter(required.chunks(KEY_BITS).chain(optional.chunks(KEY_BITS)));
        // For each group, a rule that matches any one of its members that has not been seen.
        let mut group_rules = Vec::new();
        for group in &groups {
            let alternative = |(bit, member): (usize, &Member)| format!("{} %if bit_clear({bit})", member.body(0));
            let name = writer.name();
            writer
                .define(&format!("{name}::_"), &Vec::from_iter(group.iter().enumerate().map(alternative)).join(" | "));
            group_rules.push(name);
        }
        let mut rules = Vec::new();
        for (current, group) in groups.iter().enumerate() {
            let rest = writer.name();
            let mut alternatives = Alternatives::of(group, &rest);
            alternatives.add(group[0].is_required, format!("{}::_ never", group_rules[current]));
            // With every bit set, another group's rule allows nothing. But the parser still advances past it when that
            // rule completes for its own group, because completion does not compare parameters.
            for other in (0..groups.len()).filter(|&other| other != current) {
                let body = format!("{}::{:#x} {rest}::_", group_rules[other], (1u64 << KEY_BITS) - 1);
                alternatives.add(groups[other][0].is_required, body);
            }
            // Every group counts all the members, so one group is enough to decide when the object may end.
            let may_end = current == 0;
            rules.push(self.write_counting_rules(writer, alternatives, &rest, may_end));
        }
        writer.rule(&rules.join(" | "))
    }

    /// Returns the rule for an object with these alternatives, which enforces the limits on the number of members. Also
    /// defines the rule `rest`, which matches everything after a member.
    fn write_counting_rules(
        &self,
        writer: &mut LarkWriter,
        mut alternatives: Alternatives,
        rest: &str,
        may_end: bool,
    ) -> String {
        let Punctuation { first, next, last, empty } = &self.punctuation;
        let required = self.required();
        let (min_count, max_count) = self.optional_limits();
        let declared_limit = self.additional.is_none().then_some(self.declared.len() as u64 - required);
        let max_count = max_count.or(declared_limit);
        let lacks_required = format!("lt({REQUIRED}, {required})");
        let below_max = optional_count_is("lt", max_count.unwrap_or(u64::MAX));
        let reached_min = optional_count_is("ge", min_count);

        let member = writer.name();
        let mut bodies = Vec::new();
        if self.max_count != Some(0) {
            bodies.push(format!("{first} {member}::0x0"));
        }
        let mut continuations = Vec::new();
        let mut uncounted = String::new();
        match (&self.additional, max_count) {
            // With no maximum, additional members are counted only up to the minimum. From there on they are a plain
            // repetition, which can have any length.
            (Some(additional), None) => {
                uncounted = writer.rule(&format!("({next} {additional})*"));
                continuations.push(format!("{uncounted} {next} {member}::_ %if {reached_min}"));
                if min_count == 0 {
                    bodies.push(format!("{first} {additional} {rest}::0x0"));
                } else {
                    alternatives
                        .add(false, format!("{additional} {rest}::_ %if {}", optional_count_is("le", min_count)));
                    continuations.push(format!("{next} {member}::_ %if {}", optional_count_is("lt", min_count)));
                }
            }
            (additional, _) => {
                if let Some(additional) = additional {
                    alternatives.add(false, format!("{additional} {rest}::_"));
                }
                continuations.push(format!("{next} {member}::_ %if or({lacks_required}, {below_max})"));
            }
        }
        if may_end {
            continuations.push(format!("{uncounted} {last} %if and(ge({REQUIRED}, {required}), {reached_min})"));
        }
        if self.may_be_empty() {
            bodies.push(empty.clone());
        }

        // A member is counted at its start instead of at its end, because `rest` may be empty, and llguidance loses an
        // increment that comes before an empty rule.
        let mut counted_rules = Vec::new();
        for (alternatives, count, condition) in
            [(alternatives.required, REQUIRED, lacks_required), (alternatives.optional, OPTIONAL, below_max)]
        {
            if !alternatives.is_empty() {
                let rule = writer.name();
                writer.define(&format!("{rule}::_"), &alternatives.join(" | "));
                counted_rules.push(format!("{rule}::incr({count}) %if {condition}"));
            }
        }
        writer.define(&format!("{member}::_"), &counted_rules.join(" | "));
        writer.define(&format!("{rest}::_"), &continuations.join(" | "));
        writer.rule(&bodies.join(" | "))
    }
}
