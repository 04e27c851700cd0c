//! Deletes UDP flows from the kernel's connection tracking table.
//!
//! NAT is decided once for each flow, and every packet renews the flow. So a sender that keeps its socket would follow
//! a rule that is long gone. A TCP client is reset, and connects again by itself.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const TIME_MAX: Duration = Duration::from_secs(10);
/// The kernel fills at most 32 KiB for one read of a dump.
const BUFFER_BYTES: usize = 64 << 10;

// The names are those of `linux/netlink.h` and `linux/netfilter/nfnetlink_conntrack.h`.
const NLMSG_HDRLEN: usize = 16;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_ACK: u16 = 0x4;
const NLM_F_DUMP: u16 = 0x300;
const NLA_HDRLEN: usize = 4;
const NLA_TYPE_MASK: u16 = 0x3fff;
const IPCTNL_MSG_CT_GET: u16 = 0x101;
const IPCTNL_MSG_CT_DELETE: u16 = 0x102;
/// `AF_INET`, version 0, and no resource id.
const NFGENMSG: [u8; 4] = [2, 0, 0, 0];
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const IPPROTO_UDP: u8 = 17;

/// One direction of a flow.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tuple {
    pub source: SocketAddrV4,
    pub destination: SocketAddrV4,
}

/// A UDP flow over IPv4. `reply` mirrors `original`, except where NAT has changed an address.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Flow {
    pub original: Tuple,
    pub reply: Tuple,
}

/// Deletes the flows that `is_stale` picks. A failure is only logged, since new senders are served all the same.
pub(crate) async fn delete_udp(is_stale: impl Fn(&Flow) -> bool + Send + 'static) {
    if let Err(error) = drover_fs::blocking(move || delete(is_stale)).await {
        tracing::warn!("cannot delete stale UDP flows, so a steady sender may not reach a published port: {error}");
    }
}

/// A socket for netfilter's netlink protocol.
pub(crate) fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, Some(netlink::NETFILTER))?)
}

fn delete(is_stale: impl Fn(&Flow) -> bool) -> io::Result<()> {
    let socket = socket(SocketFlags::empty())?;
    set_socket_timeout(&socket, Timeout::Recv, Some(TIME_MAX))?;
    let mut keys: Vec<Vec<u8>> = Vec::new();
    request(&socket, IPCTNL_MSG_CT_GET, NLM_F_DUMP, &[], |entry| {
        if parse_flow(entry).is_some_and(|flow| is_stale(&flow)) {
            let key = attributes(entry).filter(|(kind, _)| matches!(*kind, CTA_TUPLE_ORIG | CTA_ZONE));
            keys.push(key.flat_map(|(_, whole)| padded(whole)).collect());
        }
    })?;
    for key in keys {
        match request(&socket, IPCTNL_MSG_CT_DELETE, NLM_F_ACK, &key, |_| {}) {
            // The flow has timed out since the dump.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            deleted => deleted?,
        }
    }
    Ok(())
}

/// Sends one message, and passes the attributes of each answer to `each`.
fn request(socket: &OwnedFd, kind: u16, flags: u16, body: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let length = (NLMSG_HDRLEN + NFGENMSG.len() + body.len()) as u32;
    let flags = flags | NLM_F_REQUEST;
    let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &NFGENMSG, body];
    rustix::net::send(socket, &message.concat(), SendFlags::empty())?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let (received, _) =
            rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let payload = rest.get(NLMSG_HDRLEN..length).ok_or(io::ErrorKind::InvalidData)?;
            if matches!(u16::from_ne_bytes([e, f]), NLMSG_ERROR | NLMSG_DONE) {
                return match payload.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                    code @ -4095..0 => Err(Errno::from_raw_os_error(-code).into()),
                    _ => Ok(()),
                };
            }
            each(payload.get(NFGENMSG.len()..).unwrap_or_default());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Each attribute's type, and its bytes with their header.
fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = rest.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let whole = rest.get(..length).filter(|_| length >= NLA_HDRLEN)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & NLA_TYPE_MASK, whole))
    })
}

fn padded(attribute: &[u8]) -> impl Iterator<Item = u8> {
    attribute.iter().copied().chain(std::iter::repeat(0)).take(attribute.len().next_multiple_of(4))
}

fn value(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|(kind, _)| *kind == wanted).map(|(_, whole)| &whole[NLA_HDRLEN..])
}

fn parse_flow(entry: &[u8]) -> Option<Flow> {
    let original = parse_tuple(value(entry, CTA_TUPLE_ORIG)?)?;
    Some(Flow { original, reply: parse_tuple(value(entry, CTA_TUPLE_REPLY)?)? })
}

fn parse_tuple(tuple: &[u8]) -> Option<Tuple> {
    let addresses = value(tuple, CTA_TUPLE_IP)?;
    let ports = value(tuple, CTA_TUPLE_PROTO).filter(|ports| value(ports, CTA_PROTO_NUM) == Some(&[IPPROTO_UDP]))?;
    let end = |address, port| {
        let address = Ipv4Addr::from(*value(addresses, address)?.first_chunk::<4>()?);
        Some(SocketAddrV4::new(address, u16::from_be_bytes(*value(ports, port)?.first_chunk()?)))
    };
    Some(Tuple {
        source: end(CTA_IP_V4_SRC, CTA_PROTO_SRC_PORT)?,
        destination: end(CTA_IP_V4_DST, CTA_PROTO_DST_PORT)?,
    })
}
