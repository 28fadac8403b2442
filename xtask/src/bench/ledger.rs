//! The collector's bookkeeping, on replayed events.

use std::process::Command;

use anyhow::Result;

use super::{Bench, row, verdict};
use crate::cargo::{cargo, executable};
use crate::shell::Run;

pub fn run(bench: &Bench) -> Result<()> {
    let replay =
        executable(cargo("build").args(["--release", "--package=heaptrace-trace", "--example=replay"]))?;
    let sizes = [10_000, 1_000_000, 10_000_000];
    let events = bench.size(20_000_000, 2_000_000);
    let times = bench.compare(&sizes, |&blocks| {
        Ok(Command::new(&replay).args([blocks, events].map(|number| number.to_string())).read()?.parse()?)
    })?;
    for (blocks, time) in sizes.iter().zip(&times) {
        row(&format!("ns per event with {blocks} live blocks"), time);
    }
    let rate = 1000.0 / times[1].median();
    verdict("million events a second, 1 million live", format!("{rate:.1}"), "at least 5", rate >= 5.0);
    let ratio = times[2].median() / times[1].median();
    verdict("time with 10 million live over 1 million", format!("{ratio:.2}"), "at most 1.5", ratio <= 1.5);
    Ok(())
}
