//! No running allocation is stopped until its replacement's node has its images.

use drover_model::node::drain::{DrainDeadline, DrainSpec};
use drover_model::prefetch::PrefetchStatus;
use drover_state::{Command, DrainAction, DrainCommand, PrefetchReport};
use serde_json::json;

use super::fixtures::{Spec, key, node, node_id, service};
use super::world::World;

fn web(count: u32, image: &str) -> Spec {
    let spec = service("web").count(count).group("Update", json!({"AutoRevert": true}));
    spec.task("Driver", json!("docker")).task("Config", json!({"image": image}))
}

/// A cluster in which version 0 of `spec` is stable.
fn stable(nodes: &[&str], spec: &Spec) -> World {
    let mut world = World::new(&[]);
    for name in nodes {
        let mut info = node(name, "");
        info.drivers.insert("docker".into(), drover_model::node::DriverHealth::Healthy);
        world.join_as(info);
    }
    world.run(spec);
    world.wait(10);
    world.take_actions();
    world
}

impl World {
    /// The nodes that are being asked for images, as in `a b`.
    fn prefetching(&self) -> String {
        let nodes = self.record("web").backlog.prefetches.iter().map(|prefetch| self.state.node(prefetch.node));
        nodes.map(|node| node.unwrap().info.name.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// Answers the first prefetch.
    fn answer(&mut self, status: PrefetchStatus) {
        let prefetch = self.record("web").backlog.prefetches[0].clone();
        let (revision, node) = (prefetch.revision, prefetch.node);
        let report = PrefetchReport { job: key("web"), revision, node, allocs: vec![prefetch.alloc], status };
        self.command(&Command::Prefetched(report));
    }

    fn start_drain(&mut self, node: &str) {
        let spec = DrainSpec { deadline: DrainDeadline::Never, ignore_system: false, move_volumes: false };
        let action = DrainAction::Start(spec);
        self.command(&Command::Drain(DrainCommand { node: node_id(node), action, accessor: None, meta: [].into() }));
    }
}

#[test]
fn a_rollout_takes_each_step_only_once_the_node_has_the_image() {
    let mut world = stable(&["a", "b"], &web(2, "app:1"));
    world.submit(&web(2, "app:2"));
    assert_eq!((world.take_actions(), world.prefetching()), (vec![], "a".into()));

    for next in ["b", "a", "a"] {
        world.answer(PrefetchStatus::Failing("the registry is away".into()));
        assert_eq!(world.prefetching(), next);
    }
    world.new_leader();
    assert_eq!(world.take_actions(), [""; 0]);
    assert!(
        world
            .why("web")
            .contains("until a has the images of its replacement. The node keeps trying: the registry is away")
    );

    world.answer(PrefetchStatus::Done);
    assert_eq!(world.take_actions(), ["stop (Updated) web.g[0] on a", "place web.g[0] on a, to follow"]);
    assert_eq!(world.prefetching(), "");
}

#[test]
fn a_refused_image_fails_and_reverts_the_rollout_at_once_and_stops_nothing() {
    let mut world = stable(&["a"], &web(1, "app:1"));
    let before = world.only("web").id;
    world.submit(&web(1, "app:typo"));
    world.answer(PrefetchStatus::Refused("manifest unknown".into()));
    let failed = world.state.deployments_of_job(&key("web")).nth(1).unwrap();
    assert_eq!(failed.description(), "Failed due to an image that cannot be fetched - rolling back to job version 0");
    assert_eq!((world.only("web").id, world.record("web").current.number), (before, 2));
    assert_eq!(world.prefetching(), "");
}

#[test]
fn a_prefetch_that_never_ends_fails_the_rollout_at_its_progress_deadline() {
    let mut world = stable(&["a"], &web(1, "app:1"));
    world.submit(&web(1, "app:2"));
    world.wait(599);
    assert_eq!(world.record("web").current.number, 1);
    world.wait(1);
    assert_eq!(world.record("web").current.number, 2);
}

#[test]
fn a_drain_tries_another_node_when_one_is_refused_the_image_or_goes_down() {
    let mut world = stable(&["a", "b", "c", "d"], &web(1, "app:1"));
    world.start_drain("a");
    assert_eq!(world.prefetching(), "b");
    world.answer(PrefetchStatus::Refused("no matching manifest".into()));
    assert_eq!(world.prefetching(), "c");
    world.lose("c");
    let last = world.prefetching();
    assert!(last != "c" && world.take_actions().is_empty());
    world.answer(PrefetchStatus::Done);
    assert_eq!(world.nodes_of("web"), last);
}

#[test]
fn one_node_that_cannot_get_the_image_neither_fails_nor_holds_up_a_rollout() {
    for failure in [PrefetchStatus::Refused("unauthorized".into()), PrefetchStatus::Failing("no route".into())] {
        let mut world = stable(&["a", "b"], &web(1, "app:1"));
        world.submit(&web(1, "app:2"));
        world.answer(failure);
        world.answer(PrefetchStatus::Done);
        world.wait(10);
        assert_eq!((world.nodes_of("web"), world.record("web").current.number), ("b".into(), 1));
    }
}

#[test]
fn a_refusal_is_final_once_eight_other_nodes_have_had_it() {
    let names: Vec<_> = (0..20).map(|number| format!("n{number}")).collect();
    let mut world = stable(&Vec::from_iter(names.iter().map(String::as_str)), &web(1, "app:1"));
    world.submit(&web(1, "app:typo"));
    for _ in 0..10 {
        assert_eq!(world.record("web").current.number, 1);
        world.answer(PrefetchStatus::Refused("manifest unknown".into()));
    }
    assert_eq!(world.record("web").current.number, 2);
}

#[test]
fn a_drain_that_waits_for_an_image_says_so() {
    let mut world = stable(&["a", "b"], &web(1, "app:1"));
    world.start_drain("a");
    world.answer(PrefetchStatus::Refused("manifest unknown".into()));
    let why = world.why("web");
    assert!(
        why.contains("keeps running until another node has its images") && why.contains("manifest unknown"),
        "{why}"
    );
}
