//! `identity` blocks: gives a task its workload identities, and renews those that have a TTL.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use drover_model::job::{Identity, Task};
use drover_protocol::root_key::{expiry, unix_seconds};
use drover_protocol::uplink::Uplink;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::credentials::{CredentialError, read_token, report_change, set_variable, sign, write_token};
use crate::allocation::Allocation;
use crate::hook::{TaskContext, TaskHook};

pub(crate) struct IdentityHook {
    pub uplink: Uplink,
}

/// The identities that the task gets as a variable or a file, with the servers' default one for Consul.
fn exposed<'a>(alloc: &'a Allocation, task: &'a Task) -> impl Iterator<Item = &'a Identity> {
    let declares_consul = task.all_identities().any(|identity| identity.name() == Identity::FOR_CONSUL);
    let by_default = alloc.consul_identity(&task.name).filter(|_| !declares_consul);
    task.all_identities().chain(by_default).filter(|identity| identity.env || identity.file)
}

impl TaskHook for IdentityHook {
    type State = Vec<(Identity, String)>;
    type Error = CredentialError;

    fn applies(&self, alloc: &Allocation, task: &Task) -> bool {
        exposed(alloc, task).next().is_some()
    }

    async fn start(&self, context: &TaskContext) -> Result<Self::State, CredentialError> {
        let identities: Vec<_> = exposed(&context.env.alloc, &context.env.task).cloned().collect();
        let mut tokens = Vec::new();
        for identity in identities {
            let token = match recorded_token(context, &identity).await {
                Some(token) => token,
                None => sign(context, &self.uplink, identity.name()).await,
            };
            expose(context, &identity, &token).await?;
            tokens.push((identity, token));
        }
        Ok(tokens)
    }

    async fn reconcile(&self, context: &TaskContext, tokens: Self::State) -> Result<Infallible, CredentialError> {
        try_join_all(tokens.into_iter().map(|(identity, token)| self.keep_renewed(context, identity, token))).await?;
        pending().await
    }
}

impl IdentityHook {
    /// Returns at once for an identity that does not expire.
    async fn keep_renewed(
        &self,
        context: &TaskContext,
        identity: Identity,
        mut token: String,
    ) -> Result<(), CredentialError> {
        while let Some((ttl, expires)) = identity.ttl.zip(expiry(&token).flatten()) {
            // The clocks of node and server may differ, so the token's own expiry counts only within bounds.
            let seconds_left = expires.saturating_sub(unix_seconds(context.task.alloc.now()));
            let left = Duration::from_secs(seconds_left.try_into().unwrap_or(0)).min(ttl.0);
            sleep(left.saturating_sub(ttl.0 / 2).max(Identity::TTL_MIN / 2)).await;
            token = sign(context, &self.uplink, identity.name()).await;
            expose(context, &identity, &token).await?;
            let why = format!("its identity {:?} was renewed", identity.name());
            report_change(context, identity.change_mode, identity.change_signal, why, ttl.0 / 4).await;
        }
        Ok(())
    }
}

fn record_path(identity: &Identity) -> String {
    format!("secrets/.identities/{}", identity.name())
}

/// The token that the task has already, so that a restart of the agent changes nothing for it.
async fn recorded_token(context: &TaskContext, identity: &Identity) -> Option<String> {
    let token = read_token(&context.task, &record_path(identity)).await?;
    let has_expired = expiry(&token)?.is_some_and(|expires| expires <= unix_seconds(context.task.alloc.now()));
    (context.options.is_running || !has_expired).then_some(token)
}

async fn expose(context: &TaskContext, identity: &Identity, token: &str) -> Result<(), CredentialError> {
    write_token(context, &record_path(identity), token).await?;
    let (variable, default_path) = match identity.name() {
        Identity::DEFAULT => ("NOMAD_TOKEN".into(), "secrets/nomad_token".into()),
        name => (format!("NOMAD_TOKEN_{name}"), format!("secrets/nomad_{name}.jwt")),
    };
    if identity.file {
        write_token(context, identity.filepath.as_ref().unwrap_or(&default_path), token).await?;
    }
    if identity.env {
        set_variable(&context.task, &variable, token);
    }
    Ok(())
}
