//! A command or a job's `action`, run in a task over a websocket.

use axum::extract::ws::{Message, WebSocket};
use axum::http::StatusCode;
use drover_model::acl::Capability;
use drover_model::alloc::Alloc;
use drover_model::job::Task;
use drover_protocol::call::{Call, CallSender, Input, Output, Reply};
use drover_protocol::{Receiver, Sender};
use drover_wire::Base64;
use drover_wire::decode::DecodeError;
use drover_wire::exec::{ActionQuery, ExecData, ExecInput, ExecOutput, ExecOutputData, ExecQuery, ExecResult};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::time::timeout;

use crate::context::Context;
use crate::endpoints::node_calls::{open_stream, unexpected_reply};
use crate::error::{Error, Result};
use crate::http::HEARTBEAT;
use crate::http::answer::{Answer, Websocket};
use crate::http::websocket::{self, OpenSocket};
use crate::route::input::Query;

type ExecSocket = Websocket<ExecInput, ExecOutput>;

pub(super) async fn exec(cx: Context, Query(query): Query<ExecQuery>) -> Result<ExecSocket> {
    let alloc = cx.alloc()?;
    let task = authorized_task(&cx, alloc, &query.task)?;
    if query.command.is_empty() {
        return Err(DecodeError::MissingParameter("command").into());
    }
    let command = serde_json::from_str(&query.command)
        .map_err(|error| Error::invalid(format_args!("`command` must be a JSON array of strings: {error}")))?;
    open(&cx, alloc, task, command, query.tty).await
}

/// Runs the action as the allocation's own version of the job has it.
pub(super) async fn action(cx: Context, Query(query): Query<ActionQuery>) -> Result<ExecSocket> {
    let job = cx.job_key();
    let id = query.alloc_id.or(query.nomad_alloc_id).ok_or(DecodeError::MissingParameter("allocID"))?;
    let alloc = cx.state.alloc(id).filter(|alloc| alloc.job == job);
    let alloc = alloc.ok_or_else(|| Error::not_found(format_args!("allocation {id} of job {job}")))?;
    let task = authorized_task(&cx, alloc, &query.task)?;
    let name = query.action;
    let action = task.actions.iter().find(|action| action.name == name).ok_or_else(|| {
        let known: Vec<_> = task.actions.iter().map(|action| action.name.as_str()).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        Error::invalid(format_args!("task {:?} has no action {name:?}. It has: {known}", task.name))
    })?;

    let command = std::iter::once(&action.command).chain(&action.args).cloned().collect();
    open(&cx, alloc, task, command, query.tty).await
}

/// The task called `name`, if the caller may run commands in it.
fn authorized_task<'a>(cx: &'a Context, alloc: &Alloc, name: &str) -> Result<&'a Task> {
    let group = cx.state.version(alloc.revision).and_then(|version| version.job.group(&alloc.group));
    let task = group.and_then(|group| group.task(name));
    let task = task.ok_or_else(|| Error::not_found(format_args!("task {name:?}")))?;
    cx.caller.require_in(&alloc.job.namespace, exec_capability(task))?;
    Ok(task)
}

/// A command in a task that is not isolated would see the node's own files.
fn exec_capability(task: &Task) -> Capability {
    if task.capabilities().is_isolated() { Capability::AllocExec } else { Capability::AllocNodeExec }
}

async fn open(cx: &Context, alloc: &Alloc, task: &Task, command: Vec<String>, tty: bool) -> Result<ExecSocket> {
    let upgrade = websocket::upgrade(cx).await?;
    let link =
        open_stream(cx, alloc.node, Call::Exec { alloc: alloc.id, task: task.name.clone(), command, tty }).await?;
    let capability = exec_capability(task);
    let namespace = alloc.job.namespace.clone();
    let revoked = cx.revoked_or(move |cx| cx.caller.require_in(&namespace, capability));
    match cx.head.extensions.get().and_then(OpenSocket::take) {
        Some(socket) => {
            tokio::spawn(run_session(socket, link, revoked));
            Ok(Answer::unchecked(StatusCode::SWITCHING_PROTOCOLS))
        }
        None => Ok(Answer::unchecked(upgrade.on_upgrade(|socket| run_session(socket, link, revoked)))),
    }
}

async fn run_session(socket: WebSocket, link: CallSender, revoked: impl Future<Output = Error>) {
    let (mut to_user, mut from_user) = socket.split();
    let (to_node, from_node) = link.split();
    let outcome = tokio::select! {
        refusal = revoked => Err(refusal),
        outcome = forward_input(&mut from_user, to_node) => outcome,
        outcome = forward_output(from_node, &mut to_user) => outcome,
    };
    if let Ok(socket) = to_user.reunite(from_user) {
        websocket::close(socket, outcome).await;
    }
}

async fn forward_input(user: &mut SplitStream<WebSocket>, mut node: Sender<Input>) -> Result<()> {
    while let Some(message) = user.next().await {
        let message @ (Message::Text(_) | Message::Binary(_)) = message.map_err(Error::invalid)? else { continue };
        let ExecInput { stdin, tty_size } = serde_json::from_slice(&message.into_data()).map_err(Error::invalid)?;
        let ExecData { data, close } = stdin.unwrap_or_default();
        let inputs = [
            tty_size.map(|size| Input::Resize { rows: size.height, columns: size.width }),
            (!data.is_empty()).then_some(Input::Stdin(data.0)),
            close.then_some(Input::CloseStdin),
        ];
        for input in inputs.into_iter().flatten() {
            // A command may end without reading all of its input. Its output says how it ended.
            let _ = node.send(&input).await;
        }
    }
    Ok(())
}

async fn forward_output(mut node: Receiver<Reply>, user: &mut SplitSink<WebSocket, Message>) -> Result<()> {
    loop {
        let mut frame = ExecOutput::default();
        match timeout(HEARTBEAT, node.recv()).await.ok().transpose()? {
            None => {}
            Some(Reply::Output(Output::Stdout, bytes)) => frame.stdout = Some(ExecOutputData { data: Base64(bytes) }),
            Some(Reply::Output(Output::Stderr, bytes)) => frame.stderr = Some(ExecOutputData { data: Base64(bytes) }),
            Some(Reply::Exited(exit_code)) => {
                frame.exited = true;
                frame.result = Some(ExecResult { exit_code });
            }
            Some(Reply::Failed(error)) => return Err(error.into()),
            Some(_) => return Err(unexpected_reply()),
        }
        let text = serde_json::to_string(&frame).map_err(Error::internal)?;
        user.send(Message::text(text)).await.map_err(Error::internal)?;
        if frame.exited {
            return Ok(());
        }
    }
}
