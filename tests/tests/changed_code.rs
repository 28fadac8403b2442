//! Programs whose allocator's code is moved or rewritten. They live, and no report passes for right.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, private_libc, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Program, both_ways, heaptrace, run};
use tempfile::TempDir;

both_ways!(
    a_program_that_moves_its_allocator_lives,
    a_child_that_is_not_traced_may_move_it,
    what_only_looks_like_a_move_is_not_stopped,
    an_allocator_that_has_moved_is_refused,
    a_hooked_allocator_is_refused_and_left_alone,
    a_probe_that_the_kernel_leaves_out_is_refused,
    a_hook_that_comes_later_is_reported,
);

const MOVES: [&str; 5] = ["swap_in", "swap_under_load", "map_file", "refill", "unmap_first"];

fn linked_in() -> Program {
    program("changed_code.c").flags(["-static"])
}

fn shared(libc: &TempDir, flags: &[&str]) -> Result<Command> {
    let mut command = program("changed_code.c").flags(flags).command()?;
    command.env("LD_LIBRARY_PATH", libc.path());
    Ok(command)
}

fn assert_says_calls_are_missing(profile: &Profile, cause: &str) {
    assert!(profile.notes("Calls are missing") && profile.notes(cause), "{profile}");
}

fn refusal(attach: Attach, program: &Program, change: &str) -> Result<String> {
    let mut target = ready(program.command()?.args([change, "1"]))?;
    let refusal = run(&mut attach.command(target.pid(), &["--track-free"])?)?.exited_with(1)?.stderr;
    Counts::after_work(&mut target)?;
    target.finish()?.success()?;
    assert!(refusal.contains("--growth"), "{refusal}");
    Ok(refusal)
}

fn a_program_that_moves_its_allocator_lives(attach: Attach) -> Result<()> {
    for change in MOVES {
        let mut target = ready(linked_in().command()?.arg(change))?;
        let (_, profile) = attach.watch(&mut target, &["--track-free"])?;
        target.finish()?.success()?;
        assert_says_calls_are_missing(&profile, "has moved the allocator");
    }
    Ok(())
}

#[test]
fn a_launched_program_that_moves_its_allocator_lives() -> Result<()> {
    for change in MOVES {
        let mut command = heaptrace()?;
        command.args(["--track-free", "--"]).arg(linked_in().build()?).args([change, "1"]);
        let report = run(&mut command)?.success()?.stdout;
        assert!(report.contains("has moved the allocator"), "{report}");
    }
    Ok(())
}

/// The guard is the same for each way of attaching, and links are the quicker.
#[test]
fn a_program_that_moves_a_shared_allocator_lives() -> Result<()> {
    let libc = private_libc()?;
    let with_jemalloc = ["swap_under_load", "map_file"].map(|change| (change, &["-l:libjemalloc.so.2"][..]));
    for (change, flags) in MOVES.map(|change| (change, &[][..])).into_iter().chain(with_jemalloc) {
        let mut target = ready(shared(&libc, flags)?.arg(change))?;
        let (_, profile) = Attach::Best.watch(&mut target, &["--track-free"])?;
        target.finish()?.success()?;
        assert_says_calls_are_missing(&profile, "has moved the allocator");
    }
    Ok(())
}

/// It does so before heaptrace can have heard where libc is.
#[test]
fn a_launched_program_that_moves_libc_lives() -> Result<()> {
    let (libc, mut command) = (private_libc()?, heaptrace()?);
    command.env("LD_LIBRARY_PATH", libc.path()).args(["--track-free", "--"]);
    let report =
        run(command.arg(program("changed_code.c").build()?).args(["swap_in", "1"]))?.success()?.stdout;
    assert!(report.contains("has moved the allocator"), "{report}");
    Ok(())
}

fn check_exact(attach: Attach, change: &str) -> Result<()> {
    let libc = private_libc()?;
    let mut target = ready(shared(&libc, &[])?.arg(change))?;
    let (counts, profile) = attach.watch(&mut target, &["--track-free"])?;
    target.finish()?.success()?;
    assert!(!profile.notes("Calls are missing"), "{profile}");
    counts.check(&profile)
}

fn a_child_that_is_not_traced_may_move_it(attach: Attach) -> Result<()> {
    check_exact(attach, "swap_in_child")
}

fn what_only_looks_like_a_move_is_not_stopped(attach: Attach) -> Result<()> {
    check_exact(attach, "look_alike")
}

fn an_allocator_that_has_moved_is_refused(attach: Attach) -> Result<()> {
    for change in MOVES {
        let refusal = refusal(attach, &linked_in(), change)?;
        assert!(refusal.contains("has moved the allocator"), "{refusal}");
    }
    Ok(())
}

fn a_hooked_allocator_is_refused_and_left_alone(attach: Attach) -> Result<()> {
    let refusal = refusal(attach, &program("changed_code.c"), "hook")?;
    assert!(refusal.contains("differs from") && refusal.contains("free+"), "{refusal}");
    Ok(())
}

fn a_probe_that_the_kernel_leaves_out_is_refused(attach: Attach) -> Result<()> {
    let refusal = refusal(attach, &program("changed_code.c"), "make_writable")?;
    assert!(refusal.contains("has not placed"), "{refusal}");
    Ok(())
}

fn a_hook_that_comes_later_is_reported(attach: Attach) -> Result<()> {
    let mut target = ready(program("changed_code.c").command()?.arg("hook"))?;
    let (_, profile) = attach.watch(&mut target, &["--track-free"])?;
    assert_says_calls_are_missing(&profile, "differs from");
    target.finish()?.success().map(drop)
}
