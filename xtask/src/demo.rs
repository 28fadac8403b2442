//! `cargo xtask demo`: builds heaptrace and a leaking server, and attaches the one to the other.

use anyhow::Result;
use heaptrace_tests::{Process, Program, program_source, workspace};

use crate::cargo::release_binary;
use crate::setup::as_root;
use crate::shell::Run;

/// It installs nothing: the C compiler that it needs is the one that Rust links with.
pub fn run() -> Result<()> {
    let heaptrace = release_binary()?;
    // The report then names the source by its path in the repository.
    let paths = [(workspace().join(""), ""), (program_source("").components().collect(), ".")];
    let prefixes = paths.map(|(from, to)| format!("-fdebug-prefix-map={}={to}", from.display()));
    let program =
        Program::c(workspace().join("examples/leaky_server.c")).flags(["-O2", "-g"]).flags(prefixes);
    let server = Process::spawn(&mut program.command()?)?;
    as_root(heaptrace).args(["-p", &server.pid().to_string(), "--track-free", "--duration", "5"]).run()
}
