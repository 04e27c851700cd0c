//! Functions on lists and maps.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::{ANY, Call, Function, Result, lenient, shallow, strict};
use crate::value::{Kind, Map, Value};

/// How many `/` a key may have to be exploded.
const PATH_DEPTH_MAX: usize = 64;

pub(super) const ALL: &[Function] = &[
    lenient("contains sprig_has", 2..=2, |call| Ok(has(&call.arguments[1], &call.arguments[0]).into())),
    lenient("in", 2..=2, |call| Ok(has(&call.arguments[0], &call.arguments[1]).into())),
    lenient("containsAll", 2..=2, |call| Ok((!needles(call)?.contains(&false)).into())),
    lenient("containsAny", 2..=2, |call| Ok(needles(call)?.contains(&true).into())),
    lenient("containsNone", 2..=2, |call| Ok((!needles(call)?.contains(&true)).into())),
    lenient("containsNotAll", 2..=2, |call| Ok(needles(call)?.contains(&false).into())),
    shallow("sprig_empty", 1..=1, |call| Ok(is_empty(&call.arguments[0]).into())),
    shallow("sprig_default", 1..=2, |call| Ok(first_non_empty(call.arguments.iter().rev()))),
    shallow("sprig_coalesce", 1..=ANY, |call| Ok(first_non_empty(call.arguments.iter()))),
    shallow("sprig_all", 0..=ANY, |call| Ok((!call.arguments.iter().any(is_empty)).into())),
    shallow("sprig_any", 0..=ANY, |call| Ok((!call.arguments.iter().all(is_empty)).into())),
    shallow("sprig_ternary", 3..=3, |call| Ok(call.arguments[usize::from(!call.arguments[2].is_true())].clone())),
    strict("loop sprig_until", 1..=2, |call| match call.arguments.len() {
        1 => steps(call, 0, bound(call, 0)?, 1),
        _ => steps(call, bound(call, 0)?, bound(call, 1)?, 1),
    }),
    strict("sprig_untilStep", 3..=3, |call| steps(call, call.integer(0)?, call.integer(1)?, call.integer(2)?)),
    strict("sprig_list sprig_tuple", 0..=ANY, |call| Ok(Value::list(call.arguments.clone()))),
    shallow("sprig_first", 1..=1, |call| end(call, <[_]>::first)),
    shallow("sprig_last", 1..=1, |call| end(call, <[_]>::last)),
    strict("sprig_rest", 1..=1, |call| Ok(Value::list(call.list(0)?.iter().skip(1).cloned()))),
    strict("sprig_initial", 1..=1, |call| edit(call, |items| drop(items.pop()))),
    strict("sprig_append sprig_push", 2..=2, |call| edit(call, |items| items.push(call.arguments[1].clone()))),
    strict("sprig_prepend", 2..=2, |call| edit(call, |items| items.insert(0, call.arguments[1].clone()))),
    strict("sprig_reverse", 1..=1, |call| edit(call, |items| items.reverse())),
    strict("sprig_compact", 1..=1, |call| edit(call, |items| items.retain(|item| !is_empty(item)))),
    strict("sprig_without", 1..=ANY, |call| {
        call.state.spend(call.list(0)?.len().saturating_mul(call.arguments.len()))?;
        edit(call, |items| items.retain(|item| !call.arguments[1..].contains(item)))
    }),
    strict("sprig_sortAlpha", 1..=1, |call| edit(call, |items| items.sort_by_cached_key(Value::to_string))),
    strict("sprig_toStrings", 1..=1, |call| Ok(Value::list(call.list(0)?.iter().map(Value::to_string)))),
    strict("sprig_uniq", 1..=1, |call| {
        let mut seen = BTreeSet::new();
        edit(call, |items| items.retain(|item| seen.insert((item.type_name(), item.to_string()))))
    }),
    strict("sprig_concat", 0..=ANY, |call| {
        let lists = (0..call.arguments.len()).map(|nth| call.list(nth)).collect::<Result<Vec<_>>>()?;
        call.state.charge_items(lists.iter().map(|list| list.len()).sum())?;
        Ok(Value::list(lists.concat()))
    }),
    strict("sprig_dict", 0..=ANY, |call| {
        Ok(Value::items(
            call.arguments.chunks(2).map(|pair| (pair[0].to_string(), pair.get(1).cloned().unwrap_or("".into()))),
        ))
    }),
    shallow("sprig_get", 2..=2, |call| Ok(call.map(0)?.entries().get(&call.text(1)?).cloned().unwrap_or("".into()))),
    shallow("sprig_hasKey", 2..=2, |call| Ok(call.map(0)?.entries().contains_key(&call.text(1)?).into())),
    strict("sprig_keys", 1..=1, |call| Ok(Value::list(call.map(0)?.entries().keys().cloned().map(Value::Text)))),
    strict("sprig_values", 1..=1, |call| Ok(Value::list(call.map(0)?.entries().values().cloned()))),
    strict("sprig_pluck", 1..=ANY, |call| {
        let name = call.text(0)?;
        let maps = (1..call.arguments.len()).map(|nth| call.map(nth));
        Ok(Value::list(maps.collect::<Result<Vec<_>>>()?.iter().filter_map(|map| map.entries().get(&name).cloned())))
    }),
    strict("sprig_pick", 1..=ANY, |call| select(call, true)),
    strict("sprig_omit", 1..=ANY, |call| select(call, false)),
    lenient("sprig_dig", 3..=ANY, dig),
    strict("mergeMap", 2..=2, |call| Ok(merge(&call.map(1)?, &call.map(0)?))),
    strict("mergeMapWithOverride", 2..=2, |call| Ok(merge(&call.map(0)?, &call.map(1)?))),
    strict("explode", 1..=1, |call| {
        explode(call.list(0)?.iter().map(|pair| (get(pair, "Key").to_string(), get(pair, "Value"))).collect(), 0)
    }),
    strict("explodeMap", 1..=1, |call| {
        explode(call.map(0)?.entries().iter().map(|(key, value)| (key.to_string(), value.clone())).collect(), 0)
    }),
    strict("byKey", 1..=1, |call| group(call, |pair| below_top(pair).into_iter().collect())),
    strict("byTag", 1..=1, |call| {
        group(call, |service| match get(service, "Tags") {
            Value::List(tags, _) => tags.iter().map(|tag| (tag.to_string(), service.clone())).collect(),
            _ => Vec::new(),
        })
    }),
    strict("byMeta", 2..=2, |call| {
        let names = call.text(0)?;
        call.state.charge_bytes(names.len().saturating_mul(call.list(1)?.len()))?;
        group(call, |service| vec![(meta_key(&names, &get(service, "ServiceMeta")), service.clone())])
    }),
];

