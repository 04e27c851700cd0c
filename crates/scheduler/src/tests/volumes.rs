//! Claims on volumes, and their one writer.

use drover_model::alloc::progress::{AllocStatus, StartBlocker};
use drover_model::node::drain::DrainDeadline;
use drover_model::node::{DriverHealth, NodeInfo};
use drover_model::privilege::Privilege;
use drover_model::volume::{HostVolume, Sharing};
use drover_state::{Command, Retention, VolumeCommand};
use serde_json::{Value, json};

use super::fixtures::{Spec, batch, key, node, node_id, service};
use super::world::World;
use crate::{Explainer, data_staying_on};

const SECOND: u64 = 1_000_000_000;

pub(super) fn node_with(name: &str, volumes: &[&str], sharing: Option<Sharing>) -> NodeInfo {
    let host_volume = HostVolume { path: "/srv".into(), sharing, ..HostVolume::default() };
    NodeInfo { volumes: volumes.iter().map(|&volume| (volume.into(), host_volume.clone())).collect(), ..node(name, "") }
}

pub(super) fn database() -> Spec {
    service("db").volume(json!({}))
}

impl Spec {
    /// The volume `data`, with these fields too.
    pub(super) fn volume(self, mut fields: Value) -> Self {
        fields["Source"] = fields.get("Source").cloned().unwrap_or(json!("data"));
        self.group("Volumes", json!({ "v": fields }))
    }
}

impl World {
    /// `spec` has settled on `a`. Then `b` has joined, and offers `data` too. Both do so with `sharing`.
    pub(super) fn with_data_on_a(spec: &Spec, sharing: Option<Sharing>) -> Self {
        let mut world = World::new(&[]);
        world.join_as(node_with("a", &["data"], sharing.clone()));
        world.run(spec);
        world.wait(20);
        world.join_as(node_with("b", &["data"], sharing));
        world
    }

    pub(super) fn set_eligible(&mut self, node: &str, eligible: bool) {
        self.command(&Command::SetEligibility { node: node_id(node), eligible });
    }

    pub(super) fn claim_count(&self) -> usize {
        self.state.claims(..).count()
    }

    pub(super) fn delete_claims(&mut self) {
        for id in self.state.claims(..).map(|claim| claim.id).collect::<Vec<_>>() {
            self.command(&Command::Volume(VolumeCommand::DeleteClaim(id)));
        }
    }

    /// The nodes that have been told to run an allocation of `job`.
    fn assigned(&self, job: &str) -> Vec<String> {
        let assigned = self.live(job).into_iter().filter(|alloc| !alloc.awaits_previous);
        assigned.map(|alloc| self.state.node(alloc.node).unwrap().info.name.clone()).collect()
    }

    #[track_caller]
    pub(super) fn assert_why_has(&self, job: &str, words: &[&str]) {
        let why = self.why(job);
        assert!(words.iter().all(|word| why.contains(word)), "{words:?} are not all in:\n{why}");
    }
}

type Cause = fn(&mut World);

#[test]
fn whatever_ends_an_allocation_its_replacement_goes_back_to_its_volume_or_waits() {
    let causes: [(&str, Cause); 7] = [
        ("a failure", |world| {
            world.exit_all("db", 1);
            world.wait(60);
        }),
        ("alloc stop", |world| world.stop_alloc(&world.only("db"))),
        ("a drain", |world| world.drain("a", DrainDeadline::Now)),
        ("a stop and a collection", |world| {
            world.stop("db");
            world.sync_nodes();
            world.collect(&Retention::default());
            assert!(world.state.job(&key("db")).is_none());
            world.run(&database());
        }),
        ("scaling to none and back", |world| {
            world.run(&database().count(0));
            world.wait(20);
            world.collect(&Retention::default());
            world.run(&database());
        }),
        ("a renamed group", |world| world.run(&database().group("Name", json!("h")))),
        ("a renamed label", |world| {
            world.run(&database().group("Volumes", json!({"other": {"Source": "data"}})));
            world.stop_alloc(&world.only("db"));
        }),
    ];
    for (name, cause) in causes {
        let mut world = World::with_data_on_a(&database(), None);
        world.set_eligible("a", false);
        cause(&mut world);
        world.sync_nodes();
        world.new_leader();
        assert_eq!(world.nodes_of("db"), "", "after {name}");
        world.assert_why_has("db", &["volume \"data\" on a", "drover volume move", "drover volume claim delete"]);
        world.set_eligible("a", true);
        assert_eq!(world.nodes_of("db"), "a", "after {name}");
    }
}

