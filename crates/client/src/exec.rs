//! Commands that run in a task, over a websocket.

use std::sync::Arc;

use bytes::Bytes;
use drover_http::Connection;
use drover_wire::Base64;
use drover_wire::exec::{ExecData, ExecInput, ExecOutput, TtySize};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::runtime::Runtime;
use tokio::sync::Mutex;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::client::{ANSWER_TIMEOUT, TOKEN_HEADER};
use crate::request::Call;
use crate::{Error, Result};

type Socket = WebSocketStream<Connection>;

/// A command that has not been started.
///
/// ```no_run
/// # let client = drover_client::Client::new(Default::default())?;
/// # let alloc = drover_client::model::AllocId::default();
/// let (input, mut output) = client.alloc(alloc).exec("server", &["uname".into()]).open(false)?;
/// input.close_stdin()?;
/// loop {
///     let frame = output.recv()?;
///     if let Some(stdout) = frame.stdout {
///         print!("{}", String::from_utf8_lossy(&stdout.data.0));
///     }
///     if frame.exited {
///         break;
///     }
/// }
/// # Ok::<(), drover_client::Error>(())
/// ```
#[must_use = "a command does not start until it is opened"]
pub struct ExecRequest(pub(crate) Call);

impl ExecRequest {
    /// Starts the command, with a terminal if `tty` is set. Give the two halves a thread each if there is much input:
    /// a command whose output is not read stops reading.
    pub fn open(self, tty: bool) -> Result<(ExecSender, ExecReceiver)> {
        let call = self.0.param("tty", tty);
        // Whichever half is blocked drives the socket, so this runtime needs no thread.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::Runtime)?;
        let timed_out = |_| call.client.transport.unreachable(drover_http::Error::Timeout);
        let socket = runtime.block_on(async { tokio::time::timeout(ANSWER_TIMEOUT, connect(&call)).await });
        let (sink, stream) = socket.map_err(timed_out)??.split();
        let runtime = Arc::new(runtime);
        Ok((
            ExecSender { sink: Arc::new(Mutex::new(sink)), runtime: runtime.clone() },
            ExecReceiver { stream, runtime },
        ))
    }
}

async fn connect(call: &Call) -> Result<Socket> {
    let transport = &call.client.transport;
    let failed = |cause| Error::Handshake { url: transport.address.to_string(), cause: Box::new(cause) };
    let uri = transport.uri(call.target()?)?;
    let mut request = uri.to_string().replacen("http", "ws", 1).into_client_request().map_err(failed)?;
    if let Some(token) = &transport.token {
        request.headers_mut().insert(TOKEN_HEADER, token.clone());
    }
    let http = drover_http::Client::new(transport.options.clone());
    let connection = http.connect(&uri).await.map_err(|cause| transport.unreachable(cause))?;
    match tokio_tungstenite::client_async(request, connection).await {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::Error::Http(response)) => {
            Err(Error::refused(response.status(), response.body().as_deref().unwrap_or_default()))
        }
        Err(cause) => Err(failed(cause)),
    }
}

fn interrupted(cause: tungstenite::Error) -> Error {
    Error::SessionInterrupted(Box::new(cause))
}

/// The input of a running command. A failure to send may only mean that the command has ended, which the
/// [`ExecReceiver`] reports.
#[derive(Clone)]
pub struct ExecSender {
    sink: Arc<Mutex<SplitSink<Socket, Message>>>,
    runtime: Arc<Runtime>,
}

impl ExecSender {
    pub fn write_stdin(&self, bytes: &[u8]) -> Result<()> {
        let stdin = ExecData { data: Base64(Bytes::copy_from_slice(bytes)), close: false };
        self.send(&ExecInput { stdin: Some(stdin), tty_size: None })
    }

    pub fn close_stdin(&self) -> Result<()> {
        self.send(&ExecInput { stdin: Some(ExecData { data: Base64::default(), close: true }), tty_size: None })
    }

    /// Sets the size of the command's terminal.
    pub fn resize(&self, size: TtySize) -> Result<()> {
        self.send(&ExecInput { stdin: None, tty_size: Some(size) })
    }

    fn send(&self, frame: &ExecInput) -> Result<()> {
        let message = Message::text(serde_json::to_string(frame).map_err(Error::Encode)?);
        self.runtime.block_on(async { self.sink.lock().await.send(message).await }).map_err(interrupted)
    }
}

/// The output of a running command.
pub struct ExecReceiver {
    stream: SplitStream<Socket>,
    runtime: Arc<Runtime>,
}

impl ExecReceiver {
    /// Waits for the next frame. The last one has `exited` set.
    pub fn recv(&mut self) -> Result<ExecOutput> {
        loop {
            match self.runtime.block_on(self.stream.next()).transpose().map_err(interrupted)? {
                Some(message @ (Message::Text(_) | Message::Binary(_))) => {
                    return serde_json::from_slice(&message.into_data()).map_err(Error::Decode);
                }
                Some(Message::Close(Some(frame))) if !frame.reason.is_empty() => {
                    return Err(Error::Closed(frame.reason.to_string()));
                }
                Some(Message::Close(_)) | None => return Err(Error::SessionEnded),
                Some(_) => {}
            }
        }
    }
}
