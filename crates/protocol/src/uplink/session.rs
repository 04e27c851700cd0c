//! Keeps a session with the leader, and reconnects when it is lost.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use drover_model::version::Revision;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{Acknowledgement, Assigned, Config, Event, Unreachable, Uplink};
use crate::handshake::{Refusal, Request};
use crate::session::{Assignment, NodeMessage, ServerMessage, SessionTerms, Version};
use crate::{Link, LinkError, Receiver, Sender};

const RETRY_MIN: Duration = Duration::from_millis(10);
const RETRY_MAX: Duration = Duration::from_secs(2);
/// Several heartbeats fit in the silence that ends a session, so one late heartbeat does not.
pub const HEARTBEATS_PER_SILENCE: u32 = 3;
/// The most connections for calls that are being opened at once.
const CALLBACKS_MAX: usize = 256;

#[derive(Debug, thiserror::Error)]
enum SessionEnd {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("it went silent")]
    Silent,
    #[error("it assigned work of a job version that it did not send")]
    MissingVersion,
    #[error("the node is stopping")]
    NodeGone,
}

pub(super) async fn run(uplink: Uplink, events: mpsc::Sender<Event>) -> Result<(), Unreachable> {
    tokio::select! {
        biased;
        () = events.closed() => Ok(()),
        failure = reconnect(&uplink, &events) => Err(failure),
    }
}

async fn reconnect(uplink: &Uplink, events: &mpsc::Sender<Event>) -> Unreachable {
    let config = &uplink.finder.config;
    uplink.outbox.described(config.node_count).await;
    let mut jitter = fastrand::Rng::with_seed(config.run);
    let mut backoff = RETRY_MIN;
    let mut last_warning = String::new();
    let mut had_session = false;
    let mut first_duplicate = None;
    loop {
        match connect(uplink).await {
            Ok((leader, terms, link)) => {
                had_session = true;
                let began = Instant::now();
                run_session(uplink, &leader, terms, link, events).await;
                if began.elapsed() > RETRY_MAX {
                    backoff = RETRY_MIN;
                    last_warning = String::new();
                }
            }
            Err(failure) if failure.is_transient() && backoff < RETRY_MAX => tracing::debug!("{failure}"),
            Err(failure) => {
                if std::mem::replace(&mut last_warning, failure.to_string()) != last_warning {
                    tracing::warn!("cannot reach the cluster, and will keep trying: {last_warning}");
                }
                match failure.refusal() {
                    // Give up: a cloned agent that kept trying would take the node over whenever the original restarts.
                    Some(Refusal::Duplicate { lapses_in, .. }) if !had_session => {
                        if first_duplicate.get_or_insert_with(Instant::now).elapsed() > *lapses_in * 2 {
                            return failure;
                        }
                    }
                    Some(Refusal::NotEnrolled | Refusal::BadToken) => drop_all_allocs(uplink, events).await,
                    _ => uplink.finder.leave_if_idle(&failure),
                }
            }
        }
        sleep(backoff.mul_f64(0.5 + jitter.f64() / 2.0)).await;
        backoff = RETRY_MAX.min(backoff.mul_f64(1.5));
    }
}

/// Tells the node to stop everything: its cluster no longer knows it, and so has replaced its allocations.
async fn drop_all_allocs(uplink: &Uplink, events: &mpsc::Sender<Event>) {
    if uplink.finder.has_work.swap(false, Ordering::Relaxed) {
        deliver(uplink, Assigned { is_complete: true, ..Assigned::default() }, events).await.ok();
    }
}

async fn deliver(uplink: &Uplink, assigned: Assigned, events: &mpsc::Sender<Event>) -> Result<(), SessionEnd> {
    let permit = events.reserve().await.map_err(|_| SessionEnd::NodeGone)?;
    uplink.syncs.fetch_add(assigned.is_complete.into(), Ordering::Relaxed);
    permit.send(Event::Assigned(assigned));
    Ok(())
}

async fn run_session(
    uplink: &Uplink,
    leader: &str,
    terms: SessionTerms,
    link: Link<NodeMessage, ServerMessage>,
    events: &mpsc::Sender<Event>,
) {
    tracing::info!("in touch with the leader at {leader}");
    uplink.finder.learn_epoch(terms.epoch);
    uplink.finder.connected.store(true, Ordering::Relaxed);
    let Err(ended) = exchange_messages(uplink, leader, terms, link, events).await;
    uplink.finder.connected.store(false, Ordering::Relaxed);
    tracing::info!("lost touch with {leader}: {ended}; tasks keep running");
    if matches!(ended, SessionEnd::Silent) {
        uplink.finder.avoid(leader);
    }
}

async fn connect(uplink: &Uplink) -> Result<(String, SessionTerms, Link<NodeMessage, ServerMessage>), Unreachable> {
    let finder = &uplink.finder;
    let Config { run, name, pool, node_count, .. } = &finder.config;
    let request = Request::Session { run: *run, name: name.clone(), pool: pool.clone(), node_count: *node_count };
    let open = || async { finder.ask(&finder.dialer()?, &request).await };
    if !finder.certificate_is_due() {
        match open().await {
            Err(failure) if failure.needs_enrolment() => {}
            opened => return opened,
        }
    }
    finder.enrol().await?;
    open().await
}

