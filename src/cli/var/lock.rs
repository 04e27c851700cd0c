//! `drover var lock`: runs a command for as long as the lock is certainly held.

use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::{ArgAction, Args};
use drover_model::job::Nanos;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use ureq::http::StatusCode;

use super::{Variable, address, put};
use crate::cli::client::{Client, Refusal};
use crate::cli::records::Texts;
use crate::cli::{Context, DONE, Outcome};

const RENEWALS_PER_TTL: u32 = 4;

#[derive(Args)]
pub(in crate::cli) struct Lock {
    /// How long the lock lasts if this command dies
    #[arg(long, default_value = "15s")]
    ttl: Nanos,
    /// How much longer others wait then
    #[arg(long, default_value = "15s")]
    delay: Nanos,
    /// The pause between tries
    #[arg(long, default_value = "1s")]
    backoff: Nanos,
    /// How often to try again when the servers do not answer
    #[arg(long, default_value_t = 5, value_name = "COUNT")]
    max_retry: u32,
    /// Do not wait if another holds the lock: run nothing, and exit with 0
    #[arg(long)]
    early_return: bool,
    /// Run the command through /bin/sh
    #[arg(long, default_value_t = true, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    shell: bool,
    #[arg(long, hide = true)]
    verbose: bool,
    /// The variable's path, its file as @FILE, or both in that order
    path: String,
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<String>,
}

enum Event {
    /// By a request that was sent at this moment.
    Renewed(Instant),
    Lost,
    Signalled(i32),
    Exited(std::io::Result<std::process::ExitStatus>),
}

fn status(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.status)
}

impl Lock {
    pub(super) fn run(mut self, cx: &Context) -> Outcome {
        let file = self.command[0].starts_with('@').then(|| self.command.remove(0));
        ensure!(!self.command.is_empty(), "give a command to run");
        let words: Vec<_> = [self.path].into_iter().chain(file).collect();
        let Variable { namespace, path, items, .. } = put::gather(cx, &words)?;
        let client = if namespace.is_empty() { cx.client()? } else { cx.client()?.in_namespace(&namespace) };
        self.path = path;
        let Some((proof, since)) = self.acquire(&client, &items)? else {
            return cx.err.line(format_args!("Another holds the lock of {}.", self.path)).and(DONE);
        };
        let outcome = self.supervise(&client, &proof, since);
        let released = client.put(address(&self.path), proof).flag("lock-release", true).send();
        if let (Ok(_), Err(error)) = (&outcome, released) {
            cx.err.warning(format_args!("the lock was not released, and will lapse: {error:#}"))?;
        }
        outcome
    }

    /// The body that shows that we hold it, and since when at the earliest.
    fn acquire(&self, client: &Client, items: &Texts) -> Result<Option<(Value, Instant)>> {
        let terms = json!({"Items": items, "Lock": {"TTL": self.ttl.to_string(), "LockDelay": self.delay.to_string()}});
        let mut failures = 0;
        loop {
            let asked = Instant::now();
            match client.put(address(&self.path), terms.clone()).flag("lock-acquire", true).value() {
                Ok(held) => return Ok(Some((json!({"Lock": {"ID": held["Lock"]["ID"]}}), asked))),
                Err(error) => match status(&error) {
                    Some(StatusCode::CONFLICT) if self.early_return => return Ok(None),
                    Some(StatusCode::CONFLICT) => failures = 0,
                    status if status.is_some_and(|it| it.is_client_error()) || failures == self.max_retry => {
                        return Err(error);
                    }
                    _ => failures += 1,
                },
            }
            thread::sleep(self.backoff.0);
        }
    }

    fn supervise(&self, client: &Client, proof: &Value, mut renewed: Instant) -> Outcome {
        let words =
            if self.shell { &vec!["/bin/sh".into(), "-c".into(), self.command.join(" ")] } else { &self.command };
        let mut command = Command::new(&words[0]);
        // A group of its own lets all that it starts be stopped, but would cut it off from a terminal.
        let has_group = !std::io::stdin().is_terminal();
        if has_group {
            command.process_group(0);
        }
        let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?;
        let mut child = command.args(&words[1..]).spawn().with_context(|| format!("cannot run {}", words[0]))?;
        let pid = Pid::from_child(&child);
        let send =
            |signal| if has_group { kill_process_group(pid, signal).ok() } else { kill_process(pid, signal).ok() };

        let (tell, events) = mpsc::sync_channel(1);
        let (exits, hears) = (tell.clone(), tell.clone());
        thread::spawn(move || exits.send(Event::Exited(child.wait())).ok());
        thread::spawn(move || signals.forever().try_for_each(|signal| hears.send(Event::Signalled(signal)).ok()));
        let (client, address, proof, ttl) = (client.clone(), address(&self.path), proof.clone(), self.ttl.0);
        thread::spawn(move || renew(&client, &address, &proof, ttl / RENEWALS_PER_TTL, &tell));
        loop {
            match events.recv_timeout(ttl.saturating_sub(renewed.elapsed())) {
                Ok(Event::Renewed(at)) => renewed = at,
                Ok(Event::Signalled(signal)) => drop(Signal::from_named_raw(signal).and_then(send)),
                Ok(Event::Exited(status)) => {
                    let status = status?;
                    return Ok(ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8));
                }
                Ok(Event::Lost) | Err(_) => {
                    send(Signal::KILL);
                    bail!("the lock of {} could not be kept, so the command was killed", self.path);
                }
            }
        }
    }
}

fn renew(client: &Client, address: &str, proof: &Value, every: Duration, tell: &SyncSender<Event>) -> Option<()> {
    loop {
        thread::sleep(every);
        let asked = Instant::now();
        match client.put(address, proof.clone()).flag("lock-renew", true).send() {
            Ok(()) => tell.send(Event::Renewed(asked)).ok()?,
            Err(error) if status(&error).is_some_and(|it| it.is_client_error()) => return tell.send(Event::Lost).ok(),
            Err(_) => {}
        }
    }
}
