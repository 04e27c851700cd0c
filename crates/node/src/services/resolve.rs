//! Fills in a service block and its checks, and finds their addresses.

use std::time::Duration;

use drover_consul::{CheckPlan, CheckProbe, ServiceDefinition, can_run_check};
use drover_driver::Redactor;
use drover_hooks::{AllocRef, EnvError, TaskEnv, TaskRef};
use drover_http::{ClientTlsError, NetworkAccess};
use drover_model::alloc::AllocatedPort;
use drover_model::alloc::service::{Catalog, CheckState, Endpoint, Health, Registration};
use drover_model::job::interpolate::{self, Filled, Scope, env_name};
use drover_model::job::{
    AddressMode, Check, CheckKind, NumberedService, Service, Texts, check_service_name, registration_id,
};
use drover_model::node::DEFAULT_HOST_NETWORK;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{HeaderMap, Method};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::connection::{self, Target};
use super::probe::{HttpProbe, Probe};

const ESCAPED_IN_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub(super) struct ResolvedService {
    pub registration: Registration,
    pub checks: Vec<ResolvedCheck>,
    /// `None` unless the service is in Consul.
    pub definition: Option<ServiceDefinition>,
    /// For what the checks and Consul say.
    pub redactor: Redactor,
}

pub(super) struct ResolvedCheck {
    pub probe: Probe,
    pub interval: Duration,
    pub timeout: Duration,
    pub is_run_by_consul: bool,
}

/// Why a service block cannot be resolved. The text holds no filled-in value.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ServiceError {
    #[error(transparent)]
    Env(#[from] EnvError),
    #[error("the service {written:?}, once filled in: {cause}")]
    Name { written: String, cause: drover_model::job::BadServiceName },
    #[error("its `port` names no port of the group")]
    UnknownPort,
    #[error("it has no address for `address_mode = \"{0}\"`")]
    NoAddress(AddressMode),
    #[error("a check's `tls_server_name` is not a host name")]
    ServerName,
    #[error(transparent)]
    Tls(#[from] ClientTlsError),
    #[error("a check's `protocol` is neither http nor https")]
    Protocol,
    #[error("a check's header {0:?} cannot be sent")]
    Header(String),
    #[error("a check's `method` is not one word")]
    Method,
    #[error("a check's `path` cannot be part of a URL")]
    Path,
}

impl From<interpolate::Error> for ServiceError {
    fn from(error: interpolate::Error) -> Self {
        Self::Env(error.into())
    }
}

/// A block that cannot be resolved gives a registration that says why. This call may block.
pub(super) fn resolve(alloc: &AllocRef, entry: &NumberedService, catalog: Catalog) -> ResolvedService {
    let task = entry.task.as_deref();
    let service = &*entry.service;
    let id = |serial| registration_id(alloc.node().id, alloc.id(), serial);
    let blank = Registration { id: id(entry.serial), task: entry.task.clone(), ..Registration::default() };
    let main_task = alloc.group().tasks.iter().find(|task| task.lifecycle.is_none()).map(|task| &*task.name);
    let running_task = task.or(service.task.as_deref()).or(main_task).unwrap_or_default();
    let resolved = env_of(&alloc.task(running_task), task.is_none()).and_then(|env| {
        let resolver = Resolver { alloc, task, service, scope: env.scope()?, redactor: env.redactor() };
        resolver.service(Registration { catalog, ..blank.clone() }, entry.checks.iter().copied().map(id))
    });
    resolved.unwrap_or_else(|error| ResolvedService {
        registration: Registration {
            name: service.name_in(&alloc.job, alloc.group(), task),
            error: Some(error.to_string()),
            ..blank
        },
        checks: Vec::new(),
        definition: None,
        redactor: Redactor::default(),
    })
}

/// Finds, before a task starts, any text of its own or its group's services that cannot be filled in.
pub(crate) fn validate(starting: &TaskRef) -> Result<(), ServiceError> {
    let alloc = &starting.alloc;
    let own = starting.spec().map_or(&[][..], |task| &task.services);
    for (task, services) in [(None, &alloc.group().services[..]), (Some(&*starting.name), own)] {
        let Some(service) = services.first() else { continue };
        let env = env_of(starting, task.is_none())?;
        let mut resolver = Resolver { alloc, task, service, scope: env.scope()?, redactor: Redactor::default() };
        for service in services {
            resolver.service = service;
            resolver.validate()?;
        }
    }
    Ok(())
}

/// Even a group's service needs a task that is ready to run, since the user of another may not be known yet.
fn env_of(task: &TaskRef, is_for_group: bool) -> Result<TaskEnv, ServiceError> {
    let env = task.env()?;
    Ok(if is_for_group { env.for_group() } else { env })
}

struct Resolver<'a> {
    alloc: &'a AllocRef,
    /// The task whose block the service is.
    task: Option<&'a str>,
    service: &'a Service,
    scope: Scope<'a>,
    redactor: Redactor,
}

