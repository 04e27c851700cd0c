//! Running the cluster itself: the scheduler's settings, Raft, snapshots and garbage.

use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::Index;
use drover_model::plan::{Algorithm, Preemption, SchedulerConfig};
use drover_protocol::secret::digest;
use drover_server::{MemberHealth, ServerError};
use drover_state::{Command, Rejection, Table};
use serde_json::json;

use super::agent::full_name;
use crate::answer::done;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::load::{CHANGES, Text};
use crate::request;
use crate::views::Each;
use crate::views::alloc::{AllocStub, Extras};

const SNAPSHOT_BYTES_MAX: usize = 1 << 30;

pub(super) fn scheduler(cx: &Context) -> Result<Response> {
    let (config, index) = (cx.state.scheduler_config(), cx.state.modified(Table::SchedulerConfig));
    let config = json!({
        "SchedulerAlgorithm": config.algorithm,
        "MemoryOversubscriptionEnabled": config.memory_oversubscription,
        "RejectJobRegistration": config.reject_job_registration,
        "PauseEvalBroker": config.paused,
        "PreemptionConfig": {
            "ServiceSchedulerEnabled": config.preemption.service,
            "BatchSchedulerEnabled": config.preemption.batch,
            "SystemSchedulerEnabled": config.preemption.system,
            "SysBatchSchedulerEnabled": config.preemption.sysbatch,
        },
        "ModifyIndex": index,
    });
    cx.json(json!({ "SchedulerConfig": config, "Index": index }))
}

fn preemption(fields: &mut Fields) -> Result<Preemption> {
    Ok(Preemption {
        service: fields.take("ServiceSchedulerEnabled")?,
        batch: fields.take("BatchSchedulerEnabled")?,
        system: fields.optional("SystemSchedulerEnabled")?.unwrap_or(true),
        sysbatch: fields.take("SysBatchSchedulerEnabled")?,
    })
}

pub(super) async fn set_scheduler(cx: Context) -> Result<Response> {
    let config = cx.fields().await?.read(|fields| {
        Ok(SchedulerConfig {
            algorithm: fields.optional("SchedulerAlgorithm")?.unwrap_or(Algorithm::Binpack),
            memory_oversubscription: fields.take("MemoryOversubscriptionEnabled")?,
            reject_job_registration: fields.take("RejectJobRegistration")?,
            paused: fields.take("PauseEvalBroker")?,
            preemption: fields.take::<Fields>("PreemptionConfig")?.read(preemption)?,
        })
    })?;
    let expected = cx.parsed("cas")?.map(Index);
    let (updated, index) = match cx.server.write(Command::SetSchedulerConfig { config, expected }).await {
        Err(ServerError::Rejected(Rejection::WrongIndex { actual, .. })) => (false, actual),
        state => (true, state?.index()),
    };
    Ok(with_index(cx.json(json!({ "Updated": updated, "Index": index }))?, index))
}

pub(super) fn raft_configuration(cx: &Context) -> Result<Response> {
    let members = cx.server.members();
    let servers = Each(members.iter().map(|known| {
        json!({
            "ID": known.id,
            "Node": full_name(&cx.api.0.config, &known.member),
            "Address": known.member.address,
            "Leader": known.leader,
            "Voter": known.voter,
        })
    }));
    cx.json(json!({ "Servers": servers, "Index": cx.state.index() }))
}

