//! `drover alloc logs` and `drover alloc fs`.

use std::io::{BufRead, Cursor, Read};
use std::sync::mpsc::sync_channel;

use anyhow::Result;
use clap::Args;

use super::frames::{unbroken, unframed};
use super::{Choice, choose_task, only_task};
use crate::client::{Client, Request, path};
use crate::output::{Detail, Output, Table, rounded};
use crate::records::records;
use crate::{Context, DONE, Outcome};

/// How far back from the end lines are first looked for, for each line; and how far at most.
const LINE_BYTES_GUESS: u64 = 256;
const TAIL_BYTES_MAX: u64 = 64 << 20;

/// Which part of a file to print.
#[derive(Args, Clone, Copy)]
pub struct Part {
    /// Keep printing what is added
    #[arg(short = 'f')]
    pub follow: bool,
    /// Start near the end: 10 lines before it, unless -n or -c says otherwise
    #[arg(long)]
    tail: bool,
    /// Start this many lines before the end
    #[arg(short = 'n', value_name = "LINES")]
    lines: Option<usize>,
    /// Start this many bytes before the end
    #[arg(short = 'c', value_name = "BYTES", conflicts_with = "lines")]
    bytes: Option<u64>,
}

impl Part {
    pub const WHOLE: Self = Self { follow: true, tail: false, lines: None, bytes: None };

    fn print(self, request: Request<'_>, out: Output) -> Result<()> {
        out.copy(self.open(&request, |from_end| Ok(unframed(frames(request.clone(), from_end, self.follow)?)))?)
    }

    /// This part of the log that `request` streams. One that is followed goes on through a restart of an agent.
    pub fn of_log<'a>(self, request: &'a Request<'_>) -> Result<Box<dyn BufRead + 'a>> {
        let open = move |from_end| frames(request.clone(), from_end, self.follow);
        match self.follow {
            true => self.open(request, move |from_end| unbroken(from_end, open)),
            false => self.open(request, |from_end| open(from_end).map(unframed)),
        }
    }

    /// `open` is told how far before the end of the file to start.
    fn open<'a, R: BufRead + 'a>(
        self,
        request: &Request<'_>,
        open: impl FnOnce(Option<u64>) -> Result<R>,
    ) -> Result<Box<dyn BufRead + 'a>> {
        let from_end = match self.lines.or(self.tail.then_some(10)) {
            Some(lines) if self.bytes.is_none() => match tail(request, lines, TAIL_BYTES_MAX)? {
                tail if !self.follow => return Ok(Box::new(Cursor::new(tail))),
                // The file is empty, so whatever it has by now is new.
                tail if tail.is_empty() && lines > 0 => None,
                tail => Some(tail.len() as u64),
            },
            _ => self.bytes,
        };
        Ok(Box::new(open(from_end)?))
    }
}

fn frames(request: Request<'_>, from_end: Option<u64>, follow: bool) -> Result<impl BufRead + use<>> {
    request.maybe("origin", from_end.map(|_| "end")).maybe("offset", from_end).query("follow", follow).stream()
}

/// The last `count` lines, as far as they are within `bytes_max` of the end.
fn tail(request: &Request<'_>, count: usize, bytes_max: u64) -> Result<Vec<u8>> {
    let mut reach = (count as u64).saturating_add(1).saturating_mul(LINE_BYTES_GUESS).min(bytes_max);
    loop {
        let mut bytes = Vec::new();
        unframed(frames(request.clone(), Some(reach), false)?).take(2 * bytes_max).read_to_end(&mut bytes)?;
        match start_of_last_lines(&bytes, count) {
            Some(start) => return Ok(bytes.split_off(start)),
            None if (bytes.len() as u64) < reach || reach == bytes_max => return Ok(bytes),
            None => reach = (reach * 8).min(bytes_max),
        }
    }
}

/// `None` unless the end of the line before them is in sight.
fn start_of_last_lines(bytes: &[u8], count: usize) -> Option<usize> {
    let Some(earlier) = count.checked_sub(1) else { return Some(bytes.len()) };
    let body = bytes.strip_suffix(b"\n").unwrap_or(bytes);
    body.iter().enumerate().rev().filter(|&(_, &byte)| byte == b'\n').nth(earlier).map(|(at, _)| at + 1)
}

