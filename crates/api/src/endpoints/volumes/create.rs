//! Making a dynamic host volume, or registering a directory as one. The node does the work, and then reports it.

use std::path::PathBuf;
use std::sync::Arc;

use axum::http::StatusCode;
use drover_model::job::{Constraint, Rule, Selector};
use drover_model::volume::{AccessMode, Backing, Dynamic, FILE_SYSTEM, MKDIR, VolumeRecord, VolumeStatus};
use drover_model::{ALL_POOL, Format, NodeId, VolumeId};
use drover_protocol::call::Call;
use drover_scheduler::VolumeConstraints;
use drover_state::{Rejection, State, VolumeRejection};
use drover_views as views;
use drover_wire::decode::DecodeError;
use drover_wire::volume::{RequestedCapability, VolumeConstraint, VolumeReceipt, VolumeRequest};
use tokio::sync::Mutex;

use super::access::audit_as_volume;
use super::wait_until_stored;
use crate::context::Context;
use crate::endpoints::node_calls;
use crate::error::{Error, Result};
use crate::http::answer::Json;
use crate::route::input::{Body, Unchecked};

const NAME_BYTES_MAX: usize = 128;
const NAME_LOCK_COUNT: usize = 64;

/// Requests for one name take turns, or the same file sent twice at once would make two volumes.
static NAME_LOCKS: [Mutex<()>; NAME_LOCK_COUNT] = [const { Mutex::const_new(()) }; NAME_LOCK_COUNT];

pub(super) async fn create(cx: Context, request: Unchecked<Body<VolumeRequest>>) -> Result<Json<VolumeReceipt>> {
    put(&cx, DesiredVolume::read(&cx, request, false)?).await
}

/// The path may be anything on the node, which is why the route asks for the right to change nodes too.
pub(super) async fn register(cx: Context, request: Unchecked<Body<VolumeRequest>>) -> Result<Json<VolumeReceipt>> {
    let desired = DesiredVolume::read(&cx, request, true)?;
    if !cx.state.has_volume_records() {
        return Err(Rejection::TooNew(Format::Three).into());
    } else if desired.path.is_none() || desired.node.is_none() {
        return Err(Error::invalid("to register a volume, give its `node_id` and its `host_path`"));
    } else if !desired.record.parameters.is_empty() {
        return Err(Error::invalid("a registered folder keeps its owner and mode, so it takes no `parameters`"));
    }
    put(&cx, desired).await
}

async fn put(cx: &Context, desired: DesiredVolume) -> Result<Json<VolumeReceipt>> {
    let namespace = &desired.record.namespace;
    audit_as_volume(cx, namespace, &desired.name);
    let lock_number = VolumeId::derived(&[namespace, &desired.name]).bits() as usize % NAME_LOCK_COUNT;
    let _lock = NAME_LOCKS[lock_number].lock().await;
    let latest = cx.server.read().await?;
    let state = latest.with_volume_records();
    let (node, record) = match desired.existing(&state)? {
        Some(volume) if desired.is_met_by(&volume) => return receipt(cx, &state, volume.id, &desired, false),
        Some(volume) => desired.edit_of(&state, &volume)?,
        None => (desired.constraints().choose_node(&state).map_err(Error::invalid)?, desired.record.clone()),
    };
    let name = desired.name.clone();
    let call = match (desired.path.clone(), state.node(node)) {
        (Some(_), Some(node)) if node.info.format() < Format::Three => {
            let message = format_args!("node {:?} must be upgraded to answer this", node.info.name);
            return Err(Error::new(StatusCode::NOT_IMPLEMENTED, message));
        }
        (Some(path), _) => Call::RegisterVolume { name, volume: record.clone(), path },
        (None, _) => Call::PutVolume { name, volume: record.clone() },
    };
    node_calls::call(cx, node, call).await?;
    let is_stored = |state: &State| state.volume(record.id).is_some_and(|volume| volume.dynamic() == Some(&record));
    receipt(cx, &wait_until_stored(cx, is_stored).await?, record.id, &desired, true)
}

fn receipt(
    cx: &Context,
    state: &State,
    id: VolumeId,
    desired: &DesiredVolume,
    changed: bool,
) -> Result<Json<VolumeReceipt>> {
    let volume = state.volume(id).ok_or_else(|| Error::not_found(format_args!("volume {id}")))?;
    let warnings =
        if desired.names_capacity { "A host volume's capacity is neither limited nor reserved." } else { "" };
    let receipt =
        VolumeReceipt { volume: views::volume::full(state, volume), warnings: warnings.into(), changed: Some(changed) };
    Ok(cx.json(receipt)?.with_index(state.index()))
}

/// What a request to create or register a volume asks for.
struct DesiredVolume {
    name: String,
    record: Dynamic,
    /// Whether the request edits the volume that has the record's id.
    is_edit: bool,
    node: Option<NodeId>,
    pool: Option<String>,
    selectors: Vec<Selector>,
    names_capacity: bool,
    /// The directory to register.
    path: Option<PathBuf>,
}

