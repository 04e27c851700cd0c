//! drover's Raft log, leader and node sessions.
