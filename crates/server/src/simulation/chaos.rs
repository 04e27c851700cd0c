//! Storms: random requests under random faults, after which the cluster must converge.
//!
//! `DROVER_SEEDS=FIRST..END` chooses the seeds; with a single seed, the agents' logs are printed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Arc;
use std::time::Duration;

use drover_model::node::NodePool;
use drover_model::{EvalId, Index, JobKey};
use drover_state::{Command, State};
use futures_util::FutureExt;
use tokio::task::JoinHandle;

use super::checker::JobSpec;
use super::network::HostId;
use super::volumes::Operator;
use super::world::{TICK, World};
use crate::ServerError;

const QUICK_SEEDS: Range<u64> = 0..12;
const STORM: Duration = Duration::from_secs(40);
const QUICK_DATA_SEEDS: Range<u64> = 0..4;
const DATA_STORM: Duration = Duration::from_secs(90);
/// Coarser than usual, since these storms must outlast the wait for a silent node several times.
const DATA_TICK: Duration = Duration::from_millis(25);
const NODES: HostId = 4;

type Answer = JoinHandle<Result<Arc<State>, ServerError>>;

enum PendingRequest {
    /// A write that creates a node pool of this name as a marker, which nothing ever removes.
    Mark(String),
    Write,
    /// A read that began when the state at this index had been seen.
    Read(Index),
}

struct Storm {
    world: World,
    servers: HostId,
    /// Faults hit the hosts below this id: either only the servers, or the nodes too.
    victims: HostId,
    /// A second wipe could take the last copy of an entry, which no protocol survives.
    may_wipe: bool,
    asked: Vec<(PendingRequest, Answer)>,
    acknowledged: Vec<String>,
    /// Markers whose writes were refused with the promise that nothing was done.
    refused: Vec<String>,
    /// A node that is not repaired before this time, so that it gets marked down.
    outage: Option<(HostId, Duration)>,
}

impl Storm {
    fn new(seed: u64) -> Self {
        let servers = [3, 3, 5, 1][seed as usize % 4];
        let mut world = World::cluster(seed, servers, NODES);
        world.start_schedule(seed.is_multiple_of(3));
        Self::over(world, servers)
    }

    fn over(mut world: World, servers: HostId) -> Self {
        let victims = if world.random.u8(..3) == 0 { servers } else { servers + NODES };
        Self {
            world,
            servers,
            victims,
            may_wipe: servers > 1,
            asked: Vec::new(),
            acknowledged: Vec::new(),
            refused: Vec::new(),
            outage: None,
        }
    }

    fn run(mut self) -> World {
        for _ in 0..STORM.as_millis() / TICK.as_millis() {
            match self.world.random.u32(..1000) {
                0..30 => self.request(),
                30..33 => self.inject_fault(),
                33..36 => self.repair(),
                _ => {}
            }
            self.world.step();
            self.collect_answers();
        }
        self.heal();
        self.world.until("every request is answered", |_| self.asked.iter().all(|(_, answer)| answer.is_finished()));
        self.world.end_drains();
        self.world.finish_rollouts();
        self.world.settle();
        self.collect_answers();
        self.world.check_schedule();
        let state = self.world.state();
        assert!(state.index() >= self.world.checker.latest(), "an acknowledged write is lost");
        assert!(self.acknowledged.iter().all(|mark| state.pool(mark).is_some()), "an acknowledged write is lost");
        assert!(self.refused.iter().all(|mark| state.pool(mark).is_none()), "a refused write took effect");
        assert!(self.victims > self.servers || !self.world.checker.saw_a_node_down, "a server's fault cost a node");
        self.world
    }

    /// A storm of jobs that keep data, with fewer faults of servers and longer ones of nodes.
    fn with_data(seed: u64) -> World {
        let servers = [3, 1][seed as usize % 2];
        let mut storm = Self { victims: servers + NODES, ..Self::over(World::cluster(seed, servers, NODES), servers) };
        let mut operator = Operator::new(&mut storm.world);
        storm.world.tick = DATA_TICK;
        for _ in 0..DATA_STORM.as_millis() / DATA_TICK.as_millis() {
            match storm.world.random.u32(..400) {
                0..30 => operator.act(&mut storm.world),
                30..32 => storm.inject_fault(),
                32..38 => storm.repair(),
                38..41 => storm.begin_or_end_outage(),
                _ => {}
            }
            storm.world.step();
        }
        storm.outage = None;
        storm.heal();
        let mut world = storm.world;
        world.until("every request is answered", |_| operator.is_idle());
        world.await_transfers_and_drains();
        world.end_drains();
        world.finish_rollouts();
        world
    }

