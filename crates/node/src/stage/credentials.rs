//! Gets a task its identities and its Vault token, and keeps them fresh.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use drover_model::event::TaskEventKind;
use drover_model::input::{Input, MissingInput, MissingInputs};
use drover_model::job::{self, ChangeMode, Identity, Signal};
use drover_protocol::root_key::{expiry, unix_seconds};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::change::Changes;
use super::hand::{Brief, Word};
use super::place::{Access, Place};
use super::templates::BATCH_PATIENCE;
use crate::blocking::blocking;
use crate::driver::Setup;
use crate::held::TaskSecrets;
use crate::site::now;
use crate::vault::{Session, patience_with_lease, seconds};

pub(super) const RETRY_MIN: Duration = Duration::from_millis(250);
pub(super) const RETRY_MAX: Duration = Duration::from_secs(15);
pub(super) const AGENTS_OWN: Access = Access { mode: 0o600, uid: None, gid: None };
const VAULT_TOKEN_FILE: &str = "secrets/vault_token";
/// In the task's safe, from where the next agent takes it up, when the task is not to have the file.
const VAULT_TOKEN_RECORD: &str = "vault_token";
/// Where release 0.1 kept that.
const OLD_VAULT_TOKEN_RECORD: &str = "private/vault_token";

/// What must go on for as long as the task does. It ends only by failing.
pub(super) type Duty<'a> = BoxFuture<'a, Result<Infallible, String>>;

pub(super) struct Credentials<'a> {
    pub brief: &'a Brief,
    pub setup: &'a Setup,
    pub held: watch::Sender<TaskSecrets>,
    began: Instant,
}

impl<'a> Credentials<'a> {
    pub(super) fn new(brief: &'a Brief, setup: &'a Setup) -> Self {
        Self { brief, setup, held: brief.site.held.open(setup.work.id(), &setup.task.name), began: Instant::now() }
    }

