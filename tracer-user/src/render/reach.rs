//! Merged into `check`.