fn get(of: &Value, name: &str) -> Value {
    if let Value::Map(map) = of { map.entries().get(name).cloned().unwrap_or_default() } else { Value::Nil }
}

fn is_empty(value: &Value) -> bool {
    !value.plain().is_true()
}

/// The first value that is not empty, or else the last, which may be an absent item that is reported when used.
fn first_non_empty<'a>(mut values: impl Iterator<Item = &'a Value> + Clone) -> Value {
    let last = values.clone().last();
    values.find(|value| !is_empty(value)).or(last).cloned().unwrap_or_default()
}

fn has(haystack: &Value, needle: &Value) -> bool {
    match (haystack.plain(), needle.plain()) {
        (Value::List(items, _), _) => items.contains(needle),
        (Value::Text(text), Value::Text(part)) => text.contains(&**part),
        _ => false,
    }
}

fn needles(call: &mut Call<'_, '_>) -> Result<Vec<bool>> {
    let needles = call.list(0)?;
    call.state.spend(needles.len().saturating_mul(call.arguments[1].len().unwrap_or(0)))?;
    Ok(needles.iter().map(|needle| has(&call.arguments[1], needle)).collect())
}

/// A bound of `loop`, which may be given as a string, such as a key's value.
fn bound(call: &Call<'_, '_>, position: usize) -> Result<i128> {
    call.text(position).ok().and_then(|text| text.trim().parse().ok()).map_or_else(|| call.integer(position), Ok)
}

/// The first or last item of a list. That of an absent list is absent too.
fn end(call: &Call<'_, '_>, pick: fn(&[Value]) -> Option<&Value>) -> Result {
    match &call.arguments[0] {
        absent @ Value::Absent(_) => Ok(absent.clone()),
        _ => Ok(pick(&call.list(0)?).cloned().unwrap_or_default()),
    }
}