#[test]
fn a_preempted_allocation_waits_for_its_own_node() {
    let mut world = World::with_data_on_a(&database().memory(600).priority(10), None);
    world.configure(|config| config.preemption.service = true);
    world.run(&service("urgent").memory(600).priority(90).rule("${node.unique.name}", "=", "a"));
    assert_eq!((world.nodes_of("urgent"), world.nodes_of("db")), ("a".into(), String::new()));
    world.stop("urgent");
    assert_eq!(world.nodes_of("db"), "a");
}

#[test]
fn an_edit_that_rules_out_the_volumes_node_stops_nothing() {
    let mut world = World::with_data_on_a(&database(), None);
    let first = world.only("db");
    world.run(&database().rule("${node.unique.name}", "=", "b"));
    assert_eq!(world.only("db").id, first.id);
    world.delete_claims();
    assert_eq!(world.nodes_of("db"), "b");
}

#[test]
fn a_claim_ends_with_a_purge_or_with_an_edit_that_has_been_rolled_out() {
    let mut world = World::with_data_on_a(&database(), None);
    world.purge("db");
    assert_eq!(world.claim_count(), 0);

    let mut world = World::with_data_on_a(&database(), None);
    world.run(&service("db"));
    assert_eq!(world.claim_count(), 1, "the edit may yet be reverted");
    world.wait(20);
    assert_eq!(world.claim_count(), 0);

    let mut world = World::with_data_on_a(&database(), None);
    world.stop("db");
    world.sync_nodes();
    world.collect(&Retention::default());
    world.purge("db");
    assert_eq!(world.claim_count(), 0);
}

#[test]
fn work_that_only_reads_or_says_disposable_or_never_began_claims_nothing() {
    let mounts = json!([{"Volume": "v", "Destination": "/d", "ReadOnly": true}]);
    let specs = [
        service("db").volume(json!({"ReadOnly": true})),
        service("db").volume(json!({"Disposable": true})),
        service("db").volume(json!({"Name": "v"})).task("VolumeMounts", mounts),
    ];
    for spec in specs {
        let mut world = World::with_data_on_a(&spec, None);
        world.drain("a", DrainDeadline::Never);
        assert_eq!((world.claim_count(), world.nodes_of("db")), (0, "b".into()));
    }

    let mut world = World::new(&[]);
    world.join_as(node_with("a", &["data"], None));
    world.submit(&database().port(80));
    world.join_as(node_with("b", &["data"], None));
    world.block_start(
        &world.only("db"),
        StartBlocker::PortTaken { label: "http".into(), address: ([10, 0, 0, 1], 80).into(), dynamic: false },
    );
    world.wait(11);
    assert_eq!(world.nodes_of("db"), "b");
}

#[test]
fn a_canary_goes_to_the_volume_of_an_allocation_that_has_yet_to_begin() {
    let spec =
        service("db").volume(json!({"AccessMode": "single-node-multi-writer"})).group("Update", json!({"Canary": 1}));
    let mut world = World::new(&[]);
    world.join_as(node_with("a", &["data"], None));
    world.submit(&spec);
    world.join_as(node_with("b", &["data"], None));
    world.block_start(&world.only("db"), StartBlocker::ResourcesHeld { holders: Vec::new() });
    world.submit(&spec.command("v2"));
    assert!(world.live("db").iter().all(|alloc| alloc.node == node_id("a")), "{}", world.nodes_of("db"));
}

