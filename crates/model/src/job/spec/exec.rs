//! The `config` of the drivers that run a process: `raw_exec`, `exec` and `java`.

use drover_derive::spec;

use super::{Settings, Task, Texts};
use crate::job::{FieldPath, Problem, decode};
use crate::privilege::{CapabilityRequest, Privilege};

/// The driver that starts a process with no isolation.
pub const RAW_EXEC: &str = "raw_exec";
/// The driver that starts a process in a sandbox.
pub const EXEC: &str = "exec";
/// The driver that starts the node's Java in a sandbox.
pub const JAVA: &str = "java";

/// A `raw_exec` task's `config`.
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

impl RawExecConfig {
    /// Reads a task's `config`, leaving `${...}` as it is. The paths of the problems start at the `config`.
    pub fn read(config: &Settings) -> Result<Self, Vec<Problem>> {
        Self::read_at(config, &FieldPath::root())
    }

    pub(in crate::job) fn read_at(config: &Settings, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        decode::typed(&serde_json::json!(config), path)
    }
}

/// An `exec` task's `config`.
#[spec(snake)]
pub struct ExecConfig {
    #[spec(required)]
    pub command: String,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub pid_mode: Option<NamespaceMode>,
    pub ipc_mode: Option<NamespaceMode>,
    pub cap_add: Vec<String>,
    pub cap_drop: Vec<String>,
}

/// A `java` task's `config`.
#[spec(snake)]
pub struct JavaConfig {
    pub jar_path: Option<String>,
    pub class: Option<String>,
    pub class_path: Option<String>,
    pub jvm_options: Vec<String>,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub pid_mode: Option<NamespaceMode>,
    pub ipc_mode: Option<NamespaceMode>,
    pub cap_add: Vec<String>,
    pub cap_drop: Vec<String>,
}

/// Whether a task gets a namespace of its own, or shares the node's.
#[spec]
pub enum NamespaceMode {
    Private,
    Host,
}

impl ExecConfig {
    /// Reads the `config` of an `exec` or a `java` task.
    pub fn of(task: &Task, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        if task.driver == JAVA { Self::read_java(&task.config, path) } else { Self::read(&task.config, path) }
    }

    /// Reads the `config` of an `exec` task, leaving `${...}` as it is.
    pub fn read(config: &Settings, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        decode::typed(&serde_json::json!(config), path)
    }

    /// Reads the `config` of a `java` task as the command `java` that it stands for.
    pub fn read_java(config: &Settings, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        let JavaConfig {
            jar_path,
            class,
            class_path,
            jvm_options,
            args,
            work_dir,
            pid_mode,
            ipc_mode,
            cap_add,
            cap_drop,
        } = decode::typed(&serde_json::json!(config), path)?;
        if jar_path.is_none() && class.is_none() {
            return Err(vec![Problem::error(path.clone(), "a java task needs a `jar_path` or a `class`")]);
        }
        let flagged = [("-cp", class_path), ("-jar", jar_path)].into_iter();
        let flagged = flagged.filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten();
        let args = jvm_options.into_iter().chain(flagged).chain(class).chain(args).collect();
        Ok(Self { command: JAVA.into(), args, work_dir, pid_mode, ipc_mode, cap_add, cap_drop })
    }

    /// What the task needs its node to grant, each with the key that asks for it.
    pub fn privileges(&self) -> Vec<(&'static str, Privilege)> {
        let added = CapabilityRequest::new(&self.cap_add, &self.cap_drop).into_iter().flat_map(|asked| asked.added);
        let modes = [("pid_mode", self.pid_mode), ("ipc_mode", self.ipc_mode)];
        let shared = modes.into_iter().filter(|(_, mode)| *mode == Some(NamespaceMode::Host));
        let shared = shared.map(|(key, _)| (key, Privilege::Privileged));
        added.map(|capability| ("cap_add", Privilege::Capability(capability))).chain(shared).collect()
    }
}
