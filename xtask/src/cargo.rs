//! Runs cargo, and finds what it built.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::workspace;
use serde_json::Value;

use crate::shell::Run;

const AS_JSON: &str = "--message-format=json-render-diagnostics";

/// `cargo SUBCOMMAND`, at the root of the workspace.
pub fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace()).arg(subcommand);
    // Build scripts watch some of the variables that describe xtask, and would run again.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Runs a cargo build that makes one executable, and returns its path.
pub fn executable(build: &mut Command) -> Result<PathBuf> {
    built(build.arg(AS_JSON))
}

/// Finishes a `cargo rustc` for heaptrace with its C library linked in. The flag reaches only the last step, so all else
/// is shared with other builds.
pub fn static_binary(rustc: &mut Command) -> Result<PathBuf> {
    let is_arm = rustc.get_args().any(|it| it.as_encoded_bytes().starts_with(b"armv7-"));
    rustc.args(["--package=heaptrace", "--bin=heaptrace", AS_JSON, "--", "-Ctarget-feature=+crt-static"]);
    if is_arm {
        // In a binary this large GNU ld drops the Thumb bit of glibc's IFUNC resolvers, which then crash at the start.
        let libraries = PathBuf::from(Command::new("rustc").arg("--print=target-libdir").read()?);
        let linkers = libraries.with_file_name("bin/gcc-ld");
        rustc.args(["-Clink-arg=-fuse-ld=lld".into(), format!("-Clink-arg=-B{}", linkers.display())]);
    }
    built(rustc)
}

fn built(build: &mut Command) -> Result<PathBuf> {
    let output = build.read()?;
    let mut messages = output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let path = messages.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.with_context(|| format!("{build:?} built no executable"))
}

/// The name and directory of each of our crates that the heaptrace binary is linked from.
pub fn product_crates() -> Result<Vec<(String, PathBuf)>> {
    let mut crates =
        ["heaptrace", "heaptrace-common"].map(|name| (name.into(), workspace().join(name))).to_vec();
    for entry in std::fs::read_dir(workspace().join("crates"))? {
        let entry = entry?;
        crates.push((format!("heaptrace-{}", entry.file_name().display()), entry.path()));
    }
    Ok(crates)
}

/// Changes the release profile for those crates alone.
pub fn set_for_product(command: &mut Command, settings: &[&str]) -> Result<()> {
    for (name, _) in product_crates()? {
        for setting in settings {
            command.arg("--config").arg(format!("profile.release.package.{name}.{setting}"));
        }
    }
    Ok(())
}

/// Builds heaptrace as it is shipped. `$HEAPTRACE_BIN` names a binary to use in its place.
pub fn release_binary() -> Result<PathBuf> {
    match std::env::var_os("HEAPTRACE_BIN") {
        Some(path) => Ok(workspace().join(path)),
        None => static_binary(cargo("rustc").arg("--release")),
    }
}

/// Installs the standard library for another architecture, unless it is there.
pub fn add_target(target: &str) -> Result<()> {
    let libraries = Command::new("rustc").args(["--print=target-libdir", "--target", target]).read()?;
    if PathBuf::from(libraries).exists() {
        return Ok(());
    }
    Command::new("rustup").args(["target", "add", target]).run()
}
