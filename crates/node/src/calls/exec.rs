//! `alloc exec`: relays between a caller and a command inside a task.

use drover_driver::{Exec, ExecInput, ExecStreams, OutputStream};
use drover_protocol::Receiver;
use drover_protocol::call::{CallError, Input, Output, Reply};
use tokio::sync::mpsc;

use super::reply::{CallResult, Interrupted, Replies};

/// How much input is held for a command that does not read it. Up to that, the caller's hang-up is still noticed.
const INPUTS_QUEUED_MAX: usize = 64;

pub(super) async fn run(exec: Exec, tty: bool, inputs: Receiver<Input>, replies: &mut Replies) -> CallResult {
    let (input_queue, input) = mpsc::channel(INPUTS_QUEUED_MAX);
    let (output, mut output_queue) = mpsc::channel(1);
    let failed = |error: drover_driver::DriverError| Interrupted::from(CallError::Failed(error.to_string()));
    let command = exec.start(ExecStreams { tty, input, output }).map_err(failed)?;
    replies.send(&Reply::Opened).await?;
    let relay_output = async {
        while let Some((stream, bytes)) = output_queue.recv().await {
            let stream = if stream == OutputStream::Stdout { Output::Stdout } else { Output::Stderr };
            replies.send(&Reply::Output(stream, bytes)).await?;
        }
        Ok(())
    };
    let running = async { tokio::try_join!(async { command.await.map_err(failed) }, relay_output) };
    tokio::select! {
        outcome = running => outcome.map(|(code, ())| Reply::Exited(code)),
        () = relay_input(inputs, input_queue) => Err(Interrupted::HungUp),
    }
}

/// Returns when the caller hangs up.
async fn relay_input(mut inputs: Receiver<Input>, queue: mpsc::Sender<ExecInput>) {
    while let Ok(input) = inputs.recv().await {
        let input = match input {
            Input::Stdin(bytes) => ExecInput::Stdin(bytes),
            Input::CloseStdin => ExecInput::CloseStdin,
            Input::Resize { rows, columns } => ExecInput::Resize { rows, columns },
            Input::Commit => continue,
        };
        queue.send(input).await.ok();
    }
}
