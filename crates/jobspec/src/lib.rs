//! Reads Nomad job files into drover's jobs.