/// In the form of Nomad's autopilot, whose status for an unhealthy cluster is 429.
pub(super) async fn health(cx: Context) -> Result<Response> {
    let servers = cx.server.health().await;
    let is_healthy = |it: &MemberHealth| it.answers && it.caught_up;
    let voters: Vec<_> = servers.iter().filter(|it| it.status.voter).collect();
    let spare = voters.iter().filter(|it| is_healthy(it)).count().saturating_sub(voters.len() / 2 + 1);
    let view = |it: &MemberHealth| {
        json!({
            "ID": it.status.id,
            "Name": full_name(&cx.api.0.config, &it.status.member),
            "Address": it.status.member.address,
            "SerfStatus": if it.answers { "alive" } else { "failed" },
            "Version": it.status.member.build,
            "Leader": it.status.leader,
            "Voter": it.status.voter,
            "Healthy": is_healthy(it),
            "LastContact": it.silence.map_or("-1ns".into(), |silence| format!("{}ms", silence.as_millis())),
            "LastIndex": it.last_index,
        })
    };
    let healthy = servers.iter().all(is_healthy);
    let report = cx.json(json!({
        "Healthy": healthy,
        "FailureTolerance": spare,
        "Leader": cx.server.id(),
        "Voters": Each(voters.iter().map(|it| it.status.id)),
        "Servers": Each(servers.iter().map(view)),
    }))?;
    Ok((if healthy { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }, report).into_response())
}

fn named_server(cx: &Context) -> Result<Option<&str>> {
    match (cx.text("id"), cx.text("address")) {
        (Some(_), Some(_)) => Err(Error::invalid("give `id` or `address`, not both")),
        (id, address) => Ok(id.or(address)),
    }
}

pub(super) async fn remove_peer(cx: Context) -> Result<Response> {
    cx.server.remove_server(named_server(&cx)?.ok_or_else(|| Error::invalid("give `id` or `address`"))?).await?;
    done()
}

pub(super) async fn transfer_leadership(cx: Context) -> Result<Response> {
    let heir = cx.server.transfer_leadership(named_server(&cx)?).await?;
    cx.json(json!({
        "From": { "ID": cx.server.id(), "Address": cx.server.member().address },
        "To": { "ID": heir.id, "Address": heir.member.address },
        "Noop": heir.id == cx.server.id(),
    }))
}

pub(super) fn save_snapshot(cx: &Context) -> Result<Response> {
    let backup = drover_server::Backup { taken: cx.server.now(), state: cx.state.clone() };
    let key = backup.key().ok_or(ServerError::NoLeader)?;
    let bytes = cx.server.save_snapshot(&backup)?;
    let checksum = format!("sha-256={}", BASE64_STANDARD.encode(digest(&bytes).0));
    let headers = [
        (header::CONTENT_TYPE.as_str(), "application/octet-stream"),
        ("digest", &checksum),
        ("x-drover-key", &key.short()),
    ];
    Ok((headers, Bytes::from(Text::of(bytes.into()).map_err(Error::overloaded)?)).into_response())
}

/// Answers with the running work that the restore stops. With `dry_run` that is all it does.
pub(super) async fn restore_snapshot(cx: Context) -> Result<Response> {
    let dry_run = cx.flag("dry_run")?;
    let bytes = request::read(&mut cx.upload().await?, SNAPSHOT_BYTES_MAX, request::UPLOAD_TIMEOUT).await?;
    let server = cx.server.clone();
    let (answer, snapshot) = CHANGES
        .run(move || {
            let ((backup, snapshot), present) = (cx.server.open_snapshot(bytes)?, cx.server.watch().borrow().clone());
            let extras = Extras { resources: false, task_states: false };
            let stops: Vec<_> =
                backup.would_stop(&present).map(|alloc| AllocStub::new(&present, alloc, extras)).collect();
            Ok((cx.json(json!({ "Restored": !dry_run, "Stops": stops }))?, snapshot))
        })
        .await?;
    if !dry_run {
        server.restore_snapshot(snapshot).await?;
    }
    Ok(answer)
}

pub(super) async fn rotate_authority(cx: Context) -> Result<Response> {
    let state = cx.server.rotate_authority().await?;
    let certificate = &state.cluster().ok_or(ServerError::NoLeader)?.certificate;
    let pem = drover_protocol::outside::certificate_pem(certificate);
    Ok(with_index(cx.json(json!({ "Certificate": pem }))?, state.index()))
}

/// A summary changes in the same step as its allocations, so there is never one to mend.
pub(super) async fn reconcile_summaries(_: Context) -> Result<Response> {
    done()
}

pub(super) async fn collect_garbage(cx: Context) -> Result<Response> {
    cx.server.collect_garbage().await?;
    done()
}
