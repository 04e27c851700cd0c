//! A planted secret, and the search for it in all that an agent writes.

use std::path::Path;

use super::jobspec::{env_template, job, task};
use super::{Cluster, until};

pub(crate) const PLANTED: &str = "plum-4410-planted";

fn contains_planted(path: &Path) -> bool {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| contains_planted(&entry.path())),
        // Reading a running task's pipe would block.
        Err(_) if !path.is_file() => false,
        Err(_) => String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(PLANTED),
    }
}

/// Searches what the agent `solo` logs, stores and says of the job `j`, but not its tasks' own directories.
#[track_caller]
pub(crate) fn assert_no_leak(cluster: &Cluster) {
    cluster.write("again.json", &cluster.cli(&["job", "inspect", "j"]).ok().replace("/bin/sh", "/bin/dash"));
    cluster.cli(&["operator", "snapshot", "save", "backup"]).ok();
    let printed = [&["job", "plan", "again.json"][..], &["why", "j"], &["job", "status", "j"]]
        .map(|args| cluster.cli(args).text());
    let printed = format!("{printed:?} {:?}", cluster.allocs("j"));
    assert!(!printed.contains(PLANTED), "{printed}");
    for path in ["solo/agent.log", "solo/data/server", "solo/data/client", "backup"] {
        assert!(cluster.path(path).exists() && !contains_planted(&cluster.path(path)), "{path}");
    }
}

/// Starts a service `j` with `blocks`, which writes `$WORD` to `words` at each start, and restarts the agent after
/// `meanwhile`. Returns once a template of the task has followed a change.
pub(crate) fn follow_across_a_restart(cluster: &mut Cluster, blocks: &str, meanwhile: impl FnOnce(&Cluster)) {
    cluster.cli(&["var", "put", "live", "k=before"]).ok();
    let template = env_template("K={{ with nomadVar \"live\" }}{{ .k }}{{ end }}");
    let script = "echo $WORD $K >> @DIR@/words; exec sleep 600";
    cluster.run_job(&job("service", &[&task("t", script, &(template + blocks))]));
    until("it runs", || cluster.read("words").ends_with("before\n"));
    meanwhile(cluster);
    cluster.agent("solo").restart();
    cluster.leader();
    cluster.cli(&["var", "put", "-force", "live", "k=after"]).ok();
    until("the template is followed", || cluster.read("words").ends_with("after\n"));
}
