//! `--pool-alloc` and `--pool-free` count a pool's buffers, and not the chunks that they come from.

use anyhow::Result;
use heaptrace_tests::counted::{Attach, start};
use heaptrace_tests::{both_ways, run};

const FLAGS: &[&str] = &["--track-free", "--pool-alloc", "pool_get:2", "--pool-free", "pool_put:2"];

both_ways!(buffers_are_counted_and_chunks_are_not, a_pool_switches_stacks, a_call_ends_on_another_thread);

fn check(attach: Attach, scenario: &str) -> Result<()> {
    let mut target = start("pool.c", &[scenario])?;
    let (counts, profile) = attach.watch(&mut target, FLAGS)?;
    target.finish()?.success()?;
    counts.check(&profile)?;
    counts.check_uncounted(&profile)
}

fn buffers_are_counted_and_chunks_are_not(attach: Attach) -> Result<()> {
    check(attach, "plain")
}

fn a_pool_switches_stacks(attach: Attach) -> Result<()> {
    check(attach, "coroutines")
}

fn a_call_ends_on_another_thread(attach: Attach) -> Result<()> {
    check(attach, "migrating")
}

#[test]
fn a_function_that_is_not_there_is_named() -> Result<()> {
    let target = start("pool.c", &["plain"])?;
    let mut command =
        Attach::Best.command(target.pid(), &["--pool-alloc", "pool_get:2", "--pool-free", "put"])?;
    let stderr = run(&mut command)?.exited_with(1)?.stderr;
    assert!(stderr.contains("no function named put;"), "{stderr}");
    Ok(())
}
