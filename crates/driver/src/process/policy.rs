//! What a node's settings deny to the processes that it runs.

use std::ops::RangeInclusive;

use drover_model::job::{Glob, Texts};
use drover_supervisor::User;

/// The settings of `plugin "raw_exec"`. They hold for every process that runs without isolation, units included.
#[derive(Debug, Clone, Default)]
pub struct RawExecPolicy {
    pub denied_uids: Vec<RangeInclusive<u32>>,
    pub denied_gids: Vec<RangeInclusive<u32>>,
    /// Globs of the variables that are taken out of every task's environment.
    pub denied_envvars: Vec<String>,
}

impl RawExecPolicy {
    pub fn check_user(&self, user: Option<&User>) -> Result<(), DeniedUser> {
        check_user(&self.denied_uids, &self.denied_gids, user)
    }

    /// `env` without the variables that the node denies, or that match one of the task's own globs.
    pub fn allowed_env(&self, env: &Texts, denied_by_task: &[String]) -> Texts {
        let denied: Vec<_> = self.denied_envvars.iter().chain(denied_by_task).map(|glob| Glob::new(glob)).collect();
        let mut allowed = env.clone();
        allowed.retain(|name, _| !denied.iter().any(|glob| glob.matches(name)));
        allowed
    }
}

/// An id that the node's settings let no task have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum DeniedUser {
    #[error("user id {0} is among this node's denied_host_uids")]
    Uid(u32),
    #[error("group id {0} is among this node's denied_host_gids")]
    Gid(u32),
}

/// A task that names no user runs as the agent, so then the agent's own ids are checked.
pub fn check_user(
    denied_uids: &[RangeInclusive<u32>],
    denied_gids: &[RangeInclusive<u32>],
    user: Option<&User>,
) -> Result<(), DeniedUser> {
    let agent =
        User { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw(), groups: Vec::new() };
    let user = user.unwrap_or(&agent);
    if denied_uids.iter().any(|denied| denied.contains(&user.uid)) {
        return Err(DeniedUser::Uid(user.uid));
    }
    let mut gids = std::iter::once(&user.gid).chain(&user.groups);
    match gids.find(|gid| denied_gids.iter().any(|denied| denied.contains(gid))) {
        Some(&gid) => Err(DeniedUser::Gid(gid)),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supplementary_group_is_denied_like_the_primary_one() {
        let user = User { uid: 1000, gid: 1000, groups: vec![27] };
        assert_eq!(check_user(&[0..=999], &[20..=30], Some(&user)), Err(DeniedUser::Gid(27)));
        assert_eq!(check_user(&[0..=1000], &[], Some(&user)), Err(DeniedUser::Uid(1000)));
        assert_eq!(check_user(&[0..=999], &[0..=26], Some(&user)), Ok(()));
    }
}
