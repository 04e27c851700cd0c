//! Variables and their locks.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use drover_model::acl::Capability::{Destroy, List, Read, Write};
use drover_model::input::{Input, InputAnswer};
use drover_model::job::Texts;
use drover_model::variable::{ITEMS_BYTES_MAX, Lock, Variable, VariableKey};
use drover_model::{Index, LockId};
use drover_protocol::secret::random;
use drover_server::ServerError;
use drover_state::{Command, Rejection, Stamped, State, Table, VariableCommand, VariableRejection};
use drover_wire as wire;
use drover_wire::variable::{PutVariableQuery, VariableConflict, VariableLock, VariableRequest};
use drover_wire::{CasQuery, GoDuration};

use super::fields::{check_matches_path, total_bytes};
use super::{DELETE, PUT};
use crate::auth::{EVERY_NAMESPACE, Rule};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::http::answer::{Answer, Empty, Json, Page};
use crate::route::input::{Body, Query};
use crate::route::{self, Route, view};

const LOCK_TIME_DEFAULT: Duration = Duration::from_secs(15);
const LOCK_TTLS: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(24 * 60 * 60);

pub(super) fn routes() -> Vec<Route> {
    vec![
        view("/v1/vars", Rule::AnyToken, |cx| cx.state.modified(Table::Variables), list),
        view("/v1/var/{path}", Rule::Variable(Read), changed, read),
        route::write(PUT, "/v1/var/{path}", Rule::Variable(Write), put),
        route::write(DELETE, "/v1/var/{path}", Rule::Variable(Destroy), delete),
    ]
}

fn changed(cx: &Context) -> Index {
    let own = cx.state.variable(&cx.variable_key()).map(|variable| variable.modified.index.max(cx.state.restored()));
    own.unwrap_or(cx.state.modified(Table::Variables))
}

/// The variables under `prefix` that the caller may list, in the namespaces that the request names.
pub(super) fn visible<'a>(
    cx: &'a Context,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a VariableKey, &'a Arc<Stamped<Variable>>)> {
    let namespaces =
        cx.state.namespaces().filter(|namespace| [EVERY_NAMESPACE, &namespace.name].contains(&cx.namespace()));
    let all = namespaces.flat_map(move |namespace| cx.state.variables(&namespace.name, prefix));
    all.filter(|(key, _)| cx.caller.may_on_variable(List, key))
}

fn list(cx: &Context) -> Result<Page<wire::variable::Variable>> {
    cx.page(
        visible(cx, cx.prefix()),
        |(key, _)| format!("{}.{}", key.namespace, key.path),
        |(key, variable)| stub(cx, key, variable, None),
    )
}

fn read(cx: &Context) -> Result<Json<wire::variable::Variable>> {
    cx.json(cx.found("variable", full(cx, &cx.state, None)?)?)
}

/// Whoever knows a lock's id holds the lock, so it is shown only to `holder` and to management.
fn stub(
    cx: &Context,
    key: &VariableKey,
    variable: &Stamped<Variable>,
    holder: Option<LockId>,
) -> wire::variable::Variable {
    let lock = variable.lock_at(cx.server.now()).map(|lock| VariableLock {
        id: Some(lock.id).filter(|&id| cx.caller.is_management || holder == Some(id)),
        ttl: GoDuration(lock.ttl),
        lock_delay: GoDuration(lock.delay),
    });
    wire::variable::Variable {
        namespace: key.namespace.clone(),
        path: key.path.clone(),
        items: None,
        lock,
        create_index: variable.created.index,
        create_time: variable.created.at,
        modify_index: variable.modified.index,
        modify_time: variable.modified.at,
    }
}

/// The variable that the path names, with its items if the caller may read them.
fn full(cx: &Context, state: &State, holder: Option<LockId>) -> Result<Option<wire::variable::Variable>> {
    let key = cx.variable_key();
    let Some(variable) = state.variable(&key) else { return Ok(None) };
    let items =
        cx.caller.may_on_variable(Read, &key).then(|| cx.server.decrypt(state, &key, &variable.items)).transpose()?;
    Ok(Some(wire::variable::Variable { items, ..stub(cx, &key, variable, holder) }))
}

/// What a template would find for `input`, if that is a variable which the caller may read.
pub(super) fn template_input(cx: &Context, input: &Input) -> Option<InputAnswer> {
    let Input::Variable { namespace, path } = input else { return None };
    let key = Some(VariableKey::new(namespace, path)).filter(|key| cx.caller.may_on_variable(Read, key))?;
    let Some(variable) = cx.state.variable(&key) else { return Some(InputAnswer::Absent) };
    let items = Some(cx.server.decrypt(&cx.state, &key, &variable.items).ok()?);
    // A template is never shown a lock.
    let found = wire::variable::Variable { items, lock: None, ..stub(cx, &key, variable, None) };
    serde_json::to_value(found).ok().map(InputAnswer::Found)
}

