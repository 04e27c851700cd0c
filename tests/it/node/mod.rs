//! What a node does around its tasks: artifacts, attributes, disks, networks, TLS and trust.

mod artifacts;
mod attributes;
mod disks;
mod heartbeat_stop;
mod networks;
mod tls;
mod trust;
