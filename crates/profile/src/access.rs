//! The privileges that heaptrace has, which decide what a report advises.

/// Whether probes can be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    Granted,
    BySudo,
    /// With the cause and the remedy.
    Denied(String),
}
