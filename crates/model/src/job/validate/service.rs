//! Services and their checks.

use crate::alloc::service::Health;
use crate::job::interpolate::{Piece, pieces};
use crate::job::problem::Problems;
use crate::job::{
    AddressMode, Check, CheckKind, FieldPath, Group, Job, Nanos, OnUpdate, Provider, Service, Task, check_service_name,
};

/// Limits for one group with its tasks. A node's report holds every service, and must fit one entry of the log.
const MAX_SERVICES: usize = 500;
const MAX_CHECKS: usize = 1000;
const MAX_TAG_BYTES: usize = 256 << 10;
const MIN_PERIOD: Nanos = Nanos::from_secs(1);

/// The services of a group and of its tasks.
pub(super) fn services<'a>(
    group: &'a Group,
    path: &FieldPath,
) -> impl Iterator<Item = (FieldPath, Option<&'a Task>, &'a Service)> {
    let of_tasks = path.each("Tasks", &group.tasks).flat_map(|(path, task)| {
        path.each("Services", &task.services).map(move |(path, service)| (path, Some(task), service))
    });
    path.each("Services", &group.services).map(|(path, service)| (path, None, service)).chain(of_tasks)
}

pub(super) fn check(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    let sum = |size: fn(&Service) -> usize| group.all_services().map(|(_, service)| size(service)).sum::<usize>();
    let sizes = [
        (sum(|_| 1), MAX_SERVICES, "services"),
        (sum(|service| service.checks.len()), MAX_CHECKS, "checks"),
        (sum(|service| service.tags.iter().map(String::len).sum()), MAX_TAG_BYTES, "bytes of tags"),
    ];
    if let Some((_, limit, what)) = sizes.into_iter().find(|(size, limit, _)| size > limit) {
        problems.error(path.clone(), format_args!("the group has more than the limit of {limit} {what}"));
        return;
    }
    for (path, task, service) in services(group, path) {
        let mut checker = Checker { group, task, service, problems };
        checker.name(job, &path);
        checker.service(&path);
        for (path, check) in path.each("Checks", &service.checks) {
            checker.check(check, &path);
        }
    }
}

struct Checker<'a> {
    group: &'a Group,
    task: Option<&'a Task>,
    service: &'a Service,
    problems: &'a mut Problems,
}

