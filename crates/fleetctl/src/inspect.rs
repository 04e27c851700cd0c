//! `fleet cat`, `fleet status` and `fleet journal`.

use std::io::BufRead;
use std::process::ExitCode;
use std::sync::mpsc::sync_channel;
use std::thread;

use anyhow::{Result, ensure};
use clap::Args;
use drover_client::{Client, Optional};
use drover_command::{Context, DONE, Outcome, describe, explain};
use drover_model::AllocId;
use drover_terminal::PLAIN;
use drover_unit::{TASK, canonical_text};
use drover_wire::alloc::AllocStub;
use drover_wire::fleet::{JournalQuery, UnitStateQuery};
use drover_wire::fs::LogStream;

use crate::units::{self, Addresses, machine_id, named_unit};

/// What `systemctl status` exits with for a unit that is not active.
const NOT_ACTIVE: u8 = 3;
const STATUS_LINES: usize = 10;
/// From how many machines a global unit's output is read at once.
const MACHINES_MAX: usize = 32;

#[derive(Args)]
pub(crate) struct Cat {
    unit: String,
}

impl Cat {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        cx.out.copy(canonical_text(&units::options(&named_unit(client, &self.unit)?)).as_bytes())?;
        DONE
    }
}

#[derive(Args)]
pub(crate) struct Status {
    #[arg(required = true)]
    units: Vec<String>,
    /// There is no SSH.
    #[arg(long, hide = true)]
    ssh_port: Option<u16>,
}

impl Status {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        let addresses = Addresses::read(client);
        let mut all_active = true;
        for argument in &self.units {
            let unit = named_unit(client, argument)?;
            let description = units::description(&unit).map(|text| format!(" - {text}")).unwrap_or_default();
            cx.out.line(format_args!("● {}{description}", unit.name))?;
            let rows = client
                .fleet()
                .states(&UnitStateQuery { unit_name: Some(unit.name.clone()), ..UnitStateQuery::default() })?;
            for row in &rows {
                cx.out.line(format_args!(
                    "  Machine: {}\n   Loaded: {}\n   Active: {} ({})",
                    addresses.label(&row.machine_id, false),
                    row.systemd_load_state,
                    row.systemd_active_state,
                    row.systemd_sub_state
                ))?;
            }
            if rows.is_empty() || rows.iter().any(|row| row.systemd_active_state != "active") {
                all_active = false;
                cx.out.line(format_args!("\n{}", client.job(&unit.name).why().send()?))?;
            }
            show_last_output(cx, client, &unit.name)?;
        }
        Ok(if all_active { ExitCode::SUCCESS } else { NOT_ACTIVE.into() })
    }
}

/// Prints the end of a unit's output, if it is on one machine.
pub(crate) fn show_last_output(cx: &Context, client: &Client, unit: &str) -> Result<()> {
    let journal = Journal { unit: unit.into(), lines: STATUS_LINES, output: "short".into(), ..Journal::default() };
    let [alloc] = &allocs_of(client, unit)?[..] else { return Ok(()) };
    // The token may not cover logs, or the machine may be gone. The status stands without the output.
    for (_, source) in journal.open(client, alloc.id).unwrap_or_default() {
        cx.out.copy_lines(source, PLAIN, "  | ")?;
    }
    Ok(())
}

/// The allocations that have a unit now, or else the last one that had it.
fn allocs_of(client: &Client, unit: &str) -> Result<Vec<AllocStub>> {
    let (ended, live): (Vec<_>, Vec<_>) = client.job(unit).allocs().send()?.into_iter().partition(describe::has_ended);
    if !live.is_empty() {
        return Ok(live);
    }
    Ok(ended.into_iter().max_by_key(|alloc| alloc.create_time).into_iter().collect())
}

#[derive(Args, Default)]
pub(crate) struct Journal {
    unit: String,
    /// How many of the latest lines to print
    #[arg(long, default_value_t = 10)]
    lines: usize,
    /// Keep printing what is added
    #[arg(long, short)]
    follow: bool,
    /// One of journalctl's formats. Without systemd there is only the text
    #[arg(long, default_value = "short", value_name = "FORMAT")]
    output: String,
    /// Only this machine's, given the start of its id
    #[arg(long, value_name = "ID")]
    machine: Option<String>,
    /// There is no SSH.
    #[arg(long, hide = true)]
    ssh_port: Option<u16>,
    #[arg(long, hide = true)]
    sudo: bool,
}

impl Journal {
    pub(crate) fn run(self, cx: &Context, client: &Client) -> Outcome {
        let name = named_unit(client, &self.unit)?.name;
        let mut allocs = allocs_of(client, &name)?;
        allocs.retain(|alloc| machine_id(alloc.node_id).starts_with(self.machine.as_deref().unwrap_or_default()));
        ensure!(!allocs.is_empty(), "{name} has no output there, since it has not been placed there");
        ensure!(
            allocs.len() <= MACHINES_MAX,
            "{name} is on more than {MACHINES_MAX} machines: choose one with --machine"
        );
        let (sender, outcomes) = sync_channel(2 * MACHINES_MAX);
        for alloc in &allocs {
            let label = if allocs.len() > 1 { format!("{} | ", alloc.node_name) } else { String::new() };
            for (stream, source) in self.open(client, alloc.id)? {
                let out = if stream == LogStream::Stderr { cx.err } else { cx.out };
                let label = label.clone();
                let copy =
                    move || if label.is_empty() { out.copy(source) } else { out.copy_lines(source, PLAIN, &label) };
                if self.follow {
                    let sender = sender.clone();
                    thread::spawn(move || sender.send(copy()));
                } else {
                    copy()?;
                }
            }
        }
        drop(sender);
        outcomes.into_iter().collect::<Result<()>>().and(DONE)
    }

    /// Opens the journal or, for a unit that is not under systemd, its two logs.
    fn open(&self, client: &Client, alloc: AllocId) -> Result<Vec<(LogStream, Box<dyn BufRead + Send>)>> {
        let lines = Some(self.lines as u64);
        let query = JournalQuery { lines, output: Some(self.output.clone()), follow: self.follow };
        if let Some(journal) = client.fleet().journal(alloc, &query).optional()? {
            return Ok(vec![(LogStream::Stdout, Box::new(journal))]);
        }
        ensure!(self.output == "cat" || self.output == "short", "--output={} needs a unit under systemd", self.output);
        let mut logs = Vec::new();
        for stream in [LogStream::Stdout, LogStream::Stderr] {
            let log = client.alloc(alloc).log(TASK, stream);
            let from_end = explain::last_lines(&log, self.lines)?.len() as u64;
            logs.push((stream, Box::new(log.read(Some(from_end), self.follow)?) as _));
        }
        Ok(logs)
    }
}
