//! What the driver reads from Docker's inspection of a container.

use std::net::IpAddr;

use bollard::models::{ContainerInspectResponse, ContainerState};
use drover_model::Timestamp;
use drover_model::alloc::event::Exit;

/// Where a container is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Created,
    Running { started: Timestamp },
    Exited { started: Timestamp, finished: Option<Timestamp>, exit: Exit },
}

impl Phase {
    pub(crate) fn of(container: &ContainerInspectResponse) -> Self {
        container.state.as_ref().map_or(Self::Created, Self::of_state)
    }

    fn of_state(state: &ContainerState) -> Self {
        let Some(started) = state.started_at.as_deref().and_then(parse_time) else { return Self::Created };
        if state.running == Some(true) {
            return Self::Running { started };
        }
        let finished = state.finished_at.as_deref().and_then(parse_time);
        let exit = match state.exit_code.and_then(|code| i32::try_from(code).ok()) {
            // With code 0 the kernel has killed only a child, which the task has outlived.
            Some(code) if code != 0 && state.oom_killed == Some(true) => Exit::OutOfMemory,
            // Docker gives code 0 and no time for an exit that it was not there to see.
            Some(0) if finished.is_none() => Exit::Unknown,
            Some(code) => Exit::Code(code),
            None => Exit::Unknown,
        };
        Self::Exited { started, finished, exit }
    }
}

/// The container's address in the first of its networks, by name, that gives it one.
pub(crate) fn address(container: &ContainerInspectResponse, ipv6: bool) -> Option<IpAddr> {
    let networks = container.network_settings.as_ref()?.networks.as_ref()?;
    let addresses = networks.iter().filter_map(|(name, endpoint)| {
        let address = if ipv6 { &endpoint.global_ipv6_address } else { &endpoint.ip_address };
        Some((name, address.as_ref()?.parse::<IpAddr>().ok()?))
    });
    addresses.min().map(|(_, address)| address)
}

/// Reads a time in RFC 3339. `None` also for Docker's way of saying never, which is the year 1.
pub(crate) fn parse_time(text: &str) -> Option<Timestamp> {
    text.parse::<jiff::Timestamp>().ok()?.as_nanosecond().try_into().ok().map(Timestamp)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEVER: &str = "0001-01-01T00:00:00Z";
    const ONCE: &str = "1970-01-01T00:00:01Z";

    fn exit(code: Option<i64>, oom_killed: bool, finished: &str) -> Exit {
        let state = ContainerState {
            exit_code: code,
            oom_killed: Some(oom_killed),
            started_at: Some(ONCE.into()),
            finished_at: Some(finished.into()),
            ..ContainerState::default()
        };
        let Phase::Exited { exit, .. } = Phase::of_state(&state) else { panic!("it has exited") };
        exit
    }

    #[test]
    fn an_exit_that_docker_did_not_see_is_never_a_success() {
        assert_eq!(exit(Some(0), false, NEVER), Exit::Unknown);
        assert_eq!(exit(None, false, ONCE), Exit::Unknown);
        assert_eq!(exit(Some(0), false, ONCE), Exit::Code(0));
    }

    #[test]
    fn a_task_that_outlives_a_child_killed_for_memory_succeeds() {
        assert_eq!(exit(Some(0), true, ONCE), Exit::Code(0));
        assert_eq!(exit(Some(137), true, ONCE), Exit::OutOfMemory);
    }
}
