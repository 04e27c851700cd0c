//! Finds out whether a group's published ports answer, and if not, why.

use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use drover_model::alloc::port::PortFault;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::net::TcpStream;

use crate::spec::PublishedPort;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The state of a listening socket in `/proc/net/tcp`.
const TCP_LISTEN: &str = "0A";

/// The addresses that a network's programs listen on.
pub(crate) struct Listeners {
    tcp: Vec<SocketAddr>,
    udp: Vec<SocketAddr>,
}

impl Listeners {
    /// Blocks. A short-lived thread enters the namespace, so that none of the agent's threads is left inside.
    pub(crate) fn inside(namespace: &Path) -> io::Result<Self> {
        let namespace = File::open(namespace)?;
        let read = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            // A kernel without IPv6 has no tables for it.
            let table = |name: &str| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
            Ok(Self::parse(&(table("tcp") + &table("tcp6")), &(table("udp") + &table("udp6"))))
        };
        std::thread::scope(|scope| scope.spawn(read).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn parse(tcp: &str, udp: &str) -> Self {
        let sockets = |table: &str, state: Option<&str>| {
            let socket = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, local, _, own, ..] if state.is_none_or(|state| state == own) => parse_address(local),
                _ => None,
            };
            table.lines().filter_map(socket).collect()
        };
        Self { tcp: sockets(tcp, Some(TCP_LISTEN)), udp: sockets(udp, None) }
    }

    /// Why a port took no TCP connection. UDP has no handshake to try, so a bound socket counts as an answer.
    fn diagnose(&self, port: u16, refusal: &io::Error) -> Option<PortFault> {
        let is_on = |sockets: &[SocketAddr], is_loopback| {
            sockets.iter().any(|own| own.port() == port && own.ip().to_canonical().is_loopback() == is_loopback)
        };
        if is_on(&self.tcp, false) {
            Some(PortFault::Blocked(refusal.to_string()))
        } else if is_on(&self.udp, false) {
            None
        } else if is_on(&self.tcp, true) || is_on(&self.udp, true) {
            Some(PortFault::LoopbackOnly)
        } else {
            Some(PortFault::NotListening)
        }
    }

    /// Connects to the port from the node, as a client would.
    pub(crate) async fn probe(&self, port: &PublishedPort) -> Option<PortFault> {
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((port.host_ip, port.host_port))).await;
        let refusal = connected.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).err()?;
        self.diagnose(port.container_port, &refusal)
    }
}

/// Reads `ADDRESS:PORT` in hexadecimal. The address is written in words of 32 bits, in the machine's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let words = hex::decode(address).ok()?;
    let bytes: Vec<_> = words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let ip: IpAddr = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => Ipv4Addr::from(v4).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn a_refusal_is_explained_by_who_listens() {
        let tcp = "sl local_address rem_address st\n\
                   0: 00000000:0001 00000000:0000 0A\n\
                   1: 00000000000000000000000001000000:0002 00000000:0000 0A\n\
                   2: 0240A8C0:0003 0140A8C0:9000 06\n";
        let listeners = Listeners::parse(tcp, "0: 00000000:0004 00000000:0000 07\n1: 0100007F:0005 00000000:0000 07\n");
        let faults = [1, 2, 3, 4, 5].map(|port| listeners.diagnose(port, &io::Error::other("no")));
        let expected = [
            Some(PortFault::Blocked("no".into())),
            Some(PortFault::LoopbackOnly),
            Some(PortFault::NotListening),
            None,
            Some(PortFault::LoopbackOnly),
        ];
        assert_eq!(faults, expected);
    }
}
