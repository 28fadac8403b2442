//! heaptrace's own process: its user, its limits, and its share of the machine.

pub mod available;
pub mod cache;
pub mod clock;
pub mod descriptors;
pub mod oom_score;
pub mod pace;
pub mod privilege;
pub mod scheduling;
pub mod user;
