//! Counts and bytes stay exact while threads, children, images and whole targets come and go.

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Attach, Counts, private_libc, program, ready, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Program, Trace, both_ways, heaptrace};

const PROGRAM: &str = "exact_lifetimes.c";

both_ways!(
    the_exit_of_the_target_ends_the_trace_and_keeps_its_blocks,
    a_killed_target_keeps_its_blocks,
    the_main_thread_exits_during_the_trace,
    the_main_thread_exited_before_the_trace,
    exec_ends_the_old_blocks,
    exec_by_another_thread_ends_the_old_blocks,
    a_new_image_is_traced_from_its_start,
    a_failed_exec_ends_nothing,
    children_are_not_counted,
    each_pid_has_its_own_counts_and_a_reused_pid_has_none,
);

fn the_exit_of_the_target_ends_the_trace_and_keeps_its_blocks(attach: Attach) -> Result<()> {
    let mut target = start(PROGRAM, &["exit"])?;
    let trace = attach.trace(&target, &["--track-free"])?;
    let counts = Counts::after_work(&mut target)?;
    let profile = Profile::of(trace.finish()?)?;
    assert_eq!(profile.json["processes"][0]["exited"], true);
    counts.check(&profile)
}

fn a_killed_target_keeps_its_blocks(attach: Attach) -> Result<()> {
    let mut target = start(PROGRAM, &["in-first"])?;
    let trace = attach.trace(&target, &["--track-free"])?;
    let counts = Counts::after_work(&mut target)?;
    drop(target);
    counts.check(&Profile::of(trace.finish()?)?)
}

fn the_main_thread_exits_during_the_trace(attach: Attach) -> Result<()> {
    // With a libc of its own, the other tests' tracers cannot take its breakpoints away meanwhile.
    let directory = private_libc()?;
    let mut target =
        ready(program(PROGRAM).command()?.arg("main-exits").env("LD_LIBRARY_PATH", directory.path()))?;
    let (counts, profile) = attach.watch(&mut target, &["--track-free"])?;
    counts.check(&profile)?;
    counts.check_uncounted(&profile)?;
    target.finish()?.success().map(drop)
}

fn the_main_thread_exited_before_the_trace(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["main-exits-early"]).map(drop)
}

fn exec_ends_the_old_blocks(attach: Attach) -> Result<()> {
    check_exec(attach, "exec", false)
}

fn exec_by_another_thread_ends_the_old_blocks(attach: Attach) -> Result<()> {
    check_exec(attach, "exec-in-thread", false)
}

fn a_new_image_is_traced_from_its_start(attach: Attach) -> Result<()> {
    check_exec(attach, "exec", true)
}

/// Neither image is position-independent, so they have different code at the same addresses.
fn check_exec(attach: Attach, scenario: &str, at_once: bool) -> Result<()> {
    let next = program(PROGRAM).flags(["-no-pie", "-O0"]).named("next").build()?;
    let mut command = program(PROGRAM).flags(["-no-pie"]).command()?;
    let mut target =
        ready(command.args([scenario, if at_once { "1" } else { "0" }]).env("NEXT_IMAGE", &next))?;
    let mut trace = attach.trace(&target, &["--track-free"])?;
    // A link belongs to the main thread, which this `exec` ends. The gap until probes are back is a stated limit.
    let has_gap = scenario == "exec-in-thread" && has_uprobe_links(&trace)?;
    let mut counts = Counts::after_work(&mut target)?.with_live(Some(0));
    if has_gap {
        trace.stderr.wait_for_text("may be missing")?;
    }
    if !at_once {
        target.stdout.wait_for("ready")?;
        target.send("")?;
    }
    counts.sites.extend(Counts::read(&mut target)?.sites);
    let profile = Profile::of(trace.stop()?)?;
    counts.check(&profile)?;
    assert_eq!(profile.notes("may be missing"), has_gap, "{profile}");
    for site in profile.through("second") {
        assert_eq!(site.frames()[0]["module"].as_str(), next.to_str());
        assert!(site.complete, "{profile}");
    }
    Ok(())
}

fn has_uprobe_links(trace: &Trace) -> Result<bool> {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", trace.pid()))?.flatten();
    Ok(descriptors
        .flat_map(|entry| std::fs::read_to_string(entry.path()))
        .any(|info| info.contains("probe_multi")))
}

fn a_failed_exec_ends_nothing(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["failed-exec"]).map(drop)
}

fn children_are_not_counted(attach: Attach) -> Result<()> {
    attach.check_exact(PROGRAM, &["children"]).map(drop)
}

/// The targets have the same addresses, and a third process runs the same program untraced.
fn each_pid_has_its_own_counts_and_a_reused_pid_has_none(attach: Attach) -> Result<()> {
    let path = program(PROGRAM).build()?;
    let spawn = |scenario| ready(std::process::Command::new("setarch").arg("-R").arg(&path).arg(scenario));
    let (mut brief, mut lasting, mut bystander) = (spawn("exit")?, spawn("in-second")?, spawn("in-first")?);
    let mut with_pid = Program::c("with_pid.c").command()?;
    let pids = [brief.pid(), lasting.pid()];
    let mut command = attach.apply(heaptrace()?);
    command.args(["--track-free", "--format", "json", "-p"]).arg(format!("{},{}", pids[0], pids[1]));
    let trace = Trace::start(&mut command)?;

    let brief_counts = Counts::after_work(&mut brief)?;
    brief.finish()?.success()?;
    let mut successor = ready(with_pid.arg(pids[0].to_string()).arg(&path).arg("in-first"))?;
    Counts::after_work(&mut successor)?;
    Counts::after_work(&mut bystander)?;
    let lasting_counts = Counts::after_work(&mut lasting)?;
    lasting.finish()?.success()?;

    let profile = Profile::of(trace.finish()?)?;
    for (pid, counts) in pids.into_iter().zip([&brief_counts, &lasting_counts]) {
        counts
            .check_sites(profile.sites.iter().filter(|site| site.pid == pid))
            .context(format!("{profile}"))?;
    }
    assert_eq!(profile.totals, [brief_counts.totals(), lasting_counts.totals()].into_iter().sum());
    Ok(())
}
