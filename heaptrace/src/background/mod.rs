//! Traces that outlive the command that started them.
//!
//! Each has a daemon of its own, behind a socket in the state [`Directory`]. The daemon greets a
//! connection with its version. It then carries one [`Request`] and its [`Reply`], each as a line of JSON.
//! The daemon opens no file for a client. It outlives an upgrade, and a client asks nothing of another version.

mod client;
mod daemon;
mod detach;
mod directory;

pub use client::Connection;
pub use daemon::Daemon;
pub use detach::{Side, Starting, detach};
pub use directory::{Directory, Identity};
use heaptrace_profile::{Profile, Totals};
use heaptrace_report::ReportOptions;
use serde::{Deserialize, Serialize};

const GREETING: &[u8] = concat!(env!("CARGO_PKG_VERSION"), "\n").as_bytes();

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    /// Carries the capture options, if any were given. They must be those of the trace.
    On(Option<serde_json::Value>),
    Off,
    Reset,
    /// The client answers the report with an empty line once it has written it.
    Dump(ReportOptions),
    Stop,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done(Box<Summary>),
    /// Already ranked and cut.
    Report(#[serde(serialize_with = "heaptrace_report::json::serialize")] Box<Profile>),
    Refused(String),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    On,
    Off,
    /// The target is gone.
    Exited,
    /// The trace ended while the target ran.
    Ended,
}

/// What `status` shows.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub pid: u32,
    pub name: String,
    pub state: State,
    pub daemon_pid: u32,
    pub owner_uid: u32,
    /// The `Tracing` line.
    pub description: String,
    pub options: serde_json::Value,
    /// Where `--listen` serves.
    pub listen: Option<std::net::SocketAddr>,
    pub duration_ms: u64,
    pub estimated: bool,
    pub totals: Totals,
    pub lost_events: u64,
    pub overhead_percent: f64,
    pub notes: Vec<String>,
}
