//! The asynchronous runtime.

use anyhow::Result;

/// Runs a command's work. One thread is enough: the collector has its own.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A task may be stuck on its reader, or still be reading symbols.
    runtime.shutdown_background();
    outcome
}
