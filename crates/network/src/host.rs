//! The right to change the machine's bridges and firewall, which all its agents share.

use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use rustix::thread::CapabilitySet;

use crate::NetworkError;

const LOCK_FILE: &str = "/run/drover-bridge.lock";
const LOCK_RETRY: Duration = Duration::from_millis(5);

pub(crate) fn check_privileged() -> Result<(), NetworkError> {
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    let is_privileged = rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(needed));
    if is_privileged { Ok(()) } else { Err(NetworkError::NotRoot) }
}

/// Keeps every other group off the bridges, of this agent or another, until the result is dropped.
pub(crate) async fn lock_bridges() -> Result<impl Sized, NetworkError> {
    static IN_PROCESS: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let guard = IN_PROCESS.lock().await;
    let file = File::options().create(true).append(true).mode(0o600).open(LOCK_FILE);
    let file = file.map_err(NetworkError::file("lock", LOCK_FILE))?;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok((file, guard)),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
            Err(TryLockError::Error(cause)) => return Err(NetworkError::file("lock", LOCK_FILE)(cause)),
        }
    }
}
