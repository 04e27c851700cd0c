//! Variables and their locks.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use drover_model::acl::Capability;
use drover_model::input::{Input, InputAnswer};
use drover_model::job::{Nanos, Texts};
use drover_model::variable::{ITEMS_BYTES_MAX, Lock, Variable, VariableKey};
use drover_model::{Index, LockId};
use drover_protocol::secret::random;
use drover_server::{ServerError, describe_variable};
use drover_state::{Command, Rejection, Stamped, State, Table, VariableCommand, VariableRejection};
use serde_json::{Value, json};

use crate::caller::EVERY_NAMESPACE;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::fields::Fields;

const LOCK_TIME_DEFAULT: Duration = Duration::from_secs(15);
const LOCK_TTLS: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(24 * 60 * 60);

impl Context {
    pub(crate) fn variable_key(&self) -> VariableKey {
        VariableKey::new(self.namespace(), &self.subject)
    }
}

pub(super) fn changed(cx: &Context) -> Index {
    let own = cx.state.variable(&cx.variable_key()).map(|known| known.modified.index.max(cx.state.restored()));
    own.unwrap_or(cx.state.modified(Table::Variables))
}

pub(super) fn visible<'a>(
    cx: &'a Context,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a VariableKey, &'a Stamped<Variable>)> {
    let namespaces = cx.state.namespaces().filter(|it| [EVERY_NAMESPACE, &it.name].contains(&cx.namespace()));
    let all = namespaces.flat_map(move |namespace| cx.state.variables(&namespace.name, prefix));
    all.filter(|(key, _)| cx.caller.may_on_variable(Capability::List, key)).map(|(key, known)| (key, &**known))
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    cx.page(
        visible(cx, cx.prefix()),
        |(key, _)| format!("{}.{}", key.namespace, key.path),
        |(key, known)| stub(cx, key, known, None),
    )
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    cx.json(cx.found("variable", full(cx, &cx.state, None)?)?)
}

/// A lock's id is what holds it, so it is shown only to its holder and to management.
fn stub(cx: &Context, key: &VariableKey, known: &Stamped<Variable>, holder: Option<LockId>) -> Value {
    let mut view = describe_variable(key, known);
    if let Some(Lock { id, ttl, delay, .. }) = known.lock_at(cx.server.now()) {
        let id = if cx.caller.is_management || holder == Some(*id) { id.to_string() } else { String::new() };
        view["Lock"] = json!({"ID": id, "TTL": Nanos(*ttl).to_string(), "LockDelay": Nanos(*delay).to_string()});
    }
    view
}

/// The variable that the path names, with its items if the caller may read them.
fn full(cx: &Context, state: &State, holder: Option<LockId>) -> Result<Option<Value>> {
    let key = cx.variable_key();
    let Some(known) = state.variable(&key) else { return Ok(None) };
    let mut view = stub(cx, &key, known, holder);
    if cx.caller.may_on_variable(Capability::Read, &key) {
        view["Items"] = json!(cx.server.decrypt(state, &key, &known.items)?);
    }
    Ok(Some(view))
}

/// What a template would find, if the caller may read that.
pub(super) fn answer(cx: &Context, input: &Input) -> Option<InputAnswer> {
    let Input::Variable { namespace, path } = input else { return None };
    let key = Some(VariableKey::new(namespace, path)).filter(|key| cx.caller.may_on_variable(Capability::Read, key))?;
    let Some(known) = cx.state.variable(&key) else { return Some(InputAnswer::Absent) };
    let mut found = describe_variable(&key, known);
    found["Items"] = json!(cx.server.decrypt(&cx.state, &key, &known.items).ok()?);
    Some(InputAnswer::Found(found))
}

struct Submitted {
    items: Texts,
    holder: Option<LockId>,
    ttl: Duration,
    delay: Duration,
}

