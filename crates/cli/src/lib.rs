//! drover's commands and their output.
