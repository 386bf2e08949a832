//! Second looks, which only some queues need.

mod ages;
