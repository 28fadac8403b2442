//! `cargo xtask builds`: runs the tests that need Kotlin, PyInstaller or pyarrow, which are too large for CI.

use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::Run;
use crate::{cache, test};

const FROM_PYPI: [&str; 2] = ["pyinstaller==6.22.3", "pyarrow==27.0.0"];

pub fn run() -> Result<()> {
    let directory = cache::once("build-tools", FROM_PYPI.join(" "), |directory| {
        let python = directory.join("python");
        Command::new("/usr/bin/python3")
            .args(["-m", "venv"])
            .arg(&python)
            .run()
            .context("it needs python3-venv")?;
        Command::new(python.join("bin/pip")).args(["install", "--quiet"]).args(FROM_PYPI).run()?;
        let mut create = Command::new("micromamba");
        create.args([
            "create",
            "--quiet",
            "--yes",
            "--channel=conda-forge",
            "--no-deps",
            "kotlin",
            "--prefix",
        ]);
        create.arg(directory.join("kotlin")).run().context("conda-forge's builds need micromamba on the PATH")
    })?;
    let tools = directory.display().to_string();
    test::end_to_end(&["host_only_builds".into()], &["--ignored".into()], &[("HEAPTRACE_TEST_TOOLS", &tools)])
}
