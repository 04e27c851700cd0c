//! Decides which old block became which new one.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use serde_json::Value;

use crate::job::schema::Shape;

/// The new items in order, each with the old one of the same key; then the old ones that are gone.
pub(super) fn by_key<'a, T, K: Eq + Hash>(
    old: &'a [T],
    new: &'a [T],
    key: impl Fn(&'a T) -> K,
) -> impl Iterator<Item = (Option<&'a T>, Option<&'a T>)> {
    let mut unpaired: HashMap<K, Vec<usize>> = HashMap::new();
    for (position, item) in old.iter().enumerate().rev() {
        unpaired.entry(key(item)).or_default().push(position);
    }
    let kept: Vec<_> = new.iter().map(|item| (unpaired.get_mut(&key(item)).and_then(Vec::pop), item)).collect();
    let mut gone: Vec<_> = unpaired.into_values().flatten().collect();
    gone.sort_unstable();
    let kept = kept.into_iter().map(move |(position, item)| (position.map(|at| &old[at]), Some(item)));
    kept.chain(gone.into_iter().map(move |at| (Some(&old[at]), None)))
}

/// The elements of a list, or the values of a map.
pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|map| map.values()))
}

/// Pairs repeated blocks by their labels, or else by likeness. A missing side is `Null`.
pub(super) fn of_blocks<'a>(
    shape: Shape,
    old: &'a Value,
    new: &'a Value,
    order_matters: bool,
) -> Vec<(&'a Value, &'a Value)> {
    let [old, new] = [old, new].map(|blocks| items(blocks).collect::<Vec<_>>());
    let side = |block: Option<&&'a Value>| block.copied().unwrap_or(&Value::Null);
    if let Some(label) = shape.label() {
        return by_key(&old, &new, |block| &block[label.json]).map(|(old, new)| (side(old), side(new))).collect();
    }
    let gone: Vec<_> =
        by_key(&old, &new, |block| *block).filter(|(_, new)| new.is_none()).map(|it| side(it.0)).collect();
    let come: Vec<_> =
        by_key(&old, &new, |block| *block).filter(|(old, _)| old.is_none()).map(|it| side(it.1)).collect();
    if order_matters && gone.is_empty() && come.is_empty() {
        return old.into_iter().zip(new).collect();
    }
    by_likeness(&gone, &come)
}

fn by_likeness<'a>(old: &[&'a Value], new: &[&'a Value]) -> Vec<(&'a Value, &'a Value)> {
    let mut candidates = Vec::new();
    for (from, old) in old.iter().enumerate() {
        let scores = new.iter().enumerate().map(|(to, new)| (Reverse(likeness(old, new)), from, to));
        candidates.extend(scores.filter(|(score, ..)| score.0 > 0));
    }
    candidates.sort_unstable();

    let (mut origins, mut taken) = (vec![None; new.len()], HashSet::new());
    for (_, from, to) in candidates {
        if origins[to].is_none() && taken.insert(from) {
            origins[to] = Some(old[from]);
        }
    }
    let kept = origins.into_iter().zip(new).map(|(old, new)| (old.unwrap_or(&Value::Null), *new));
    let gone = old.iter().enumerate().filter(|(from, _)| !taken.contains(from)).map(|(_, old)| (*old, &Value::Null));
    kept.chain(gone).collect()
}

/// How much two blocks share. A text counts by its length, so that a name or path outweighs an operator or a default.
fn likeness(old: &Value, new: &Value) -> usize {
    let shared = old.as_object().into_iter().flatten().filter(|(key, value)| !value.is_null() && new[key] == **value);
    shared.map(|(_, value)| value.as_str().map_or(1, str::len)).sum()
}
