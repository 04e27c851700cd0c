//! Clients read, write and compare-and-set variables through every server, while real servers are killed, paused and
//! cut off. What the clients saw must be linearizable.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::http::http_config;
use crate::support::lan::Lan;
use crate::support::{Cluster, NO_ACL, server_block, until, until_some};

const SERVERS: usize = 3;
const CLIENTS_PER_SERVER: usize = 2;
const KEYS: usize = 3;
/// Shorter than a pause lasts, so that a server which wakes has requests that were made after it was replaced.
const PATIENCE: Duration = Duration::from_secs(1);
const THINKING: Duration = Duration::from_millis(5);
/// The cluster must acknowledge this many writes during each fault that leaves a quorum, and after each repair.
const WRITES_PER_PHASE: u64 = 40;

/// What a variable holds. No two writes have the same number, and `None` is a variable that was never written.
type Content = Option<u64>;

#[derive(Debug, Clone, Copy)]
enum Step {
    /// A read, or a compare-and-set that was refused with what the variable holds.
    Saw(Content),
    Wrote(u64),
    Swapped {
        old: Content,
        new: u64,
    },
}

impl Step {
    /// What the variable holds afterwards, if the step can follow `content`.
    fn after(self, content: Content) -> Option<Content> {
        match self {
            Self::Saw(seen) => (seen == content).then_some(content),
            Self::Wrote(new) => Some(Some(new)),
            Self::Swapped { old, new } => (old == content).then_some(Some(new)),
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Call {
    key: usize,
    step: Step,
    began: Duration,
    /// `None` for a write with no clear answer, which may take effect at any later time, or never.
    ended: Option<Duration>,
}

/// Wing and Gong's search for an order of one variable's calls, which are sorted by their start.
fn has_order(calls: &[Call]) -> bool {
    // A state is the content, the calls that may come next, and the number of calls that have been let in.
    let mut states = vec![(None, Vec::<usize>::new(), 0)];
    let mut visited = HashSet::new();
    while let Some((content, mut open, mut admitted)) = states.pop() {
        let precedes = |earlier: usize, later: &Call| calls[earlier].ended.is_some_and(|ended| ended < later.began);
        while calls.get(admitted).is_some_and(|next| !open.iter().any(|&call| precedes(call, next))) {
            open.push(admitted);
            admitted += 1;
        }
        if open.is_empty() {
            return true;
        }
        for &call in &open {
            let rest = Vec::from_iter(open.iter().copied().filter(|&other| other != call));
            let next = calls[call].step.after(content).map(|content| (content, rest, admitted));
            states.extend(next.filter(|state| visited.insert(state.clone())));
        }
    }
    false
}

fn is_linearizable(calls: &[Call]) -> bool {
    let seen = calls.iter().filter_map(|call| match call.step {
        Step::Saw(content) | Step::Swapped { old: content, .. } => content,
        Step::Wrote(_) => None,
    });
    let seen: HashSet<_> = seen.collect();
    // An unanswered write that nobody saw explains nothing, and each one would double the search.
    let matters = |call: &&Call| match call.step {
        Step::Wrote(new) | Step::Swapped { new, .. } => call.ended.is_some() || seen.contains(&new),
        Step::Saw(_) => true,
    };
    let mut calls: Vec<_> = calls.iter().filter(matters).copied().collect();
    calls.sort_by_key(|call| (call.key, call.began));
    calls.chunk_by(|one, other| one.key == other.key).all(has_order)
}

#[test]
fn the_checker_allows_what_overlaps_and_nothing_from_the_past() {
    use Step::{Saw, Swapped, Wrote};
    let judge = |calls: &[(Step, u64, Option<u64>)]| {
        let time = Duration::from_secs;
        let call = |&(step, began, ended): &(_, _, Option<_>)| Call {
            key: 0,
            step,
            began: time(began),
            ended: ended.map(time),
        };
        is_linearizable(&Vec::from_iter(calls.iter().map(call)))
    };
    assert!(judge(&[(Wrote(1), 0, Some(9)), (Saw(None), 1, Some(2)), (Saw(Some(1)), 3, Some(4))]));
    assert!(!judge(&[(Wrote(1), 0, Some(9)), (Saw(Some(1)), 1, Some(2)), (Saw(None), 3, Some(4))]));
    assert!(judge(&[(Wrote(1), 0, None), (Wrote(2), 1, Some(2)), (Saw(Some(1)), 3, Some(4))]));
    assert!(!judge(&[(Wrote(1), 0, Some(0)), (Wrote(2), 1, Some(2)), (Saw(Some(1)), 3, Some(4))]));
    assert!(!judge(&[(Swapped { old: None, new: 1 }, 0, Some(9)), (Swapped { old: None, new: 2 }, 0, Some(9))]));
}

struct History {
    began: Instant,
    calls: Mutex<Vec<Call>>,
    next_content: AtomicU64,
    acknowledged_writes: AtomicU64,
    is_over: AtomicBool,
}

/// Ends the clients, also when the test fails.
struct EndOnDrop<'a>(&'a History);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
    }
}

