//! The binary that has no agent.

use std::process::Command;

/// The exit code, and both streams.
fn run(line: &str) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_drover-cli")).env_clear().args(line.split(' ')).output();
    let output = output.expect("the binary starts");
    (output.status.code(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[test]
fn commands_that_need_the_agent_say_so_whatever_their_arguments() {
    for line in [
        "agent -dev -config a.hcl",
        "up a.hcl",
        "simulate -nodes=3",
        "config validate a.hcl",
        "var lock -ttl 5s a true",
        "operator snapshot inspect Cargo.toml",
    ] {
        let (code, text) = run(line);
        assert!(code == Some(1) && text.contains("needs the Linux build"), "{line}: {text}");
    }
}

#[test]
fn a_job_file_is_checked_without_an_agent() {
    let (code, text) = run("job validate src/commands/job/starter.nomad.hcl");
    assert!(code == Some(0) && text.contains("is valid"), "{text}");
}
