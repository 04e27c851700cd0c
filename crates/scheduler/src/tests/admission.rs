//! Jobs are kept off the nodes whose settings would refuse them.

use drover_model::alloc::service::CONSUL_SERVICES_ATTRIBUTE;
use drover_model::node::admission::AdmissionSettings;
use drover_model::node::{DriverHealth, NodeInfo};
use serde_json::json;

use super::fixtures::{Spec, job, node, service};
use super::world::World;

fn node_with(name: &str, settings: Option<AdmissionSettings>) -> NodeInfo {
    let mut info = NodeInfo { admission: settings.map(Box::new), ..node(name, "") };
    info.drivers.insert("docker".into(), DriverHealth::Healthy);
    info.drivers.insert("exec".into(), DriverHealth::Healthy);
    info.networks.insert("cni/lab".into(), DriverHealth::Healthy);
    info.attributes.insert(CONSUL_SERVICES_ATTRIBUTE.into(), "consul".into());
    info
}

#[test]
fn a_job_goes_to_the_nodes_that_would_accept_it_and_to_those_that_do_not_say() {
    let strict = || AdmissionSettings { has_consul_token: true, ..AdmissionSettings::default() };
    let nodes = [
        (
            "allows",
            AdmissionSettings { allowed_namespaces: [("cni/lab".into(), vec!["d*".into()])].into(), ..strict() },
        ),
        ("identities", AdmissionSettings { has_service_identity: true, has_task_identity: true, ..strict() }),
        ("other", AdmissionSettings { trusted_namespaces: vec!["shop".into()], ..strict() }),
        ("tokenless", AdmissionSettings { has_firewall: true, ..AdmissionSettings::default() }),
        ("trusts", AdmissionSettings { trusted_namespaces: vec!["def*".into()], ..strict() }),
        ("vault", AdmissionSettings { has_vault: true, ..strict() }),
    ];
    let system = || job("j", "system");
    let docker = |config| system().task("Driver", json!("docker")).task("Config", config);
    let logging = |kind| docker(json!({"image": "i", "logging": [{"type": kind}]}));
    let template = |text| system().task("Templates", json!([{"EmbeddedTmpl": text, "DestPath": "local/f"}]));
    let identity = json!({"Name": "consul_default", "Audience": ["consul.io"]});
    let cni = |args| system().group("Networks", json!([{"Mode": "cni/lab", "CNI": {"Args": args}}]));
    let all = "allows identities old other tokenless trusts vault";
    let cases: [(Spec, &str); 15] = [
        (docker(json!({"image": "i", "network_mode": "host"})), "old trusts"),
        (system().task("Driver", json!("exec")), "old tokenless trusts"),
        (system().task("Vault", json!({})), "old vault"),
        (docker(json!({"image": "i", "load": "i.tar"})), "old trusts"),
        (logging("syslog"), "old trusts"),
        (logging("local"), all),
        (logging("${meta.log}"), all),
        (system().group("Services", json!([{"Name": "s"}])), "identities old tokenless trusts"),
        (system().group("Services", json!([{"Name": "s", "Identity": {"Audience": ["consul.io"]}}])), all),
        (template("{{ key `k` }}"), "old tokenless trusts"),
        (template("{{ key `k` }}").group("Consul", json!({})), "identities old tokenless trusts"),
        (template("{{ key `k` }}").task("Identities", json!([identity])), all),
        (template("{{ env `key` }}"), all),
        (cni(json!({"IP": "x"})), "allows old trusts"),
        (cni(json!({"NOMAD_NAMESPACE": "x"})), "old trusts"),
    ];
    for (spec, expected) in cases {
        let mut world = World::new(&[]);
        world.join_as(node_with("old", None));
        for (name, settings) in &nodes {
            world.join_as(node_with(name, Some(settings.clone())));
        }
        world.run(&spec);
        assert_eq!(world.nodes_of("j"), expected, "{spec:?}");
    }
}

#[test]
fn a_change_of_settings_places_what_waited_and_moves_nothing() {
    let with_vault = |has_vault| node_with("a", Some(AdmissionSettings { has_vault, ..AdmissionSettings::default() }));
    let mut world = World::new(&[]);
    world.join_as(with_vault(false));
    world.run(&service("web").task("Vault", json!({})));
    assert!(world.why("web").contains("web.hcl:25  Vault, for its `vault` block"), "{}", world.why("web"));
    world.join_as(with_vault(true));
    world.sync_nodes();
    world.join("b");
    world.join_as(with_vault(false));
    assert_eq!(world.nodes_of("web"), "a");
}
