//! Settings that can have no effect in this job. Each gets a warning, since Nomad accepts files that have them.

use std::collections::BTreeSet;

use super::service::services;
use crate::job::problem::Problems;
use crate::job::{
    ChangeMode, Check, CheckKind, DockerConfig, FieldPath, Group, HOST_MODE, Job, MountKind, NONE_MODE, Provider,
    Reconcile, Service, Signal, Task, Template, Update,
};

/// A setting's field in JSON, its key in HCL, and whether the job sets it.
type Setting = (&'static str, &'static str, bool);

/// Warns of each of the `settings` that is set. `when` completes "has no effect".
fn warn<const N: usize>(settings: [Setting; N], when: &str, path: &FieldPath, problems: &mut Problems) {
    for (field, key, _) in settings.into_iter().filter(|&(_, _, is_set)| is_set) {
        problems.warning(path.field(field), format_args!("`{key}` has no effect {when}"));
    }
}

pub(super) fn check(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    check_policies(job, group, path, problems);
    check_ports(group, path, problems);
    for (path, _, service) in services(group, path) {
        check_service(group, service, &path, problems);
    }
    for (path, task) in path.each("Tasks", &group.tasks) {
        for (path, template) in path.each("Templates", &task.templates) {
            check_template(template, &path, problems);
        }
        if let Some(vault) = &task.vault {
            check_signal(vault.change_mode, vault.change_signal, &path.field("Vault"), problems);
        }
        let default = task.identity.iter().map(|identity| (path.field("Identity"), identity));
        for (path, identity) in default.chain(path.each("Identities", &task.identities)) {
            check_signal(identity.change_mode, identity.change_signal, &path, problems);
            let is_never_renewed = identity.ttl.is_none() && identity.change_mode != ChangeMode::Noop;
            warn([("ChangeMode", "change_mode", is_never_renewed)], "without a `ttl`", &path, problems);
        }
    }
}

fn check_policies(job: &Job, group: &Group, path: &FieldPath, problems: &mut Problems) {
    let update = &group.update;
    let at = super::policy::update_path(job, group, path);
    if !job.kind.is_batch() && !job.kind.is_system() {
        let settings = [("Stagger", "stagger", update.stagger != Update::default().stagger)];
        warn(settings, "in a service, where `min_healthy_time` is the pause between steps", &at, problems);
    }
    if !job.kind.is_batch() && update.max_parallel == 0 {
        let settings =
            [("AutoRevert", "auto_revert", update.auto_revert), ("AutoPromote", "auto_promote", update.auto_promote)];
        warn(settings, "with `max_parallel = 0`, which makes no deployment", &at, problems);
    }
    if job.kind.is_system() {
        let settings = [("Overlap", "overlap", group.migrate.overlap)];
        warn(settings, "in a job that runs on every node", &path.field("Migrate"), problems);
    }
    let disconnect = &group.disconnect;
    if disconnect.lost_after.is_none() && disconnect.replace {
        let settings = [("Reconcile", "reconcile", disconnect.reconcile != Reconcile::BestScore)];
        warn(settings, "without `lost_after`", &path.field("Disconnect"), problems);
    }
}

fn check_ports(group: &Group, path: &FieldPath, problems: &mut Problems) {
    let has_own_network = group.own_network().is_some();
    let is_unmapped = !has_own_network && group.tasks.iter().all(Task::shares_host_network);
    // A task in the node's network, or a container that takes its mode from a variable, can listen on any port.
    let is_behind_docker = |task: &Task| {
        !task.shares_host_network() && !task.network_mode().is_some_and(|mode| mode.to_string().contains("${"))
    };
    let needs_publishing = !has_own_network && !group.tasks.is_empty() && group.tasks.iter().all(is_behind_docker);
    let configs =
        group.tasks.iter().filter(|_| needs_publishing).filter_map(|task| DockerConfig::read(&task.config).ok());
    let published: BTreeSet<_> =
        configs.flat_map(|config| config.ports.into_iter().chain(config.port_map.into_keys())).collect();
    let needs_publishing = needs_publishing && !published.iter().any(|label| label.contains("${"));
    for (path, network) in path.each("Networks", &group.networks) {
        let ports = path
            .each("ReservedPorts", &network.reserved_ports)
            .chain(path.each("DynamicPorts", &network.dynamic_ports));
        for (path, port) in ports {
            if is_unmapped && port.mapped_to().is_some_and(|to| to != port.value) {
                problems
                    .warning(
                        path.field("To"),
                        "`to` has no effect on traffic in the node's own network, where nothing maps a port",
                    )
                    .help("remove it, or add `mode = \"bridge\"`");
            }
            if needs_publishing && !published.contains(&port.label) {
                problems
                    .warning(
                        path.clone(),
                        format_args!("no container publishes port {:?}, so nothing answers on it", port.label),
                    )
                    .help(format_args!("add `ports = [{:?}]` to a task's `config`", port.label));
            }
            let is_shared = port.ignore_collision && port.static_port().is_none();
            warn(
                [("IgnoreCollision", "ignore_collision", is_shared)],
                "on a port that is not `static`",
                &path,
                problems,
            );
        }
    }
}

