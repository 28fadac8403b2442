//! Counts and bytes stay exact when 16 threads race.

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, start};
use heaptrace_tests::{Trace, both_ways, heaptrace, in_guest};

both_ways!(
    each_call_keeps_its_own_size,
    blocks_are_freed_by_other_threads,
    realloc_hands_addresses_around,
    the_first_call_of_a_thread_counts_once,
    the_first_call_of_a_thread_is_logged_once,
);

fn check(attach: Attach, scenario: &str) -> Result<()> {
    attach.check_exact("exact_threads.c", &[scenario, if in_guest() { "300" } else { "3000" }]).map(drop)
}

fn each_call_keeps_its_own_size(attach: Attach) -> Result<()> {
    check(attach, "mix")
}

fn blocks_are_freed_by_other_threads(attach: Attach) -> Result<()> {
    check(attach, "swap")
}

fn realloc_hands_addresses_around(attach: Attach) -> Result<()> {
    check(attach, "storm")
}

fn the_first_call_of_a_thread_counts_once(attach: Attach) -> Result<()> {
    check(attach, "first-calls")
}

fn the_first_call_of_a_thread_is_logged_once(attach: Attach) -> Result<()> {
    let mut target = start("exact_threads.c", &["first-calls"])?;
    let trace = Trace::start(attach.apply(heaptrace()?).args(["log", "-p", &target.pid().to_string()]))?;
    Counts::after_work(&mut target)?;
    let log = trace.stop()?.success()?.stdout;
    let calls = ["+ malloc", "+ calloc", "+ free"].map(|call| log.matches(call).count());
    assert_eq!(calls, [16 + 4, 4, 16], "{log}");
    assert!(!log.contains(" !d") && !log.contains(" !f"), "{log}");
    Ok(())
}
