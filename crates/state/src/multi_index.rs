//! A persistent index from a key to a set of ids.

use imbl::{OrdMap, OrdSet};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct MultiIndex<K: Ord + Clone, V: Ord + Copy>(OrdMap<K, OrdSet<V>>);

impl<K: Ord + Clone, V: Ord + Copy> Default for MultiIndex<K, V> {
    fn default() -> Self {
        Self(OrdMap::new())
    }
}

impl<K: Ord + Clone, V: Ord + Copy> MultiIndex<K, V> {
    pub(crate) fn members(&self, key: &K) -> impl Iterator<Item = V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten().copied()
    }

    /// The members up to `last`, from that one down.
    pub(crate) fn members_down_from(&self, key: &K, last: V) -> impl Iterator<Item = V> + use<'_, K, V> {
        self.0.get(key).into_iter().flat_map(move |members| members.range(..=last).rev()).copied()
    }

    pub(crate) fn insert(&mut self, key: &K, member: V) {
        self.0.entry(key.clone()).or_default().insert(member);
    }

    pub(crate) fn remove(&mut self, key: &K, member: V) {
        let Some(members) = self.0.get_mut(key) else { return };
        members.remove(&member);
        if members.is_empty() {
            self.0.remove(key);
        }
    }
}
