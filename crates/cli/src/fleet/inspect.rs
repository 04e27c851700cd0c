//! `fleet cat`, `fleet status` and `fleet journal`.

use std::process::ExitCode;
use std::sync::mpsc::sync_channel;

use anyhow::{Result, ensure};
use clap::Args;
use drover_unit::{TASK, canonical_text};

use super::api::{Addresses, Unit, states};
use crate::client::{Client, Request, path, unless_missing};
use crate::output::{Output, PLAIN};
use crate::records::Alloc;
use crate::{Context, DONE, Outcome, alloc, why};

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
        cx.out.copy(canonical_text(&Unit::named(client, &self.unit)?.options()).as_bytes())?;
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
        let (addresses, mut all_active) = (Addresses::read(client), true);
        for argument in &self.units {
            let unit = Unit::named(client, argument)?;
            let description = unit.description().map(|text| format!(" - {text}")).unwrap_or_default();
            cx.out.line(format_args!("● {}{description}", unit.name))?;
            let rows = states(client, Some(&unit.name))?;
            for row in &rows {
                cx.out.line(format_args!(
                    "  Machine: {}\n   Loaded: {}\n   Active: {} ({})",
                    addresses.label(&row.machine, false),
                    row.systemd_load_state,
                    row.systemd_active_state,
                    row.systemd_sub_state
                ))?;
            }
            if rows.is_empty() || rows.iter().any(|row| row.systemd_active_state != "active") {
                all_active = false;
                cx.out.line(format_args!("\n{}", why::ask(client, &unit.name)?))?;
            }
            last_words(cx, client, &unit.name)?;
        }
        Ok(if all_active { ExitCode::SUCCESS } else { NOT_ACTIVE.into() })
    }
}

/// The end of a unit's output, if it is on one machine. The token may not cover logs, or the machine may be gone.
pub(crate) fn last_words(cx: &Context, client: &Client, unit: &str) -> Result<()> {
    let journal = Journal { unit: unit.into(), lines: STATUS_LINES, output: "short".into(), ..Journal::default() };
    let [alloc] = &holders(client, unit)?[..] else { return Ok(()) };
    let readable = journal.sources(client, alloc).into_iter().flatten().filter_map(|(_, source)| source.stream().ok());
    readable.into_iter().try_for_each(|source| cx.out.copy_lines(source, PLAIN, "  | "))
}

/// The allocations that hold a unit, or else the last one that did.
fn holders(client: &Client, unit: &str) -> Result<Vec<Alloc>> {
    let allocs: Vec<Alloc> = client.get(path!("/v1/job/{}/allocations", unit)).read()?;
    let (ended, present): (Vec<_>, Vec<_>) = allocs.into_iter().partition(Alloc::has_ended);
    Ok(if present.is_empty() {
        ended.into_iter().max_by_key(|alloc| alloc.create_time).into_iter().collect()
    } else {
        present
    })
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
        let name = Unit::named(client, &self.unit)?.name;
        let mut allocs = holders(client, &name)?;
        allocs.retain(|alloc| alloc.node_id.replace('-', "").starts_with(self.machine.as_deref().unwrap_or_default()));
        ensure!(!allocs.is_empty(), "{name} has no output there, since it has not been placed there");
        ensure!(
            allocs.len() <= MACHINES_MAX,
            "{name} is on more than {MACHINES_MAX} machines: choose one with --machine"
        );
        let (sender, outcomes) = sync_channel(2 * MACHINES_MAX);
        for alloc in &allocs {
            let label = if allocs.len() > 1 { format!("{} | ", alloc.node_name) } else { String::new() };
            for (is_stderr, request) in self.sources(client, alloc)? {
                let (source, label, sender) = (request.stream()?, label.clone(), sender.clone());
                let out: Output = if is_stderr { cx.err } else { cx.out };
                let copy =
                    move || if label.is_empty() { out.copy(source) } else { out.copy_lines(source, PLAIN, &label) };
                match self.follow {
                    true => drop(std::thread::spawn(move || sender.send(copy()))),
                    false => copy()?,
                }
            }
        }
        drop(sender);
        outcomes.into_iter().collect::<Result<()>>().and(DONE)
    }

    /// The journal, or for a unit that is not under systemd its two logs. Each comes with whether it is standard error.
    fn sources<'a>(&self, client: &'a Client, alloc: &Alloc) -> Result<Vec<(bool, Request<'a>)>> {
        let journal = client.get(path!("/fleet/v1/journal/{}", alloc.id)).query("output", &self.output);
        if unless_missing(journal.clone().query("lines", 0).send())?.is_some() {
            return Ok(vec![(false, journal.query("lines", self.lines).flag("follow", self.follow))]);
        }
        ensure!(self.output == "cat" || self.output == "short", "--output={} needs a unit under systemd", self.output);
        let log = |stream| {
            let offset = alloc::last_lines(client, &alloc.id, TASK, stream, self.lines)?.len();
            let request =
                alloc::log_request(client, &alloc.id, TASK, stream).query("origin", "end").query("offset", offset);
            Ok((stream == "stderr", request.flag("plain", true).flag("follow", self.follow)))
        };
        ["stdout", "stderr"].into_iter().map(log).collect()
    }
}
