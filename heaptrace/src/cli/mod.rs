//! The commands, with a file for each, and their exit statuses.

#[cfg(test)]
mod advice_tests;
mod arenas;
mod background;
mod doctor;
mod help;
mod library;
mod log;
mod manual;
#[cfg(test)]
mod manual_tests;
mod objects;
mod report;
mod scan;
mod top;
mod trace;
mod why;

use std::process::ExitCode;

use anyhow::Result;
use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use heaptrace_report::budget::{Judgement, Outcome};

use crate::args::{output_name, pids, usage_error};
use crate::say;

const OVER_BUDGET: u8 = 3;

/// Says why a Linux process's memory grows, without restarting it.
#[derive(Parser)]
#[command(
    name = "heaptrace",
    version,
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    override_usage = "heaptrace why [OPTIONS] [TARGET]
       heaptrace <COMMAND> [OPTIONS]
       heaptrace [OPTIONS] -p <PID>...        (trace a running process)
       heaptrace [OPTIONS] -- <PROGRAM>...    (start a program, and trace it)",
    after_help = "Examples:
  heaptrace why -p 1234                          start here
  heaptrace -p 1234 --track-free --duration 1m   what it allocated and kept
  heaptrace -p 1234 --duration 10s               who allocates most
  heaptrace -p 1234 --growth                     cheapest, and sees mmap too
  heaptrace -p 1234 --track-free -o heap.html    a flame graph, after Ctrl-C
  heaptrace -p 1234 --track-free --listen 9466   for Prometheus and pprof
  heaptrace --track-free -- ./server --port 80   a command, from its start
  heaptrace --preload --track-free -- ./tests    the same with no root
  heaptrace arenas -p 1234                       a leak, or freed memory?

A trace needs root, unless it has --fast or --preload.
`heaptrace COMMAND --help` has examples for each command."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Quote the program's data, which may be secret: its strings, and the arguments of its command line
    #[arg(long, global = true)]
    show_contents: bool,
    #[command(flatten)]
    trace: trace::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Say why a service's memory is large or growing: the kind, the code and the next step
    Why(Box<why::Args>),
    /// Show in the terminal which code holds the most memory, and how fast that grows
    Top(Box<top::Args>),
    #[command(flatten)]
    Background(background::Command),
    /// Write a line for every allocation and every free, in order
    Log(log::Args),
    /// Show how much of malloc's memory is in use, and how much is freed but kept
    Arenas(arenas::Args),
    /// List the most frequent values in a core file, which can reveal a leaked C++ class
    Scan(scan::Args),
    /// Show a saved profile in any format, or what grew between two profiles
    Report(report::Args),
    /// Name the variables and types that fill the heap of a process or a core file
    Objects(objects::Args),
    /// Print the library to put in LD_PRELOAD, so that a service can be traced with no root
    Library(library::Args),
    /// Show what works on this machine, and how to fix what does not
    Doctor(doctor::Args),
    /// Write the script that completes heaptrace's arguments in a shell
    Completions(manual::CompletionsArgs),
    /// Write the man pages
    #[command(hide = true)]
    ManPages(manual::PagesArgs),
}

impl Command {
    /// Whether its memory grows with its work, so that it could fill a limit that it shares. A daemon has its own watch.
    fn takes_memory(&self) -> bool {
        match self {
            Self::Background(command) => matches!(command, background::Command::Dump(_)),
            _ => !matches!(self, Self::Library(_) | Self::Completions(_) | Self::ManPages(_)),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    heaptrace_os::own::oom_score::raise();
    let cli = parse().unwrap_or_else(|error| error.exit());
    let to_keep_output = match cli.command {
        None
        | Some(
            Command::Why(_)
            | Command::Report(_)
            | Command::Objects(_)
            | Command::Background(background::Command::Dump(_)),
        ) => "use -o FILE",
        _ => "redirect it to a file",
    };
    run(cli).unwrap_or_else(|error| {
        if let Some(usage) = error.downcast_ref::<clap::Error>() {
            usage.exit();
        }
        if is_closed_pipe(&error) {
            say(&format!(
                "heaptrace: the reader closed the pipe before the output ended; {to_keep_output} to keep it all"
            ));
            return ExitCode::SUCCESS;
        }
        say(&format!("heaptrace: {}", explain(&error)));
        ExitCode::FAILURE
    })
}

fn explain(error: &anyhow::Error) -> String {
    heaptrace_os::own::descriptors::shortage(error).unwrap_or(format!("{error:#}"))
}

fn parse() -> Result<Cli, clap::Error> {
    /// Every choice from a list, such as a format, may be written in capitals.
    fn in_any_case(command: clap::Command) -> clap::Command {
        let takes_a_choice =
            |arg: &clap::Arg| !arg.get_possible_values().is_empty() && arg.get_action().takes_values();
        command
            .mut_args(|arg| if takes_a_choice(&arg) { arg.ignore_case(true) } else { arg })
            .mut_subcommands(in_any_case)
    }
    let mut command = in_any_case(help::with_groups(Cli::command()));
    let matches = command.try_get_matches_from_mut(std::env::args_os()).map_err(|mut error| {
        let refused = error.get(ContextKind::InvalidSubcommand).or(error.get(ContextKind::InvalidArg));
        if let Some(remedy) = refused.and_then(|word| pids::lacks_flag(&word.to_string())) {
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![remedy.into()]));
        }
        error
    })?;
    output_name::check(&command, &matches)?;
    Cli::from_arg_matches(&matches)
}

fn run(cli: Cli) -> Result<ExitCode> {
    heaptrace_os::process::launch::reserved_signal::remember();
    if cli.command.as_ref().is_none_or(Command::takes_memory) {
        heaptrace_os::own::available::watch()?;
    }
    if cli.show_contents {
        heaptrace_os::process::contents::show();
    }
    if !matches!(cli.command, Some(Command::Completions(_) | Command::ManPages(_))) {
        heaptrace_binary::debug_files::debuginfod::set_up()
            .map_err(|error| usage_error(format!("{error:#}")))?;
    }
    match cli.command {
        Some(Command::Why(args)) => why::run(*args),
        Some(Command::Top(args)) => top::run(*args),
        Some(Command::Completions(args)) => manual::completions(args),
        Some(Command::ManPages(args)) => manual::pages(args),
        Some(Command::Arenas(args)) => arenas::run(args),
        Some(Command::Background(command)) => background::run(command),
        Some(Command::Log(args)) => log::run(args),
        Some(Command::Objects(args)) => objects::run(args),
        Some(Command::Scan(args)) => scan::run(args),
        Some(Command::Report(args)) => report::run(args),
        Some(Command::Library(_)) => library::run(),
        Some(Command::Doctor(args)) => doctor::run(args),
        None => trace::run(cli.trace),
    }
}

/// Gives the account of the budget, and the exit status. Any other failure comes first, but a reader that left early is none.
fn exit_status(judgement: Judgement, status: Result<ExitCode>) -> Result<ExitCode> {
    judgement.account.iter().for_each(|line| say(line));
    let is_success = status.as_ref().map_or_else(is_closed_pipe, |status| *status == ExitCode::SUCCESS);
    match judgement.outcome {
        Outcome::Over if is_success => Ok(OVER_BUDGET.into()),
        Outcome::Unknown if is_success => Ok(ExitCode::FAILURE),
        _ => status,
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe)
}
