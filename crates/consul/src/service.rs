//! A service and its checks, in the form that Consul's agent API takes.
//!
//! A field at its default is left out: an older Consul refuses a key that it does not know, whatever its value.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use drover_http::{HeaderMap, Method};
use drover_model::alloc::service::{CheckState, Health, Registration};
use drover_model::job::{Check, CheckKind, Service, Texts};
use serde::Serialize;

use crate::{AgentCheck, AgentService};

/// Added to the TTL of a check that the node runs, so that its result outlasts a restart of the agent.
const TTL_SLACK: Duration = Duration::from_secs(30);

/// How one check is run, with its `${...}` filled in.
pub struct CheckPlan {
    pub probe: CheckProbe,
    pub interval: Duration,
    pub timeout: Duration,
    /// The check's own `tls_server_name`, if it has one and uses TLS.
    pub tls_server_name: Option<String>,
}

/// What Consul does for a check. An `address` is `host:port`.
pub enum CheckProbe {
    /// Nothing: the node runs the check, and reports by [`Consul::update_check`](crate::Consul::update_check).
    Ttl,
    Tcp {
        address: String,
    },
    Grpc {
        address: String,
        service: String,
        use_tls: bool,
    },
    Http {
        url: String,
        method: Method,
        headers: HeaderMap,
        body: Vec<u8>,
    },
}

/// Whether a Consul of this version can run a check. It cannot enter a task, and it got some settings only in 1.11.
///
/// Consul should run every check that it can, since its probes go on while drover's agent is down.
pub fn can_run_check(check: &Check, consul_version: Option<&str>) -> bool {
    let numbers = consul_version.unwrap_or_default().split('.').map_while(|number| number.parse::<u32>().ok());
    let needs_recent = check.tls_server_name.is_some() || check.failures_before_warning > 0 || check.body.is_some();
    let is_too_old = needs_recent && numbers.lt([1, 11]);
    check.kind != Some(CheckKind::Script) && !is_too_old
}

/// The body of a registration. It has no `Debug`, since its text may hold secrets.
#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ServiceDefinition {
    #[serde(rename = "ID")]
    id: String,
    name: String,
    #[serde(skip_serializing_if = "is_default")]
    address: String,
    #[serde(skip_serializing_if = "is_default")]
    port: u16,
    #[serde(skip_serializing_if = "is_default")]
    tags: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    enable_tag_override: bool,
    #[serde(skip_serializing_if = "is_default")]
    meta: Texts,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    tagged_addresses: BTreeMap<String, TaggedAddress>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weights: Option<Weights>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    checks: Vec<CheckDefinition>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
