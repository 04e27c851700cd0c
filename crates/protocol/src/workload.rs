//! The one connection on which a node watches variables for all its tasks.

use drover_model::AllocId;
use drover_model::input::{Input, InputAnswer};
use serde::{Deserialize, Serialize};

/// The most watches that one node may have at once.
pub const WATCHES_MAX: usize = 100_000;

/// A variable or a list of them, as one task may see it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Watch {
    pub alloc: AllocId,
    pub task: String,
    pub input: Input,
    /// Whether the node reads [`WatchUpdate::OfAll`]. Every supported node does, and a server of format 2 needs it set.
    #[serde(default)]
    pub shares: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WatchRequest {
    /// Starts a watch with this id. It is answered at once, and again at each change.
    Begin(u64, Watch),
    End(u64),
    /// Answered with [`WatchUpdate::Pong`], so that either side finds out when the other is gone.
    Ping,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum WatchUpdate {
    Of(u64, InputAnswer),
    /// One answer for all of these watches. Other tasks that read the same input may get another.
    OfAll(Vec<u64>, InputAnswer),
    Pong,
}
