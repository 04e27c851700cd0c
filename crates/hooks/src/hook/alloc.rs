//! The contract of a hook for what a group's tasks share.

use std::collections::BTreeSet;

use drover_model::AllocId;
use drover_model::alloc::event::TaskEventKind;
use futures_util::future::{self, BoxFuture};

use super::HookError;
use crate::allocation::Allocation;
use crate::description::NodeDescription;
use crate::env::AllocRef;

/// Sets up one thing that a group's tasks share, and hands it over through [`AllocRef::add`].
///
/// Every call may be repeated, so an agent that dies halfway leaves nothing that the next cannot finish or undo.
pub trait AllocHook: Send + Sync {
    /// Whether [`Self::start`] has anything to do for this allocation.
    fn applies(&self, alloc: &Allocation) -> bool;

    /// Adds what is known without setting anything up, such as what an earlier agent left. It is called for every
    /// allocation, before anything else sees it.
    fn restore(&self, _alloc: &AllocRef) {}

    /// Runs before each start of a task, and before anything is written to the task's directory. Calls for one
    /// allocation never overlap. The event that it may return is for that task.
    fn start<'a>(&'a self, _alloc: &'a AllocRef) -> BoxFuture<'a, Result<Option<TaskEventKind>, HookError>> {
        Box::pin(future::ready(Ok(None)))
    }

    /// Compares what the hook has set up on the node with the allocations that should have it. Returns those that
    /// should not, which are then stopped.
    fn reconcile(&self, _known: &BTreeSet<AllocId>) -> Vec<AllocId> {
        Vec::new()
    }

    /// Removes what the hook has set up, once none of the allocation's tasks is left. The node may have no other record
    /// of the allocation.
    fn stop(&self, _alloc: AllocId) -> BoxFuture<'_, ()> {
        Box::pin(future::ready(()))
    }

    /// Adds the hook's attributes to the node's description.
    fn fingerprint<'a>(&'a self, _node: &'a NodeDescription) -> BoxFuture<'a, ()> {
        Box::pin(future::ready(()))
    }
}
