//! `--all`, `--cgroup`, `--comm`, and `why` with no target. They can reach any process, so they run only in a guest.

use std::fs;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use heaptrace_tests::container::Container;
use heaptrace_tests::counted::{Counts, armed_gates, patched_libc_offsets, program, ready, start};
use heaptrace_tests::family::Family;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, heaptrace, require_guest, run, wait_until};

use crate::services::Service;

const PROGRAM: &str = "family.c";
const EXACT: &[&str] = &["--track-free", "--sample-bytes", "0", "--max-overhead", "0", "--format", "json"];

/// One test at a time has the machine.
fn whole_machine() -> Result<MutexGuard<'static, ()>> {
    static MACHINE: Mutex<()> = Mutex::new(());
    require_guest()?;
    Ok(MACHINE.lock().unwrap_or_else(PoisonError::into_inner))
}

fn trace(scope: &[&str]) -> Result<Trace> {
    Trace::start(heaptrace()?.args(scope).args(EXACT))
}

/// Has a process of the `leaker` scenario leak, and reads its counts.
fn leak(leaker: &mut Process) -> Result<Counts> {
    leaker.send("")?;
    leaker.stdout.wait_for("pid")?;
    Counts::read(leaker)
}

/// Waits until a process that no traced one has forked has all the breakpoints of one that is traced.
fn await_probes(pid: u32, traced: u32) -> Result<()> {
    let expected = patched_libc_offsets(traced)?;
    assert!(!expected.is_empty());
    wait_until(
        "the later process to be probed",
        || Ok((patched_libc_offsets(pid)? == expected).then_some(())),
    )
}

fn check_process(counts: &Counts, pid: u32, profile: &Profile) -> Result<()> {
    Family([(pid, counts.clone())].into()).check(profile)
}

fn listed_pids(profile: &Profile) -> Vec<u64> {
    let processes = profile.json["processes"].as_array().into_iter().flatten();
    processes.filter_map(|process| process["pid"].as_u64()).collect()
}

