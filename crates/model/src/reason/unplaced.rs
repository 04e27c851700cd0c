//! Explains why allocations of a group could not be placed.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::DataNote;
use super::text::{Count, counted, listed, one_line, table};
use crate::job::{JobKind, SourceLine};
use crate::node::admission::{ALLOWED_NAMESPACES_KEY, Restricted};
use crate::privilege::Privilege;
use crate::volume::VolumeRequest;
use crate::{JobKey, Mhz, Mib, NodeId};

/// Allocations of a group that no node can take.
///
/// Its text is a table of what rules the nodes out, the nearest misses, and what would help.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unplaced {
    pub group: Arc<str>,
    #[serde(rename = "copies")]
    pub count: u32,
    /// How many nodes were considered: all of them, or those on which a system job lacks an allocation.
    pub nodes: u32,
    /// The conditions that rule nodes out, in the order tested. Each node is counted at the first one that it fails.
    #[serde(rename = "hurdles")]
    pub filters: Vec<FilterStep>,
    pub nearest: Vec<NearMiss>,
    /// Any one of these lets at least one more allocation be placed.
    pub remedies: Vec<Remedy>,
    /// The claims that tie the first of the allocations to some nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub data: Vec<DataNote>,
}

/// Something that a node must offer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Requirement {
    Up,
    Eligible,
    Pool(String),
    Datacenters(Vec<String>),
    Driver(String),
    /// A Consul agent, for services with the `consul` provider.
    Consul,
    /// The node's settings enable Vault.
    Vault,
    /// The node lets jobs of this namespace use the feature.
    Trust {
        namespace: String,
        feature: Restricted,
    },
    /// The node's settings grant this privilege to that driver's tasks.
    #[serde(rename = "Permit")]
    Privilege {
        driver: String,
        permit: Privilege,
    },
    /// A network mode.
    Network(String),
    Volume(VolumeRequest),
    /// The node whose `sticky` volume the index has used.
    SameVolume {
        source: String,
        node: NodeRef,
    },
    /// The particular volume of this name that the index has claimed.
    ClaimedVolume(String),
    /// The node that has the index's sticky disk.
    ClaimedDisk,
    /// The volume of this name is not being moved, exported or imported, and is not a stale copy.
    VolumeReady(String),
    /// The volume has no other writer, where either writer uses a single-writer mode.
    SoleWriter(String),
    /// A constraint, as text.
    Constraint(String),
    /// This other job is not on the node, since its `away_from` names the job being placed.
    #[serde(rename = "Shunned")]
    AvoidedBy(JobKey),
    /// The same for this many more jobs, which are not named.
    #[serde(rename = "ShunnedByMore")]
    AvoidedByMore(u32),
    /// The node has not recently refused to start an allocation of this group.
    #[serde(rename = "Willing")]
    NoRecentRefusal,
    Cpu(Mhz),
    Cores(u32),
    Memory(Mib),
    Disk(Mib),
    /// `number` is `None` for a dynamic port.
    Port {
        label: String,
        number: Option<u16>,
    },
    /// The node is not reserved for this other job, which has waited longer.
    #[serde(rename = "NotKeptFor")]
    NotReservedFor(JobKey),
}

/// A requirement, and the line of the job file that it comes from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Condition {
    pub requirement: Requirement,
    pub at: Option<SourceLine>,
}

/// One condition, and how many nodes it rules out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FilterStep {
    pub condition: Condition,
    pub ruled_out: u32,
    /// The values that the excluded nodes have, if the condition reads one property.
    pub found: Option<PropertyValues>,
    pub unknown_keys: Vec<UnknownKey>,
    pub hint: Option<Hint>,
}

/// Why no node at all meets a rule.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Hint {
    /// No node has the requested value, and some have a very similar one.
    Misspelt { key: String, value: String, suggestion: String },
    /// No job has the name that `beside` asks for.
    NoSuchPeer { name: String, suggestion: Option<String> },
    /// This job, which `beside` names, is not placed itself.
    PeerIsNowhere(JobKey),
}

