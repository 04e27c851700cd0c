//! Particular faults, each with the outcome that is promised for it.

use std::time::Duration;

use drover_model::alloc::progress::{AllocReport, AllocStatus, Progress};
use drover_model::node::NodeStatus;
use drover_model::{EvalId, JobKey};
use drover_protocol::ClusterKey;
use drover_protocol::authority::CERTIFICATE_LIFE;
use drover_state::Command;

use super::network::HostId;
use super::steps::SECOND;
use super::world::{KEY, World};
use crate::{RECOVERY_FILE, ServerError};

#[test]
fn a_leader_that_pauses_for_half_a_second_stays_the_leader() {
    let (mut world, _) = World::serving(1, 3);
    let leader = world.leader().unwrap();
    let term = world.term();
    let leader_state = world.server(leader).unwrap().leader_state().unwrap();
    for round in 0..20 {
        world.host(leader).paused = true;
        world.run_for(SECOND / 2);
        world.host(leader).paused = false;
        let command = world.register(&format!("job-{round}"), 0);
        world.ask(leader, |server| async move { server.write(command).await }).unwrap();
        world.run_for(SECOND / 7);
    }
    assert_eq!((world.leader(), world.term(), leader_state.closed.is_cancelled()), (Some(leader), term, false));
}

#[test]
fn a_leader_whose_process_dies_is_replaced_sooner_than_one_that_falls_silent() {
    let (mut world, _) = World::serving(1, 3);
    let mut leaderless_after = |fault: fn(&mut World, HostId)| {
        let leader = world.leader().unwrap();
        let began = world.now;
        fault(&mut world, leader);
        world.until("another leader", |world| world.leader().is_some());
        let leaderless = world.now - began;
        world.boot(leader);
        world.run_for(SECOND * 3);
        leaderless
    };
    let [killed, silent] =
        [World::kill, World::cut_power].map(|fault| (0..6).map(|_| leaderless_after(fault)).sum::<Duration>() / 6);
    assert!(killed + SECOND / 5 < silent, "{killed:?} against {silent:?}");
}

#[test]
fn a_leader_that_is_stopped_hands_over_without_an_election_timeout() {
    let (mut world, _) = World::serving(2, 3);
    let leader = world.leader().unwrap();
    let began = world.now;
    world.spawn(leader, |server| async move { server.stop().await });
    world.until("another leader", |world| world.leader().is_some_and(|new| new != leader));
    assert!(world.now - began < SECOND / 2, "it took {:?}", world.now - began);
}

#[test]
fn tasks_run_on_while_every_server_is_down_and_no_node_is_blamed() {
    let (mut world, running) = World::serving(3, 3);
    for id in 0..3 {
        world.cut_power(id);
    }
    world.run_for(SECOND * 120);
    for id in 0..3 {
        world.boot(id);
    }
    world.run_for(SECOND * 40);
    world.settle();
    assert_eq!((world.running(), world.checker.saw_a_node_down), (running, false));
}

#[test]
fn a_silent_node_is_down_after_its_ttl_and_grace_and_its_stale_alloc_stops_on_return() {
    let (mut world, before) = World::serving(4, 1);
    let began = world.now;
    world.cut_power(1);
    world.until("it is down", |world| world.state().nodes(..).any(|node| node.status == NodeStatus::Down));
    // Its last heartbeat was up to a second before the fault.
    assert!((SECOND * 11..=SECOND * 13).contains(&(world.now - began)), "after {:?}", world.now - began);
    world.until("a third copy", |world| world.running().len() == 3);
    world.boot(1);
    world.settle();
    assert_eq!(world.running().intersection(&before).count(), 1);
}

#[test]
fn a_new_server_catches_up_from_a_snapshot_before_it_votes_and_a_dead_one_is_removed() {
    let (mut world, _) = World::serving(5, 3);
    world.outgrow_the_log();
    let dead = world.leader().unwrap();
    let needed = world.state().index();
    world.cut_power(dead);
    let new = world.add_server(0, 0..3);
    world.boot(new);
    let votes = |world: &World| {
        world.servers().any(|(_, server)| server.members().iter().filter(|member| member.voter).count() == 4)
    };
    world.until("it votes", votes);
    let server = world.server(new).unwrap();
    assert!(server.raft_stats().snapshot_index > 0 && server.fsm.state().index() >= needed);

    let name = format!("server-{dead}");
    world.ask_leader(|server| {
        let name = name.clone();
        async move { server.remove_server(&name).await }
    });
    world.until("three members", |world| world.servers().all(|(_, server)| server.members().len() == 3));
}

