//! Tells when the firewall may have changed, so that its rules are read only then.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, SocketFlags};
use tokio::io::unix::AsyncFd;
use tokio::time::sleep;

use crate::{conntrack, firewall};

/// For what nothing announces, such as a change to the tables of `iptables-legacy`.
pub(crate) const POLL: Duration = Duration::from_secs(2);
/// A reload is many changes, and one look after them is enough.
const SETTLE: Duration = Duration::from_millis(500);
const NFNLGRP_NFTABLES: u32 = 7;

/// Without a socket, it polls.
pub(crate) struct FirewallChanges(Option<AsyncFd<OwnedFd>>);

impl FirewallChanges {
    pub(crate) async fn subscribe() -> Self {
        let listen = || {
            let socket = conntrack::socket(SocketFlags::NONBLOCK)?;
            rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1 << (NFNLGRP_NFTABLES - 1)))?;
            // SAFETY: an `OwnedFd` stays open, and the same, for as long as its holder keeps it.
            io::Result::Ok(unsafe { AsyncFd::register(socket) }?)
        };
        Self(if firewall::is_nftables().await { listen().ok() } else { None })
    }

    pub(crate) async fn next(&self) {
        let Some(socket) = &self.0 else { return sleep(POLL).await };
        let Ok(mut ready) = socket.readable().await else { return sleep(POLL).await };
        sleep(SETTLE).await;
        // What the notices say does not matter, and so neither does the loss of some to a full buffer.
        let discard = |socket: &AsyncFd<OwnedFd>| {
            rustix::net::recv(socket.get_ref(), &mut [0_u8; 1][..], RecvFlags::empty()).map_err(io::Error::from)
        };
        while ready.try_io(discard).is_ok() {
            tokio::task::yield_now().await;
        }
    }
}
