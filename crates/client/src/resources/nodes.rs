//! Nodes, their pools, and the tokens with which they join.

use drover_model::NodeId;
use drover_wire::alloc::Allocation;
use drover_wire::drain::{DrainProgress, DrainRequest};
use drover_wire::job::{JobListQuery, JobStub};
use drover_wire::node;
use drover_wire::node::{
    CollectedNode, Eligibility, EligibilityRequest, Introduction, IntroductionRequest, NodeListQuery, NodeMeta,
    NodeMetaRequest, NodePool, NodePoolRequest, NodeReceipt, NodeStub,
};
use drover_wire::usage::{ClusterUsage, HostStats, UsageQuery};

use super::{Ack, Base, join};
use crate::{Client, Method, Query, WriteRequest};

impl Client {
    /// The cluster's nodes. Where a method takes an optional id, `None` is the node of the agent being asked.
    pub fn nodes(&self) -> Nodes<'_> {
        Nodes(Base::new(self, "/v1"))
    }

    /// One node.
    pub fn node(&self, node: NodeId) -> Node<'_> {
        Node(Base::new(self, join("/v1/node", node)))
    }

    /// Node pools.
    pub fn node_pools(&self) -> NodePools<'_> {
        NodePools(Base::new(self, "/v1/node"))
    }

    /// The tokens with which clients join.
    pub fn introductions(&self) -> Introductions<'_> {
        Introductions(Base::new(self, "/v1/acl/identity/client-introduction-token"))
    }
}

/// The cluster's nodes. Where a method takes an optional id, `None` is the node of the agent being asked.
#[derive(Debug, Clone)]
pub struct Nodes<'a>(Base<'a>);

impl Nodes<'_> {
    /// Lists the nodes.
    pub fn list(&self) -> Query<Vec<NodeStub>, NodeListQuery> {
        self.0.get("/nodes")
    }

    /// Lists the nodes that were garbage collected, and may still come back.
    pub fn collected(&self) -> Query<Vec<CollectedNode>> {
        self.0.get("/nodes/collected")
    }

    /// A node's metadata.
    pub fn meta(&self, id: Option<NodeId>) -> Query<NodeMeta> {
        Query::new(self.0.call(Method::GET, "/client/metadata").optional_param("node_id", id))
    }

    /// Sets or removes keys of a node's metadata.
    pub fn apply_meta(&self, id: Option<NodeId>, request: &NodeMetaRequest) -> WriteRequest<NodeMeta> {
        WriteRequest::new(self.0.call(Method::PUT, "/client/metadata").optional_param("node_id", id).json(request))
    }

    /// What a node's machine is using now.
    pub fn stats(&self, id: Option<NodeId>) -> Query<HostStats> {
        Query::new(self.0.call(Method::GET, "/client/stats").optional_param("node_id", id))
    }

    /// Has a node delete the directories of the allocations that have ended.
    pub fn gc(&self, id: Option<NodeId>) -> WriteRequest<Ack> {
        WriteRequest::new(self.0.call(Method::GET, "/client/gc").optional_param("node_id", id))
    }

    /// What jobs and nodes are using now.
    pub fn usage(&self) -> Query<ClusterUsage, UsageQuery> {
        self.0.get("/usage")
    }
}

/// One node.
#[derive(Debug, Clone)]
pub struct Node<'a>(Base<'a>);

impl Node<'_> {
    /// The node, with its attributes and resources.
    pub fn get(&self) -> Query<node::Node> {
        self.0.get("")
    }

    /// The allocations on the node.
    pub fn allocs(&self) -> Query<Vec<Allocation>> {
        self.0.get("/allocations")
    }

    /// How the node's drain stands, and what it waits for.
    pub fn drain_progress(&self) -> Query<DrainProgress> {
        self.0.get("/drain")
    }

    /// Starts, changes or cancels a drain.
    pub fn drain(&self, request: &DrainRequest) -> WriteRequest<NodeReceipt> {
        self.0.put("/drain", request)
    }

    /// Lets the node take new work, or keeps new work off it.
    pub fn set_eligibility(&self, eligibility: Eligibility) -> WriteRequest<NodeReceipt> {
        self.0.put("/eligibility", &EligibilityRequest { node_id: None, eligibility })
    }

    /// Forgets the node, and has its work placed elsewhere.
    pub fn purge(&self) -> WriteRequest<NodeReceipt> {
        self.0.trigger("/purge")
    }
}

/// Node pools.
#[derive(Debug, Clone)]
pub struct NodePools<'a>(Base<'a>);

impl NodePools<'_> {
    /// Lists the pools.
    pub fn list(&self) -> Query<Vec<NodePool>> {
        self.0.get("/pools")
    }

    /// One pool.
    pub fn get(&self, name: &str) -> Query<NodePool> {
        self.0.get(&join("/pool", name))
    }

    /// Lists a pool's nodes.
    pub fn nodes(&self, name: &str) -> Query<Vec<NodeStub>, NodeListQuery> {
        self.0.get(&(join("/pool", name) + "/nodes"))
    }

    /// Lists a pool's jobs.
    pub fn jobs(&self, name: &str) -> Query<Vec<JobStub>, JobListQuery> {
        self.0.get(&(join("/pool", name) + "/jobs"))
    }

    /// Creates or replaces a pool.
    pub fn put(&self, request: &NodePoolRequest) -> WriteRequest<Ack> {
        self.0.put("/pools", request)
    }

    /// Deletes a pool that has no nodes or jobs.
    pub fn delete(&self, name: &str) -> WriteRequest<Ack> {
        self.0.delete(&join("/pool", name))
    }
}

/// The tokens with which clients join.
#[derive(Debug, Clone)]
pub struct Introductions<'a>(Base<'a>);

impl Introductions<'_> {
    /// Lists the tokens that have not expired.
    pub fn list(&self) -> Query<Vec<Introduction>> {
        self.0.get("s")
    }

    /// Makes a token. Only this answer has its secret.
    pub fn create(&self, request: &IntroductionRequest) -> WriteRequest<Introduction> {
        self.0.put("", request)
    }

    /// Ends a token. Nodes that have joined with it stay.
    pub fn revoke(&self, id: &str) -> WriteRequest<Ack> {
        self.0.delete(&join("", id))
    }
}