async fn exchange_messages(
    uplink: &Uplink,
    leader: &str,
    terms: SessionTerms,
    link: Link<NodeMessage, ServerMessage>,
    events: &mpsc::Sender<Event>,
) -> Result<Infallible, SessionEnd> {
    uplink.outbox.reset_for_new_session();
    let (sender, receiver) = link.split();
    tokio::select! {
        biased;
        ended = receive_loop(uplink, leader, terms, receiver, events) => ended,
        ended = send_loop(uplink, terms, sender) => ended,
        never = renew_certificate(uplink) => match never {},
    }
}

async fn send_loop(
    uplink: &Uplink,
    terms: SessionTerms,
    mut sender: Sender<NodeMessage>,
) -> Result<Infallible, SessionEnd> {
    let interval = terms.silence_max / HEARTBEATS_PER_SILENCE;
    let mut due = Instant::now() + interval;
    loop {
        let message = timeout_at(due, uplink.outbox.next_message()).await.unwrap_or(NodeMessage::Heartbeat);
        if matches!(message, NodeMessage::Heartbeat) {
            uplink.outbox.ask_for_acknowledgement();
        }
        // Other messages are not acknowledged, so they must not postpone the next heartbeat.
        if matches!(message, NodeMessage::Heartbeat | NodeMessage::Reports(_)) {
            due = Instant::now() + interval;
        }
        sender.send(&message).await?;
    }
}

async fn renew_certificate(uplink: &Uplink) -> Infallible {
    const CHECK_EVERY: Duration = Duration::from_secs(60 * 60);
    loop {
        sleep(CHECK_EVERY).await;
        if uplink.finder.certificate_is_due()
            && let Err(failure) = uplink.finder.enrol().await
        {
            tracing::warn!("cannot renew this node's certificate yet: {failure}");
        }
    }
}

async fn receive_loop(
    uplink: &Uplink,
    leader: &str,
    terms: SessionTerms,
    mut receiver: Receiver<ServerMessage>,
    events: &mpsc::Sender<Event>,
) -> Result<Infallible, SessionEnd> {
    let mut syncing =
        Some(Assigned { is_complete: true, restored: Some(drover_model::Index(0)), ..Assigned::default() });
    let mut callbacks = JoinSet::new();
    loop {
        let assigned = match timeout(terms.silence_max, receiver.recv()).await.map_err(|_| SessionEnd::Silent)?? {
            ServerMessage::Assign { versions, allocs, forgotten } => {
                let allocs = resolve(versions, allocs)?;
                match &mut syncing {
                    Some(whole) => {
                        whole.allocs.extend(allocs);
                        None
                    }
                    None => Some(Assigned { is_complete: false, allocs, forgotten, restored: None }),
                }
            }
            ServerMessage::Restored(index) => {
                if let Some(whole) = &mut syncing {
                    whole.restored = Some(index);
                }
                None
            }
            ServerMessage::Synced => syncing.take(),
            ServerMessage::Stored => {
                if let Some(sent) = uplink.outbox.stored().filter(|_| syncing.is_none()) {
                    let syncs = uplink.syncs.load(Ordering::Relaxed);
                    uplink.acknowledged.send_replace(Some(Acknowledgement { sent, ttl: terms.silence_max, syncs }));
                }
                None
            }
            ServerMessage::Call { ticket, node, call } => {
                while callbacks.try_join_next().is_some() {}
                if callbacks.len() < CALLBACKS_MAX {
                    let uplink = uplink.clone();
                    let leader = leader.to_owned();
                    let events = events.clone();
                    callbacks.spawn(async move {
                        match uplink.call_back(&leader, ticket).await {
                            Ok(link) => drop(events.send(Event::Call { node, call, link }).await),
                            Err(error) => tracing::warn!("cannot answer a call from {leader}: {error}"),
                        }
                    });
                }
                None
            }
            ServerMessage::Servers(servers) => {
                uplink.finder.learn_servers(servers);
                None
            }
            ServerMessage::Heartbeat => None,
        };
        if let Some(assigned) = assigned {
            if assigned.is_complete || !assigned.allocs.is_empty() {
                uplink.finder.has_work.store(!assigned.allocs.is_empty(), Ordering::Relaxed);
            }
            deliver(uplink, assigned, events).await?;
        }
    }
}

fn resolve(versions: Vec<Version>, allocs: Vec<Assignment<Revision>>) -> Result<Vec<Assignment>, SessionEnd> {
    let versions: BTreeMap<_, _> = versions.into_iter().map(|version| (version.revision, version)).collect();
    let resolve = |alloc: Assignment<Revision>| {
        let version = versions.get(&alloc.version).ok_or(SessionEnd::MissingVersion)?.clone();
        Ok(alloc.with_version(version))
    };
    allocs.into_iter().map(resolve).collect()
}