fn submitted(cx: &Context, fields: &mut Fields) -> Result<Submitted> {
    fields.name("Path", &cx.subject)?;
    fields.take::<Value>("ModifyTime")?;
    if let Some(other) = fields.text("Namespace")?.filter(|namespace| namespace != cx.namespace()) {
        return Err(Error::invalid(format_args!(
            "`Namespace` is {other:?}: send that as the parameter `namespace` too"
        )));
    }
    // The reader's own message would quote the value.
    let items = fields.take("Items").map_err(|_| Error::invalid("`Items` must be an object whose values are texts"))?;
    let lock =
        fields.object("Lock", |lock| Ok((lock.text("ID")?, lock.duration("TTL")?, lock.duration("LockDelay")?)))?;
    let (holder, ttl, delay) = lock.unwrap_or_default();
    let holder = holder.map(|id| id.parse()).transpose().map_err(Error::invalid)?;
    Ok(Submitted { items, holder, ttl: ttl.unwrap_or(LOCK_TIME_DEFAULT), delay: delay.unwrap_or(LOCK_TIME_DEFAULT) })
}

pub(super) async fn put(cx: Context) -> Result<Response> {
    let (cx, Submitted { items, mut holder, ttl, delay }) = cx.digest(submitted).await?;
    let (key, expected) = (cx.variable_key(), cx.parsed("cas")?.map(Index));
    key.check().map_err(Error::invalid)?;
    if items.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > ITEMS_BYTES_MAX {
        return Err(Error::invalid(format_args!("the items are over the limit of {} KiB", ITEMS_BYTES_MAX >> 10)));
    }
    let held = holder.ok_or_else(|| Error::invalid("this needs the lock's `ID` in `Lock`"));
    let command = match [cx.flag("lock-acquire")?, cx.flag("lock-renew")?, cx.flag("lock-release")?] {
        [false, false, false] if items.is_empty() => return Err(Error::invalid("a variable needs at least one item")),
        [false, false, false] => {
            VariableCommand::Put { items: cx.server.encrypt(&key, &items).await?, key, expected, holder }
        }
        _ if expected.is_some() => return Err(Error::invalid("`cas` does not go with an operation on a lock")),
        [true, false, false] if !LOCK_TTLS.contains(&ttl) || delay > *LOCK_TTLS.end() => {
            return Err(Error::invalid("a lock's `TTL` is from 10s to 24h, and its `LockDelay` at most 24h"));
        }
        [true, false, false] => {
            let id = *holder.insert(LockId::from_bits(u128::from_le_bytes(random())));
            let (lock, overwrite) = (Lock { id, ttl, delay, renewed: cx.server.now() }, !items.is_empty());
            VariableCommand::Acquire { items: cx.server.encrypt(&key, &items).await?, key, overwrite, lock }
        }
        [false, true, false] => VariableCommand::Renew { key, holder: held? },
        [false, false, true] if !items.is_empty() => return Err(Error::invalid("releasing a lock changes no items")),
        [false, false, true] => VariableCommand::Release { key, holder: held? },
        _ => return Err(Error::invalid("ask for one of lock-acquire, lock-renew and lock-release")),
    };
    write(&cx, command, |state| cx.json(full(&cx, state, holder)?)).await
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    let command = VariableCommand::Delete { key: cx.variable_key(), expected: cx.parsed("cas")?.map(Index) };
    write(&cx, command, |_| Ok(StatusCode::NO_CONTENT.into_response())).await
}

/// Nomad's clients read a conflict's body as the variable that stands in the way.
async fn write(
    cx: &Context,
    command: VariableCommand,
    tell: impl FnOnce(&State) -> Result<Response>,
) -> Result<Response> {
    match cx.server.write(Command::Variables(command)).await {
        Ok(state) => Ok(with_index(tell(&state)?, state.index())),
        Err(ServerError::Rejected(
            why @ (Rejection::WrongIndex { .. }
            | Rejection::Variable(VariableRejection::Locked(_) | VariableRejection::NotHeld(_))),
        )) => {
            let state = cx.server.read().await?;
            let none = || json!({"Namespace": cx.namespace(), "Path": cx.subject, "ModifyIndex": 0});
            let mut current = full(cx, &state, None)?.unwrap_or_else(none);
            current["Conflict"] = why.to_string().into();
            Ok(with_index((StatusCode::CONFLICT, cx.json(current)?).into_response(), state.index()))
        }
        Err(error) => Err(error.into()),
    }
}
