//! The switches that turn drivers off. They walk the drivers that a node reports, so a new one is checked too.

use drover_model::job::Capabilities;

use crate::support::{Cluster, NO_ACL, client_block, server_block};

const UNIT_FILE: &str = "[Service]\nExecStart=/bin/sleep 8341\n";

fn healthy_drivers(client: &str) -> Vec<String> {
    let mut cluster = Cluster::new();
    cluster.add("solo", &[NO_ACL, &server_block(1, ""), client].concat());
    let node = cluster.live().get(&format!("/v1/node/{}", cluster.node_id("solo")));
    let drivers = node["Drivers"].as_object().unwrap();
    assert!(drivers.contains_key("raw_exec"), "{node}");
    drivers.iter().filter(|(_, driver)| driver["Healthy"] == true).map(|(name, _)| name.clone()).collect()
}

#[test]
fn no_driver_without_isolation_is_on_by_default() {
    let mut healthy = healthy_drivers("client {\n enabled = true\n network_interface = \"lo\"\n}\n");
    healthy.retain(|driver| !Capabilities::of(driver).is_isolated());
    assert_eq!(healthy, [""; 0]);
}

#[test]
fn the_allowlist_and_the_denylist_hold_for_every_driver() {
    let options = "options {\n \"driver.allowlist\" = \"raw_exec,systemd\"\n \"driver.denylist\" = \"unit\"\n}";
    assert_eq!(healthy_drivers(&client_block(options)), ["raw_exec"]);
}

#[test]
fn a_namespace_that_disables_raw_exec_runs_no_unit() {
    let cluster = Cluster::single("");
    cluster.write("shop.hcl", "name = \"shop\"\ncapabilities { disabled_task_drivers = [\"raw_exec\"] }");
    cluster.cli(&["namespace", "apply", "shop.hcl"]).ok();
    cluster.write("u.service", UNIT_FILE);
    let refused = cluster.cli(&["fleet", "start", "-namespace", "shop", "u.service"]);
    assert_eq!(refused.code, 1, "{}", refused.text());
    assert!(refused.text().contains("disables raw_exec, and so also the driver \"unit\""), "{}", refused.text());
}
