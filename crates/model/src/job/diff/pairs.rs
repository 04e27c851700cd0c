//! Decides which old block became which new one.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use serde_json::Value;

use crate::job::schema::Shape;

/// How many of the new blocks that share a field with an old one are compared with it. To try all would be quadratic.
const CANDIDATES_MAX: usize = 16;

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

/// Pairs repeated blocks by their labels, or else by similarity. A missing side is `Null`.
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
    let origins = origins(&old, &new);
    let kept: Vec<_> = origins.iter().zip(&new).map(|(origin, new)| (side(origin.map(|at| &old[at])), *new)).collect();
    if order_matters && old.len() == new.len() && kept.iter().all(|(old, new)| old == new) {
        return old.into_iter().zip(new).collect();
    }
    let taken: HashSet<_> = origins.into_iter().flatten().collect();
    let gone = (0..old.len()).filter(|at| !taken.contains(at)).map(|at| (old[at], &Value::Null));
    kept.into_iter().chain(gone).collect()
}

/// For each new block, the position of the old block that it came from: an equal one, or else the most similar.
pub(in crate::job) fn origins(old: &[&Value], new: &[&Value]) -> Vec<Option<usize>> {
    let [old, new] = [old, new].map(|blocks| Vec::from_iter(blocks.iter().map(|block| unordered(block)).enumerate()));
    let mut origins = vec![None; new.len()];
    let mut gone = Vec::new();
    let mut added = Vec::new();
    for pair in by_key(&old, &new, |(_, block)| block) {
        match pair {
            (Some((from, _)), Some((to, _))) => origins[*to] = Some(*from),
            (old, new) => {
                gone.extend(old);
                added.extend(new);
            }
        }
    }
    let mut ranks_by_field: HashMap<_, Vec<usize>> = HashMap::new();
    for (rank, (_, new)) in added.iter().enumerate() {
        for field in fields(new) {
            ranks_by_field.entry(field).or_default().push(rank);
        }
    }
    let mut candidates = Vec::new();
    for (rank, (from, old)) in gone.into_iter().enumerate() {
        let similar = fields(old).filter_map(|field| ranks_by_field.get(&field)).flat_map(|ranks| nearest(ranks, rank));
        let similar = similar.collect::<HashSet<_>>().into_iter().map(|&rank| added[rank]);
        let scores = similar.map(|(to, new)| (Reverse(similarity(old, new)), *from, *to));
        candidates.extend(scores.filter(|(score, ..)| score.0 > 0));
    }
    candidates.sort_unstable();
    let mut taken = HashSet::new();
    for (_, from, to) in candidates {
        if origins[to].is_none() && taken.insert(from) {
            origins[to] = Some(from);
        }
    }
    origins
}

/// The [`CANDIDATES_MAX`] members of the sorted `ranks` that are nearest to `rank`.
fn nearest(ranks: &[usize], rank: usize) -> &[usize] {
    let length = ranks.len().min(CANDIDATES_MAX);
    let start = ranks.partition_point(|&other| other < rank).saturating_sub(length / 2).min(ranks.len() - length);
    &ranks[start..start + length]
}

fn fields(block: &Value) -> impl Iterator<Item = (&String, &Value)> {
    block.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
}

/// The block with its nested repeated blocks sorted, so that their order does not affect comparisons.
fn unordered(block: &Value) -> Value {
    let mut block = block.clone();
    let lists =
        block.as_object_mut().into_iter().flat_map(|fields| fields.values_mut().filter_map(Value::as_array_mut));
    for list in lists.filter(|list| list.iter().all(Value::is_object)) {
        list.sort_by_cached_key(Value::to_string);
    }
    block
}

/// How much two blocks share. A text counts by its length, so that a name or path outweighs an operator or a default.
fn similarity(old: &Value, new: &Value) -> usize {
    let shared = fields(old).filter(|(key, value)| new[key] == **value);
    shared.map(|(_, value)| value.as_str().map_or(1, str::len)).sum()
}
