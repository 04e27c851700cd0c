//! A task's artifacts, identities, Vault access and `secret` blocks.

use std::collections::BTreeSet;

use super::names::is_plain_name;
use crate::artifact::{BadSource, Getter, Source};
use crate::job::problem::Problems;
use crate::job::{Artifact, ArtifactMode, ChangeMode, FieldPath, Identity, Secret, Signal, Task, Vault};

const BLOCKS_MAX: usize = 100;

pub(super) fn check(task: &Task, path: &FieldPath, problems: &mut Problems) {
    problems.require(
        [task.artifacts.len(), task.identities.len(), task.secrets.len()].iter().all(|&count| count <= BLOCKS_MAX),
        path.clone(),
        format_args!("a task may have up to {BLOCKS_MAX} each of `artifact`, `identity` and `secret`"),
    );
    for (path, artifact) in path.each("Artifacts", &task.artifacts) {
        check_artifact(artifact, &path, problems);
    }
    if let Some(identity) = &task.identity {
        check_identity(identity, &path.field("Identity"), problems);
    }
    let mut names = BTreeSet::new();
    for (path, identity) in path.each("Identities", &task.identities) {
        let name = identity.name();
        problems.require(is_plain_name(name), path.field("Name"), "an identity's name is letters, digits, `-` and `_`");
        problems.require(names.insert(name), path.field("Name"), format_args!("two identities are called {name:?}"));
        check_identity(identity, &path, problems);
    }
    if let Some(vault) = &task.vault {
        check_vault(vault, &path.field("Vault"), problems);
    }
    let mut names = BTreeSet::new();
    for (path, secret) in path.each("Secrets", &task.secrets) {
        let name = &secret.name;
        problems.require(is_plain_name(name), path.field("Name"), "a secret's name is letters, digits, `-` and `_`");
        problems.require(names.insert(name), path.field("Name"), format_args!("two secrets are called {name:?}"));
        check_secret(task, secret, &path, problems);
    }
}

fn check_artifact(artifact: &Artifact, path: &FieldPath, problems: &mut Problems) {
    let has_references = |text: &str| text.contains("${");
    let mut options = artifact.options.clone();
    options.retain(|_, value| !has_references(value));
    match Source::parse(&artifact.source, &options) {
        Ok(source) => problems.require(
            source.getter != Getter::Git || artifact.mode != ArtifactMode::File,
            path.field("GetterMode"),
            "a git repository is a folder: remove `mode`",
        ),
        Err(error) if has_references(&artifact.source) && !matches!(error, BadSource::Unsupported(_)) => {}
        Err(error) => {
            problems.error(path.field("GetterSource"), error);
        }
    }
}

fn check_change(mode: ChangeMode, signal: Option<Signal>, path: &FieldPath, problems: &mut Problems) {
    let at = path.field("ChangeMode");
    problems.require(mode != ChangeMode::Script, at.clone(), "`change_mode` here is noop, restart or signal");
    problems.require(mode != ChangeMode::Signal || signal.is_some(), at, "this `change_mode` needs a `change_signal`");
}

fn check_identity(identity: &Identity, path: &FieldPath, problems: &mut Problems) {
    check_change(identity.change_mode, identity.change_signal, path, problems);
    problems.require(
        identity.name() == Identity::DEFAULT || !identity.audience.is_empty(),
        path.clone(),
        "an identity with a name needs an `aud`, which says whom it is for",
    );
    problems.require(
        identity.ttl.is_none_or(|ttl| ttl.0 >= Identity::TTL_MIN),
        path.field("TTL"),
        format_args!("`ttl` must be at least {:?}", Identity::TTL_MIN),
    );
    problems.require(
        identity.filepath.is_none() || identity.file,
        path.field("Filepath"),
        "`filepath` needs `file = true`",
    );
    problems.require(identity.service_name.is_none(), path.field("ServiceName"), "only a service has a `service_name`");
}

fn check_vault(vault: &Vault, path: &FieldPath, problems: &mut Problems) {
    check_change(vault.change_mode, vault.change_signal, path, problems);
    if !vault.policies.is_empty() {
        problems
            .warning(path.field("Policies"), "`policies` is retired: the role in Vault decides what the task may read")
            .help("remove it, and name a `role` unless Vault's default one will do");
    }
}

fn check_secret(task: &Task, secret: &Secret, path: &FieldPath, problems: &mut Problems) {
    let setting = match &*secret.provider {
        "nomad" => "namespace",
        "vault" => "engine",
        other => {
            let message = format_args!("drover does not support the secret provider {other:?}");
            problems.error(path.field("Provider"), message).help("its providers are nomad and vault");
            return;
        }
    };
    problems.require(!secret.path.is_empty(), path.field("Path"), "a secret needs a `path`");
    problems.require(secret.env.is_empty(), path.field("Env"), "`env` is for providers that are programs");
    problems.require(
        secret.provider != "vault" || task.vault.is_some(),
        path.field("Provider"),
        "a secret from Vault needs a `vault` block in its task",
    );
    problems.require(
        secret.config.keys().all(|key| key == setting && secret.setting(key).is_some()),
        path.field("Config"),
        format_args!("this provider's one setting is the text `{setting}`"),
    );
    problems.require(
        secret.setting("engine").is_none_or(|engine| ["kv_v1", "kv_v2"].contains(&engine)),
        path.field("Config"),
        "`engine` is kv_v1 or kv_v2",
    );
}
