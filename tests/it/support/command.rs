//! Running a program to its end, in an environment of its own.

use std::path::Path;
use std::process::{Command, Stdio};

pub(crate) const DROVER: &str = env!("CARGO_BIN_EXE_drover");

/// What a command printed, and how it ended.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Output {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Its output, once it has succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout
    }

    /// Both streams.
    pub(crate) fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

/// The binary, with none of the environment of whoever runs the tests.
pub(crate) fn drover(home: &Path) -> Command {
    isolated_command(DROVER, home)
}

pub(super) fn isolated_command(program: &str, home: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .current_dir(home)
        .stdin(Stdio::null())
        .env_clear()
        .env("HOME", home)
        // Nothing listens there. An agent must not find a Consul that happens to run on this machine.
        .env("CONSUL_HTTP_ADDR", format!("unix://{}/consul.sock", home.display()))
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}
