//! Builds the process for one `Exec...=` line of a service that runs without systemd.

use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use drover_driver::process::{Command, DeniedUser, RawExecPolicy, command_env, find_program};
use drover_driver::{Account, AccountError};
use drover_model::job::Texts;
use drover_model::job::interpolate::Filled;
use drover_unit::service::{Exec, OptionalPath, Service, environment_file};

const ENVIRONMENT_FILE_BYTES_MAX: u64 = 1 << 20;

/// Why a command of a service does not start.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("the unit has no such command")]
    NoCommand,
    #[error("the node's settings no longer enable raw_exec")]
    RawExecDisabled,
    #[error(transparent)]
    Account(AccountError),
    #[error("only an agent that runs as root can run a unit as {name:?}")]
    NeedsRoot { name: String },
    #[error(transparent)]
    DeniedUser(#[from] DeniedUser),
    #[error("WorkingDirectory={path} is no folder on this node")]
    WorkingDirectory { path: String },
    #[error("there is no such program on this node")]
    NoProgram,
    #[error("EnvironmentFile={path}: {cause}")]
    EnvironmentFile { path: String, cause: io::Error },
}

impl From<AccountError> for CommandError {
    fn from(error: AccountError) -> Self {
        match error {
            AccountError::NeedsRoot { name } => Self::NeedsRoot { name },
            unknown @ AccountError::Unknown { .. } => Self::Account(unknown),
        }
    }
}

/// Looks up the user and reads the environment files anew, since an earlier command may have made them. This call blocks.
pub(crate) fn build(
    service: &Service,
    exec: &Exec,
    mut env: Texts,
    policy: &RawExecPolicy,
) -> Result<Command, CommandError> {
    let mut user = None;
    if let Some(name) = &service.user {
        let account = Account::for_task(&Filled::literal(name))?;
        env.extend(account.env());
        user = account.user_to_switch_to().filter(|_| !exec.is_privileged);
    }
    policy.check_user(user.as_ref())?;
    let dir = working_directory(service.working_directory.as_ref(), &env)?;
    let program = find_program(&exec.program, "/".as_ref(), &env).ok_or(CommandError::NoProgram)?;
    env.extend(service.environment.clone());
    for OptionalPath { path, is_optional } in &service.environment_files {
        match read_environment_file(path) {
            Ok(text) => env.extend(environment_file(&text)),
            Err(cause) if *is_optional && cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => return Err(CommandError::EnvironmentFile { path: path.clone(), cause }),
        }
    }
    Ok(Command {
        program,
        arg0: exec.argv0.clone().map(Into::into),
        args: exec.arguments(&env).into_iter().map(Into::into).collect(),
        env: command_env(env),
        dir,
        user,
        ..Command::default()
    })
}

fn working_directory(setting: Option<&OptionalPath>, env: &Texts) -> Result<PathBuf, CommandError> {
    let Some(OptionalPath { path, is_optional }) = setting else { return Ok("/".into()) };
    let dir = PathBuf::from(env.get("HOME").filter(|_| path == "~").unwrap_or(path));
    if dir.is_absolute() && dir.is_dir() {
        Ok(dir)
    } else if *is_optional {
        Ok("/".into())
    } else {
        Err(CommandError::WorkingDirectory { path: path.clone() })
    }
}

fn read_environment_file(path: &str) -> io::Result<String> {
    // Without `O_NONBLOCK`, opening a FIFO would hold one of the node's few threads for ever.
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let text = io::read_to_string(file.take(ENVIRONMENT_FILE_BYTES_MAX + 1))?;
    if text.len() as u64 > ENVIRONMENT_FILE_BYTES_MAX {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", ENVIRONMENT_FILE_BYTES_MAX >> 20)));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_working_directory_is_an_error_unless_it_is_optional() {
        let env = Texts::from([("HOME".into(), "/tmp".into())]);
        let dir =
            |path: &str, is_optional| working_directory(Some(&OptionalPath { path: path.into(), is_optional }), &env);
        assert_eq!(dir("~", false).unwrap(), PathBuf::from("/tmp"));
        assert_eq!(dir("/no/such", true).unwrap(), PathBuf::from("/"));
        assert!(matches!(dir("/no/such", false), Err(CommandError::WorkingDirectory { .. })));
    }
}