/// The values of one property among some nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PropertyValues {
    pub key: String,
    /// The most common values, each with its number of nodes.
    pub values: Vec<(String, u32)>,
    /// How many nodes have no value.
    pub unset: u32,
}

/// A property that no node has.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnknownKey {
    pub key: String,
    pub suggestion: Option<String>,
}

/// A node, and the conditions that keep an allocation off it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NearMiss {
    pub node: NodeRef,
    #[serde(rename = "lacks")]
    pub unmet: Vec<UnmetCondition>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeRef {
    pub id: NodeId,
    pub name: String,
}

/// A condition that one node does not meet.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnmetCondition {
    pub condition: Condition,
    /// What the node has instead, as in `6 GiB free`.
    pub has: Option<String>,
}

/// A change that would let an unplaced allocation be placed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Remedy {
    /// This much more free capacity on one node.
    #[serde(rename = "MoreRoom")]
    MoreCapacity { node: NodeRef, cpu: Mhz, memory: Mib, disk: Mib },
    /// Preempting lower-priority allocations on this node would free enough, if jobs of this kind were allowed to.
    Preemption { kind: JobKind, node: NodeRef },
    /// This condition is the only obstacle on this many nodes.
    Without { condition: Condition, nodes: u32 },
    /// No node has all of a unit's metadata, and this many have some of it.
    EitherKey { expression: String, nodes: u32 },
}

impl UnmetCondition {
    /// How `has` starts if the node lacks the network of a port.
    pub const NO_HOST_NETWORK: &str = "no host network";
}

impl Requirement {
    /// The resource that is exhausted, if this is about one: a key of Nomad's `DimensionExhausted`.
    pub fn dimension(&self) -> Option<&'static str> {
        match self {
            Self::Cpu(_) => Some("cpu"),
            Self::Cores(_) => Some("cores"),
            Self::Memory(_) => Some("memory"),
            Self::Disk(_) => Some("disk"),
            Self::Port { .. } => Some("network"),
            _ => None,
        }
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up => f.write_str("node status ready"),
            Self::Eligible => f.write_str("node eligibility"),
            Self::Pool(pool) => write!(f, "node_pool = {pool:?}"),
            Self::Datacenters(names) => write!(f, "datacenters = {names:?}"),
            Self::Driver(driver) => write!(f, "driver {driver:?}"),
            Self::Privilege { driver, permit } => write!(f, "{permit} for {driver}"),
            Self::Network(mode) => write!(f, "network mode {mode:?}"),
            Self::Volume(VolumeRequest { source, writes: true, .. }) => write!(f, "writable host volume {source:?}"),
            Self::Volume(VolumeRequest { source, .. }) => write!(f, "host volume {source:?}"),
            Self::SameVolume { source, node } => write!(f, "its sticky volume {source:?}, which is on {}", node.name),
            Self::ClaimedVolume(source) => write!(f, "its own volume {source:?}"),
            Self::ClaimedDisk => f.write_str("its sticky disk"),
            Self::VolumeReady(source) => write!(f, "volume {source:?} ready, and in no move, export or import"),
            Self::SoleWriter(source) => write!(f, "no other writer of volume {source:?}"),
            Self::Consul => f.write_str("Consul, for its services"),
            Self::Vault => f.write_str("Vault, for its `vault` block"),
            Self::Trust { namespace, feature } => {
                write!(f, "{namespace:?} in trusted_namespaces")?;
                if matches!(feature, Restricted::CniNetwork(_)) {
                    write!(f, " or {ALLOWED_NAMESPACES_KEY}")?;
                }
                write!(f, ", for {feature}")
            }
            Self::Constraint(text) => f.write_str(text),
            Self::AvoidedBy(job) => write!(f, "the away_from rule of {job}"),
            Self::AvoidedByMore(jobs) => {
                write!(f, "the away_from rules of {}", counted(*jobs, "more job", "more jobs"))
            }
            Self::NoRecentRefusal => f.write_str("a recent refusal to start it"),
            Self::Cpu(cpu) => write!(f, "cpu {cpu}"),
            Self::Cores(cores) => write!(f, "{}", counted(*cores, "core", "cores")),
            Self::Memory(memory) => write!(f, "memory {memory}"),
            Self::Disk(disk) => write!(f, "disk {disk}"),
            Self::Port { label, number: Some(number) } => write!(f, "port {label:?} ({number})"),
            Self::Port { label, number: None } => write!(f, "port {label:?}"),
            Self::NotReservedFor(job) => write!(f, "room kept for {job}, which has waited longer"),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.requirement.fmt(f)?;
        self.at.iter().try_for_each(|at| write!(f, " ({at})"))
    }
}

