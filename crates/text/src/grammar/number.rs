//! Writes the terminals for JSON numbers: within their bounds, with or without an exponent, and of at most 32 digits.

use std::cmp::Ordering;

use serde_json::{Map, Number, Value, json};

use super::{lark::LarkWriter, normal_form::Form};
use crate::schema::{MAX_BOUND, SchemaFault, allowed_types};

/// Small models write digits without end. Those of the fraction and the exponent count too.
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
    /// They neither start nor end with 0. Zero has none.
    digits: String,
    /// How many digits come before the point, or else minus the zeros after it.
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
        match self.is_negative {
            _ if self.digits.is_empty() => 0,
            true => -1,
            false => 1,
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
    fn admits(&self, number: &Decimal) -> bool {
        match number.compare(&self.value) {
            Ordering::Equal => !self.is_exclusive,
            order => (order == Ordering::Less) == self.is_upper,
        }
    }

    /// The nearest multiple of `step` that it admits, in steps.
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

/// Whether a quotient is whole but for rounding.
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

/// The numbers that a form describes.
pub(super) struct Numbers {
    constant: Option<Decimal>,
    bounds: Vec<Bound>,
    multiples_of: Vec<f64>,
    is_integer: bool,
    /// Whether they are written with neither a point nor an exponent.
    is_digits_only: bool,
}

impl Numbers {
    /// Returns `None` if no number fits the form. `integers_are_digits` rules out `1.0` and `1e3` for an integer.
    pub fn of(form: &Form, integers_are_digits: bool) -> Option<Self> {
        let constant = form.constant().and_then(Value::as_number);
        let is_integer = form.schemas().any(|schema| !allowed_types(schema).unwrap_or_default().contains(&"number"));
        let numbers = Self {
            constant: constant.map(Decimal::new),
            bounds: form.schemas().flat_map(bounds_of).collect(),
            multiples_of: form.values("multipleOf").filter_map(Value::as_f64).map(f64::abs).collect(),
            is_integer,
            is_digits_only: integers_are_digits && (is_integer || constant.is_some_and(|number| !number.is_f64())),
        };
        let is_satisfiable = match constant {
            Some(constant) => numbers.contains(constant),
            None => numbers.has_room(),
        };
        is_satisfiable.then_some(numbers)
    }

    fn contains(&self, number: &Number) -> bool {
        let exact = Decimal::new(number);
        let approximate = number.as_f64().unwrap_or_default();
        self.bounds.iter().all(|bound| bound.admits(&exact))
            && (!self.is_integer || exact.is_whole())
            && self.multiples_of.iter().all(|step| is_nearly_whole(approximate / step))
    }

    /// Whether each lower bound and each upper bound have a number between them.
    fn has_room(&self) -> bool {
        let steps = Vec::from_iter(self.multiples_of.iter().copied().chain(self.is_integer.then_some(1.0)));
        let (uppers, lowers): (Vec<_>, Vec<_>) = self.bounds.iter().partition(|bound| bound.is_upper);
        lowers.iter().all(|lower| {
            uppers.iter().all(|upper| {
                lower.admits(&upper.value)
                    && upper.admits(&lower.value)
                    && steps.iter().all(|&step| lower.in_steps(step) <= upper.in_steps(step))
            })
        })
    }

    /// The zeros that they end with, if they are the multiples of a power of ten that is over [`MAX_DIVISOR`].
    fn zeros(&self) -> Option<i32> {
        let [step] = self.multiples_of[..] else { return None };
        let exact = Decimal::new(&Number::from_f64(step)?);
        (step > MAX_DIVISOR && exact.digits == "1").then_some(exact.order - 1)
    }

    /// How many remainders a number can have, at most.
    fn remainders(&self) -> f64 {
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
    pub(super) fn numbers(&mut self, all: &[Numbers]) -> Result<Vec<String>, SchemaFault> {
        let mut bodies = Vec::new();
        let mut patterns = Vec::new();
        for numbers in all {
            match (&numbers.constant, numbers.zeros()) {
                (Some(constant), _) => patterns.push(constant_pattern(constant, numbers.is_digits_only)),
                (None, Some(zeros)) => {
                    patterns.push(format!(r"{} & /0|-?[0-9]+0{{{zeros}}}/ /\.0+/?", self.range(numbers)));
                }
                _ if numbers.multiples_of.is_empty() => patterns.push(self.range(numbers)),
                _ if numbers.remainders() <= MAX_DIVISOR => bodies.push(self.multiples(numbers)),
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

    fn multiples(&mut self, numbers: &Numbers) -> String {
        let is_whole = numbers.is_integer || numbers.multiples_of.iter().any(|step| step.fract() == 0.0);
        let rule = self.rule(&format!("%json {}", numbers.as_schema(if is_whole { "integer" } else { "number" })));
        if is_whole && !numbers.is_digits_only { format!(r"{rule} /\.0{{1,12}}/?") } else { rule }
    }

    /// The terminal for the numbers within some bounds.
    fn range(&mut self, numbers: &Numbers) -> String {
        let mut patterns = Vec::new();
        if numbers.bounds.iter().all(|bound| bound.admits(&Decimal::default())) {
            patterns.push(constant_pattern(&Decimal::default(), numbers.is_digits_only));
        }
        patterns.extend(self.magnitudes(numbers, 1));
        patterns.extend(self.magnitudes(numbers, -1).map(|magnitudes| format!(r#""-" {magnitudes}"#)));
        self.terminal(&patterns.join(" | "))
    }

    /// The terminal for what follows the sign, for the numbers on one side of zero, if there are any.
    fn magnitudes(&mut self, numbers: &Numbers, sign: i8) -> Option<String> {
        let mut limits = String::new();
        for bound in &numbers.bounds {
            let limits_magnitude = bound.is_upper == (sign > 0);
            match (bound.value.sign() == sign, limits_magnitude) {
                (false, true) => return None,
                (false, false) => {}
                (true, true) => limits += &format!(" & ~{}", self.beyond(&bound.value, bound.is_exclusive)),
                (true, false) => limits += &format!(" & {}", self.beyond(&bound.value, !bound.is_exclusive)),
            }
        }
        let (decimal, exponent) =
            if numbers.is_integer { (WHOLE_DECIMAL, WHOLE_EXPONENT) } else { (DECIMAL, EXPONENT) };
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
    fn beyond(&mut self, bound: &Decimal, or_equal: bool) -> String {
        let order = bound.order;
        let mut higher_order = vec![match order {
            0.. => format!(r"/[1-9][0-9]{{{order},}}(\.[0-9]+)?/"),
            _ => format!(r"/[1-9][0-9]*(\.[0-9]+)?|0\.0{{0,{}}}[1-9][0-9]*/", -order - 1),
        }];
        let mut same_order = vec![format!("/{}/", of_order(order))];
        for own in MANTISSA_ORDERS {
            higher_order.push(format!("/{}/ {}", of_order(own), self.exponent_above(order - own)));
            same_order.push(format!("/{}{}/", of_order(own), exponent_of(order - own)));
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
