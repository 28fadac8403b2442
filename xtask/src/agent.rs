//! `cargo xtask agent`: builds the preloaded library that heaptrace embeds, for each architecture.
//!
//! It is linked against an empty libc, so it asks for no symbol's version, and loads on any glibc and on musl.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use heaptrace_tests::workspace;

use crate::cargo::add_target;
use crate::guest::Arch;
use crate::probes::{Args, Toolchain, keep};
use crate::shell::{Run, note};

const LINKER: [&str; 2] = ["-Clinker=rust-lld", "-Clinker-flavor=ld.lld"];

pub fn run(args: Args) -> Result<()> {
    let toolchain = Toolchain::find(&args)?;
    let directory = workspace().join("target/agent");
    for names in Arch::value_variants().iter().map(|arch| arch.names()) {
        if !args.offline {
            add_target(names.rust)?;
        } else if !Path::new(
            &Command::new("rustc").args(["--print=target-libdir", "--target", names.rust]).read()?,
        )
        .exists()
        {
            note(format!("Leaving agent-{}.so alone: Rust has no library for {}", names.own, names.rust));
            continue;
        }
        let libc = empty_libc(&directory.join(names.rust), names.rust)?;
        let mut flags = [LINKER, ["-Ztls-model=initial-exec", "-Cforce-unwind-tables=yes"]].concat();
        // A sanitizer behind the library walks by frame pointers.
        flags.push("-Cforce-frame-pointers=yes");
        let libraries = format!("-Lnative={}", libc.display());
        flags.extend([&libraries, "-Clink-arg=--no-as-needed", "-Clink-arg=-lc", "-Clink-arg=--as-needed"]);
        flags.extend(["-Clink-arg=-Bsymbolic", "-Clink-arg=-znodelete", "-Clink-arg=--hash-style=both"]);
        let agent = |subcommand| {
            let mut command = toolchain.cargo(subcommand, &flags);
            command.args(["--package=heaptrace-agent", "--profile=agent"]);
            command.args(["--target", names.rust, "--target-dir"]).arg(&directory);
            command
        };
        agent("build").run()?;
        let built = directory.join(names.rust).join("agent/libheaptrace_agent.so");
        keep(&built, &format!("agent-{}.so", names.own), &args, "agent")?;
        if args.check {
            agent("clippy").args(["--", "-D", "warnings"]).run()?;
        }
    }
    Ok(())
}

/// Gives the directory of a library that has glibc's name and nothing else. musl answers to that name too.
fn empty_libc(directory: &Path, target: &str) -> Result<PathBuf> {
    let directory = directory.join("libc");
    if directory.join("libc.so").exists() {
        return Ok(directory);
    }
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("empty.rs"), "#![feature(no_core)]\n#![no_core]\n")?;
    for name in ["m", "rt", "pthread", "dl", "util"] {
        fs::write(directory.join(format!("lib{name}.a")), "!<arch>\n")?;
    }
    let mut rustc = Command::new("rustc");
    rustc.current_dir(&directory).env("RUSTC_BOOTSTRAP", "1").args(LINKER);
    rustc.args(["--crate-type=cdylib", "-Clink-arg=--soname=libc.so.6", "-o", "libc.so", "empty.rs"]);
    rustc.args(["--target", target]).run()?;
    Ok(directory)
}
