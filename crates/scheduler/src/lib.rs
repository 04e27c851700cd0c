//! Turns drover's cluster state into plans and reasons.
