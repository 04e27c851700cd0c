//! An allocation that waits for the inputs of its templates gives up its room, until the leader resumes it.
//!
//! Its node reports a numbered [`InputWait`], and from then on starts none of its tasks until that number is `resumed`. So
//! however reports and assignments cross, no task starts in room that has been given to another.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::alloc::Alloc;
use crate::input::MissingInputs;
use crate::{Mhz, Mib};

/// A node's word that an allocation waits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InputWait {
    pub number: u32,
    /// The tasks that cannot start, and why.
    pub tasks: Vec<(Arc<str>, MissingInputs)>,
    /// Whether some task has all its inputs, and waits only for room.
    pub ready: bool,
    pub frees: UnusedResources,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum UnusedResources {
    /// No task has begun. Only its ports are kept, since its files may name them.
    All,
    Part {
        cpu: Mhz,
        memory: Mib,
    },
}

/// The servers' side of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Parking {
    /// The number of the last pause that the leader has ended.
    pub resumed: u32,
    /// What has been taken out of its grant, while it is parked.
    #[serde(rename = "owed")]
    pub released: Option<ReleasedResources>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ReleasedResources {
    pub cpu: Mhz,
    pub memory: Mib,
    pub disk: Mib,
    pub cores: u32,
}

impl Alloc {
    pub fn is_parked(&self) -> bool {
        self.parking.released.is_some()
    }

    /// Whether it is parked, and lacks nothing but room.
    pub fn is_resumable(&self) -> bool {
        self.is_parked() && self.progress.input_wait.as_ref().is_none_or(|pause| pause.ready)
    }

    /// Whether nothing of it has begun, so that it would lose nothing by going to another node.
    pub fn is_wholly_parked(&self) -> bool {
        self.is_parked() && self.progress.input_wait.as_ref().is_some_and(|pause| pause.frees == UnusedResources::All)
    }

    /// Gives up the room that its latest report says it does not use. Only [`Alloc::resume`] takes any back.
    pub fn park(&mut self) {
        let Some(pause) = self.progress.input_wait.as_ref().filter(|pause| pause.number > self.parking.resumed) else {
            return;
        };
        let (grant, owed) = (&mut self.resources, self.parking.released.get_or_insert_default());
        let (cpu, memory) = match pause.frees {
            UnusedResources::Part { cpu, memory } => {
                (grant.cpu.min(cpu - owed.cpu), grant.memory.min(memory - owed.memory))
            }
            UnusedResources::All => {
                owed.disk += std::mem::take(&mut grant.disk);
                owed.cores += std::mem::take(&mut grant.cores).len() as u32;
                (grant.cpu, grant.memory)
            }
        };
        (grant.cpu, grant.memory) = (grant.cpu - cpu, grant.memory - memory);
        (owed.cpu, owed.memory) = (owed.cpu + cpu, owed.memory + memory);
    }

    /// Takes back what it is owed, with `cores` in place of those that it gave up.
    pub fn resume(&mut self, cores: &[u16]) {
        let Some(owed) = self.parking.released.take() else { return };
        let grant = &mut self.resources;
        (grant.cpu, grant.memory) = (grant.cpu + owed.cpu, grant.memory + owed.memory);
        grant.disk += owed.disk;
        grant.cores.extend(cores);
        self.parking.resumed += 1;
    }
}

impl fmt::Display for InputWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let room = self.ready.then(|| "has its template inputs, and waits for room".to_owned());
        let tasks =
            self.tasks.iter().map(|(task, lacking)| format!("waits for the inputs of task {task:?}: {lacking}"));
        f.write_str(&room.into_iter().chain(tasks).collect::<Vec<_>>().join(". It "))
    }
}
