//! The hooks that an agent's node runs, in their order. A new hook is one more line here.

use std::path::PathBuf;
use std::sync::Arc;

use drover_model::isolation::Isolation;
use drover_network::Networks;
use drover_protocol::uplink::Uplink;
use drover_vault::Vault;

use crate::alloc_hooks::{ConsulLogoutHook, MigrateHook, NetworkHook, SecretDirsHook, VolumesHook};
use crate::consul::ConsulAgent;
use crate::hook::{Hooks, HooksBuilder};
use crate::inputs::InputWatcher;
use crate::task_hooks::{
    ApiSocketHook, ArtifactConfig, ArtifactsHook, ConsulTokenHook, IdentityHook, PayloadHook, SecretsHook, TaskApi,
    TemplatesHook, VaultHook,
};

/// What the standard hooks are built from. Each gets only its own part.
pub struct StandardConfig {
    pub alloc_dir: PathBuf,
    pub uplink: Uplink,
    pub networks: Arc<Networks>,
    pub isolation: Isolation,
    pub consul: Arc<ConsulAgent>,
    pub vault: Option<Vault>,
    pub task_api: TaskApi,
    pub artifacts: ArtifactConfig,
    /// Globs for the functions that no template may call.
    pub function_denylist: Vec<String>,
}

pub fn standard(config: StandardConfig) -> Hooks {
    let StandardConfig { alloc_dir, uplink, networks, isolation, consul, vault, .. } = config;
    let inputs = Arc::new(InputWatcher::new(uplink.clone(), consul.clone()));
    HooksBuilder::default()
        // This one is first so that it stops last: the logout reads tokens from those directories.
        .alloc_hook(SecretDirsHook { alloc_dir: alloc_dir.clone() })
        .alloc_hook(VolumesHook)
        .alloc_hook(NetworkHook { networks, isolation })
        .alloc_hook(MigrateHook { alloc_dir: alloc_dir.clone(), uplink: uplink.clone() })
        .alloc_hook(ConsulLogoutHook { alloc_dir, consul: consul.clone() })
        .task_hook(IdentityHook { uplink: uplink.clone() })
        .task_hook(VaultHook { vault, uplink: uplink.clone() })
        .task_hook(ConsulTokenHook { consul, uplink })
        .task_hook(ApiSocketHook { api: config.task_api })
        // The hooks below may use a secret in their `${...}`, and a template may read a payload or an artifact.
        .task_hook(SecretsHook { inputs: inputs.clone() })
        .task_hook(PayloadHook)
        .task_hook(ArtifactsHook { config: config.artifacts })
        .task_hook(TemplatesHook { inputs, function_denylist: config.function_denylist.into() })
        .build()
}
