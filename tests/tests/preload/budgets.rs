//! Leaks are told from what is kept, with no privilege at all.

use anyhow::Result;
use heaptrace_tests::counted::program;
use heaptrace_tests::run;
use heaptrace_tests::user::User;

use super::{PROGRAM, launcher, report};

/// Every block that `keep` makes is lost, and the last one's address has just passed through the library.
#[test]
fn host_only_each_lost_block_of_a_script_passes_the_budget() -> Result<()> {
    let user = User::nobody()?;
    user.install(&program(PROGRAM))?;
    let script = "echo | ./preloaded work; echo | ./preloaded thread-exits";
    let judge = |options: &[&str]| {
        run(launcher(&user, &[&["--check-leaks"], options].concat(), "sh").args(["-c", script]))
    };
    let failed = judge(&["--max-leaked=20k"])?.exited_with(3)?;
    assert!(failed.stderr.contains("keep"), "{}", failed.stderr);
    let profile = report(&user)?;
    let lost = |function| {
        profile.through(function).filter_map(|site| site.json["unreachable_bytes"].as_u64()).sum::<u64>()
    };
    assert_eq!((lost("keep"), lost("at_thread_exit")), (21_000, 20 * 77), "{profile}");

    std::fs::write(user.path("known"), "leak:keep\n")?;
    judge(&["--max-leaked=20k", "--suppress=known"])?.success().map(drop)
}

#[test]
fn host_only_a_program_that_is_not_traced_fails_the_job_until_it_is_allowed() -> Result<()> {
    let user = User::nobody()?;
    user.install(&program(PROGRAM))?;
    let wrapper = user.install(&program("own_malloc.c").flags(["-shared", "-fPIC"]).named("own.so"))?;
    let before_ours = format!("LD_PRELOAD={}:$LD_PRELOAD ./preloaded work; true", wrapper.display());
    let judge = |script: &str, options: &[&str]| {
        run(launcher(&user, &[&["--check-leaks", "--max-leaked=1M"], options].concat(), "sh")
            .args(["-c", script]))
    };
    std::fs::write(user.path("known"), "leak:^preloaded$\nleak:^own.so$\n")?;
    for (script, name) in [("LD_PRELOAD= ./preloaded work; true", "preloaded"), (&before_ours, "own.so")] {
        let said = judge(script, &[])?.exited_with(1)?.stderr;
        assert!(said.contains(&format!("but {name} was not traced")), "{said}");
        judge(script, &["--suppress=known"])?.success()?;
    }
    let said = judge("ulimit -v 8000; ./preloaded work; true", &[])?.exited_with(1)?.stderr;
    assert!(said.contains("for want of address space"), "{said}");
    Ok(())
}
