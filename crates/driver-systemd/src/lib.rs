//! The drivers of fleet's units. A unit's task runs for as long as the unit is loaded on its node.
//!
//! Each loaded unit has a loop that brings it to the state that its job asks for, under the machine's systemd if there
//! is one, and otherwise through the supervisor.
//!
//! | Module | Holds |
//! |---|---|
//! | `driver` | The `unit` and `systemd` drivers, and [`unit_drivers`], which makes them |
//! | `units` | Loading and unloading units, and adopting those of an earlier agent |
//! | `handle` | What a driver and a unit's loop share |
//! | `record` | The file from which the next agent goes on with a unit |
//! | `systemd` | The loop of a unit under systemd |
//! | `bus` | systemd's manager, over D-Bus |
//! | `native` | The loop of a plain service without systemd |
//! | `command` | The process for one `Exec...=` line of such a service |

mod bus;
mod command;
mod driver;
mod handle;
mod native;
mod record;
mod systemd;
mod units;

pub use driver::unit_drivers;
pub use units::UnitSettings;
