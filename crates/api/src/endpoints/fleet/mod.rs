//! How one copy stands, from its fate and its node's reports.

use drover_model::alloc::Alloc;
use drover_model::event::Happening;
use drover_model::job::UnitState;
use drover_model::progress::{AllocStatus, TaskPhase, TaskState};
use drover_model::reason::{Failure, Standing, Stay};

use super::sieve::broken;
use crate::cluster::Cluster;
use crate::survey::{Fate, Subject, Survey};

/// `stranded`: whether the group has copies with nowhere to move. What speaks for a running copy's node is left out.
pub(super) fn standing(
    subject: &Subject,
    survey: &Survey,
    cluster: &Cluster,
    alloc: &Alloc,
    fate: &Fate,
    stranded: bool,
) -> Standing {
    let failure =
        || alloc.progress.tasks.iter().filter(|task| task.failed).chain(&alloc.progress.tasks).find_map(last_failure);
    match (fate, alloc.stop) {
        (Fate::Succeeded, _) => Standing::Succeeded,
        (_, Some(cause)) => Standing::Stopped(cause),
        (Fate::Failed(retry), _) => {
            Standing::Failed { failure: failure(), retry_in: Some(retry.at.since(subject.now)) }
        }
        (Fate::GivenUp, _) => Standing::Failed { failure: failure(), retry_in: None },
        _ if !subject.state.node_is_up(alloc.node) => Standing::Unknown,
        (&Fate::Misplaced { rule, stays }, _) => match (reported(alloc), cluster.slot(alloc.node)) {
            (Standing::Running { .. }, Some(slot)) => Standing::Misplaced {
                broken: broken(&survey.rules[rule].0, cluster.row(slot)),
                stays: match stays {
                    Some(stays) => stays,
                    None if subject.record.job().kind.is_system() => Stay::StopsInTurn,
                    None if stranded => Stay::NowhereToGo,
                    None => Stay::MovesInTurn,
                },
            },
            (standing, _) => standing,
        },
        _ => match (reported(alloc), &subject.record.job().unit) {
            (running @ Standing::Running { .. }, Some(unit)) => match alloc.progress.unit() {
                Some(status) if status.state == unit.state || *fate == Fate::Outdated => {
                    let runs = status.state == UnitState::Launched && status.is_active();
                    if runs { running } else { Standing::Unit(status.clone()) }
                }
                _ => Standing::Starting,
            },
            (standing, _) => standing,
        },
    }
}

fn is_restarting(task: &TaskState) -> bool {
    let mut since_start = task.events.iter().rev().take_while(|event| event.what != Happening::Started);
    task.phase == TaskPhase::Pending && since_start.any(|event| matches!(event.what, Happening::Restarting { .. }))
}

fn reported(alloc: &Alloc) -> Standing {
    if let Some(hold) = &alloc.progress.hold {
        Standing::Held((**hold).clone())
    } else if let Some(pause) = alloc.progress.pause.as_ref().filter(|_| alloc.is_parked()) {
        Standing::Parked((**pause).clone())
    } else if let Some(previous) = alloc.previous.filter(|_| alloc.awaits_previous) {
        Standing::AwaitsPrevious(previous)
    } else if let Some(failure) = alloc.progress.tasks.iter().filter(|task| is_restarting(task)).find_map(last_failure)
    {
        Standing::Restarting(failure)
    } else if alloc.progress.status == AllocStatus::Running {
        Standing::Running { preferred: Vec::new() }
    } else {
        Standing::Starting
    }
}

fn last_failure(task: &TaskState) -> Option<Failure> {
    let aborted = task.events.iter().find(|event| matches!(event.what, Happening::Aborted(_)));
    let event = aborted.into_iter().chain(task.events.iter().rev()).find(|event| {
        matches!(
            event.what,
            Happening::Terminated(_) | Happening::Aborted(_) | Happening::SetupFailed(_) | Happening::DriverFailed(_)
        )
    })?;
    Some(Failure { task: task.name.clone(), what: event.what.clone(), restarts: task.restarts })
}
ody<T: DeserializeOwned + Send + 'static>(cx: &Context) -> Result<T> {
    let bytes = cx.bytes().await?;
    let unreadable = |error| Error::invalid(format_args!("unable to decode body: {error}"));
    crate::answer::off_thread(move || serde_json::from_slice(&bytes).map_err(unreadable)).await
}

/// One page of `items`, which come in the order of their positions. A page's token is its last position.
fn page<T>(
    cx: &Context,
    name: &str,
    items: impl Iterator<Item = (String, T)>,
    show: impl Fn(T) -> Value,
) -> Result<Response> {
    let position = |token| {
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).ok()?).ok()?.strip_prefix(name).map(str::to_owned)
    };
    let after =
        cx.text("nextPageToken").map(|token| position(token).ok_or_else(|| Error::invalid("invalid nextPageToken")));
    let after = after.transpose()?.unwrap_or_default();
    let (positions, items): (Vec<_>, Vec<_>) =
        items.filter(|(at, _)| *at > after).take(PAGE_SIZE).map(|(at, item)| (at, show(item))).unzip();
    let token = positions.get(PAGE_SIZE - 1).map(|last| BASE64_URL_SAFE_NO_PAD.encode(format!("{name}{last}")));
    cx.json(sparse(json!({ name: items, "nextPageToken": token })))
}

/// In the form of Google's discovery documents.
async fn discovery(cx: Context) -> Result<Response> {
    let method = |resource: &str, name: &str, verb: &str, path: &str, query: &[&str]| {
        let in_path = path
            .contains('{')
            .then(|| ("unitName".to_owned(), json!({ "type": "string", "location": "path", "required": true })));
        let in_query = query.iter().map(|&name| (name.to_owned(), json!({ "type": "string", "location": "query" })));
        let parameters: Map<_, _> = in_query.chain(in_path).collect();
        json!({ "id": format!("fleet.{resource}.{name}"), "httpMethod": verb, "path": path, "parameters": parameters })
    };
    cx.json(json!({
        "kind": "discovery#restDescription", "discoveryVersion": "v1", "protocol": "rest",
        "id": "fleet:v1", "name": "fleet", "version": "v1", "title": "fleet's API, served by drover",
        "basePath": "/fleet/v1/", "servicePath": "fleet/v1/",
        "resources": {
            "Machines": { "methods": {
                "List": method("Machine", "List", "GET", "machines", &["nextPageToken"]),
                "Patch": method("Machine", "Patch", "PATCH", "machines", &[]),
            } },
            "Units": { "methods": {
                "List": method("Unit", "List", "GET", "units", &["nextPageToken"]),
                "Get": method("Unit", "Get", "GET", "units/{unitName}", &[]),
                "Set": method("Unit", "Set", "PUT", "units/{unitName}", &[]),
                "Delete": method("Unit", "Delete", "DELETE", "units/{unitName}", &[]),
            } },
            "UnitState": { "methods": {
                "List": method("UnitState", "List", "GET", "state", &["nextPageToken", "unitName", "machineID"]),
                "Get": method("UnitState", "Get", "GET", "state/{unitName}", &[]),
            } },
        },
    }))
}
