//! Writes the terminals for JSON numbers: within their bounds, with or without an exponent, and of at most 32 digits.

use std::cmp::Ordering;

use serde_json::{Map, Number, Value, json};

use super::{lark::LarkWriter, normal_form::Clause};
use crate::schema::{MAX_BOUND, SchemaFault, allowed_types};

/// Limits the length of a number, because small models can generate digits endlessly. The digits of the fraction and
/// the exponent count too.
const AT_MOST_32_DIGITS: &str = "/-?[0-9]([.eE+-]{0,2}[0-9]){0,31}/";

const DIGITS: &str = "/0|[1-9][0-9]*/";
const DECIMAL: &str = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/";
const WHOLE_DECIMAL: &str = r"/(0|[1-9][0-9]*)(\.0+)?/";
const EXPONENT: &str = "/[eE][+-]?0*[0-9]{1,3}/";
const WHOLE_EXPONENT: &str = r"/[eE](\+?0*[0-9]{1,3}|-0+)/";

/// Whatever is left of a number.
const REST: &str = "[0-9.eE+-]*";

/// The [orders](Decimal::order) that a mantissa may have where a bound applies.
const MANTISSA_ORDERS: std::ops::RangeInclusive<i32> = -3..=9;

/// The highest `multipleOf`, read without its decimal point. To see whether a number can still become a multiple, the
/// lexer may try every remainder.
const MAX_DIVISOR: f64 = 100_000.0;

/// The number 0.`digits` × 10^`order`, exactly.
#[derive(Clone, Default, PartialEq, Eq)]
struct Decimal {
    is_negative: bool,
    /// The significant digits, without leading or trailing zeros. They are empty for zero.
    digits: String,
    /// The order of magnitude: the number of digits before the point or, below 1, minus the number of zeros after it.
    order: i32,
}

impl Decimal {
    fn new(number: &Number) -> Self {
        let text = number.to_string().to_ascii_lowercase();
        let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let mantissa = mantissa.trim_start_matches('-');
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = format!("{whole}{fraction}");
        let significant = all.trim_start_matches('0');
        if significant.is_empty() {
            return Self::default();
        }
        let exponent = i32::from(exponent.parse::<i16>().unwrap_or(0));
        Self {
            is_negative: text.starts_with('-'),
            digits: significant.trim_end_matches('0').into(),
            order: significant.len() as i32 - fraction.len() as i32 + exponent,
        }
    }

    fn sign(&self) -> i8 {
        if self.digits.is_empty() {
            0
        } else if self.is_negative {
            -1
        } else {
            1
        }
    }

    fn is_whole(&self) -> bool {
        self.order >= self.digits.len() as i32
    }

    fn compare(&self, other: &Self) -> Ordering {
        let magnitudes = (self.order, &self.digits).cmp(&(other.order, &other.digits));
        self.sign().cmp(&other.sign()).then(if self.is_negative { magnitudes.reverse() } else { magnitudes })
    }

    /// A regular expression for its digits with the point at `order`. `may_pad` allows zeros at the end of a fraction.
    fn with_point_at(&self, order: i32, may_pad: bool) -> String {
        let digits = &self.digits;
        match usize::try_from(order) {
            Ok(whole) if whole >= digits.len() => format!("{digits:0<whole$}{}", if may_pad { r"(\.0+)?" } else { "" }),
            Ok(whole @ 1..) => format!(r"{}\.{}0*", &digits[..whole], &digits[whole..]),
            _ => format!(r"0\.0{{{}}}{digits}0*", -order),
        }
    }
}

struct Bound {
    value: Decimal,
    approximate: f64,
    is_upper: bool,
    is_exclusive: bool,
}

impl Bound {
    fn allows(&self, number: &Decimal) -> bool {
        match number.compare(&self.value) {
            Ordering::Equal => !self.is_exclusive,
            order => (order == Ordering::Less) == self.is_upper,
        }
    }

    /// The nearest multiple of `step` that the bound allows, divided by `step`.
    fn in_steps(&self, step: f64) -> f64 {
        let exact = self.approximate / step;
        let steps = if is_nearly_whole(exact) { exact.round() } else { exact };
        match (self.is_upper, self.is_exclusive) {
            (true, true) => steps.ceil() - 1.0,
            (true, false) => steps.floor(),
            (false, true) => steps.floor() + 1.0,
            (false, false) => steps.ceil(),
        }
    }
}

