//! Elections on slow disks, under `raft_multiplier`, and beside a server whose disk was rolled back.

use std::time::Duration;

use super::network::HostId;
use super::steps::SECOND;
use super::world::World;

fn slow_down(world: &World, id: HostId, sync: Duration) {
    world.disk(id).0.lock().sync_delay = sync;
}

/// The time from a fault of the leader until another has taken a write.
fn failover(world: &mut World, fault: fn(&mut World, HostId)) -> Duration {
    let leader = world.leader().unwrap();
    let began = world.now;
    fault(world, leader);
    world.until("another leader", |world| world.leader().is_some());
    world.submit("after", 0);
    world.now - began
}

#[test]
fn a_leader_is_elected_however_slow_the_disks_are() {
    for (seed, millis) in (0..).zip([150, 300, 600, 600, 1200, 1200, 3000, 3000]) {
        let sync = Duration::from_millis(millis);
        let mut world = World::cluster(seed, if seed % 4 == 3 { 5 } else { 3 }, 0);
        for id in world.server_ids() {
            slow_down(&world, id, sync);
        }
        let took = failover(&mut world, if seed % 2 == 0 { World::kill } else { World::cut_power });
        assert!(took < SECOND * 2 + sync * 15, "{took:?} with syncs of {sync:?}");
        let term = world.term();
        world.submit("later", 0);
        world.run_for(sync * 10);
        assert_eq!((world.term(), world.leader().is_some()), (term, true), "with syncs of {sync:?}");
    }
}

#[test]
fn a_leader_is_elected_when_only_one_of_the_disks_is_slow() {
    for seed in 0..6 {
        let mut world = World::cluster(seed, 3, 0);
        slow_down(&world, world.follower(), SECOND * 2);
        let took = failover(&mut world, World::kill);
        assert!(took < SECOND * 30, "{took:?} with seed {seed}");
    }
}

#[test]
fn a_cluster_starts_on_slow_disks() {
    let mut world = World::new(1);
    for _ in 0..3 {
        let id = world.add_server(3, 0..3);
        slow_down(&world, id, SECOND);
        world.boot(id);
    }
    world.submit("first", 0);
}

#[test]
fn raft_multiplier_lets_a_leader_pause_for_longer() {
    let mut world = World::new(1);
    for _ in 0..3 {
        let id = world.add_server(3, 0..3);
        world.config(id).raft_multiplier = 5;
        world.boot(id);
    }
    world.submit("first", 0);
    let (leader, term) = (world.leader().unwrap(), world.term());
    world.host(leader).paused = true;
    world.run_for(SECOND * 3);
    world.host(leader).paused = false;
    world.submit("second", 0);
    assert_eq!((world.leader(), world.term()), (Some(leader), term));
    let took = failover(&mut world, World::kill);
    assert!((SECOND * 2..SECOND * 8).contains(&took), "{took:?}");
}

#[test]
fn a_write_outlives_a_rollback_and_its_leader_if_a_third_server_has_it() {
    let mut world = World::cluster(1, 3, 0);
    let follower = world.follower();
    let older = world.disk(follower).0.lock().files.clone();
    world.submit("since", 0);
    world.run_for(SECOND);
    let leader = world.leader().unwrap();
    world.kill(follower);
    world.kill(leader);
    world.disk(follower).0.lock().files = older;
    world.boot(follower);
    world.submit("after", 0);
    assert!(world.has_job("since"));
}
