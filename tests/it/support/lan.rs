//! Machines that are network namespaces on one bridge. The bridge is in a namespace too, so nothing here reaches the
//! real network.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Output, fresh_ip};

#[track_caller]
fn ip(arguments: &str) {
    Output::of(Command::new("ip").args(arguments.split(' '))).ok();
}

pub(crate) struct Lan {
    /// One for each machine, and then the bridge's.
    namespaces: Vec<String>,
}

impl Lan {
    pub(crate) fn new(machines: usize) -> Self {
        let unique = fresh_ip();
        let lan = Self { namespaces: (0..=machines).map(|number| format!("drover-test-{unique}-{number}")).collect() };
        for namespace in &lan.namespaces {
            ip(&format!("netns add {namespace}"));
        }
        let switch = &lan.namespaces[machines];
        ip(&format!("-n {switch} link add switch up type bridge"));
        for (number, machine) in lan.namespaces[..machines].iter().enumerate() {
            ip(&format!("-n {switch} link add port{number} up master switch type veth peer name eth0 netns {machine}"));
            ip(&format!("-n {machine} address add {}/24 dev eth0", Self::address(number)));
            ip(&format!("-n {machine} link set eth0 up"));
            ip(&format!("-n {machine} link set lo up"));
        }
        lan
    }

    pub(crate) fn address(machine: usize) -> String {
        format!("192.0.2.{}", machine + 1)
    }

    pub(crate) fn namespace(&self, machine: usize) -> &str {
        &self.namespaces[machine]
    }

    /// Moves the calling thread to a machine for good.
    pub(crate) fn enter(&self, machine: usize) {
        let namespace = File::open(format!("/run/netns/{}", self.namespace(machine))).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// A machine that is cut off still sees its link up, so its packets vanish as in a real partition.
    pub(crate) fn connect(&self, machine: usize, connected: bool) {
        let bridge = if connected { "master switch" } else { "nomaster" };
        ip(&format!("-n {} link set port{machine} {bridge}", self.namespaces.last().unwrap()));
    }
}

impl Drop for Lan {
    fn drop(&mut self) {
        for namespace in &self.namespaces {
            let _ = Command::new("ip").args(["netns", "delete", namespace]).status();
        }
    }
}
