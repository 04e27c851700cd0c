//! Fills in a service block and its checks, and finds their addresses.

use std::sync::Arc;
use std::time::Duration;

use drover_model::NodeId;
use drover_model::alloc::AllocatedPort;
use drover_model::job::interpolate::{Filled, Scope, env_name};
use drover_model::job::{
    AddressMode, Check, CheckKind, NumberedService, Service, Texts, check_service_name, registration_id,
};
use drover_model::node::DEFAULT_HOST_NETWORK;
use drover_model::service::{Catalog, CheckState, Endpoint, Health, Registration};
use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Method};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::listing::{self, ConsulService};
use super::probe::{self, Http, Probe};
use crate::allocation::Allocation;
use crate::driver::Setup;
use crate::network_access::NetworkAccess;
use crate::redact::Redactor;
use crate::site::{Site, now};
use crate::web::Target;

const NOT_IN_A_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub(super) struct ResolvedService {
    pub registration: Registration,
    pub checks: Vec<ResolvedCheck>,
    pub listing: Option<ConsulService>,
    /// For what its checks and Consul say.
    pub redactor: Redactor,
}

pub(super) struct ResolvedCheck {
    pub probe: Probe,
    pub interval: Duration,
    pub timeout: Duration,
    pub by_consul: bool,
}

/// It may block. A block that cannot be filled in gives a registration that says why.
pub(super) fn resolve(
    site: &Site,
    work: Arc<Allocation>,
    node: NodeId,
    entry: &NumberedService,
    catalog: Catalog,
) -> ResolvedService {
    let (task, service) = (entry.task.as_deref(), &*entry.service);
    let id = |serial| registration_id(node, work.id(), serial);
    let blank = Registration { id: id(entry.serial), task: entry.task.clone(), ..Registration::default() };
    let main = work.group().tasks.iter().find(|task| task.lifecycle.is_none()).map(|task| &*task.name);
    let started = task.or(service.task.as_deref()).or(main).unwrap_or_default();
    let resolved = setup(site, &work, started, task.is_none()).and_then(|setup| {
        let mut filler =
            Resolver { site, work: &work, task, service, scope: setup.scope()?, redactor: setup.redactor() };
        filler.service(Registration { catalog, ..blank.clone() }, entry.checks.iter().copied().map(id))
    });
    resolved.unwrap_or_else(|why| {
        let name = service.name_in(&work.job, work.group(), task);
        ResolvedService {
            registration: Registration { name, fault: Some(why), ..blank },
            checks: Vec::new(),
            listing: None,
            redactor: Redactor::default(),
        }
    })
}

/// Finds, before a task starts, the texts of its own and its group's services that cannot be filled in.
pub(crate) fn validate(site: &Site, work: &Arc<Allocation>, starting: &str) -> Result<(), String> {
    let own = work.group().task(starting).map_or(&[][..], |task| &task.services);
    for (task, services) in [(None, &work.group().services[..]), (Some(starting), own)] {
        let Some(first) = services.first() else { continue };
        let setup = setup(site, work, starting, task.is_none())?;
        let mut filler =
            Resolver { site, work, task, service: first, scope: setup.scope()?, redactor: Redactor::default() };
        for service in services {
            filler.service = service;
            filler.validate()?;
        }
    }
    Ok(())
}

/// Even for the group it needs a task that is ready to run, since the user of another may not be known yet.
fn setup(site: &Site, work: &Arc<Allocation>, task: &str, for_group: bool) -> Result<Setup, String> {
    site.setup(work.clone(), task).map(|setup| if for_group { setup.for_group() } else { setup })
}

struct Resolver<'a> {
    site: &'a Site,
    work: &'a Allocation,
    /// The task whose block it is.
    task: Option<&'a str>,
    service: &'a Service,
    scope: Scope<'a>,
    redactor: Redactor,
}

