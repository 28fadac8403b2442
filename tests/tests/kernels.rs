//! Tracing goes by what a kernel can do, whatever it calls itself.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, program, ready, start};
use heaptrace_tests::family::Family;
use heaptrace_tests::kernel::{self, Link};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Program, Trace, both_ways, heaptrace_path, in_guest, require_guest, run};

both_ways!(a_false_version_changes_nothing, threads_preempt_each_other_on_one_cpu);

fn with_false_version() -> Result<Command> {
    let mut command = Command::new("setarch");
    command.args([std::env::consts::ARCH, "--uname-2.6"]).arg(heaptrace_path()?);
    Ok(command)
}

fn trace(mut heaptrace: Command, target: &Process, args: &[&str]) -> Result<Trace> {
    heaptrace.args(["--track-free", "--format", "json", "-p", &target.pid().to_string()]);
    Trace::start(heaptrace.args(args))
}

fn a_false_version_changes_nothing(attach: Attach) -> Result<()> {
    let mut target = start("exact_calls.c", &["functions"])?;
    let trace = trace(attach.apply(with_false_version()?), &target, &["--internal-stats"])?;
    assert_eq!(kernel::links(trace.pid()), [attach.link()].into());
    let counts = Counts::after_work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    let said = if attach.link() == Link::Multi { "attached by links" } else { "attached through tracefs" };
    assert!(profile.json["internal"].to_string().contains(said), "{profile}");
    counts.check(&profile)
}

#[test]
fn nor_does_it_lose_children() -> Result<()> {
    let mut target = start("family.c", &["siblings"])?;
    let trace = trace(with_false_version()?, &target, &["--follow-forks"])?;
    Family::after_work(&mut target)?.check(&Profile::of(trace.finish()?)?)
}

#[cfg(target_arch = "x86_64")]
fn doctor_on_return_probes(mut command: Command) -> Result<String> {
    let said = run(command.arg("doctor"))?.stdout;
    Ok(said.lines().filter(|line| line.contains(" return probes ")).collect())
}

/// A filter around heaptrace hides whether the kernel has the system call, unless that is exempt.
#[test]
#[cfg(target_arch = "x86_64")]
fn the_seccomp_hazard_is_tried_for() -> Result<()> {
    // Without privileges `doctor` makes no trial trace.
    let unprivileged = |inner: Command| {
        let mut command = Command::new("setpriv");
        command
            .args(["--bounding-set=-all", "--inh-caps=-all"])
            .arg(inner.get_program())
            .args(inner.get_args());
        command
    };
    let said = doctor_on_return_probes(unprivileged(with_false_version()?))?;
    assert!(said.starts_with("ok"), "{said}");
    let mut filtered = Program::c("with_seccomp.c").command()?;
    filtered.arg("no-probe-calls").arg(heaptrace_path()?);
    let said = doctor_on_return_probes(unprivileged(filtered))?;
    let has_call = kernel::has("__x64_sys_uretprobe");
    assert!(said.starts_with(if has_call { "ok" } else { "warn" }), "{said}");
    Ok(())
}

/// As on Linux 5.15.
#[test]
fn stacks_are_the_same_without_bpf_loop() -> Result<()> {
    let paths = |source, scenario: &[&str], args: &[&str], forced: bool| {
        let (mut target, mut command) = (start(source, scenario)?, heaptrace_tests::heaptrace()?);
        command.envs(forced.then_some(("HEAPTRACE_NO_BPF_LOOP", "1")));
        let trace = trace(command, &target, args)?;
        let entries = kernel::descriptor_fields(trace.pid(), "max_entries:");
        let counts = Counts::after_work(&mut target)?;
        let profile = Profile::of(trace.stop()?)?;
        assert_eq!(profile.totals.bytes, counts.totals().bytes, "{profile}");
        let mut paths: Vec<String> =
            profile.sites.iter().map(|site| format!("{} {:?}", site.complete, site.functions)).collect();
        paths.sort();
        anyhow::Ok((paths, entries.iter().filter(|entries| *entries == "1").count()))
    };
    for (source, scenario, args) in [
        ("exact_calls.c", &["functions"][..], &[][..]),
        ("exact_calls.c", &["functions"], &["--stack-depth", "2"]),
        ("growth.c", &["mmap"], &["--growth"]),
    ] {
        let (forced, usual) = (paths(source, scenario, args, true)?, paths(source, scenario, args, false)?);
        assert_eq!(forced.0, usual.0);
        // The map that stands in for the loop is no longer of one entry.
        assert_eq!(forced.1 + usize::from(kernel::has("bpf_loop")), usual.1);
    }
    Ok(())
}

/// If the probes had a stack for each CPU, these threads would overwrite each other's.
fn threads_preempt_each_other_on_one_cpu(attach: Attach) -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap_or("0");
    let cpu = allowed.trim().split(['-', ',']).next().unwrap_or("0");
    let mut command = Command::new("taskset");
    command.args(["--cpu-list", cpu]).arg(program("exact_threads.c").build()?);
    let mut target = ready(command.args(["mix", if in_guest() { "300" } else { "3000" }]))?;
    let (counts, profile) = attach.watch(&mut target, &["--track-free"])?;
    assert!(profile.sites.iter().all(|site| site.complete), "{profile}");
    counts.check(&profile)
}

/// Otherwise the guests would say nothing about that hazard.
#[test]
#[ignore = "runs in a guest"]
fn a_guest_with_private_bpf_stacks_preempts_its_kernel() -> Result<()> {
    require_guest()?;
    let log = run(&mut Command::new("dmesg"))?.success()?.stdout;
    let mode = log.lines().rfind(|line| line.contains("Dynamic Preempt:"));
    assert!(!kernel::has("priv_stack_ptr") || mode.is_some_and(|line| line.ends_with("full")), "{mode:?}");
    assert_eq!(kernel::has("priv_stack_ptr"), kernel::has("BPF_TRACE_UPROBE_SESSION"));
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn only_one_trace_has_return_probes_through_tracefs() -> Result<()> {
    require_guest()?;
    let targets = [start("exact_calls.c", &["functions"])?, start("exact_calls.c", &["functions"])?];
    let unsafe_trace = |target: &Process| Attach::Tracefs.command(target.pid(), &["--unsafe-probes"]);
    let first = Trace::start(&mut unsafe_trace(&targets[0])?)?;
    let said = run(unsafe_trace(&targets[1])?.arg("--duration=1"))?.exited_with(1)?.stderr;
    assert!(said.contains("another trace has return probes"), "{said}");
    first.stop()?.success()?;
    Trace::start(&mut unsafe_trace(&targets[1])?)?.stop()?.success().map(drop)
}
