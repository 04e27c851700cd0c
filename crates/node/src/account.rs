//! Looks users up through the C library, so that every source of accounts on the machine counts.

use std::ffi::{CStr, CString};

use drover_supervisor::User;

const ENTRY_BYTES_MAX: usize = 16 << 10;
/// The kernel's own limit.
const GROUPS_MAX: usize = 65_536;

#[derive(Debug, Clone)]
pub(crate) struct Account {
    pub name: String,
    pub home: String,
    pub user: User,
}

impl Account {
    /// By name or by number. It may block.
    pub(crate) fn find(wanted: &str) -> Option<Self> {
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
    // SAFETY: `groups` has room for `count` ids, and `name` is terminated.
    unsafe { libc::getgrouplist(name.as_ptr(), primary, groups.as_mut_ptr(), &mut count) };
    groups.iter().copied().take(usize::try_from(count).unwrap_or(0)).collect()
}
