//! Runs drover's allocations on one machine.
