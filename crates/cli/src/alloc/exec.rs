//! `drover alloc exec`.

use std::io::{ErrorKind, IsTerminal, stdin, stdout};
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};
use tungstenite::{Message, WebSocket};

use super::terminal::{self, Escape, RawMode};
use super::{Choice, choose_task};
use crate::client::{Request, Stream, path};
use crate::flags::Switch;
use crate::{Context, DONE, Outcome};

/// How soon a change in the terminal's size is noticed.
const RESIZE_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

#[derive(Args)]
pub struct Exec {
    /// The start of the allocation's id
    id: String,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    /// The task, if there are several
    #[arg(long)]
    task: Option<String>,
    #[command(flatten)]
    attachment: Attachment,
    #[command(flatten)]
    choice: Choice,
}

/// How a command in a task is joined to the user's terminal.
#[derive(Args)]
pub struct Attachment {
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

#[derive(Deserialize)]
struct Frame {
    stdout: Option<Chunk>,
    stderr: Option<Chunk>,
    #[serde(default)]
    exited: bool,
    result: Option<Ending>,
}

#[derive(Deserialize)]
struct Chunk {
    #[serde(default)]
    data: String,
}

#[derive(Deserialize)]
struct Ending {
    #[serde(default)]
    exit_code: i32,
}

impl Exec {
    pub fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = self.choice.find(cx, &self.id)?;
        let command = self.command.strip_prefix(&["--".to_owned()]).unwrap_or(&self.command);
        let request = client.get(path!("/v1/client/allocation/{}/exec", alloc.id));
        self.attachment
            .converse(cx, request.query("task", choose_task(&alloc, self.task)?).query("command", json!(command)))
    }
}

impl Attachment {
    /// Opens the websocket of `request`, and ends as its command does.
    pub fn converse(self, cx: &Context, request: Request<'_>) -> Outcome {
        let input = self.input.unwrap_or(true);
        let tty = self.tty.unwrap_or(input && stdin().is_terminal() && stdout().is_terminal());
        ensure!(input || !tty, "a terminal needs input; leave out -t or -i=false");
        let escape = match self.escape.as_bytes() {
            b"none" => None,
            &[character] => tty.then(|| Escape::new(character)),
            _ => bail!("-e takes one character, or none"),
        };
        let socket = request.query("tty", tty).websocket()?;
        socket.get_ref().socket().set_nonblocking(true)?;
        let _raw = (tty && stdin().is_terminal()).then(RawMode::enter).transpose()?;
        let mut session = Session { socket, input_open: true, escape };
        if !input {
            session.close_input()?;
        }
        session.run(cx, tty)
    }
}

/// One thread serves both directions without ever blocking on the socket, so neither can hold up the other.
struct Session {
    socket: WebSocket<Stream>,
    input_open: bool,
    escape: Option<Escape>,
}

impl Session {
    fn run(&mut self, cx: &Context, tty: bool) -> Outcome {
        let mut size = None;
        loop {
            if tty && let Some((height, width)) = terminal::size().filter(|&now| size.replace(now) != Some(now)) {
                self.send(json!({ "tty_size": { "height": height, "width": width } }))?;
            }
            let flushed = unless_blocked(self.socket.flush());
            // A failure to send may only mean that the command has ended, so all that has arrived is read first.
            let message = unless_blocked(self.socket.read()).context("the session broke off")?;
            let idle = message.is_none();
            if let Some(code) = message.map(|message| show(cx, message)).transpose()?.flatten() {
                return Ok(code);
            }
            let flushed = if idle { flushed.context("the session broke off")? } else { flushed.unwrap_or(None) };
            if self.wait(idle, flushed.is_some())? && !self.pass_input()? {
                return DONE;
            }
        }
    }

    /// Waits, if `idle`, for anything to do. True if there is input, and room to send it.
    fn wait(&self, idle: bool, flushed: bool) -> Result<bool> {
        let (input, socket) = (stdin(), self.socket.get_ref().socket());
        let mut watched =
            vec![PollFd::new(socket, if flushed { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })];
        watched.extend((self.input_open && flushed).then(|| PollFd::new(&input, PollFlags::IN)));
        match poll(&mut watched, Some(&if idle { RESIZE_CHECK } else { Timespec::default() })) {
            Ok(_) | Err(Errno::INTR) => Ok(watched.get(1).is_some_and(|input| !input.revents().is_empty())),
            Err(error) => Err(error.into()),
        }
    }

    /// False if the user has asked to leave.
    fn pass_input(&mut self) -> Result<bool> {
        let mut buffer = [0; 32 << 10];
        let length = rustix::io::read(stdin(), &mut buffer).context("cannot read standard input")?;
        let keys = &buffer[..length];
        match self.escape.as_mut().map_or(Some(keys.to_vec()), |escape| escape.filter(keys)) {
            None => return Ok(false),
            Some(_) if length == 0 => self.close_input()?,
            Some(bytes) => self.send(json!({ "stdin": { "data": BASE64_STANDARD.encode(bytes) } }))?,
        }
        Ok(true)
    }

    fn close_input(&mut self) -> Result<()> {
        self.input_open = false;
        self.send(json!({ "stdin": { "close": true } }))
    }

    /// Queues a frame for the next flush.
    fn send(&mut self, frame: Value) -> Result<()> {
        unless_blocked(self.socket.write(Message::text(frame.to_string()))).map(drop)
    }
}

fn unless_blocked<T>(result: tungstenite::Result<T>) -> Result<Option<T>> {
    match result {
        Err(tungstenite::Error::Io(error)) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// Shows a message's output, and gives the command's exit code if it has ended.
fn show(cx: &Context, message: Message) -> Result<Option<ExitCode>> {
    let frame: Frame = match message {
        Message::Text(_) | Message::Binary(_) => serde_json::from_slice(&message.into_data())?,
        Message::Close(Some(frame)) if !frame.reason.is_empty() => bail!("{}", frame.reason),
        Message::Close(_) => bail!("the session ended before the command did"),
        _ => return Ok(None),
    };
    for (chunk, out) in [(frame.stdout, cx.out), (frame.stderr, cx.err)] {
        out.bytes(&BASE64_STANDARD.decode(chunk.map(|chunk| chunk.data).unwrap_or_default())?)?;
    }
    let code = frame.result.map_or(0, |ending| ending.exit_code);
    Ok(frame.exited.then(|| u8::try_from(code).unwrap_or(u8::MAX).into()))
}