fn steps(call: &mut Call<'_, '_>, from: i128, to: i128, step: i128) -> Result {
    let count = to
        .saturating_sub(from)
        .saturating_add(step.saturating_sub(step.signum()))
        .checked_div(step)
        .unwrap_or(0)
        .max(0);
    call.state.charge_items(usize::try_from(count).unwrap_or(ANY))?;
    Ok(Value::list((0..count).map(|nth| from.saturating_add(nth.saturating_mul(step)))))
}

fn edit(call: &Call<'_, '_>, edit: impl FnOnce(&mut Vec<Value>)) -> Result {
    let mut items = call.list(0)?.to_vec();
    edit(&mut items);
    Ok(Value::list(items))
}

fn select(call: &Call<'_, '_>, keeps_named: bool) -> Result {
    let names: BTreeSet<_> = call.arguments[1..].iter().map(Value::to_string).collect();
    Ok(Value::items(
        call.map(0)?.entries().clone().into_iter().filter(|(key, _)| names.contains(&**key) == keeps_named),
    ))
}

fn dig(call: &mut Call<'_, '_>) -> Result {
    let [path @ .., fallback, top] = &call.arguments[..] else { return Ok(Value::Nil) };
    let found = path.iter().fold(top.clone(), |value, name| get(&value, &name.to_string()));
    Ok(if found == Value::Nil { fallback.clone() } else { found })
}

fn merge(base: &Rc<Map>, overrides: &Rc<Map>) -> Value {
    let mut merged = base.entries().clone();
    for (key, value) in overrides.entries() {
        let value = match (merged.get(key), value) {
            (Some(Value::Map(base)), Value::Map(overrides)) if !overrides.is_record() => merge(base, overrides),
            _ => value.clone(),
        };
        merged.insert(key.clone(), value);
    }
    Value::items(merged)
}

fn explode(pairs: Vec<(String, Value)>, depth: usize) -> Result {
    let mut entries = BTreeMap::new();
    let mut dirs = BTreeMap::<_, Vec<_>>::new();
    for (key, value) in pairs {
        match key.split_once('/') {
            Some((dir, rest)) => dirs.entry(dir.to_owned()).or_default().push((rest.to_owned(), value)),
            None if key.is_empty() => {}
            None => {
                entries.insert(key, value);
            }
        }
    }
    for (name, pairs) in dirs {
        if depth == PATH_DEPTH_MAX {
            return Err(format!("a key is nested deeper than the limit of {PATH_DEPTH_MAX}"));
        } else if entries.insert(name, explode(pairs, depth + 1)?).is_some() {
            return Err("a key has both a value and keys below it".into());
        }
    }
    Ok(Value::items(entries))
}

/// Groups the items of the last argument under the keys that `keys_of` gives each.
fn group(call: &Call<'_, '_>, keys_of: impl Fn(&Value) -> Vec<(String, Value)>) -> Result {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, item) in call.list(call.arguments.len() - 1)?.iter().flat_map(keys_of) {
        groups.entry(name).or_default().push(item);
    }
    let none = Value::list(Vec::<Value>::new());
    Ok(Map::new(Kind::Zeroed(none), groups.into_iter().map(|(name, items)| (name, Value::list(items)))).into())
}

fn below_top(pair: &Value) -> Option<(String, Value)> {
    let Value::Map(fields) = pair else { return None };
    let key = get(pair, "Key").to_string();
    let (top, rest) = key.split_once('/').filter(|(_, rest)| !rest.is_empty())?;
    let mut fields = Map::clone(fields);
    fields.insert("Key".into(), rest.into());
    Some((top.into(), fields.into()))
}

fn meta_key(names: &str, meta: &Value) -> String {
    let part = |name: &str| match (name.strip_suffix("|int"), get(meta, name)) {
        (Some(name), _) => format!("{:05}", get(meta, name).to_string().parse::<i64>().unwrap_or(0)),
        (None, value) if is_empty(&value) => format!("_no_{name}_"),
        (None, value) => value.to_string(),
    };
    names.split(',').map(part).collect::<Vec<_>>().join("_")
}
