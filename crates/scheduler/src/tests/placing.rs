//! Where new allocations go.

use std::collections::BTreeSet;

use drover_model::node::NodePool;
use drover_model::plan::Algorithm;
use drover_model::{Index, Mhz, Mib};
use drover_state::{Command, JobStatus};
use serde_json::json;

use super::fixtures::{address, job, node, node_id, service};
use super::volumes::node_with;
use super::world::World;
use crate::ids::SeededIds;
use crate::{NoNodeForVolume, VolumeConstraints, admit};

const RACKS: [&str; 3] = ["a rack=r1", "b rack=r1", "c rack=r2"];

#[test]
fn allocs_go_to_different_nodes_while_they_can_and_jobs_pack_tightly() {
    let mut world = World::new(&["a", "b", "c big=yes", "d"]);
    world.run(&service("first").on("big", "yes").memory(500));
    world.run(&service("second").count(2));
    world.run(&service("third").count(6));
    assert_eq!([world.nodes_of("second"), world.nodes_of("third")], ["a c", "a a b c c d"]);
}

#[test]
fn a_job_that_an_older_node_would_misread_waits_for_an_upgraded_one() {
    let mut world = World::new(&[]);
    let mut old = node("old", "");
    old.attributes.insert(drover_model::FORMAT_ATTRIBUTE.into(), "2".into());
    world.join_as(old);
    world.run(&service("plain"));
    let with_identity = json!([{"Name": "s", "Provider": "nomad", "Identity": {"Audience": ["consul.io"]}}]);
    world.run(&service("careful").group("Services", with_identity));
    assert_eq!([world.nodes_of("plain"), world.nodes_of("careful")], ["old", ""]);
    assert!(world.why("careful").contains("upgraded"), "{}", world.why("careful"));
    world.join("old");
    assert_eq!(world.nodes_of("careful"), "old");
    assert!(!world.why("careful").contains("upgraded"), "{}", world.why("careful"));
}

#[test]
fn the_allocs_of_a_large_job_have_short_ids_of_their_own() {
    let mut world = World::new(&RACKS);
    world.run(&service("many").count(100).memory(10));
    assert_eq!(world.live("many").iter().map(|alloc| alloc.id.short()).collect::<BTreeSet<_>>().len(), 100);
}

#[test]
fn the_spread_algorithm_fills_the_emptiest_node_first() {
    let mut world = World::new(&["a", "b"]);
    world.configure(|config| config.algorithm = Algorithm::Spread);
    world.run(&service("first"));
    world.run(&service("second"));
    assert_eq!([world.nodes_of("first"), world.nodes_of("second")], ["a", "b"]);
}

#[test]
fn pools_datacenters_drivers_and_eligibility_all_gate_a_node() {
    let mut world = World::new(&["idle"]);
    world.command(&Command::SetEligibility { node: node_id("idle"), eligible: false });
    world.command(&Command::PutPool(NodePool { name: "gpu".into(), ..NodePool::default() }));
    let [mut pooled, mut far, mut bare] = ["pooled", "far", "bare"].map(|name| node(name, ""));
    pooled.pool = "gpu".into();
    far.datacenter = "west".into();
    bare.drivers.clear();
    for info in [pooled, far, bare, node("plain", "")] {
        world.join_as(info);
    }

    world.run(&job("near", "system").set("Datacenters", json!(["dc*"])));
    world.run(&job("trainer", "system").set("NodePool", json!("gpu")));
    world.run(&job("every", "system").set("NodePool", json!("all")));
    assert_eq!(["near", "trainer", "every"].map(|job| world.nodes_of(job)), ["plain", "pooled", "far plain pooled"]);
    assert_eq!(world.queued("every"), 0);
}

#[test]
fn a_system_job_that_matches_no_node_waits_for_one() {
    let mut world = World::new(&["a rank=pet", "b role=api"]);
    world.run(&job("agent", "system").on("role", "api").on("rank", "pet"));
    assert_eq!((world.queued("agent"), world.record("agent").status()), (1, JobStatus::Pending));
    world.join("c rank=pet role=api");
    assert_eq!((world.nodes_of("agent"), world.queued("agent")), ("c".into(), 0));
}

#[test]
fn distinct_rules_count_the_group_or_the_whole_job_as_they_are_written() {
    let mut world = World::new(&RACKS);
    let distinct = json!([{"Operand": "distinct_hosts", "RTarget": "true"}]);
    world.run(&service("own").count(2).group("Constraints", distinct.clone()).clone_group("h"));
    world.run(&service("all").count(2).set("Constraints", distinct).clone_group("h"));
    world.run(&service("racks").count(3).rule("${meta.rack}", "distinct_property", ""));
    assert_eq!(["own", "all", "racks"].map(|job| world.nodes_of(job)), ["a a b b", "a b c", "a c"]);
    world.join("d");
    assert_eq!(["all", "racks"].map(|job| world.queued(job)), [0, 1], "a node with no rack takes no copy of racks");
}

