//! Dynamic host volumes. Each node keeps its own, and the servers know them from its description.

use std::time::Duration;

use axum::response::Response;
use drover_model::acl::{Capability, Resource};
use drover_model::alloc::Alloc;
use drover_model::job::{Constraint, Rule, Selector};
use drover_model::node::Node;
use drover_model::volume::{AccessMode, Dynamic, FILE_SYSTEM, MKDIR};
use drover_model::{ALL_POOL, Facts, Job, NodeId, VolumeId};
use drover_protocol::call::Call;
use drover_state::State;
use serde_json::{Value, json};

use super::calls::ask;
use crate::context::{Context, with_index};
use crate::error::{Error, Result};
use crate::fields::Fields;
use crate::views::alloc::{AllocStub, Extras};

const NAME_BYTES_MAX: usize = 128;
/// How long an answer waits for the node's new description to be stored.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(crate) struct Found<'a> {
    node: &'a Node,
    pub name: &'a str,
    pub record: &'a Dynamic,
}

pub(crate) fn named((node, name): &(std::sync::Arc<Node>, String)) -> Option<Found<'_>> {
    Some(Found { node, name, record: node.info.volumes.get(name)?.dynamic.as_ref()? })
}

pub(super) fn all(state: &State) -> impl Iterator<Item = Found<'_>> {
    state.nodes(..).flat_map(|node| {
        node.info
            .volumes
            .iter()
            .filter_map(move |(name, volume)| Some(Found { node, name, record: volume.dynamic.as_ref()? }))
    })
}

fn find<'a>(state: &'a State, namespace: &str, id: VolumeId) -> Result<Found<'a>> {
    let found = all(state).find(|found| found.record.id == id && found.record.namespace == namespace);
    found.ok_or_else(|| Error::not_found(format_args!("volume {id}")))
}

impl<'a> Found<'a> {
    fn users(self, state: &'a State) -> impl Iterator<Item = &'a Alloc> {
        let uses = move |alloc: &Alloc| {
            let group = state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
            let mut volumes = group.into_iter().flat_map(|group| group.volumes.values());
            volumes.any(|volume| volume.claim(&alloc.job.namespace, alloc.copy).source == self.name)
        };
        state
            .allocs_on_node(self.node.id())
            .map(|alloc| &**alloc)
            .filter(move |alloc| !alloc.has_ended() && uses(alloc))
    }

    pub(crate) fn view(self) -> Value {
        let Self { node, name, record } = self;
        let modes = record.modes.iter().map(|mode| json!({"AccessMode": mode, "AttachmentMode": FILE_SYSTEM}));
        json!({
            "ID": record.id,
            "Name": name,
            "Namespace": record.namespace,
            "PluginID": MKDIR,
            "NodeID": node.id(),
            "NodePool": node.info.pool,
            "State": if node.status == drover_model::node::NodeStatus::Ready { "ready" } else { "unavailable" },
            "HostPath": node.info.volumes[name].path,
            "CapacityBytes": 0,
            "RequestedCapabilities": modes.collect::<Vec<_>>(),
            "Parameters": record.parameters,
            "CreateTime": record.created.0,
            "ModifyTime": node.modified.at.0,
            "CreateIndex": node.created.index,
            "ModifyIndex": node.modified.index,
        })
    }
}

pub(super) fn list(cx: &Context) -> Result<Response> {
    let kind = cx.text("type").unwrap_or("host");
    if !["host", "csi"].contains(&kind) {
        return Err(Error::invalid(format_args!("`type={kind}`: expected host or csi")));
    }
    let is_wanted = |Found { node, record, .. }: &Found| {
        kind == "host"
            && cx.scope.covers(&record.namespace)
            && record.id.to_string().starts_with(cx.prefix())
            && node.id().to_string().starts_with(cx.text("node_id").unwrap_or_default())
            && MKDIR.starts_with(cx.text("plugin_id").unwrap_or_default())
            && cx.text("node_pool").is_none_or(|pool| pool == node.info.pool)
    };
    let mut found: Vec<_> = all(&cx.state).filter(is_wanted).collect();
    found.sort_by_key(|found| found.record.id);
    cx.page(found.into_iter(), |found| found.record.id.to_string(), |found| found.view())
}

pub(super) fn read(cx: &Context) -> Result<Response> {
    let found = find(&cx.state, cx.namespace(), cx.id()?)?;
    let users = found.users(&cx.state).filter(|alloc| cx.require(Capability::ReadJob, &alloc.job.namespace).is_ok());
    let mut view = found.view();
    view["Allocations"] = json!(
        users
            .map(|alloc| AllocStub::new(&cx.state, alloc, Extras { resources: false, task_states: true }))
            .collect::<Vec<_>>()
    );
    cx.json(view)
}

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
}

