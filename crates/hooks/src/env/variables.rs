//! The variables that a task inherits from its agent, and the `NOMAD_*` ones that it is given.

use std::net::{IpAddr, SocketAddr};

use drover_model::alloc::{AllocatedPort, alloc_name};
use drover_model::job::{Port, Task, Texts};
use drover_model::node::NodeInfo;
use drover_network::INTERFACE;
use drover_storage::AllocDir;

use crate::allocation::Allocation;

/// Variables with these prefixes hold the agent's credentials, or its ties to a service manager.
const AGENT_PREFIXES: &str = "DROVER_ NOMAD_ CONSUL_ VAULT_ LISTEN_ WATCHDOG_";
/// Cloud libraries read credentials, or the way to them, from many names, and keep adding more. So all are withheld.
const CLOUD_PREFIXES: &str = "ALIBABA_CLOUD_ ALICLOUD_ AMAZON_ ARM_ AWS_ AZURE_ BOTO_ CLOUDFLARE_ CLOUDSDK_ DIGITALOCEAN_ \
    EC2_ ECS_ GCE_ GCLOUD_ GCP_ GOOGLE_ HCLOUD_ IBMCLOUD_ IDENTITY_ IMDS_ LINODE_ MSI_ OCI_ OS_ SCW_ TENCENTCLOUD_ VULTR_";
const PRIVATE: &str = "CREDENTIALS_DIRECTORY NOTIFY_SOCKET OLDPWD PWD SSH_AUTH_SOCK";
/// The exceptions, which tell only where to find a service.
const PUBLIC: &str = "AWS_CA_BUNDLE AWS_DEFAULT_REGION AWS_REGION CONSUL_CACERT CONSUL_CAPATH CONSUL_HTTP_ADDR \
    CONSUL_HTTP_SSL GOOGLE_CLOUD_PROJECT VAULT_ADDR VAULT_CACERT VAULT_CAPATH VAULT_NAMESPACE";
/// What any program expects to find, besides `LC_*`.
const BASIC: &str = "HOME LANG LANGUAGE LOGNAME PATH SHELL TMPDIR TZ USER";

fn is_listed(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|listed| listed == name)
}

/// What tasks of a trusted namespace get of the agent's variables.
pub(super) fn inherited(agent: impl Iterator<Item = (String, String)>, denylist: &[String]) -> Texts {
    let is_private = |name: &str| {
        let mut prefixes = [AGENT_PREFIXES, CLOUD_PREFIXES].into_iter().flat_map(str::split_whitespace);
        let has_private_prefix = prefixes.any(|prefix| name.starts_with(prefix)) && !is_listed(PUBLIC, name);
        has_private_prefix || is_listed(PRIVATE, name)
    };
    agent.filter(|(name, _)| !is_private(name) && !denylist.contains(name)).collect()
}

/// The part of those that other tasks get. This is an allowlist, because no list of credentials is ever complete.
pub(super) fn basic(inherited: &Texts) -> Texts {
    let is_basic = |name: &str| is_listed(BASIC, name) || is_listed(PUBLIC, name) || name.starts_with("LC_");
    inherited.clone().into_iter().filter(|(name, _)| is_basic(name)).collect()
}

/// The `NOMAD_*` variables, except for `NOMAD_META_*`, which may refer to these.
pub(super) fn given(alloc: &Allocation, task: &Task, node: &NodeInfo, alloc_dir: &AllocDir) -> Texts {
    let Allocation { job, placement } = alloc;
    let group = alloc.group();
    let dir = alloc_dir.task(&task.name);
    let cores = alloc.cores(task);
    let cpu = alloc.cpu(task, node).0;
    let memory_max = task.resources.memory_ceiling().filter(|_| placement.memory_oversubscription);
    let always = [
        ("ALLOC_DIR", alloc_dir.shared().display().to_string()),
        ("TASK_DIR", dir.join("local").display().to_string()),
        ("SECRETS_DIR", dir.join("secrets").display().to_string()),
        ("MEMORY_LIMIT", task.resources.memory.0.to_string()),
        ("CPU_LIMIT", cpu.to_string()),
        ("ALLOC_ID", placement.id.to_string()),
        ("SHORT_ALLOC_ID", placement.id.short()),
        ("ALLOC_NAME", alloc_name(&job.key(), &group.name, placement.index)),
        ("ALLOC_INDEX", placement.index.to_string()),
        ("TASK_NAME", task.name.clone()),
        ("GROUP_NAME", group.name.clone()),
        ("JOB_ID", job.id.clone()),
        ("JOB_NAME", job.name.clone()),
        ("NAMESPACE", job.namespace.clone()),
        ("DC", node.datacenter.clone()),
        ("REGION", node.region.clone()),
    ];
    let optional = [
        memory_max.map(|max| ("MEMORY_MAX_LIMIT", max.0.to_string())),
        placement.origin.as_ref().map(|origin| ("JOB_PARENT_ID", origin.parent.id.to_string())),
        (!cores.is_empty()).then(|| ("CPU_CORES", core_list(&cores))),
    ];
    let named = always.into_iter().chain(optional.into_iter().flatten()).map(|(name, value)| (name.to_owned(), value));
    let ports = placement.resources.ports.iter().flat_map(|port| {
        port_variables(port, &task.name, group.port(port.task.as_deref(), &port.label).and_then(Port::mapped_to))
    });
    named.chain(ports).map(|(name, value)| (format!("NOMAD_{name}"), value)).collect()
}

