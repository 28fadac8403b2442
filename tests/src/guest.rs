//! Tests in a guest, which has no compiler: it asks the host through a shared directory.
//!
//! The guest writes `ID.request`. The host compiles, copies the result to `ID.program`, and writes
//! `ID.reply`: the result's path or the error. The guest installs the program under that same path,
//! so that a later request can name it as a library to link.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::program::create_once;
use crate::{Program, Toolchain, copy_executable, wait_until};

/// Set only in a guest, to the directory for requests.
pub const REQUESTS_VARIABLE: &str = "HEAPTRACE_GUEST_REQUESTS";

/// Whether this process runs under `cargo xtask guest`.
pub fn in_guest() -> bool {
    std::env::var_os(REQUESTS_VARIABLE).is_some()
}

/// Keeps a test that touches the whole machine off the host.
pub fn require_guest() -> Result<()> {
    ensure!(in_guest(), "this test affects every process of a machine: run it with `cargo xtask guest test`");
    Ok(())
}

pub(crate) fn build_on_host(program: &Program) -> Result<PathBuf> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let directory = PathBuf::from(std::env::var_os(REQUESTS_VARIABLE).context("not in a guest")?);
    let id = directory.join(format!("{}-{}", std::process::id(), SERIAL.fetch_add(1, Ordering::Relaxed)));
    publish(&id.with_extension("request"), &program.to_json().to_string())?;
    let reply = wait_until("the host's compiler", || Ok(fs::read(id.with_extension("reply")).ok()))?;
    fs::remove_file(id.with_extension("reply"))?;
    let (built, text): (bool, String) = serde_json::from_slice(&reply)?;
    ensure!(built, "{text}");
    let path = PathBuf::from(text);
    create_once(&path, || copy_executable(&id.with_extension("program"), &path))?;
    Ok(path)
}

/// The host's side: answers the requests that are waiting in `directory`.
pub fn answer_requests(directory: &Path, toolchain: Toolchain) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let request = entry?.path();
        if request.extension().is_none_or(|extension| extension != "request") {
            continue;
        }
        let built = Program::from_json(&fs::read(&request)?).and_then(|program| {
            let path = program.build_with(toolchain)?;
            fs::copy(&path, request.with_extension("program"))?;
            Ok(path)
        });
        fs::remove_file(&request)?;
        let reply = match built {
            Ok(path) => json!([true, path.to_string_lossy()]),
            Err(error) => json!([false, format!("{error:#}")]),
        };
        publish(&request.with_extension("reply"), &reply.to_string())?;
    }
    Ok(())
}

/// Makes a file appear whole.
fn publish(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, text)?;
    fs::rename(&partial, path).with_context(|| format!("cannot write {}", path.display()))
}
