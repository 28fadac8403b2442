//! Builds the crates in `tests/programs`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{program_source, workspace};

/// What cargo said of a build.
pub struct Built(pub Vec<Value>);

impl Built {
    /// `global_allocator`, with one of its features.
    pub fn global_allocator(feature: &str) -> Result<Self> {
        // Full optimization and debug information would make jemalloc's build several times as long.
        Self::new("global_allocator", feature, &[("CFLAGS", "-O1 -g0")])
    }

    pub fn new(name: &str, feature: &str, variables: &[(&str, &str)]) -> Result<Self> {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(program_source(name)).envs(variables.iter().copied());
        cargo.args(["build", "--release", "--locked", "--message-format=json", "--features", feature]);
        cargo.arg("--target-dir").arg(workspace().join(format!("target/test-programs/{name}-{feature}")));
        let output = cargo.output()?;
        ensure!(output.status.success(), "{cargo:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
        Ok(Self(serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<_, _>>()?))
    }

    /// The message of the build script that made a library.
    pub fn script(&self, library: &str) -> Result<&Value> {
        let made_it = |message: &&Value| message["linked_libs"].to_string().contains(library);
        self.0.iter().find(made_it).with_context(|| format!("no build script made {library}"))
    }

    /// Where that script put its files.
    pub fn directory(&self, library: &str) -> Result<PathBuf> {
        Ok(self.script(library)?["out_dir"].as_str().context("no directory")?.into())
    }
}

/// The program of `tokio_service`, with debug information.
pub fn tokio_service() -> Result<PathBuf> {
    let directory = workspace().join("target/test-programs/crate-tokio");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--locked", "--target-dir"]).arg(&directory);
    ensure!(cargo.current_dir(program_source("tokio_service")).status()?.success(), "{cargo:?} failed");
    Ok(directory.join("debug/tokio_service"))
}