async fn put(
    cx: Context,
    Query(query): Query<PutVariableQuery>,
    Body(request): Body<VariableRequest>,
) -> Result<Json<wire::variable::Variable>> {
    check_matches_path("Path", request.path.as_deref(), &cx.subject)?;
    if let Some(other) = request.namespace.filter(|namespace| namespace != cx.namespace()) {
        return Err(Error::invalid(format_args!(
            "`Namespace` is {other:?}: send that as the parameter `namespace` too"
        )));
    }
    cx.variable_key().check().map_err(Error::invalid)?;
    if total_bytes(&request.items) > ITEMS_BYTES_MAX {
        return Err(Error::invalid(format_args!("the items are over the limit of {} KiB", ITEMS_BYTES_MAX >> 10)));
    }
    let lock = request.lock.unwrap_or_default();
    let command = put_command(&cx, &query, &request.items, &lock).await?;
    let holder = if let VariableCommand::Acquire { lock, .. } = &command { Some(lock.id) } else { lock.id };
    write(&cx, command, |state| cx.json(cx.found("variable", full(&cx, state, holder)?)?)).await
}

async fn put_command(
    cx: &Context,
    query: &PutVariableQuery,
    items: &Texts,
    lock: &VariableLock,
) -> Result<VariableCommand> {
    let key = cx.variable_key();
    let expected = query.cas.map(Index);
    let ttl = lock.ttl.get().unwrap_or(LOCK_TIME_DEFAULT);
    let delay = lock.lock_delay.get().unwrap_or(LOCK_TIME_DEFAULT);
    let holder = || lock.id.ok_or_else(|| Error::invalid("this needs the lock's `ID` in `Lock`"));
    Ok(match [query.lock_acquire, query.lock_renew, query.lock_release] {
        [false, false, false] if items.is_empty() => return Err(Error::invalid("a variable needs at least one item")),
        [false, false, false] => {
            VariableCommand::Put { items: cx.server.encrypt(&key, items).await?, key, expected, holder: lock.id }
        }
        _ if expected.is_some() => return Err(Error::invalid("`cas` does not go with an operation on a lock")),
        [true, false, false] if !LOCK_TTLS.contains(&ttl) || delay > *LOCK_TTLS.end() => {
            return Err(Error::invalid("a lock's `TTL` is from 10s to 24h, and its `LockDelay` at most 24h"));
        }
        [true, false, false] => {
            let lock =
                Lock { id: LockId::from_bits(u128::from_le_bytes(random())), ttl, delay, renewed: cx.server.now() };
            VariableCommand::Acquire {
                items: cx.server.encrypt(&key, items).await?,
                key,
                overwrite: !items.is_empty(),
                lock,
            }
        }
        [false, true, false] => VariableCommand::Renew { key, holder: holder()? },
        [false, false, true] if !items.is_empty() => return Err(Error::invalid("releasing a lock changes no items")),
        [false, false, true] => VariableCommand::Release { key, holder: holder()? },
        _ => return Err(Error::invalid("ask for one of lock-acquire, lock-renew and lock-release")),
    })
}

async fn delete(cx: Context, Query(query): Query<CasQuery>) -> Result<Empty> {
    let command = VariableCommand::Delete { key: cx.variable_key(), expected: query.cas.map(Index) };
    write(&cx, command, |_| Ok(Empty::no_content())).await
}

/// Like [`Context::write`], but a conflict is answered with the variable that is in the way, as Nomad's clients expect.
async fn write<K>(
    cx: &Context,
    command: VariableCommand,
    answer: impl FnOnce(&State) -> Result<Answer<K>>,
) -> Result<Answer<K>> {
    match cx.server.write(Command::Variables(command)).await {
        Ok(state) => Ok(answer(&state)?.with_index(state.index())),
        Err(ServerError::Rejected(rejection)) if is_conflict(&rejection) => {
            let state = cx.server.read().await?;
            let body = cx.json(conflict(cx, full(cx, &state, None)?, &rejection))?;
            Ok(Answer::unchecked(body).with_status(StatusCode::CONFLICT).with_index(state.index()))
        }
        Err(error) => Err(error.into()),
    }
}

fn is_conflict(rejection: &Rejection) -> bool {
    matches!(
        rejection,
        Rejection::WrongIndex { .. }
            | Rejection::Variable(VariableRejection::Locked(_) | VariableRejection::NotHeld(_))
    )
}

fn conflict(cx: &Context, current: Option<wire::variable::Variable>, rejection: &Rejection) -> VariableConflict {
    let VariableKey { namespace, path } = cx.variable_key();
    let absent = VariableConflict { namespace, path, conflict: rejection.to_string(), ..VariableConflict::default() };
    let Some(current) = current else { return absent };
    VariableConflict {
        items: current.items,
        lock: current.lock,
        create_index: Some(current.create_index),
        create_time: Some(current.create_time),
        modify_index: current.modify_index,
        modify_time: Some(current.modify_time),
        ..absent
    }
}
