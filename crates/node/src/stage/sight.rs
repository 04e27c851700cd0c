//! What one rendering of a template sees of the node.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use drover_model::Timestamp;
use drover_model::input::{Input, InputAnswer};
use drover_model::job::interpolate::{Filled, Scope};
use drover_template::RenderContext;

use crate::driver::Setup;
use crate::fingerprint::network;
use crate::inputs::{Asker, Subscription};
use crate::site::{Site, now};

/// What a template has read. While all of it stays the same the template is not rendered again, so one that prints the
/// time does not change for that alone.
#[derive(Default)]
pub(super) struct Seen {
    pub inputs: BTreeMap<Input, Option<Arc<InputAnswer>>>,
    pub variables: BTreeMap<String, Option<String>>,
}

impl Seen {
    /// How long what was made from this stays good, if `next` has other secrets in place of some that run out.
    pub(super) fn patience(&self, next: &Self) -> Option<std::time::Duration> {
        let replaced = self.inputs.iter().filter(|(input, old)| {
            matches!(input, Input::Secret { .. }) && next.inputs.get(input).is_some_and(|new| new != *old)
        });
        let patience = |old: &Option<Arc<InputAnswer>>| match old.as_deref()? {
            InputAnswer::Found(secret) => crate::inputs::patience(secret, now()),
            _ => None,
        };
        replaced.filter_map(|(_, old)| patience(old)).min()
    }
}

impl Seen {
    pub(super) fn has_other_variables(&self, scope: &mut Scope<'_>) -> bool {
        self.variables.iter().any(|(name, value)| variable(scope, name) != *value)
    }
}

pub(super) struct Sight<'a> {
    pub site: &'a Arc<Site>,
    pub asker: &'a Asker,
    pub subscriptions: &'a mut BTreeMap<Input, Subscription>,
    pub setup: &'a Setup,
    pub scope: Scope<'a>,
    pub seen: Seen,
}

fn variable(scope: &mut Scope<'_>, name: &str) -> Option<String> {
    let reference = format!("${{{name}}}");
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-/".contains(c));
    let filled = |scope: &mut Scope<'_>| {
        scope.fill_strict(&reference).ok().map(Filled::into_exposed).filter(|value| is_plain && *value != reference)
    };
    scope.environment().get(name).cloned().or_else(|| filled(scope))
}

impl RenderContext for Sight<'_> {
    fn input(&mut self, input: &Input) -> Option<Arc<InputAnswer>> {
        let subscribe = || Subscription::new(self.site, input, self.asker);
        let answer = self.subscriptions.entry(input.clone()).or_insert_with(subscribe).answer();
        self.seen.inputs.insert(input.clone(), answer.clone());
        answer
    }

    fn env(&mut self, name: &str) -> Option<String> {
        self.seen.variables.entry(name.into()).or_insert_with(|| variable(&mut self.scope, name)).clone()
    }

    fn is_secret(&mut self, name: &str) -> bool {
        self.env(name).is_some_and(|value| self.setup.is_secret(name, &value))
    }

    fn namespace(&self) -> &str {
        &self.asker.work.job.namespace
    }

    fn now(&self) -> Timestamp {
        now()
    }

    fn random(&mut self) -> u64 {
        let bytes = ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the kernel has random numbers");
        u64::from_ne_bytes(bytes.expose())
    }

    fn interfaces(&mut self) -> Vec<(String, IpAddr)> {
        let own = self.site.info().capacity.addresses.first().map(|address| address.ip);
        let mut found: Vec<_> = network::interfaces().into_iter().flatten().map(|it| (it.device, it.ip)).collect();
        found.sort_by_key(|&(_, ip)| Some(ip) != own);
        found
    }
}