/// Whether a quotient is an integer, apart from rounding error.
fn is_nearly_whole(quotient: f64) -> bool {
    (quotient - quotient.round()).abs() <= quotient.abs() * 4.0 * f64::EPSILON
}

fn bounds_of(schema: &Value) -> Vec<Bound> {
    let mut bounds = Vec::new();
    for (inclusive, exclusive, is_upper) in
        [("minimum", "exclusiveMinimum", false), ("maximum", "exclusiveMaximum", true)]
    {
        // In draft 4, the second keyword is a flag that makes the first exclusive.
        for (keyword, is_exclusive) in [(inclusive, schema[exclusive] == true), (exclusive, true)] {
            if let Some(number) = schema[keyword].as_number() {
                let approximate = number.as_f64().unwrap_or_default();
                bounds.push(Bound { value: Decimal::new(number), approximate, is_upper, is_exclusive });
            }
        }
    }
    bounds
}

/// The numbers that a clause describes.
pub(super) struct NumberConstraints {
    constant: Option<Decimal>,
    bounds: Vec<Bound>,
    multiples_of: Vec<f64>,
    is_integer: bool,
    /// Whether they are written with neither a point nor an exponent.
    is_digits_only: bool,
}

impl NumberConstraints {
    /// Returns `None` if no number fits the clause. `integers_are_digits` rules out `1.0` and `1e3` for an integer.
    pub fn of(clause: &Clause, integers_are_digits: bool) -> Option<Self> {
        let constant = clause.constant().and_then(Value::as_number);
        let is_integer = clause.schemas().any(|schema| !allowed_types(schema).unwrap_or_default().contains(&"number"));
        let numbers = Self {
            constant: constant.map(Decimal::new),
            bounds: clause.schemas().flat_map(bounds_of).collect(),
            multiples_of: clause.values("multipleOf").filter_map(Value::as_f64).map(f64::abs).collect(),
            is_integer,
            is_digits_only: integers_are_digits && (is_integer || constant.is_some_and(|number| !number.is_f64())),
        };
        let has_value = match constant {
            Some(constant) => numbers.contains(constant),
            None => numbers.is_satisfiable(),
        };
        has_value.then_some(numbers)
    }

    fn contains(&self, number: &Number) -> bool {
        let exact = Decimal::new(number);
        let approximate = number.as_f64().unwrap_or_default();
        self.bounds.iter().all(|bound| bound.allows(&exact))
            && (!self.is_integer || exact.is_whole())
            && self.multiples_of.iter().all(|step| is_nearly_whole(approximate / step))
    }

    /// Whether each lower bound and each upper bound have a number between them.
    fn is_satisfiable(&self) -> bool {
        let steps = Vec::from_iter(self.multiples_of.iter().copied().chain(self.is_integer.then_some(1.0)));
        let (uppers, lowers): (Vec<_>, Vec<_>) = self.bounds.iter().partition(|bound| bound.is_upper);
        lowers.iter().all(|lower| {
            uppers.iter().all(|upper| {
                lower.allows(&upper.value)
                    && upper.allows(&lower.value)
                    && steps.iter().all(|&step| lower.in_steps(step) <= upper.in_steps(step))
            })
        })
    }

    /// The number of zeros that they must end with, if `multipleOf` is a power of ten above [`MAX_DIVISOR`].
    fn trailing_zeros(&self) -> Option<i32> {
        let [step] = self.multiples_of[..] else { return None };
        let exact = Decimal::new(&Number::from_f64(step)?);
        (step > MAX_DIVISOR && exact.digits == "1").then_some(exact.order - 1)
    }

    /// How many remainders a number can have, at most.
    fn max_remainders(&self) -> f64 {
        let without_point = |&step: &f64| {
            let exact = Number::from_f64(step).as_ref().map(Decimal::new).unwrap_or_default();
            (step * 10f64.powi((exact.digits.len() as i32 - exact.order).max(0))).round()
        };
        self.multiples_of.iter().map(without_point).product()
    }

