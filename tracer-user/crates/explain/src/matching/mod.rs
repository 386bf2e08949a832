//! The second layer: finds the rule that a message fits, and the facts that it holds.
//!
//! Matching is given its rules, and knows no family of messages.

mod anchors;
mod format;
mod matcher;
pub mod rule;
mod tone;
mod wrap;

pub use format::Format;
pub use matcher::{Found, Matcher, anchor_words};
pub use tone::{COMPLAINT, is_chatter};
pub use wrap::Unwrapper;
