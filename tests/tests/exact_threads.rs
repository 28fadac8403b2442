//! Counts and bytes stay exact when 16 threads race.

use anyhow::Result;
use heaptrace_tests::counted::Attach;
use heaptrace_tests::{both_ways, in_guest};

both_ways!(each_call_keeps_its_own_size, blocks_are_freed_by_other_threads, realloc_hands_addresses_around);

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
