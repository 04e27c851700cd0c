//! `drover alloc exec`.

use std::io::{self, IsTerminal, Read, stdin, stdout};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use drover_client::{ExecReceiver, ExecRequest, ExecSender};
use drover_command::{Context, DONE, Outcome, Switch};
use drover_terminal::Output;
use drover_terminal::tty::{self, Escape, RawMode};
use drover_wire::exec::TtySize;

use super::{AllocSelector, choose_task};

/// How soon a change in the terminal's size is noticed.
const RESIZE_POLL_INTERVAL: Duration = Duration::from_millis(200);
const INPUT_CHUNK_BYTES: usize = 32 << 10;

#[derive(Args)]
pub(crate) struct Exec {
    /// The start of the allocation's id
    id: String,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    /// The task, if there are several
    #[arg(long)]
    task: Option<String>,
    #[command(flatten)]
    flags: ExecFlags,
    #[command(flatten)]
    selector: AllocSelector,
}

/// How a command in a task is joined to the user's terminal.
#[derive(Args)]
pub(crate) struct ExecFlags {
    /// Whether to pass standard input on [default: true]
    #[arg(short = 'i', switch())]
    input: Option<bool>,
    /// Whether the command gets a terminal [default: if you are at one]
    #[arg(short = 't', switch())]
    tty: Option<bool>,
    /// At a terminal, this character at the start of a line and then a dot ends the session; or none
    #[arg(short = 'e', default_value = "~", value_name = "CHARACTER")]
    escape: String,
}

impl Exec {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = self.selector.find(cx, &self.id)?;
        let command = self.command.strip_prefix(&["--".to_owned()]).unwrap_or(&self.command);
        let task = choose_task(&alloc, self.task)?;
        self.flags.attach(cx, client.alloc(alloc.id).exec(&task, command))
    }
}

impl ExecFlags {
    /// Starts the command, joins it to this process's streams, and ends as it does.
    pub(crate) fn attach(self, cx: &Context, request: ExecRequest) -> Outcome {
        let input = self.input.unwrap_or(true);
        let tty = self.tty.unwrap_or(input && stdin().is_terminal() && stdout().is_terminal());
        ensure!(input || !tty, "a terminal needs input; leave out -t or -i=false");
        let escape = match self.escape.as_bytes() {
            b"none" => None,
            &[character] => tty.then(|| Escape::new(character)),
            _ => bail!("-e takes one character, or none"),
        };
        let (sender, receiver) = request.open(tty)?;
        let _raw = (tty && stdin().is_terminal()).then(RawMode::enter).transpose()?;
        // Each direction has a thread, so that neither holds up the other. The first to end the session wins.
        let (outcomes, outcome) = sync_channel(1);
        if tty {
            forward_size(sender.clone());
        }
        if input {
            let outcomes = outcomes.clone();
            thread::spawn(move || forward_input(&sender, escape).map(|outcome| outcomes.send(outcome)));
        } else {
            sender.close_stdin().ok();
        }
        let Context { out, err, .. } = *cx;
        thread::spawn(move || outcomes.send(forward_output(receiver, out, err)));
        outcome.recv()?
    }
}

/// Sends the terminal's size now, so that it arrives before any input, and from a thread whenever it changes.
fn forward_size(sender: ExecSender) {
    let mut sent = None;
    let mut send_if_changed = move || match tty::size() {
        Some(size) if sent.replace(size) != Some(size) => {
            sender.resize(TtySize { height: size.rows, width: size.columns }).is_ok()
        }
        _ => true,
    };
    send_if_changed();
    thread::spawn(move || {
        while send_if_changed() {
            thread::sleep(RESIZE_POLL_INTERVAL);
        }
    });
}

/// Returns an outcome only if the input ends the session. A failure to send may just mean that the command has
/// ended, so that is left for the output to report.
fn forward_input(sender: &ExecSender, mut escape: Option<Escape>) -> Option<Outcome> {
    let mut buffer = vec![0; INPUT_CHUNK_BYTES];
    loop {
        let keys = match stdin().read(&mut buffer) {
            Ok(0) => break,
            Ok(length) => &buffer[..length],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => return Some(Err(error).context("cannot read standard input")),
        };
        match escape.as_mut().map_or(Some(keys.to_vec()), |escape| escape.filter(keys)) {
            Some(bytes) => sender.write_stdin(&bytes).ok()?,
            None => return Some(DONE),
        }
    }
    sender.close_stdin().ok();
    None
}

fn forward_output(mut receiver: ExecReceiver, out: Output, err: Output) -> Outcome {
    loop {
        let frame = receiver.recv()?;
        for (chunk, output) in [(frame.stdout, out), (frame.stderr, err)] {
            if let Some(chunk) = chunk {
                output.bytes(&chunk.data.0)?;
            }
        }
        if frame.exited {
            return Ok(u8::try_from(frame.result.unwrap_or_default().exit_code).unwrap_or(u8::MAX).into());
        }
    }
}
