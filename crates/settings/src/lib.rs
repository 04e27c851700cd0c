//! Reads a drover agent's settings.
