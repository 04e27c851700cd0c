//! `reschedule`: whether and when a failed copy is placed again.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::{Alloc, RescheduleEvent as Attempt};
use drover_model::job::{DelayFunction, Reschedule};

use super::health::ended_at;

/// How many attempts an allocation remembers at least, to keep off their nodes and to work out the next delay.
const ATTEMPTS_KEPT_MIN: usize = 5;
/// And at most, which keeps a plan small. A policy that allows more than this in one interval never gives up.
const ATTEMPTS_KEPT_MAX: usize = 1000;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Retry {
    pub(crate) at: Timestamp,
    /// The attempts so far, this one included.
    pub(crate) attempts: Vec<Attempt>,
}

/// What follows the failure of `alloc`; `None` if the policy gives up.
pub(super) fn retry(alloc: &Alloc, policy: &Reschedule) -> Option<Retry> {
    let failed = ended_at(alloc);
    let earlier = &alloc.reschedules;
    let counted =
        earlier.iter().filter(|attempt| !policy.unlimited && failed.since(attempt.at) < *policy.interval).count();
    if !policy.unlimited && counted >= policy.attempts as usize {
        return None;
    }
    let ran_long = !policy.max_delay.is_zero() && failed.since(alloc.created.at) > *policy.max_delay;
    let delay = next_delay(policy, if ran_long { &[] } else { earlier });
    let at = failed + delay;
    let kept = &earlier[earlier.len().saturating_sub((counted + 1).clamp(ATTEMPTS_KEPT_MIN, ATTEMPTS_KEPT_MAX) - 1)..];
    Some(Retry { at, attempts: [kept, &[Attempt { at, alloc: alloc.id, node: alloc.node, delay }]].concat() })
}

/// The attempt that a user has ordered `at` some time, whatever the policy says. The policy's delays start afresh.
pub(super) fn forced(alloc: &Alloc, at: Timestamp) -> Retry {
    let kept = &alloc.reschedules[alloc.reschedules.len().saturating_sub(ATTEMPTS_KEPT_MAX - 1)..];
    Retry { at, attempts: [kept, &[Attempt { at, alloc: alloc.id, node: alloc.node, delay: Duration::ZERO }]].concat() }
}

fn next_delay(policy: &Reschedule, earlier: &[Attempt]) -> Duration {
    let grown = match (policy.delay_function, earlier) {
        (DelayFunction::Exponential, [.., last]) => last.delay.saturating_mul(2),
        // After a fresh start the series begins again with the first delay twice.
        (DelayFunction::Fibonacci, [.., before, last]) if last.delay >= before.delay => {
            before.delay.saturating_add(last.delay)
        }
        _ => return *policy.delay,
    };
    let grown = if grown.is_zero() { *policy.delay } else { grown };
    if policy.max_delay.is_zero() { grown } else { grown.min(*policy.max_delay) }
}
