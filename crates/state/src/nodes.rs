//! Nodes and their pools.

use std::ops::RangeBounds;
use std::sync::Arc;

use drover_model::node::{Node, NodeInfo, NodePool, NodeStatus};
use drover_model::{ALL_POOL, DEFAULT_POOL, Index, NodeId};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{Change, EventKind, EventSubject, JobStatus, Rejection, State, Txn};

const BUILT_IN_POOLS: [(&str, &str); 2] =
    [(ALL_POOL, "Every node in the cluster."), (DEFAULT_POOL, "The nodes that name no pool.")];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Nodes {
    pub(crate) by_id: OrdMap<NodeId, Arc<Node>>,
    pub(crate) modified: Index,
    pools: OrdMap<String, Arc<NodePool>>,
    pub(crate) pools_modified: Index,
}

impl Default for Nodes {
    fn default() -> Self {
        let pools = BUILT_IN_POOLS.map(|(name, description)| {
            let pool = NodePool { name: name.into(), description: description.into(), ..NodePool::default() };
            (name.to_owned(), Arc::new(pool))
        });
        Self { by_id: OrdMap::new(), modified: Index(0), pools: pools.into_iter().collect(), pools_modified: Index(0) }
    }
}

impl State {
    pub fn node(&self, id: NodeId) -> Option<&Arc<Node>> {
        self.nodes.by_id.get(&id)
    }

    /// The nodes whose ids lie in `ids`, in order of id.
    pub fn nodes(&self, ids: impl RangeBounds<NodeId>) -> impl DoubleEndedIterator<Item = &Arc<Node>> {
        self.nodes.by_id.range(ids).map(|(_, node)| node)
    }

    pub fn node_is_up(&self, id: NodeId) -> bool {
        self.node(id).is_some_and(|node| node.status == NodeStatus::Ready)
    }

    pub fn pool(&self, name: &str) -> Option<&Arc<NodePool>> {
        self.nodes.pools.get(name)
    }

    pub fn pools(&self) -> impl Iterator<Item = &Arc<NodePool>> {
        self.nodes.pools.values()
    }
}

