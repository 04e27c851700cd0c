//! Making a dynamic host volume, or registering a folder as one. Its node does it, and then describes it to the servers.

use std::path::PathBuf;
use std::sync::Arc;

use axum::response::Response;
use drover_model::acl::Capability;
use drover_model::job::{Constraint, Rule, Selector};
use drover_model::node::Node;
use drover_model::volume::{AccessMode, Backing, Dynamic, FILE_SYSTEM, MKDIR, VolumeRecord, VolumeStatus};
use drover_model::{ALL_POOL, Facts, Format, NodeId, VolumeId};
use drover_protocol::call::Call;
use drover_state::{Rejection, State, VolumeRejection};
use serde_json::json;
use tokio::sync::Mutex;

use super::stored;
use crate::context::{Context, with_index};
use crate::endpoints::calls::{ask, too_old};
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::volume::HostVolumeView;

const NAME_BYTES_MAX: usize = 128;
const LOCKS: usize = 64;

/// Requests for one name take turns, or the same file sent twice at once would make two volumes.
static TURNS: [Mutex<()>; LOCKS] = [const { Mutex::const_new(()) }; LOCKS];

/// What a request to create a volume asks for.
struct Wanted {
    name: String,
    record: Dynamic,
    /// Whether it is an edit of the volume with that id.
    exists: bool,
    node: Option<NodeId>,
    pool: Option<String>,
    selectors: Vec<Selector>,
    names_capacity: bool,
    /// The folder to register.
    path: Option<PathBuf>,
}

impl Wanted {
    fn read(cx: &Context, fields: &mut Fields, registered: bool) -> Result<Self> {
        let namespace = fields.text("Namespace")?.unwrap_or_else(|| cx.namespace().to_owned());
        cx.require(if registered { Capability::HostVolumeRegister } else { Capability::HostVolumeCreate }, &namespace)?;
        cx.state
            .namespace(&namespace)
            .ok_or_else(|| Error::invalid(format_args!("there is no namespace {namespace:?}")))?;
        if let Some(plugin) = fields.text("PluginID")?.filter(|plugin| plugin != MKDIR) {
            return Err(Error::invalid(format_args!(
                "drover does not support the volume plugin {plugin:?}, only {MKDIR}"
            )));
        }
        let name = fields.name("Name", "")?;
        if name.len() > NAME_BYTES_MAX || name.contains(char::is_control) {
            return Err(Error::invalid(format_args!("a volume's name is up to {NAME_BYTES_MAX} bytes of plain text")));
        }
        let id = fields.text("ID")?.map(|id| id.parse()).transpose().map_err(Error::invalid)?;
        let capacity = [fields.take::<u64>("RequestedCapacityMinBytes")?, fields.take("RequestedCapacityMaxBytes")?];
        let record = Dynamic {
            id: id.unwrap_or_else(|| VolumeId::from_bits(cx.server.random_bits())),
            namespace,
            modes: fields.objects("RequestedCapabilities", mode)?,
            parameters: fields.take("Parameters")?,
            created: cx.server.now(),
            registered,
        };
        let size = fields.take::<u64>("CapacityBytes")?;
        let path = fields.text("HostPath")?.map(PathBuf::from).filter(|_| registered);
        Ok(Self {
            name,
            record,
            exists: id.is_some(),
            node: fields.text("NodeID")?.map(|id| id.parse()).transpose().map_err(Error::invalid)?,
            pool: fields.text("NodePool")?.filter(|pool| pool != ALL_POOL),
            selectors: fields.objects("Constraints", selector)?,
            names_capacity: capacity != [0, 0] || size > 0,
            path,
        })
    }

    fn suits(&self, node: &Node) -> bool {
        let facts = Facts::new(&*node.info);
        self.pool.as_ref().is_none_or(|pool| *pool == node.info.pool)
            && self.selectors.iter().all(|it| it.matches(&facts))
    }

