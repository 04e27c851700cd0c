//! Helpers for writing scenarios.

use std::collections::BTreeSet;
use std::time::Duration;

use drover_model::{AllocId, EvalId, JobKey, Timestamp};
use drover_state::Command;

use super::checker::JobSpec;
use super::network::HostId;
use super::world::{Role, World};
use crate::{Backup, Config};

pub(super) const SECOND: Duration = Duration::from_secs(1);

impl World {
    pub(super) fn register(&mut self, name: &str, count: u32) -> Command {
        let eval = EvalId::from_bits(self.random.u128(..));
        Command::RegisterJob { job: JobSpec::service(name, count).job(), source: None, expected: None, eval }
    }

    pub(super) fn write(&mut self, command: &Command) {
        self.ask_leader(|server| {
            let command = command.clone();
            async move { server.write(command).await }
        });
    }

    pub(super) fn submit(&mut self, name: &str, count: u32) {
        let command = self.register(name, count);
        self.write(&command);
    }

    /// A converged cluster that runs two allocations of `web`, and their ids.
    pub(super) fn serving(seed: u64, servers: HostId) -> (Self, BTreeSet<AllocId>) {
        let mut world = Self::cluster(seed, servers, 2);
        world.submit("web", 2);
        world.settle();
        let running = world.running();
        (world, running)
    }

    /// Writes until no server has the start of the log any more.
    pub(super) fn outgrow_the_log(&mut self) {
        for number in 0..100 {
            self.submit(&format!("job-{number}"), 0);
            self.run_for(SECOND / 10);
        }
        assert!(self.servers().all(|(_, server)| server.log.is_purged()));
    }

    pub(super) fn running(&self) -> BTreeSet<AllocId> {
        self.node_states().flat_map(|node_state| node_state.lock().running().collect::<Vec<_>>()).collect()
    }

    pub(super) fn has_job(&self, name: &str) -> bool {
        self.state().job(&JobKey::new("default", name)).is_some()
    }

    pub(super) fn term(&self) -> Option<u64> {
        self.servers().map(|(_, server)| server.raft_stats().term).max()
    }

    pub(super) fn set_key(&mut self, id: HostId, key: &str) {
        self.config(id).key = key.parse().unwrap();
    }

    pub(super) fn config(&mut self, id: HostId) -> &mut Config {
        let Role::Server { config, .. } = &mut self.host(id).role else { panic!("host {id} is a node") };
        config
    }

    /// A new host with a copy of a server's directory and settings.
    pub(super) fn copy_server(&mut self, id: HostId) -> HostId {
        let copy = self.add_server(3, 0..0);
        let files = self.disk(id).0.lock().files.clone();
        self.disk(copy).0.lock().files = files;
        self.config(copy).name = self.config(id).name.clone();
        copy
    }

    pub(super) fn follower(&self) -> HostId {
        (self.leader().unwrap() + 1) % 3
    }

    #[track_caller]
    pub(super) fn expect_fatal(&mut self, id: HostId, message: &str) {
        self.boot(id);
        self.until(message, |world| world.hosts[usize::from(id)].fatal.is_some());
        let fatal = self.host(id).fatal.take().unwrap();
        assert!(fatal.contains(message), "{fatal}");
    }

    pub(super) fn backup(&mut self) -> bytes::Bytes {
        let state = self.ask_leader(|server| async move { server.read().await });
        Backup { taken: Timestamp(0), state }.to_bytes().unwrap()
    }

    /// Wipes and restarts every server, so that they bootstrap a new cluster.
    pub(super) fn wipe_servers(&mut self) {
        for id in self.server_ids() {
            self.wipe(id);
        }
        self.checker = super::checker::Checker::default();
        for id in self.server_ids() {
            self.boot(id);
        }
        self.until("a new cluster", |world| world.leader().is_some());
    }
}
