//! What a node does around its tasks: artifacts, disks, networks and trust.

mod artifacts;
mod disks;
mod heartbeat_stop;
mod networks;
mod trust;
