//! The socket through which a task reaches the API.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use drover_protocol::net::Stream;
use futures_util::future::BoxFuture;
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::place::{Access, Place};
use crate::driver::Setup;
use crate::folders::HIDDEN;

pub(super) const NAME: &str = "api.sock";
const CONNECTIONS_MAX: usize = 100;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Answers HTTP on a task's connection until it closes.
#[derive(Clone)]
pub struct TaskApi(pub Arc<dyn Fn(Stream) -> BoxFuture<'static, ()> + Send + Sync>);

impl std::fmt::Debug for TaskApi {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TaskApi")
    }
}

/// It is bound through its open folder, since the whole path may be too long for a socket. The task may swap it for a
/// link at any time, so it is pinned before its mode is set.
pub(super) fn listen(setup: &Setup) -> io::Result<UnixListener> {
    let place =
        Place::new(&setup.folders, &setup.task.name, &format!("{}/{NAME}", HIDDEN[0])).map_err(io::Error::other)?;
    let secrets = place.make_folder(Access { mode: 0o700, uid: None, gid: None })?;
    let path = format!("/proc/self/fd/{}/{NAME}", secrets.as_raw_fd());
    fs::remove_file(&path).ok();
    let listener = UnixListener::bind(&path)?;
    let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::CLOEXEC;
    let pinned = fs::File::from(rustix::fs::openat(&secrets, NAME, flags, rustix::fs::Mode::empty())?);
    if std::os::unix::fs::FileTypeExt::is_socket(&pinned.metadata()?.file_type()) {
        fs::set_permissions(format!("/proc/self/fd/{}", pinned.as_raw_fd()), Permissions::from_mode(0o666))?;
    }
    Ok(listener)
}

pub(super) async fn serve(listener: UnixListener, api: TaskApi) -> Result<Infallible, String> {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((stream, _)) if connections.len() < CONNECTIONS_MAX => drop(connections.spawn(api.0(Box::new(stream)))),
            Ok(_) => {}
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}
