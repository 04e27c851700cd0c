//! Running and watching the cluster itself: its agents, Raft, the scheduler's configuration, snapshots and keys.

mod agent;
mod events;
mod keyring;
mod metrics;
mod monitor;
mod raft;
mod scheduler;
mod snapshots;
mod system;

use drover_model::acl::Capability::*;
use drover_model::acl::Resource::{Agent, Node, Operator};
use drover_state::Table;

use super::{ANYTHING, DELETE, GET, PUT};
use crate::auth::Rule::*;
use crate::query::Changed;
use crate::route::AnsweredBy::{AnyServer, ThisServer, ThisServerIf};
use crate::route::{Route, local, local_scoped, read, view, write};

const SCHEDULER: Changed = |cx| cx.state.modified(Table::SchedulerConfig);

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        read(GET, "/v1/status/leader", Open, agent::leader).answered_by(AnyServer),
        read(GET, "/v1/status/peers", AnyToken, agent::peers).answered_by(AnyServer),
        read(GET, "/v1/regions", AnyToken, agent::regions).answered_by(AnyServer),
        local("/v1/agent/health", Open, agent::health),
        local("/v1/agent/self", On(Agent, Read), agent::describe),
        local("/v1/agent/servers", On(Agent, Read), agent::servers),
        read(GET, "/v1/agent/ca", Open, agent::authority).answered_by(AnyServer),
        read(GET, "/v1/agent/members", On(Node, Read), agent::members).answered_by(AnyServer),
        write(PUT, "/v1/agent/join", BeforeBootstrap(&On(Agent, Write)), agent::join).answered_by(ThisServer),
        write(PUT, "/v1/agent/force-leave", On(Agent, Write), agent::force_leave),

        view("/v1/operator/scheduler/configuration", On(Operator, Read), SCHEDULER, scheduler::read),
        write(PUT, "/v1/operator/scheduler/configuration", On(Operator, Write), scheduler::set),
        read(GET, "/v1/operator/autopilot/health", On(Operator, Read), raft::health),
        view("/v1/operator/raft/configuration", Management, ANYTHING, raft::configuration),
        write(DELETE, "/v1/operator/raft/peer", Management, raft::remove_peer),
        write(PUT, "/v1/operator/raft/transfer-leadership", Management, raft::transfer_leadership),
        view("/v1/operator/snapshot", Management, ANYTHING, snapshots::save).counted_as_write(),
        write(PUT, "/v1/operator/snapshot", Management, snapshots::restore),
        write(PUT, "/v1/operator/authority/rotate", Management, system::rotate_authority),
        write(PUT, "/v1/system/gc", Management, system::collect_garbage),
        write(PUT, "/v1/system/reconcile/summaries", Management, system::reconcile_summaries),

        read(GET, "/v1/event/stream", AnyToken, events::stream),
        local_scoped("/v1/metrics", On(Agent, Read), metrics::read),
        read(GET, "/v1/agent/monitor", Both(&On(Agent, Read), &EveryNamespace(ListJobs)), monitor::monitor).answered_by(ThisServerIf(monitor::names_this_server)),

        read(GET, "/v1/operator/keyring/keys", Management, keyring::list),
        write(PUT, "/v1/operator/keyring/rotate", Management, keyring::rotate),
        write(DELETE, "/v1/operator/keyring/key/{id}", Management, keyring::remove),
        read(GET, "/.well-known/jwks.json", Open, keyring::public_keys),
        read(GET, "/.well-known/openid-configuration", Open, keyring::discovery),
    ]
}
