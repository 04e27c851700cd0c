//! The settings of the drivers that isolate a process without an image.

use drover_derive::spec;

use super::Task;
use crate::job::{FieldPath, Problem, decode};
use crate::privilege::{Capabilities, Privilege};

pub const EXEC: &str = "exec";
pub const JAVA: &str = "java";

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

#[spec]
pub enum NamespaceMode {
    Private,
    Host,
}

impl ExecConfig {
    /// Reads the `config` of an `exec` task, or that of a `java` task as the command `java` that it stands for.
    pub fn of(task: &Task, path: &FieldPath) -> Result<Self, Vec<Problem>> {
        let config = serde_json::json!(task.config);
        if task.driver != JAVA {
            return decode::typed(&config, path);
        }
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
        } = decode::typed(&config, path)?;
        if jar_path.is_none() && class.is_none() {
            return Err(vec![Problem::error(path.clone(), "a java task needs a `jar_path` or a `class`")]);
        }
        let flagged = [("-cp", class_path), ("-jar", jar_path)].into_iter();
        let flagged = flagged.filter_map(|(flag, value)| Some([flag.to_owned(), value?])).flatten();
        let args = jvm_options.into_iter().chain(flagged).chain(class).chain(args).collect();
        Ok(Self { command: JAVA.into(), args, work_dir, pid_mode, ipc_mode, cap_add, cap_drop })
    }

    /// What it needs its node to grant, each with the key that asks for it.
    pub(super) fn permits(&self) -> Vec<(&'static str, Privilege)> {
        let added = Capabilities::new(&self.cap_add, &self.cap_drop).into_iter().flat_map(|asked| asked.added);
        let modes = [("pid_mode", self.pid_mode), ("ipc_mode", self.ipc_mode)];
        let shared = modes.into_iter().filter(|(_, mode)| *mode == Some(NamespaceMode::Host));
        let shared = shared.map(|(key, _)| (key, Privilege::Privileged));
        added.map(|capability| ("cap_add", Privilege::Capability(capability))).chain(shared).collect()
    }
}
