//! Why a task cannot become a container on this node.

use std::io;
use std::path::PathBuf;

use drover_driver::{ConfigError, NetworkFileError};
use drover_model::privilege::{Privilege, UnknownCapability};

/// The text may quote filled-in values, and must be redacted.
#[derive(Debug, thiserror::Error)]
pub(super) enum SpecError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("`{key}` asks for {privilege}, which needs {} on the node", privilege.setting())]
    NotGranted { key: &'static str, privilege: Privilege },
    #[error("`load` is only for the node's `trusted_namespaces`, since an archive can replace any image on the node")]
    UntrustedLoad,
    #[error("`network_mode = \"host\"` is only for the node's `trusted_namespaces`: publish the task's ports instead")]
    UntrustedHostNetwork,
    #[error(
        "the log driver {driver:?} is only for the node's `trusted_namespaces`: use json-file, local or none, or leave out `logging`"
    )]
    UntrustedLogDriver { driver: String },
    #[error("{image} names no image")]
    ImageName { image: String },
    #[error("`{key}` must be {expected}")]
    UnknownWord { key: &'static str, expected: &'static str },
    #[error(transparent)]
    Capability(#[from] UnknownCapability),
    #[error("cannot read the seccomp profile {path}: {cause}")]
    SeccompProfile { path: String, cause: io::Error },
    #[error("`pids_limit` is above this node's limit of {max}")]
    PidsLimit { max: u32 },
    #[error("the ulimit {name:?} is not a number or SOFT:HARD")]
    Ulimit { name: String },
    #[error("the group has no port labelled {label:?}")]
    UnknownPort { label: String },
    #[error("the extra host {entry:?} has no IP address")]
    ExtraHost { entry: String },
    #[error(transparent)]
    NetworkFile(#[from] NetworkFileError),
    #[error("cannot use {}: {cause}", path.display())]
    UseDir { path: PathBuf, cause: io::Error },
    #[error("a volume is not SOURCE:/TARGET")]
    VolumeSyntax,
    #[error("cannot follow {}: {cause}", path.display())]
    ResolvePath { path: PathBuf, cause: io::Error },
    #[error("{} is outside the allocation's folder, which needs {} on the node", path.display(), Privilege::HostPaths.setting())]
    OutsideAllocation { path: PathBuf },
    #[error("cannot mount {}: {cause}", path.display())]
    Pin { path: PathBuf, cause: io::Error },
    #[error("Docker cannot mount {path}, since it has a colon")]
    ColonInPath { path: String },
}
