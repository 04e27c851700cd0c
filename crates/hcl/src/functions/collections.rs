//! Functions on lists, sets and objects.

use std::collections::BTreeSet;

use super::{Body, Call, Function, MANY, builtin};
use crate::eval::budget::{NODE_BYTES, Result, size};
use crate::{Attribute, Name, Node, Number, Value};

/// The most items that `range` makes.
const RANGE_ITEMS_MAX: usize = 65_536;

pub(super) const ALL: &[Function] = &[
    builtin("chunklist", 2..=2, chunklist),
    builtin("coalesce", 1..=MANY, coalesce),
    builtin("coalescelist", 1..=MANY, coalescelist),
    builtin("compact", 1..=1, compact),
    builtin("concat", 1..=MANY, |call| Ok(Value::List(lists(call)?.concat()))),
    builtin("contains", 2..=2, |call| Ok(Value::Bool(call.list(0)?.contains(call.arguments[1])))),
    builtin("distinct", 1..=1, distinct),
    builtin("flatten", 1..=1, |call| Ok(Value::List(flatten(call.list(0)?)))),
    builtin("keys", 1..=1, |call| {
        Ok(call.strings(call.arguments[0].object()?.iter().map(|attribute| &attribute.name.text)))
    }),
    builtin("merge", 0..=MANY, merge),
    builtin("range", 1..=3, range),
    builtin("reverse", 1..=1, |call| Ok(Value::List(call.list(0)?.iter().rev().cloned().collect()))),
    builtin("setproduct", 2..=MANY, setproduct),
    builtin("slice", 3..=3, slice),
    builtin("sort", 1..=1, sort),
    builtin("values", 1..=1, values),
    builtin("zipmap", 2..=2, zipmap),
    Function { name: "setintersection", arity: 1..=MANY, body: Body::Set(setintersection) },
    Function { name: "setunion", arity: 1..=MANY, body: Body::Set(|call| Ok(lists(call)?.concat())) },
    Function { name: "element", arity: 2..=2, body: Body::Selects(element) },
    Function { name: "index", arity: 2..=2, body: Body::Selects(index) },
    Function { name: "length", arity: 1..=1, body: Body::Selects(length) },
    Function { name: "lookup", arity: 2..=3, body: Body::Selects(lookup) },
];

fn lists<'a>(call: &'a Call<'_>) -> Result<Vec<&'a [Node]>> {
    (0..call.arguments.len()).map(|index| call.list(index)).collect()
}

fn chunklist(call: &Call<'_>) -> Result<Value> {
    let size = match call.integer(1)? {
        0 => usize::MAX,
        size => size,
    };
    Ok(Value::List(call.list(0)?.chunks(size).map(|chunk| Value::List(chunk.to_vec()).at(call.span)).collect()))
}

fn coalesce(call: &Call<'_>) -> Result<Value> {
    let first = call.arguments.iter().find(|argument| !argument.is_absent());
    first.map(|node| node.value.clone()).ok_or_else(|| call.fail("has only null arguments"))
}

fn coalescelist(call: &Call<'_>) -> Result<Value> {
    for argument in call.arguments {
        if !argument.is_absent() && !argument.list()?.is_empty() {
            return Ok(argument.value.clone());
        }
    }
    Err(call.fail("has only empty lists"))
}

fn as_strings<'a>(items: impl Iterator<Item = &'a Node>) -> Result<Vec<Node>> {
    items.map(|item| Ok(Value::String(item.text()?).at(item.span))).collect()
}

fn compact(call: &Call<'_>) -> Result<Value> {
    let empty = Value::string("");
    as_strings(call.list(0)?.iter().filter(|item| !item.is_absent() && item.value != empty)).map(Value::List)
}

fn sort(call: &Call<'_>) -> Result<Value> {
    let mut items = as_strings(call.list(0)?.iter())?;
    items.sort();
    Ok(Value::List(items))
}

fn distinct(call: &Call<'_>) -> Result<Value> {
    let mut seen = BTreeSet::new();
    Ok(Value::List(call.list(0)?.iter().filter(|&item| seen.insert(item)).cloned().collect()))
}

fn flatten(items: &[Node]) -> Vec<Node> {
    items
        .iter()
        .flat_map(|item| if let Value::List(inner) = &item.value { flatten(inner) } else { vec![item.clone()] })
        .collect()
}

fn merge(call: &Call<'_>) -> Result<Value> {
    let mut attributes = Vec::new();
    for argument in call.arguments.iter().filter(|argument| !argument.is_absent()) {
        attributes.extend_from_slice(argument.object()?);
    }
    Ok(Value::object(attributes))
}

