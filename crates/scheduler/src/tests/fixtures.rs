//! Small jobs and nodes.

use std::sync::Arc;

use drover_model::job::{FieldPath, Job, SourceMap};
use drover_model::node::{Capacity, DriverHealth, HostAddress, NodeInfo};
use drover_model::version::Submission;
use drover_model::{JobKey, Mhz, Mib, NodeId};
use serde_json::{Value, json};

/// The line of a job's first constraint in its imaginary file. Each further one is on the next line.
pub(super) const FIRST_RULE_LINE: u32 = 10;

pub(super) fn key(job: &str) -> JobKey {
    JobKey::new("default", job)
}

/// Ids sort as the names do.
pub(super) fn node_id(name: &str) -> NodeId {
    let mut bytes = [0; 16];
    bytes[..name.len()].copy_from_slice(name.as_bytes());
    NodeId::from_bits(u128::from_be_bytes(bytes))
}

/// A node with 4,000 MHz in four cores, 1,000 MiB, and meta such as `rack=r1 disk=ssd`.
pub(super) fn node(name: &str, meta: &str) -> NodeInfo {
    let pairs = meta.split_whitespace().filter_map(|pair| pair.split_once('='));
    NodeInfo {
        id: node_id(name),
        name: name.into(),
        datacenter: "dc1".into(),
        pool: "default".into(),
        attributes: [("kernel.name".into(), "linux".into()), (drover_model::FORMAT_ATTRIBUTE.into(), "3".into())]
            .into(),
        meta: pairs.map(|(key, value)| (key.into(), value.into())).collect(),
        drivers: [("raw_exec".into(), DriverHealth::Healthy)].into(),
        capacity: Capacity {
            cpu: Mhz(4000),
            cores: (0..4).collect(),
            memory: Mib(1000),
            disk: Mib(100_000),
            addresses: vec![address("default", 1)],
            ..Capacity::default()
        },
        ..NodeInfo::default()
    }
}

pub(super) fn address(network: &str, host: u8) -> HostAddress {
    HostAddress { network: network.into(), device: "eth0".into(), ip: [10, 0, 0, host].into(), reserved_ports: vec![] }
}

/// A job in the API's form, whose group `g` has a task `t` of 100 MHz and 100 MiB.
#[derive(Debug, Clone)]
pub(super) struct Spec(pub(super) Value);

pub(super) fn job(name: &str, kind: &str) -> Spec {
    let task = json!({"Name": "t", "Driver": "raw_exec", "Config": {"command": "v0"}, "Resources": {"CPU": 100, "MemoryMB": 100}});
    Spec(json!({"ID": name, "Type": kind, "Constraints": [], "TaskGroups": [{"Name": "g", "Tasks": [task]}]}))
}

pub(super) fn service(name: &str) -> Spec {
    job(name, "service")
}

pub(super) fn batch(name: &str) -> Spec {
    job(name, "batch")
}

impl Spec {
    pub(super) fn set(mut self, field: &str, value: Value) -> Self {
        self.0[field] = value;
        self
    }

    pub(super) fn group(mut self, field: &str, value: Value) -> Self {
        self.0["TaskGroups"][0][field] = value;
        self
    }

    pub(super) fn task(mut self, field: &str, value: Value) -> Self {
        self.0["TaskGroups"][0]["Tasks"][0][field] = value;
        self
    }

    pub(super) fn count(self, count: u32) -> Self {
        self.group("Count", json!(count))
    }

    pub(super) fn priority(self, priority: u32) -> Self {
        self.set("Priority", json!(priority))
    }

    pub(super) fn memory(mut self, memory: u64) -> Self {
        self.0["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = json!(memory);
        self
    }

    /// An edit that needs new allocations.
    pub(super) fn command(self, command: &str) -> Self {
        self.task("Config", json!({"command": command}))
    }

    /// A port labelled `http`. Zero makes it dynamic.
    pub(super) fn port(self, number: u16) -> Self {
        let list = if number == 0 { "DynamicPorts" } else { "ReservedPorts" };
        self.group("Networks", json!([{list: [{"Label": "http", "Value": number}]}]))
    }

    pub(super) fn rule(mut self, attribute: &str, operator: &str, value: &str) -> Self {
        let constraint = json!({"LTarget": attribute, "Operand": operator, "RTarget": value});
        self.0["Constraints"].as_array_mut().unwrap().push(constraint);
        self
    }

    /// The rule that `meta.KEY` is `value`.
    pub(super) fn on(self, key: &str, value: &str) -> Self {
        self.rule(&format!("${{meta.{key}}}"), "=", value)
    }

    pub(super) fn beside(self, peer: &str) -> Self {
        self.rule("", "beside", peer)
    }

    /// Adds a group like `g` as it is so far.
    pub(super) fn clone_group(mut self, name: &str) -> Self {
        let mut clone_group = self.0["TaskGroups"][0].clone();
        clone_group["Name"] = json!(name);
        self.0["TaskGroups"].as_array_mut().unwrap().push(clone_group);
        self
    }

    pub(super) fn build(&self) -> Arc<Job> {
        Arc::new(Job::from_json(&self.0).unwrap())
    }

    pub(super) fn source(&self) -> Arc<Submission> {
        let rules = (0..9).map(|nth| (FieldPath::root().item("Constraints", nth), FIRST_RULE_LINE + nth as u32));
        let others =
            [(FieldPath::root(), 1), (FieldPath::task(0, 0), 25), (FieldPath::task(0, 0).field("Resources"), 30)];
        let file = format!("{}.hcl", self.0["ID"].as_str().unwrap());
        Arc::new(Submission { lines: SourceMap::new(&file, rules.chain(others)), ..Submission::default() })
    }
}