pub fn log_request<'a>(client: &'a Client, alloc: &str, task: &str, stream: &str) -> Request<'a> {
    client.get(path!("/v1/client/fs/logs/{}", alloc)).query("task", task).query("type", stream)
}

pub fn last_lines(client: &Client, alloc: &str, task: &str, stream: &str, count: usize) -> Result<Vec<u8>> {
    tail(&log_request(client, alloc, task, stream), count, count as u64 * LINE_BYTES_GUESS)
}

records! {
    struct File {
        name: String,
        is_dir: bool,
        size: u64,
        file_mode: String,
        mod_time: String,
    }
}

#[derive(Args)]
pub struct Logs {
    /// The start of the allocation's id
    id: String,
    /// The task, if there are several
    task: Option<String>,
    /// The same as naming the task after the id
    #[arg(long = "task", value_name = "TASK", conflicts_with = "task")]
    task_flag: Option<String>,
    /// Its standard output. This is the default, but -f alone follows both
    #[arg(long)]
    stdout: bool,
    /// Its standard error
    #[arg(long, conflicts_with = "stdout")]
    stderr: bool,
    #[command(flatten)]
    part: Part,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    _detail: Detail,
}

impl Logs {
    pub fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = self.choice.find(cx, &self.id)?;
        let named = match self.task.or(self.task_flag) {
            None if alloc.task_states.is_empty() => only_task(&client, &alloc)?,
            named => named,
        };
        let (task, part) = (choose_task(&alloc, named)?, self.part);
        if self.stdout || self.stderr || !part.follow {
            part.print(log_request(&client, &alloc.id, &task, if self.stderr { "stderr" } else { "stdout" }), cx.out)?;
            return DONE;
        }
        // The threads are not joined: when one fails, the other may never end.
        let (sender, results) = sync_channel(2);
        for (stream, out) in [("stdout", cx.out), ("stderr", cx.err)] {
            let (client, id, task, sender) = (client.clone(), alloc.id.clone(), task.clone(), sender.clone());
            std::thread::spawn(move || sender.send(part.print(log_request(&client, &id, &task, stream), out)));
        }
        drop(sender);
        results.into_iter().collect::<Result<()>>()?;
        DONE
    }
}

#[derive(Args)]
pub struct Fs {
    /// The start of the allocation's id
    id: String,
    /// A folder to list or a file to print, within the allocation's folder
    #[arg(default_value = "/")]
    path: String,
    /// Describe the file or folder itself
    #[arg(long)]
    stat: bool,
    /// Show sizes in bytes
    #[arg(short = 'H')]
    exact: bool,
    #[command(flatten)]
    part: Part,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    detail: Detail,
}

impl Fs {
    pub fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = self.choice.find(cx, &self.id)?;
        let request = |verb| client.get(path!("/v1/client/fs/{}/{}", verb, alloc.id)).query("path", &self.path);
        match request("stat").read::<File>()? {
            file if self.stat => self.list(cx, &[file])?,
            file if file.is_dir => self.list(cx, &request("ls").read::<Vec<File>>()?)?,
            _ => self.part.print(request("stream"), cx.out)?,
        }
        DONE
    }

    fn list(&self, cx: &Context, files: &[File]) -> Result<()> {
        let mut table = Table::new(["Mode", "Size", "Modified", "Name"]);
        for File { name, is_dir, size, file_mode, mod_time } in files {
            let nanos = mod_time.parse::<jiff::Timestamp>().ok().and_then(|time| time.as_nanosecond().try_into().ok());
            let modified = nanos.map(|nanos| self.detail.time(nanos)).unwrap_or_default();
            let size = if self.exact { size.to_string() } else { rounded(*size) };
            table.row([file_mode, &size, &modified, &format_args!("{name}{}", if *is_dir { "/" } else { "" })]);
        }
        table.print(cx.out, "The folder is empty.")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_found_with_or_without_a_final_newline() {
        let last = |text: &'static str, count| start_of_last_lines(text.as_bytes(), count).map(|start| &text[start..]);
        assert_eq!([last("a\nb\nc\n", 2), last("a\nb\nc", 1), last("a\n", 0)], [Some("b\nc\n"), Some("c"), Some("")]);
        assert_eq!(last("b\nc\n", 2), None);
    }
}
