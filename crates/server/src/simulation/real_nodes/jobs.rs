//! Random jobs that mix lifecycle hooks, templates, checks, canaries, volumes, ports and priorities.

use std::sync::Arc;
use std::time::Duration;

use drover_model::Job;
use drover_model::job::{DOCKER, JobKind, RAW_EXEC, admit};
use serde_json::{Value, json};

use super::driver::{Behaviour, MISSING_IMAGE};

pub(super) const DRIVERS: [&str; 2] = [RAW_EXEC, DOCKER];
/// The host volume that every machine has.
pub(super) const VOLUME: &str = "data";

// A task's name says what its role is.
pub(super) const PRESTART: &str = "prestart";
pub(super) const SIDECAR: &str = "sidecar";
pub(super) const MAIN: &str = "main";
/// A second main task.
pub(super) const WORKER: &str = "worker";
pub(super) const POSTSTART: &str = "poststart";
pub(super) const POSTSTOP: &str = "poststop";

pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// What stays the same in every version of a job.
#[derive(Debug)]
pub(super) struct Shape {
    pub name: String,
    pub kind: JobKind,
    pub has_image: bool,
    priority: u32,
    pub max_parallel: u32,
    pub has_canary: bool,
    auto_revert: bool,
    pub group_delay: Duration,
    /// The `shutdown_delay` of [`MAIN`].
    pub main_delay: Duration,
    pub has_leader: bool,
    pub has_template: bool,
    has_check: bool,
    /// Zero for a dynamic port.
    port: Option<u16>,
    pub has_volume: bool,
    /// Each task's name, memory and behaviour.
    tasks: Vec<(&'static str, u64, Behaviour)>,
}

/// One version of a job.
#[derive(Debug, Clone, Copy)]
pub(super) struct Release {
    pub number: u32,
    pub count: u32,
    pub flaw: Option<Flaw>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Flaw {
    MissingImage,
    /// The task of this name fails as soon as it has started.
    Fails(&'static str),
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

impl Shape {
    pub(super) fn draw(name: String, random: &mut fastrand::Rng) -> Self {
        use JobKind::{Batch, Service, System};
        let kind = random.choice([Service, Service, Service, System, Batch]).unwrap();
        let mut tasks = Vec::new();
        for name in [PRESTART, SIDECAR, MAIN, WORKER, POSTSTART, POSTSTOP] {
            let is_wanted = name == MAIN || random.u8(..5) < 2;
            let mut millis = |choices: &[u64]| Duration::from_millis(*random.choice(choices).unwrap());
            let start_time = millis(&[0, 0, 300, 1200]);
            let stop_time = Some(millis(&[0, 400, 1000, 9000])).filter(|&time| time < KILL_TIMEOUT);
            let run_time = match name {
                PRESTART | POSTSTART => Some(millis(&[100, 900])),
                POSTSTOP => Some(millis(&[100, 100, 900, 0])).filter(|time| !time.is_zero()),
                MAIN | WORKER if kind == Batch => Some(millis(&[2000, 6000, 15_000])),
                _ => None,
            };
            let memory = if name == MAIN || name == PRESTART { random.choice([64, 256, 700]).unwrap() } else { 32 };
            tasks.extend(is_wanted.then_some((
                name,
                memory,
                Behaviour { start_time, run_time, exit_code: 0, stop_time },
            )));
        }
        let has_image = random.bool();
        let has_volume = has_image && kind == Service && random.u8(..4) == 0;
        Self {
            name,
            kind,
            has_image,
            priority: random.choice([30, 50, 80]).unwrap(),
            max_parallel: random.choice([1, 1, 2]).unwrap(),
            has_canary: kind == Service && !has_volume && random.u8(..4) == 0,
            auto_revert: random.bool(),
            group_delay: Duration::from_secs(random.choice([0, 2]).unwrap()),
            main_delay: Duration::from_secs(random.choice([0, 0, 1]).unwrap()),
            has_leader: random.bool(),
            has_template: random.bool(),
            has_check: random.bool(),
            port: random.choice([None, Some(0), Some(0), Some(8080)]).unwrap(),
            has_volume,
            tasks,
        }
    }

    pub(super) fn has(&self, task: &str) -> bool {
        self.tasks.iter().any(|(name, ..)| *name == task)
    }

    /// The variable that the template reads.
    pub(super) fn variable(&self) -> String {
        format!("nomad/jobs/{}", self.name)
    }

    pub(super) fn job(&self, release: Release) -> Arc<Job> {
        let tasks: Vec<_> =
            self.tasks.iter().map(|&(name, memory, does)| self.task(name, memory, does, release)).collect();
        let mut group = json!({
            "Name": "g",
            "Count": if self.kind == JobKind::System { 1 } else { release.count },
            "ShutdownDelay": nanos(self.group_delay),
            "RestartPolicy": {"Attempts": 2, "Interval": "20s", "Delay": "1s", "Mode": "fail"},
            "Tasks": tasks,
        });
        if self.kind != JobKind::Batch {
            group["Update"] = json!({
                "MaxParallel": self.max_parallel,
                "MinHealthyTime": "1s",
                "HealthyDeadline": "20s",
                "ProgressDeadline": "60s",
                "Canary": u32::from(self.has_canary),
                "AutoPromote": self.has_canary,
                "AutoRevert": self.auto_revert,
            });
            group["Migrate"] = json!({"MinHealthyTime": "1s"});
        }
        if self.kind != JobKind::System {
            group["ReschedulePolicy"] =
                json!({"Attempts": 0, "Unlimited": true, "Delay": "5s", "DelayFunction": "constant"});
        }
        if let Some(port) = self.port {
            let list = if port == 0 { "DynamicPorts" } else { "ReservedPorts" };
            group["Networks"] = json!([{list: [{"Label": "http", "Value": port}]}]);
        }
        if self.has_volume {
            group["Volumes"] = json!({VOLUME: {"Name": VOLUME, "Source": VOLUME}});
        }
        // The servers' checker reads each job's rules from its meta.
        let job = json!({
            "ID": self.name,
            "Type": self.kind,
            "Priority": self.priority,
            "Meta": {"rack": "", "distinct": "false"},
            "TaskGroups": [group],
        });
        let job = Job::from_json(&job).unwrap();
        assert_eq!(admit(&job), [], "{self:?} makes a job with a mistake");
        Arc::new(job)
    }

    fn task(&self, name: &str, memory: u64, mut behaviour: Behaviour, release: Release) -> Value {
        if matches!(release.flaw, Some(Flaw::Fails(failing)) if failing == name) {
            behaviour = Behaviour { run_time: Some(Duration::from_millis(200)), exit_code: 1, ..behaviour };
        }
        let mut task = json!({
            "Name": name,
            "Driver": RAW_EXEC,
            "Config": {"command": format!("/v{}", release.number)},
            "Env": behaviour.to_env(),
            "KillTimeout": nanos(KILL_TIMEOUT),
            "Resources": {"MemoryMB": memory},
        });
        match name {
            PRESTART | POSTSTART | POSTSTOP => task["Lifecycle"] = json!({"Hook": name}),
            SIDECAR => task["Lifecycle"] = json!({"Hook": "prestart", "Sidecar": true}),
            MAIN => self.complete_main(&mut task, release),
            _ => {}
        }
        task
    }

    fn complete_main(&self, task: &mut Value, release: Release) {
        task["Leader"] = self.has_leader.into();
        task["ShutdownDelay"] = nanos(self.main_delay).into();
        let check = json!({"Type": "script", "Command": "check", "Interval": "1s", "Timeout": "1s", "CheckRestart": {"Limit": 3}});
        task["Services"] = json!([{"Provider": "nomad", "Checks": Vec::from_iter(self.has_check.then_some(check))}]);
        if self.has_image {
            let is_missing = release.flaw == Some(Flaw::MissingImage);
            task["Driver"] = DOCKER.into();
            task["Config"] =
                json!({"image": if is_missing { MISSING_IMAGE.into() } else { format!("app:{}", release.number) }});
        }
        if self.has_image && self.port.is_some() {
            task["Config"]["ports"] = json!(["http"]);
        }
        if self.has_volume {
            task["VolumeMounts"] = json!([{"Volume": VOLUME, "Destination": "/data"}]);
        }
        if self.has_template {
            let text = format!("{{{{ with nomadVar {:?} }}}}{{{{ .word }}}}{{{{ end }}}}", self.variable());
            task["Templates"] = json!([{"EmbeddedTmpl": text, "DestPath": "local/word", "Splay": "500ms"}]);
        }
    }
}
