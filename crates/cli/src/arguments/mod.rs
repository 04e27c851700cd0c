//! What happens to the arguments before a command runs.

pub(crate) mod general_flags;
pub(crate) mod go_flags;
mod program_name;
pub(crate) mod unsupported;

pub(crate) use self::program_name::ProgramName;
