//! The answer of `why`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Kind;
use crate::holders::Holdings;
use crate::service::Service;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The first process that was named.
    #[serde(default)]
    pub pid: u32,
    pub kind: Kind,
    pub summary: String,
    pub next_steps: Vec<String>,
    /// Of resident memory, over the whole watch.
    #[serde(default)]
    pub bytes_per_second: f64,
    /// Slower growth than this may have been missed.
    #[serde(default)]
    pub sure_from_bytes_per_second: f64,
    /// Sockets, threads and the like, at the start and at the end.
    #[serde(default)]
    pub counts: BTreeMap<String, [u64; 2]>,
    /// The callers behind each kind that grew, largest first.
    #[serde(default)]
    pub causes: Vec<Cause>,
    #[serde(default)]
    pub service: Service,
    #[serde(flatten)]
    pub holdings: Holdings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: Kind,
    pub bytes: u64,
    /// As a report names it.
    pub caller: String,
    /// The caller first touched the pages. If not, it allocated the blocks.
    pub first_touch: bool,
    /// `bytes` is scaled up from samples.
    #[serde(default)]
    pub is_estimate: bool,
    pub processes: u64,
    /// The frames outward from the caller, as a report names them.
    pub callers: Vec<String>,
}