/// More variables for each port among the `given`, in a group whose own network has this address.
pub(super) fn in_own_network(given: &Texts, address: IpAddr) -> Vec<(String, String)> {
    let ports =
        given.iter().filter_map(|(name, port)| Some((name.strip_prefix("NOMAD_ALLOC_PORT_")?, port.parse().ok()?)));
    let variables = ports.flat_map(|(label, port)| {
        let values = [
            ("IP", address.to_string()),
            ("ADDR", SocketAddr::new(address, port).to_string()),
            ("INTERFACE", INTERFACE.into()),
        ];
        values.map(|(kind, value)| (format!("NOMAD_ALLOC_{kind}_{label}"), value))
    });
    variables.collect()
}

fn port_variables(port: &AllocatedPort, reader: &str, mapped_to: Option<u16>) -> Vec<(String, String)> {
    let ip = port.ip.to_string();
    let address = SocketAddr::new(port.ip, port.number).to_string();
    let inner = mapped_to.unwrap_or(port.number).to_string();
    let values = [
        ("IP", &ip),
        ("HOST_IP", &ip),
        ("ADDR", &address),
        ("HOST_ADDR", &address),
        ("PORT", &inner),
        ("ALLOC_PORT", &inner),
        ("HOST_PORT", &port.number.to_string()),
    ];
    // Others know a port of a task's own network only with that task's name, since two tasks may use one label.
    let bare = port.task.as_deref().is_none_or(|owner| owner == reader).then(|| port.label.to_string());
    let labels = [bare, port.task.as_ref().map(|task| format!("{task}_{}", port.label))];
    let named = |label: String| values.map(|(kind, value)| (format!("{kind}_{label}"), value.clone()));
    labels.into_iter().flatten().flat_map(named).collect()
}

/// As in `0-2,7`.
fn core_list(cores: &[u16]) -> String {
    let mut cores = cores.to_vec();
    cores.sort_unstable();
    let runs = cores.chunk_by(|low, high| high - low == 1).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        single => single.iter().map(u16::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use drover_model::alloc::AllocatedResources;
    use serde_json::json;

    use super::*;

    #[test]
    fn no_credential_of_the_agent_is_inherited() {
        let names = [
            "PATH",
            "VAULT_ADDR",
            "NOMAD_TOKEN",
            "NOMAD_CLIENT_INTRO_TOKEN",
            "DROVER_TOKEN",
            "CONSUL_HTTP_TOKEN",
            "CONSUL_HTTP_AUTH",
            "VAULT_TOKEN",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN",
            "AZURE_CLIENT_SECRET",
            "GOOGLE_CREDENTIALS",
            "SITE_SECRET",
            "SITE_NAME",
        ];
        let passed = inherited(names.into_iter().map(|name| (name.into(), "x".into())), &["SITE_SECRET".into()]);
        assert_eq!(passed.keys().collect::<Vec<_>>(), ["PATH", "SITE_NAME", "VAULT_ADDR"]);
        assert_eq!(basic(&passed).keys().collect::<Vec<_>>(), ["PATH", "VAULT_ADDR"]);
    }

    #[test]
    fn another_tasks_port_goes_by_that_tasks_name() {
        let port =
            AllocatedPort { label: "web".into(), task: Some("a".into()), ip: [127, 0, 0, 1].into(), number: 20_001 };
        let names = |reader| {
            port_variables(&port, reader, None)
                .into_iter()
                .map(|(name, _)| name)
                .filter(|name| name.starts_with("PORT"))
                .collect::<Vec<_>>()
        };
        assert_eq!(names("a"), ["PORT_web", "PORT_a_web"]);
        assert_eq!(names("b"), ["PORT_a_web"]);
    }

    #[test]
    fn a_task_is_told_its_ports_and_its_own_cores() {
        let task = |name, cores| json!({"Name": name, "Driver": "raw_exec", "Resources": {"Cores": cores}});
        let networks = json!([{"DynamicPorts": [{"Label": "web", "To": 80}]}]);
        let job = json!({"ID": "shop", "TaskGroups": [{"Name": "g", "Networks": networks, "Tasks": [task("a", 1), task("b", 4)]}]});
        let port = AllocatedPort { label: "web".into(), task: None, ip: "::1".parse().unwrap(), number: 20_001 };
        let alloc = Allocation::example(
            drover_model::Job::from_json(&job).unwrap(),
            AllocatedResources { cores: vec![0, 1, 2, 3, 7], ports: vec![port], ..AllocatedResources::default() },
        );
        let given = given(&alloc, &alloc.group().tasks[1], &NodeInfo::default(), &AllocDir { root: "/x".into() });
        let names = ["ALLOC_NAME", "CPU_CORES", "ADDR_web", "PORT_web", "HOST_PORT_web", "TASK_DIR"];
        let expected = ["shop.g[3]", "1-3,7", "[::1]:20001", "80", "20001", "/x/b/local"];
        assert_eq!(names.map(|name| &given[&format!("NOMAD_{name}")]), expected);
    }
}
