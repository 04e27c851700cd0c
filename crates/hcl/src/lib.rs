//! HCL text to values, with spans.
