//! The `reschedule` block: whether and when a failed allocation is replaced.

use std::time::Duration;

use drover_model::Timestamp;
use drover_model::alloc::{Alloc, RescheduleEvent as Attempt};
use drover_model::job::{DelayFunction, Reschedule};

use super::health::ended_at;

/// The fewest attempts that an allocation records, to avoid their nodes and to compute the next delay.
const ATTEMPTS_KEPT_MIN: usize = 5;
/// The most that it records, which keeps plans small. A policy that allows more in one interval never gives up.
const ATTEMPTS_KEPT_MAX: usize = 1000;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Retry {
    pub(crate) at: Timestamp,
    /// The attempts so far, this one included.
    pub(crate) attempts: Vec<Attempt>,
}

/// The next attempt after `alloc` has failed, or `None` if the policy allows no more.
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

/// The attempt that a user forced `at` some time, regardless of the policy. The delays start again from the first.
pub(super) fn forced(alloc: &Alloc, at: Timestamp) -> Retry {
    let kept = &alloc.reschedules[alloc.reschedules.len().saturating_sub(ATTEMPTS_KEPT_MAX - 1)..];
    Retry { at, attempts: [kept, &[Attempt { at, alloc: alloc.id, node: alloc.node, delay: Duration::ZERO }]].concat() }
}

fn next_delay(policy: &Reschedule, earlier: &[Attempt]) -> Duration {
    let grown = match (policy.delay_function, earlier) {
        (DelayFunction::Exponential, [.., last]) => last.delay.saturating_mul(2),
        // After a reset, the series starts again with the first delay twice.
        (DelayFunction::Fibonacci, [.., before, last]) if last.delay >= before.delay => {
            before.delay.saturating_add(last.delay)
        }
        _ => return *policy.delay,
    };
    let grown = if grown.is_zero() { *policy.delay } else { grown };
    if policy.max_delay.is_zero() { grown } else { grown.min(*policy.max_delay) }
}
