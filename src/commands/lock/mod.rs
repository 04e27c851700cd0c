//! `drover var lock`: runs a command for as long as the lock is certainly held.

mod messages;
mod processes;
mod supervisor;

use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::{ArgAction, Args};
use drover_cli::VariableInput;
use drover_client::{Client, StatusCode, WriteRequest};
use drover_command::{Context, DONE, Outcome, Run, with_advice};
use drover_model::LockId;
use drover_model::job::{Nanos, Texts};
use drover_wire::GoDuration;
use drover_wire::variable::{VariableLock, VariableRequest};
use rustix::process::{getpid, set_child_subreaper};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use self::messages::{Deadline, Report, Request};
use self::processes::{KillError, Process};

pub(super) use self::supervisor::supervise;

const RENEWALS_PER_TTL: u32 = 4;

#[derive(Args)]
pub(crate) struct Lock {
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
    Renewed(Deadline),
    Lost,
    Signalled(i32),
    /// The supervisor has ended. There is no report if it was killed.
    Ended(Option<Report>),
}

/// The deadline for a request that is about to be sent. The last tenth of the TTL is the time that killing may take.
fn deadline(ttl: Duration) -> Deadline {
    Deadline::after(ttl - ttl / 10)
}

impl Run for Lock {
    fn run(mut self, cx: &Context) -> Outcome {
        let file = self.command[0].starts_with('@').then(|| self.command.remove(0));
        ensure!(!self.command.is_empty(), "give a command to run");
        let words: Vec<_> = [self.path].into_iter().chain(file).collect();
        let input = VariableInput::read(cx, &words)?;
        let client = input.client(cx)?;
        self.path = input.path;
        let Some((lock, deadline)) = self.acquire(&client, input.items)? else {
            return cx.err.line(format_args!("Another holds the lock of {}.", self.path)).and(DONE);
        };
        let outcome = self.hold(&client, lock, deadline);
        // A process of the command may still run, so the next holder should wait for as long as possible.
        if outcome.as_ref().is_err_and(|error| error.is::<KillError>()) {
            return outcome;
        }
        let released = client.variable(&self.path).release_lock(lock).send();
        if outcome.is_ok()
            && let Err(error) = released
        {
            cx.err
                .warning(format_args!("the lock was not released, and will lapse: {}", with_advice(&error.into())))?;
        }
        outcome
    }
}

impl Lock {
    /// Returns the lock's id, and until when the command may run without a renewal.
    fn acquire(&self, client: &Client, items: Texts) -> Result<Option<(LockId, Deadline)>> {
        let lock = VariableLock { id: None, ttl: GoDuration(self.ttl.0), lock_delay: GoDuration(self.delay.0) };
        let request = VariableRequest { items, lock: Some(lock), ..VariableRequest::default() };
        let mut failures = 0;
        loop {
            let deadline = deadline(self.ttl.0);
            match client.variable(&self.path).acquire_lock(&request).send() {
                Ok(variable) => {
                    let id = variable.lock.and_then(|lock| lock.id).context("the agent did not give the lock's id")?;
                    return Ok(Some((id, deadline)));
                }
                Err(error) => match error.status() {
                    Some(StatusCode::CONFLICT) if self.early_return => return Ok(None),
                    Some(StatusCode::CONFLICT) => failures = 0,
                    Some(status) if status.is_client_error() => return Err(error.into()),
                    _ if failures == self.max_retry => return Err(error.into()),
                    _ => failures += 1,
                },
            }
            thread::sleep(self.backoff.0);
        }
    }