impl fmt::Display for UnmetCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.condition.fmt(f)?;
        self.has.iter().try_for_each(|has| write!(f, ": it has {has}"))
    }
}

impl fmt::Display for PropertyValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = self.values.iter().map(|(value, nodes)| format!("{} {value:?}", counted(*nodes, "has", "have")));
        let unset = (self.unset > 0).then(|| format!("{} no {}", counted(self.unset, "has", "have"), self.key));
        f.write_str(&values.chain(unset).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for UnknownKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "No node has {}.", self.key)?;
        self.suggestion.iter().try_for_each(|suggestion| write!(f, " Did you mean {suggestion}?"))
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Misspelt { key, value, suggestion } => {
                write!(f, "No node has {key} = {value:?}. Did you mean {suggestion:?}?")
            }
            Self::NoSuchPeer { name, suggestion } => {
                write!(f, "There is no job {name:?} to run beside.")?;
                suggestion.iter().try_for_each(|suggestion| write!(f, " Did you mean {suggestion:?}?"))
            }
            Self::PeerIsNowhere(job) => write!(f, "{job} is on no node itself: see `drover why {}`.", job.id),
        }
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (condition, nodes) = match self {
            Self::MoreCapacity { node, cpu, memory, disk } => {
                let amounts = [
                    (cpu.0 > 0).then(|| format!("{cpu} more cpu")),
                    (memory.0 > 0).then(|| format!("{memory} more memory")),
                    (disk.0 > 0).then(|| format!("{disk} more disk")),
                ];
                return write!(f, "with {} on {}", listed(amounts.into_iter().flatten(), "and"), node.name);
            }
            Self::EitherKey { expression, nodes } => {
                let nodes = counted(*nodes, "node", "nodes");
                let anded = "different keys are ANDed, even on separate lines";
                return write!(
                    f,
                    "if any one key were enough ({nodes}): {anded}. For that, write `MachineMetadata={expression}`"
                );
            }
            Self::Preemption { kind, node } => {
                let command = format!("drover operator scheduler set-config -preempt-{kind}-scheduler=true");
                return write!(f, "in place of less important work on {}, after `{command}`", node.name);
            }
            Self::Without { condition, nodes } => (condition, counted(*nodes, "node", "nodes")),
        };
        match (&condition.requirement, &condition.at) {
            (Requirement::Up, _) => write!(f, "if a node that is down came back ({nodes})"),
            (Requirement::Eligible, _) => write!(f, "if an ineligible node were made eligible ({nodes})"),
            (Requirement::Driver(driver), _) => write!(f, "with the {driver} driver enabled ({nodes})"),
            (Requirement::Privilege { driver, permit }, _) => {
                write!(f, "with {} in the node's plugin {driver:?} ({nodes})", permit.setting())
            }
            (needed @ (Requirement::Network(_) | Requirement::Volume(_)), _) => write!(f, "with {needed} ({nodes})"),
            (Requirement::Consul, _) => write!(
                f,
                "with a Consul agent, with `provider = \"nomad\"` in its services, or with \
                 `consul {{ enabled = false }}` in the agent's settings ({nodes})"
            ),
            (Requirement::Vault, _) => write!(f, "with `vault {{ enabled = true }}` in the agent's settings ({nodes})"),
            (Requirement::Trust { namespace, feature }, _) => {
                write!(f, "with {namespace:?} in the agent's `client {{ trusted_namespaces }}`")?;
                match feature {
                    Restricted::ConsulService | Restricted::ConsulTemplate { .. } => {
                        f.write_str(", or with a workload identity for Consul")?;
                    }
                    Restricted::CniNetwork(_) => write!(f, ", or in {ALLOWED_NAMESPACES_KEY:?} of the network's file")?,
                    Restricted::ContainerInHostNetwork => f.write_str(", or with published ports")?,
                    Restricted::SandboxInHostNetwork => f.write_str(", or with iptables on the node")?,
                    Restricted::ImageLoad | Restricted::LogDriver | Restricted::CniArgument => {}
                }
                write!(f, " ({nodes})")
            }
            (Requirement::Constraint(_), Some(at)) => write!(f, "without the rule on line {} ({nodes})", at.line),
            (requirement, _) => write!(f, "without {requirement} ({nodes})"),
        }
    }
}

