//! The `server` block.

use std::path::PathBuf;
use std::time::Duration;

use drover_model::plan::{Algorithm, SchedulerConfig};

use crate::section::Section;
use crate::value::{FromNode, Secret, error_at, one_of};

const RAFT_MULTIPLIER_MAX: u16 = 10;

/// The settings of an agent that is a server.
#[derive(Debug, Clone, PartialEq)]
pub struct Server {
    /// Overrides the default, which is `server` under the agent's data directory.
    pub data_dir: Option<PathBuf>,
    /// How many servers start a new cluster together. With 0, this one only joins.
    pub bootstrap_expect: usize,
    /// The key that the servers of a cluster share.
    pub encrypt: Option<Secret>,
    /// The `iss` of workload identities.
    pub oidc_issuer: Option<String>,
    pub join: Join,
    pub heartbeat_grace: Duration,
    pub min_heartbeat_ttl: Duration,
    /// Scales Raft's timeouts.
    pub raft_multiplier: u16,
    pub gc_interval: Duration,
    pub retention: Retention,
    /// The scheduler's configuration for a new cluster. An existing cluster keeps the one that it has stored.
    pub scheduler: SchedulerConfig,
}

/// The servers to dial.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Join {
    /// Each is `host:port`.
    pub addresses: Vec<String>,
}

/// How long finished records are kept before garbage collection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retention {
    pub jobs: Duration,
    pub evals: Duration,
    pub batch_evals: Duration,
    pub nodes: Duration,
    pub deployments: Duration,
}

impl Default for Server {
    fn default() -> Self {
        let hours = Duration::from_hours;
        Self {
            data_dir: None,
            bootstrap_expect: 0,
            encrypt: None,
            oidc_issuer: None,
            join: Join::default(),
            heartbeat_grace: Duration::from_secs(10),
            min_heartbeat_ttl: Duration::from_secs(10),
            raft_multiplier: 1,
            gc_interval: Duration::from_mins(5),
            retention: Retention {
                jobs: hours(4),
                evals: hours(1),
                batch_evals: hours(24),
                nodes: hours(24),
                deployments: hours(1),
            },
            scheduler: SchedulerConfig::default(),
        }
    }
}

impl Server {
    pub(crate) fn read(&mut self, section: &mut Section<'_>) {
        section.set("data_dir", &mut self.data_dir);
        section.set("oidc_issuer", &mut self.oidc_issuer);
        section.set_nonzero::<usize, _>("bootstrap_expect", &mut self.bootstrap_expect);
        section.set("encrypt", &mut self.encrypt);
        self.join.read(section);
        section.block("server_join", |join| self.join.read(join));
        section.set_nonzero::<Duration, _>("heartbeat_grace", &mut self.heartbeat_grace);
        section.set_nonzero::<Duration, _>("min_heartbeat_ttl", &mut self.min_heartbeat_ttl);
        section.set_with("raft_multiplier", &mut self.raft_multiplier, |node| match u16::from_node(node)? {
            multiplier @ ..=RAFT_MULTIPLIER_MAX => Ok(multiplier.max(1)),
            _ => Err(error_at(node, format!("expected a number from 1 to {RAFT_MULTIPLIER_MAX}"))),
        });
        section.set_nonzero::<Duration, _>("job_gc_interval", &mut self.gc_interval);
        section.set("job_gc_threshold", &mut self.retention.jobs);
        section.set("eval_gc_threshold", &mut self.retention.evals);
        section.set("batch_eval_gc_threshold", &mut self.retention.batch_evals);
        section.set("deployment_gc_threshold", &mut self.retention.deployments);
        section.set("node_gc_threshold", &mut self.retention.nodes);
        section.block("default_scheduler_config", |scheduler| read_scheduler(scheduler, &mut self.scheduler));
        section.block("client_introduction", |block| block.ignore("enforcement default_identity_ttl max_identity_ttl"));
        section.block("plan_rejection_tracker", |block| block.ignore("enabled node_threshold node_window"));
        section.block("search", |block| block.ignore("fuzzy_enabled limit_query limit_results min_term_length"));
        section.ignore(
            "acl_token_gc_threshold authoritative_region csi_plugin_gc_threshold csi_volume_claim_gc_interval
             csi_volume_claim_gc_threshold deploy_query_rate_limit enable_event_broker
             enabled_schedulers event_buffer_size failover_heartbeat_ttl job_default_priority job_max_count
             job_max_priority job_max_source_size job_tracked_versions license_path max_heartbeats_per_second
             non_voting_server num_schedulers raft_boltdb raft_protocol
             raft_snapshot_interval raft_snapshot_threshold raft_trailing_logs redundancy_zone rejoin_after_leave
             root_key_gc_interval root_key_gc_threshold root_key_rotation_threshold start_timeout upgrade_version",
        );
    }
}

impl Join {
    pub(crate) fn read(&mut self, section: &mut Section<'_>) {
        self.add("retry_join", section);
        self.add("start_join", section);
        section.ignore("retry_interval retry_max");
    }

    pub(crate) fn add(&mut self, key: &'static str, section: &mut Section<'_>) {
        let addresses: Option<Vec<_>> = section.get(key, |node| {
            let resolve = |address: &String| crate::join_address(address).map_err(|error| error_at(node, error));
            Vec::<String>::from_node(node)?.iter().map(resolve).collect()
        });
        for address in addresses.unwrap_or_default() {
            if !self.addresses.contains(&address) {
                self.addresses.push(address);
            }
        }
    }
}

fn read_scheduler(section: &mut Section<'_>, config: &mut SchedulerConfig) {
    let algorithms = [("binpack", Algorithm::Binpack), ("spread", Algorithm::Spread)];
    section.set_with("scheduler_algorithm", &mut config.algorithm, |node| one_of(node, &algorithms));
    section.set("memory_oversubscription_enabled", &mut config.memory_oversubscription);
    section.set("reject_job_registration", &mut config.reject_job_registration);
    section.set("pause_eval_broker", &mut config.paused);
    section.block("preemption_config", |preemption| {
        preemption.set("service_scheduler_enabled", &mut config.preemption.service);
        preemption.set("batch_scheduler_enabled", &mut config.preemption.batch);
        preemption.set("system_scheduler_enabled", &mut config.preemption.system);
        preemption.set("sysbatch_scheduler_enabled", &mut config.preemption.sysbatch);
    });
}