#[test]
fn a_spread_is_exactly_even_or_follows_its_targets() {
    let mut world = World::new(&[&RACKS[..], &["d rack=r3", "e"]].concat());
    let spread = |targets| json!([{"Attribute": "${meta.rack}", "SpreadTarget": targets}]);
    let small = |name| service(name).memory(10);
    world.run(&small("even").count(6).set("Spreads", spread(json!([]))));
    world.run(
        &small("aimed")
            .count(8)
            .set("Spreads", spread(json!([{"Value": "r1", "Percent": 25}, {"Value": "r2", "Percent": 75}]))),
    );
    world.run(&small("half").count(6).set("Spreads", spread(json!([{"Value": "r3", "Percent": 50}]))));
    assert_eq!(
        ["even", "aimed", "half"].map(|job| world.nodes_of(job)),
        ["a b c c d d", "a b c c c c c c", "a b c d d d"]
    );
}

#[test]
fn shares_that_are_not_whole_allocs_are_rounded_to_the_nearest() {
    for (count, percents, nodes_of) in [
        (1, [1, 99, 0], "b"),
        (1, [30, 30, 40], "c"),
        (3, [10, 90, 0], "b b b"),
        (3, [5, 5, 90], "c c c"),
        (5, [25, 60, 15], "a b b b c"),
    ] {
        let mut world = World::new(&["a rack=0", "b rack=1", "c rack=2"]);
        let targets = [0, 1, 2].map(|rack| json!({"Value": rack.to_string(), "Percent": percents[rack]}));
        let spread = json!([{"Attribute": "${meta.rack}", "SpreadTarget": targets}]);
        world.run(&service("web").count(count).set("Spreads", spread));
        assert_eq!(world.nodes_of("web"), nodes_of, "{count} copies over {percents:?}");
    }
}

#[test]
fn two_spreads_are_both_kept() {
    let mut world = World::new(&["a zone=x rack=1", "b zone=x rack=2", "c zone=y rack=1", "d zone=y rack=2"]);
    world.run(
        &service("web").count(12).set("Spreads", json!([{"Attribute": "${meta.zone}"}, {"Attribute": "${meta.rack}"}])),
    );
    assert_eq!(world.nodes_of("web"), "a a a b b b c c c d d d");
}

#[test]
fn an_affinity_prefers_but_does_not_require() {
    let mut world = World::new(&["a disk=hdd", "b disk=ssd"]);
    let affinity = |weight: i32| json!([{"LTarget": "${meta.disk}", "RTarget": "ssd", "Weight": weight}]);
    world.run(&service("fast").count(3).memory(400).set("Affinities", affinity(50)));
    world.run(&service("slow").count(2).set("Affinities", affinity(-50)));
    assert_eq!([world.nodes_of("fast"), world.nodes_of("slow")], ["a b b", "a a"]);
}

#[test]
fn reserved_resources_and_cores_are_not_given_out() {
    let mut info = node("a", "");
    info.reserved.memory = Mib(300);
    info.reserved.cores = [0].into();
    let mut world = World::new(&[]);
    world.join_as(info);
    world.run(&service("pinned").count(2).task("Resources", json!({"Cores": 2, "MemoryMB": 100})));
    let resources = world.only("pinned").resources.clone();
    assert_eq!((resources.cores, resources.cpu), (vec![1, 2], Mhz(2000)));
    world.run(&service("hungry").count(3).memory(300));
    assert_eq!([world.queued("pinned"), world.queued("hungry")], [1, 1]);
}

#[test]
fn ports_are_given_once_on_their_own_network_and_never_from_the_reserve() {
    let mut info = node("a", "net=public");
    info.capacity.dynamic_ports = 20_000..=20_003;
    info.reserved.ports = vec![20_001..=20_001, 22..=22];
    info.capacity.addresses.push(address("public", 2));
    let mut world = World::new(&[]);
    world.join_as(info);
    world.run(&service("ssh").port(22));
    world.run(&service("fixed").count(2).port(20_000));
    world.run(&service("drawn").count(3).port(0));
    let public = json!([{"ReservedPorts": [{"Label": "http", "Value": 20_000, "HostNetwork": "${meta.net}"}]}]);
    world.run(&service("public").group("Networks", public));
    let shared = json!([{"ReservedPorts": [{"Label": "shared", "Value": 53, "IgnoreCollision": true}]}]);
    world.run(&service("dns").count(2).group("Networks", shared));

    assert_eq!(["ssh", "fixed", "drawn", "public", "dns"].map(|job| world.queued(job)), [1, 1, 1, 0, 0]);
    let drawn: BTreeSet<_> = world.live("drawn").iter().map(|alloc| alloc.resources.ports[0].number).collect();
    assert_eq!(drawn, [20_002, 20_003].into());
    assert_eq!(world.only("public").resources.ports[0].ip.to_string(), "10.0.0.2");
}

