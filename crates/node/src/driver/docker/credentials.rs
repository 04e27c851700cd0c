//! Finds what to tell a registry: from the task, from a file in Docker's form, or from a credential helper.
//!
//! Errors name files and programs, and never quote what is in them.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use drover_model::job::RegistryAuth;
use drover_model::plugin::DockerPlugin;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::reference::{HUB, registry_of};

const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// What the helpers' protocol prints when there is nothing for a registry.
const HELPER_HAS_NONE: &[u8] = b"credentials not found in native keychain";

#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Credentials {
    username: String,
    password: String,
    identitytoken: String,
    /// In a file: `USERNAME:PASSWORD` in Base64.
    #[serde(skip_serializing)]
    auth: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    auths: BTreeMap<String, Credentials>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

impl Credentials {
    /// For `X-Registry-Auth`.
    pub(super) fn header(&self) -> String {
        URL_SAFE.encode(serde_json::json!(self).to_string())
    }

    fn unpacked(&self) -> Option<Self> {
        if self.auth.is_empty() {
            return Some(self.clone());
        }
        let pair = String::from_utf8(STANDARD.decode(self.auth.trim()).ok()?).ok()?;
        let (username, password) = pair.split_once(':')?;
        Some(Self { username: username.into(), password: password.into(), auth: String::new(), ..self.clone() })
    }
}

/// `plugin` is `None` for a task that may not use the node's own credentials.
pub(super) async fn find(
    own: Option<&RegistryAuth>,
    plugin: Option<&DockerPlugin>,
    registry: &str,
) -> Result<Option<Credentials>, String> {
    if let Some(RegistryAuth { username, password, .. }) = own.filter(|auth| !auth.username.is_empty()).cloned() {
        return Ok(Some(Credentials { username, password, ..Credentials::default() }));
    }
    let Some(plugin) = plugin else { return Ok(None) };
    if let Some(path) = &plugin.auth_file
        && let Some(found) = in_file(path, registry).await?
    {
        return Ok(Some(found));
    }
    match &plugin.auth_helper {
        Some(helper) => from_helper(helper, registry).await,
        None => Ok(None),
    }
}

/// The file is read for each pull, so that a renewed password counts at once.
async fn in_file(path: &Path, registry: &str) -> Result<Option<Credentials>, String> {
    let fault = |why: String| format!("cannot read {}: {why}", path.display());
    let text = tokio::fs::read_to_string(path).await.map_err(|error| fault(error.to_string()))?;
    let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| fault(format!("line {} is not as in Docker's config.json", error.line())))?;
    if let Some(helper) = entry(&file.cred_helpers, registry) {
        return from_helper(helper, registry).await;
    }
    match entry(&file.auths, registry).filter(|found| **found != Credentials::default()) {
        Some(found) => found.unpacked().map(Some).ok_or_else(|| fault(format!("the auth of {registry} is malformed"))),
        None if file.creds_store.is_empty() => Ok(None),
        None => from_helper(&file.creds_store, registry).await,
    }
}

fn entry<'a, T>(entries: &'a BTreeMap<String, T>, registry: &str) -> Option<&'a T> {
    entries.iter().find(|(address, _)| registry_of(address) == registry).map(|(_, entry)| entry)
}

async fn from_helper(helper: &str, registry: &str) -> Result<Option<Credentials>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }

    let program = format!("docker-credential-{helper}");
    let address = if registry == HUB { format!("https://{HUB}/v1/") } else { registry.to_owned() };
    let asked = tokio::time::timeout(HELPER_TIMEOUT, ask(&program, &address)).await;
    let output = asked
        .map_err(|_| format!("{program} did not answer within {} seconds", HELPER_TIMEOUT.as_secs()))?
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    if output.stdout.starts_with(HELPER_HAS_NONE) {
        return Ok(None);
    }
    let Answer { username, secret } = serde_json::from_slice(&output.stdout)
        .map_err(|_| format!("{program} gave no credentials for {registry} ({})", output.status))?;
    Ok(Some(match &*username {
        "<token>" => Credentials { identitytoken: secret, ..Credentials::default() },
        _ => Credentials { username, password: secret, ..Credentials::default() },
    }))
}

async fn ask(program: &str, address: &str) -> std::io::Result<std::process::Output> {
    let mut command = tokio::process::Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A helper that serves one registry need not read which is meant.
        stdin.write_all(address.as_bytes()).await.ok();
    }
    child.wait_with_output().await
}
