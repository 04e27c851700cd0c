//! The network as agents use it, so that a simulated one can take its place.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use futures_util::future::BoxFuture;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

pub type Stream = Box<dyn Io>;

pub trait Network: Send + Sync {
    /// Connects to `host:port`.
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>>;
}

pub trait Listener: Send {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>>;
}

/// The host of `host:port`, without the brackets of an IPv6 address.
pub fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// The real network.
pub struct Tcp;

impl Network for Tcp {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move { without_delay(TcpStream::connect(address).await?) })
    }
}

impl Listener for TcpListener {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        Box::pin(async move {
            let (stream, from) = TcpListener::accept(self).await?;
            if FdPressure::at(&stream) == FdPressure::Full {
                return Err(io::Error::other(FdPressure::ADVICE));
            }
            Ok((without_delay(stream)?, from))
        })
    }
}

/// How near the process is to its limit of open files. The last descriptors are kept from callers for its own work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FdPressure {
    Normal,
    /// There are enough descriptors for other agents, and for telling a user to retry.
    Tight,
    Full,
}

impl FdPressure {
    pub const ADVICE: &str = "the agent is near its limit of open files: raise `LimitNOFILE`, or `ulimit -Hn`";
    const RESERVE_MAX: u64 = 256;

    /// The pressure when `accepted` arrived. A new descriptor gets the lowest free number, so all below it are in use.
    pub fn at(accepted: &TcpStream) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let reserve = Self::RESERVE_MAX.min(limit / 8);
        match limit.saturating_sub(accepted.as_raw_fd().unsigned_abs().into()) {
            left if left <= reserve => Self::Full,
            left if left <= 2 * reserve => Self::Tight,
            _ => Self::Normal,
        }
    }
}

fn without_delay(stream: TcpStream) -> io::Result<Stream> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}
