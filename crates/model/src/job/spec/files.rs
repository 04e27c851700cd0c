//! Files that are put in a task's directory before it starts.

use drover_derive::spec;

use super::{Signal, Texts};
use crate::job::Nanos;

/// The `artifact` block: something to download. [`crate::artifact::Source`] parses its source.
#[spec]
pub struct Artifact {
    #[spec(json = "GetterSource", run_time)]
    pub source: String,
    /// `None` means `local/`, under the source's own name.
    #[spec(json = "RelativeDest", run_time)]
    pub destination: Option<String>,
    #[spec(json = "GetterMode")]
    pub mode: ArtifactMode,
    #[spec(json = "GetterOptions", run_time)]
    pub options: Texts,
    #[spec(json = "GetterHeaders", run_time)]
    pub headers: Texts,
    #[spec(json = "GetterInsecure")]
    pub insecure: bool,
    pub chown: bool,
}

/// Whether an artifact's `destination` names a file or a directory.
#[spec]
pub enum ArtifactMode {
    Any,
    File,
    Dir,
}

/// The `template` block: a file that is rendered from variables, services and secrets.
#[spec]
pub struct Template {
    #[spec(json = "SourcePath", run_time)]
    pub source: Option<String>,
    #[spec(json = "EmbeddedTmpl")]
    pub data: Option<String>,
    #[spec(json = "DestPath", run_time)]
    pub destination: String,
    #[spec(json = "Envvars")]
    pub env: bool,
    pub once: bool,
    pub change_mode: ChangeMode,
    pub change_signal: Option<Signal>,
    pub change_script: Option<ChangeScript>,
    #[spec(default = "5s")]
    pub splay: Nanos,
    pub wait: Option<Wait>,
    #[spec(default = "0644")]
    pub perms: String,
    pub uid: Option<i32>,
    pub gid: Option<i32>,
    #[spec(json = "LeftDelim", default = "{{")]
    pub left_delimiter: String,
    #[spec(json = "RightDelim", default = "}}")]
    pub right_delimiter: String,
    #[spec(json = "ErrMissingKey")]
    pub error_on_missing_key: bool,
    pub missing_key_timeout: Option<Nanos>,
    /// Deprecated, and ignored.
    #[spec(in_place)]
    pub vault_grace: Nanos,
}

impl Template {
    /// `perms` as a file mode. The agent writes the file, so setuid, setgid and sticky bits are refused.
    pub fn mode(&self) -> Option<u32> {
        u32::from_str_radix(&self.perms, 8).ok().filter(|mode| *mode <= 0o777)
    }
}

/// What is done to a task when one of its inputs changes.
#[spec]
pub enum ChangeMode {
    Restart,
    Noop,
    Signal,
    Script,
}

/// The command that `change_mode = "script"` runs in the task.
#[spec]
pub struct ChangeScript {
    #[spec(run_time)]
    pub command: String,
    #[spec(run_time)]
    pub args: Vec<String>,
    #[spec(default = "5s")]
    pub timeout: Nanos,
    pub fail_on_error: bool,
}

/// How long a template's inputs must stay unchanged before it is rendered.
#[spec]
pub struct Wait {
    pub min: Option<Nanos>,
    pub max: Option<Nanos>,
}

/// The `dispatch_payload` block: where a dispatched job's payload is written.
#[spec]
pub struct DispatchPayload {
    pub file: String,
}

impl DispatchPayload {
    /// The file's path, relative to the task's directory.
    pub fn path(&self) -> String {
        format!("local/{}", self.file)
    }
}