impl Resolver<'_> {
    fn text(&mut self, what: &str, text: &str) -> Result<String, String> {
        self.scope.fill(text).map(Filled::into_exposed).map_err(|error| format!("{what}: {error}"))
    }

    fn strict(&mut self, what: &str, text: &str) -> Result<String, String> {
        self.scope.fill_strict(text).map(Filled::into_exposed).map_err(|error| format!("{what}: {error}"))
    }

    fn maybe(&mut self, what: &str, text: &Option<String>) -> Result<Option<String>, String> {
        text.as_ref().map(|text| self.strict(what, text)).transpose()
    }

    fn all(&mut self, what: &str, texts: &[String]) -> Result<Vec<String>, String> {
        texts.iter().map(|text| self.text(what, text)).collect()
    }

    fn values(&mut self, what: &str, texts: &Texts) -> Result<Texts, String> {
        texts.iter().map(|(key, text)| Ok((self.text(what, key)?, self.text(what, text)?))).collect()
    }

    fn name(&mut self) -> Result<String, String> {
        let written = self.service.name_in(&self.work.job, self.work.group(), self.task);
        let name = self.strict("a service's name", &written)?;
        check_service_name(&name).map_err(|error| format!("the service {written:?}, once filled in: {error}"))?;
        Ok(name)
    }

    /// All that needs no running task.
    fn validate(&mut self) -> Result<(), String> {
        let service = self.service;
        self.name()?;
        self.all("a service's tags", &service.tags)?;
        self.values("a service's meta", &service.meta)?;
        if self.work.placement.canary {
            self.all("a service's canary_tags", &service.canary_tags)?;
            self.values("a service's canary_meta", &service.canary_meta)?;
        }
        self.values("a service's tagged_addresses", &service.tagged_addresses)?;
        self.maybe("a service's address", &service.address)?;
        for check in &service.checks {
            for text in [&check.path, &check.method, &check.protocol, &check.grpc_service, &check.tls_server_name] {
                self.maybe("a check", text)?;
            }
            for text in check.name.iter().chain(&check.body).chain(check.header.values().flatten()) {
                self.text("a check", text)?;
            }
        }
        Ok(())
    }

    /// A container on a network of its own is reached there, since it need publish no port on the node.
    fn advertised_mode(&mut self) -> Result<AddressMode, String> {
        let Service { address_mode, address, .. } = self.service;
        let task = self.task.and_then(|task| self.work.group().task(task));
        let Some(task) = task.filter(|_| *address_mode == AddressMode::Auto && address.is_none()) else {
            return Ok(*address_mode);
        };
        let network = task.config.get("network_mode").and_then(|mode| mode.as_str()).unwrap_or_default();
        let network = self.text("network_mode", network)?;
        let is_built_in =
            ["", "default", "bridge", "host", "none"].contains(&&*network) || network.starts_with("container:");
        let by_ipv6 = task.config.get("advertise_ipv6_address").is_some_and(|wish| wish == true);
        Ok(if is_built_in && !by_ipv6 { AddressMode::Auto } else { AddressMode::Driver })
    }

    fn service(
        &mut self,
        blank: Registration,
        check_ids: impl Iterator<Item = String>,
    ) -> Result<ResolvedService, String> {
        let (service, name) = (self.service, self.name()?);
        let mode = self.advertised_mode()?;
        let (address, port) = self.address_and_port(mode, &service.port, service.task.as_deref())?;
        let endpoint = Endpoint { address, port, tags: self.all("tags", &service.tags)? };
        let (mut registration, mut checks) = (Registration { name, endpoint, ..blank }, Vec::new());
        let in_consul = registration.catalog == Catalog::Consul;
        for (check, id) in service.checks.iter().zip(check_ids) {
            let name = check.name.as_ref().map(|name| self.text("a check's name", name)).transpose()?;
            registration.checks.push(CheckState {
                id,
                name: name.unwrap_or_else(|| format!("service: {:?} check", registration.name)),
                on_update: service.on_update_of(check),
                health: check.initial_status.as_deref().and_then(Health::from_status).unwrap_or_default(),
                since: now(),
                ..CheckState::default()
            });
            let probe = self.probe(check)?;
            // Consul would run it from the node's own network.
            let is_from_node = probe.target().is_some_and(|target| target.access == NetworkAccess::Node);
            let by_consul = in_consul && is_from_node && listing::consul_can_run(check, &self.site.info());
            let (interval, timeout) = (*check.interval, *check.timeout);
            checks.push(ResolvedCheck { probe, interval, timeout, by_consul });
        }
        let mut listing = None;
        if in_consul {
            let meta = self.values("meta", &service.meta)?;
            let tagged = self.values("tagged_addresses", &service.tagged_addresses)?;
            listing = Some(ConsulService::new(service, &registration, &checks, meta, &tagged));
        }
        Ok(ResolvedService { registration, checks, listing, redactor: std::mem::take(&mut self.redactor) })
    }

    /// The address and number of a port, which is a label or a number. `task` is the one that the block names.
    fn address_and_port(
        &mut self,
        mode: AddressMode,
        port: &Option<String>,
        task: Option<&str>,
    ) -> Result<(String, u16), String> {
        let (task, label) = (self.task.or(task), self.maybe("port", port)?);
        let labelled = self.work.placement.resources.ports.iter().filter(|port| Some(&*port.label) == label.as_deref());
        let granted = labelled.min_by_key(|port| (port.task.as_deref() != task, port.task.is_some()));
        let number = match (granted, &label) {
            (Some(granted), _) if matches!(mode, AddressMode::Auto | AddressMode::Host) => granted.number,
            (Some(granted), _) => {
                let owner = granted.task.as_ref().map(|task| format!("{task}_")).unwrap_or_default();
                let inner = self.scope.environment().get(&env_name(&format!("NOMAD_PORT_{owner}{}", granted.label)));
                inner.and_then(|number| number.parse().ok()).unwrap_or(granted.number)
            }
            (None, Some(label)) => label.parse().map_err(|_| "its `port` names no port of the group")?,
            (None, None) => 0,
        };
        if let (AddressMode::Auto, Some(address)) = (mode, self.maybe("address", &self.service.address)?) {
            return Ok((address, number));
        }
        let node = self.site.info();
        let of_node = node.capacity.addresses.iter().find(|it| it.network == DEFAULT_HOST_NETWORK).map(|it| it.ip);
        let ip = match mode {
            AddressMode::Auto | AddressMode::Host => granted.map(|port| port.ip).or(of_node),
            AddressMode::Alloc => self.site.ground.address(self.work.id()),
            AddressMode::AllocIpv6 => None,
            AddressMode::Driver => {
                let task = task.unwrap_or_default();
                let own = self.site.driver(self.work, task)?.address(&self.work.task_key(task));
                // A task in its group's network has no other address.
                own.or_else(|| self.site.ground.address(self.work.id()))
            }
        };
        Ok((ip.ok_or_else(|| format!("it has no address for `address_mode = \"{mode}\"`"))?.to_string(), number))
    }

    fn probe(&mut self, check: &Check) -> Result<Probe, String> {
        let named = check.task.as_deref().or(self.service.task.as_deref());
        Ok(match check.kind.unwrap_or_default() {
            CheckKind::Tcp => Probe::Tcp(self.target(check, named, None)?),
            CheckKind::Http => Probe::Http(Box::new(self.http(check, named)?)),
            CheckKind::Grpc => {
                let service = self.maybe("grpc_service", &check.grpc_service)?.unwrap_or_default();
                Probe::Grpc { target: self.target(check, named, check.grpc_use_tls.then_some("h2"))?, service }
            }
            CheckKind::Script => {
                let only = self.work.group().tasks.first().map(|task| &*task.name);
                let task = self.task.or(named).or(only).unwrap_or_default();
                // Its words are filled in as the task's own are, even in a service of the group.
                let setup = self.site.setup(Arc::new(self.work.clone()), task)?;
                let mut inner = Resolver { scope: setup.scope()?, redactor: Redactor::default(), ..*self };
                let command = inner.maybe("command", &check.command)?;
                let words = command.into_iter().chain(inner.all("args", &check.args)?).collect();
                self.redactor.extend(setup.redactor());
                Probe::Script { task: task.to_owned(), words }
            }
        })
    }

    /// With a `protocol`, it is spoken over TLS.
    fn target(&mut self, check: &Check, task: Option<&str>, protocol: Option<&str>) -> Result<Target, String> {
        let port = if check.port.is_some() { &check.port } else { &self.service.port };
        let mode = check.address_mode.unwrap_or_default();
        let (host, port) = self.address_and_port(mode, port, task)?;
        let is_granted = |granted: &AllocatedPort| granted.number == port && host.parse() == Ok(granted.ip);
        let is_own = !matches!(mode, AddressMode::Auto | AddressMode::Host)
            || self.work.placement.resources.ports.iter().any(is_granted);
        let access = if is_own { NetworkAccess::Node } else { NetworkAccess::of(self.site, self.work) };
        let mut tls = None;
        if let Some(protocol) = protocol {
            let name = self.maybe("tls_server_name", &check.tls_server_name)?.unwrap_or_else(|| host.clone());
            let name = name.try_into().map_err(|_| "a check's `tls_server_name` is not a host name")?;
            tls = Some((probe::tls(check.tls_skip_verify, protocol)?, name));
        }
        Ok(Target { host, port, tls, access })
    }

    fn http(&mut self, check: &Check, task: Option<&str>) -> Result<Http, String> {
        let https = match self.maybe("protocol", &check.protocol)?.as_deref() {
            None | Some("http") => false,
            Some("https") => true,
            Some(_) => return Err("a check's `protocol` is neither http nor https".into()),
        };
        let method = self.maybe("method", &check.method)?.map_or(Ok(Method::GET), |it| it.to_uppercase().parse());
        let path = self.maybe("path", &check.path)?.unwrap_or_default();
        let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(&path), NOT_IN_A_PATH);
        let mut headers = HeaderMap::new();
        for (written, values) in &check.header {
            let bad = || format!("a check's header {written:?} cannot be sent");
            let name = HeaderName::try_from(self.strict("header", written)?).map_err(|_| bad())?;
            for value in self.all("header", values)? {
                headers.try_append(&name, HeaderValue::try_from(value).map_err(|_| bad())?).map_err(|_| bad())?;
            }
        }
        Ok(Http {
            target: self.target(check, task, https.then_some("http/1.1"))?,
            method: method.map_err(|_| "a check's `method` is not one word")?,
            path: format!("/{path}").parse().map_err(|_| "a check's `path` cannot be part of a URL")?,
            headers,
            body: self.text("body", check.body.as_deref().unwrap_or_default())?.into(),
        })
    }
}