    /// Gives the task its identities and tokens, and returns what keeps them.
    pub(super) async fn obtain(&self) -> Result<Vec<Duty<'_>>, String> {
        let (task, mut duties) = (&self.setup.task, Vec::new());
        let is_declared = task.all_identities().any(|identity| identity.name() == Identity::FOR_CONSUL);
        let by_default = self.setup.work.consul_identity(&task.name).filter(|_| !is_declared);
        for identity in task.all_identities().chain(by_default).filter(|identity| identity.env || identity.file) {
            let token = match self.recall_identity(identity).await {
                Some(token) => token,
                None => self.sign(identity.name()).await,
            };
            self.give_identity(identity, &token).await?;
            duties.push(self.keep_identity(identity, token).boxed());
        }
        if let Some(block) = &task.vault {
            let vault = self.brief.site.vault.clone().filter(|_| block.cluster == "default");
            let vault =
                vault.ok_or("this node has no Vault: its settings need `vault { enabled = true }` and an `address`")?;
            let namespace = block.namespace.clone().or(vault.config.namespace.clone());
            let stranger = Session { vault, namespace, token: String::new() };
            let login = match self.recall_login(block).await.filter(|_| self.brief.is_running) {
                // Nothing else of a running task waits for Vault to confirm its token.
                Some(token) => {
                    self.give_login(block, &Session { token, ..stranger.clone() }, Duration::ZERO).await?;
                    None
                }
                None => Some(self.log_in(block, &stranger, true).await?),
            };
            duties.push(self.keep_login(block, stranger, login).boxed());
        }
        duties.extend(self.obtain_consul_token().await?);
        Ok(duties)
    }

    async fn sign(&self, name: &str) -> String {
        let mut pause = RETRY_MIN;
        loop {
            match self.brief.site.uplink.sign(self.setup.work.id(), &self.setup.task.name, name).await {
                Ok(token) => return token,
                Err(error) if pause == RETRY_MIN * 4 => {
                    self.note(format!("The identity {name:?} cannot be had yet: {error}")).await
                }
                Err(_) => {}
            }
            back_off(&mut pause).await;
        }
    }

    /// The token that the task has, so that an agent's restart disturbs nothing.
    async fn recall_identity(&self, identity: &Identity) -> Option<String> {
        let token = self.read(&identity_record(identity)).await?;
        expiry(&token)?.is_none_or(|end| unix_seconds(now()) < end || self.brief.is_running).then_some(token)
    }

    async fn give_identity(&self, identity: &Identity, token: &str) -> Result<(), String> {
        self.write(&identity_record(identity), token).await?;
        let suffix = if identity.name() == Identity::DEFAULT { String::new() } else { format!("_{}", identity.name()) };
        if identity.file {
            let usual =
                if suffix.is_empty() { "secrets/nomad_token".into() } else { format!("secrets/nomad{suffix}.jwt") };
            self.write(identity.filepath.as_ref().unwrap_or(&usual), token).await?;
        }
        if identity.env {
            self.set(format!("NOMAD_TOKEN{suffix}"), token);
        }
        Ok(())
    }

    async fn keep_identity(&self, identity: &Identity, mut token: String) -> Result<Infallible, String> {
        loop {
            let Some((ttl, end)) = identity.ttl.zip(expiry(&token).flatten()) else { return pending().await };
            // The clocks of node and server may differ, so the token's own word counts only within bounds.
            let left = seconds(&(end - unix_seconds(now())).into()).min(ttl.0);
            sleep(left.saturating_sub(ttl.0 / 2).max(Identity::TTL_MIN / 2)).await;
            token = self.sign(identity.name()).await;
            self.give_identity(identity, &token).await?;
            let why = format!("its identity {:?} was renewed", identity.name());
            self.announce(identity.change_mode, identity.change_signal, why, ttl.0 / 4).await;
        }
    }

    /// Tries until Vault lets it in, and gives the task the token. At `first`, it takes up the token that the task has if that is still good.
    async fn log_in(&self, block: &job::Vault, stranger: &Session, first: bool) -> Result<Login, String> {
        let config = &stranger.vault.config;
        let path = format!("auth/{}/login", config.auth_path.trim_matches('/'));
        let mut known = if first { self.recall_login(block).await } else { None };
        let (mut pause, mut told) = (RETRY_MIN, None);
        loop {
            let attempt = match known.clone() {
                Some(token) => Login::take_up(Session { token, ..stranger.clone() }).await,
                None => {
                    let jwt = self.sign(Identity::FOR_VAULT).await;
                    let asked = json!({"jwt": jwt, "role": block.role.as_ref().or(config.default_role.as_ref())});
                    stranger.put(&path, &asked).await.map(|answer| Login::new(stranger, &answer["auth"]))
                }
            };
            let error = match attempt {
                Ok(login) => {
                    let patience = patience_with_lease(login.length);
                    return self.give_login(block, &login.session, patience).await.map(|()| login);
                }
                Err(error) if error.is_verdict() && known.take().is_some() => continue,
                Err(error) => error,
            };
            let (input, why) = (Input::Secret { path: path.clone(), data: Vec::new() }, error.to_string());
            let missing = if error.is_verdict() {
                MissingInput::Denied { input, why }
            } else {
                MissingInput::Unreachable { input, why }
            };
            self.lack(vec![missing], &mut told, first).await?;
            back_off(&mut pause).await;
        }
    }

    async fn recall_login(&self, block: &job::Vault) -> Option<String> {
        if !block.disable_file {
            return self.read(VAULT_TOKEN_FILE).await;
        }
        let place = Place::in_safe(&self.setup.folders, &self.setup.task.name, VAULT_TOKEN_RECORD);
        match blocking(move || place.read()).await {
            Ok(bytes) => as_token(bytes),
            Err(_) => self.read(OLD_VAULT_TOKEN_RECORD).await,
        }
    }

    async fn record_login(&self, block: &job::Vault, token: &str) -> Result<(), String> {
        if !block.disable_file {
            return self.write(VAULT_TOKEN_FILE, token).await;
        }
        let (folders, task, token) = (self.setup.folders.clone(), self.setup.task.name.clone(), token.to_owned());
        let record = move || {
            folders.make_safe(&task)?;
            Place::in_safe(&folders, &task, VAULT_TOKEN_RECORD).write(token.as_bytes(), AGENTS_OWN)?;
            Place::new(&folders, &task, OLD_VAULT_TOKEN_RECORD).map(|old| old.remove()).ok();
            std::io::Result::Ok(())
        };
        blocking(record).await.map_err(|error| format!("cannot keep its Vault token: {error}"))
    }

    async fn give_login(&self, block: &job::Vault, session: &Session, patience: Duration) -> Result<(), String> {
        let is_replaced = self.recall_login(block).await.is_some_and(|old| old != session.token);
        self.held.send_modify(|held| held.vault = Some(session.clone()));
        self.record_login(block, &session.token).await?;
        if block.env {
            self.set("VAULT_TOKEN".into(), &session.token);
            session.namespace.iter().for_each(|namespace| self.set("VAULT_NAMESPACE".into(), namespace));
        }
        if is_replaced {
            self.announce(block.change_mode, block.change_signal, "it has a new Vault token".into(), patience).await;
        }
        Ok(())
    }

    async fn keep_login(
        &self,
        block: &job::Vault,
        stranger: Session,
        confirmed: Option<Login>,
    ) -> Result<Infallible, String> {
        let mut login = match confirmed {
            Some(login) => login,
            None => self.log_in(block, &stranger, true).await?,
        };
        while !block.allow_token_expiration && !login.length.is_zero() {
            login.session.keep_token(login.length, login.renewable).await;
            login = self.log_in(block, &stranger, false).await?;
        }
        pending().await
    }

    /// Says what is missing, unless that was `told` last. Batch work that is `starting` waits only so long.
    pub(super) async fn lack(
        &self,
        missing: Vec<MissingInput>,
        told: &mut Option<MissingInputs>,
        starting: bool,
    ) -> Result<(), String> {
        let (lacking, starting) = (MissingInputs::new(missing), starting && !self.brief.is_running);
        let waited = self.brief.waiting_since.map_or(self.began.elapsed(), |since| now().since(since));
        if starting && self.setup.work.job.kind.is_batch() && waited >= BATCH_PATIENCE {
            return Err(format!("it has waited {} minutes for its secrets: {lacking}", BATCH_PATIENCE.as_secs() / 60));
        }
        match told.replace(lacking.clone()) {
            Some(earlier) if earlier == lacking => {}
            _ if starting => self.brief.tell(Word::Lacks(lacking)).await,
            _ => self.note(format!("It keeps the credentials that it has: {lacking}")).await,
        }
        Ok(())
    }

    /// `patience` is how long the task may go on with what it has.
    pub(super) async fn announce(&self, mode: ChangeMode, signal: Option<Signal>, why: String, patience: Duration) {
        let signals = signal.into_iter().filter(|_| mode == ChangeMode::Signal).collect();
        let (restart, patience) = (mode == ChangeMode::Restart).then_some((why, patience)).unzip();
        self.brief
            .tell(Word::Changed(Changes { at: Some(Instant::now()), restart, patience, signals, ..Changes::default() }))
            .await;
    }

    pub(super) async fn note(&self, news: String) {
        self.brief.tell(Word::News(TaskEventKind::CredentialNews(news))).await;
    }

    pub(super) fn set(&self, name: String, value: &str) {
        self.held.send_modify(|held| drop(held.variables.insert(name, value.into())));
    }

    pub(super) async fn read_bytes(&self, path: &str) -> Option<Vec<u8>> {
        let place = Place::new(&self.setup.folders, &self.setup.task.name, path).ok()?;
        blocking(move || place.read()).await.ok()
    }

    pub(super) async fn read(&self, path: &str) -> Option<String> {
        as_token(self.read_bytes(path).await?)
    }

    /// A container's user is not known here, so its files are left readable: their folder keeps others out.
    pub(super) async fn write(&self, path: &str, token: &str) -> Result<(), String> {
        let Setup { task, user, .. } = self.setup;
        let (uid, gid) = user.as_ref().map(|user| (user.uid, user.gid)).unzip();
        let tasks_own = Access { mode: if task.driver == job::DOCKER { 0o644 } else { 0o600 }, uid, gid };
        self.write_as(tasks_own, path, token).await
    }

    pub(super) async fn write_as(&self, access: Access, path: &str, text: &str) -> Result<(), String> {
        let (Setup { folders, task, .. }, text) = (self.setup, text.to_owned());
        let place = Place::new(folders, &task.name, path).map_err(|error| format!("cannot write {path:?}: {error}"))?;
        blocking(move || place.write(text.as_bytes(), access))
            .await
            .map_err(|error| format!("cannot write {path:?}: {error}"))
    }
}

struct Login {
    session: Session,
    /// Zero for a token that never ends.
    length: Duration,
    renewable: bool,
}

impl Login {
    fn new(stranger: &Session, auth: &serde_json::Value) -> Self {
        let session = Session { token: auth["client_token"].as_str().unwrap_or_default().into(), ..stranger.clone() };
        Self { session, length: seconds(&auth["lease_duration"]), renewable: auth["renewable"] == true }
    }

    async fn take_up(session: Session) -> Result<Self, crate::vault::VaultError> {
        let known = session.get("auth/token/lookup-self").await?["data"].take();
        let least = if known["expire_time"].is_null() { Duration::ZERO } else { RETRY_MIN };
        Ok(Self { session, length: seconds(&known["ttl"]).max(least), renewable: known["renewable"] == true })
    }
}

fn as_token(bytes: Vec<u8>) -> Option<String> {
    String::from_utf8(bytes).ok().filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()))
}

fn identity_record(identity: &Identity) -> String {
    format!("secrets/.identities/{}", identity.name())
}

pub(super) async fn back_off(pause: &mut Duration) {
    sleep(pause.mul_f64(0.75 + fastrand::f64() / 4.0)).await;
    *pause = RETRY_MAX.min(*pause * 2);
}
