//! A helper's arguments and exit codes.
//!
//! A supervisor runs helpers from its own binary, which after an upgrade is newer than the agent that gave the
//! arguments. So these must keep their meaning from one release to the next.

use std::ffi::OsString;
use std::path::PathBuf;

/// The helper has relayed all output, or has stopped the container.
pub(super) const DONE: u8 = 0;
pub(super) const FAILED: u8 = 1;
/// The helper has sent no signal, or none that counts.
pub(super) const NOT_SIGNALLED: u8 = 3;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Action {
    /// Copies the container's output to the helper's own, and creates `ready_file` once the container may start.
    Relay {
        ready_file: PathBuf,
        tty: bool,
    },
    /// Sends the container its stop signal.
    Stop,
    Kill,
}

impl Action {
    /// The arguments that follow the socket and the container's id.
    pub(super) fn into_args(self) -> Vec<OsString> {
        match self {
            Self::Relay { ready_file, tty: false } => vec!["relay".into(), ready_file.into()],
            Self::Relay { ready_file, tty: true } => vec!["relay-tty".into(), ready_file.into()],
            Self::Stop => vec!["stop".into()],
            Self::Kill => vec!["kill".into()],
        }
    }

    pub(super) fn parse(args: &[OsString]) -> Option<Self> {
        let (name, rest) = args.split_first()?;
        match (name.to_str()?, rest) {
            ("relay", [ready_file]) => Some(Self::Relay { ready_file: ready_file.into(), tty: false }),
            ("relay-tty", [ready_file]) => Some(Self::Relay { ready_file: ready_file.into(), tty: true }),
            ("stop", []) => Some(Self::Stop),
            ("kill", []) => Some(Self::Kill),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_of_the_last_release_keep_their_meaning() {
        let relay = |tty| Action::Relay { ready_file: "/ready".into(), tty };
        let known = [
            ("relay /ready", relay(false)),
            ("relay-tty /ready", relay(true)),
            ("stop", Action::Stop),
            ("kill", Action::Kill),
        ];
        for (text, action) in known {
            let args: Vec<OsString> = text.split(' ').map(Into::into).collect();
            assert_eq!(Action::parse(&args).as_ref(), Some(&action));
            assert_eq!(action.into_args(), args);
        }
    }
}
