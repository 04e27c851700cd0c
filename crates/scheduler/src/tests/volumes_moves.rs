//! The stages of a volume's move, as the scheduler and a drain see them. The tests stand in for the mover.

use drover_model::MoveId;
use drover_model::node::drain::{DrainDeadline, DrainSpec, DrainStage};
use drover_model::plan::MoveOrder;
use drover_model::volume::{VolumeMove, VolumeStatus};
use drover_state::{Command, DrainAction, VolumeCommand};
use serde_json::json;

use super::fixtures::node_id;
use super::volumes::{database, node_with};
use super::world::World;
use crate::{Explainer, Unfit};

const MOVING: DrainSpec = DrainSpec { deadline: DrainDeadline::Never, ignore_system: false, move_volumes: true };

impl World {
    fn active_moves(&self) -> Vec<VolumeMove> {
        self.state
            .volume_moves()
            .filter(|volume_move| volume_move.is_active())
            .map(|volume_move| VolumeMove::clone(volume_move))
            .collect()
    }

    fn mover(&mut self, command: VolumeCommand) {
        self.command(&Command::Volume(command));
        self.sync_nodes();
    }
}

#[test]
fn a_drain_moves_a_volume_and_its_writer_starts_only_on_the_moved_data() {
    let mut world = World::with_data_on_a(&database(), None);
    world.order("a", DrainAction::Start(MOVING));
    let [moving] = &world.active_moves()[..] else { panic!("no one move") };
    assert_eq!((moving.to, world.nodes_of("db")), (node_id("b"), "a".into()));

    world.mover(VolumeCommand::BeginCopy(moving.id));
    world.new_leader();
    assert_eq!((world.nodes_of("db"), world.stage("a")), (String::new(), DrainStage::Work));
    world.assert_why_has("db", &["which is being moved to b"]);

    world.mover(VolumeCommand::CompleteMove(moving.id));
    assert_eq!((world.nodes_of("db"), world.stage("a")), ("b".into(), DrainStage::Complete));
    assert_eq!(world.state.volume(moving.volumes[0].0).unwrap().status, VolumeStatus::Stale);

    world.set_eligible("a", true);
    world.set_eligible("b", false);
    world.purge("db");
    world.run(&database());
    assert_eq!(world.nodes_of("db"), "", "nothing is placed on the old copy");
}

#[test]
fn a_drain_tries_another_node_after_a_failed_move_and_none_after_a_canceled_one() {
    let mut world = World::with_data_on_a(&database(), None);
    world.join_as(node_with("c", &["data"], None));
    world.order("a", DrainAction::Start(MOVING));
    let first = world.active_moves().remove(0);
    world.mover(VolumeCommand::BeginCopy(first.id));
    world.mover(VolumeCommand::FailMove(first.id, "the disk is full".into()));
    let second = world.active_moves().remove(0);
    assert_eq!((first.to, second.to, world.stage("a")), (node_id("b"), node_id("c"), DrainStage::Work));
    world.join_as(node_with("d", &["data"], None));
    world.mover(VolumeCommand::CancelMove(second.id));
    assert_eq!(world.active_moves(), []);
}

#[test]
fn a_drain_moves_a_groups_volumes_one_at_a_time_and_all_of_one_allocations_together() {
    let volumes = json!({"v": {"Source": "data", "PerAlloc": true}, "w": {"Source": "log", "PerAlloc": true}});
    let mut world = World::new(&[]);
    world.join_as(node_with("a", &["data[0]", "data[1]", "log[0]", "log[1]"], None));
    world.run(&database().group("Volumes", volumes).count(2));
    world.wait(20);
    world.order("a", DrainAction::Start(MOVING));
    assert_eq!(world.active_moves(), []);
    world.join("b");
    let [first] = &world.active_moves()[..] else { panic!("no one move") };
    assert_eq!(first.volumes.len(), 2);
    world.mover(VolumeCommand::BeginCopy(first.id));
    assert_eq!((world.active_moves().len(), world.nodes_of("db")), (1, "a".into()));
}

#[test]
fn a_volume_does_not_move_to_where_its_work_could_not_run() {
    let mut world = World::with_data_on_a(&database().memory(600).rule("${node.unique.name}", "!=", "c"), None);
    world.join("c");
    world.run(&super::fixtures::service("filler").memory(600).rule("${node.unique.name}", "=", "b"));
    let volume = world.only("db").volumes[0].volume;
    let check = |node| {
        let order = MoveOrder { id: MoveId::default(), volume, to: node_id(node) };
        Explainer::default().check_move(&world.state, order, world.now)
    };
    assert_eq!(check("b"), Err(Unfit::Capacity));
    assert!(matches!(check("c"), Err(Unfit::Rule(_))));
}
