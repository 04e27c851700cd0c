//! Runs a template's `change_script` inside its task.

use drover_driver::DriverError;
use drover_fs::blocking;
use drover_model::alloc::event::TaskEventKind;
use drover_model::job::ChangeScript;
use drover_model::job::interpolate::Filled;
use tokio::time::timeout;

use super::HookEvent;
use crate::env::{EnvError, TaskRef};

#[derive(Debug, thiserror::Error)]
enum ScriptError {
    #[error(transparent)]
    Env(#[from] EnvError),
    /// The driver's message, with the task's secrets taken out.
    #[error("{redacted}")]
    Driver { redacted: String },
}

/// Returns what to report. The script's output is left out, since it may show a secret.
pub async fn run_change_script(task: &TaskRef, script: ChangeScript) -> HookEvent {
    let task_event = |message| HookEvent::Task(TaskEventKind::TemplateMessage(message));
    let outcome = match timeout(script.timeout.0, exit_code(task, script.clone())).await {
        Ok(Ok(0)) => return task_event(format!("Ran the change script {:?}", script.command)),
        Ok(Ok(code)) => format!("exited with code {code}"),
        Ok(Err(why)) => format!("could not be run: {why}"),
        Err(_) => format!("took longer than its `timeout` of {}", script.timeout),
    };
    let failure = format!("change script {:?} {outcome}", script.command);
    if script.fail_on_error { HookEvent::Abort(format!("its {failure}")) } else { task_event(format!("The {failure}")) }
}

async fn exit_code(task: &TaskRef, script: ChangeScript) -> Result<i32, ScriptError> {
    let to_fill = task.clone();
    let filled = blocking(move || {
        let env = to_fill.env()?;
        let mut scope = env.scope()?;
        let words = [&script.command].into_iter().chain(&script.args);
        let command = words.map(|word| scope.fill(word).map(Filled::into_exposed)).collect::<Result<_, _>>()?;
        Ok::<_, EnvError>((command, env.redactor()))
    });
    let (command, redactor) = filled.await?;
    let redact = |error: DriverError| ScriptError::Driver { redacted: redactor.as_written(&error.to_string()) };
    let (code, _) = task.exec(command).await.map_err(redact)?.capture(0).await.map_err(redact)?;
    Ok(code)
}
