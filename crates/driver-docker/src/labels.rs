//! The labels by which a node knows its own containers and networks. The next release must find them too.

use std::collections::HashMap;

use drover_model::NodeId;

/// Holds the node's id.
pub(crate) const NODE: &str = "drover.node";
/// Holds the key of a container's task.
pub(crate) const TASK: &str = "drover.task";
/// Holds the namespace that a network was made for.
pub(crate) const NAMESPACE: &str = "drover.namespace";
/// Set by an operator on a network of their own: globs, between commas, of the untrusted namespaces that may join it.
pub(crate) const ALLOWED_NAMESPACES: &str = "drover.allowed_namespaces";

/// The labels of a container or a network, as Docker's API has them.
pub(crate) type Labels = Option<HashMap<String, String>>;

pub(crate) fn get<'a>(labels: &'a Labels, name: &str) -> Option<&'a str> {
    labels.as_ref()?.get(name).map(String::as_str)
}

/// The value of a `label` filter that selects what a node has made.
pub(crate) fn of_node(node: NodeId) -> String {
    format!("{NODE}={node}")
}
