//! Output for people. All text goes through [`Output`], which escapes the characters that would act on a terminal.
//!
//! | Module | Job |
//! |---|---|
//! | `output` | Standard output and standard error, with colour |
//! | `sanitize` | Escapes control characters |
//! | `table` | Aligned columns, and lists of facts |
//! | `live` | A line of progress that is redrawn |
//! | `text` | Ids, sizes, durations and counts |
//! | [`tty`] | Raw mode, the window's size, and the escape sequence of `alloc exec` |

mod live;
mod output;
mod sanitize;
mod table;
mod text;
pub mod tty;

pub use anstyle::Style;

pub use self::live::LiveLine;
pub use self::output::{BAD, BOLD, ColourMode, DIM, GOOD, Output, PLAIN, WARN, WriteError, label_style};
pub use self::table::{Facts, FactsLayout, Table};
pub use self::text::{counted, host_and_port, human_bytes, human_duration, or_empty, short_id};
