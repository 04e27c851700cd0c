//! `drover alloc logs` and `drover alloc fs`.

use std::io::{BufRead, Cursor};
use std::sync::mpsc::sync_channel;
use std::thread;

use anyhow::Result;
use clap::Args;
use drover_client::RemoteFile;
use drover_command::{Context, DONE, Detail, Outcome};
use drover_terminal::{Output, Table, human_bytes};
use drover_wire::fs::{FileInfo, LogStream};

use super::{AllocSelector, choose_task, only_task};

const TAIL_LINES: usize = 10;
/// How far back from the end lines are looked for.
const TAIL_BYTES_MAX: u64 = 64 << 20;

/// Which part of a file to print.
#[derive(Args, Clone, Copy)]
pub(crate) struct FileRange {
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

impl FileRange {
    pub(crate) const FOLLOW_FROM_START: Self = Self { follow: true, tail: false, lines: None, bytes: None };

    pub(crate) fn open(self, file: &RemoteFile) -> drover_client::Result<Box<dyn BufRead>> {
        match self.tail_lines() {
            Some(lines) if !self.follow => Ok(Box::new(Cursor::new(file.last_lines(lines, TAIL_BYTES_MAX)?))),
            _ => Ok(Box::new(file.read(self.bytes_from_end(file)?, self.follow)?)),
        }
    }

    /// Follows a log from the start of this range, through a restart of an agent.
    pub(crate) fn open_resuming(self, log: &RemoteFile) -> drover_client::Result<impl BufRead + use<>> {
        log.follow_resuming(self.bytes_from_end(log)?)
    }

    fn tail_lines(self) -> Option<usize> {
        self.lines.or(self.tail.then_some(TAIL_LINES)).filter(|_| self.bytes.is_none())
    }

    /// `None` is from the start.
    fn bytes_from_end(self, file: &RemoteFile) -> drover_client::Result<Option<u64>> {
        let Some(lines) = self.tail_lines() else { return Ok(self.bytes) };
        let tail = file.last_lines(lines, TAIL_BYTES_MAX)?;
        // If the file is empty, whatever it has by the next request is new.
        let is_empty = tail.is_empty() && lines > 0;
        Ok((!is_empty).then_some(tail.len() as u64))
    }

    fn print(self, file: &RemoteFile, out: Output) -> Result<()> {
        out.copy(self.open(file)?)
    }
}

#[derive(Args)]
pub(crate) struct Logs {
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
    range: FileRange,
    #[command(flatten)]
    selector: AllocSelector,
    #[command(flatten)]
    _detail: Detail,
}

impl Logs {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = self.selector.find(cx, &self.id)?;
        let named = match self.task.or(self.task_flag) {
            None if alloc.tasks().next().is_none() => only_task(&client, alloc.id)?,
            named => named,
        };
        let task = choose_task(&alloc, named)?;
        let log = |stream| client.alloc(alloc.id).log(&task, stream);
        let range = self.range;
        if self.stdout || self.stderr || !range.follow {
            return range
                .print(&log(if self.stderr { LogStream::Stderr } else { LogStream::Stdout }), cx.out)
                .and(DONE);
        }
        // The threads are not joined: when one fails, the other may never end.
        let (sender, results) = sync_channel(2);
        for (stream, out) in [(LogStream::Stdout, cx.out), (LogStream::Stderr, cx.err)] {
            let log = log(stream);
            let sender = sender.clone();
            thread::spawn(move || sender.send(range.print(&log, out)));
        }
        drop(sender);
        results.into_iter().collect::<Result<()>>()?;
        DONE
    }
}

#[derive(Args)]
pub(crate) struct Fs {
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
    range: FileRange,
    #[command(flatten)]
    selector: AllocSelector,
    #[command(flatten)]
    detail: Detail,
}

impl Fs {
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let (alloc, client) = self.selector.find(cx, &self.id)?;
        let api = client.alloc(alloc.id);
        match api.stat(&self.path).send()? {
            file if self.stat => self.list(cx, &[file])?,
            file if file.is_dir => self.list(cx, &api.list_dir(&self.path).send()?)?,
            _ => self.range.print(&api.file(&self.path), cx.out)?,
        }
        DONE
    }

    fn list(&self, cx: &Context, files: &[FileInfo]) -> Result<()> {
        let mut table = Table::new(["Mode", "Size", "Modified", "Name"]);
        for FileInfo { name, is_dir, size, file_mode, mod_time } in files {
            let modified = self.detail.time(mod_time.0);
            let size = if self.exact { size.to_string() } else { human_bytes(*size) };
            table.row([file_mode, &size, &modified, &format_args!("{name}{}", if *is_dir { "/" } else { "" })]);
        }
        table.print(cx.out, "The folder is empty.")
    }
}
