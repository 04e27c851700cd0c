//! `fleet ssh`, which hands over to the user's own `ssh`, and the far end of fleetctl's tunnels.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use drover_client::Client;
use drover_command::{Context, Outcome, Switch};
use drover_unit::UnitName;
use drover_wire::fleet::{Machine, Unit};

use crate::units::{find_unit, named_unit};

#[derive(Args)]
#[command(next_help_heading = "SSH")]
pub(crate) struct Settings {
    /// Whom to log in as
    #[arg(long, global = true, hide_short_help = true, env = "FLEETCTL_SSH_USERNAME", default_value = "core")]
    ssh_username: String,
    /// How many seconds to wait for a connection
    #[arg(long, global = true, hide_short_help = true, env = "FLEETCTL_SSH_TIMEOUT", default_value_t = 10.0)]
    ssh_timeout: f64,
    /// The file of known hosts, in place of ssh's own
    #[arg(long, global = true, hide_short_help = true, env = "FLEETCTL_KNOWN_HOSTS_FILE")]
    known_hosts_file: Option<PathBuf>,
    /// Whether to check a machine's key [default: true]
    #[arg(long, global = true, hide_short_help = true, env = "FLEETCTL_STRICT_HOST_KEY_CHECKING", switch())]
    strict_host_key_checking: Option<bool>,
}

#[derive(Args)]
pub(crate) struct Ssh {
    /// The machine, by the start of its id
    #[arg(long, conflicts_with = "unit")]
    machine: Option<String>,
    /// The machine that this unit is on
    #[arg(long)]
    unit: Option<String>,
    /// Forward the SSH agent
    #[arg(long, short = 'A')]
    forward_agent: bool,
    /// The machine's port
    #[arg(long, default_value_t = 22)]
    ssh_port: u16,
    /// A machine or unit, unless a flag names it; then any command
    #[arg(trailing_var_arg = true)]
    words: Vec<String>,
}

impl Ssh {
    pub(crate) fn run(mut self, client: &Client, settings: &Settings) -> Outcome {
        // Parse the address: the node chose it, and ssh must not take it for an option.
        let address: IpAddr = self.target(client)?.primary_ip.parse().context("the machine has no address")?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-l", &settings.ssh_username, "-p", &self.ssh_port.to_string()]);
        ssh.arg(format!("-oConnectTimeout={}", settings.ssh_timeout.ceil())).args(self.forward_agent.then_some("-A"));
        ssh.args(settings.known_hosts_file.iter().map(|file| format!("-oUserKnownHostsFile={file:?}")));
        ssh.args((settings.strict_host_key_checking == Some(false)).then_some("-oStrictHostKeyChecking=no"));
        hand_over(ssh.args(["--", &address.to_string()]).args(&self.words)).context("cannot run ssh")
    }

    fn target(&mut self, client: &Client) -> Result<Machine> {
        let machine_of = |unit: Unit| unit.machine_id.with_context(|| format!("{} is not on one machine", unit.name));
        let id = match (self.machine.take(), &self.unit) {
            (Some(id), _) => id,
            (_, Some(unit)) => machine_of(named_unit(client, unit)?)?,
            _ if self.words.is_empty() => bail!("name a machine or a unit"),
            _ => {
                let word = self.words.remove(0);
                find_unit(client, &UnitName::from_argument(&word)?)?.map_or(Ok(word), machine_of)?
            }
        };
        let mut machines = client.fleet().machines()?;
        machines.retain(|machine| machine.id.starts_with(id.trim_end_matches('.')));
        match <[Machine; 1]>::try_from(machines) {
            Ok([machine]) => Ok(machine),
            Err(machines) => bail!("{} machines have an id that starts with {id:?}", machines.len()),
        }
    }
}

/// Replaces this process with `command`.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> io::Result<ExitCode> {
    Err(std::os::unix::process::CommandExt::exec(command))
}

/// Runs `command`, and ends as it does.
#[cfg(not(unix))]
fn hand_over(command: &mut Command) -> io::Result<ExitCode> {
    Ok(command.status()?.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(u8::MAX).into())
}

#[derive(Args)]
pub(crate) struct Forward {
    socket: PathBuf,
}

impl Forward {
    #[cfg(not(unix))]
    pub(crate) fn run(self, _: &Context) -> Outcome {
        bail!("cannot reach {}: this command runs on an agent's machine", self.socket.display())
    }

    #[cfg(unix)]
    pub(crate) fn run(self, cx: &Context) -> Outcome {
        let socket = std::os::unix::net::UnixStream::connect(&self.socket)
            .with_context(|| format!("cannot reach {}", self.socket.display()))?;
        let mut input = socket.try_clone()?;
        std::thread::spawn(move || {
            io::copy(&mut io::stdin(), &mut input).and_then(|_| input.shutdown(std::net::Shutdown::Write))
        });
        cx.out.copy(io::BufReader::new(socket))?;
        drover_command::DONE
    }
}
