//! Looks users up through the C library, so that every source of accounts on the machine counts.

use std::ffi::{CStr, CString};

use drover_model::job::interpolate::Filled;
use drover_supervisor::User;

const ENTRY_BYTES_MAX: usize = 16 << 10;
/// The kernel's own limit.
const GROUPS_MAX: usize = 65_536;

/// Why a task cannot run as a user. `name` is as the job writes it.
#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("this node has no user {name:?}")]
    Unknown { name: String },
    #[error("only an agent that runs as root can run a task as {name:?}")]
    NeedsRoot { name: String },
}

/// A user of the node.
#[derive(Debug, Clone)]
pub struct Account {
    pub name: String,
    pub home: String,
    pub user: User,
}

impl Account {
    /// Finds a user that the agent can run a task as. This call may block.
    pub fn for_task(name: &Filled) -> Result<Self, AccountError> {
        let account = Self::find(name.expose()).ok_or_else(|| AccountError::Unknown { name: name.to_string() })?;
        let agent = rustix::process::geteuid();
        if account.user.uid != agent.as_raw() && !agent.is_root() {
            return Err(AccountError::NeedsRoot { name: name.to_string() });
        }
        Ok(account)
    }

    /// The variables that a login would set: `HOME`, `USER` and `LOGNAME`.
    pub fn env(&self) -> [(String, String); 3] {
        [("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)]
            .map(|(name, value)| (name.to_owned(), value.clone()))
    }

    /// The ids to switch to. `None` for an agent without root, which is this user already.
    pub fn user_to_switch_to(&self) -> Option<User> {
        rustix::process::geteuid().is_root().then(|| self.user.clone())
    }

    /// Finds a user by name or by number. This call may block.
    pub fn find(wanted: &str) -> Option<Self> {
        let name = CString::new(wanted).ok()?;
        let mut text = vec![0; ENTRY_BYTES_MAX];
        let mut found = std::ptr::null_mut();
        // SAFETY: all zeros is a valid `passwd`, and every pointer is valid for the length given. When `found` is set,
        // the entry's strings are terminated and lie in `text`, which outlives their use.
        let (entry, name, home) = unsafe {
            let mut entry: libc::passwd = std::mem::zeroed();
            libc::getpwnam_r(name.as_ptr(), &mut entry, text.as_mut_ptr(), text.len(), &mut found);
            if found.is_null() {
                libc::getpwuid_r(wanted.parse().ok()?, &mut entry, text.as_mut_ptr(), text.len(), &mut found);
            }
            if found.is_null() {
                return None;
            }
            (entry, CStr::from_ptr(entry.pw_name), CStr::from_ptr(entry.pw_dir))
        };
        let user = User { uid: entry.pw_uid, gid: entry.pw_gid, groups: groups(name, entry.pw_gid) };
        Some(Self { name: name.to_string_lossy().into(), home: home.to_string_lossy().into(), user })
    }
}

fn groups(name: &CStr, primary: u32) -> Vec<u32> {
    let mut groups = vec![0; GROUPS_MAX];
    let mut count = GROUPS_MAX as libc::c_int;
    // SAFETY: `groups` holds `count` ids, and `name` is terminated.
    unsafe { libc::getgrouplist(name.as_ptr(), primary, groups.as_mut_ptr(), &mut count) };
    groups.iter().copied().take(usize::try_from(count).unwrap_or(0)).collect()
}
