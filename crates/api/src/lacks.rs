//! What Nomad has and drover has not, each with what to do instead. The command line refuses in the same words.

use std::fmt::Display;

use axum::http::{Method, StatusCode};

use crate::error::Error;

/// What to do without it.
#[derive(Clone, Copy)]
pub struct Lack(pub &'static str);

impl Lack {
    /// `what` is the endpoint, command or flag that was asked for.
    pub fn refusal(self, what: impl Display) -> String {
        format!("drover does not support {what}. {}", self.0)
    }
}

pub const SIGN_ON: Lack = Lack("There is no single sign-on: give out tokens with `drover acl token create -ttl`.");
pub const CSI: Lack = Lack("There is no CSI: use host volumes, made with `drover volume create`.");
pub const QUOTAS: Lack = Lack("There are no quotas: give a team its own machines with `drover node pool`.");
pub const SENTINEL: Lack = Lack("There is no Sentinel: limit jobs with policies and a namespace's `capabilities`.");
pub const SIZING: Lack = Lack("`drover top` shows what work uses, beside what it asked for.");
pub const LICENCE: Lack = Lack("drover needs no licence key, and reports its use to nobody.");
pub const PAUSE: Lack = Lack("Tasks have no schedules: use `drover job stop` and `start`, or a periodic job.");
pub const REGIONS: Lack = Lack("A cluster is one region: `drover deployment promote` and `resume` move a rollout on.");
pub const EVALUATIONS: Lack = Lack("Evaluations do not queue up: `drover system gc` forgets those that are done.");
pub const AUTOPILOT: Lack =
    Lack("A server votes once it has caught up, and stays until `drover server force-leave` removes it.");
pub const GOSSIP: Lack = Lack("There is no gossip: servers share the one key in `server { encrypt }`.");
pub const SERVER_LIST: Lack =
    Lack("A client learns of servers from the leader, and at first from `client { servers }`.");
pub const NODE_IDENTITY: Lack = Lack("A node renews its own certificate, and `drover node purge` ends its trust.");
pub const INTERNALS: Lack = Lack("Use `drover operator debug`, `operator metrics` and `monitor`.");
pub const PRIORITY: Lack = Lack("Work is planned as it arrives, and the job's `priority` decides who gets room.");
const WORKERS: Lack = Lack("There is one scheduler: see `drover operator scheduler get-config`.");
const REPLANNING: Lack = Lack("A change to a node is planned for at once, and `drover job eval` plans a job again.");
const STATUSES: Lack = Lack("`/v1/jobs` has each job's summary, and `/v1/job/JOB/allocations` the rest.");
const VAULT_TOKENS: Lack = Lack("Tasks always log in to Vault with their identities.");
const ONE_TIME: Lack = Lack("A one-time token only signs a browser in, as `drover ui` does.");
const UNKNOWN: Lack = Lack("`/v1/openapi.json` lists the endpoints that it has.");

/// Each stands for all the paths below it too, and `*` for one segment.
const ENDPOINTS: [(Lack, &[&str]); 19] = [
    (
        SIGN_ON,
        &["acl/auth-method", "acl/auth-methods", "acl/binding-rule", "acl/binding-rules", "acl/login", "acl/oidc"],
    ),
    (ONE_TIME, &["acl/token/onetime/exchange"]),
    (CSI, &["plugin", "plugins", "volume/csi", "volumes/external", "volumes/snapshot"]),
    (QUOTAS, &["quota", "quotas", "quota-usages"]),
    (SENTINEL, &["sentinel"]),
    (SIZING, &["recommendation", "recommendations"]),
    (LICENCE, &["operator/license", "operator/utilization"]),
    (PAUSE, &["client/allocation/*/pause", "allocation/*/pause"]),
    (REGIONS, &["deployment/unblock"]),
    (EVALUATIONS, &["evaluations"]),
    (AUTOPILOT, &["operator/autopilot/configuration"]),
    (GOSSIP, &["agent/keyring"]),
    (SERVER_LIST, &["agent/servers"]),
    (NODE_IDENTITY, &["client/identity"]),
    (INTERNALS, &["agent/host", "agent/pprof", "agent/monitor/export"]),
    (WORKERS, &["agent/schedulers"]),
    (REPLANNING, &["node/*/evaluate"]),
    (STATUSES, &["jobs/statuses"]),
    (VAULT_TOKENS, &["operator/upgrade-check"]),
];

/// What a request that no route takes was after, if that is one of Nomad's endpoints.
fn of_path(path: &str) -> Option<Lack> {
    let path = path.strip_prefix("/v1/")?;
    let leads = |pattern: &&str| {
        let mut segments = path.split('/');
        pattern.split('/').all(|wanted| segments.next().is_some_and(|segment| [segment, "*"].contains(&wanted)))
    };
    ENDPOINTS.iter().find(|(_, patterns)| patterns.iter().any(leads)).map(|&(lack, _)| lack)
}

impl Error {
    pub(crate) fn lacking(lack: Lack, what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, lack.refusal(what))
    }

    /// Adds what to do instead to the refusal of a request that no route takes.
    pub(crate) fn with_advice(self, method: &Method, path: &str) -> Self {
        match of_path(path).or((self.status == StatusCode::NOT_IMPLEMENTED).then_some(UNKNOWN)) {
            Some(lack) => Self::lacking(lack, format_args!("{method} {path}")),
            None => self,
        }
    }
}
