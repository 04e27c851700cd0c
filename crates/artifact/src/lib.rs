//! Fetches and unpacks artifacts.