#[test]
fn a_wiped_server_that_is_cut_off_bootstraps_no_cluster_and_then_joins_as_a_new_one() {
    let (mut world, running) = World::serving(6, 3);
    let old = world.server(0).unwrap().id();
    world.wipe(0);
    world.net.change(|net| net.cuts.extend([(0, 1), (0, 2)]));
    world.boot(0);
    world.run_for(SECOND * 30);
    assert_eq!(world.server(0).unwrap().members(), []);
    world.net.change(|net| net.cuts.clear());
    world.settle();
    assert!(world.server(1).unwrap().members().iter().all(|member| member.id != old));
    assert_eq!(world.running(), running);
}

#[test]
fn a_node_is_sent_only_its_own_work_and_can_report_on_no_other() {
    let (mut world, running) = World::serving(16, 1);
    let [own, other] = [0, 1].map(|node| world.node_states().nth(node).unwrap().clone());
    assert_eq!([&own, &other].map(|node_state| node_state.lock().allocs.len()), [1, 1]);
    let alloc = other.lock().running().next().unwrap();
    own.lock()
        .foreign_reports
        .push(AllocReport { alloc, progress: Progress { status: AllocStatus::Failed, ..Progress::default() } });
    world.kill(1);
    world.boot(1);
    world.run_for(SECOND * 30);
    assert!(own.lock().foreign_reports.is_empty(), "it was not sent");
    assert_eq!((world.state().alloc(alloc).unwrap().progress.status, world.running()), (AllocStatus::Running, running));
}

#[test]
fn a_server_with_another_key_is_kept_out() {
    let (mut world, _) = World::serving(7, 3);
    let outsider = world.add_server(0, 0..3);
    world.set_key(outsider, &ClusterKey::generate());
    world.boot(outsider);
    world.run_for(SECOND * 10);
    assert_eq!(world.server(0).unwrap().members().len(), 3);
    let refusal = world.ask(outsider, |server| async move { server.join("host-0:4647").await }).unwrap_err();
    assert!(refusal.to_string().contains("the cluster key differs"), "{refusal}");
}

#[test]
fn the_cluster_key_is_rotated_one_server_at_a_time() {
    let (mut world, running) = World::serving(8, 3);
    let new = ClusterKey::generate();
    for keys in [format!("{KEY},{new}"), format!("{new},{KEY}"), new.clone()] {
        for id in 0..3 {
            world.kill(id);
            world.set_key(id, &keys);
            world.boot(id);
            world.run_for(SECOND * 3);
            world.settle();
        }
    }
    assert_eq!(world.state().cluster().unwrap().authority_key.key, new.parse::<ClusterKey>().unwrap().fingerprint());
    let old_seal = world.checker.history.values().find_map(|state| state.cluster().cloned()).unwrap();
    let old_seal = &old_seal.authority_key.bytes[..];
    for id in 0..3 {
        let files = world.disk(id).0.lock().files.clone();
        assert!(!files.values().any(|file| file.windows(old_seal.len()).any(|bytes| bytes == old_seal)));
    }
    world.wipe(0);
    world.boot(0);
    world.settle();
    assert_eq!(world.running(), running);
}

#[test]
fn nodes_refuse_a_new_cluster_keep_their_tasks_and_rejoin_once_a_backup_is_restored() {
    let (mut world, running) = World::serving(9, 3);
    let backup = world.backup();
    world.submit("later", 1);
    world.settle();
    world.wipe_servers();
    world.run_for(SECOND * 20);
    assert_eq!((world.state().nodes(..).count(), world.running().len()), (0, 3));

    world.ask_leader(|server| {
        let backup = backup.clone();
        async move { server.restore_snapshot(server.open_snapshot(backup)?.1).await }
    });
    world.settle();
    assert_eq!((world.running(), world.has_job("later")), (running, false));
}

#[test]
fn a_backup_is_refused_whole_without_its_key() {
    let (mut world, _) = World::serving(10, 1);
    let backup = world.backup();
    world.set_key(0, &ClusterKey::generate());
    world.wipe_servers();
    let before = world.state();
    let refusal = world
        .ask(0, |server| async move { server.restore_snapshot(server.open_snapshot(backup)?.1).await })
        .unwrap_err();
    assert!(refusal.to_string().contains(&KEY.parse::<ClusterKey>().unwrap().fingerprint().short()), "{refusal}");
    assert!(world.state() == before);
}