    fn begin_or_end_outage(&mut self) {
        let world = &mut self.world;
        if let Some((host, _)) = self.outage.take_if(|(_, until)| *until <= world.now) {
            return self.repair_host(host);
        } else if self.outage.is_some() {
            return;
        }
        let host = world.random.u8(self.servers..self.victims);
        self.outage = Some((host, world.now + Duration::from_secs(world.random.u64(10..35))));
        tracing::warn!("at {:?}, an outage of host {host} begins", world.now);
        match world.random.u8(..4) {
            0 => world.kill(host),
            1 => world.host(host).paused = true,
            2 => world.net.change(|net| net.cuts.extend((0..self.servers).map(|server| (host, server)))),
            _ => world
                .net
                .change(|net| net.cuts.extend((0..self.servers).flat_map(|server| [(host, server), (server, host)]))),
        }
    }

    fn request(&mut self) {
        let latest = self.world.checker.latest();
        let leader = self.world.leader();
        let state = self.world.state();
        let random = &mut self.world.random;
        let server = leader.filter(|_| random.bool()).unwrap_or(random.u8(..self.servers));
        let eval = EvalId::from_bits(random.u128(..));
        let number = random.u8(..6);
        let name = format!("job-{number}");
        let (asked, command) = match random.u8(..20) {
            0..5 => (PendingRequest::Read(latest), None),
            5 => (PendingRequest::Write, super::drains::random_command(&state, random)),
            6..14 => (
                PendingRequest::Mark(eval.to_string()),
                Some(Command::PutPool(NodePool { name: eval.to_string(), ..NodePool::default() })),
            ),
            15 if random.bool() => (PendingRequest::Write, super::rollouts::random_command(&state, random, eval)),
            14 => (
                PendingRequest::Write,
                Some(Command::StopJob {
                    job: JobKey::new("default", &name),
                    purge: random.bool(),
                    skip_delays: false,
                    eval,
                }),
            ),
            _ => {
                // All jobs fit however they are placed, but not while a node is down.
                let rack = [Some("r0"), Some("r1"), None][usize::from(number % 3)];
                let distinct = number < 3;
                let count = random.u32(1..=if distinct { 2 } else { 4 });
                let spec = JobSpec {
                    name,
                    batch: number == 5,
                    count,
                    memory: 256,
                    rack,
                    distinct,
                    release: random.u32(..3),
                    canaries: (number == 4).into(),
                };
                (
                    PendingRequest::Write,
                    Some(Command::RegisterJob { job: spec.job(), source: None, expected: None, eval }),
                )
            }
        };
        let answer = self.world.spawn(server, |server| async move {
            match command {
                Some(command) => server.write(command).await,
                None => server.read().await,
            }
        });
        self.asked.extend(answer.map(|answer| (asked, answer)));
    }

    fn collect_answers(&mut self) {
        for (asked, answer) in self.asked.extract_if(.., |(_, answer)| answer.is_finished()) {
            // A request whose server was killed has no answer, and may have taken effect or not.
            let Some(Ok(answer)) = answer.now_or_never() else { continue };
            if let Ok(state) = &answer {
                self.world.checker.record(state);
            }
            match (asked, answer) {
                (PendingRequest::Read(seen), Ok(state)) => {
                    assert!(state.index() >= seen, "a read missed an acknowledged write")
                }
                (PendingRequest::Mark(mark), Ok(_)) => self.acknowledged.push(mark),
                (PendingRequest::Mark(_), Err(ServerError::Interrupted)) => {}
                (PendingRequest::Mark(mark), Err(_)) => self.refused.push(mark),
                _ => {}
            }
        }
    }

    fn inject_fault(&mut self) {
        let Self { world, servers, victims, .. } = self;
        let host = world.leader().filter(|_| world.random.bool()).unwrap_or(world.random.u8(..*victims));
        let other = world.random.u8(..*victims);
        let fault = world.random.u8(..12);
        tracing::warn!("at {:?}, fault {fault} strikes host {host} (and {other})", world.now);
        match fault {
            0 | 1 => world.kill(host),
            2 => world.cut_power(host),
            3 => {
                for server in 0..*servers {
                    world.cut_power(server);
                }
            }
            4 => world.host(host).paused = true,
            5 => world.net.change(|net| net.cuts.extend((0..*victims).flat_map(|peer| [(host, peer), (peer, host)]))),
            6 => world.net.change(|net| net.cuts.extend((0..*victims).map(|peer| (peer, host)))),
            7 => world.net.change(|net| net.cuts.extend([(host, other)])),
            8 => world.net.reset(host),
            9 => {
                let delay = Duration::from_millis(world.random.u64(..120));
                world.net.change(|net| net.delay_max = delay);
            }
            10 if host < *servers => world.disk(host).0.lock().free = Some(0),
            11 if host < *servers && std::mem::take(&mut self.may_wipe) => world.wipe(host),
            _ => {}
        }
    }