impl History {
    #[track_caller]
    fn await_writes(&self, when: &str) {
        let enough = self.acknowledged_writes.load(Ordering::Relaxed) + WRITES_PER_PHASE;
        until(&format!("writes are acknowledged {when}"), || {
            self.acknowledged_writes.load(Ordering::Relaxed) >= enough
        });
    }
}

/// A client on a server's own machine, so that it reaches the server when nothing else does.
struct Client<'a> {
    history: &'a History,
    http: ureq::Agent,
    url: String,
    /// For each key, what the client last saw and its `ModifyIndex`.
    known: [(Content, u64); KEYS],
}

impl<'a> Client<'a> {
    fn on(lan: &Lan, server: usize, history: &'a History) -> Self {
        lan.enter(server);
        let http = http_config().http_status_as_error(false).timeout_global(Some(PATIENCE)).build().new_agent();
        Self { history, http, url: format!("http://{}:4646", Lan::address(server)), known: [(None, 0); KEYS] }
    }

    fn request(&self, method: &str, path: &str, body: &str) -> Option<(u16, Value)> {
        let request = ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        let mut answer = self.http.run(request.body(body).unwrap()).ok()?;
        let text = answer.body_mut().read_to_string().ok()?;
        Some((answer.status().as_u16(), serde_json::from_str(&text).unwrap_or_default()))
    }

    fn learn(&mut self, key: usize, variable: &Value) -> Content {
        let content = variable["Items"]["n"].as_str().map(|text| text.parse().unwrap());
        self.known[key] = (content, variable["ModifyIndex"].as_u64().unwrap_or(0));
        content
    }

    fn read(&mut self, key: usize, query: &str) -> Option<Call> {
        let began = self.history.began.elapsed();
        let (200 | 404, variable) = self.request("GET", &format!("/v1/var/key{key}{query}"), "")? else { return None };
        let ended = Some(self.history.began.elapsed());
        Some(Call { key, step: Step::Saw(self.learn(key, &variable)), began, ended })
    }

    fn write(&mut self, key: usize, is_conditional: bool) -> Call {
        let new = self.history.next_content.fetch_add(1, Ordering::Relaxed);
        let (old, index) = self.known[key];
        let (query, step) = if is_conditional {
            (format!("?cas={index}"), Step::Swapped { old, new })
        } else {
            (String::new(), Step::Wrote(new))
        };
        let began = self.history.began.elapsed();
        let body = json!({"Items": {"n": new.to_string()}}).to_string();
        let answer = self.request("PUT", &format!("/v1/var/key{key}{query}"), &body);
        let ended = Some(self.history.began.elapsed());
        match answer {
            Some((200, variable)) => {
                assert_eq!(self.learn(key, &variable), Some(new), "a write was answered with another's variable");
                self.history.acknowledged_writes.fetch_add(1, Ordering::Relaxed);
                Call { key, step, began, ended }
            }
            Some((409, variable)) => {
                let current = self.learn(key, &variable);
                assert!(is_conditional && current != old && current != Some(new), "{step:?} was refused: {variable}");
                Call { key, step: Step::Saw(current), began, ended }
            }
            _ => Call { key, step, began, ended: None },
        }
    }

    fn run(mut self, mut random: fastrand::Rng) {
        while !self.history.is_over.load(Ordering::Relaxed) {
            let key = random.usize(..KEYS);
            let call = if random.bool() { self.read(key, "") } else { Some(self.write(key, random.bool())) };
            self.history.calls.lock().unwrap().extend(call);
            thread::sleep(THINKING);
        }
    }
}