#[test]
fn one_survivor_brings_a_cluster_back_from_a_lost_quorum() {
    let (mut world, running) = World::serving(11, 3);
    world.submit("last", 0);
    let survivor = world.leader().unwrap();
    world.cut_power(survivor);
    for id in (0..3).filter(|&id| id != survivor) {
        world.wipe(id);
    }
    world.disk(survivor).0.lock().files.insert(RECOVERY_FILE, Vec::new());
    for id in 0..3 {
        world.boot(id);
    }
    world.settle();
    assert_eq!((world.running(), world.has_job("last")), (running, true));
    assert!(!world.disk(survivor).0.lock().files.contains_key(RECOVERY_FILE));
}

#[test]
fn nodes_never_go_back_to_the_servers_that_a_recovery_left_behind() {
    let (mut world, _) = World::serving(17, 3);
    for id in 0..3 {
        world.cut_power(id);
    }
    world.disk(0).0.lock().files.insert(RECOVERY_FILE, Vec::new());
    world.boot(0);
    world.submit("since", 1);
    world.until("it runs", |world| world.running().len() == 3);
    let running = world.running();
    world.run_for(SECOND);
    world.kill(0);
    world.checker = super::checker::Checker::default();
    for id in 1..3 {
        world.boot(id);
    }
    world.until("the old pair gives them up", |world| {
        world.state().nodes(..).any(|node| node.status == NodeStatus::Down)
    });
    assert_eq!(world.running(), running);
}

#[test]
fn recovery_is_refused_where_it_would_split_a_cluster() {
    let (mut world, _) = World::serving(18, 3);
    let follower = world.follower();
    let empty = world.add_server(3, 0..3);
    world.kill(follower);
    for (id, message) in [(follower, "the cluster has a leader"), (empty, "has no log")] {
        world.disk(id).0.lock().files.insert(RECOVERY_FILE, Vec::new());
        world.expect_fatal(id, message);
    }
}

#[test]
fn the_wiped_first_server_of_a_cluster_that_has_grown_bootstraps_no_other() {
    let (mut world, running) = World::serving(19, 1);
    for _ in 0..2 {
        let new = world.add_server(0, 0..1);
        world.boot(new);
    }
    world.settle();
    world.wipe(0);
    world.boot(0);
    world.settle();
    assert_eq!(world.running(), running);
}

#[test]
fn a_new_server_whose_disk_fills_before_it_has_joined_waits_for_space() {
    let (mut world, _) = World::serving(25, 1);
    let new = world.add_server(0, 0..1);
    world.net.change(|net| net.cuts.extend([(new, 0)]));
    world.boot(new);
    world.run_for(SECOND);
    world.disk(new).0.lock().free = Some(0);
    world.net.change(|net| net.cuts.clear());
    world.run_for(SECOND * 10);
    world.disk(new).0.lock().free = None;
    world.settle();
}

#[test]
fn a_copy_of_a_running_servers_directory_is_refused() {
    let (mut world, _) = World::serving(20, 3);
    let copy = world.copy_server(world.follower());
    world.expect_fatal(copy, "is a copy of");
}

#[test]
fn servers_that_have_all_moved_find_each_other() {
    let (mut world, _) = World::serving(21, 3);
    for id in 0..3 {
        world.kill(id);
    }
    let moved = [0, 1, 2].map(|id| world.copy_server(id));
    for id in moved {
        world.config(id).join = moved.map(super::network::address).into();
        world.boot(id);
    }
    world.submit("moved", 0);
    let is_listed = |server: &crate::Server| {
        server.members().iter().all(|status| status.member.address >= super::network::address(moved[0]))
    };
    world.until("the membership is put right", |world| world.servers().all(|(_, server)| is_listed(&server)));
}

#[test]
fn a_follower_that_is_rolled_back_to_an_older_disk_catches_up() {
    let (mut world, _) = World::serving(22, 3);
    let follower = world.follower();
    let older = world.disk(follower).0.lock().files.clone();
    world.submit("since", 1);
    world.settle();
    world.kill(follower);
    world.disk(follower).0.lock().files = older;
    world.boot(follower);
    world.settle();
}

#[test]
fn a_damaged_snapshot_is_never_sent() {
    let (mut world, _) = World::serving(23, 3);
    world.outgrow_the_log();
    world.run_for(SECOND * 3);
    let leader = world.leader().unwrap();
    let new = world.add_server(0, 0..3);
    world.disk(leader).0.lock().files.get_mut("snapshot").unwrap()[500] ^= 1;
    world.boot(new);
    world.settle();
}

