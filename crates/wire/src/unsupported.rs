//! What Nomad has and drover has not, each with what to do instead. The API and the command line share these words.

use std::fmt::Display;

/// A feature that drover does not have. It holds the advice on what to do instead.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Unsupported(pub &'static str);

impl Unsupported {
    /// `what` is the endpoint, command or flag that was asked for.
    pub fn refusal(self, what: impl Display) -> String {
        format!("drover does not support {what}. {}", self.0)
    }
}

pub const SIGN_ON: Unsupported =
    Unsupported("There is no single sign-on: give out tokens with `drover acl token create -ttl`.");
pub const CSI: Unsupported = Unsupported("There is no CSI: use host volumes, made with `drover volume create`.");
pub const QUOTAS: Unsupported =
    Unsupported("There are no quotas: give a team its own machines with `drover node pool`.");
pub const SENTINEL: Unsupported =
    Unsupported("There is no Sentinel: limit jobs with policies and a namespace's `capabilities`.");
pub const SIZING: Unsupported = Unsupported("`drover top` shows what work uses, beside what it asked for.");
pub const LICENCE: Unsupported = Unsupported("drover needs no licence key, and reports its use to nobody.");
pub const PAUSE: Unsupported =
    Unsupported("Tasks have no schedules: use `drover job stop` and `start`, or a periodic job.");
pub const REGIONS: Unsupported =
    Unsupported("A cluster is one region: `drover deployment promote` and `resume` move a rollout on.");
pub const EVALUATIONS: Unsupported =
    Unsupported("Evaluations do not queue up: `drover system gc` forgets those that are done.");
pub const AUTOPILOT: Unsupported =
    Unsupported("A server votes once it has caught up, and stays until `drover server force-leave` removes it.");
pub const GOSSIP: Unsupported = Unsupported("There is no gossip: servers share the one key in `server { encrypt }`.");
pub const SERVER_LIST: Unsupported =
    Unsupported("A client learns of servers from the leader, and at first from `client { servers }`.");
pub const NODE_IDENTITY: Unsupported =
    Unsupported("A node renews its own certificate, and `drover node purge` ends its trust.");
pub const INTERNALS: Unsupported = Unsupported("Use `drover operator debug`, `operator metrics` and `monitor`.");
pub const PRIORITY: Unsupported =
    Unsupported("Work is planned as it arrives, and the job's `priority` decides who gets room.");
const WORKERS: Unsupported = Unsupported("There is one scheduler: see `drover operator scheduler get-config`.");
const REPLANNING: Unsupported =
    Unsupported("A change to a node is planned for at once, and `drover job eval` plans a job again.");
const STATUSES: Unsupported = Unsupported("`/v1/jobs` has each job's summary, and `/v1/job/JOB/allocations` the rest.");
const VAULT_TOKENS: Unsupported = Unsupported("Tasks always log in to Vault with their identities.");
const ONE_TIME: Unsupported = Unsupported("A one-time token only signs a browser in, as `drover ui` does.");
/// For a path that is not one of Nomad's either.
pub const UNKNOWN_ENDPOINT: Unsupported = Unsupported("`/v1/openapi.json` lists the endpoints that it has.");

/// A pattern also matches the paths below it, and `*` matches one segment.
const ENDPOINTS: [(Unsupported, &[&str]); 19] = [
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

/// The feature that `path` belongs to, if it is one of Nomad's endpoints that drover does not have.
pub fn endpoint(path: &str) -> Option<Unsupported> {
    let path = path.strip_prefix("/v1/")?;
    let matches_path = |pattern: &&str| {
        let mut segments = path.split('/');
        pattern.split('/').all(|wanted| segments.next().is_some_and(|segment| [segment, "*"].contains(&wanted)))
    };
    ENDPOINTS.iter().find(|(_, patterns)| patterns.iter().any(matches_path)).map(|&(feature, _)| feature)
}
