//! Allocations that wait for the inputs of their templates, or for their turn to restart.

use drover_model::alloc::input_wait::{InputWait, UnusedResources};
use drover_model::alloc::progress::Progress;
use drover_model::{Mhz, Mib};

use super::fixtures::{batch, service};
use super::world::World;

impl World {
    fn report_input_wait(&mut self, job: &str, number: u32, ready: bool, frees: UnusedResources) {
        let input_wait = InputWait { number, tasks: Vec::new(), ready, unused: frees };
        self.report(&self.only(job), Progress { input_wait: Some(Box::new(input_wait)), ..Progress::default() });
    }

    fn held(&self, jobs: [&str; 3]) -> [u64; 3] {
        jobs.map(|job| self.live(job).iter().map(|alloc| alloc.resources.memory.0).sum())
    }
}

#[test]
fn parked_allocs_hold_no_resources_and_get_them_back_oldest_first_whoever_reports_first() {
    let mut world = World::new(&["a"]);
    let jobs = ["old", "young", "healthy"];
    for job in jobs {
        world.submit(&batch(job).memory(600));
    }
    world.report_input_wait("old", 1, false, UnusedResources::All);
    world.report_input_wait("young", 1, false, UnusedResources::All);
    assert_eq!(world.held(jobs), [0, 0, 600]);
    world.exit_all("healthy", 0);
    world.report_input_wait("young", 1, true, UnusedResources::All);
    world.report_input_wait("old", 1, true, UnusedResources::All);
    world.wait(1);
    assert_eq!(world.held(jobs), [600, 0, 0]);
    world.report_input_wait("old", 1, true, UnusedResources::All);
    assert!(!world.only("old").is_parked(), "a report that crossed the resumption parked it again");
    world.new_leader();
    world.exit_all("old", 0);
    assert_eq!(world.held(jobs), [0, 600, 0]);
}

#[test]
fn a_parked_alloc_whose_resources_are_taken_moves_unless_it_has_started() {
    let part = UnusedResources::Part { cpu: Mhz(0), memory: Mib(500) };
    for (frees, node_name) in [(UnusedResources::All, "b"), (part, "a")] {
        let mut world = World::new(&["a"]);
        world.submit(&service("waiter").memory(600));
        world.report_input_wait("waiter", 1, false, frees);
        world.submit(&service("other").memory(800));
        world.join("b");
        world.report_input_wait("waiter", 1, true, frees);
        world.wait(1);
        assert_eq!((&*world.nodes_of("waiter"), world.only("waiter").is_parked()), (node_name, node_name == "a"));
        world.stop("other");
        assert_eq!(world.only("waiter").resources.memory, Mib(600));
    }
}

#[test]
fn cores_are_given_up_and_others_given_back() {
    let pinned = |name| service(name).task("Resources", serde_json::json!({"Cores": 1, "MemoryMB": 10}));
    let mut world = World::new(&["a"]);
    world.submit(&pinned("waiter"));
    let before = world.only("waiter").resources.clone();
    world.report_input_wait("waiter", 1, false, UnusedResources::All);
    world.submit(&pinned("other"));
    world.report_input_wait("waiter", 1, true, UnusedResources::All);
    world.wait(1);
    let after = world.only("waiter").resources.clone();
    assert_eq!((&world.only("other").resources.cores, after.cpu, after.cores.len()), (&before.cores, before.cpu, 1));
    assert_ne!(after.cores, before.cores);
}

#[test]
fn a_bad_file_spreads_no_further_when_its_first_alloc_fails_and_is_placed_again() {
    let mut world = World::new(&["a"]);
    world.run(&service("web").count(3));
    world.wait(10);
    let allocs = world.live("web");
    for alloc in &allocs {
        world.report(alloc, Progress { restart_turn: Some(1), ..alloc.progress.clone() });
    }
    let turns = |world: &World| [1, 2].map(|index| world.state.alloc(allocs[index].id).unwrap().restart_turn);
    for _ in 0..2 {
        world.exit(&world.live("web")[0], 1);
        world.wait(120);
        world.sync_nodes();
        assert_eq!(turns(&world), [0, 0]);
    }
    world.wait(10);
    assert_eq!(turns(&world).iter().sum::<u32>(), 1, "it goes on once the copy is healthy");
}

#[test]
fn a_bad_file_takes_down_one_alloc_which_gets_the_fix_at_once() {
    let mut world = World::new(&["a"]);
    world.run(&service("web").count(3));
    let turns = |world: &World| world.live("web").iter().map(|alloc| alloc.restart_turn).collect::<Vec<_>>();
    let allocs = world.live("web");
    for alloc in &allocs {
        world.report(alloc, Progress { restart_turn: Some(1), ..alloc.progress.clone() });
    }
    world.report(&allocs[0], Progress::default());
    world.wait(600);
    assert_eq!(turns(&world), [1, 0, 0]);
    world.report(&allocs[0], Progress { restart_turn: Some(2), ..Progress::default() });
    assert_eq!(turns(&world), [2, 0, 0]);
    world.sync_nodes();
    world.wait(600);
    assert_eq!(turns(&world), [2, 1, 0]);
}
