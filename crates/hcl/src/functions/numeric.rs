//! Functions on numbers.

use super::{Call, Function, MANY, builtin};
use crate::eval::budget::Result;
use crate::{Number, Value};

const DIGITS: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub(super) const ALL: &[Function] = &[
    builtin("abs", 1..=1, |call| calculate(call, |n| Number::from(0).subtract(n[0]).max(Some(n[0])))),
    builtin("ceil", 1..=1, |call| calculate(call, |n| round(n[0], f64::ceil))),
    builtin("floor", 1..=1, |call| calculate(call, |n| round(n[0], f64::floor))),
    builtin("log", 2..=2, |call| calculate(call, |n| Number::from_f64(n[0].as_f64().log(n[1].as_f64())))),
    builtin("max", 1..=MANY, |call| calculate(call, |n| n.iter().copied().max())),
    builtin("min", 1..=MANY, |call| calculate(call, |n| n.iter().copied().min())),
    builtin("parseint", 2..=2, parseint),
    builtin("pow", 2..=2, |call| calculate(call, |n| pow(n[0], n[1]))),
    builtin("signum", 1..=1, |call| calculate(call, |n| Some(Number::from(n[0].cmp(&0.into()) as i128)))),
];

fn calculate(call: &Call<'_>, operation: fn(&[Number]) -> Option<Number>) -> Result<Value> {
    let numbers = call.arguments.iter().map(|argument| Ok(argument.number()?)).collect::<Result<Vec<_>>>()?;
    operation(&numbers).map(Value::Number).ok_or_else(|| call.fail("has no finite result for these numbers"))
}

fn round(number: Number, direction: fn(f64) -> f64) -> Option<Number> {
    if number.as_i128().is_some() { Some(number) } else { Number::from_f64(direction(number.as_f64())) }
}

fn pow(base: Number, exponent: Number) -> Option<Number> {
    let exact = || base.as_i128()?.checked_pow(exponent.as_i128()?.try_into().ok()?);
    exact().map(Number::from).or_else(|| Number::from_f64(base.as_f64().powf(exponent.as_f64())))
}

fn parseint(call: &Call<'_>) -> Result<Value> {
    let text = call.text(0)?;
    let base: usize = call.integer(1)?;
    let digits = DIGITS.get(..base).filter(|_| base >= 2).ok_or_else(|| call.fail("takes a base from 2 to 62"))?;
    let text = if base <= 36 { text.to_lowercase() } else { text };
    let (sign, text) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(&text)), |rest| (-1, rest));
    let append = |total: i128, digit| total.checked_mul(base as i128)?.checked_add(digits.find(digit)? as i128);
    let magnitude = text.chars().try_fold(0, append).filter(|_| !text.is_empty());
    magnitude
        .map(|magnitude| Value::integer(sign * magnitude))
        .ok_or_else(|| call.fail(format_args!("cannot read this as a whole number in base {base}")))
}
