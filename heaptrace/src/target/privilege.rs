//! Advice that fits the privileges that heaptrace has. Root in a container lacks most, and sudo gives it no more.

use rustix::thread::CapabilitySet;

/// Whether probes can be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Granted,
    BySudo,
    /// With the cause and the remedy.
    Denied(String),
}

impl Access {
    /// A next step that is a trace with these arguments, or else why there can be none.
    pub fn step(&self, purpose: &str, arguments: &str) -> String {
        match self {
            Self::Granted => format!("{purpose}: heaptrace {arguments}"),
            Self::BySudo => format!("{purpose}: sudo heaptrace {arguments}"),
            Self::Denied(reason) => format!("A trace would tell more, but {reason}."),
        }
    }
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub(crate) fn held() -> CapabilitySet {
    rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// How to get `capabilities`, which heaptrace was found to lack.
pub(crate) fn remedy(capabilities: &str) -> String {
    match is_root() {
        true => format!("give heaptrace's container or service {capabilities}"),
        false => format!("run heaptrace with sudo, or give it {capabilities}"),
    }
}
