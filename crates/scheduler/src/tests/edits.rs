//! Edits of services, which apply in place.

use drover_model::alloc::progress::Progress;
use drover_model::alloc::service::{CheckState, Health, Registration};
use serde_json::json;

use super::fixtures::{Spec, key, service};
use super::world::World;

fn web(tag: &str, path: &str) -> Spec {
    let check = json!({"Type": "http", "Path": path, "Interval": 30_000_000_000_u64, "Timeout": 2_000_000_000});
    let block = json!({"Name": "web", "Provider": "nomad", "PortLabel": "80", "Tags": [tag], "Checks": [check]});
    service("web").count(3).group("Services", json!([block]))
}

impl World {
    fn serving() -> Self {
        let mut world = World::new(&["a"]);
        world.run(&web("blue", "/"));
        for index in 0..3 {
            world.probe(index, Health::Passing);
        }
        world.wait(600);
        world
    }

    fn probe(&mut self, index: usize, health: Health) {
        let alloc = &self.live("web")[index];
        let checks = vec![CheckState { health, ..CheckState::default() }];
        let services = vec![Registration { id: alloc.id.to_string(), checks, ..Registration::default() }];
        self.report(alloc, Progress { services, ..alloc.progress.clone() });
    }

    fn edited(&self) -> Vec<bool> {
        self.live("web").iter().map(|alloc| alloc.revision == self.record("web").current.revision()).collect()
    }
}

#[test]
fn a_plain_tag_reaches_every_alloc_at_once_and_one_to_fill_in_rolls() {
    let mut world = World::serving();
    world.submit(&web("green", "/"));
    assert_eq!(world.edited(), [true; 3]);
    world.submit(&web("${meta.rack}", "/"));
    world.wait(31);
    assert_eq!(world.edited(), [true, false, false]);
    world.wait(2);
    assert_eq!(world.edited(), [true, true, false]);
    world.wait(32);
    assert_eq!(world.edited(), [true; 3]);
}

#[test]
fn a_bad_check_takes_one_alloc_out_of_discovery_which_gets_the_fix_at_once() {
    let mut world = World::serving();
    world.submit(&web("blue", "/typo"));
    world.wait(30);
    world.probe(0, Health::Failing);
    world.wait(3600);
    assert_eq!(world.edited(), [true, false, false]);
    world.submit(&web("green", "/typo"));
    assert_eq!(world.edited(), [true, false, false]);
    world.submit(&web("blue", "/mended"));
    assert_eq!(world.edited(), [true, false, false]);
    world.probe(0, Health::Passing);
    world.wait(600);
    assert_eq!(world.edited(), [true; 3]);
}

#[test]
fn an_added_service_rolls_only_if_its_check_can_restart_the_task() {
    for (limit, edited) in [(0, [true; 3]), (2, [true, false, false])] {
        let mut world = World::serving();
        let spec = web("blue", "/");
        let mut added = spec.0["TaskGroups"][0]["Services"].clone();
        added[0]["CheckRestart"] = json!({"Limit": limit});
        world.submit(&spec.task("Services", added));
        assert_eq!(world.edited(), edited);
    }
}

#[test]
fn an_unregistered_service_is_something_to_do_and_a_failing_check_is_not() {
    let mut world = World::serving();
    let why = |world: &World| crate::Explainer::default().explain(&world.state, &key("web"), None, world.now);
    world.probe(0, Health::Failing);
    assert!(why(&world).is_healthy());

    let alloc = &world.live("web")[1];
    let services = vec![Registration { error: Some("Consul refuses it".into()), ..Registration::default() }];
    world.report(alloc, Progress { services, ..alloc.progress.clone() });
    assert!(why(&world).all_running() && !why(&world).is_healthy(), "{}", why(&world));
}
