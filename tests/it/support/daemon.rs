//! Outside programs that run for the length of a test.

use std::process::{Child, Command, Stdio};

use super::Cluster;

/// A program that runs in the background until this is dropped.
pub(crate) struct Daemon(Child);

impl Daemon {
    pub(crate) fn start(name: &str, args: &[&str]) -> Self {
        let mut command = Command::new(name);
        command.args(args).env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        Self(command.stdout(Stdio::null()).spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}")))
    }

    /// Traefik at port 8080 of `ip`, routing to all of the cluster's services or to those that ask for it.
    pub(crate) fn traefik(cluster: &Cluster, ip: &str, exposes_all: bool) -> Self {
        Self::start(
            "traefik",
            &[
                "--global.checkNewVersion=false",
                "--global.sendAnonymousUsage=false",
                &format!("--entryPoints.web.address={ip}:8080"),
                &format!("--providers.nomad.endpoint.address={}", cluster.live().url()),
                &format!("--providers.nomad.exposedByDefault={exposes_all}"),
                "--providers.nomad.refreshInterval=200ms",
                "--providers.providersThrottleDuration=50ms",
            ],
        )
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