#[test]
fn an_allocation_on_a_local_volume_outlasts_its_nodes_absence() {
    let mut world = World::with_data_on_a(&database(), None);
    let first = world.only("db").id;
    world.lose("a");
    world.wait(100_000);
    world.collect(&Retention::default());
    assert_eq!(world.only("db").progress.status, AllocStatus::Unknown);
    world.assert_why_has("db", &["volume \"data\" on a, which is down", "drover volume claim delete"]);
    world.join_as(node_with("a", &["data"], None));
    assert_eq!((world.only("db").id, world.only("db").progress.status), (first, AllocStatus::Running));
}

#[test]
fn the_one_writer_of_a_shared_volume_is_replaced_only_once_it_is_known_to_have_stopped() {
    let disturbances: [Cause; 5] = [
        |world| world.lose("a"),
        |world| {
            world.submit(&database().command("v1").rule("${node.unique.name}", "=", "b"));
            world.lose("a");
        },
        |world| {
            world.lose("a");
            world.stop("db");
            world.collect(&Retention::default());
            world.submit(&database());
        },
        |world| {
            world.lose("a");
            world.purge("db");
            world.submit(&database().group("Name", json!("h")));
        },
        |world| {
            world.lose("a");
            world.drain("a", DrainDeadline::Now);
        },
    ];
    for (nth, disturb) in disturbances.into_iter().enumerate() {
        for by_purge in [false, true] {
            let mut world = World::with_data_on_a(&database(), Some(Sharing::Declared));
            let first = world.only("db");
            disturb(&mut world);
            world.wait(100_000);
            world.collect(&Retention::default());
            world.new_leader();
            assert!(!world.assigned("db").contains(&"b".to_owned()), "case {nth}");
            world.assert_why_has("db", &["may still be writing to volume \"data\" on a", "drover alloc stop"]);
            if by_purge {
                world.command(&Command::PurgeNode(node_id("a")));
            } else {
                world.stop_alloc(&first);
            }
            assert_eq!(world.assigned("db"), ["b"], "case {nth}");
        }
    }
}

#[test]
fn a_node_that_comes_back_confirms_the_stop_before_a_replacement_starts_beside_it() {
    let mut world = World::with_data_on_a(&database(), None);
    let first = world.only("db");
    world.lose("a");
    world.stop("db");
    world.submit(&database());
    world.join_as(node_with("a", &["data"], None));
    world.wait(600);
    assert_eq!((world.nodes_of("db"), world.assigned("db").len()), ("a".into(), 0));
    world.exit(&first, 0);
    assert_eq!(world.assigned("db"), ["a"]);
}

#[test]
fn a_job_can_choose_when_its_writer_is_replaced_unconfirmed() {
    let after_loss = |spec: Spec, seconds| {
        let mut world = World::with_data_on_a(&spec, Some(Sharing::Network("filer:/db".into())));
        world.lose("a");
        world.wait(seconds);
        world.assigned("db").contains(&"b".to_owned())
    };
    let disconnect = |fields| database().group("Disconnect", fields);
    assert!(after_loss(disconnect(json!({"Replace": true})), 0));
    assert!(after_loss(database().count(2), 0));
    // This is how the API shows a job whose file says nothing.
    assert!(!after_loss(disconnect(json!({"Replace": true, "Reconcile": "best_score"})), 9000));
    assert!(!after_loss(disconnect(json!({"LostAfter": SECOND})), 9000));
    let self_stopping = disconnect(json!({"StopOnClientAfter": 10 * SECOND})).task("KillTimeout", json!(20 * SECOND));
    assert_eq!([31, 32].map(|seconds| after_loss(self_stopping.clone(), seconds)), [false, true]);
}