    /// The same numbers as a schema for llguidance, which alone can test for a multiple. It takes 64-bit bounds only.
    fn as_schema(&self, kind: &str) -> Value {
        let mut parts = vec![json!({"type": kind, "minimum": -MAX_BOUND, "maximum": MAX_BOUND})];
        for bound in &self.bounds {
            let keyword = match (bound.is_upper, bound.is_exclusive) {
                (true, true) => "exclusiveMaximum",
                (true, false) => "maximum",
                (false, true) => "exclusiveMinimum",
                (false, false) => "minimum",
            };
            parts.push(Map::from_iter([(keyword.to_owned(), bound.approximate.into())]).into());
        }
        parts.extend(self.multiples_of.iter().map(|step| json!({"multipleOf": step})));
        json!({"allOf": parts, "x-guidance": {"whitespace_flexible": false}})
    }
}

impl LarkWriter {
    /// The bodies of rules that together match all these numbers.
    pub(super) fn numbers(&mut self, all: &[NumberConstraints]) -> Result<Vec<String>, SchemaFault> {
        let mut bodies = Vec::new();
        let mut patterns = Vec::new();
        for numbers in all {
            match (&numbers.constant, numbers.trailing_zeros()) {
                (Some(constant), _) => patterns.push(constant_pattern(constant, numbers.is_digits_only)),
                (None, Some(trailing_zeros)) => {
                    patterns.push(format!(r"{} & /0|-?[0-9]+0{{{trailing_zeros}}}/ /\.0+/?", self.range(numbers)));
                }
                _ if numbers.multiples_of.is_empty() => patterns.push(self.range(numbers)),
                _ if numbers.max_remainders() <= MAX_DIVISOR => bodies.push(self.multiples(numbers)),
                _ => {
                    return Err(
                        format!("`multipleOf` is over {MAX_DIVISOR} without its point, and no power of ten").into()
                    );
                }
            }
        }
        if !patterns.is_empty() {
            bodies.push(self.terminal(&format!("({}) & {AT_MOST_32_DIGITS}", patterns.join(" | "))));
        }
        Ok(bodies)
    }

    /// A rule body for numbers with a `multipleOf`, which is left to llguidance.
    fn multiples(&mut self, numbers: &NumberConstraints) -> String {
        let is_whole = numbers.is_integer || numbers.multiples_of.iter().any(|step| step.fract() == 0.0);
        let rule = self.rule(&format!("%json {}", numbers.as_schema(if is_whole { "integer" } else { "number" })));
        if is_whole && !numbers.is_digits_only { format!(r"{rule} /\.0{{1,12}}/?") } else { rule }
    }