impl Checker<'_> {
    fn name(&mut self, job: &Job, path: &FieldPath) {
        let name = self.service.name_in(job, self.group, self.task.map(|task| &*task.name));
        let with_placeholders = pieces(&name).map(|piece| match piece {
            Piece::Text(text) => text,
            Piece::Name { .. } => "x",
            Piece::Opening { .. } => "${",
        });
        if let Err(error) = check_service_name(&with_placeholders.collect::<String>()) {
            self.problems.error(path.field("Name"), format_args!("{name:?} cannot be a service's name")).help(error);
        }
    }

    fn service(&mut self, path: &FieldPath) {
        let service = self.service;
        self.port(service.port.as_deref(), path);
        self.task(service.task.as_deref(), path);
        self.mode(service.address_mode, service.task.as_deref(), path);
        self.problems.require(
            service.address.is_none() || service.address_mode == AddressMode::Auto,
            path.field("AddressMode"),
            "a service with an `address` takes no `address_mode`",
        );
        if let Some(identity) = &service.identity {
            let path = path.field("Identity");
            self.problems.require(!identity.audience.is_empty(), path.clone(), "a service's identity needs an `aud`");
            if identity.env || identity.file {
                self.problems.warning(path, "no task is given a service's identity, so `env` and `file` do nothing");
            }
        }
        let consul_only = [
            ("Identity", "identity", service.identity.is_some()),
            ("Meta", "meta", !service.meta.is_empty()),
            ("TaggedAddresses", "tagged_addresses", !service.tagged_addresses.is_empty()),
            ("EnableTagOverride", "enable_tag_override", service.enable_tag_override),
            ("Weights", "weights", service.weights.is_some()),
        ];
        for (field, key, _) in
            consul_only.into_iter().filter(|&(_, _, is_set)| is_set && service.provider == Provider::Nomad)
        {
            self.problems.warning(path.field(field), format_args!("only Consul keeps a service's `{key}`"));
        }
    }

    fn port(&mut self, label: Option<&str>, path: &FieldPath) {
        let Some(label) = label.filter(|label| !label.contains("${") && label.parse::<u16>().is_err()) else { return };
        let labels: Vec<_> = match self.task {
            Some(task) => {
                self.group.networks.iter().chain(&task.resources.networks).flat_map(|network| network.ports()).collect()
            }
            None => self.group.ports().collect(),
        };
        if !labels.iter().any(|port| port.label == label) {
            self.problems
                .error(path.field("PortLabel"), format_args!("group {:?} has no port {label:?}", self.group.name))
                .help(format_args!("declare it: `network {{ port {label:?} {{}} }}`"))
                .suggest(label, labels.iter().map(|port| &*port.label));
        }
    }

    fn task(&mut self, named: Option<&str>, path: &FieldPath) {
        let path = path.field("TaskName");
        match (named, self.task) {
            (Some(named), Some(own)) if named != own.name => {
                self.problems.error(path, format_args!("a service of task {:?} cannot name another task", own.name));
            }
            (Some(named), _) if self.group.task(named).is_none() => {
                self.problems
                    .error(path, format_args!("group {:?} has no task {named:?}", self.group.name))
                    .suggest(named, self.group.tasks.iter().map(|task| &*task.name));
            }
            _ => {}
        }
    }

    fn mode(&mut self, mode: AddressMode, named: Option<&str>, path: &FieldPath) {
        let has_own_address =
            self.group.networks.iter().any(|network| network.mode == "bridge" || network.mode.starts_with("cni/"));
        let reason = match mode {
            AddressMode::Driver if self.task.is_none() && named.is_none() => "needs a task: move the service into one",
            AddressMode::Alloc | AddressMode::AllocIpv6 if !has_own_address => "needs a network in bridge or CNI mode",
            _ => return,
        };
        self.problems.error(path.field("AddressMode"), format_args!("`address_mode = \"{mode}\"` {reason}"));
    }

    fn check(&mut self, check: &Check, path: &FieldPath) {
        let service = self.service;
        let named = check.task.as_deref().or(self.service.task.as_deref());
        self.port(check.port.as_deref(), path);
        self.task(check.task.as_deref(), path);
        self.mode(check.address_mode.unwrap_or_default(), named, path);
        let mut require = |holds, field, message: &str| self.problems.require(holds, path.field(field), message);
        require(check.kind.is_some(), "Type", "a check needs a `type`: http, tcp, grpc or script");
        require(check.interval >= MIN_PERIOD, "Interval", "a check needs an `interval` of at least 1s");
        require(check.timeout >= MIN_PERIOD, "Timeout", "a check needs a `timeout` of at least 1s");
        let status = check.initial_status.as_deref().is_none_or(|status| Health::from_status(status).is_some());
        require(status, "InitialStatus", "`initial_status` is passing, warning or critical");
        match (service.on_update_of(check), service.restart_of(check)) {
            (OnUpdate::Ignore, Some(_)) => {
                require(false, "OnUpdate", "a check that is ignored cannot restart its task")
            }
            (OnUpdate::IgnoreWarnings, Some(restart)) => {
                require(restart.ignore_warnings, "OnUpdate", "its `check_restart` must have `ignore_warnings` too");
            }
            _ => {}
        }
        match check.kind {
            None => {}
            Some(CheckKind::Script) => {
                require(check.command.is_some(), "Command", "a script check needs a `command`");
                let has_task = self.task.is_some() || named.is_some() || self.group.tasks.len() == 1;
                require(has_task, "TaskName", "a script check of a group needs the `task` that it runs in");
            }
            Some(_) => require(check.port.is_some() || service.port.is_some(), "PortLabel", "the check needs a `port`"),
        }
        if check.kind == Some(CheckKind::Http) {
            check_http(check, path, self.problems);
        }
    }
}

