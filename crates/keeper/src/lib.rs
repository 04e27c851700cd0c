//! Holds a drover node's tasks, their output and their exit status.