    /// The volume that the request is about, if it is there already.
    fn existing(&self, state: &State) -> Result<Option<Arc<VolumeRecord>>> {
        let is_own = |volume: &&Arc<VolumeRecord>| volume.namespace() == Some(&self.record.namespace);
        if self.exists {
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
            let is_copy = matches!(volume.status, VolumeStatus::Stale | VolumeStatus::Receiving(_));
            let is_suitable = |node| state.node(node).is_none_or(|node| self.suits(node));
            !is_copy && volume.node().is_some_and(|node| self.node.is_none_or(|id| id == node) && is_suitable(node))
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
        let Backing::Local { folder, .. } = &volume.backing else { return false };
        let is_same = |it: &Dynamic| *it == Dynamic { id: it.id, created: it.created, ..self.record.clone() };
        folder.dynamic.as_ref().is_some_and(is_same) && self.path.as_ref().is_none_or(|path| *path == folder.path)
    }

    /// The record that `volume` has after the edit.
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

    /// The one with the fewest volumes, of those that will do.
    fn choose_node(&self, state: &State) -> Result<NodeId> {
        let mut nodes: Vec<_> = state.nodes(..).collect();
        let mut keep = |what: String, test: &dyn Fn(&Node) -> bool| {
            nodes.retain(|node| test(node));
            if nodes.is_empty() {
                Err(Error::invalid(format_args!("no node can take the volume: none {what}")))
            } else {
                Ok(())
            }
        };
        if let Some(id) = self.node {
            keep(format!("has the id {id}"), &|node| node.id() == id)?;
        }
        if let Some(pool) = &self.pool {
            keep(format!("is in the pool {pool:?}"), &|node| node.info.pool == *pool)?;
        }
        for selector in &self.selectors {
            keep(format!("of those left has {selector}"), &|node| selector.matches(&Facts::new(&*node.info)))?;
        }
        keep("of those left is ready and eligible".into(), &Node::takes_work)?;
        keep(format!("of those left is without a volume {:?}", self.name), &|node| {
            !node.info.volumes.contains_key(&self.name)
        })?;
        Ok(nodes.iter().map(|node| (node.info.volumes.len(), node.id())).min().unwrap_or_default().1)
    }
}

fn mode(fields: &mut Fields) -> Result<AccessMode> {
    if let Some(other) = fields.text("AttachmentMode")?.filter(|mode| mode != FILE_SYSTEM) {
        return Err(Error::invalid(format_args!(
            "a host volume is attached only as {FILE_SYSTEM:?}, not as {other:?}"
        )));
    }
    fields.name("AccessMode", "")?.parse().map_err(Error::invalid)
}

fn selector(fields: &mut Fields) -> Result<Selector> {
    let (left, right) = (fields.take::<String>("LTarget")?, fields.take::<String>("RTarget")?);
    let written =
        json!({"LTarget": left, "RTarget": right, "Operand": fields.text("Operand")?.as_deref().unwrap_or("=")});
    match serde_json::from_value::<Constraint>(written).map_err(Error::invalid)?.rule().map_err(Error::invalid)? {
        Rule::Select(selector) => Ok(selector),
        _ => Err(Error::invalid("a volume's constraint can test only the node itself")),
    }
}

pub(in crate::endpoints) async fn create(cx: Context) -> Result<Response> {
    let wanted = read_request(&cx, false).await?;
    put(&cx, wanted).await
}

/// A path may be anything on the node, which is why its route asks for the right to change nodes too.
pub(in crate::endpoints) async fn register(cx: Context) -> Result<Response> {
    let wanted = read_request(&cx, true).await?;
    if !cx.state.has_volume_records() {
        return Err(Rejection::TooNew(Format::Three).into());
    } else if wanted.path.is_none() || wanted.node.is_none() {
        return Err(Error::invalid("to register a volume, give its `node_id` and its `host_path`"));
    } else if !wanted.record.parameters.is_empty() {
        return Err(Error::invalid("a registered folder keeps its owner and mode, so it takes no `parameters`"));
    }
    put(&cx, wanted).await
}

async fn read_request(cx: &Context, registered: bool) -> Result<Wanted> {
    cx.fields().await?.read(|fields| {
        fields.take::<bool>("PolicyOverride")?;
        fields.take::<Fields>("Volume")?.read(|fields| Wanted::read(cx, fields, registered))
    })
}

async fn put(cx: &Context, wanted: Wanted) -> Result<Response> {
    cx.object.get_or_init(|| crate::audit::Object::volume(&wanted.record.namespace, &wanted.name));
    let turn = VolumeId::derived(&[&wanted.record.namespace, &wanted.name]).bits() as usize % LOCKS;
    let _turn = TURNS[turn].lock().await;
    let latest = cx.server.read().await?;
    let state = latest.with_volume_records();
    let (node, record) = match wanted.existing(&state)? {
        Some(volume) if wanted.is_met_by(&volume) => return answer(cx, &state, volume.id, &wanted, false),
        Some(volume) => wanted.edit_of(&state, &volume)?,
        None => (wanted.choose_node(&state)?, wanted.record.clone()),
    };
    let name = wanted.name.clone();
    let call = match (wanted.path.clone(), state.node(node)) {
        (Some(_), Some(node)) if node.info.format() < Format::Three => return Err(too_old(node)),
        (Some(path), _) => Call::RegisterVolume { name, volume: record.clone(), path },
        (None, _) => Call::PutVolume { name, volume: record.clone() },
    };
    ask(cx, node, call).await?;
    let state = stored(cx, |state| state.volume(record.id).is_some_and(|it| it.dynamic() == Some(&record))).await?;
    answer(cx, &state, record.id, &wanted, true)
}

fn answer(cx: &Context, state: &State, id: VolumeId, wanted: &Wanted, has_changed: bool) -> Result<Response> {
    let volume = state.volume(id).map(|volume| HostVolumeView::new(state, volume));
    let warning = if wanted.names_capacity { "A host volume's capacity is neither limited nor reserved." } else { "" };
    Ok(with_index(cx.json(json!({"Volume": volume, "Warnings": warning, "Changed": has_changed}))?, state.index()))
}
