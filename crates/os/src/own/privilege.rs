//! Advice that fits the privileges that heaptrace has. Root in a container lacks most, and sudo gives it no more.

use rustix::thread::CapabilitySet;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn held() -> CapabilitySet {
    rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}

/// How to get `capabilities`, which heaptrace was found to lack.
pub fn remedy(capabilities: &str) -> String {
    match is_root() {
        true => format!("give heaptrace's container or service {capabilities}"),
        false => format!("run heaptrace with sudo, or give it {capabilities}"),
    }
}
