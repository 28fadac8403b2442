//! The limit on open files: a crowd of threads stays within it, and running into it is named.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, start};
use heaptrace_tests::family::Family;
use heaptrace_tests::kernel::Link;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, both_ways, heaptrace_path, in_guest};

both_ways!(host_only_at_any_limit_a_trace_is_exact_or_names_the_limit);

/// heaptrace cannot raise the limit, as in a container.
fn limited(limit: u32, target: &Process) -> Result<Command> {
    let mut command = Command::new("prlimit");
    command.arg(format!("--nofile={limit}")).args(["setpriv", "--bounding-set=-sys_resource"]);
    command.arg(heaptrace_path()?).args([
        "--track-free",
        "--format",
        "json",
        "-p",
        &target.pid().to_string(),
    ]);
    Ok(command)
}

#[test]
fn children_are_followed_from_more_threads_than_there_are_descriptors() -> Result<()> {
    let (threads, limit) = if in_guest() { ("300", 256) } else { ("5000", 1024) };
    let mut target = start("family.c", &["many-threads", threads])?;
    let trace = Trace::start(limited(limit, &target)?.arg("--follow-forks"))?;
    let family = Family::after_work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    assert_eq!(family.0.len(), 12);
    family.check(&profile)?;
    assert_eq!(patched_libc_offsets(target.pid())?, [0; 0]);
    Ok(())
}

fn host_only_at_any_limit_a_trace_is_exact_or_names_the_limit(attach: Attach) -> Result<()> {
    let mut target = start("exact_calls.c", &["functions"])?;
    // Through tracefs a try takes seconds once it has a few probes to take out.
    let step = |limit: &u32| Some(if attach.link() == Link::Tracefs { limit * 3 / 2 } else { limit + 1 });
    for limit in std::iter::successors(Some(5), step).take_while(|limit| *limit < 1000) {
        let mut heaptrace = Process::spawn(&mut attach.apply(limited(limit, &target)?))?;
        if heaptrace.stderr.wait_for("Tracing").is_ok() {
            let counts = Counts::after_work(&mut target)?;
            target.finish()?.success()?;
            return counts.check(&Profile::of(heaptrace.finish()?)?);
        }
        let said = heaptrace.finish()?.exited_with(1)?.stderr;
        let cause =
            format!("ran out of file descriptors at its limit of {limit}; raise that with `ulimit -n`");
        assert!(said.contains(&cause) && said.lines().count() == 1, "{limit}: {said}");
    }
    panic!("no limit was enough");
}
