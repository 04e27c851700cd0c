//! drover's HTTP API.
