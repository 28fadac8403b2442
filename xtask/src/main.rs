//! Development tasks: `cargo xtask --help`.

mod agent;
mod bench;
mod builds;
mod cache;
mod cargo;
mod debian;
mod demo;
mod glibc;
mod guest;
mod imports;
mod package;
mod probes;
mod runtimes;
mod setup;
mod shell;
mod test;
mod unit;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Build heaptrace, and trace a bundled program that leaks
    Demo,
    /// Install the Debian packages that a job needs
    Setup(setup::Args),
    /// Install what tests need, then run the unit tests and the end-to-end tests
    Test(test::Args),
    /// Run only the unit tests, of every crate
    Unit(unit::Args),
    /// Fetch and cross-compile beforehand what `guest ci`, `glibc` and `runtimes` need
    Prepare,
    /// Run tests or a command in qemu, on other kernels and architectures
    #[command(subcommand)]
    Guest(guest::Task),
    /// Start and kill overlapping traces at random, for long, in guests
    Soak(guest::soak::Args),
    /// Check the arena statistics and the tracer against other releases of glibc
    Glibc(glibc::Args),
    /// Check runtimes' frames on other versions of Python, Java, Node.js and Go
    Runtimes(runtimes::Args),
    /// Check the frames of programs that use Kotlin, PyInstaller and pyarrow
    Builds,
    /// Build the BPF objects that heaptrace embeds
    Probes(probes::Args),
    /// Build the preloaded library that heaptrace embeds
    Agent(probes::Args),
    /// Check that no modules of a crate import each other
    Imports,
    /// Build the Debian package
    Package(package::Args),
    /// Run benchmarks
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo => demo::run(),
        Task::Setup(args) => setup::run(args),
        Task::Guest(task) => guest::run(task),
        Task::Soak(args) => guest::soak::run(args),
        Task::Test(args) => test::run(args),
        Task::Unit(args) => unit::run(&args),
        Task::Prepare => guest::prepare().and_then(|()| glibc::prepare()).and_then(|()| runtimes::prepare()),
        Task::Glibc(args) => glibc::run(args),
        Task::Runtimes(args) => runtimes::run(args),
        Task::Builds => builds::run(),
        Task::Probes(args) => probes::run(args),
        Task::Agent(args) => agent::run(args),
        Task::Imports => imports::run(),
        Task::Package(args) => package::run(args),
        Task::Bench(args) => bench::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            shell::note(format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
