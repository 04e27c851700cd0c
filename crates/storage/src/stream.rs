//! Joins a call's messages to the blocking code that reads or writes an archive.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use bytes::{Buf, Bytes};
use drover_protocol::Sender;
use drover_protocol::call::{CallError, Output, Reply};
use tokio::sync::mpsc;

use crate::archive;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_QUEUED: usize = 4;
/// How often an empty message shows the other side that slow work goes on.
const HEARTBEAT: Duration = Duration::from_secs(10);

struct ChunkWriter(mpsc::Sender<Bytes>);

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.blocking_send(Bytes::copy_from_slice(chunk)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives blocking code the chunks that async code receives. It ends when its sender is dropped.
pub struct ChunkReader {
    chunks: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl ChunkReader {
    pub fn new() -> (mpsc::Sender<Bytes>, Self) {
        let (sender, chunks) = mpsc::channel(CHUNKS_QUEUED);
        (sender, Self { chunks, current: Bytes::new() })
    }
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(next) = self.chunks.blocking_recv() else { return Ok(0) };
            self.current = next;
        }
        let length = buffer.len().min(self.current.len());
        self.current.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

pub(crate) fn failed(doing: &str, error: impl std::fmt::Display) -> CallError {
    CallError::Failed(format!("cannot {doing}: {error}"))
}

/// Sends each directory, under its name, as one archive.
pub async fn send_archive(dirs: Vec<(PathBuf, PathBuf)>, replies: &mut Sender<Reply>) -> Result<Reply, CallError> {
    let failed = |error: &dyn std::error::Error| failed("send the data", error);
    let (sender, mut chunks) = mpsc::channel(CHUNKS_QUEUED);
    let packing = tokio::task::spawn_blocking(move || archive::write(ChunkWriter(sender), &dirs));
    while let Some(chunk) = tokio::time::timeout(HEARTBEAT, chunks.recv()).await.unwrap_or(Some(Bytes::new())) {
        replies.send(&Reply::Output(Output::Stdout, chunk)).await.map_err(|error| failed(&error))?;
    }
    packing.await.map_err(|error| failed(&error))?.map(|()| Reply::Done).map_err(|error| failed(&error))
}

/// Waits for `work`, and meanwhile shows the caller that the node is still there.
pub(crate) async fn with_heartbeats<T>(
    work: impl Future<Output = T>,
    replies: &mut Sender<Reply>,
) -> Result<T, CallError> {
    let mut work = std::pin::pin!(work);
    loop {
        if let Ok(done) = tokio::time::timeout(HEARTBEAT, &mut work).await {
            return Ok(done);
        }
        replies.send(&Reply::Output(Output::Stdout, Bytes::new())).await.map_err(|error| failed("answer", error))?;
    }
}