#[test]
#[ignore = "runs in a guest"]
fn one_leaker_is_found_among_200_that_come_and_go() -> Result<()> {
    let _machine = whole_machine()?;
    let mut crowd = start(PROGRAM, &["crowd", "200"])?;
    let trace = trace(&["--all"])?;
    let own_pid = trace.pid();
    let mut leaker = start(PROGRAM, &["leaker"])?;
    let leaked = leak(&mut leaker)?;
    let mut family = Family::after_work(&mut crowd)?;
    let profile = Profile::of(trace.stop()?)?;

    assert_eq!(family.0.len(), 200);
    // What a process held has come back with its exit.
    family.0.values_mut().for_each(|counts| *counts = counts.clone().with_live(Some(0)));
    family.check(&profile)?;
    let own_sites = profile.through("main").filter(|site| site.pid == leaker.pid());
    leaked.check_sites(own_sites).with_context(|| profile.to_string())?;
    assert_eq!((listed_pids(&profile)[0], profile.sites[0].pid), (leaker.pid().into(), leaker.pid()));
    assert!(!listed_pids(&profile).contains(&own_pid.into()), "{profile}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn each_containers_libc_is_covered() -> Result<()> {
    let _machine = whole_machine()?;
    let path = program(PROGRAM).build()?;
    let mut earlier = Container::start(&path, &["leaker"])?;
    let mut trace = trace(&["--comm", "server"])?;
    let mut later = Container::start(&path, &["leaker"])?;
    trace.stderr.wait_for_text("Now tracing glibc in /lib/libc.so.6")?;
    let counts = [leak(&mut earlier.process)?, leak(&mut later.process)?];
    let profile = Profile::of(trace.stop()?)?;
    check_process(&counts[0], earlier.host_pid, &profile)?;
    check_process(&counts[1], later.host_pid, &profile)?;
    assert_eq!(listed_pids(&profile).len(), 2, "{profile}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn a_name_selects_processes_of_now_and_later() -> Result<()> {
    let _machine = whole_machine()?;
    let name = "longer-than-the-kernel-keeps";
    let named = || ready(program(PROGRAM).named(name).command()?.arg("leaker"));
    let (mut earlier, mut other) = (named()?, start(PROGRAM, &["leaker"])?);
    let trace = trace(&["--comm", name])?;
    let mut later = named()?;
    await_probes(later.pid(), earlier.pid())?;
    // A static heaptrace has no libc that could be probed.
    let is_dynamic = fs::read_to_string(format!("/proc/{}/maps", trace.pid()))?.contains("/libc.so");
    for pid in [other.pid()].into_iter().chain(is_dynamic.then(|| trace.pid())) {
        assert_eq!(patched_libc_offsets(pid)?, [0; 0]);
    }
    let counts = [leak(&mut earlier)?, leak(&mut later)?, leak(&mut other)?];
    let profile = Profile::of(trace.stop()?)?;
    check_process(&counts[0], earlier.pid(), &profile)?;
    check_process(&counts[1], later.pid(), &profile)?;
    assert_eq!(listed_pids(&profile).len(), 2, "{profile}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn a_cgroup_selects_its_processes_and_those_below() -> Result<()> {
    let _machine = whole_machine()?;
    fs::create_dir_all("/sys/fs/cgroup/service/worker")?;
    let join = |group: &str| -> Result<Process> {
        let process = start(PROGRAM, &["leaker"])?;
        fs::write(format!("/sys/fs/cgroup/{group}/cgroup.procs"), process.pid().to_string())?;
        Ok(process)
    };
    let (mut earlier, mut other) = (join("service")?, join("")?);
    let trace = trace(&["--cgroup", "/service"])?;
    let mut later = join("service/worker")?;
    await_probes(later.pid(), earlier.pid())?;
    assert_eq!(patched_libc_offsets(other.pid())?, [0; 0]);
    let counts = [leak(&mut earlier)?, leak(&mut later)?, leak(&mut other)?];
    let profile = Profile::of(trace.stop()?)?;
    check_process(&counts[0], earlier.pid(), &profile)?;
    check_process(&counts[1], later.pid(), &profile)?;
    assert_eq!(listed_pids(&profile).len(), 2, "{profile}");
    Ok(())
}

/// Its parent and its sibling keep them, and so does a child that comes later.
#[test]
#[ignore = "runs in a guest"]
fn a_child_that_runs_another_program_loses_the_probes() -> Result<()> {
    let _machine = whole_machine()?;
    let mut parent = ready(
        program(PROGRAM)
            .named("parent")
            .command()?
            .arg("hands-over")
            .env("NEXT_IMAGE", program(PROGRAM).build()?),
    )?;
    let trace = trace(&["--comm", "parent"])?;
    let probed = patched_libc_offsets(parent.pid())?;
    parent.send("")?;
    let mut next_pid = |word: &str| anyhow::Ok(parent.stdout.wait_for(word)?[word.len()..].parse::<u32>()?);
    let (worker, other) = (next_pid("worker ")?, next_pid("other ")?);
    wait_until("the other program's breakpoints to go", || {
        Ok(patched_libc_offsets(other)?.is_empty().then_some(()))
    })?;
    assert!(!probed.is_empty() && patched_libc_offsets(worker)? == probed);
    let mut family = Family::after_work(&mut parent)?;
    parent.wait()?;
    family.0.values_mut().for_each(|counts| *counts = counts.clone().with_live(Some(0)));
    let profile = Profile::of(trace.stop()?)?;
    assert_eq!(family.0.len(), 3);
    assert!(!profile.notes("selected process"), "{profile}");
    family.check(&profile)
}

#[test]
#[ignore = "runs in a guest"]
fn processes_that_are_probed_late_or_never_are_counted() -> Result<()> {
    let _machine = whole_machine()?;
    let brief = program(PROGRAM).named("brief");
    brief.build()?;
    let mut trace = trace(&["--comm", "brief"])?;
    trace.suspend()?;
    for _ in 0..3 {
        run(brief.command()?.arg("new-image"))?.success()?;
    }
    let mut lasting = ready(brief.command()?.arg("leaker"))?;
    trace.signal(libc::SIGCONT)?;
    trace.stderr.wait_for_text("Now tracing glibc")?;
    let counts = leak(&mut lasting)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.notes("3 selected processes ran too briefly"), "{profile}");
    assert!(profile.notes("A selected process was probed only after"), "{profile}");
    check_process(&counts, lasting.pid(), &profile)
}

#[test]
#[ignore = "runs in a guest"]
fn a_whole_host_gets_no_return_probe_even_on_request() -> Result<()> {
    let _machine = whole_machine()?;
    let profile = Profile::of(trace(&["--all", "--unsafe-probes", "--internal-stats"])?.stop()?)?;
    let probes = profile.json["internal"]["probes"].to_string();
    assert!(probes.contains("malloc") && !probes.contains("return probe"), "{probes}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn by_default_it_samples_limits_its_cost_and_says_so() -> Result<()> {
    let _machine = whole_machine()?;
    let mut leaker = start(PROGRAM, &["leaker"])?;
    let trace = Trace::start(heaptrace()?.args(["--all", "--track-free"]))?;
    leak(&mut leaker)?;
    // Any process may get a sample, and this one is sure to.
    drop(std::hint::black_box(Vec::<u8>::with_capacity(32 << 20)));
    let finished = trace.stop()?.success()?;
    for words in ["sampling once per 512", "overhead limit of", "slows every process"] {
        assert!(finished.stderr.contains(words), "{}", finished.stderr);
    }
    let report = finished.stdout;
    let (answer, process) =
        (report.lines().nth(1).unwrap_or_default(), format!("family (pid {})", leaker.pid()));
    assert!(answer.contains("family.c") && answer.contains(&process) && report.contains('~'), "{report}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn heaptrace_does_not_trace_itself_even_by_name() -> Result<()> {
    let _machine = whole_machine()?;
    let trace = trace(&["--comm", "heaptrace"])?;
    // Each new process makes the collector allocate.
    Process::spawn(&mut Command::new("true"))?.finish()?;
    let profile = Profile::of(trace.stop()?)?;
    assert_eq!(profile.totals.count, 0, "{profile}");
    Ok(())
}

/// The first round fills the list of processes that have exited.
#[test]
#[ignore = "runs in a guest"]
fn memory_is_bounded_and_totals_exact_as_processes_come_and_go() -> Result<()> {
    const ROUND: u64 = 1100;
    let _machine = whole_machine()?;
    // Otherwise the kernel adds 2 MiB to a heap whenever it likes.
    fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "madvise")?;
    let mut parent = start(PROGRAM, &["churn", &ROUND.to_string()])?;
    let trace = trace(&["--comm", "family"])?;
    let descriptors = || anyhow::Ok(fs::read_dir(format!("/proc/{}/fd", trace.pid()))?.count());
    let mut sizes = Vec::new();
    for _ in 0..3 {
        parent.send("")?;
        parent.stdout.wait_for("end")?;
        sizes.push((trace.memory("RssAnon")?, descriptors()?));
    }
    // Before Linux 6.12 a child takes a descriptor for each probe, until heaptrace has heard of its exit.
    wait_until("the last child's descriptors to close", || {
        Ok((descriptors()? < sizes[0].1 + 20).then_some(()))
    })
    .with_context(|| format!("{sizes:?}"))?;
    let profile = Profile::of(trace.stop()?)?;
    assert_eq!((profile.totals.count, profile.totals.bytes), (3 * ROUND, 3 * ROUND * 4321), "{profile}");
    assert_eq!(listed_pids(&profile).len(), 1001);
    assert!(profile.notes("2,300 lightest processes"), "{profile}");
    assert!(sizes[2].0 < sizes[0].0 + (1 << 20), "{sizes:?}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn fast_patches_only_the_selected() -> Result<()> {
    let _machine = whole_machine()?;
    fs::create_dir_all("/sys/fs/cgroup/patched")?;
    let join =
        |process: &Process| fs::write("/sys/fs/cgroup/patched/cgroup.procs", process.pid().to_string());
    let is_patched = |process: &Process| anyhow::Ok(!patched_libc_offsets(process.pid())?.is_empty());
    for scope in [["--comm", "selected"], ["--cgroup", "/patched"]] {
        let selected = || ready(program(PROGRAM).named("selected").command()?.arg("leaker"));
        let (mut earlier, mut other) = (selected()?, start(PROGRAM, &["leaker"])?);
        join(&earlier)?;
        let trace = trace(&[scope[0], scope[1], "--fast"])?;
        let mut later = selected()?;
        join(&later)?;
        wait_until("the later process to be traced", || Ok((armed_gates(later.pid())? == 1).then_some(())))?;
        assert!(!is_patched(&other)?);
        let counts = [leak(&mut earlier)?, leak(&mut later)?, leak(&mut other)?];
        let profile = Profile::of(trace.stop()?)?;
        check_process(&counts[0], earlier.pid(), &profile)?;
        check_process(&counts[1], later.pid(), &profile)?;
        assert_eq!(listed_pids(&profile).len(), 2, "{profile}");
        assert!(!is_patched(&earlier)? && !is_patched(&later)?);
    }
    Ok(())
}

/// The list has every service of the machine, so no other test's process may grow meanwhile.
#[test]
#[ignore = "runs in a guest"]
fn why_with_no_target_names_the_service_to_examine() -> Result<()> {
    let _machine = whole_machine()?;
    let (mut large, mut growing) =
        (Service::start("large.service", &["memfd"])?, Service::start("growing.service", &["heap"])?);
    large.grow()?;
    let list = Trace::start(heaptrace()?.args(["why", "--duration=1h"]))?;
    growing.grow()?;
    let list = list.stop()?.success()?.stdout;
    assert!(
        list.lines().nth(1).is_some_and(
            |it| it.starts_with("Examine growing.service") && it.ends_with("why --unit growing.service")
        ),
        "{list}"
    );
    large.group.limit(large.group.current()? + (2 << 20))?;
    let list = run(heaptrace()?.args(["why", "--duration=0.1", "--format=json"]))?.success()?.json()?;
    assert_eq!(list["services"][0]["target"], "--unit large.service", "{list}");
    Ok(())
}
