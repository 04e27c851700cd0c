//! What one render of a template sees of the node.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use drover_model::Timestamp;
use drover_model::input::{Input, InputAnswer};
use drover_model::job::interpolate::Scope;
use drover_template::RenderContext;
use drover_vault::Secret;

use crate::env::{TaskEnv, TaskRef};
use crate::inputs::{InputWatcher, Subscription};
use crate::interfaces::interface_addresses;

/// What a render has read. The template is rendered again only when some of this changes.
#[derive(Default)]
pub(super) struct Reads {
    pub inputs: BTreeMap<Input, Option<Arc<InputAnswer>>>,
    pub variables: BTreeMap<String, Option<String>>,
}

impl Reads {
    /// How long what was made from these reads stays valid, if `next` replaces secrets that expire.
    pub(super) fn grace_period(&self, next: &Self, now: Timestamp) -> Option<Duration> {
        let replaced = self.inputs.iter().filter(|(input, old)| {
            matches!(input, Input::Secret { .. }) && next.inputs.get(input).is_some_and(|new| new != *old)
        });
        let grace_period = |old: &Option<Arc<InputAnswer>>| match old.as_deref()? {
            InputAnswer::Found(secret) => Secret(secret).grace_period(now),
            _ => None,
        };
        replaced.filter_map(|(_, old)| grace_period(old)).min()
    }

    pub(super) fn has_other_variables(&self, scope: &mut Scope<'_>) -> bool {
        self.variables.iter().any(|(name, value)| variable(scope, name) != *value)
    }
}

pub(super) struct TaskRenderContext<'a> {
    pub inputs: &'a Arc<InputWatcher>,
    pub task: &'a TaskRef,
    pub subscriptions: &'a mut BTreeMap<Input, Subscription>,
    pub env: &'a TaskEnv,
    pub scope: Scope<'a>,
    pub reads: Reads,
}

/// An environment variable, or else a name that `${...}` knows, such as `attr.kernel.name`.
fn variable(scope: &mut Scope<'_>, name: &str) -> Option<String> {
    if let Some(value) = scope.environment().get(name) {
        return Some(value.clone());
    }
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/".contains(c));
    let reference = format!("${{{name}}}");
    let value = scope.fill_strict(&reference).ok()?.into_exposed();
    (is_plain && value != reference).then_some(value)
}

impl RenderContext for TaskRenderContext<'_> {
    fn input(&mut self, input: &Input) -> Option<Arc<InputAnswer>> {
        let subscribe = || self.inputs.subscribe(input, self.task);
        let answer = self.subscriptions.entry(input.clone()).or_insert_with(subscribe).answer();
        self.reads.inputs.insert(input.clone(), answer.clone());
        answer
    }

    fn env(&mut self, name: &str) -> Option<String> {
        self.reads.variables.entry(name.into()).or_insert_with(|| variable(&mut self.scope, name)).clone()
    }

    fn is_secret(&mut self, name: &str) -> bool {
        self.env(name).is_some_and(|value| self.env.is_secret(name, &value))
    }

    fn namespace(&self) -> &str {
        &self.task.alloc.job.namespace
    }

    fn now(&self) -> Timestamp {
        self.task.alloc.now()
    }

    /// Templates make passwords from this, so it is not the node's seeded randomness.
    fn random(&mut self) -> u64 {
        u64::from_ne_bytes(drover_protocol::secret::random())
    }

    /// The node's default address comes first.
    fn interfaces(&mut self) -> Vec<(String, IpAddr)> {
        let default = self.task.alloc.node().capacity.addresses.first().map(|address| address.ip);
        let all = interface_addresses().unwrap_or_default();
        let mut all: Vec<_> = all.into_iter().map(|address| (address.device, address.ip)).collect();
        all.sort_by_key(|&(_, ip)| Some(ip) != default);
        all
    }
}
