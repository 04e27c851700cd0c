//! A network of byte streams that delays, holds back and breaks them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use drover_protocol::net::{Listener, Network, Stream};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;

pub(super) type HostId = u8;
type Incoming = (Stream, SocketAddr);

pub(super) fn address(host: HostId) -> String {
    format!("host-{host}:4647")
}

enum Packet {
    Open(End),
    Data(Vec<u8>),
    Close,
}

/// One direction of a connection. As with TCP, a cut holds packets back and loses none.
struct Pipe {
    from: HostId,
    to: HostId,
    in_transit: VecDeque<(Duration, Packet)>,
    arrived: VecDeque<u8>,
    closed: bool,
    reader: Option<Waker>,
}

impl Pipe {
    fn close(&mut self) {
        self.closed = true;
        self.wake_reader();
    }

    fn wake_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }
}

#[derive(Default)]
pub(super) struct Conditions {
    /// Packets from the first host do not reach the second.
    pub(super) cuts: BTreeSet<(HostId, HostId)>,
    /// Hosts without power, which neither answer nor hang up.
    pub(super) powered_off: BTreeSet<HostId>,
    pub(super) delay_max: Duration,
}

struct NetState {
    now: Duration,
    random: fastrand::Rng,
    conditions: Conditions,
    /// The two directions of a connection have numbers that differ only in the last bit.
    pipes: BTreeMap<u64, Pipe>,
    opened: u64,
    listeners: BTreeMap<HostId, mpsc::Sender<Incoming>>,
}

impl NetState {
    fn send(&mut self, pipe: u64, packet: Packet) -> Result<(), Packet> {
        let due = self.now + self.conditions.delay_max.mul_f64(self.random.f64());
        match self.pipes.get_mut(&pipe) {
            Some(pipe) => pipe.in_transit.push_back((due, packet)),
            None => return Err(packet),
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Net(Arc<Mutex<NetState>>);

impl Net {
    pub(super) fn new(seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        let conditions = Conditions::default();
        let pipes = BTreeMap::new();
        let listeners = BTreeMap::new();
        Self(Arc::new(Mutex::new(NetState { now: Duration::ZERO, random, conditions, pipes, opened: 0, listeners })))
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.0.lock().conditions);
    }

    pub(super) fn port(&self, host: HostId) -> Arc<dyn Network> {
        Arc::new(Port(self.clone(), host))
    }

    pub(super) fn listen(&self, host: HostId) -> Box<dyn Listener> {
        let (sender, receiver) = mpsc::channel(1024);
        let replaced = self.0.lock().listeners.insert(host, sender);
        drop(replaced);
        Box::new(Backlog(receiver))
    }

    /// Breaks every connection of `host`, and loses what was in transit.
    pub(super) fn reset(&self, host: HostId) {
        let broken: Vec<_> =
            self.0.lock().pipes.extract_if(.., |_, pipe| pipe.from == host || pipe.to == host).collect();
        for (_, mut pipe) in broken {
            pipe.close();
        }
    }

    pub(super) fn deliver(&self, now: Duration) {
        let mut opened = Vec::new();
        {
            let NetState { pipes, conditions, listeners, now: clock, .. } = &mut *self.0.lock();
            *clock = now;
            for pipe in pipes.values_mut().filter(|pipe| !pipe.in_transit.is_empty()) {
                let from = pipe.from;
                let to = pipe.to;
                if conditions.cuts.contains(&(from, to))
                    || conditions.powered_off.contains(&from)
                    || conditions.powered_off.contains(&to)
                {
                    continue;
                }
                while let Some((_, packet)) = pipe.in_transit.pop_front_if(|(due, _)| *due <= now) {
                    match packet {
                        Packet::Open(end) => opened.push((listeners.get(&to).cloned(), end, from)),
                        Packet::Data(bytes) => pipe.arrived.extend(bytes),
                        Packet::Close => pipe.close(),
                    }
                    pipe.wake_reader();
                }
            }
        }
        // Outside the lock: an end that nobody accepts is dropped, which hangs up.
        for (listener, end, from) in opened {
            let incoming: Incoming = (Box::new(end), ([10, 0, 0, from], 1).into());
            drop(listener.map(|listener| listener.try_send(incoming)));
        }
    }
}

struct Port(Net, HostId);

impl Network for Port {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        let Self(net, here) = self;
        let there: HostId = address.trim_start_matches("host-").trim_end_matches(":4647").parse().unwrap();
        let mut state = net.0.lock();
        state.opened += 2;
        let out = state.opened;
        for (number, from, to) in [(out, *here, there), (out ^ 1, there, *here)] {
            let in_transit = VecDeque::new();
            let arrived = VecDeque::new();
            state.pipes.insert(number, Pipe { from, to, in_transit, arrived, closed: false, reader: None });
        }
        assert!(state.send(out, Packet::Open(End { net: net.clone(), out: out ^ 1 })).is_ok());
        Box::pin(std::future::ready(Ok(Box::new(End { net: net.clone(), out }) as Stream)))
    }
}

struct Backlog(mpsc::Receiver<Incoming>);

impl Listener for Backlog {
    fn accept(&mut self) -> BoxFuture<'_, io::Result<Incoming>> {
        Box::pin(async { self.0.recv().await.ok_or(io::ErrorKind::NotConnected.into()) })
    }
}

/// One end of a connection.
struct End {
    net: Net,
    out: u64,
}

impl AsyncRead for End {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut state = self.net.0.lock();
        let Some(pipe) = state.pipes.get_mut(&(self.out ^ 1)) else {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        };
        if pipe.arrived.is_empty() && !pipe.closed {
            pipe.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let count = pipe.arrived.len().min(buffer.remaining());
        buffer.put_slice(&pipe.arrived.make_contiguous()[..count]);
        pipe.arrived.drain(..count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for End {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // A write to a closed connection is silently lost, and the writer finds out by reading.
        let _ = self.net.0.lock().send(self.out, Packet::Data(bytes.to_vec()));
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let mut state = self.net.0.lock();
        let _ = state.send(self.out, Packet::Close);
        state.pipes.remove(&(self.out ^ 1));
    }
}