struct TaggedAddress {
    address: String,
    port: u16,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Weights {
    passing: u32,
    warning: u32,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct CheckDefinition {
    #[serde(rename = "CheckID")]
    id: String,
    #[serde(skip_serializing_if = "is_default")]
    name: String,
    #[serde(skip_serializing_if = "is_default")]
    notes: String,
    status: &'static str,
    #[serde(rename = "TTL", skip_serializing_if = "is_default")]
    ttl: String,
    #[serde(rename = "TCP", skip_serializing_if = "is_default")]
    tcp: String,
    #[serde(rename = "GRPC", skip_serializing_if = "is_default")]
    grpc: String,
    #[serde(rename = "GRPCUseTLS", skip_serializing_if = "is_default")]
    grpc_use_tls: bool,
    #[serde(rename = "HTTP", skip_serializing_if = "is_default")]
    http: String,
    #[serde(skip_serializing_if = "is_default")]
    method: String,
    #[serde(skip_serializing_if = "is_default")]
    header: BTreeMap<String, Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    body: String,
    #[serde(skip_serializing_if = "is_default")]
    interval: String,
    #[serde(skip_serializing_if = "is_default")]
    timeout: String,
    #[serde(rename = "TLSServerName", skip_serializing_if = "is_default")]
    tls_server_name: String,
    #[serde(rename = "TLSSkipVerify", skip_serializing_if = "is_default")]
    tls_skip_verify: bool,
    #[serde(skip_serializing_if = "is_default")]
    success_before_passing: u32,
    #[serde(skip_serializing_if = "is_default")]
    failures_before_warning: u32,
    #[serde(skip_serializing_if = "is_default")]
    failures_before_critical: u32,
    /// By how long after its registration the check has run often enough to have a status of its own.
    #[serde(skip)]
    settles_within: Duration,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ServiceDefinition {
    /// `registration` and `plans` have one entry for each of the service's checks, in order. `meta` and
    /// `tagged_addresses` are the service's, filled in.
    pub fn new(
        service: &Service,
        registration: &Registration,
        plans: Vec<CheckPlan>,
        meta: Texts,
        tagged_addresses: &Texts,
    ) -> Self {
        debug_assert_eq!(plans.len(), service.checks.len());
        debug_assert_eq!(plans.len(), registration.checks.len());
        let endpoint = &registration.endpoint;
        let tagged = |address: &String| match address.parse::<SocketAddr>() {
            Ok(socket) => TaggedAddress { address: socket.ip().to_string(), port: socket.port() },
            Err(_) => TaggedAddress { address: address.clone(), port: endpoint.port },
        };
        let checks = service.checks.iter().zip(&registration.checks).zip(plans);
        Self {
            id: registration.id.clone(),
            name: registration.name.clone(),
            address: endpoint.address.clone(),
            port: endpoint.port,
            tags: endpoint.tags.clone(),
            enable_tag_override: service.enable_tag_override,
            meta,
            tagged_addresses: tagged_addresses.iter().map(|(tag, address)| (tag.clone(), tagged(address))).collect(),
            weights: service.weights.as_ref().map(|weights| Weights {
                passing: weights.passing.unwrap_or(1),
                warning: weights.warning.unwrap_or(1),
            }),
            checks: checks.map(|((check, state), plan)| CheckDefinition::new(check, state, plan)).collect(),
        }
    }

    pub(crate) fn with_health(&self, current: &Registration) -> Self {
        let mut definition = self.clone();
        for (check, state) in definition.checks.iter_mut().zip(&current.checks) {
            check.status = state.health.status();
        }
        definition
    }

    /// Whether Consul runs the check at `position`. The node reports the results of the others.
    pub fn is_run_by_consul(&self, position: usize) -> bool {
        self.checks[position].ttl.is_empty()
    }

    /// The health and output of a check that Consul runs, or `None` until it has run. `known` is the health that it
    /// had so far, and `age` the time since its registration.
    ///
    /// The check's URL is taken out, since its path may hold a secret. So is the page of a passing check, which is of
    /// no use and may not be meant for those who can read the job.
    pub fn check_result(
        &self,
        position: usize,
        found: &AgentCheck,
        known: Health,
        age: Duration,
    ) -> Option<(Health, String)> {
        // With Consul's `discard_check_output` there is never any output, and only the status or the time can tell.
        if found.output.is_empty() && found.status == known.status() && age < self.checks[position].settles_within {
            return None;
        }
        let health = Health::from_status(&found.status).unwrap_or(Health::Failing);
        let url = &self.checks[position].http;
        if url.is_empty() {
            return Some((health, found.output.clone()));
        }
        let output = match found.output.split_once(" Output: ") {
            Some((headline, _)) if health == Health::Passing => headline,
            _ => &found.output,
        };
        Some((health, output.replace(url, "its URL")))
    }

    /// Whether the agent still holds what was registered.
    pub fn matches(&self, found: &AgentService) -> bool {
        let tags_match = self.enable_tag_override || self.tags == found.tags.as_deref().unwrap_or_default();
        self.name == found.service
            && self.address == found.address
            && i64::from(self.port) == found.port
            && self.meta.iter().eq(found.meta.iter().flatten())
            && tags_match
    }
}

impl CheckDefinition {
    fn new(check: &Check, state: &CheckState, plan: CheckPlan) -> Self {
        let named = Self {
            id: state.id.clone(),
            name: state.name.clone(),
            notes: check.notes.clone().unwrap_or_default(),
            ..Self::default()
        };
        let probing = Self {
            interval: go_duration(plan.interval),
            timeout: go_duration(plan.timeout),
            tls_server_name: plan.tls_server_name.unwrap_or_default(),
            tls_skip_verify: check.tls_skip_verify,
            success_before_passing: check.success_before_passing,
            failures_before_warning: check.failures_before_warning,
            failures_before_critical: check.failures_before_critical,
            settles_within: (plan.interval + plan.timeout)
                .saturating_mul(check.success_before_passing.max(check.failures_before_critical).max(1)),
            ..named.clone()
        };
        match plan.probe {
            CheckProbe::Ttl => Self { ttl: go_duration(plan.interval + plan.timeout + TTL_SLACK), ..named },
            CheckProbe::Tcp { address } => Self { tcp: address, ..probing },
            CheckProbe::Grpc { address, service, use_tls } => {
                let grpc = format!("{address}/{service}").trim_end_matches('/').to_owned();
                Self { grpc, grpc_use_tls: use_tls, ..probing }
            }
            CheckProbe::Http { url, method, headers, body } => Self {
                http: url,
                method: method.to_string(),
                header: header_lists(&headers),
                body: String::from_utf8_lossy(&body).into(),
                ..probing
            },
        }
    }
}

fn go_duration(length: Duration) -> String {
    format!("{}ms", length.as_millis())
}

fn header_lists(headers: &HeaderMap) -> BTreeMap<String, Vec<String>> {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in headers {
        lists.entry(title_case(name.as_str())).or_default().push(String::from_utf8_lossy(value.as_bytes()).into());
    }
    lists
}

/// As in `User-Agent`. Consul knows `Host` by no other spelling.
fn title_case(name: &str) -> String {
    let capitalised =
        |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect();
    name.split('-').map(capitalised).collect::<Vec<String>>().join("-")
}

#[cfg(test)]
mod tests {
    use drover_model::alloc::service::Endpoint;
    use serde_json::json;

    use super::*;

    const URL: &str = "http://127.0.0.1:80/key";

    fn web() -> (ServiceDefinition, Registration) {
        let service = Service { checks: vec![Check::default(); 2], ..Service::default() };
        let state = |id: &str, health| CheckState { id: id.into(), name: id.into(), health, ..CheckState::default() };
        let registration = Registration {
            id: "web-1".into(),
            name: "web".into(),
            endpoint: Endpoint { address: "127.0.0.1".into(), port: 80, tags: Vec::new() },
            checks: vec![state("page", Health::Passing), state("script", Health::Pending)],
            ..Registration::default()
        };
        let headers = HeaderMap::from_iter([("x-one".parse().unwrap(), "1".parse().unwrap())]);
        let probes =
            [CheckProbe::Http { url: URL.into(), method: Method::GET, headers, body: vec![] }, CheckProbe::Ttl];
        let second = Duration::from_secs(1);
        let plans = probes.map(|probe| CheckPlan { probe, interval: second, timeout: second, tls_server_name: None });
        (ServiceDefinition::new(&service, &registration, plans.into(), Texts::new(), &Texts::new()), registration)
    }

    #[test]
    fn a_registration_has_no_blank_field_and_keeps_each_checks_health() {
        let (definition, registration) = web();
        let page = json!({
            "CheckID": "page", "Name": "page", "Status": "passing", "HTTP": URL, "Method": "GET",
            "Header": {"X-One": ["1"]}, "Interval": "1000ms", "Timeout": "1000ms",
        });
        let script = json!({"CheckID": "script", "Name": "script", "Status": "critical", "TTL": "32000ms"});
        assert_eq!(
            json!(definition.with_health(&registration)),
            json!({"ID": "web-1", "Name": "web", "Address": "127.0.0.1", "Port": 80, "Checks": [page, script]})
        );
        assert!(definition.is_run_by_consul(0) && !definition.is_run_by_consul(1));
    }

    #[test]
    fn null_and_empty_are_the_same_to_a_comparison() {
        let matches = |tags| {
            let found = json!({"Service": "web", "Address": "127.0.0.1", "Port": 80, "Tags": tags, "Meta": null});
            web().0.matches(&serde_json::from_value(found).unwrap())
        };
        assert!(matches(json!([])) && matches(json!(null)));
        assert!(!matches(json!(["other"])));
    }

    #[test]
    fn a_result_shows_neither_the_url_nor_a_passing_page() {
        let output = |status: &str| {
            let found = AgentCheck { status: status.into(), output: format!("HTTP GET {URL}: 200 Output: page") };
            web().0.check_result(0, &found, Health::Pending, Duration::ZERO).unwrap().1
        };
        assert_eq!(output("passing"), "HTTP GET its URL: 200");
        assert_eq!(output("critical"), "HTTP GET its URL: 200 Output: page");
    }

    #[test]
    fn a_check_without_output_has_run_once_its_status_changes_or_its_time_is_up() {
        let health = |status: &str, seconds| {
            let found = AgentCheck { status: status.into(), output: String::new() };
            Some(web().0.check_result(0, &found, Health::Pending, Duration::from_secs(seconds))?.0)
        };
        let found = [health("critical", 1), health("passing", 1), health("critical", 2)];
        assert_eq!(found, [None, Some(Health::Passing), Some(Health::Failing)]);
    }
}
