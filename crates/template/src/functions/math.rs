//! Arithmetic, and strings to numbers.

use super::{ANY, Call, Function, Result, uses};
use crate::value::Value;

/// What is done to two whole numbers, and to two floats.
type Operation = (fn(i128, i128) -> Option<i128>, fn(f64, f64) -> f64);

const ADD: Operation = (i128::checked_add, |a, b| a + b);
const SUBTRACT: Operation = (i128::checked_sub, |a, b| a - b);
const MULTIPLY: Operation = (i128::checked_mul, |a, b| a * b);
const DIVIDE: Operation = (i128::checked_div, |a, b| a / b);
const MODULO: Operation = (i128::checked_rem, |a, b| a % b);
const LEAST: Operation = (|a, b| Some(a.min(b)), f64::min);
const MOST: Operation = (|a, b| Some(a.max(b)), f64::max);

pub(super) const ALL: &[Function] = &[
    uses("add", 2..=2, |call| piped(call, ADD)),
    uses("subtract", 2..=2, |call| piped(call, SUBTRACT)),
    uses("multiply", 2..=2, |call| piped(call, MULTIPLY)),
    uses("divide", 2..=2, |call| piped(call, DIVIDE)),
    uses("modulo", 2..=2, |call| piped(call, MODULO)),
    uses("minimum", 2..=2, |call| piped(call, LEAST)),
    uses("maximum", 2..=2, |call| piped(call, MOST)),
    uses("sprig_add", 1..=ANY, |call| fold(call, to_int, ADD)),
    uses("sprig_add1", 1..=1, |call| apply(ADD, &to_int(&call.arguments[0]), &Value::Int(1))),
    uses("sprig_sub", 2..=2, |call| fold(call, to_int, SUBTRACT)),
    uses("sprig_mul", 1..=ANY, |call| fold(call, to_int, MULTIPLY)),
    uses("sprig_div", 2..=2, |call| fold(call, to_int, DIVIDE)),
    uses("sprig_mod", 2..=2, |call| fold(call, to_int, MODULO)),
    uses("sprig_min", 1..=ANY, |call| fold(call, to_int, LEAST)),
    uses("sprig_max", 1..=ANY, |call| fold(call, to_int, MOST)),
    uses("sprig_addf", 1..=ANY, |call| fold(call, to_float, ADD)),
    uses("sprig_subf", 1..=ANY, |call| fold(call, to_float, SUBTRACT)),
    uses("sprig_mulf", 1..=ANY, |call| fold(call, to_float, MULTIPLY)),
    uses("sprig_divf", 1..=ANY, |call| fold(call, to_float, DIVIDE)),
    uses("sprig_int sprig_int64 sprig_atoi", 1..=1, |call| Ok(to_int(&call.arguments[0]))),
    uses("sprig_float64", 1..=1, |call| Ok(to_float(&call.arguments[0]))),
    uses("sprig_floor", 1..=1, |call| Ok(Value::Float(float(&call.arguments[0]).floor()))),
    uses("sprig_ceil", 1..=1, |call| Ok(Value::Float(float(&call.arguments[0]).ceil()))),
    uses("sprig_round", 2..=2, |call| {
        let scale = 10_f64.powf(float(&call.arguments[1]));
        Ok(Value::Float((float(&call.arguments[0]) * scale).round() / scale))
    }),
    uses("parseInt", 1..=1, |call| {
        parse(call, "a whole number", |text| Some(Value::Int(text.parse::<i64>().ok()?.into())))
    }),
    uses("parseUint", 1..=1, |call| {
        parse(call, "a natural number", |text| Some(Value::Int(text.parse::<u64>().ok()?.into())))
    }),
    uses("parseFloat", 1..=1, |call| parse(call, "a number", |text| text.parse().ok().map(Value::Float))),
    uses("parseBool", 1..=1, |call| {
        parse(call, "true or false", |text| match &*text.to_lowercase() {
            "1" | "t" | "true" => Some(true.into()),
            "0" | "f" | "false" => Some(false.into()),
            _ => None,
        })
    }),
];

/// The empty string is zero, or false.
fn parse(call: &Call<'_, '_>, wanted: &str, read: fn(&str) -> Option<Value>) -> Result {
    let text = call.text(0)?;
    read(if text.trim().is_empty() { "0" } else { text.trim() }).ok_or_else(|| format!("the string is not {wanted}"))
}

/// The last argument is on the left, since it is the one that is piped in.
fn piped(call: &Call<'_, '_>, operation: Operation) -> Result {
    apply(operation, &call.arguments[1], &call.arguments[0])
}

fn fold(call: &Call<'_, '_>, convert: fn(&Value) -> Value, operation: Operation) -> Result {
    let mut others = call.arguments[1..].iter().map(convert);
    others.try_fold(convert(&call.arguments[0]), |so_far, next| apply(operation, &so_far, &next))
}

fn apply((on_whole, on_floats): Operation, left: &Value, right: &Value) -> Result {
    let outcome = match (left, right, left.float().zip(right.float())) {
        (Value::Int(left), Value::Int(right), _) => on_whole(*left, *right).map(Value::Int),
        (_, _, Some((left, right))) => Some(on_floats(left, right)).filter(|it| it.is_finite()).map(Value::Float),
        _ => return Err(format!("it needs two numbers, and is given {} and {}", right.sort(), left.sort())),
    };
    outcome.ok_or_else(|| "it divides by zero, or its result is too large".into())
}

/// Sprig takes what is no number for zero.
fn float(value: &Value) -> f64 {
    let read = || value.to_string().trim().parse().ok();
    value.float().or_else(read).unwrap_or(if *value == Value::Bool(true) { 1.0 } else { 0.0 })
}

fn to_float(value: &Value) -> Value {
    Value::Float(float(value))
}

fn to_int(value: &Value) -> Value {
    Value::Int(value.to_string().trim().parse::<i64>().unwrap_or(float(value) as i64).into())
}
