//! Gets a task the Consul token of its own identity, and replaces it when it must be.

use std::convert::Infallible;
use std::time::Duration;

use drover_model::input::{ConsulQuery, Input, MissingInput, Topic};
use drover_model::job::Identity;
use futures_util::FutureExt;

use super::credentials::{Credentials, Duty, RETRY_MIN, back_off};
use crate::consul::login::{Login, Token};

const FILE: &str = "secrets/consul_token";
/// How long a restart may wait for its turn. Consul's shortest token is replaced 20 seconds before its end.
const RESTART_PATIENCE: Duration = Duration::from_secs(10);

impl Credentials<'_> {
    /// Returns what keeps the token. A task with no identity for Consul gets none, and nor does one on a node that does
    /// without Consul.
    pub(super) async fn obtain_consul_token(&self) -> Result<Option<Duty<'_>>, String> {
        let site = &*self.brief.site;
        let task = &self.setup.task.name;
        let Some(identity) = self.setup.work.consul_identity(task) else { return Ok(None) };
        let Some(consul) = site.services.consul().await else { return Ok(None) };
        let alloc = self.setup.work.id();
        let login = Login { site, consul, alloc, task, identity: Identity::FOR_CONSUL.into(), service: None };
        let token = self.log_in_to_consul(&login, true).await?;
        Ok(Some(self.keep_consul_token(identity, login, token).boxed()))
    }

    async fn keep_consul_token(
        &self,
        identity: &Identity,
        login: Login<'_>,
        mut token: Token,
    ) -> Result<Infallible, String> {
        loop {
            login.outlast(&token).await;
            token = self.log_in_to_consul(&login, false).await?;
            let why = "it has a new Consul token".to_owned();
            self.announce(identity.change_mode, identity.change_signal, why, RESTART_PATIENCE).await;
        }
    }

    /// Tries until Consul lets it in, and gives the task the token.
    async fn log_in_to_consul(&self, login: &Login<'_>, is_first: bool) -> Result<Token, String> {
        let mut pause = RETRY_MIN;
        let mut told = None;
        let token = loop {
            let error = match login.token().await {
                Ok(token) => break token,
                Err(error) => error,
            };
            // Every release can show this input, and what the task lacks is a way into the node's Consul.
            let input = Input::Consul(ConsulQuery { topic: Topic::Node, name: String::new(), parameters: Vec::new() });
            let why = error.to_string();
            let missing = if error.is_denial() {
                MissingInput::Denied { input, why }
            } else {
                MissingInput::Unreachable { input, why }
            };
            self.lack(vec![missing], &mut told, is_first).await?;
            back_off(&mut pause).await;
        };
        self.write(FILE, &token.secret).await?;
        self.held.send_modify(|held| held.consul_token = Some(token.secret.clone()));
        for name in ["CONSUL_TOKEN", "CONSUL_HTTP_TOKEN"] {
            self.set(name.into(), &token.secret);
        }
        if let Some(namespace) = login.site.config.consul.as_ref().and_then(|config| config.namespace.as_ref()) {
            self.set("CONSUL_NAMESPACE".into(), namespace);
        }
        Ok(token)
    }
}
