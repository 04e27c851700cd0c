//! Arithmetic, and strings to numbers.

use super::{ANY, Call, Function, Result, strict};
use crate::value::Value;

/// An operation on two integers, and the same on two floats.
type Operation = (fn(i128, i128) -> Option<i128>, fn(f64, f64) -> f64);

const ADD: Operation = (i128::checked_add, |a, b| a + b);
const SUBTRACT: Operation = (i128::checked_sub, |a, b| a - b);
const MULTIPLY: Operation = (i128::checked_mul, |a, b| a * b);
const DIVIDE: Operation = (i128::checked_div, |a, b| a / b);
const MODULO: Operation = (i128::checked_rem, |a, b| a % b);
const MIN: Operation = (|a, b| Some(a.min(b)), f64::min);
const MAX: Operation = (|a, b| Some(a.max(b)), f64::max);

pub(super) const ALL: &[Function] = &[
    strict("add", 2..=2, |call| piped(call, ADD)),
    strict("subtract", 2..=2, |call| piped(call, SUBTRACT)),
    strict("multiply", 2..=2, |call| piped(call, MULTIPLY)),
    strict("divide", 2..=2, |call| piped(call, DIVIDE)),
    strict("modulo", 2..=2, |call| piped(call, MODULO)),
    strict("minimum", 2..=2, |call| piped(call, MIN)),
    strict("maximum", 2..=2, |call| piped(call, MAX)),
    strict("sprig_add", 1..=ANY, |call| fold(call, to_int, ADD)),
    strict("sprig_add1", 1..=1, |call| apply(ADD, &to_int(&call.arguments[0]), &Value::Int(1))),
    strict("sprig_sub", 2..=2, |call| fold(call, to_int, SUBTRACT)),
    strict("sprig_mul", 1..=ANY, |call| fold(call, to_int, MULTIPLY)),
    strict("sprig_div", 2..=2, |call| fold(call, to_int, DIVIDE)),
    strict("sprig_mod", 2..=2, |call| fold(call, to_int, MODULO)),
    strict("sprig_min", 1..=ANY, |call| fold(call, to_int, MIN)),
    strict("sprig_max", 1..=ANY, |call| fold(call, to_int, MAX)),
    strict("sprig_addf", 1..=ANY, |call| fold(call, to_float, ADD)),
    strict("sprig_subf", 1..=ANY, |call| fold(call, to_float, SUBTRACT)),
    strict("sprig_mulf", 1..=ANY, |call| fold(call, to_float, MULTIPLY)),
    strict("sprig_divf", 1..=ANY, |call| fold(call, to_float, DIVIDE)),
    strict("sprig_int sprig_int64 sprig_atoi", 1..=1, |call| Ok(to_int(&call.arguments[0]))),
    strict("sprig_float64", 1..=1, |call| Ok(to_float(&call.arguments[0]))),
    strict("sprig_floor", 1..=1, |call| Ok(Value::Float(float(&call.arguments[0]).floor()))),
    strict("sprig_ceil", 1..=1, |call| Ok(Value::Float(float(&call.arguments[0]).ceil()))),
    strict("sprig_round", 2..=2, |call| {
        let scale = 10_f64.powf(float(&call.arguments[1]));
        Ok(Value::Float((float(&call.arguments[0]) * scale).round() / scale))
    }),
    strict("parseInt", 1..=1, |call| {
        parse(call, "a whole number", |text| Some(Value::Int(text.parse::<i64>().ok()?.into())))
    }),
    strict("parseUint", 1..=1, |call| {
        parse(call, "a natural number", |text| Some(Value::Int(text.parse::<u64>().ok()?.into())))
    }),
    strict("parseFloat", 1..=1, |call| parse(call, "a number", |text| text.parse().ok().map(Value::Float))),
    strict("parseBool", 1..=1, |call| {
        parse(call, "true or false", |text| match &*text.to_lowercase() {
            "1" | "t" | "true" => Some(true.into()),
            "0" | "f" | "false" => Some(false.into()),
            _ => None,
        })
    }),
];

/// Parses the first argument. As in consul-template, the empty string is zero, or false.
fn parse(call: &Call<'_, '_>, wanted: &str, read: fn(&str) -> Option<Value>) -> Result {
    let text = call.text(0)?;
    read(if text.trim().is_empty() { "0" } else { text.trim() }).ok_or_else(|| format!("the string is not {wanted}"))
}

/// Applies an operation with the last argument on the left, since that is the one that is piped in.
fn piped(call: &Call<'_, '_>, operation: Operation) -> Result {
    apply(operation, &call.arguments[1], &call.arguments[0])
}

fn fold(call: &Call<'_, '_>, convert: fn(&Value) -> Value, operation: Operation) -> Result {
    let mut others = call.arguments[1..].iter().map(convert);
    others.try_fold(convert(&call.arguments[0]), |so_far, next| apply(operation, &so_far, &next))
}

fn apply((on_integers, on_floats): Operation, left: &Value, right: &Value) -> Result {
    let outcome = match (left, right, left.float().zip(right.float())) {
        (Value::Int(left), Value::Int(right), _) => on_integers(*left, *right).map(Value::Int),
        (_, _, Some((left, right))) => {
            Some(on_floats(left, right)).filter(|result| result.is_finite()).map(Value::Float)
        }
        _ => return Err(format!("it needs two numbers, and is given {} and {}", right.type_name(), left.type_name())),
    };
    outcome.ok_or_else(|| "it divides by zero, or its result is too large".into())
}

/// As in Sprig, a value that is not a number counts as zero.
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
