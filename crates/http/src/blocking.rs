//! The client for programs without a runtime. No call here may be made from async code.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use hyper::{Request, Response, Uri};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::{ClientTlsError, Error, Options};

const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
const UPLOAD_CHUNKS_QUEUED: usize = 4;

/// One worker thread, which also notices when a server closes an idle connection.
struct Runtime {
    handle: Handle,
    owned: Option<tokio::runtime::Runtime>,
}

impl Runtime {
    fn new() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { handle: runtime.handle().clone(), owned: Some(runtime) })
    }

    /// Returns `None` if `limit` passes first.
    fn run_for<T>(&self, limit: Option<Duration>, work: impl Future<Output = T>) -> Option<T> {
        self.handle.block_on(async {
            match limit {
                Some(limit) => tokio::time::timeout(limit, work).await.ok(),
                None => Some(work.await),
            }
        })
    }
}

impl Drop for Runtime {
    /// A plain drop would wait for a name lookup that has timed out.
    fn drop(&mut self) {
        if let Some(runtime) = self.owned.take() {
            runtime.shutdown_background();
        }
    }
}

/// A blocking [`crate::Client`]. Its clones share its connections.
#[derive(Clone)]
pub struct Client {
    client: crate::Client,
    runtime: Arc<Runtime>,
}

impl Client {
    /// Fails only if it cannot start its thread.
    pub fn new(options: Options) -> io::Result<Self> {
        Ok(Self { client: crate::Client::new(options), runtime: Arc::new(Runtime::new()?) })
    }

    /// See [`crate::Client::load_tls`].
    pub fn load_tls(&self) -> Result<(), ClientTlsError> {
        self.client.load_tls()
    }

    /// Sends a request with an absolute URL. `head_timeout` limits the wait for the response's headers.
    pub fn send(&self, request: Request<Bytes>, head_timeout: Option<Duration>) -> Result<Response<Body>, Error> {
        let response = self.runtime.run_for(head_timeout, self.client.send(request)).ok_or(Error::Timeout)??;
        Ok(self.wrap(response))
    }

    /// Sends content of any length as it is read, and waits for as long as the server takes over it.
    pub fn upload(&self, request: Request<()>, content: &mut dyn Read) -> Result<Response<Body>, Error> {
        let (chunks, mut queued) = mpsc::channel(UPLOAD_CHUNKS_QUEUED);
        let body = StreamBody::new(futures_util::stream::poll_fn(move |cx| queued.poll_recv(cx))).boxed_unsync();
        let client = self.client.clone();
        let response = self.runtime.handle.spawn(async move { client.send_body(request.map(|()| body)).await });
        let mut buffer = vec![0; UPLOAD_CHUNK_BYTES];
        loop {
            // An error goes into the body, which aborts the request: the server must not take a part for the whole.
            let chunk = match content.read(&mut buffer) {
                Ok(0) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|count| Frame::data(Bytes::copy_from_slice(&buffer[..count]))),
            };
            let has_failed = chunk.is_err();
            if chunks.blocking_send(chunk).is_err() || has_failed {
                break;
            }
        }
        drop(chunks);
        Ok(self.wrap(self.runtime.handle.block_on(response).map_err(Error::exchange)??))
    }

    /// See [`crate::Client::connect`].
    pub fn connect(&self, url: &Uri) -> Result<Connection, Error> {
        let connection = self.runtime.handle.block_on(self.client.connect(url))?;
        Ok(Connection { connection, read_timeout: None, runtime: self.runtime.clone() })
    }

    fn wrap(&self, response: Response<crate::Body>) -> Response<Body> {
        response.map(|body| Body { body, unread: Bytes::new(), runtime: self.runtime.clone() })
    }
}

/// The body of a response, read as it arrives.
pub struct Body {
    body: crate::Body,
    unread: Bytes,
    runtime: Arc<Runtime>,
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.runtime.handle.block_on(self.body.chunk())?.unwrap_or_default();
        }
        let count = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

/// A blocking [`crate::Connection`].
pub struct Connection {
    connection: crate::Connection,
    read_timeout: Option<Duration>,
    runtime: Arc<Runtime>,
}

impl Connection {
    /// A read that waits longer fails with `WouldBlock`, and loses no bytes.
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.read_timeout = timeout;
    }

    /// The server's own certificate, or `None` without TLS.
    pub fn peer_certificate(&self) -> Option<&CertificateDer<'static>> {
        self.connection.peer_certificate()
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.run_for(self.read_timeout, self.connection.read(buffer)).ok_or(io::ErrorKind::WouldBlock)?
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.runtime.handle.block_on(self.connection.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.runtime.handle.block_on(self.connection.flush())
    }
}