#[test]
fn preemption_needs_enabling_and_a_margin_and_stops_no_more_than_it_must() {
    let mut world = World::new(&["a"]);
    world.run(&service("big").memory(500).priority(20));
    world.run(&service("small").count(2).memory(200).priority(20));
    world.run(&service("peer").memory(300).priority(29));
    world.run(&service("urgent").memory(300).priority(80));
    assert_eq!(world.queued("urgent"), 1);
    world.take_actions();

    world.configure(|config| config.preemption.service = true);
    assert_eq!(world.take_actions(), ["stop (Preempted) small.g[1] on a", "place urgent.g[0] on a"]);
    world.stop("peer");
    world.stop("urgent");
    assert_eq!(world.nodes_of("small"), "a a");
}

#[test]
fn a_system_job_preempts_by_default_and_its_victim_goes_elsewhere() {
    let mut world = World::new(&["a edge=yes", "b"]);
    world.run(&service("filler").memory(1000).priority(10));
    world.take_actions();
    world.submit(&job("agent", "system").on("edge", "yes"));
    assert_eq!(
        world.take_actions(),
        ["stop (Preempted) filler.g[0] on a", "place agent.g[0] on a", "place filler.g[0] on b, to follow"]
    );
}

#[test]
fn a_peer_is_as_safe_from_preemption_as_the_work_that_runs_beside_it() {
    let mut world = World::new(&["a"]);
    world.configure(|config| config.preemption.service = true);
    world.run(&service("db").memory(500).priority(20));
    world.run(&service("vital").beside("db").priority(80));
    world.run(&service("web").memory(600));
    assert_eq!(["db", "web"].map(|job| world.nodes_of(job)), ["a", ""]);
    world.stop("vital");
    assert_eq!(["db", "web"].map(|job| world.nodes_of(job)), ["", "a"]);
}

#[test]
fn a_reservation_for_jobs_beside_another_never_blocks_that_job() {
    let mut world = World::new(&["a"]);
    world.run(&service("exporter").memory(400).beside("web"));
    world.run(&service("web").memory(400).clone_group("h"));
    assert_eq!(["web", "exporter"].map(|job| world.nodes_of(job)), ["a a", ""]);
}

#[test]
fn away_from_keeps_both_jobs_apart_whichever_comes_first() {
    let mut world = World::new(&["a", "b"]);
    world.run(&service("quiet").rule("", "away_from", "noisy-*"));
    world.run(&service("noisy-1").count(2));
    world.run(&service("shy").count(2).rule("", "away_from", "noisy-1"));
    assert_eq!(["quiet", "noisy-1", "shy"].map(|job| world.nodes_of(job)), ["a", "b b", "a a"]);
    world.run(&service("hermit").rule("", "away_from", "*"));
    world.stop("noisy-1");
    assert_eq!(world.nodes_of("hermit"), "", "its rival has not exited yet");
    world.sync_nodes();
    assert_eq!(world.nodes_of("hermit"), "b");
}

#[test]
fn waiting_work_joined_by_beside_goes_where_all_of_it_fits() {
    let mut world = World::new(&["a disk=ssd", "b", "c disk=ssd"]);
    world.run(&service("filler").memory(500));
    world.run(&service("impossible").memory(5000).beside("db"));
    world.run(&service("exporter").memory(100).beside("proxy"));
    world.run(&service("proxy").memory(300).beside("db").on("disk", "ssd"));
    world.store(&service("db").memory(400).priority(70));
    world.submit(&service("rival").memory(600).priority(60).on("disk", "ssd"));
    assert_eq!(
        ["db", "proxy", "exporter", "impossible", "rival"].map(|job| world.nodes_of(job)),
        ["c", "c", "c", "", ""]
    );
}

#[test]
fn a_job_beside_another_follows_it_and_never_moves_it() {
    let mut world = World::new(&["a", "b"]);
    world.run(&service("db").memory(900));
    world.run(&service("backup").memory(200).beside("db"));
    assert_eq!([world.nodes_of("db"), world.nodes_of("backup")], ["a", ""]);
    world.run(&service("backup").beside("db"));
    world.wait(10);
    world.run(&service("db").memory(900).command("v1"));
    assert_eq!([world.nodes_of("db"), world.nodes_of("backup")], ["a", "a"], "an edit keeps them together");
    world.join("b role=db");
    world.run(&service("db").memory(900).command("v1").on("role", "db"));
    assert_eq!([world.nodes_of("db"), world.nodes_of("backup")], ["b", "b"]);
}

