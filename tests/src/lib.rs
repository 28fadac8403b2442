//! The harness of the end-to-end tests and the benchmarks.
//!
//! ```no_run
//! use heaptrace_tests::{Process, Program, Trace};
//! # fn main() -> anyhow::Result<()> {
//! let mut target = Process::spawn(&mut Program::c("echo.c").flags(["-O2"]).command()?)?;
//! target.stdout.wait_for("ready")?;
//! let trace = Trace::attach(target.pid(), &["--track-free", "--format", "json"])?;
//! target.send("go")?;
//! target.stdout.wait_for("go")?;
//! let profile = trace.stop()?.success()?.json()?;
//! # Ok(())
//! # }
//! ```
//!
//! The same tests run in qemu guests. A test with `host_only` in its name or its module's name is
//! left out there: use that for tests that need gdb, valgrind or a server. A test that must never
//! run on the host is marked `#[ignore = "runs in a guest"]` and starts with [`require_guest`].

mod browser;
pub mod cgroup;
pub mod container;
pub mod cores;
pub mod counted;
pub mod crates;
mod daemon;
pub mod family;
pub mod guest;
pub mod kernel;
mod process;
pub mod profile;
mod program;
mod stream;
mod trace;
pub mod user;
mod wait;

use std::path::Path;

pub use browser::{Browser, Key};
pub use daemon::Daemon;
pub use guest::{in_guest, require_guest};
pub use process::{Finished, Process, run};
pub use program::{Compiler, Program, Toolchain, copy_executable, program_source, runtime};
pub use stream::Stream;
pub use trace::{Trace, heaptrace, heaptrace_path};
pub use wait::{patience, wait_until};

/// The root of the repository. A guest has only its `tests` and `examples` directories.
pub fn workspace() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().unwrap_or(tests)
}
