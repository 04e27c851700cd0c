//! The `config` of `plugin "docker"`, and its older spellings among a client's `options`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use drover_hcl::{Attribute, Node};
use drover_model::job::Texts;
use drover_model::plugin::{DockerGc, DockerPlugin};
use drover_model::privilege::Capability;

use crate::section::Section;
use crate::value::{FromNode, Result, error_at};

const ONLY_SOCKETS: &str = "name the daemon's Unix socket in `endpoint`";

pub(crate) fn read_plugin(plugin: &mut DockerPlugin, config: &mut Section<'_>) {
    config.set_with("endpoint", &mut plugin.socket, socket);
    config.set("allow_privileged", &mut plugin.allow_privileged);
    config.set_with("allow_caps", &mut plugin.allow_caps, capabilities);
    config.set("allow_runtimes", &mut plugin.allow_runtimes);
    config.set_with("pids_limit", &mut plugin.pids_limit, |node| Ok(Some(node.integer()?).filter(|&limit| limit > 0)));
    config.set_nonzero::<Duration, _>("image_pull_timeout", &mut plugin.pull_timeout);
    config.set_nonzero::<Duration, _>("pull_activity_timeout", &mut plugin.pull_silence_max);
    config.set_with("disable_log_collection", &mut plugin.collect_logs, |node| Ok(!node.boolean()?));
    config.set("local_registries", &mut plugin.local_registries);
    config.set("extra_labels", &mut plugin.extra_labels);
    config.set_with("namespace_subnet", &mut plugin.namespace_subnet, crate::isolation::subnet);
    config.block("auth", |auth| {
        auth.set("config", &mut plugin.auth_file);
        auth.set("helper", &mut plugin.auth_helper);
    });
    config.block("volumes", |volumes| {
        volumes.set("enabled", &mut plugin.allow_host_paths);
        volumes.set_with("selinuxlabel", &mut plugin.selinux_label, selinux_label);
    });
    config.block("logging", |logging| read_logging(plugin, logging));
    config.block("gc", |gc| read_gc(&mut plugin.gc, gc));
    config.block("tls", |tls| {
        for key in ["cert", "key", "ca"] {
            tls.refuse_if(key, |_| Ok(true), ONLY_SOCKETS);
        }
    });
    config.ignore("infra_image infra_image_pull_timeout nvidia_runtime windows_allow_insecure_container_admin");
}

pub(crate) fn read_options(plugin: &mut DockerPlugin, options: &mut Section<'_>) {
    options.set_with("docker.endpoint", &mut plugin.socket, socket);
    options.set("docker.auth.config", &mut plugin.auth_file);
    options.set("docker.auth.helper", &mut plugin.auth_helper);
    options.set("docker.cleanup.image", &mut plugin.gc.images);
    options.set("docker.cleanup.image.delay", &mut plugin.gc.image_delay);
    options.set("docker.cleanup.container", &mut plugin.gc.containers);
    options.set("docker.volumes.enabled", &mut plugin.allow_host_paths);
    options.set_with("docker.volumes.selinuxlabel", &mut plugin.selinux_label, selinux_label);
    options.set("docker.privileged.enabled", &mut plugin.allow_privileged);
    for key in ["docker.caps.allowlist", "docker.caps.whitelist"] {
        options.set_with(key, &mut plugin.allow_caps, capabilities);
    }
    for key in ["docker.tls.cert", "docker.tls.key", "docker.tls.ca"] {
        options.refuse_if(key, |_| Ok(true), ONLY_SOCKETS);
    }
    options.ignore("docker.nvidia_runtime");
}

fn read_logging(plugin: &mut DockerPlugin, logging: &mut Section<'_>) {
    logging.set("type", &mut plugin.log_driver);
    for block in logging.blocks("config", 0) {
        match texts(&block.body.attributes) {
            Ok(options) => plugin.log_options.extend(options),
            Err(error) => logging.fail(error),
        }
    }
}

fn read_gc(gc: &mut DockerGc, section: &mut Section<'_>) {
    section.set("image", &mut gc.images);
    section.set("image_delay", &mut gc.image_delay);
    section.set("container", &mut gc.containers);
    section.block("dangling_containers", |strays| {
        strays.set("enabled", &mut gc.strays);
        strays.set("dry_run", &mut gc.dry_run);
        strays.set_nonzero::<Duration, _>("period", &mut gc.stray_period);
        strays.ignore("creation_grace");
    });
}

fn texts(attributes: &[Attribute]) -> Result<Texts> {
    attributes.iter().map(|Attribute { name, value }| Ok((name.text.clone(), String::from_node(value)?))).collect()
}

fn socket(node: &Node) -> Result<Option<PathBuf>> {
    let endpoint = String::from_node(node)?;
    let path = endpoint.strip_prefix("unix://").filter(|path| path.starts_with('/'));
    let refusal = || error_at(node, "drover reaches Docker only by a Unix socket").help("write \"unix:///PATH\"");
    path.map(|path| Some(path.into())).ok_or_else(refusal)
}

fn selinux_label(node: &Node) -> Result<Option<String>> {
    let label = String::from_node(node)?;
    if ["z", "Z"].contains(&&*label) { Ok(Some(label)) } else { Err(error_at(node, "expected \"z\" or \"Z\"")) }
}

pub(crate) fn capabilities(node: &Node) -> Result<BTreeSet<Capability>> {
    let named = Capability::named(&Vec::from_node(node)?);
    named.map_err(|error| error_at(node, &error).suggest(&error.0, Capability::NAMES))
}
