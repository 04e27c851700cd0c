//! Lets a simulation, which runs every host on one thread, use real directories and still replay exactly.

use std::cell::Cell;

thread_local! {
    static IS_SIMULATED: Cell<bool> = const { Cell::new(false) };
}

/// From now on, this thread makes its blocking calls itself, and mounts nothing.
pub fn enter() {
    IS_SIMULATED.set(true);
}

pub(crate) fn is_entered() -> bool {
    IS_SIMULATED.get()
}
