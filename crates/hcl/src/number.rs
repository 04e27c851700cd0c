//! Numbers: whole ones are exact, and none is ever written in exponent form.

use std::cmp::Ordering;
use std::fmt;

/// A finite number.
#[derive(Clone, Copy, Debug)]
pub struct Number(Repr);

#[derive(Clone, Copy, Debug)]
enum Repr {
    Integer(i128),
    /// Has a fractional part, or is too large for `Integer`.
    Float(f64),
}

/// Sums and products of fractions keep this many digits, so that `0.1 + 0.2` is `0.3`, as it is written.
const SIGNIFICANT_DIGITS: usize = 15;

impl Number {
    pub(crate) fn from_f64(value: f64) -> Option<Self> {
        let is_integer = value.fract() == 0.0 && value.abs() < i128::MAX as f64;
        value.is_finite().then_some(Self(if is_integer { Repr::Integer(value as i128) } else { Repr::Float(value) }))
    }

    /// Reads decimal text. A whole number too large to hold exactly is refused, not rounded.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        if !text.contains(['.', 'e', 'E']) {
            return text.parse::<i128>().ok().map(Self::from);
        }
        // Printing gives the shortest digits, so `1e30` comes back as written and not as its nearest double.
        let value = text.parse::<f64>().ok()?;
        value.to_string().parse::<i128>().ok().map(Self::from).or_else(|| Self::from_f64(value))
    }

    /// `None` unless the number is an integer.
    pub fn as_i128(self) -> Option<i128> {
        match self.0 {
            Repr::Integer(integer) => Some(integer),
            Repr::Float(_) => None,
        }
    }

    pub fn as_f64(self) -> f64 {
        match self.0 {
            Repr::Integer(integer) => integer as f64,
            Repr::Float(float) => float,
        }
    }

    pub(crate) fn add(self, other: Self) -> Option<Self> {
        self.combine(other, i128::checked_add, |a, b| a + b)
    }

    pub(crate) fn subtract(self, other: Self) -> Option<Self> {
        self.combine(other, i128::checked_sub, |a, b| a - b)
    }

    pub(crate) fn multiply(self, other: Self) -> Option<Self> {
        self.combine(other, i128::checked_mul, |a, b| a * b)
    }

    pub(crate) fn remainder(self, other: Self) -> Option<Self> {
        self.combine(other, i128::checked_rem, |a, b| a % b)
    }

    pub(crate) fn divide(self, other: Self) -> Option<Self> {
        match (self.0, other.0) {
            (Repr::Integer(a), Repr::Integer(b)) if a.checked_rem(b)? == 0 => Some(Self::from(a / b)),
            _ => Self::from_f64(self.as_f64() / other.as_f64()),
        }
    }

    fn combine(self, other: Self, integer: fn(i128, i128) -> Option<i128>, float: fn(f64, f64) -> f64) -> Option<Self> {
        if let (Repr::Integer(a), Repr::Integer(b)) = (self.0, other.0) {
            return integer(a, b).map(Self::from);
        }
        let a = self.as_f64();
        let b = other.as_f64();
        let result = float(a, b);
        if result.abs() >= 10f64.powi(SIGNIFICANT_DIGITS as i32) {
            return Self::from_f64(result);
        }
        // The exact result has no more decimals than its operands together; any beyond those are binary noise.
        let decimals = |operand: f64| operand.to_string().split_once('.').map_or(0, |(_, after)| after.len());
        let exact = Self::parse(&format!("{result:.*}", decimals(a) + decimals(b)))?;
        Self::parse(&format!("{:.*e}", SIGNIFICANT_DIGITS - 1, exact.as_f64()))
    }
}

impl From<i128> for Number {
    fn from(integer: i128) -> Self {
        Self(Repr::Integer(integer))
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.0, other.0) {
            (Repr::Integer(a), Repr::Integer(b)) => a.cmp(&b),
            (Repr::Float(a), Repr::Float(b)) => a.total_cmp(&b),
            // These tie only if the integer was rounded up to a float beyond `i128`, whose sign then decides.
            (Repr::Integer(a), Repr::Float(b)) => (a as f64).total_cmp(&b).then(0f64.total_cmp(&b)),
            (Repr::Float(_), Repr::Integer(_)) => other.cmp(self).reverse(),
        }
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Number {}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Repr::Integer(integer) => integer.fmt(f),
            Repr::Float(float) => float.fmt(f),
        }
    }
}
