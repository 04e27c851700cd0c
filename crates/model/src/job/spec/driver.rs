//! The settings of each driver, as a typed view of a task's `config`.

use drover_derive::spec;

use super::{DOCKER, DockerConfig, EXEC, ExecConfig, JAVA, Settings, Task, Texts};
use crate::job::{FieldPath, Problem, decode};
use crate::privilege::Privilege;

/// The driver that starts a process with no isolation.
pub const RAW_EXEC: &str = "raw_exec";

#[spec]
pub struct RawExecConfig {
    #[spec(json = "command", required)]
    pub command: String,
    #[spec(json = "args")]
    pub args: Vec<String>,
    #[spec(json = "work_dir")]
    pub work_dir: Option<String>,
    #[spec(json = "oom_score_adj")]
    pub oom_score_adj: i32,
    /// Globs of the variables to keep out of the task's environment.
    #[spec(json = "denied_envvars")]
    pub denied_envvars: Vec<String>,
    #[spec(json = "cgroup_v1_override")]
    pub cgroup_v1_override: Texts,
    #[spec(json = "cgroup_v2_override")]
    pub cgroup_v2_override: Option<String>,
}

impl Task {
    /// What a node must grant it, each with the key of its `config` that asks for it.
    pub fn privileges(&self) -> Vec<(&'static str, Privilege)> {
        match &*self.driver {
            DOCKER => DockerConfig::read(&self.config).map(|config| config.privileges()).unwrap_or_default(),
            EXEC | JAVA => ExecConfig::of(self, &FieldPath::root()).map(|config| config.permits()).unwrap_or_default(),
            _ => Vec::new(),
        }
    }
}

impl RawExecConfig {
    /// Reads a task's `config`, leaving `${...}` as it is. The paths of the problems start at the `config`.
    pub fn read(config: &Settings) -> Result<Self, Vec<Problem>> {
        Self::read_at(config, &FieldPath::root())
    }

    pub(in crate::job) fn read_at(config: &Settings, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        decode::typed(&serde_json::json!(config), path)
    }
}