fn check_service(group: &Group, service: &Service, path: &FieldPath, problems: &mut Problems) {
    let has_canary_meta = !service.canary_meta.is_empty();
    if group.update.canary == 0 {
        let settings = [
            ("CanaryTags", "canary_tags", !service.canary_tags.is_empty()),
            ("CanaryMeta", "canary_meta", has_canary_meta),
        ];
        warn(settings, "without a `canary` in `update`", path, problems);
    } else if service.provider == Provider::Nomad {
        warn([("CanaryMeta", "canary_meta", has_canary_meta)], "outside Consul", path, problems);
    }
    let restarts_nothing =
        service.checks.is_empty() && service.check_restart.as_ref().is_some_and(|restart| restart.limit > 0);
    warn([("CheckRestart", "check_restart", restarts_nothing)], "in a service without a `check`", path, problems);
    for (path, check) in path.each("Checks", &service.checks) {
        check_check(check, &path, problems);
    }
}

fn check_check(check: &Check, path: &FieldPath, problems: &mut Problems) {
    let Some(kind) = check.kind else { return };
    let when = format!("in a check of type {kind}");
    if kind != CheckKind::Http {
        let settings = [
            ("Path", "path", check.path.is_some()),
            ("Method", "method", check.method.is_some()),
            ("Protocol", "protocol", check.protocol.is_some()),
            ("Header", "header", !check.header.is_empty()),
            ("Body", "body", check.body.is_some()),
        ];
        warn(settings, &when, path, problems);
    }
    if kind != CheckKind::Grpc {
        let settings = [
            ("GRPCService", "grpc_service", check.grpc_service.is_some()),
            ("GRPCUseTLS", "grpc_use_tls", check.grpc_use_tls),
        ];
        warn(settings, &when, path, problems);
    }
    if kind == CheckKind::Script {
        warn([("PortLabel", "port", check.port.is_some())], &when, path, problems);
    } else {
        warn(
            [("Command", "command", check.command.is_some()), ("Args", "args", !check.args.is_empty())],
            &when,
            path,
            problems,
        );
    }
    let may_use_tls = match kind {
        CheckKind::Http => check.protocol.as_ref().is_some_and(|protocol| protocol != "http"),
        CheckKind::Grpc => check.grpc_use_tls,
        CheckKind::Tcp | CheckKind::Script => false,
    };
    if !may_use_tls {
        let settings = [
            ("TLSServerName", "tls_server_name", check.tls_server_name.is_some()),
            ("TLSSkipVerify", "tls_skip_verify", check.tls_skip_verify),
        ];
        warn(settings, "in a check that does not use TLS", path, problems);
    }
}

fn check_template(template: &Template, path: &FieldPath, problems: &mut Problems) {
    check_signal(template.change_mode, template.change_signal, path, problems);
    let has_unused_script = template.change_script.is_some() && template.change_mode != ChangeMode::Script;
    warn([("ChangeScript", "change_script", has_unused_script)], "without `change_mode = \"script\"`", path, problems);
    if template.once {
        let acts_on_change = matches!(template.change_mode, ChangeMode::Signal | ChangeMode::Script);
        let settings = [("ChangeMode", "change_mode", acts_on_change), ("Wait", "wait", template.wait.is_some())];
        warn(settings, "in a template that is rendered `once`", path, problems);
    }
    warn(
        [("VaultGrace", "vault_grace", template.vault_grace != Template::default().vault_grace)],
        "any more",
        path,
        problems,
    );
}

fn check_signal(mode: ChangeMode, signal: Option<Signal>, path: &FieldPath, problems: &mut Problems) {
    let is_unused = signal.is_some() && mode != ChangeMode::Signal;
    warn([("ChangeSignal", "change_signal", is_unused)], "without `change_mode = \"signal\"`", path, problems);
}

/// `path` is that of the task's `config`.
pub(super) fn check_container(task: &Task, config: &DockerConfig, path: &FieldPath, problems: &mut Problems) {
    let own = |key, is_set| (key, key, is_set);
    let mode = config.network_mode.as_deref();
    if let Some(mode) = mode.filter(|&mode| mode == HOST_MODE || mode == NONE_MODE || mode.starts_with("container:")) {
        let settings = [
            // In the node's network a listed port is reached as it is.
            own("ports", !config.ports.is_empty() && mode != HOST_MODE),
            own("port_map", !config.port_map.is_empty()),
            own("mac_address", config.mac_address.is_some()),
            own("ipv4_address", config.ipv4_address.is_some()),
            own("ipv6_address", config.ipv6_address.is_some()),
            own("network_aliases", !config.network_aliases.is_empty()),
            own("advertise_ipv6_address", config.advertise_ipv6_address),
        ];
        warn(settings, &format!("with `network_mode = {mode:?}`"), path, problems);
    }
    if config.privileged {
        warn([own("cap_drop", !config.cap_drop.is_empty())], "in a `privileged` container", path, problems);
    }
    if config.load.is_some() {
        let settings = [own("auth", config.auth.is_some()), own("auth_soft_fail", config.auth_soft_fail)];
        warn(settings, "on an image that comes from `load`", path, problems);
    }
    let has_period = config.cpu_cfs_period != DockerConfig::default().cpu_cfs_period;
    warn([own("cpu_cfs_period", has_period && !config.cpu_hard_limit)], "without `cpu_hard_limit`", path, problems);
    let is_overruled = config.cpuset_cpus.is_some() && task.resources.cores > 0;
    warn([own("cpuset_cpus", is_overruled)], "in a task that has `cores`", path, problems);
    for (path, mount) in path.each("mount", &config.mount).chain(path.each("mounts", &config.mounts)) {
        let settings = [
            own("bind_options", mount.kind != MountKind::Bind && mount.bind_options != Default::default()),
            own("volume_options", mount.kind != MountKind::Volume && mount.volume_options != Default::default()),
            own("tmpfs_options", mount.kind != MountKind::Tmpfs && mount.tmpfs_options != Default::default()),
        ];
        warn(settings, &format!("in a mount of type {}", mount.kind), &path, problems);
    }
}