impl Txn<'_> {
    pub(crate) fn node_up(&mut self, info: &Arc<NodeInfo>) {
        if self.state.pool(&info.pool).is_none() {
            self.store_pool(NodePool { name: info.pool.clone(), ..NodePool::default() });
        }
        if self.state.has_volume_records() {
            let before = self.state.node(info.id).map(|node| node.info.clone());
            self.record_volumes(before.as_deref(), info);
        }
        let known = self.state.node(info.id);
        let still_up = known.filter(|node| node.status == NodeStatus::Ready);
        self.put_node(Node {
            info: info.clone(),
            status: NodeStatus::Ready,
            status_since: still_up.map_or(self.now.at, |node| node.status_since),
            eligible: known.is_none_or(|node| node.eligible),
            drain: known.and_then(|node| node.drain.clone()),
            created: known.map_or(self.now, |node| node.created),
            modified: self.now,
        });
    }

    /// Marks a node down. Its stopping allocations are lost at once; a plan decides about the others.
    pub(crate) fn node_down(&mut self, id: NodeId) {
        let Some(node) = self.state.node(id).filter(|node| node.status == NodeStatus::Ready) else { return };
        self.put_node(Node { status: NodeStatus::Down, status_since: self.now.at, ..Node::clone(node) });
        let stopping = self.state.allocs_on_node(id).filter(|alloc| alloc.stop.is_some() && !alloc.has_ended());
        for alloc in stopping.map(|alloc| alloc.id).collect::<Vec<_>>() {
            self.lose_alloc(alloc, |_| {});
        }
        if self.state.has_volume_records() {
            // A sticky disk that was migrating off the node will not arrive now.
            self.advance_drain(id);
        }
    }

    pub(crate) fn set_eligibility(&mut self, id: NodeId, eligible: bool) -> Result<(), Rejection> {
        let node = self.state.node(id).ok_or(Rejection::NoSuchNode(id))?;
        if eligible && node.draining().is_some() {
            return Err(Rejection::Draining(node.info.name.clone()));
        }
        self.put_node(Node { eligible, ..Node::clone(node) });
        Ok(())
    }

    pub(crate) fn purge_node(&mut self, id: NodeId) -> Result<(), Rejection> {
        // A garbage-collected node keeps its enrolment, and so can come back, until it is purged.
        if self.state.node(id).is_some() {
            self.remove_node(id);
        } else if self.state.enrolment(id).is_none() {
            return Err(Rejection::NoSuchNode(id));
        }
        self.state.trust.remove_enrolment(id);
        self.drop_volumes_of(id);
        self.state.nodes.modified = self.now.index;
        Ok(())
    }

    pub(crate) fn remove_node(&mut self, id: NodeId) {
        self.node_down(id);
        let unconfirmed = self.state.allocs_on_node(id).filter(|alloc| alloc.unconfirmed);
        for alloc in unconfirmed.map(|alloc| alloc.id).collect::<Vec<_>>() {
            self.confirm_stopped(alloc);
        }
        let before = self.state.nodes.by_id.remove(&id);
        if let Some(node) = before.as_ref().filter(|_| self.state.has_volume_records()) {
            self.withdraw_volumes(&node.info);
        }
        self.state.nodes.modified = self.now.index;
        if let Some(node) = &before {
            self.emit(EventKind::NodeDeregistration, EventSubject::Node(node.clone()));
        }
        self.changes.push(Change::Node { before, after: None });
    }

    pub(crate) fn put_node(&mut self, node: Node) {
        let after = Arc::new(Node { modified: self.now, ..node });
        let before = self.state.nodes.by_id.insert(after.id(), after.clone());
        self.state.nodes.modified = self.now.index;
        if before.as_ref().is_none_or(|before| before.status != after.status) {
            self.list_services_on(after.id());
        }
        self.emit_node_event(before.as_ref(), &after);
        self.changes.push(Change::Node { before, after: Some(after) });
    }

    pub(crate) fn put_pool(&mut self, pool: &NodePool) -> Result<(), Rejection> {
        refuse_built_in(&pool.name)?;
        self.store_pool(pool.clone());
        Ok(())
    }

    pub(crate) fn delete_pool(&mut self, name: &str) -> Result<(), Rejection> {
        refuse_built_in(name)?;
        let state = &*self.state;
        state.pool(name).ok_or_else(|| Rejection::NoSuchPool(name.to_owned()))?;
        let nodes =
            state.nodes(..).filter(|node| node.info.pool == name).map(|node| format!("node {}", node.info.name));
        let jobs = state.jobs().filter(|(_, job)| job.job().node_pool == name && job.status() != JobStatus::Dead);
        if let Some(user) = nodes.chain(jobs.map(|(key, _)| format!("job {key}"))).next() {
            return Err(Rejection::PoolInUse { pool: name.to_owned(), user });
        }
        if let Some(pool) = self.state.nodes.pools.remove(name) {
            self.emit(EventKind::NodePoolDeleted, EventSubject::Pool(pool));
        }
        self.state.nodes.pools_modified = self.now.index;
        Ok(())
    }

    fn store_pool(&mut self, pool: NodePool) {
        let pool = Arc::new(pool);
        self.emit(EventKind::NodePoolUpserted, EventSubject::Pool(pool.clone()));
        self.state.nodes.pools.insert(pool.name.clone(), pool);
        self.state.nodes.pools_modified = self.now.index;
    }
}

fn refuse_built_in(name: &str) -> Result<(), Rejection> {
    if BUILT_IN_POOLS.iter().any(|&(built_in, _)| built_in == name) {
        return Err(Rejection::BuiltInPool(name.to_owned()));
    }
    Ok(())
}
