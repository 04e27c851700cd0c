//! The scheduler's configuration.

use drover_model::Index;
use drover_model::plan::{Preemption, SchedulerConfig};
use drover_server::ServerError;
use drover_state::{Command, Rejection, Table};
use drover_wire as wire;
use drover_wire::CasQuery;
use drover_wire::operator::{PreemptionConfig, SchedulerConfigAnswer, SchedulerConfigReceipt};

use crate::context::Context;
use crate::error::Result;
use crate::http::answer::Json;
use crate::route::input::{Body, Query};

pub(super) fn read(cx: &Context) -> Result<Json<SchedulerConfigAnswer>> {
    let config = cx.state.scheduler_config();
    let index = cx.state.modified(Table::SchedulerConfig);
    let scheduler_config = wire::operator::SchedulerConfig {
        scheduler_algorithm: config.algorithm,
        memory_oversubscription_enabled: config.memory_oversubscription,
        reject_job_registration: config.reject_job_registration,
        pause_eval_broker: config.paused,
        preemption_config: PreemptionConfig {
            service_scheduler_enabled: config.preemption.service,
            batch_scheduler_enabled: config.preemption.batch,
            system_scheduler_enabled: config.preemption.system,
            sys_batch_scheduler_enabled: config.preemption.sysbatch,
        },
        modify_index: index,
    };
    cx.json(SchedulerConfigAnswer { scheduler_config, index })
}

pub(super) async fn set(
    cx: Context,
    Query(query): Query<CasQuery>,
    Body(request): Body<wire::operator::SchedulerConfig>,
) -> Result<Json<SchedulerConfigReceipt>> {
    let config = SchedulerConfig {
        algorithm: request.scheduler_algorithm,
        memory_oversubscription: request.memory_oversubscription_enabled,
        reject_job_registration: request.reject_job_registration,
        paused: request.pause_eval_broker,
        preemption: Preemption {
            service: request.preemption_config.service_scheduler_enabled,
            batch: request.preemption_config.batch_scheduler_enabled,
            system: request.preemption_config.system_scheduler_enabled,
            sysbatch: request.preemption_config.sys_batch_scheduler_enabled,
        },
    };
    let (updated, index) =
        match cx.server.write(Command::SetSchedulerConfig { config, expected: query.cas.map(Index) }).await {
            Err(ServerError::Rejected(Rejection::WrongIndex { actual, .. })) => (false, actual),
            state => (true, state?.index()),
        };
    Ok(cx.json(SchedulerConfigReceipt { updated, index })?.with_index(index))
}