    fn repair(&mut self) {
        match self.world.random.u8(..4) {
            0 => self.heal(),
            _ => {
                let host = self.world.random.u8(..self.victims);
                self.repair_host(host);
            }
        }
    }

    fn repair_host(&mut self, host: HostId) {
        let away = self.outage.map(|(away, _)| away);
        if away == Some(host) {
            return;
        }
        let world = &mut self.world;
        assert_eq!(world.host(host).fatal, None, "the agent of host {host} gave up");
        tracing::warn!("at {:?}, host {host} is mended", world.now);
        if host < self.servers {
            world.disk(host).0.lock().free = None;
        }
        let stays = |ends: [HostId; 2]| !ends.contains(&host) || away.is_some_and(|away| ends.contains(&away));
        world.net.change(|net| net.cuts.retain(|&(from, to)| stays([from, to])));
        world.host(host).paused = false;
        world.boot(host);
    }

    fn heal(&mut self) {
        self.world.net.change(|net| net.delay_max = Duration::ZERO);
        for host in 0..self.victims {
            self.repair_host(host);
        }
    }
}

pub(super) fn seeds(quick: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("DROVER_SEEDS") else { return quick };
    let number = |text: &str| text.parse::<u64>().expect("DROVER_SEEDS is a seed, or FIRST..END");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(first, end)| number(first)..number(end))
}

/// Returns what `storm` returns for each seed.
pub(super) fn run_storms<T>(seeds: Range<u64>, storm: fn(u64) -> T) -> Vec<T> {
    let logs = (seeds.end - seeds.start == 1).then(|| {
        use tracing_subscriber::prelude::*;
        let ours = tracing_subscriber::filter::Targets::new().with_target("drover", tracing::Level::DEBUG);
        tracing_subscriber::fmt()
            .without_time()
            .with_target(false)
            .with_max_level(tracing::Level::DEBUG)
            .finish()
            .with(ours)
            .set_default()
    });
    let mut outcomes = Vec::new();
    let mut failed = Vec::new();
    for seed in seeds {
        match catch_unwind(|| storm(seed)) {
            Ok(outcome) => outcomes.push(outcome),
            Err(_) => {
                eprintln!("that was seed {seed}");
                failed.push(seed);
            }
        }
    }
    drop(logs);
    assert!(failed.is_empty(), "these seeds fail, and DROVER_SEEDS=SEED replays one: {failed:?}");
    outcomes
}

#[test]
fn no_storm_loses_a_write_breaks_a_rule_or_outlasts_its_faults() {
    run_storms(seeds(QUICK_SEEDS), |seed| drop(Storm::new(seed).run()));
}

#[test]
fn no_storm_runs_two_writers_or_starts_one_on_other_data() {
    let seeds = seeds(QUICK_DATA_SEEDS);
    let is_replay = seeds.end - seeds.start < QUICK_DATA_SEEDS.end;
    let mut seen = BTreeMap::<_, u32>::new();
    for (what, count) in run_storms(seeds, |seed| Storm::with_data(seed).data_events()).into_iter().flatten() {
        *seen.entry(what).or_default() += count;
    }
    println!("{seen:#?}");
    let missing: Vec<_> = super::volumes::EVENTS.iter().filter(|what| !seen.contains_key(*what)).collect();
    assert!(is_replay || missing.is_empty(), "the storms have not brought about {missing:?}");
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "RUSTFLAGS has replaced `--cfg tokio_unstable`, which seeds tokio")]
fn a_seed_replays_exactly() {
    let course = |seed| {
        let world = Storm::new(seed).run();
        let states = world.checker.history.values();
        (world.now, states.map(|state| state.allocs(..).cloned().collect::<Vec<_>>()).collect::<Vec<_>>())
    };
    assert!(course(1) == course(1));
}

#[test]
fn a_log_that_acknowledges_before_it_syncs_is_caught() {
    let with_the_bug = |seed| {
        let storm = Storm::new(seed);
        for server in 0..storm.servers {
            storm.world.disk(server).0.lock().unsynced_appends = 2;
        }
        storm.run();
    };
    let failures = QUICK_SEEDS.filter_map(|seed| catch_unwind(|| with_the_bug(seed)).err());
    let mut failures = failures.filter_map(|panic| panic.downcast::<String>().ok());
    assert!(failures.any(|failure| failure.contains("history was rewritten")));
}
