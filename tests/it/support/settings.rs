//! Pieces of an agent's settings file.

use std::sync::atomic::{AtomicU32, Ordering};

pub(crate) const CLUSTER_KEY: &str = "dGhlIGNsdXN0ZXIga2V5IG9mIGRyb3ZlcidzIHRlc3Rz";

/// Settings that turn tokens off.
pub(crate) const NO_ACL: &str = "acl { enabled = false }\n";

/// For a client block: the node leaves the machine's Docker and systemd alone.
pub(crate) const RAW_EXEC_ONLY: &str = "options { \"driver.allowlist\" = \"raw_exec\" }\n";

/// A loopback address that no other agent of any test has.
pub(crate) fn fresh_ip() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let pid = std::process::id();
    let next = NEXT.fetch_add(1, Ordering::Relaxed);
    format!("127.{}.{}.{}", 1 + pid % 254, (pid / 254 + next / 254) % 256, 1 + next % 254)
}

/// Settings for one of `expect` servers, with `extra` inside the block.
pub(crate) fn server_block(expect: usize, extra: &str) -> String {
    format!("server {{\n enabled = true\n bootstrap_expect = {expect}\n encrypt = \"{CLUSTER_KEY}\"\n {extra}\n}}\n")
}

/// Settings for a client that runs `raw_exec` tasks, with `extra` inside the block.
pub(crate) fn client_block(extra: &str) -> String {
    let machine = "network_interface = \"lo\"\n cpu_total_compute = 20000\n memory_total_mb = 16384";
    let keep = "gc_disk_usage_threshold = 100\n gc_inode_usage_threshold = 100";
    format!(
        "client {{\n enabled = true\n {machine}\n {keep}\n {extra}\n}}\nplugin \"raw_exec\" {{ config {{ enabled = true }} }}\n"
    )
}
