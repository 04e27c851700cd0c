//! Why work waits, fails, or runs where it does: typed values, each with its plain text.
//!
//! The texts quote names that users and nodes chose. Such a name cannot start a new line, but is not escaped for HTML.
//! Code that shows a reason must first remove what its reader may not see, with [`Redact`].
//!
//! `why` is the explanation of a whole job. Its parts are `unplaced`, `rollout`, `launch`, `drain` and `data`, and
//! `text` has the helpers for their wording.

mod data;
mod drain;
mod launch;
mod redact;
mod rollout;
mod text;
mod unplaced;
mod why;

pub use data::{DataNote, VolumeAccess};
pub use drain::{DrainBlocker, DrainWait};
pub use launch::{DependencyChain, DependencyState, NextLaunch, ParentStatus, Queued, UnmetDependency};
pub use redact::Redact;
pub use unplaced::{
    Condition, FilterStep, Hint, NearMiss, NodeRef, PropertyValues, Remedy, Requirement, UnknownKey, UnmetCondition,
    Unplaced,
};
pub use why::{
    AllocCondition, AllocWhy, Displaced, GroupWhy, MoveBlocker, Obstacle, ReplacementBlocker, SchedulerFault,
    TaskFailure, Why,
};