    /// The terminal for the numbers within some bounds.
    fn range(&mut self, numbers: &NumberConstraints) -> String {
        let mut patterns = Vec::new();
        if numbers.bounds.iter().all(|bound| bound.allows(&Decimal::default())) {
            patterns.push(constant_pattern(&Decimal::default(), numbers.is_digits_only));
        }
        if let Some(positive) = self.magnitudes(numbers, 1) {
            patterns.push(positive);
        }
        if let Some(negative) = self.magnitudes(numbers, -1) {
            patterns.push(format!(r#""-" {negative}"#));
        }
        self.terminal(&patterns.join(" | "))
    }

    /// The terminal for what follows the sign, for the numbers on one side of zero, if there are any.
    fn magnitudes(&mut self, numbers: &NumberConstraints, sign: i8) -> Option<String> {
        let mut limits = String::new();
        for bound in &numbers.bounds {
            let caps_magnitude = bound.is_upper == (sign > 0);
            if bound.value.sign() != sign {
                // A bound at zero or on its other side excludes either all of these numbers or none.
                if caps_magnitude {
                    return None;
                }
            } else if caps_magnitude {
                limits += &format!(" & ~{}", self.magnitude_above(&bound.value, bound.is_exclusive));
            } else {
                limits += &format!(" & {}", self.magnitude_above(&bound.value, !bound.is_exclusive));
            }
        }
        let decimal = if numbers.is_integer { WHOLE_DECIMAL } else { DECIMAL };
        let exponent = if numbers.is_integer { WHOLE_EXPONENT } else { EXPONENT };
        let spellings = if numbers.is_digits_only {
            DIGITS.to_owned()
        } else if limits.is_empty() {
            format!("{decimal} {exponent}?")
        } else {
            // An exponent can bring any mantissa within the bounds, so a model that wants 150 where the maximum is 100
            // would be led to write 150e-1. The mantissa must therefore have one digit before the point, or be within
            // the bounds itself.
            let shapes = Vec::from_iter(MANTISSA_ORDERS.map(of_order)).join("|");
            let mantissa = self.terminal(&format!("{decimal} & (/{}/ | /{shapes}/{limits})", of_order(1)));
            format!("{decimal} | {mantissa} {exponent}")
        };
        Some(self.terminal(&format!("({spellings}) & /[0.]*[1-9]{REST}/{limits}")))
    }

    /// The terminal for the numbers without a sign that are further from zero than `bound`, or as far if `or_equal`.
    fn magnitude_above(&mut self, bound: &Decimal, or_equal: bool) -> String {
        let order = bound.order;
        let mut higher_order = vec![match order {
            0.. => format!(r"/[1-9][0-9]{{{order},}}(\.[0-9]+)?/"),
            _ => format!(r"/[1-9][0-9]*(\.[0-9]+)?|0\.0{{0,{}}}[1-9][0-9]*/", -order - 1),
        }];
        let mut same_order = vec![format!("/{}/", of_order(order))];
        for mantissa_order in MANTISSA_ORDERS {
            higher_order.push(format!(
                "/{}/ {}",
                of_order(mantissa_order),
                self.exponent_above(order - mantissa_order)
            ));
            same_order.push(format!("/{}{}/", of_order(mantissa_order), exponent_of(order - mantissa_order)));
        }
        // Numbers of one order compare as their digits do, wherever the point is.
        let mut digits = if or_equal { REST.to_owned() } else { format!("[0.]*[1-9]{REST}") };
        for digit in bound.digits.bytes().rev().map(|digit| digit - b'0') {
            let higher = if digit < 9 { format!("|[{}-9]{REST}", digit + 1) } else { String::new() };
            digits = format!(r"({digit}\.?{digits}{higher})");
        }
        let higher_order = self.terminal(&higher_order.join(" | "));
        let same_order = self.terminal(&same_order.join(" | "));
        self.terminal(&format!("{higher_order} | ({same_order} & /[0.]*{digits}/)"))
    }

    /// The terminal for the exponents that are greater than `limit`.
    fn exponent_above(&mut self, limit: i32) -> String {
        self.terminal(&match u32::try_from(limit) {
            Ok(limit) => format!(r"/[eE]\+?0*({})/", integers_above(limit)),
            Err(_) => format!("{EXPONENT} & ~/[eE]-0*({})/", integers_above(limit.unsigned_abs() - 1)),
        })
    }
}

/// A regular expression for the numbers of an [order](Decimal::order) that have no sign and no exponent.
fn of_order(order: i32) -> String {
    match order {
        1.. => format!(r"[1-9][0-9]{{{}}}(\.[0-9]+)?", order - 1),
        _ => format!(r"0\.0{{{}}}[1-9][0-9]*", -order),
    }
}

/// A regular expression for the spellings of one exponent.
fn exponent_of(exponent: i32) -> String {
    match exponent {
        0 => "[eE][+-]?0+".into(),
        1.. => format!(r"[eE]\+?0*{exponent}"),
        _ => format!("[eE]-0*{}", -exponent),
    }
}

/// A regular expression for the integers above `limit`.
fn integers_above(limit: u32) -> String {
    let digits = limit.to_string();
    let mut branches = vec![format!("[1-9][0-9]{{{},}}", digits.len())];
    for (index, digit) in digits.bytes().enumerate().filter(|(_, digit)| *digit < b'9') {
        branches.push(format!("{}[{}-9][0-9]{{{}}}", &digits[..index], digit - b'0' + 1, digits.len() - index - 1));
    }
    branches.join("|")
}

/// A pattern for one number, as a decimal and in scientific notation.
fn constant_pattern(number: &Decimal, is_digits_only: bool) -> String {
    if number.sign() == 0 {
        return if is_digits_only { "/0/".into() } else { format!(r"/-?0(\.0+)?/ {EXPONENT}?") };
    }
    let sign = if number.is_negative { "-" } else { "" };
    let decimal = number.with_point_at(number.order, !is_digits_only);
    if is_digits_only {
        return format!("/{sign}{decimal}/");
    }
    let scientific = number.with_point_at(1, true) + &exponent_of(number.order - 1);
    format!("/{sign}({decimal}({})?|{scientific})/", exponent_of(0))
}
