//! The API on a Unix socket, where fleet's clients look for it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use drover_api::{Api, Peer};
use tokio::net::{UnixListener, UnixSocket, UnixStream};

use super::http::ACCEPT_RETRY;

const BACKLOG: u32 = 1024;

/// Takes the place of a socket that an earlier agent left, and of nothing else. Its owner and group may connect.
pub(super) async fn listen(path: &Path) -> Result<UnixListener> {
    let listen = async {
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
            ensure!(UnixStream::connect(path).await.is_err(), "another program listens there");
            fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
        Ok(socket.listen(BACKLOG)?)
    };
    listen.await.with_context(|| format!("cannot listen at the fleet_socket {}", path.display()))
}

pub(super) async fn serve(listener: UnixListener, api: Api) -> anyhow::Error {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let api = api.clone();
                tokio::spawn(async move { api.serve(Box::new(stream), Peer::Socket).await });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection to the fleet_socket: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}
