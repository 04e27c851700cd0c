//! Directories as tar archives, with all that a program could tell them by: owners, modes, times, links, holes and
//! extended attributes.

mod attributes;
mod pack;
#[cfg(test)]
mod tests;
mod unpack;

pub(crate) use self::attributes::copy_attributes;
pub(crate) use self::pack::write;
pub use self::unpack::unpack;

const BUFFER_BYTES: usize = 256 << 10;

/// Who made an archive, which decides how far it is trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// A node, from a volume. All of it is kept.
    Volume,
    /// A user. It may bring nothing that would grant privileges on this node.
    User,
    /// A node, from a task's own directories. Like a user's, but a device is left out and is no error.
    Task,
}
