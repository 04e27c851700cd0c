//! `drover operator scheduler`.

use anyhow::{Context as _, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use crate::flags::Switch;
use crate::output::{Facts, Format};
use crate::{Context, Outcome};

const PATH: &str = "/v1/operator/scheduler/configuration";

/// What each setting is called, and where it is in the API's JSON. `Changes::values` is in the same order.
const SETTINGS: [(&str, &str); 8] = [
    ("Scheduler algorithm", "/SchedulerAlgorithm"),
    ("Memory oversubscription", "/MemoryOversubscriptionEnabled"),
    ("Reject job registration", "/RejectJobRegistration"),
    ("Paused", "/PauseEvalBroker"),
    ("Service jobs preempt", "/PreemptionConfig/ServiceSchedulerEnabled"),
    ("Batch jobs preempt", "/PreemptionConfig/BatchSchedulerEnabled"),
    ("System jobs preempt", "/PreemptionConfig/SystemSchedulerEnabled"),
    ("Sysbatch jobs preempt", "/PreemptionConfig/SysBatchSchedulerEnabled"),
];

#[derive(Subcommand)]
pub enum Command {
    /// Show the scheduler's settings
    GetConfig(Format),
    /// Change some of the scheduler's settings
    SetConfig(Changes),
}

#[derive(Args)]
pub struct Changes {
    /// Change nothing unless the settings' modify index is this
    #[arg(long, value_name = "INDEX")]
    check_index: Option<u64>,
    /// Whether to pack nodes tightly or to spread work over them
    #[arg(long, value_parser = ["binpack", "spread"], value_name = "NAME")]
    scheduler_algorithm: Option<String>,
    /// Let tasks use up to their memory_max
    #[arg(long, switch())]
    memory_oversubscription: Option<bool>,
    /// Let only management tokens submit jobs
    #[arg(long, switch())]
    reject_job_registration: Option<bool>,
    /// Place nothing for now
    #[arg(long, switch())]
    pause_eval_broker: Option<bool>,
    /// Let service jobs displace work of a lower priority
    #[arg(long, switch())]
    preempt_service_scheduler: Option<bool>,
    /// The same for batch jobs
    #[arg(long, switch())]
    preempt_batch_scheduler: Option<bool>,
    /// The same for system jobs
    #[arg(long, switch())]
    preempt_system_scheduler: Option<bool>,
    /// The same for sysbatch jobs
    #[arg(long, switch())]
    preempt_sysbatch_scheduler: Option<bool>,
}

impl Changes {
    fn values(&self) -> [Value; 8] {
        [
            json!(self.scheduler_algorithm),
            json!(self.memory_oversubscription),
            json!(self.reject_job_registration),
            json!(self.pause_eval_broker),
            json!(self.preempt_service_scheduler),
            json!(self.preempt_batch_scheduler),
            json!(self.preempt_system_scheduler),
            json!(self.preempt_sysbatch_scheduler),
        ]
    }
}

impl Command {
    pub fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let answer = client.get(PATH).value()?;
        let mut config = answer["SchedulerConfig"].clone();
        match self {
            Self::GetConfig(format) => format.show(cx, answer, |_: Value| {
                let facts = SETTINGS.iter().fold(Facts::default(), |facts, (name, at)| {
                    facts.with(name, config.pointer(at).unwrap_or_default().to_string().trim_matches('"'))
                });
                facts.with("Modify index", &config["ModifyIndex"]).print(cx.out)
            }),
            Self::SetConfig(changes) => {
                for ((name, at), value) in SETTINGS.iter().zip(changes.values()).filter(|(_, value)| !value.is_null()) {
                    *config.pointer_mut(at).with_context(|| format!("the servers have no setting {name:?}"))? = value;
                }
                // The whole configuration is written back, so somebody else's change in between must not be lost.
                let index = changes.check_index.or(config["ModifyIndex"].as_u64());
                let written = client.put(PATH, config).maybe("cas", index).value()?;
                ensure!(
                    written["Updated"] == true,
                    "nothing was changed, since the settings' modify index has moved on"
                );
                cx.done("The scheduler's settings are changed.")
            }
        }
    }
}