    /// Runs the command under a supervisor. Unless the error is a [`KillError`], none of its processes is left.
    fn hold(&self, client: &Client, lock: LockId, deadline: Deadline) -> Outcome {
        // If the supervisor is killed, the command's processes become children of this one, which kills them.
        set_child_subreaper(Some(getpid()))?;
        // A shell can leave children to the program that it runs, such as the reader in `> >(tee log)`.
        let spared: Vec<_> = processes::descendants(&[])?.iter().map(|process| process.pid).collect();
        let socket = supervisor::spawn().context("cannot start the command's supervisor")?;
        let report = self.await_report(client, lock, deadline, &socket);
        processes::kill_descendants(&spared)?;
        match report? {
            Report::Exited(code) => Ok(ExitCode::from(code)),
            Report::Expired => bail!("the lock of {} could not be kept, so the command was killed", self.path),
            Report::Failed(why) => bail!(why),
        }
    }

    /// Starts the command, and passes renewals and signals to its supervisor.
    fn await_report(
        &self,
        client: &Client,
        lock: LockId,
        mut deadline: Deadline,
        socket: &UnixStream,
    ) -> Result<Report> {
        // Only the terminal's foreground group may read it and gets Ctrl-C, so there the command shares this group.
        let group = Process::read(getpid()).filter(|own| own.has_terminal).map(|own| own.group);
        let (sender, events) = sync_channel(1);
        watch_signals(group.is_some(), sender.clone())?;
        let mut reports = messages::receive(socket.try_clone()?);
        let report_sender = sender.clone();
        thread::spawn(move || report_sender.send(Event::Ended(reports.next())).ok());
        let renewal = Renewal { request: client.variable(&self.path).renew_lock(lock), ttl: self.ttl.0 };
        thread::spawn(move || renewal.repeat(&sender));

        let (program, arguments) = self.command_line();
        messages::send(socket, &Request::Start { program, arguments, group, deadline })?;
        loop {
            let wait = deadline.next_wait();
            let request = match events.recv_timeout(wait.unwrap_or_default()) {
                Ok(Event::Ended(report)) => {
                    return report.context("the command's supervisor died, so the command was killed");
                }
                Ok(Event::Lost) => return Ok(Report::Expired),
                _ if wait.is_none() => return Ok(Report::Expired),
                Ok(Event::Renewed(later)) => {
                    deadline = later;
                    Request::Extend(later)
                }
                Ok(Event::Signalled(signal)) => Request::Signal(signal),
                Err(_) => continue,
            };
            // The write fails only if the supervisor has ended, which the next event says.
            messages::send(socket, &request).ok();
        }
    }

    fn command_line(&self) -> (String, Vec<String>) {
        match &self.command[..] {
            [program, arguments @ ..] if !self.shell => (program.clone(), arguments.to_vec()),
            words => ("/bin/sh".into(), vec!["-c".into(), words.join(" ")]),
        }
    }
}

fn watch_signals(shares_group: bool, sender: SyncSender<Event>) -> std::io::Result<()> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new([SIGHUP, SIGINT, SIGTERM])?;
    thread::spawn(move || {
        // The terminal sends Ctrl-C to the whole group, and the command must not get it twice.
        let is_ctrl_c = |info: &libc::siginfo_t| info.si_signo == SIGINT && info.si_code == libc::SI_KERNEL;
        let mut unseen = signals.forever().filter(|info| !(shares_group && is_ctrl_c(info)));
        unseen.try_for_each(|info| sender.send(Event::Signalled(info.si_signo)).ok())
    });
    Ok(())
}

struct Renewal {
    request: WriteRequest<drover_client::resources::Ack>,
    ttl: Duration,
}

impl Renewal {
    fn repeat(&self, sender: &SyncSender<Event>) -> Option<()> {
        loop {
            thread::sleep(self.ttl / RENEWALS_PER_TTL);
            let deadline = deadline(self.ttl);
            match self.request.send() {
                Ok(_) => sender.send(Event::Renewed(deadline)).ok()?,
                Err(error) if error.status().is_some_and(|status| status.is_client_error()) => {
                    return sender.send(Event::Lost).ok();
                }
                Err(_) => {}
            }
        }
    }
}
