//! Refuses regular expressions that would compile, but would be too expensive to match while decoding.

use std::collections::{BTreeMap, HashSet, VecDeque};

use llguidance::derivre::{
    AlphabetInfo, ExprRef, RegexAst, RegexBuilder,
    raw::{DerivCache, ExprSet, RelevanceCache},
};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};

use super::{TOO_LARGE, describe};
use crate::schema::SchemaFault;

/// The highest count of a repetition that can start at several offsets in one string. The lexer tracks each start
/// separately.
const MAX_OVERLAPPING: u64 = 1024;

/// The fuel (llguidance's unit of work) for exploring the states of one pattern.
const PATTERN_FUEL: u64 = 500_000;

/// The fuel for one search for a way to end a string.
const SEARCH_FUEL: u64 = 4_000_000;

/// The fuel for all the patterns of a grammar.
const TOTAL_FUEL: u64 = 32_000_000;

/// Checks the patterns of one grammar, within a shared budget of fuel.
#[derive(Default)]
pub(super) struct PatternBudget {
    fuel_spent: u64,
}

impl PatternBudget {
    /// Refuses a pattern whose states grow with a high count, such as `a.{5000}$`.
    pub fn check_repetitions(&mut self, pattern: &Hir) -> Result<(), SchemaFault> {
        if max_repetitions(pattern) <= MAX_OVERLAPPING {
            return Ok(());
        }
        // Compare two scaled-down versions of the pattern, to see whether its states grow with the count.
        let smaller = self.max_state_weight(pattern, 12)?;
        let larger = self.max_state_weight(pattern, 16)?;
        if let (Some(smaller), Some(larger)) = (smaller, larger)
            && larger <= smaller
        {
            return Ok(());
        }
        Err(format!(
            "`pattern`: a repetition that can start at several places counts past {MAX_OVERLAPPING}; \
             anchor it with `^`, or use `maxLength`"
        )
        .into())
    }

    /// The weight of the largest state of a pattern whose high counts are lowered to `count`. Returns `None` if the
    /// fuel runs out first.
    fn max_state_weight(&mut self, pattern: &Hir, count: u32) -> Result<Option<u32>, SchemaFault> {
        let regex = RegexAst::SearchRegex(scaled_down(pattern, count, 1).to_string());
        let mut max_weight = 0;
        let is_complete = self.explore(&[regex], SEARCH_FUEL, |exprs, states| {
            max_weight = exprs.get_weight(states[0]).max(max_weight);
            Ok(true)
        })?;
        Ok(is_complete.then_some(max_weight))
    }

    /// Refuses constraints on one string whose intersection takes too long to search. After each character, the lexer
    /// searches for a way to satisfy all of them. That search is tried here from the states of the patterns, also as if
    /// a `maxLength` were nearly reached.
    pub fn check_intersection(&mut self, patterns: Vec<RegexAst>, length: Option<RegexAst>) -> Result<(), SchemaFault> {
        let nearly_full = RegexAst::Regex(if length.is_some() { "(?s:.{0,24})" } else { "" }.into());
        let all = RegexAst::And(patterns.iter().cloned().chain(length).collect());
        let mut relevance = RelevanceCache::new();
        let mut last_characters = None;
        let search = |exprs: &mut ExprSet, states: &[ExprRef]| {
            let ending = exprs.mk_and(&mut vec![states[0], *last_characters.get_or_insert(states[2])]);
            let mut can_end = |state| relevance.is_non_empty_limited(exprs, state, SEARCH_FUEL);
            can_end(ending)
                .and_then(|_| can_end(states[1]))
                .map_err(|_| "`pattern`: it is too complex to hold beside a length or another pattern".into())
        };
        self.explore(&[RegexAst::And(patterns), all, nearly_full], PATTERN_FUEL, search).map(drop)
    }

    /// Explores the states of the first regular expression breadth-first. `visit` gets the state of every expression
    /// after the same text, and returns whether to continue from there. Returns whether all states were reached before
    /// the fuel ran out.
    fn explore(
        &mut self,
        regexes: &[RegexAst],
        fuel: u64,
        mut visit: impl FnMut(&mut ExprSet, &[ExprRef]) -> Result<bool, SchemaFault>,
    ) -> Result<bool, SchemaFault> {
        let mut builder = RegexBuilder::new();
        let starts: Result<Vec<_>, _> = regexes.iter().map(|regex| builder.mk(regex)).collect();
        let starts = starts.map_err(|cause| describe(&cause))?;
        let (alphabet, mut exprs, starts) = AlphabetInfo::from_exprset(builder.into_exprset(), &starts);
        // One byte stands for all those that the expressions treat alike.
        let bytes = BTreeMap::from_iter((0..=u8::MAX).map(|byte| (alphabet.map(byte), byte)));
        let mut derivatives = DerivCache::new();
        let mut seen = HashSet::from([ExprRef::NO_MATCH, starts[0]]);
        let mut pending = VecDeque::from([starts]);
        while let Some(states) = pending.pop_front().filter(|_| exprs.cost() <= fuel) {
            if !visit(&mut exprs, &states)? {
                continue;
            }
            for &byte in bytes.values() {
                let mut after = |state| derivatives.derivative(&mut exprs, state, byte);
                if seen.insert(after(states[0])) {
                    pending.push_back(states.iter().copied().map(after).collect());
                }
            }
        }
        self.fuel_spent += exprs.cost();
        if self.fuel_spent > TOTAL_FUEL { Err(TOO_LARGE.into()) } else { Ok(exprs.cost() <= fuel) }
    }
}

fn repetition_count(repetition: &Repetition) -> u64 {
    repetition.max.unwrap_or(repetition.min).max(1).into()
}

/// The highest repetition count in a pattern. The counts of nested repetitions multiply.
fn max_repetitions(part: &Hir) -> u64 {
    let inner = part.kind().subs().iter().map(max_repetitions).max().unwrap_or(1);
    if let HirKind::Repetition(repetition) = part.kind() {
        inner.saturating_mul(repetition_count(repetition))
    } else {
        inner
    }
}

/// A scaled-down pattern, with its high counts lowered to `count` and the others to 2. `outer` is the product of the
/// counts of the repetitions around it.
fn scaled_down(part: &Hir, count: u32, outer: u64) -> Hir {
    let each = |parts: &[Hir]| parts.iter().map(|part| scaled_down(part, count, outer)).collect();
    match part.kind() {
        HirKind::Capture(group) => scaled_down(&group.sub, count, outer),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Repetition(repetition) => {
            let limit = if outer.saturating_mul(max_repetitions(part)) > MAX_OVERLAPPING { count } else { 2 };
            let min = repetition.min.min(limit);
            let optional_count = |max: u32| (max - repetition.min).min(limit);
            let sub = scaled_down(&repetition.sub, count, outer.saturating_mul(repetition_count(repetition))).into();
            Hir::repetition(Repetition {
                min,
                max: repetition.max.map(|max| min + optional_count(max)),
                greedy: true,
                sub,
            })
        }
        // A class such as `\p{L}` has hundreds of states for each character, which say nothing about its repetitions.
        // So it is simplified.
        HirKind::Class(Class::Unicode(class)) if class.ranges().len() > 64 => {
            let beyond_ascii = ClassUnicodeRange::new('\u{80}', char::MAX);
            Hir::class(Class::Unicode(ClassUnicode::new(class.iter().copied().chain([beyond_ascii]))))
        }
        _ => part.clone(),
    }
}
