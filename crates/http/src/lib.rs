//! The HTTP client that drover uses for other programs.