fn check_http(check: &Check, path: &FieldPath, problems: &mut Problems) {
    let is_token = |text: &str| {
        text.contains("${") || text.bytes().all(|c| c.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&c))
    };
    let mut require = |holds, field, message: &str| problems.require(holds, path.field(field), message);
    require(check.path.is_some(), "Path", "an http check needs a `path`");
    let is_url = check.path.as_deref().is_some_and(|path| path.starts_with("http://") || path.starts_with("https://"));
    require(!is_url, "Path", "`path` is what follows the address, as in \"/health\"");
    let protocol = check
        .protocol
        .as_deref()
        .is_none_or(|protocol| ["http", "https"].contains(&protocol) || protocol.contains("${"));
    require(protocol, "Protocol", "`protocol` is http or https");
    require(check.method.as_deref().is_none_or(is_token), "Method", "`method` is one word, such as GET");
    for (name, values) in &check.header {
        let is_valid = !name.is_empty() && is_token(name) && !values.iter().any(|value| value.contains(['\r', '\n']));
        require(is_valid, "Header", &format!("the header {name:?} needs a name of one word, and values of one line"));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::job::{Job, admit};

    fn problems(service: Value) -> Vec<String> {
        let task = |name| json!({"Name": name, "Driver": "raw_exec", "Config": {"command": "/bin/true"}});
        let networks = json!([{"DynamicPorts": [{"Label": "http"}]}]);
        let group = json!({"Name": "g", "Networks": networks, "Services": [service], "Tasks": [task("a"), task("b")]});
        admit(&Job::from_json(&json!({"ID": "shop", "TaskGroups": [group]})).unwrap())
            .iter()
            .map(ToString::to_string)
            .collect()
    }

    fn checked(mut check: Value) -> Value {
        for key in ["Interval", "Timeout"] {
            check.as_object_mut().unwrap().entry(key).or_insert(1_000_000_000.into());
        }
        json!({"PortLabel": "http", "Checks": [check]})
    }

    #[test]
    fn valid_services_pass() {
        let named = json!({"Name": "${JOB}-${NOMAD_ALLOC_INDEX}", "PortLabel": "8080", "Address": "db.example"});
        for service in [json!({}), named, checked(json!({"Type": "http", "Path": "/"}))] {
            assert_eq!(problems(service), [""; 0]);
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let mistakes = [
            (json!({"Name": "my_shop"}), "cannot be a service's name"),
            (json!({"PortLabel": "htpp"}), "did you mean `http`?"),
            (json!({"TaskName": "c"}), "has no task \"c\""),
            (json!({"Tags": ["${NOMAD_PORT_web}"]}), "names no port"),
            (json!({"AddressMode": "alloc"}), "bridge or CNI"),
            (json!({"Connect": {"Native": true}}), "does not support `connect`"),
            (checked(json!({})), "needs a `type`"),
            (checked(json!({"Type": "tcp", "Interval": 5})), "`interval` of at least 1s"),
            (checked(json!({"Type": "http"})), "needs a `path`"),
            (checked(json!({"Type": "http", "Path": "/", "Header": {"A": ["b\r\nC: d"]}})), "values of one line"),
            (checked(json!({"Type": "script", "Command": "true"})), "needs the `task`"),
            (checked(json!({"Type": "tcp", "OnUpdate": "ignore", "CheckRestart": {"Limit": 2}})), "cannot restart"),
        ];
        for (service, expected) in mistakes {
            let found = problems(service);
            assert!(matches!(&found[..], [one] if one.contains(expected)), "{expected}: {found:?}");
        }
    }
}