impl Resolver<'_> {
    fn fill(&mut self, field: &'static str, text: &str) -> Result<String, EnvError> {
        self.scope.fill(text).map(Filled::into_exposed).map_err(|cause| EnvError::Field { field, cause })
    }

    fn fill_strict(&mut self, field: &'static str, text: &str) -> Result<String, EnvError> {
        self.scope.fill_strict(text).map(Filled::into_exposed).map_err(|cause| EnvError::Field { field, cause })
    }

    fn fill_optional(&mut self, field: &'static str, text: &Option<String>) -> Result<Option<String>, EnvError> {
        text.as_ref().map(|text| self.fill_strict(field, text)).transpose()
    }

    fn fill_list(&mut self, field: &'static str, texts: &[String]) -> Result<Vec<String>, EnvError> {
        texts.iter().map(|text| self.fill(field, text)).collect()
    }

    fn fill_map(&mut self, field: &'static str, texts: &Texts) -> Result<Texts, EnvError> {
        texts.iter().map(|(key, text)| Ok((self.fill(field, key)?, self.fill(field, text)?))).collect()
    }

    fn name(&mut self) -> Result<String, ServiceError> {
        let written = self.service.name_in(&self.alloc.job, self.alloc.group(), self.task);
        let name = self.fill_strict("a service's name", &written)?;
        check_service_name(&name).map_err(|cause| ServiceError::Name { written, cause })?;
        Ok(name)
    }

    /// Fills in all that needs no running task.
    fn validate(&mut self) -> Result<(), ServiceError> {
        let service = self.service;
        self.name()?;
        self.fill_list("a service's tags", &service.tags)?;
        self.fill_map("a service's meta", &service.meta)?;
        if self.alloc.placement.canary {
            self.fill_list("a service's canary_tags", &service.canary_tags)?;
            self.fill_map("a service's canary_meta", &service.canary_meta)?;
        }
        self.fill_map("a service's tagged_addresses", &service.tagged_addresses)?;
        self.fill_optional("a service's address", &service.address)?;
        for check in &service.checks {
            for text in [&check.path, &check.method, &check.protocol, &check.grpc_service, &check.tls_server_name] {
                self.fill_optional("a check", text)?;
            }
            for text in check.name.iter().chain(&check.body).chain(check.header.values().flatten()) {
                self.fill("a check", text)?;
            }
        }
        Ok(())
    }

    /// A container on a user-defined network is reached there, since it need publish no port on the node.
    fn advertised_mode(&mut self) -> Result<AddressMode, ServiceError> {
        let Service { address_mode, address, .. } = self.service;
        let is_automatic = *address_mode == AddressMode::Auto && address.is_none();
        let task = self.task.and_then(|task| self.alloc.group().task(task));
        let Some(task) = task.filter(|_| is_automatic) else { return Ok(*address_mode) };
        let network = task.network_mode().and_then(|mode| mode.as_str()).unwrap_or_default();
        let network = self.fill("network_mode", network)?;
        let is_built_in =
            ["", "default", "bridge", "host", "none"].contains(&&*network) || network.starts_with("container:");
        let advertises_ipv6 = task.config.get("advertise_ipv6_address").is_some_and(|value| value == true);
        Ok(if is_built_in && !advertises_ipv6 { AddressMode::Auto } else { AddressMode::Driver })
    }

    fn service(
        mut self,
        blank: Registration,
        check_ids: impl Iterator<Item = String>,
    ) -> Result<ResolvedService, ServiceError> {
        let service = self.service;
        let name = self.name()?;
        let mode = self.advertised_mode()?;
        let (address, port) = self.address_and_port(mode, &service.port, service.task.as_deref())?;
        let endpoint = Endpoint { address, port, tags: self.fill_list("tags", &service.tags)? };
        let mut registration = Registration { name, endpoint, ..blank };
        let is_in_consul = registration.catalog == Catalog::Consul;
        let mut checks = Vec::new();
        for (check, id) in service.checks.iter().zip(check_ids) {
            let name = check.name.as_ref().map(|name| self.fill("a check's name", name)).transpose()?;
            registration.checks.push(CheckState {
                id,
                name: name.unwrap_or_else(|| format!("service: {:?} check", registration.name)),
                on_update: service.on_update_of(check),
                health: check.initial_status.as_deref().and_then(Health::from_status).unwrap_or_default(),
                since: self.alloc.now(),
                ..CheckState::default()
            });
            let probe = self.probe(check)?;
            let is_run_by_consul = is_in_consul && self.may_consul_run(check, &probe);
            checks.push(ResolvedCheck { probe, interval: *check.interval, timeout: *check.timeout, is_run_by_consul });
        }
        let mut definition = None;
        if is_in_consul {
            let meta = self.fill_map("meta", &service.meta)?;
            let tagged_addresses = self.fill_map("tagged_addresses", &service.tagged_addresses)?;
            let plans = service.checks.iter().zip(&checks).map(|(check, resolved)| resolved.plan(check)).collect();
            definition = Some(ServiceDefinition::new(service, &registration, plans, meta, &tagged_addresses));
        }
        Ok(ResolvedService { registration, checks, definition, redactor: self.redactor })
    }

    /// Consul probes from the node's own network, and follows an HTTP redirect to any address. So it runs only the checks
    /// that could not lend an untrusted job more than that job's own tasks can reach.
    fn may_consul_run(&self, check: &Check, probe: &Probe) -> bool {
        let is_from_node = probe.target().is_some_and(|target| target.access == NetworkAccess::Node);
        let may_be_redirected = matches!(probe, Probe::Http(_));
        let may_reach_anything = self.alloc.additions().network_access == NetworkAccess::Node;
        let is_safe = is_from_node && (may_reach_anything || !may_be_redirected);
        is_safe && can_run_check(check, self.alloc.node().attributes.get("consul.version").map(String::as_str))
    }

    /// `port` is a label or a number. `task` is the one that the block names.
    fn address_and_port(
        &mut self,
        mode: AddressMode,
        port: &Option<String>,
        task: Option<&str>,
    ) -> Result<(String, u16), ServiceError> {
        let task = self.task.or(task);
        let label = self.fill_optional("port", port)?;
        let labelled =
            self.alloc.placement.resources.ports.iter().filter(|port| Some(&*port.label) == label.as_deref());
        let allocated = labelled.min_by_key(|port| (port.task.as_deref() != task, port.task.is_some()));
        let number = match (allocated, &label) {
            (Some(port), _) if matches!(mode, AddressMode::Auto | AddressMode::Host) => port.number,
            (Some(port), _) => self.inner_port(port),
            (None, Some(label)) => label.parse().map_err(|_| ServiceError::UnknownPort)?,
            (None, None) => 0,
        };
        if let (AddressMode::Auto, Some(address)) = (mode, self.fill_optional("address", &self.service.address)?) {
            return Ok((address, number));
        }
        let node = self.alloc.node();
        let of_node = node.capacity.addresses.iter().find(|address| address.network == DEFAULT_HOST_NETWORK);
        let of_group = self.alloc.additions().network.and_then(|network| network.address);
        let ip = match mode {
            AddressMode::Auto | AddressMode::Host => {
                allocated.map(|port| port.ip).or(of_node.map(|address| address.ip))
            }
            AddressMode::Alloc => of_group,
            AddressMode::AllocIpv6 => None,
            AddressMode::Driver => {
                let task = self.alloc.task(task.unwrap_or_default());
                // A task in its group's network has no other address.
                task.driver()?.address(&task.key()).or(of_group)
            }
        };
        Ok((ip.ok_or(ServiceError::NoAddress(mode))?.to_string(), number))
    }

    /// The number that the task listens on. It is read from the variables, since a driver may map ports too.
    fn inner_port(&self, port: &AllocatedPort) -> u16 {
        let owner = port.task.as_ref().map(|task| format!("{task}_")).unwrap_or_default();
        let inner = self.scope.environment().get(&env_name(&format!("NOMAD_PORT_{owner}{}", port.label)));
        inner.and_then(|number| number.parse().ok()).unwrap_or(port.number)
    }

    fn probe(&mut self, check: &Check) -> Result<Probe, ServiceError> {
        let named = check.task.as_deref().or(self.service.task.as_deref());
        Ok(match check.kind.unwrap_or_default() {
            CheckKind::Tcp => Probe::Tcp(self.target(check, named, None)?),
            CheckKind::Http => Probe::Http(Box::new(self.http(check, named)?)),
            CheckKind::Grpc => {
                let service = self.fill_optional("grpc_service", &check.grpc_service)?.unwrap_or_default();
                Probe::Grpc { target: self.target(check, named, check.grpc_use_tls.then_some("h2"))?, service }
            }
            CheckKind::Script => self.script(check, named)?,
        })
    }

    /// The command is filled in as its task's own is, even in a service of the group.
    fn script(&mut self, check: &Check, named: Option<&str>) -> Result<Probe, ServiceError> {
        let only_task = self.alloc.group().tasks.first().map(|task| &*task.name);
        let task = self.alloc.task(self.task.or(named).or(only_task).unwrap_or_default());
        let env = task.env()?;
        let mut in_task = Resolver { scope: env.scope()?, redactor: Redactor::default(), ..*self };
        let program = in_task.fill_optional("command", &check.command)?;
        let command = program.into_iter().chain(in_task.fill_list("args", &check.args)?).collect();
        self.redactor.extend(env.redactor());
        Ok(Probe::Script { task, command })
    }

    /// With an `alpn` protocol, the connection uses TLS.
    fn target(&mut self, check: &Check, task: Option<&str>, alpn: Option<&str>) -> Result<Target, ServiceError> {
        let port = if check.port.is_some() { &check.port } else { &self.service.port };
        let mode = check.address_mode.unwrap_or_default();
        let (host, port) = self.address_and_port(mode, port, task)?;
        let is_allocated = |allocated: &AllocatedPort| allocated.number == port && host.parse() == Ok(allocated.ip);
        let is_own_port = !matches!(mode, AddressMode::Auto | AddressMode::Host)
            || self.alloc.placement.resources.ports.iter().any(is_allocated);
        let access = if is_own_port { NetworkAccess::Node } else { self.alloc.additions().network_access };
        let mut tls = None;
        if let Some(alpn) = alpn {
            let name = self.fill_optional("tls_server_name", &check.tls_server_name)?.unwrap_or_else(|| host.clone());
            let name = name.try_into().map_err(|_| ServiceError::ServerName)?;
            tls = Some((connection::tls_config(check.tls_skip_verify, alpn)?, name));
        }
        Ok(Target { host, port, tls, access })
    }

    fn http(&mut self, check: &Check, task: Option<&str>) -> Result<HttpProbe, ServiceError> {
        let is_https = match self.fill_optional("protocol", &check.protocol)?.as_deref() {
            None | Some("http") => false,
            Some("https") => true,
            Some(_) => return Err(ServiceError::Protocol),
        };
        let method = self.fill_optional("method", &check.method)?;
        let method = method.map_or(Ok(Method::GET), |method| method.to_uppercase().parse());
        let path = self.fill_optional("path", &check.path)?.unwrap_or_default();
        let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(&path), ESCAPED_IN_PATH);
        let mut headers = HeaderMap::new();
        for (written, values) in &check.header {
            let invalid = || ServiceError::Header(written.clone());
            let name = HeaderName::try_from(self.fill_strict("header", written)?).map_err(|_| invalid())?;
            for value in self.fill_list("header", values)? {
                let value = HeaderValue::try_from(value).map_err(|_| invalid())?;
                headers.try_append(&name, value).map_err(|_| invalid())?;
            }
        }
        Ok(HttpProbe {
            target: self.target(check, task, is_https.then_some("http/1.1"))?,
            method: method.map_err(|_| ServiceError::Method)?,
            path: format!("/{path}").parse().map_err(|_| ServiceError::Path)?,
            headers,
            body: self.fill("body", check.body.as_deref().unwrap_or_default())?.into(),
        })
    }
}

impl ResolvedCheck {
    /// The check as Consul is told of it.
    fn plan(&self, check: &Check) -> CheckPlan {
        let probe = match &self.probe {
            Probe::Script { .. } => CheckProbe::Ttl,
            _ if !self.is_run_by_consul => CheckProbe::Ttl,
            Probe::Tcp(target) => CheckProbe::Tcp { address: target.authority() },
            Probe::Grpc { target, service } => CheckProbe::Grpc {
                address: target.authority(),
                service: service.clone(),
                use_tls: target.tls.is_some(),
            },
            Probe::Http(http) => CheckProbe::Http {
                url: format!("{}{}", http.target.origin(), http.path),
                method: http.method.clone(),
                headers: http.headers.clone(),
                body: http.body.to_vec(),
            },
        };
        let tls = self.probe.target().and_then(|target| target.tls.as_ref());
        let tls_server_name = tls.filter(|_| check.tls_server_name.is_some()).map(|(_, name)| name.to_str().into());
        CheckPlan { probe, interval: self.interval, timeout: self.timeout, tls_server_name }
    }
}
