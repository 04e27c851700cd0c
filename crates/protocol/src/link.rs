//! Typed messages over a byte stream: a 32-bit length, then MessagePack with named fields.

use std::io;
use std::marker::PhantomData;

use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{Sink, SinkExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::net::Stream;

/// The largest message from an agent that has not been authenticated yet.
const UNAUTHENTICATED_FRAME_MAX: usize = 64 << 10;
const FRAME_MAX: usize = 64 << 20;

type Frames = Framed<Stream, LengthDelimitedCodec>;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the other agent closed the connection")]
    Closed,
    #[error("the other agent sent a message of more than {limit} bytes")]
    TooLarge { limit: usize },
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Encodes fields by name, so that a release can add one that its predecessor skips.
pub fn encode<T: Serialize>(value: &T) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(128);
    rmp_serde::encode::write_named(&mut bytes, value).map_err(io::Error::other)?;
    Ok(bytes)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// A connection that sends `Tx` and receives `Rx`.
pub struct Link<Tx, Rx> {
    frames: Frames,
    messages: PhantomData<fn(Tx) -> Rx>,
}

impl<Tx: Serialize, Rx: DeserializeOwned> Link<Tx, Rx> {
    pub fn new(stream: Stream) -> Self {
        Self::with_limit(stream, FRAME_MAX)
    }

    pub(crate) fn unauthenticated(stream: Stream) -> Self {
        Self::with_limit(stream, UNAUTHENTICATED_FRAME_MAX)
    }

    fn with_limit(stream: Stream, limit: usize) -> Self {
        let frames = LengthDelimitedCodec::builder().max_frame_length(limit).new_framed(stream);
        Self { frames, messages: PhantomData }
    }

    pub async fn send(&mut self, message: &Tx) -> Result<(), LinkError> {
        send(&mut self.frames, encode(message)?).await
    }

    /// Receives the next message. This is cancel safe.
    pub async fn recv(&mut self) -> Result<Rx, LinkError> {
        recv(self.frames.next().await)
    }

    pub fn split(self) -> (Sender<Tx>, Receiver<Rx>) {
        let (sink, stream) = self.frames.split();
        (Sender(sink, PhantomData), Receiver(stream, PhantomData))
    }

    /// The same connection with other message types, for the next phase of the protocol.
    pub fn retype<NextTx, NextRx>(self) -> Link<NextTx, NextRx> {
        Link { frames: self.frames, messages: PhantomData }
    }

    pub(crate) fn lift_limit(&mut self) {
        self.frames.codec_mut().set_max_frame_length(FRAME_MAX);
    }

    /// The bare stream. The other side must not have sent anything since its last message.
    pub fn into_stream(self) -> Stream {
        self.frames.into_inner()
    }
}

pub struct Sender<Tx>(SplitSink<Frames, Bytes>, PhantomData<fn(Tx)>);

impl<Tx: Serialize> Sender<Tx> {
    pub async fn send(&mut self, message: &Tx) -> Result<(), LinkError> {
        send(&mut self.0, encode(message)?).await
    }
}

pub struct Receiver<Rx>(SplitStream<Frames>, PhantomData<fn() -> Rx>);

impl<Rx: DeserializeOwned> Receiver<Rx> {
    /// Receives the next message. This is cancel safe.
    pub async fn recv(&mut self) -> Result<Rx, LinkError> {
        recv(self.0.next().await)
    }

    /// Like [`Self::recv`], but a message of more than `bytes` is an error.
    pub async fn recv_within(&mut self, bytes: usize) -> Result<Rx, LinkError> {
        match self.0.next().await {
            Some(Ok(frame)) if frame.len() > bytes => Err(LinkError::TooLarge { limit: bytes }),
            frame => recv(frame),
        }
    }
}

async fn send(sink: &mut (impl Sink<Bytes, Error = io::Error> + Unpin), frame: Vec<u8>) -> Result<(), LinkError> {
    Ok(sink.send(frame.into()).await?)
}

fn recv<Rx: DeserializeOwned>(frame: Option<io::Result<bytes::BytesMut>>) -> Result<Rx, LinkError> {
    match frame {
        Some(Ok(frame)) => Ok(decode(&frame)?),
        // Messages carry their own length, so a missing TLS `close_notify` cannot hide a truncation.
        Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Err(LinkError::Closed),
        Some(Err(error)) => Err(error.into()),
        None => Err(LinkError::Closed),
    }
}
