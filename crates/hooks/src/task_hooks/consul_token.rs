//! Gets a task the Consul token of its own identity, and replaces it when it must be.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use drover_consul::Token;
use drover_model::input::{ConsulQuery, Input, MissingInput, Topic};
use drover_model::job::{Identity, Task};
use drover_protocol::uplink::Uplink;

use super::credentials::{self, CredentialError, MissingReporter, set_variable};
use crate::allocation::Allocation;
use crate::consul::{ConsulAgent, ConsulLogin};
use crate::hook::{TaskContext, TaskHook};

const TOKEN_FILE: &str = "secrets/consul_token";
/// How long a restart may wait for its turn. Consul's shortest token is replaced 20 seconds before its end.
const RESTART_GRACE: Duration = Duration::from_secs(10);

pub(crate) struct ConsulTokenHook {
    pub consul: Arc<ConsulAgent>,
    pub uplink: Uplink,
}

impl TaskHook for ConsulTokenHook {
    /// `None` on a node that does without Consul.
    type State = Option<(ConsulLogin, Token)>;
    type Error = CredentialError;

    fn applies(&self, alloc: &Allocation, task: &Task) -> bool {
        alloc.consul_identity(&task.name).is_some()
    }

    async fn start(&self, context: &TaskContext) -> Result<Self::State, CredentialError> {
        let Some((client, config)) = self.consul.client_if_in_use().await.zip(self.consul.config()) else {
            return Ok(None);
        };
        let login = ConsulLogin {
            client: client.clone(),
            auth_method: config.task_auth_method.clone(),
            uplink: self.uplink.clone(),
            alloc: context.task.alloc.clone(),
            task: context.task.name.to_string(),
            identity: Identity::FOR_CONSUL.into(),
            service: None,
        };
        let token = self.log_in(context, &login, true).await?;
        Ok(Some((login, token)))
    }

    async fn reconcile(&self, context: &TaskContext, state: Self::State) -> Result<Infallible, CredentialError> {
        let identity = context.task.alloc.consul_identity(&context.task.name);
        let Some(((login, mut token), identity)) = state.zip(identity) else { return pending().await };
        loop {
            login.wait_until_stale(&token).await;
            token = self.log_in(context, &login, false).await?;
            let why = "it has a new Consul token".into();
            credentials::report_change(context, identity.change_mode, identity.change_signal, why, RESTART_GRACE).await;
        }
    }
}

impl ConsulTokenHook {
    /// Tries until Consul accepts, and gives the task the token.
    async fn log_in(
        &self,
        context: &TaskContext,
        login: &ConsulLogin,
        is_first: bool,
    ) -> Result<Token, CredentialError> {
        let mut backoff = credentials::backoff(context);
        let mut reporter = MissingReporter::new(context, is_first);
        let token = loop {
            let error = match login.token().await {
                Ok(token) => break token,
                Err(error) => error,
            };
            // Servers of format 2 know no input for a login, so it is reported as a query for the local Consul node.
            let input = Input::Consul(ConsulQuery { topic: Topic::Node, name: String::new(), parameters: Vec::new() });
            let why = error.to_string();
            let missing = if error.is_denial() {
                MissingInput::Denied { input, why }
            } else {
                MissingInput::Unreachable { input, why }
            };
            reporter.report(vec![missing]).await?;
            backoff.wait().await;
        };
        credentials::write_token(context, TOKEN_FILE, &token.secret).await?;
        context.task.add(|additions| additions.consul_token = Some(token.secret.clone()));
        for name in ["CONSUL_TOKEN", "CONSUL_HTTP_TOKEN"] {
            set_variable(&context.task, name, &token.secret);
        }
        if let Some(namespace) = self.consul.config().and_then(|config| config.namespace.as_ref()) {
            set_variable(&context.task, "CONSUL_NAMESPACE", namespace);
        }
        Ok(token)
    }
}
