//! Turns a rule that ends in itself into a repetition: `x ::= A x | B` becomes `x ::= A* B`.
//!
//! That is how plain BNF writes a list. An Earley parser would take ever longer for each of its items.

use super::Expr;

/// The texts of an expression, sorted by whether they end in the rule.
struct Endings {
    /// What comes before the rule, in those that do.
    looping: Option<Expr>,
    others: Option<Expr>,
}

pub(super) fn replace_by_repetition(name: &str, body: &mut Expr) {
    if let Endings { looping: Some(looping), others: Some(others) } = endings(name, body) {
        *body = Expr::Sequence(vec![looping.repeated(0, None), others]);
    }
}

fn endings(name: &str, expr: &Expr) -> Endings {
    let nothing = || Expr::Literal(String::new());
    let choice = |alternatives: Vec<Expr>| (!alternatives.is_empty()).then_some(Expr::Choice(alternatives));
    match expr {
        Expr::Rule(rule) if rule == name => Endings { looping: Some(nothing()), others: None },
        Expr::Choice(alternatives) => {
            let each = alternatives.iter().map(|alternative| endings(name, alternative));
            let (looping, others): (Vec<_>, Vec<_>) = each.map(|endings| (endings.looping, endings.others)).unzip();
            let [looping, others] = [looping, others].map(|found| choice(found.into_iter().flatten().collect()));
            Endings { looping, others }
        }
        Expr::Sequence(parts) if !parts.is_empty() => {
            let (start, last) = parts.split_at(parts.len() - 1);
            let after_start = |end: Expr| Expr::Sequence([start, &[end]].concat());
            let Endings { looping, others } = endings(name, &last[0]);
            Endings { looping: looping.map(after_start), others: others.map(after_start) }
        }
        Expr::Repeat { body, min: 0, max: Some(1) } => {
            let Endings { looping, others } = endings(name, body);
            Endings { looping, others: Some(others.map_or_else(nothing, |others| others.repeated(0, Some(1)))) }
        }
        other => Endings { looping: None, others: Some(other.clone()) },
    }
}
