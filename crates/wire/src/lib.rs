//! Typed requests and answers of drover's HTTP API.
