//! Converts drover's values to the types of Docker's API.

use std::collections::HashMap;

use drover_model::job::Texts;

pub(super) fn hash_map(texts: &Texts) -> HashMap<String, String> {
    texts.clone().into_iter().collect()
}

/// A size that is too large becomes the largest, never a negative one, which Docker would take for no limit.
pub(super) fn signed(size: u64) -> i64 {
    size.try_into().unwrap_or(i64::MAX)
}