#[test]
fn a_cycle_of_beside_rules_is_refused_by_name() {
    let mut world = World::new(&[]);
    world.submit(&service("b").beside("c*"));
    world.submit(&service("c1").beside("a"));
    let cycle = |spec: super::fixtures::Spec| admit(&world.state, &spec.build()).err().map(|cycle| cycle.0.join(" "));
    assert_eq!(cycle(service("a").beside("b")).as_deref(), Some("a b c1 a"));
    assert_eq!(cycle(service("a").beside("a")).as_deref(), Some("a a"));
    assert_eq!(cycle(service("d").beside("b")), None);
    assert_eq!(cycle(service("e1").beside("e*")), None);
}

#[test]
fn a_big_job_takes_several_plans_and_only_the_last_completes_it() {
    let mut info = node("a", "");
    info.capacity.cpu = Mhz(1 << 30);
    info.capacity.memory = Mib(300_000);
    info.capacity.disk = Mib(1 << 30);
    let mut world = World::new(&[]);
    world.join_as(info);
    world.submit(&service("many").count(3005).port(0));
    let (last, others) = world.plans.split_last().unwrap();
    assert!(others.len() >= 2 && others.iter().all(|plan| plan.backlog.is_none()) && last.backlog.is_some());
    let allocs: BTreeSet<_> = world.live("many").iter().map(|alloc| alloc.index).collect();
    assert_eq!((allocs, world.queued("many")), ((0..3000).collect(), 5));
}

#[test]
fn a_node_that_shrinks_under_its_allocations_takes_no_more_and_is_freed_as_they_end() {
    let mut world = World::new(&["a"]);
    world.configure(|config| config.preemption.service = true);
    world.run(&service("pinned").task("Resources", json!({"Cores": 3, "MemoryMB": 400})).port(0).priority(10));
    world.run(&job("crunch", "batch").memory(400));
    let mut small = node("a", "");
    small.capacity.cpu = Mhz(1000);
    small.capacity.cores = [0].into();
    small.capacity.memory = Mib(300);
    small.capacity.dynamic_ports = 30_000..=30_001;
    world.join_as(small);
    world.run(&service("web").memory(200));
    assert!(world.why("web").contains("0 MiB free"), "{}", world.why("web"));
    world.exit_all("crunch", 0);
    assert_eq!(["web", "pinned"].map(|job| world.nodes_of(job)), ["a", ""]);
}

#[test]
fn a_new_volume_goes_to_the_matching_node_with_the_fewest_volumes() {
    let mut world = World::new(&["c"]);
    world.join_as(node_with("a", &["data"], None));
    world.join_as(node_with("b", &["logs"], None));
    let choose = |world: &World, name| {
        VolumeConstraints { namespace: "default", name, node: None, pool: None, selectors: &[] }
            .choose_node(&world.state)
    };
    assert_eq!(choose(&world, "data"), Ok(node_id("c")));
    world.lose("c");
    assert_eq!(choose(&world, "data"), Ok(node_id("b")));
    world.lose("b");
    assert_eq!(choose(&world, "data"), Err(NoNodeForVolume::NameTaken("data".into())));
}

#[test]
fn leaders_with_different_seeds_make_different_ids() {
    let thousand_ids = |seed| {
        let mut ids = SeededIds::new(seed, Index(1));
        (0..1000).map(move |_| ids.id())
    };
    assert_eq!((0..20).flat_map(thousand_ids).collect::<BTreeSet<_>>().len(), 20_000);
}

#[test]
fn a_group_reserves_the_most_that_its_tasks_need_at_one_time() {
    let task = |name: &str, memory: u64, lifecycle: serde_json::Value| json!({"Name": name, "Driver": "raw_exec", "Resources": {"MemoryMB": memory}, "Lifecycle": lifecycle});
    for (prestart, poststop, expected) in [(100, 100, 350), (500, 100, 550), (100, 600, 600)] {
        let tasks = json!([
            task("prestart", prestart, json!({"Hook": "prestart"})),
            task("sidecar", 50, json!({"Hook": "prestart", "Sidecar": true})),
            task("main", 200, json!(null)),
            task("poststart", 100, json!({"Hook": "poststart"})),
            task("poststop", poststop, json!({"Hook": "poststop"})),
        ]);
        let mut world = World::new(&["a"]);
        world.submit(&service("web").group("Tasks", tasks));
        assert_eq!(world.only("web").resources.memory.0, expected);
    }
}