/// Runs `work` as a client on one machine, and waits for it.
fn as_client<T: Send>(lan: &Lan, server: usize, history: &History, work: impl FnOnce(Client<'_>) -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(|| work(Client::on(lan, server, history))).join().unwrap())
}

fn leader(lan: &Lan, history: &History) -> usize {
    let leads = |&server: &usize| {
        let answer = as_client(lan, server, history, |client| client.request("GET", "/v1/status/leader", ""));
        answer == Some((200, format!("{}:4647", Lan::address(server)).into()))
    };
    until_some("a leader", || (0..SERVERS).find(leads))
}

#[derive(Debug, Clone, Copy)]
enum Fault {
    Kill,
    Pause,
    Partition,
    KillAll,
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn histories_under_kills_pauses_and_partitions_are_linearizable() {
    let rounds = std::env::var("DROVER_ROUNDS").map_or(2, |rounds| rounds.parse().unwrap());
    let lan = Lan::new(SERVERS);
    let mut cluster = Cluster::new();
    let join = format!("server_join {{ retry_join = {:?} }}", Vec::from_iter((0..SERVERS).map(Lan::address)));
    let settings = [NO_ACL, "tls { http = false }\n", &server_block(SERVERS, &join)].concat();
    for server in 0..SERVERS {
        let agent = cluster.prepare(&format!("server{server}"), Lan::address(server), &settings);
        agent.netns = Some(lan.namespace(server).into());
        agent.start();
    }
    let history = History {
        began: Instant::now(),
        calls: Mutex::default(),
        next_content: AtomicU64::new(0),
        acknowledged_writes: AtomicU64::new(0),
        is_over: AtomicBool::new(false),
    };
    let (lan, history) = (&lan, &history);
    let mut stale_reads = Vec::new();

    thread::scope(|scope| {
        let _end = EndOnDrop(history);
        for client in 0..SERVERS * CLIENTS_PER_SERVER {
            scope
                .spawn(move || Client::on(lan, client % SERVERS, history).run(fastrand::Rng::with_seed(client as u64)));
        }
        history.await_writes("at first");
        // The leader is struck in one round, and a follower in the next.
        let faults = [Fault::Kill, Fault::Pause, Fault::Partition, Fault::KillAll];
        for (round, fault) in (0..rounds).flat_map(|round: usize| faults.map(|fault| (round, fault))) {
            let server = (leader(lan, history) + round % 2) % SERVERS;
            let during = format!("during {fault:?} of server{server}");
            match fault {
                Fault::Kill => {
                    cluster.agents[server].kill();
                    history.await_writes(&during);
                    cluster.agents[server].start();
                }
                Fault::Pause => {
                    cluster.agents[server].signal(Signal::STOP);
                    history.await_writes(&during);
                    thread::sleep(PATIENCE);
                    cluster.agents[server].signal(Signal::CONT);
                }
                Fault::Partition => {
                    lan.connect(server, false);
                    history.await_writes(&during);
                    let read_all =
                        |mut client: Client<'_>| Vec::from_iter((0..KEYS).map(|key| client.read(key, "?stale")));
                    stale_reads.extend(as_client(lan, server, history, read_all).into_iter().flatten());
                    lan.connect(server, true);
                }
                Fault::KillAll => {
                    cluster.agents.iter_mut().for_each(|agent| agent.kill());
                    cluster.agents.iter_mut().for_each(|agent| agent.start());
                }
            }
            until("the server serves again", || {
                as_client(lan, server, history, |mut client| client.read(0, "").is_some())
            });
            history.await_writes(&format!("after {fault:?}"));
        }
    });

    let mut calls = history.calls.lock().unwrap().clone();
    let unanswered = calls.iter().filter(|call| call.ended.is_none()).count();
    println!("{} calls under {} faults, of which {unanswered} are writes with no answer", calls.len(), rounds * 4);
    assert!(is_linearizable(&calls), "{calls:?}");

    // A server that is cut off answers `stale` reads from the past, and the checker must see that.
    calls.extend(stale_reads);
    assert!(!is_linearizable(&calls), "the checker has missed the stale reads");
}
