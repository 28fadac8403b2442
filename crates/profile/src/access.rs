//! Advice that fits the privileges that heaptrace has.

/// Whether probes can be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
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
