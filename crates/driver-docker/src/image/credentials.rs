//! Finds the credentials for a registry: from the task, from a file in Docker's form, or from a credential helper.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output, Stdio};
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use bollard::auth::DockerCredentials;
use drover_model::job::RegistryAuth;
use drover_model::plugin::DockerPlugin;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use super::name::{DOCKER_HUB, registry_of};

const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// What the helpers' protocol prints when there is nothing for a registry.
const HELPER_HAS_NONE: &[u8] = b"credentials not found in native keychain";
/// The username by which a helper says that its secret is an identity token.
const TOKEN_USERNAME: &str = "<token>";

/// These name files and programs, and never quote what is in them.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CredentialError {
    #[error("cannot read {}: {cause}", path.display())]
    ReadFile { path: PathBuf, cause: io::Error },
    #[error("cannot read {}: line {line} is not as in Docker's config.json", path.display())]
    ParseFile { path: PathBuf, line: usize },
    #[error("cannot read {}: the auth of {registry} is malformed", path.display())]
    MalformedAuth { path: PathBuf, registry: String },
    #[error("cannot run {program}: {cause}")]
    RunHelper { program: String, cause: io::Error },
    #[error("{program} did not answer within {} seconds", HELPER_TIMEOUT.as_secs())]
    HelperTimeout { program: String },
    #[error("{program} gave no credentials for {registry} ({status})")]
    HelperOutput { program: String, registry: String, status: ExitStatus },
}

/// What a registry is told. An empty field is not set.
#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub(crate) struct Credentials {
    username: String,
    password: String,
    #[serde(rename = "identitytoken")]
    identity_token: String,
}

impl From<Credentials> for DockerCredentials {
    fn from(credentials: Credentials) -> Self {
        Self {
            username: Some(credentials.username),
            password: Some(credentials.password),
            identitytoken: Some(credentials.identity_token),
            ..Self::default()
        }
    }
}

/// The parts of Docker's `config.json` that give credentials.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigFile {
    auths: BTreeMap<String, AuthEntry>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
struct AuthEntry {
    /// `USERNAME:PASSWORD` in Base64.
    auth: String,
    #[serde(flatten)]
    plain: Credentials,
}

impl AuthEntry {
    fn decode(&self) -> Option<Credentials> {
        if self.auth.is_empty() {
            return Some(self.plain.clone());
        }
        let pair = String::from_utf8(STANDARD.decode(self.auth.trim()).ok()?).ok()?;
        let (username, password) = pair.split_once(':')?;
        Some(Credentials { username: username.into(), password: password.into(), ..self.plain.clone() })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperOutput {
    username: String,
    secret: String,
}

/// Takes the task's own `auth`, or else the node's. `plugin` is `None` for a task that may not use the node's.
pub(crate) async fn find_credentials(
    own: Option<&RegistryAuth>,
    plugin: Option<&DockerPlugin>,
    registry: &str,
) -> Result<Option<Credentials>, CredentialError> {
    if let Some(RegistryAuth { username, password, .. }) = own.filter(|auth| !auth.username.is_empty()).cloned() {
        return Ok(Some(Credentials { username, password, ..Credentials::default() }));
    }
    let Some(plugin) = plugin else { return Ok(None) };
    if let Some(path) = &plugin.auth_file
        && let Some(found) = from_file(path, registry).await?
    {
        return Ok(Some(found));
    }
    match &plugin.auth_helper {
        Some(helper) => from_helper(helper, registry).await,
        None => Ok(None),
    }
}

/// The file is read for each pull, so that a renewed password counts at once.
async fn from_file(path: &Path, registry: &str) -> Result<Option<Credentials>, CredentialError> {
    let text = tokio::fs::read_to_string(path).await;
    let text = text.map_err(|cause| CredentialError::ReadFile { path: path.into(), cause })?;
    let file: ConfigFile = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| CredentialError::ParseFile { path: path.into(), line: error.line() })?;
    if let Some(helper) = entry_for(&file.cred_helpers, registry) {
        return from_helper(helper, registry).await;
    }
    let malformed = || CredentialError::MalformedAuth { path: path.into(), registry: registry.into() };
    // `docker login` leaves an empty entry for a registry whose credentials are in the store.
    match entry_for(&file.auths, registry).filter(|entry| **entry != AuthEntry::default()) {
        Some(entry) => entry.decode().map(Some).ok_or_else(malformed),
        None if file.creds_store.is_empty() => Ok(None),
        None => from_helper(&file.creds_store, registry).await,
    }
}

fn entry_for<'a, T>(entries: &'a BTreeMap<String, T>, registry: &str) -> Option<&'a T> {
    entries.iter().find(|(address, _)| registry_of(address) == registry).map(|(_, entry)| entry)
}

async fn from_helper(helper: &str, registry: &str) -> Result<Option<Credentials>, CredentialError> {
    let program = format!("docker-credential-{helper}");
    let address = if registry == DOCKER_HUB { format!("https://{DOCKER_HUB}/v1/") } else { registry.to_owned() };
    let output = match tokio::time::timeout(HELPER_TIMEOUT, run_helper(&program, &address)).await {
        Ok(Ok(output)) => output,
        Ok(Err(cause)) => return Err(CredentialError::RunHelper { program, cause }),
        Err(_) => return Err(CredentialError::HelperTimeout { program }),
    };
    if output.stdout.starts_with(HELPER_HAS_NONE) {
        return Ok(None);
    }
    let Ok(HelperOutput { username, secret }) = serde_json::from_slice(&output.stdout) else {
        return Err(CredentialError::HelperOutput { program, registry: registry.into(), status: output.status });
    };
    Ok(Some(if username == TOKEN_USERNAME {
        Credentials { identity_token: secret, ..Credentials::default() }
    } else {
        Credentials { username, password: secret, ..Credentials::default() }
    }))
}

async fn run_helper(program: &str, address: &str) -> io::Result<Output> {
    let mut command = tokio::process::Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
    let mut child = command.spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A failed write is no error: a helper that serves one registry need not read which is meant.
        stdin.write_all(address.as_bytes()).await.ok();
    }
    child.wait_with_output().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_file_gives_a_registry_only_its_own_entry() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("config.json");
        let auths =
            r#"{"auths": {"https://index.docker.io/v1/": {"auth": "YWxpOmE6Yg=="}, "bad.test": {"auth": "?"}}}"#;
        std::fs::write(&path, auths).unwrap();
        let found = from_file(&path, DOCKER_HUB).await.unwrap().unwrap();
        assert_eq!((&*found.username, &*found.password), ("ali", "a:b"));
        assert!(from_file(&path, "other.test").await.unwrap().is_none());
        assert!(matches!(from_file(&path, "bad.test").await, Err(CredentialError::MalformedAuth { .. })));
    }
}