impl Wanted {
    fn read(cx: &Context, fields: &mut Fields) -> Result<Self> {
        let namespace = fields.text("Namespace")?.unwrap_or_else(|| cx.namespace().to_owned());
        cx.require(Capability::HostVolumeCreate, &namespace)?;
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
        };
        Ok(Self {
            name,
            record,
            exists: id.is_some(),
            node: fields.text("NodeID")?.map(|id| id.parse()).transpose().map_err(Error::invalid)?,
            pool: fields.text("NodePool")?.filter(|pool| pool != ALL_POOL),
            selectors: fields.objects("Constraints", selector)?,
            names_capacity: capacity != [0, 0],
        })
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

pub(super) async fn create(cx: Context) -> Result<Response> {
    let wanted = cx.fields().await?.read(|fields| {
        fields.take::<bool>("PolicyOverride")?;
        fields.take::<Fields>("Volume")?.read(|fields| Wanted::read(&cx, fields))
    })?;
    let mut record = wanted.record.clone();
    cx.object.get_or_init(|| crate::audit::Object::volume(&record.namespace, &wanted.name));
    let node = if wanted.exists {
        let found = find(&cx.state, &record.namespace, record.id)?;
        if found.name != wanted.name || wanted.node.is_some_and(|node| node != found.node.id()) {
            return Err(Error::invalid("a volume's name and node cannot be changed"));
        } else if found.record.modes != record.modes {
            refuse_in_use(&cx, found)?;
        }
        record.created = found.record.created;
        found.node.id()
    } else {
        wanted.choose_node(&cx.state)?
    };
    ask(&cx, node, Call::PutVolume { name: wanted.name, volume: record.clone() }).await?;
    let state = stored(&cx, node, |volumes| volumes.contains(&&record)).await?;
    let warning = if wanted.names_capacity { "The mkdir plugin does not limit or reserve capacity." } else { "" };
    let answer = json!({"Volume": find(&state, &record.namespace, record.id)?.view(), "Warnings": warning});
    Ok(with_index(cx.json(answer)?, state.index()))
}

pub(super) async fn delete(cx: Context) -> Result<Response> {
    let id = cx.id()?;
    let found = find(&cx.state, cx.namespace(), id)?;
    refuse_in_use(&cx, found)?;
    ask(&cx, found.node.id(), Call::DeleteVolume { id }).await?;
    let state = stored(&cx, found.node.id(), |volumes| volumes.iter().all(|volume| volume.id != id)).await?;
    Ok(with_index(cx.json(json!({}))?, state.index()))
}

fn refuse_in_use(cx: &Context, found: Found) -> Result<()> {
    found.users(&cx.state).next().map_or(Ok(()), |alloc| {
        Err(Error::invalid(format_args!("volume {:?} is in use by allocation {}", found.name, alloc.id.short())))
    })
}

/// The first state in which the node's dynamic volumes pass the test.
async fn stored(cx: &Context, node: NodeId, test: impl Fn(Vec<&Dynamic>) -> bool) -> Result<std::sync::Arc<State>> {
    let mut states = cx.server.watch();
    let passes = |state: &std::sync::Arc<State>| {
        state
            .node(node)
            .is_some_and(|node| test(node.info.volumes.values().flat_map(|volume| &volume.dynamic).collect()))
    };
    let state = tokio::time::timeout(STORE_TIMEOUT, states.wait_for(passes)).await;
    state.ok().and_then(|state| Some(state.ok()?.clone())).ok_or_else(|| {
        Error::new(axum::http::StatusCode::GATEWAY_TIMEOUT, "the node has done it, but has not told the servers yet")
    })
}

/// Whoever submits a job must be allowed to mount each of its volumes.
pub(super) fn require_mounts(cx: &Context, job: &Job) -> Result<()> {
    job.groups.iter().flat_map(|group| group.volumes.values().map(move |volume| (group, volume))).try_for_each(
        |(group, volume)| {
            let copies = if volume.per_alloc { group.count.max(1) } else { 1 };
            (0..copies).map(|copy| volume.claim(&job.namespace, copy)).try_for_each(|claim| {
                let needed = if claim.writes { Capability::MountReadwrite } else { Capability::MountReadonly };
                cx.caller.require(needed, &Resource::HostVolume, &claim.source)
            })
        },
    )
}
