//! The flags that several commands share, and their way to checked values.

pub mod capture;
pub mod core_file;
pub mod output_name;
pub mod pids;
pub mod report;
pub mod target;

use heaptrace_report::Format;

/// The formats of a command whose output is no profile.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum TextOrJson {
    Text,
    Json,
}

impl TextOrJson {
    /// The one that the name of the output asks for.
    pub fn of_file(path: Option<&std::path::Path>) -> Self {
        if path.and_then(Format::of_file) == Some(Format::Json) { Self::Json } else { Self::Text }
    }
}

/// An error that ends the program with status 2.
pub fn usage_error(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
}

/// Returns such an error if the condition holds.
macro_rules! refuse_if {
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!(!$condition, $crate::args::usage_error(format!($($message)+)))
    };
}
pub(crate) use refuse_if;
