//! drover's own service catalog: the registrations that nodes report, by service name.

use std::sync::Arc;

use drover_model::alloc::Alloc;
use drover_model::alloc::service::{Catalog, Endpoint, Health, Registration};
use drover_model::{AllocId, Index, JobKey, NodeId, Stamp};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use crate::{EventKind, EventSubject, Rejection, State, Table, Txn};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Services {
    by_name: OrdMap<Key, Named>,
    pub(crate) modified: Index,
}

/// A namespace and a service name. The name is in lower case, since DNS ignores case.
type Key = (String, String);

fn key(namespace: &str, name: &str) -> Key {
    (namespace.to_owned(), name.to_ascii_lowercase())
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Named {
    by_id: OrdMap<String, Arc<Instance>>,
    modified: Index,
}

impl Named {
    fn listed(&self) -> impl Iterator<Item = &Instance> {
        self.by_id.values().map(|instance| &**instance).filter(|instance| !instance.deleted)
    }
}

/// A service registration of a live allocation, on a node that is up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Instance {
    pub registration: Registration,
    pub job: JobKey,
    pub alloc: AllocId,
    pub node: NodeId,
    pub created: Stamp,
    pub modified: Stamp,
    /// Whether a user has deleted the instance. It is kept, or its node's next report would register it again.
    deleted: bool,
}

impl State {
    /// All instances, healthy or not, by namespace and name.
    pub fn instances(&self) -> impl Iterator<Item = &Instance> {
        self.services.by_name.values().flat_map(Named::listed)
    }

    /// The instances of one service, healthy or not.
    pub fn instances_of<'a>(&'a self, namespace: &str, name: &'a str) -> impl Iterator<Item = &'a Instance> + use<'a> {
        let named = self.services.by_name.get(&key(namespace, name)).into_iter();
        named.flat_map(Named::listed).filter(move |instance| instance.registration.name == name)
    }

    /// The names of a namespace's services, in lower case and in order.
    pub fn service_names<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a str> {
        let later = self.services.by_name.range(key(namespace, "")..).map(|(key, _)| key);
        later.take_while(move |(own, _)| own == namespace).map(|(_, name)| name.as_str())
    }

    /// Like [`Self::instances_of`], but the name's letter case is ignored.
    pub fn instances_like(&self, namespace: &str, name: &str) -> impl Iterator<Item = &Instance> + use<'_> {
        self.services.by_name.get(&key(namespace, name)).into_iter().flat_map(Named::listed)
    }

    /// The healthy instances of a service, with both names in any letter case.
    pub fn discover(&self, namespace: &str, name: &str) -> Vec<Endpoint> {
        let namespaces = self.namespaces().filter(|known| known.name.eq_ignore_ascii_case(namespace));
        let best = namespaces.min_by_key(|known| known.name != namespace);
        let named = best.and_then(|known| self.services.by_name.get(&key(&known.name, name)));
        let all = named.into_iter().flat_map(Named::listed).map(|instance| &instance.registration);
        all.filter(|registration| registration.health() == Health::Passing)
            .map(|registration| registration.endpoint.clone())
            .collect()
    }

    /// The index of the latest change to one service.
    pub fn service_modified(&self, namespace: &str, name: &str) -> Index {
        self.services.by_name.get(&key(namespace, name)).map_or(self.modified(Table::Services), |named| named.modified)
    }
}

impl Txn<'_> {
    /// Brings the catalog in step with an allocation and its node. `before` is what the allocation last reported.
    pub(crate) fn list_services(&mut self, before: &[Registration], alloc: &Alloc) {
        let serves = !alloc.progress.services.is_empty() && alloc.is_live() && self.state.node_is_up(alloc.node);
        let is_listed = |registration: &&Registration| {
            serves && registration.catalog == Catalog::Own && registration.error.is_none()
        };
        let listed: Vec<_> = alloc.progress.services.iter().filter(is_listed).collect();
        for gone in before.iter().filter(|old| !listed.iter().any(|new| (&new.id, &new.name) == (&old.id, &old.name))) {
            self.edit_instance(key(&alloc.job.namespace, &gone.name), &gone.id, |old| {
                old.filter(|old| old.alloc != alloc.id).cloned()
            });
        }
        let now = self.now;
        for registration in listed {
            self.edit_instance(key(&alloc.job.namespace, &registration.name), &registration.id, |old| match old {
                // No node can change what another allocation has registered.
                Some(old) if old.alloc != alloc.id => Some(old.clone()),
                Some(old) => Some(Instance { registration: registration.clone(), ..old.clone() }),
                None => {
                    let registration = registration.clone();
                    let job = alloc.job.clone();
                    let node = alloc.node;
                    Some(Instance {
                        registration,
                        job,
                        alloc: alloc.id,
                        node,
                        created: now,
                        modified: now,
                        deleted: false,
                    })
                }
            });
        }
    }

    /// Updates the catalog for a node that has gone down or come back.
    pub(crate) fn list_services_on(&mut self, node: NodeId) {
        let allocs = self.state.allocs_on_node(node).filter(|alloc| !alloc.progress.services.is_empty());
        for alloc in allocs.cloned().collect::<Vec<_>>() {
            self.list_services(&alloc.progress.services, &alloc);
        }
    }

    pub(crate) fn delete_instance(&mut self, namespace: &str, name: &str, id: &str) -> Result<(), Rejection> {
        if !self.state.instances_of(namespace, name).any(|instance| instance.registration.id == id) {
            return Err(Rejection::NoSuchInstance { service: name.to_owned(), id: id.to_owned() });
        }
        self.edit_instance(key(namespace, name), id, |old| Some(Instance { deleted: true, ..old?.clone() }));
        Ok(())
    }

    /// Edits one instance. An edit that changes nothing wakes no reader.
    fn edit_instance(&mut self, key: Key, id: &str, edit: impl FnOnce(Option<&Instance>) -> Option<Instance>) {
        let table = &mut self.state.services;
        let old = table.by_name.get(&key).and_then(|named| named.by_id.get(id)).map(|old| &**old);
        let new = edit(old);
        if new.as_ref() == old {
            return;
        }
        let named = table.by_name.entry(key.clone()).or_default();
        let new = new.map(|new| Arc::new(Instance { modified: self.now, ..new }));
        let old = match &new {
            Some(new) => named.by_id.insert(id.to_owned(), new.clone()),
            None => named.by_id.remove(id),
        };
        named.modified = self.now.index;
        table.modified = self.now.index;
        if named.by_id.is_empty() {
            table.by_name.remove(&key);
        }
        match [old, new].map(|instance| instance.filter(|instance| !instance.deleted)) {
            [_, Some(listed)] => self.emit(EventKind::ServiceRegistration, EventSubject::Instance(listed)),
            [Some(gone), None] => self.emit(EventKind::ServiceDeregistration, EventSubject::Instance(gone)),
            [None, None] => {}
        }
    }
}
