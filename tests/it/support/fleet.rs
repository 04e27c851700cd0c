//! fleet's commands and API.

use super::{Cluster, Output, RAW_EXEC_ONLY, until};

impl Cluster {
    pub(crate) fn fleet(&self, line: &str) -> Output {
        self.cli_line(&format!("fleet {line}"))
    }

    /// As in `active/running`, for a unit that is on one machine.
    pub(crate) fn unit_state(&self, unit: &str) -> Option<String> {
        let state = self.live().try_get(&format!("/fleet/v1/state/{unit}"))?;
        Some(format!("{}/{}", state["systemdActiveState"].as_str()?, state["systemdSubState"].as_str()?))
    }

    #[track_caller]
    pub(crate) fn await_unit_state(&self, unit: &str, state: &str) {
        until(&format!("{unit} is {state}"), || self.unit_state(unit).as_deref() == Some(state));
    }

    /// The names of the nodes on which a unit is loaded, or a job runs.
    pub(crate) fn running_on(&self, unit: &str) -> Vec<String> {
        let allocs = self.allocs(unit).into_iter().filter(|alloc| alloc["ClientStatus"] == "running");
        let mut names: Vec<_> = allocs.map(|alloc| alloc["NodeName"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    }

    /// One server, and a `raw_exec` client for each name and fleet metadata.
    pub(crate) fn of_machines(machines: &[(&str, &str)]) -> Self {
        let mut cluster = Self::of_servers(1, "");
        for (name, metadata) in machines {
            cluster.add_client(name, &format!("{RAW_EXEC_ONLY}meta = {metadata:?}"));
        }
        cluster
    }
}
