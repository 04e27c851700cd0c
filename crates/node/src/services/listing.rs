//! A service in the form that Consul's agent API takes.

use std::collections::BTreeMap;
use std::time::Duration;

use drover_model::job::{Check, CheckKind, Service, Texts};
use drover_model::node::NodeInfo;
use drover_model::service::{Health, Registration};
use serde_json::{Value, json};

use super::gauge::CheckResult;
use super::probe::Probe;
use super::resolve::ResolvedCheck;

/// How long the result of a check that drover runs stands in Consul beyond its time, so that it outlasts a restart
/// of the agent.
const TTL_SLACK: Duration = Duration::from_secs(30);

pub(super) struct ConsulService {
    definition: Value,
    /// For each check, whether Consul runs it. It is told the results of the others.
    pub by_consul: Vec<bool>,
}

/// Consul's own probes go on while the agent is away, so it runs whatever it can. It cannot enter a task, and it
/// learnt some settings only in 1.11.
pub(super) fn consul_can_run(check: &Check, node: &NodeInfo) -> bool {
    let version = node.attributes.get("consul.version").into_iter().flat_map(|version| version.split('.'));
    let is_recent = version.map_while(|number| number.parse::<u32>().ok()).ge([1, 11]);
    let needs_recent = check.tls_server_name.is_some() || check.failures_before_warning > 0 || check.body.is_some();
    check.kind != Some(CheckKind::Script) && (is_recent || !needs_recent)
}

impl ConsulService {
    pub(super) fn new(
        service: &Service,
        own: &Registration,
        checks: &[ResolvedCheck],
        meta: Texts,
        tagged: &Texts,
    ) -> Self {
        let port = own.endpoint.port;
        let tagged = tagged.iter().map(|(tag, address)| {
            let socket = address.parse::<std::net::SocketAddr>().map(|socket| (socket.ip().to_string(), socket.port()));
            let (address, port) = socket.unwrap_or((address.clone(), port));
            (tag, json!({"Address": address, "Port": port}))
        });
        let weights = service.weights.as_ref();
        let definitions = own.checks.iter().zip(&service.checks).zip(checks).map(|((state, check), planned)| {
            let mut definition = if planned.by_consul { run_by_consul(check, planned) } else { run_by_us(planned) };
            (definition["CheckID"], definition["Name"]) = (json!(state.id), json!(state.name));
            definition["Notes"] = json!(check.notes);
            without_blanks(definition)
        });
        let definition = without_blanks(json!({
            "ID": own.id,
            "Name": own.name,
            "Address": own.endpoint.address,
            "Port": port,
            "Tags": own.endpoint.tags,
            "EnableTagOverride": service.enable_tag_override,
            "Meta": meta,
            "TaggedAddresses": tagged.collect::<BTreeMap<_, _>>(),
            "Weights": weights.map(|it| json!({"Passing": it.passing.unwrap_or(1), "Warning": it.warning.unwrap_or(1)})),
            "Checks": definitions.collect::<Vec<_>>(),
        }));
        Self { definition, by_consul: checks.iter().map(|check| check.by_consul).collect() }
    }

    /// Its checks start with the health that they have, so that registering again takes nothing out of service.
    pub(super) fn request(&self, registration: &Registration) -> Value {
        let mut request = self.definition.clone();
        for (position, check) in registration.checks.iter().enumerate() {
            request["Checks"][position]["Status"] = check.health.status().into();
        }
        request
    }

    /// Consul's output quotes a check's URL, whose path may have had a secret filled in. It also quotes the page,
    /// which while the check passes is of no use, and may be no business of those who can read the job.
    pub(super) fn verdict(&self, position: usize, health: Health, output: &str) -> CheckResult {
        let Some(url) = self.definition["Checks"][position]["HTTP"].as_str() else {
            return CheckResult { health, output: output.to_owned() };
        };
        let headline = output.split_once(" Output: ").filter(|_| health == Health::Passing);
        CheckResult { health, output: headline.map_or(output, |(headline, _)| headline).replace(url, "its URL") }
    }

    /// Whether an entry of `/v1/agent/services` still says what was registered.
    pub(super) fn is_shown_by(&self, found: &Value) -> bool {
        let (own, found) = (&self.definition, without_blanks(found.clone()));
        let tags_are_ours = own["EnableTagOverride"].is_null();
        own["Name"] == found["Service"]
            && ["Address", "Port", "Meta"].iter().all(|key| own[key] == found[key])
            && (own["Tags"] == found["Tags"] || !tags_are_ours)
    }
}

fn duration(length: Duration) -> String {
    format!("{}ms", length.as_millis())
}

fn run_by_us(planned: &ResolvedCheck) -> Value {
    json!({"TTL": duration(planned.interval + planned.timeout + TTL_SLACK)})
}

fn run_by_consul(check: &Check, planned: &ResolvedCheck) -> Value {
    let (mut definition, target) = match &planned.probe {
        Probe::Tcp(target) => (json!({"TCP": target.authority()}), target),
        Probe::Grpc { target, service } => {
            let address = format!("{}/{service}", target.authority());
            (json!({"GRPC": address.trim_end_matches('/'), "GRPCUseTLS": target.tls.is_some()}), target)
        }
        Probe::Http(http) => {
            let mut header = BTreeMap::<_, Vec<_>>::new();
            for (name, value) in &http.headers {
                header.entry(canonical(name.as_str())).or_default().push(String::from_utf8_lossy(value.as_bytes()));
            }
            let (url, body) = (format!("{}{}", http.target.origin(), http.path), String::from_utf8_lossy(&http.body));
            (json!({"HTTP": url, "Method": http.method.as_str(), "Header": header, "Body": body}), &http.target)
        }
        Probe::Script { .. } => return run_by_us(planned),
    };
    let server_name = target.tls.as_ref().filter(|_| check.tls_server_name.is_some()).map(|(_, name)| name.to_str());
    for (key, value) in [
        ("Interval", json!(duration(planned.interval))),
        ("Timeout", json!(duration(planned.timeout))),
        ("TLSServerName", json!(server_name)),
        ("TLSSkipVerify", json!(check.tls_skip_verify)),
        ("SuccessBeforePassing", json!(check.success_before_passing)),
        ("FailuresBeforeWarning", json!(check.failures_before_warning)),
        ("FailuresBeforeCritical", json!(check.failures_before_critical)),
    ] {
        definition[key] = value;
    }
    definition
}

/// As in `User-Agent`. Consul knows `Host` by no other spelling.
fn canonical(name: &str) -> String {
    let capitalised =
        |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect();
    name.split('-').map(capitalised).collect::<Vec<String>>().join("-")
}

/// An older Consul refuses a key that it does not know, even one that asks for nothing.
fn without_blanks(mut object: Value) -> Value {
    let blanks = [Value::Null, json!(false), json!(0), json!(""), json!([]), json!({})];
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !blanks.contains(value)));
    object
}
