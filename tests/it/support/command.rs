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

    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.stdout
    }

    /// Asserts the exit code, and that standard output or standard error has each of `words`.
    #[track_caller]
    pub(crate) fn assert_exit(&self, code: i32, words: &[&str]) {
        let has_words = words.iter().all(|word| self.text().contains(word));
        assert!(self.code == code && has_words, "expected exit code {code} and {words:?}: {self:#?}");
    }

    /// Standard output, and then standard error.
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
        // Point at a socket that does not exist: an agent must not find a Consul that happens to run on this machine.
        .env("CONSUL_HTTP_ADDR", format!("unix://{}/consul.sock", home.display()))
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}