#[test]
fn a_single_writer_mode_keeps_another_job_off_a_shared_volume_until_the_first_has_stopped() {
    let sole = json!({"AccessMode": "single-node-single-writer"});
    let mut world = World::with_data_on_a(&service("db").volume(sole), Some(Sharing::Declared));
    world.submit(&batch("repair").volume(json!({})));
    world.stop("db");
    assert_eq!(world.nodes_of("repair"), "");
    world.assert_why_has("repair", &["no other writer of volume \"data\""]);
    world.sync_nodes();
    assert_eq!(world.live("repair").len(), 1);
}

#[test]
fn a_directory_that_is_declared_shared_keeps_its_claims_and_one_that_has_lost_its_mount_does_not() {
    let mut world = World::with_data_on_a(&database(), None);
    for name in ["a", "b"] {
        world.join_as(node_with(name, &["data"], Some(Sharing::Declared)));
    }
    world.drain("a", DrainDeadline::Never);
    assert_eq!((world.nodes_of("db"), world.state.volumes(..).count()), ("b".into(), 1));

    let mut world = World::with_data_on_a(&database(), Some(Sharing::Network("filer:/db".into())));
    world.join_as(node_with("a", &["data"], None));
    world.stop_alloc(&world.only("db"));
    assert_eq!(world.nodes_of("db"), "b");
}

#[test]
fn a_renamed_group_starts_once_the_old_one_has_stopped() {
    for spec in [service("web"), batch("web")] {
        let mut world = World::new(&["a"]);
        world.run(&spec);
        world.submit(&spec.group("Name", json!("h")));
        assert_eq!((world.nodes_of("web"), world.record("web").outcome()), (String::new(), None));
        world.assert_why_has("web", &["It starts once web.g[0] (ID), of a group that was removed, has stopped."]);
        world.sync_nodes();
        assert_eq!(&*world.only("web").group, "h");
    }
}

#[test]
fn a_volume_is_not_deleted_under_work_that_will_come_back_to_it() {
    for spec in [database(), batch("db").volume(json!({}))] {
        let mut world = World::with_data_on_a(&spec, None);
        let volume = world.only("db").volumes[0].volume;
        world.exit_all("db", 1);
        assert!(world.state.check_volume_deletion(volume).is_err());
        world.stop("db");
        assert_eq!(world.state.check_volume_deletion(volume), Ok(()));
    }
}

#[test]
fn a_plan_and_a_drain_name_the_paths_that_a_container_leaves_behind() {
    let mounts = json!([{"type": "volume", "source": "named", "target": "/n"}, {"type": "tmpfs", "target": "/t"}]);
    let volumes = ["/srv/db:/data", "/etc/ssl:/ssl:ro", "local/conf:/conf", "/run/docker.sock:/s"];
    let config = json!({"image": "db", "volumes": volumes, "mount": mounts});
    let spec = service("db").task("Driver", json!("docker")).task("Config", config);
    let mut world = World::new(&[]);
    for name in ["a", "b"] {
        let mut info = node(name, "");
        info.drivers.insert("docker".into(), DriverHealth::Healthy);
        info.privileges.insert("docker".into(), [Privilege::HostPaths].into());
        world.join_as(info);
        world.run(&spec);
    }
    let left = "db.g[0] leaves a without what its containers wrote to \"/srv/db\" and \"named\".";
    let planned = |spec: Spec| {
        let preview = Explainer::default().preview(&world.state, &spec.build(), None, false, world.now).unwrap();
        preview.paths_left.iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    assert_eq!(planned(spec.clone().rule("${node.unique.name}", "=", "b")), [left]);
    assert!(planned(spec.memory(200)).is_empty());
    let staying = data_staying_on(&world.state, node_id("a"), false, world.now);
    assert_eq!(staying.iter().map(|(_, note)| note.to_string()).collect::<Vec<_>>(), [left]);
}
