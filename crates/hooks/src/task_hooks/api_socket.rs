//! The Task API: a socket in `secrets/` through which a task reaches its agent.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::sync::Arc;
use std::time::Duration;

use drover_model::job::{Task, interpolate};
use drover_protocol::net::Stream;
use drover_storage::FileAccess;
use futures_util::future::BoxFuture;
use rustix::fs::{Mode, OFlags};
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::credentials::set_variable;
use crate::allocation::Allocation;
use crate::env::TaskEnv;
use crate::hook::{TaskContext, TaskHook};

const NAME: &str = "api.sock";
const CONNECTIONS_MAX: usize = 100;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Answers HTTP on a task's connection until it closes.
#[derive(Clone)]
pub struct TaskApi(pub Arc<dyn Fn(Stream) -> BoxFuture<'static, ()> + Send + Sync>);

pub(crate) struct ApiSocketHook {
    pub api: TaskApi,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiSocketError {
    #[error("cannot make its API socket: {0}")]
    Listen(#[from] io::Error),
    #[error(transparent)]
    Interpolation(#[from] interpolate::Error),
}

impl TaskHook for ApiSocketHook {
    type State = UnixListener;
    type Error = ApiSocketError;

    /// The socket is of no use without a token. Nomad's servers add a bare `identity` to every job that they hand out.
    fn applies(&self, _: &Allocation, task: &Task) -> bool {
        task.all_identities().any(|identity| identity.env || identity.file)
    }

    async fn start(&self, context: &TaskContext) -> Result<UnixListener, ApiSocketError> {
        let listener = listen(&context.env)?;
        let dir = context.env.scope()?.fill("unix://${NOMAD_SECRETS_DIR}/")?;
        set_variable(&context.task, "NOMAD_UNIX_ADDR", &(dir.into_exposed() + NAME));
        Ok(listener)
    }

    async fn reconcile(&self, _: &TaskContext, listener: UnixListener) -> Result<Infallible, ApiSocketError> {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((stream, _)) if connections.len() < CONNECTIONS_MAX => {
                    connections.spawn(self.api.0(Box::new(stream)));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }
}

/// Binds through the open directory, since the whole path may be too long for a socket. The task may swap the socket for
/// a link at any time, so it is opened before its mode is set.
fn listen(env: &TaskEnv) -> io::Result<UnixListener> {
    let file = env.file(&format!("secrets/{NAME}")).map_err(io::Error::other)?;
    let secrets = file.create_parent(FileAccess::AGENT_ONLY)?;
    let path = format!("/proc/self/fd/{}/{NAME}", secrets.as_raw_fd());
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let socket = File::from(rustix::fs::openat(&secrets, NAME, flags, Mode::empty())?);
    if socket.metadata()?.file_type().is_socket() {
        fs::set_permissions(format!("/proc/self/fd/{}", socket.as_raw_fd()), Permissions::from_mode(0o666))?;
    }
    Ok(listener)
}
