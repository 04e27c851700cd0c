//! A node's meta: what its settings say, overlaid with what users have applied since.

use std::collections::BTreeMap;

use drover_hooks::NodeDescription;
use drover_protocol::call::{CallError, NodeMeta};

use crate::store::{Key, Store, StoreError};

/// The limit on all applied keys and values together, because the node's description must stay a small log entry.
const DYNAMIC_BYTES_MAX: usize = 64 << 10;

/// `None` unsets a key.
pub(crate) type MetaChanges = BTreeMap<String, Option<String>>;

pub(crate) struct Meta {
    current: NodeMeta,
    store: Store,
}

impl Meta {
    pub(crate) fn new(configured: &BTreeMap<String, String>, applied: MetaChanges, store: Store) -> Self {
        Self { current: overlay(configured, applied), store }
    }

    pub(crate) fn effective(&self) -> BTreeMap<String, String> {
        self.current.effective.clone()
    }

    /// The servers hear of a change only once it is durable.
    pub(crate) async fn apply(&mut self, changes: MetaChanges, node: &NodeDescription) -> Result<NodeMeta, CallError> {
        let meta = apply(&self.current, changes)?;
        if meta != self.current {
            let failed = |error: StoreError| CallError::Failed(error.to_string());
            self.store.set(Key::Meta, Some(&meta.dynamic)).await.map_err(failed)?;
            self.store.sync().await.map_err(failed)?;
            node.update(|info| info.meta = meta.effective.clone());
            self.current = meta.clone();
        }
        Ok(meta)
    }
}

fn overlay(configured: &BTreeMap<String, String>, mut dynamic: MetaChanges) -> NodeMeta {
    // Unsetting is worth remembering only for a key that the settings would bring back.
    dynamic.retain(|key, value| value.is_some() || configured.contains_key(key));
    let kept = configured.iter().filter(|(key, _)| !dynamic.contains_key(*key));
    let applied = dynamic.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
    let effective = kept.chain(applied).map(|(key, value)| (key.clone(), value.clone())).collect();
    NodeMeta { effective, configured: configured.clone(), dynamic }
}

fn apply(meta: &NodeMeta, changes: MetaChanges) -> Result<NodeMeta, CallError> {
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    if let Some((key, _)) = changes.iter().find(|(key, value)| value.is_some() && !key.split('.').all(is_word)) {
        return Err(CallError::Invalid(format!(
            "{key:?} cannot be a meta key: use letters, digits, _ and -, with dots between"
        )));
    }
    let applied = overlay(&meta.configured, meta.dynamic.clone().into_iter().chain(changes).collect());
    let bytes: usize =
        applied.dynamic.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, String::len)).sum();
    if bytes > DYNAMIC_BYTES_MAX {
        return Err(CallError::Invalid(format!(
            "a node's applied meta may take {DYNAMIC_BYTES_MAX} bytes, not {bytes}"
        )));
    }
    Ok(applied)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn applied_meta_overrides_and_hides_what_is_configured() {
        let configured = BTreeMap::from([("rack".into(), "r1".into()), ("zone".into(), "a".into())]);
        let changes = [("rack".into(), Some("r2".into())), ("zone".into(), None), ("never".into(), None)];
        let meta = apply(&overlay(&configured, MetaChanges::new()), changes.into()).unwrap();
        assert_eq!(meta.effective, [("rack".into(), "r2".into())].into());
        assert_eq!(meta.dynamic.keys().collect::<Vec<_>>(), ["rack", "zone"]);
        assert!(apply(&meta, [("two words".into(), Some("x".into()))].into()).is_err());
        assert!(apply(&meta, [("big".into(), Some("x".repeat(DYNAMIC_BYTES_MAX)))].into()).is_err());
    }
}
