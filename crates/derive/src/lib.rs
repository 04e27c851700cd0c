//! Derives the schema of drover's job types.