#[test]
fn a_leader_with_a_full_disk_steps_down_and_writes_are_refused_only_when_no_quorum_has_space() {
    let (mut world, _) = World::serving(24, 3);
    for round in 0..2 {
        let leader = world.leader().unwrap();
        world.disk(leader).0.lock().free = Some(0);
        world.submit(&format!("job-{round}"), 0);
        world.until("another leader", |world| world.leader().is_some_and(|new| new != leader));
    }
    world.run_for(SECOND);
    let command = world.register("refused", 0);
    let answer = world.ask(world.leader().unwrap(), |server| async move { server.write(command).await });
    assert!(matches!(answer, Err(ServerError::DiskFull)));
}

#[test]
fn certificates_are_renewed_without_a_restart_and_an_expired_client_gets_back_in_until_it_is_purged() {
    let (mut world, _) = World::serving(12, 1);
    let renew_at =
        |world: &World| world.node_states().next().unwrap().lock().membership.as_ref().unwrap().issued.renew_at;
    world.kill(2);
    for _ in 0..3 {
        let due = renew_at(&world);
        world.skip(CERTIFICATE_LIFE * 3 / 5);
        world.until("a new certificate", |world| renew_at(world) > due);
    }
    let ready = |world: &World| world.state().nodes(..).filter(|node| node.status == NodeStatus::Ready).count();
    world.until("the absent node is down", |world| ready(world) == 1);
    world.boot(2);
    world.settle();

    let node = world.state().allocs(..).find(|alloc| alloc.is_live()).unwrap().node;
    world.write(&Command::PurgeNode(node));
    world.run_for(SECOND * 20);
    assert_eq!((ready(&world), world.running().len()), (1, 2), "a purged node stays out, and stops its work");
}

#[test]
fn a_full_disk_refuses_writes_clearly_and_recovers() {
    let (mut world, running) = World::serving(13, 1);
    world.disk(0).0.lock().free = Some(0);
    world.submit("finished-from-the-reserve", 0);
    let command = world.register("refused", 0);
    assert!(matches!(world.ask(0, |server| async move { server.write(command).await }), Err(ServerError::DiskFull)));
    assert!(world.ask(0, |server| async move { server.read().await }).is_ok());

    world.disk(0).0.lock().free = None;
    world.until("room again", |world| !world.server(0).unwrap().raft_stats().disk_full);
    world.submit("accepted", 0);
    world.cut_power(0);
    world.boot(0);
    world.settle();
    assert_eq!(
        ["finished-from-the-reserve", "refused", "accepted"].map(|name| world.has_job(name)),
        [true, false, true]
    );
    assert_eq!(world.running(), running);
}

#[test]
fn a_server_stops_rather_than_serve_a_damaged_or_partial_directory() {
    type Damage = fn(&mut std::collections::BTreeMap<&'static str, Vec<u8>>);
    let damages: [(Damage, &str); 7] = [
        (|files| files.get_mut("log").unwrap().iter_mut().rev().take(2000).for_each(|byte| *byte = 0), "is damaged"),
        (|files| files.get_mut("log").unwrap()[40] ^= 1, "\"log\" is damaged at byte 12"),
        (|files| files.get_mut("log").unwrap()[8] = u8::MAX, "run a newer drover"),
        (|files| files.get_mut("snapshot").unwrap()[500] ^= 1, "\"snapshot\" cannot be read"),
        (|files| drop(files.remove("log")), "\"log\" is missing"),
        (|files| drop(files.remove("identity")), "\"identity\" is missing"),
        (|files| drop(files.remove("snapshot")), "\"snapshot\" is missing"),
    ];
    let (mut world, _) = World::serving(14, 1);
    world.outgrow_the_log();
    world.run_for(SECOND * 2);
    world.kill(0);
    let whole = world.disk(0).0.lock().files.clone();
    for (damage, message) in damages {
        world.disk(0).0.lock().files = whole.clone();
        damage(&mut world.disk(0).0.lock().files);
        world.expect_fatal(0, message);
    }
}

#[test]
fn state_and_disk_stay_bounded_as_work_comes_and_goes() {
    let (mut world, _) = World::serving(15, 1);
    for round in 0..100 {
        world.submit("churn", 3);
        world.settle();
        let eval = EvalId::from_bits(world.random.u128(..));
        world.write(&Command::StopJob {
            job: JobKey::new("default", "churn"),
            purge: round % 2 == 1,
            skip_delays: false,
            eval,
        });
        world.run_for(SECOND);
        let bytes: usize = world.disk(0).0.lock().files.values().map(Vec::len).sum();
        assert!(bytes < 300 << 10, "{bytes} bytes on disk after {round} rounds");
    }
    world.settle();
    world.ask_leader(|server| async move { server.collect_garbage().await });
    let state = world.state();
    assert_eq!((state.jobs().count(), state.allocs(..).count(), state.evals(..).count()), (1, 2, 0));
}
