//! An allocation that waits for the inputs of its templates is *parked*: it releases its resources until the leader
//! resumes it.
//!
//! The node reports a numbered [`InputWait`], and from then on starts none of the tasks until that number is
//! `resumed`. So however reports and assignments cross, no task starts on resources that were given to another.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::alloc::Alloc;
use crate::input::MissingInputs;
use crate::{Mhz, Mib};

/// A node's report that an allocation waits for template inputs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct InputWait {
    /// Counts the allocation's waits, from 1.
    pub number: u32,
    /// The tasks that cannot start, and why.
    pub tasks: Vec<(Arc<str>, MissingInputs)>,
    /// Whether some task has all its inputs, and waits only to get its resources back.
    pub ready: bool,
    #[serde(rename = "frees")]
    pub unused: UnusedResources,
}

/// The resources that a waiting allocation does not need meanwhile.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum UnusedResources {
    /// No task has started. Only the ports are kept, since rendered files may already name them.
    All,
    /// The share of the tasks that wait, while others run.
    Part { cpu: Mhz, memory: Mib },
}

/// The servers' record of an allocation's waits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Parking {
    /// The number of the last wait that the leader has ended.
    pub resumed: u32,
    /// What has been taken out of the allocation's resources; `None` while it holds them all.
    #[serde(rename = "owed")]
    pub released: Option<ReleasedResources>,
}

/// What a plan must give back to resume an allocation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ReleasedResources {
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    /// How many reserved cores. It may get other ones back.
    pub cores: u32,
}

impl Alloc {
    /// Whether the allocation has released resources to wait for inputs.
    pub fn is_parked(&self) -> bool {
        self.parking.released.is_some()
    }

    /// Whether the allocation has released resources, and now lacks nothing else.
    pub fn is_resumable(&self) -> bool {
        self.is_parked() && self.progress.input_wait.as_ref().is_none_or(|wait| wait.ready)
    }

    /// Whether none of its tasks has started, so that it would lose nothing by moving to another node.
    pub fn is_wholly_parked(&self) -> bool {
        self.is_parked() && self.progress.input_wait.as_ref().is_some_and(|wait| wait.unused == UnusedResources::All)
    }

    /// Releases the resources that the latest report says are unused. Only [`Alloc::resume`] takes any back.
    pub fn park(&mut self) {
        let Some(wait) = self.progress.input_wait.as_ref().filter(|wait| wait.number > self.parking.resumed) else {
            return;
        };
        let held = &mut self.resources;
        let released = self.parking.released.get_or_insert_default();
        let (cpu, memory) = match wait.unused {
            UnusedResources::Part { cpu, memory } => {
                (held.cpu.min(cpu - released.cpu), held.memory.min(memory - released.memory))
            }
            UnusedResources::All => {
                released.disk += std::mem::take(&mut held.disk);
                released.cores += std::mem::take(&mut held.cores).len() as u32;
                (held.cpu, held.memory)
            }
        };
        held.cpu -= cpu;
        held.memory -= memory;
        released.cpu += cpu;
        released.memory += memory;
    }

    /// Takes back what was released, with `cores` in place of the reserved cores that it had.
    pub fn resume(&mut self, cores: &[u16]) {
        let Some(released) = self.parking.released.take() else { return };
        let held = &mut self.resources;
        held.cpu += released.cpu;
        held.memory += released.memory;
        held.disk += released.disk;
        held.cores.extend(cores);
        self.parking.resumed += 1;
    }
}

impl fmt::Display for InputWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ready = self.ready.then(|| "has its template inputs, and waits for room".to_owned());
        let tasks =
            self.tasks.iter().map(|(task, missing)| format!("waits for the inputs of task {task:?}: {missing}"));
        f.write_str(&ready.into_iter().chain(tasks).collect::<Vec<_>>().join(". It "))
    }
}
