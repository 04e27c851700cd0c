//! `drover operator scheduler`.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use drover_command::{Context, Format, Outcome, Switch, word};
use drover_model::plan::Algorithm;
use drover_terminal::Facts;
use drover_wire::CasQuery;
use drover_wire::operator::SchedulerConfig;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show the scheduler's settings
    GetConfig(Format),
    /// Change some of the scheduler's settings
    SetConfig(Changes),
}

#[derive(Args)]
pub(crate) struct Changes {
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
    fn apply(&self, config: &mut SchedulerConfig) {
        if let Some(name) = &self.scheduler_algorithm {
            config.scheduler_algorithm = if name == "spread" { Algorithm::Spread } else { Algorithm::Binpack };
        }
        let preemption = &mut config.preemption_config;
        for (setting, flag) in [
            (&mut config.memory_oversubscription_enabled, self.memory_oversubscription),
            (&mut config.reject_job_registration, self.reject_job_registration),
            (&mut config.pause_eval_broker, self.pause_eval_broker),
            (&mut preemption.service_scheduler_enabled, self.preempt_service_scheduler),
            (&mut preemption.batch_scheduler_enabled, self.preempt_batch_scheduler),
            (&mut preemption.system_scheduler_enabled, self.preempt_system_scheduler),
            (&mut preemption.sys_batch_scheduler_enabled, self.preempt_sysbatch_scheduler),
        ] {
            *setting = flag.unwrap_or(*setting);
        }
    }
}

impl Command {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let client = cx.client()?;
        let response = client.operator().scheduler_config().response()?;
        match self {
            Self::GetConfig(format) => format.show(cx, &response, |answer| print(cx, &answer.scheduler_config)),
            Self::SetConfig(changes) => {
                let mut config = response.decode()?.scheduler_config;
                changes.apply(&mut config);
                // The whole configuration is written back, so somebody else's change in between must not be lost.
                let cas = Some(changes.check_index.unwrap_or(config.modify_index.0));
                let stored = response.json()?["SchedulerConfig"].take();
                let receipt = client
                    .operator()
                    .set_scheduler_config(&config)
                    .keeping_fields_of(stored)
                    .with(CasQuery { cas })
                    .send()?;
                ensure!(receipt.updated, "nothing was changed, since the settings' modify index has moved on");
                cx.done("The scheduler's settings are changed.")
            }
        }
    }
}

fn print(cx: &Context, config: &SchedulerConfig) -> Result<()> {
    let preemption = &config.preemption_config;
    Facts::default()
        .with("Scheduler algorithm", word(config.scheduler_algorithm))
        .with("Memory oversubscription", config.memory_oversubscription_enabled)
        .with("Reject job registration", config.reject_job_registration)
        .with("Paused", config.pause_eval_broker)
        .with("Service jobs preempt", preemption.service_scheduler_enabled)
        .with("Batch jobs preempt", preemption.batch_scheduler_enabled)
        .with("System jobs preempt", preemption.system_scheduler_enabled)
        .with("Sysbatch jobs preempt", preemption.sys_batch_scheduler_enabled)
        .with("Modify index", config.modify_index.0)
        .print(cx.out)
}