impl DesiredVolume {
    fn read(cx: &Context, request: Unchecked<Body<VolumeRequest>>, registered: bool) -> Result<Self> {
        let (namespace, spec) = request.authorize(cx, |Body(request)| {
            let namespace = request.volume.namespace.clone().unwrap_or_else(|| cx.namespace().to_owned());
            Ok::<_, Error>((namespace.clone(), (namespace, request.volume)))
        })?;
        if cx.state.namespace(&namespace).is_none() {
            return Err(Error::invalid(format_args!("there is no namespace {namespace:?}")));
        }
        if let Some(plugin) = spec.plugin_id.filter(|plugin| plugin != MKDIR) {
            return Err(Error::invalid(format_args!(
                "drover does not support the volume plugin {plugin:?}, only {MKDIR}"
            )));
        }
        let name = spec.name.ok_or(DecodeError::MissingField("Name"))?;
        if name.len() > NAME_BYTES_MAX || name.contains(char::is_control) {
            return Err(Error::invalid(format_args!("a volume's name is up to {NAME_BYTES_MAX} bytes of plain text")));
        }
        let record = Dynamic {
            id: spec.id.unwrap_or_else(|| VolumeId::from_bits(cx.server.random_bits())),
            namespace,
            modes: spec.requested_capabilities.into_iter().map(access_mode).collect::<Result<_>>()?,
            parameters: spec.parameters,
            created: cx.server.now(),
            registered,
        };
        Ok(Self {
            name,
            record,
            is_edit: spec.id.is_some(),
            node: spec.node_id,
            pool: spec.node_pool.filter(|pool| pool != ALL_POOL),
            selectors: spec.constraints.into_iter().map(selector).collect::<Result<_>>()?,
            names_capacity: [spec.requested_capacity_min_bytes, spec.requested_capacity_max_bytes, spec.capacity_bytes]
                != [0; 3],
            path: spec.host_path.filter(|_| registered),
        })
    }

    fn constraints(&self) -> VolumeConstraints<'_> {
        VolumeConstraints {
            namespace: &self.record.namespace,
            name: &self.name,
            node: self.node,
            pool: self.pool.as_deref(),
            selectors: &self.selectors,
        }
    }

    /// The volume that the request is about, if it is there already.
    fn existing(&self, state: &State) -> Result<Option<Arc<VolumeRecord>>> {
        let is_own = |volume: &&Arc<VolumeRecord>| volume.namespace() == Some(&self.record.namespace);
        if self.is_edit {
            let id = self.record.id;
            let found = state.volume(id).filter(is_own).ok_or_else(|| Error::not_found(format_args!("volume {id}")))?;
            if found.name != self.name || self.node.is_some_and(|node| Some(node) != found.node()) {
                return Err(Error::invalid(
                    "a volume's name cannot be changed, and its node only by `drover volume move`",
                ));
            }
            return Ok(Some(found.clone()));
        }
        let is_in_place = |volume: &&Arc<VolumeRecord>| {
            let is_moved = matches!(volume.status, VolumeStatus::Stale | VolumeStatus::Receiving(_));
            let is_suitable = |node| state.node(node).is_none_or(|node| self.constraints().allows(node));
            !is_moved && volume.node().is_some_and(|node| self.node.is_none_or(|id| id == node) && is_suitable(node))
        };
        let found: Vec<_> = state.volumes_named(&self.name).filter(is_own).filter(is_in_place).collect();
        match (found.iter().find(|volume| self.is_met_by(volume)), &found[..]) {
            (Some(&same), _) | (None, &[same]) => Ok(Some(same.clone())),
            (None, []) => Ok(None),
            (None, _) => Err(Error::invalid(format_args!(
                "{} volumes are called {:?}: give the `id` or `node_id` of the one to change",
                found.len(),
                self.name
            ))),
        }
    }

    /// Whether `volume` is already all that is asked for.
    fn is_met_by(&self, volume: &VolumeRecord) -> bool {
        let Backing::Local { host_volume: local, .. } = &volume.backing else { return false };
        let is_same =
            |stored: &Dynamic| *stored == Dynamic { id: stored.id, created: stored.created, ..self.record.clone() };
        local.dynamic.as_ref().is_some_and(is_same) && self.path.as_ref().is_none_or(|path| *path == local.path)
    }

    /// The node of `volume`, and its record after the edit.
    fn edit_of(&self, state: &State, volume: &VolumeRecord) -> Result<(NodeId, Dynamic)> {
        let name = &volume.name;
        let (node, old) = volume.node().zip(volume.dynamic()).ok_or_else(|| Error::invalid("the volume is static"))?;
        if old.registered != self.record.registered {
            let verb = if old.registered { "register" } else { "create" };
            return Err(Error::invalid(format_args!(
                "there is a volume {name:?} already: `drover volume {verb}` changes it"
            )));
        } else if volume.status != VolumeStatus::Ready {
            return Err(Rejection::from(VolumeRejection::NotReady { name: name.clone(), status: volume.status }).into());
        }
        let user = state.allocs_using(volume.id).find(|alloc| !alloc.has_ended());
        if let Some(user) = user.filter(|_| old.modes != self.record.modes) {
            return Err(Error::invalid(format_args!("volume {name:?} is in use by allocation {}", user.id.short())));
        }
        Ok((node, Dynamic { id: old.id, created: old.created, ..self.record.clone() }))
    }
}

fn access_mode(capability: RequestedCapability) -> Result<AccessMode> {
    if let Some(other) = capability.attachment_mode.filter(|mode| mode != FILE_SYSTEM) {
        return Err(Error::invalid(format_args!(
            "a host volume is attached only as {FILE_SYSTEM:?}, not as {other:?}"
        )));
    }
    capability.access_mode.ok_or(DecodeError::MissingField("AccessMode").into())
}

fn selector(VolumeConstraint { l_target, r_target, operand }: VolumeConstraint) -> Result<Selector> {
    let operator = serde_json::from_value(operand.as_deref().unwrap_or("=").into()).map_err(Error::invalid)?;
    match (Constraint { attribute: l_target, operator, value: r_target }).rule().map_err(Error::invalid)? {
        Rule::Select(selector) => Ok(selector),
        _ => Err(Error::invalid("a volume's constraint can test only the node itself")),
    }
}