fn range(call: &Call<'_>) -> Result<Value> {
    let number = |index: usize| call.arguments.get(index).map(|argument| argument.number()).transpose();
    let zero = Number::from(0);
    let first = call.arguments[0].number()?;
    let (start, end) = number(1)?.map_or((zero, first), |end| (first, end));
    let step = number(2)?.unwrap_or(Number::from(if end < start { -1 } else { 1 }));
    let points_away = start != end && (step < zero) != (end < start);
    if step == zero || points_away {
        return Err(call.fail("has a step that never reaches the end"));
    }
    let numbers = std::iter::successors(Some(start), |number| number.add(step))
        .take_while(|number| number.cmp(&end) == zero.cmp(&step))
        .take(RANGE_ITEMS_MAX + 1);
    let items: Vec<_> = numbers.map(|number| Value::Number(number).at(call.span)).collect();
    call.spend(items.len(), NODE_BYTES)?;
    if items.len() > RANGE_ITEMS_MAX {
        return Err(call.fail(format_args!("would make more than the limit of {RANGE_ITEMS_MAX} items")));
    }
    Ok(Value::List(items))
}

fn setintersection(call: &Call<'_>) -> Result<Vec<Node>> {
    let sets = lists(call)?.into_iter().map(|list| list.iter().collect::<BTreeSet<_>>());
    Ok(sets.reduce(|a, b| &a & &b).into_iter().flatten().cloned().collect())
}

fn setproduct(call: &Call<'_>) -> Result<Value> {
    let lists = lists(call)?;
    let count = lists.iter().fold(1usize, |count, list| count.saturating_mul(list.len()));
    for (argument, list) in call.arguments.iter().zip(&lists) {
        call.spend(count / list.len().max(1), size(argument, call.span)?)?;
    }
    let combination = |mut number: usize| {
        let mut items = Vec::new();
        for list in lists.iter().rev() {
            items.push(list[number % list.len()].clone());
            number /= list.len();
        }
        items.reverse();
        Value::List(items).at(call.span)
    };
    Ok(Value::List((0..count).map(combination).collect()))
}

fn slice(call: &Call<'_>) -> Result<Value> {
    let items = call.list(0)?;
    let start: usize = call.integer(1)?;
    let end: usize = call.integer(2)?;
    let outside = || call.fail(format_args!("cannot take items {start} to {end} of a list of {}", items.len()));
    Ok(Value::List(items.get(start..end).ok_or_else(outside)?.to_vec()))
}

fn values(call: &Call<'_>) -> Result<Value> {
    Ok(Value::List(call.arguments[0].object()?.iter().map(|attribute| attribute.value.clone()).collect()))
}

fn zipmap(call: &Call<'_>) -> Result<Value> {
    let keys = call.list(0)?;
    let values = call.list(1)?;
    if keys.len() != values.len() {
        return Err(call.fail(format_args!("has {} keys but {} values", keys.len(), values.len())));
    }
    let attribute = |(key, value): (&Node, &Node)| {
        Ok(Attribute { name: Name { text: key.text()?.plain(), span: key.span }, value: value.clone() })
    };
    keys.iter().zip(values).map(attribute).collect::<Result<_>>().map(Value::object)
}

fn element(call: &Call<'_>) -> Result<Node> {
    call.budget.spend_on_reading(call.arguments[1], call.span)?;
    let items = call.list(0)?;
    let index = call.integer::<i128>(1)?.checked_rem_euclid(items.len() as i128);
    Ok(items[index.ok_or_else(|| call.fail("has an empty list"))? as usize].clone())
}

fn index(call: &Call<'_>) -> Result<Node> {
    call.budget.spend_on_making(call.arguments[1], call.span)?;
    Ok(call.arguments[0].index(call.arguments[1])?.clone())
}

fn length(call: &Call<'_>) -> Result<Node> {
    let count = match &call.arguments[0].value {
        Value::List(items) => items.len(),
        Value::Object(attributes) => attributes.len(),
        _ => return Err(call.arguments[0].expected("a list or an object").help("for a string, use `strlen`").into()),
    };
    Ok(Value::integer(count as i128).at(call.span))
}

fn lookup(call: &Call<'_>) -> Result<Node> {
    call.arguments[0].object()?;
    call.arguments[1].text()?;
    match (index(call), call.arguments.get(2)) {
        (Err(super::Failure::Recoverable(_)), Some(&default)) => Ok(default.clone()),
        (found, _) => found,
    }
}
