//! From arguments to a plan: one file for each command.

mod arenas;
pub mod capture_args;
pub mod core_file;
mod doctor;
mod objects;
mod progress;
mod report;
pub mod report_args;
mod resident;
mod scan;
mod signals;
mod status_line;
mod trace;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::text::printable;

/// Shows where a running process's native memory is going, without restarting it.
#[derive(Parser)]
#[command(
    name = "heaptrace",
    version,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true
)]
pub struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    trace: trace::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Show what glibc's malloc holds, in a process or a core: is it a leak, or freed memory?
    Arenas(arenas::Args),
    /// List the most frequent words of a core or any file: a leaked class shows by its vtable
    Scan(scan::Args),
    /// Render a saved profile, or what grew since another
    Report(report::Args),
    /// Group the heap blocks of a core or a process by type, and show which nothing points to
    Objects(objects::Args),
    /// Show what works on this machine, and how to fix what does not
    Doctor(doctor::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(status) => status,
        Err(error) => {
            if let Some(usage) = error.downcast_ref::<clap::Error>() {
                usage.exit();
            }
            if is_closed_pipe(&error) {
                say(
                    "heaptrace: the reader closed the pipe before the output ended; use -o FILE to keep it all",
                );
                return ExitCode::SUCCESS;
            }
            say(&format!("heaptrace: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<ExitCode> {
    match cli.command {
        Some(Command::Arenas(args)) => arenas::run(args),
        Some(Command::Objects(args)) => objects::run(args),
        Some(Command::Scan(args)) => scan::run(args),
        Some(Command::Report(args)) => report::run(args),
        Some(Command::Doctor(args)) => doctor::run(args),
        None => trace::run(cli.trace),
    }
}

/// One thread is enough: the collector has its own.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe)
}

/// Writes one line to stderr, with control characters spelled out. A closed stderr is no error.
pub fn say(line: &str) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("{}\n", printable(line)).as_bytes());
}

/// An error that ends the program with status 2.
pub fn usage_error(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
}
