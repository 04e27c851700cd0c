//! What all reads share: waiting for a change, filtering a list, and cutting it into pages.

mod blocking;
mod page;

pub(crate) use blocking::{Changed, block_until_changed, with_read_headers};
pub(crate) use page::{Position, filter_on_non_list};