impl Unplaced {
    fn filter_step_rows(&self) -> Vec<[String; 3]> {
        let last = self.filters.len().saturating_sub(1);
        let row = |(position, step): (usize, &FilterStep)| {
            let nodes = Count(step.ruled_out);
            let mut summary = match position {
                0 => format!("rules out {nodes}"),
                _ if position == last => format!("rules out the last {nodes}"),
                _ => format!("rules out {nodes} more"),
            };
            if let Some(found) = &step.found {
                let named = found.values.iter().map(|(_, nodes)| nodes).sum::<u32>() + found.unset;
                summary += &match step.ruled_out.saturating_sub(named) {
                    0 => format!(" ({found})"),
                    rest => format!(" ({found}, {})", counted(rest, "has another value", "have other values")),
                };
            }
            let at = step.condition.at.as_ref().map(SourceLine::to_string).unwrap_or_default();
            [at, step.condition.requirement.to_string(), summary]
        };
        self.filters.iter().enumerate().map(row).collect()
    }

    /// Nodes that fail the same conditions share a line.
    fn write_nearest(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for alike in self.nearest.chunk_by(|a, b| a.unmet == b.unmet) {
            let names = listed(alike.iter().map(|miss| &miss.node.name), "and");
            let fail = if alike.len() == 1 { "fails" } else { "fail" };
            let lacks = alike[0].unmet.iter().map(|unmet| match &unmet.has {
                Some(has) => format!("{}, with {has}", unmet.condition.requirement),
                None => unmet.condition.requirement.to_string(),
            });
            let lacks = lacks.collect::<Vec<_>>().join("; and on ");
            write!(f, "\n{}", one_line(format_args!("Nearest: {names} {fail} only on {lacks}.")))?;
        }
        Ok(())
    }
}

impl fmt::Display for Unplaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.nodes {
            0 => return f.write_str("The cluster has no nodes yet."),
            1 => f.write_str("The one node in question does not fit.\n\n")?,
            nodes => write!(f, "None of {} nodes fits.\n\n", Count(nodes))?,
        }
        writeln!(f, "{}", table(&self.filter_step_rows()))?;
        self.filters.iter().flat_map(|step| &step.unknown_keys).try_for_each(|key| write!(f, "\n{}", one_line(key)))?;
        self.filters.iter().flat_map(|step| &step.hint).try_for_each(|hint| write!(f, "\n{}", one_line(hint)))?;
        self.write_nearest(f)?;
        if !self.remedies.is_empty() {
            let remedies: Vec<_> = self.remedies.iter().map(one_line).collect();
            write!(f, "\nIt would run {}.", remedies.join(", or "))?;
        }
        self.data.iter().try_for_each(|note| write!(f, "\n{}", one_line(note)))
    }
}
