//! A UDP socket that answers from the address that was asked.
//!
//! On a socket that is bound to all addresses, the kernel would choose the source by route, and resolvers drop an answer
//! that comes from another address than they asked.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt, sockopt,
};
use tokio::io::Interest;
use tokio::net::UdpSocket;

pub(super) struct ReplySocket(UdpSocket);

/// The two ends of a datagram that has come in.
pub(super) struct Route {
    pub peer: SocketAddr,
    local: Option<PacketInfo>,
}

enum PacketInfo {
    V4(libc::in_pktinfo),
    /// This also carries the IPv4 addresses of a dual-stack socket.
    V6(libc::in6_pktinfo),
}

impl ReplySocket {
    pub(super) async fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address).await?;
        if address.is_ipv4() {
            setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        } else {
            setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        Ok(Self(socket))
    }

    pub(super) async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Route)> {
        let receive = || {
            let mut control = nix::cmsg_space!(libc::in6_pktinfo);
            let mut parts = [IoSliceMut::new(buffer)];
            let message =
                recvmsg::<SockaddrStorage>(self.0.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::empty())?;
            // The interface is cleared, since the answer may have to leave by another than the query came in on.
            let local = message.cmsgs()?.find_map(|control| match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    Some(PacketInfo::V4(libc::in_pktinfo { ipi_ifindex: 0, ..info }))
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    Some(PacketInfo::V6(libc::in6_pktinfo { ipi6_ifindex: 0, ..info }))
                }
                _ => None,
            });
            let peer = message.address.and_then(|peer| {
                let v4 = peer.as_sockaddr_in().map(|&v4| SocketAddr::V4(v4.into()));
                v4.or_else(|| peer.as_sockaddr_in6().map(|&v6| SocketAddr::V6(v6.into())))
            });
            Ok((message.bytes, Route { peer: peer.ok_or(io::ErrorKind::InvalidData)?, local }))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    pub(super) async fn reply(&self, bytes: &[u8], route: &Route) -> io::Result<usize> {
        let send = || {
            let source = route.local.as_ref().map(|local| match local {
                PacketInfo::V4(info) => ControlMessage::Ipv4PacketInfo(info),
                PacketInfo::V6(info) => ControlMessage::Ipv6PacketInfo(info),
            });
            let peer = SockaddrStorage::from(route.peer);
            Ok(sendmsg(self.0.as_raw_fd(), &[IoSlice::new(bytes)], source.as_slice(), MsgFlags::empty(), Some(&peer))?)
        };
        self.0.async_io(Interest::WRITABLE, send).await
    }
}
