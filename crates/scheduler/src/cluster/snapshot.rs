//! A cluster index for readers of snapshots, kept from one question to the next.

use drover_state::{Change, State};

use super::Cluster;

/// The first use scans the cluster. Later ones cost only as much as has changed in between.
#[derive(Default)]
pub(crate) struct SnapshotIndex(Option<Indexed>);

struct Indexed {
    state: State,
    cluster: Cluster,
}

impl SnapshotIndex {
    /// Moves the index, if there is one, to `state`, which may also be an earlier or a scratch state.
    pub(crate) fn follow(&mut self, state: &State) {
        let Some(Indexed { state: old, mut cluster }) = self.0.take() else { return };
        let changes = state.changes_since(&old);
        // A diff loses the order of a node's registration and its allocations. Nodes seldom come or go, so rebuild.
        if changes
            .iter()
            .any(|change| matches!(change, Change::Node { before: None, .. } | Change::Node { after: None, .. }))
        {
            return;
        }
        // Remove all old allocations before adding new ones, since a port may have passed from one to another.
        for change in &changes {
            if let Change::Alloc { before: Some(before), .. } = change {
                cluster.remove_alloc(&old, before);
            }
        }
        for change in &changes {
            match change {
                Change::Alloc { after, .. } => {
                    if let Some(after) = after {
                        cluster.add_alloc(state, after);
                    }
                }
                other => cluster.observe(state, other),
            }
        }
        cluster.observe(state, &Change::SchedulerConfig);
        self.0 = Some(Indexed { state: state.clone(), cluster });
    }

    /// The index of `state`. The borrower must undo any change that it makes.
    pub(crate) fn of(&mut self, state: &State) -> &mut Cluster {
        self.follow(state);
        &mut self.0.get_or_insert_with(|| Indexed { state: state.clone(), cluster: Cluster::new(state) }).cluster
    }
}
