//! A command run in a task, over a websocket.

use axum::body::Bytes;
use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use drover_model::acl::Capability;
use drover_model::alloc::Alloc;
use drover_model::job::{RAW_EXEC, Task};
use drover_protocol::call::{Call, CallSender, Input, Output, Reply};
use drover_protocol::{Receiver, Sender};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::calls::{HEARTBEAT, ask, unexpected};
use crate::context::Context;
use crate::error::{Error, Result};
use crate::handshake::Opened;
use crate::request::Request;

/// The routes that are websockets.
pub(crate) const SOCKETS: [&str; 2] = ["/v1/client/allocation/{alloc}/exec", "/v1/job/{job}/action"];
const MESSAGE_BYTES_MAX: usize = 1 << 20;
/// What the websocket protocol allows.
const CLOSE_REASON_BYTES_MAX: usize = 123;

pub(super) async fn exec(cx: Context) -> Result<Response> {
    let alloc = cx.alloc()?;
    let task = task_of(&cx, alloc)?;
    let command = serde_json::from_str(&cx.required::<String>("command")?)
        .map_err(|error| Error::invalid(format_args!("`command` must be a JSON array of strings: {error}")))?;
    open(&cx, alloc, task, command).await
}

/// The task that the request names, if the caller may run commands in it.
pub(super) fn task_of<'a>(cx: &'a Context, alloc: &Alloc) -> Result<&'a Task> {
    let name = cx.required::<String>("task")?;
    let group = cx.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
    let task = group.and_then(|group| group.task(&name));
    let task = task.ok_or_else(|| Error::not_found(format_args!("task {name:?}")))?;
    cx.require(capability_for(task), &alloc.job.namespace)?;
    Ok(task)
}

/// A command in a `raw_exec` task would see the node's own files.
fn capability_for(task: &Task) -> Capability {
    if task.driver == RAW_EXEC { Capability::AllocNodeExec } else { Capability::AllocExec }
}

pub(super) async fn open(cx: &Context, alloc: &Alloc, task: &Task, command: Vec<String>) -> Result<Response> {
    let call = Call::Exec { alloc: alloc.id, task: task.name.clone(), command, tty: cx.flag("tty")? };
    let upgrade = upgrade(cx).await?;
    let (Reply::Opened, link) = ask(cx, alloc.node, call).await? else { return Err(unexpected()) };
    let needed = capability_for(task);
    let namespace = alloc.job.namespace.clone();
    let withdrawn = cx.withdrawn_or(move |cx| cx.require(needed, &namespace));
    match cx.head.extensions.get().and_then(Opened::take) {
        Some(socket) => {
            tokio::spawn(converse(socket, link, withdrawn));
            Ok(StatusCode::SWITCHING_PROTOCOLS.into_response())
        }
        None => Ok(upgrade.on_upgrade(|socket| converse(socket, link, withdrawn))),
    }
}

pub(crate) async fn upgrade(request: &Request) -> Result<WebSocketUpgrade> {
    let upgrade = WebSocketUpgrade::from_request_parts(&mut request.head.clone(), &()).await;
    let upgrade = upgrade.map_err(|rejection| Error::invalid(format_args!("this is a websocket: {rejection}")))?;
    Ok(upgrade.max_message_size(MESSAGE_BYTES_MAX).max_frame_size(MESSAGE_BYTES_MAX))
}

async fn converse(socket: WebSocket, link: CallSender, withdrawn: impl Future<Output = Error>) {
    let ((mut to_user, mut from_user), (to_node, from_node)) = (socket.split(), link.split());
    let ending = tokio::select! {
        refusal = withdrawn => Err(refusal),
        ending = pass_input(&mut from_user, to_node) => ending,
        ending = pass_output(from_node, &mut to_user) => ending,
    };
    if let Ok(socket) = to_user.reunite(from_user) {
        close(socket, ending).await;
    }
}

pub(crate) async fn close(mut socket: WebSocket, ending: Result<()>) {
    let (code, reason) =
        ending.map_or_else(|error| (close_code::ERROR, error.message), |()| (close_code::NORMAL, String::new()));
    let reason = reason[..reason.floor_char_boundary(CLOSE_REASON_BYTES_MAX)].into();
    // Leaving with input unread would reset the connection, and could cost the user the last of the output.
    let _ = timeout(HEARTBEAT, async {
        let _ = socket.send(Message::Close(Some(CloseFrame { code, reason }))).await;
        while let Some(Ok(_)) = socket.recv().await {}
    })
    .await;
}

#[derive(Deserialize)]
struct InputFrame {
    stdin: Option<Stdin>,
    tty_size: Option<TtySize>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stdin {
    data: String,
    close: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TtySize {
    height: u16,
    width: u16,
}

fn inputs(frame: &[u8]) -> Result<impl Iterator<Item = Input> + use<>> {
    let InputFrame { stdin, tty_size } = serde_json::from_slice(frame).map_err(Error::invalid)?;
    let Stdin { data, close } = stdin.unwrap_or_default();
    let data = Bytes::from(BASE64_STANDARD.decode(data).map_err(Error::invalid)?);
    let resize = tty_size.map(|size| Input::Resize { rows: size.height, columns: size.width });
    Ok([resize, (!data.is_empty()).then_some(Input::Stdin(data)), close.then_some(Input::CloseStdin)]
        .into_iter()
        .flatten())
}

async fn pass_input(user: &mut SplitStream<WebSocket>, mut node: Sender<Input>) -> Result<()> {
    while let Some(message) = user.next().await {
        let message @ (Message::Text(_) | Message::Binary(_)) = message.map_err(Error::invalid)? else { continue };
        for input in inputs(&message.into_data())? {
            // A command may end without reading all of its input. The output tells how it ended.
            let _ = node.send(&input).await;
        }
    }
    Ok(())
}

async fn pass_output(mut node: Receiver<Reply>, user: &mut SplitSink<WebSocket, Message>) -> Result<()> {
    loop {
        let (frame, is_last) = match timeout(HEARTBEAT, node.recv()).await.ok().transpose()? {
            None => (json!({}), false),
            Some(Reply::Output(stream, bytes)) => {
                let name = if stream == Output::Stdout { "stdout" } else { "stderr" };
                (json!({ name: { "data": BASE64_STANDARD.encode(bytes) } }), false)
            }
            Some(Reply::Exited(code)) => (json!({ "exited": true, "result": { "exit_code": code } }), true),
            Some(Reply::Failed(error)) => return Err(error.into()),
            Some(_) => return Err(unexpected()),
        };
        user.send(Message::text(frame.to_string())).await.map_err(Error::internal)?;
        if is_last {
            return Ok(());
        }
    }
}
