//! Picks the node for a new dynamic host volume.

use drover_model::job::Selector;
use drover_model::node::Node;
use drover_model::{ALL_POOL, Facts, NodeId};
use drover_state::State;

/// What a request for a volume asks of its node.
pub struct VolumeConstraints<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    pub node: Option<NodeId>,
    pub pool: Option<&'a str>,
    pub selectors: &'a [Selector],
}

/// The constraint that ruled out the last of the nodes.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum NoNodeForVolume {
    #[error("no node can take the volume: none has the id {0}")]
    Id(NodeId),
    #[error("no node can take the volume: none is in the pool {0:?}")]
    Pool(String),
    #[error("no node can take the volume: none of those left has {0}")]
    Selector(Selector),
    #[error("no node can take the volume: none of those left is ready and eligible")]
    NotReady,
    #[error("no node can take the volume: none of those left is in a pool that the namespace allows")]
    PoolNotAllowed,
    #[error("no node can take the volume: none of those left is without a volume {0:?}")]
    NameTaken(String),
}

impl VolumeConstraints<'_> {
    /// Whether `node` is in the pool and matches the selectors, whatever its status and its other volumes.
    pub fn allows(&self, node: &Node) -> bool {
        self.pool.is_none_or(|pool| pool == node.info.pool)
            && self.selectors.iter().all(|selector| matches(selector, node))
    }

    /// Of the nodes that can take the volume, the one with the fewest volumes.
    pub fn choose_node(&self, state: &State) -> Result<NodeId, NoNodeForVolume> {
        let mut nodes: Vec<_> = state.nodes(..).collect();
        let mut keep = |test: &dyn Fn(&Node) -> bool, error| {
            nodes.retain(|node| test(node));
            if nodes.is_empty() { Err(error) } else { Ok(()) }
        };
        if let Some(id) = self.node {
            keep(&|node| node.id() == id, NoNodeForVolume::Id(id))?;
        }
        let default_pool =
            state.namespace(self.namespace).and_then(|namespace| namespace.node_pools.default.as_deref());
        let default_pool = default_pool.filter(|&pool| self.node.is_none() && pool != ALL_POOL);
        if let Some(pool) = self.pool.or(default_pool) {
            keep(&|node| node.info.pool == pool, NoNodeForVolume::Pool(pool.to_owned()))?;
        }
        for selector in self.selectors {
            keep(&|node| matches(selector, node), NoNodeForVolume::Selector(selector.clone()))?;
        }
        keep(&Node::is_schedulable, NoNodeForVolume::NotReady)?;
        keep(
            &|node| state.check_volume_pool(self.namespace, &node.info.pool).is_ok(),
            NoNodeForVolume::PoolNotAllowed,
        )?;
        let free = nodes.iter().filter(|node| !node.info.volumes.contains_key(self.name));
        let emptiest = free.min_by_key(|node| (node.info.volumes.len(), node.id()));
        emptiest.map(|node| node.id()).ok_or_else(|| NoNodeForVolume::NameTaken(self.name.to_owned()))
    }
}

fn matches(selector: &Selector, node: &Node) -> bool {
    selector.matches(&Facts::new(&*node.info))
}
