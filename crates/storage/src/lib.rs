//! Volumes, archives and safe access to the directories that tasks write to.
