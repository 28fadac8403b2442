//! Commands, containers, children, other programs and other traces.

use heaptrace_tests::container::Container;
use heaptrace_tests::counted::armed_gates;

use super::*;

const EVERY_CALL: &[&str] = &["--fast", "--track-free", "--sample-bytes", "0"];

fn launch(command: &[&std::ffi::OsStr], report: &std::path::Path) -> Result<Trace> {
    let mut trace =
        Trace::start(heaptrace()?.args(EVERY_CALL).arg("-o").arg(report).arg("--").args(command))?;
    ensure!(trace.stderr.text().contains("is patched"), "{}", trace.stderr.text());
    trace.stdout.wait_for("ready")?;
    Ok(trace)
}

fn saved(report: &std::path::Path) -> Result<Profile> {
    Profile::from_json(serde_json::from_slice(&fs::read(report)?)?)
}

#[test]
fn a_command_is_patched_before_its_first_call() -> Result<()> {
    let report = tempfile::Builder::new().suffix(".json").tempfile()?.into_temp_path();
    for flags in [&[][..], &["-static"], &["-ljemalloc"]].into_iter().take(if in_guest() { 1 } else { 3 }) {
        let path = program("sampled.c").flags(flags).build()?;
        let mut command = heaptrace()?;
        command
            .args(EVERY_CALL)
            .arg("-o")
            .arg(&report)
            .args(["--", "env"])
            .arg(path)
            .args(["periodic", "100"]);
        let mut trace = Process::spawn(&mut command)?;
        trace.send("")?;
        trace.stdout.wait_for("ready")?;
        let counts = Counts::read(&mut trace)?;
        trace.finish()?.success()?;
        let profile = saved(&report)?;
        counts.check_sites(profile.through("periodic"))?;
        assert!(!profile.notes("patched"), "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_the_gap_after_exec_is_stated() -> Result<()> {
    let report = tempfile::Builder::new().suffix(".json").tempfile()?.into_temp_path();
    let path = program("exact_calls.c").build()?;
    let mut trace = launch(
        &["sh".as_ref(), "-c".as_ref(), r#"sleep 1.2; exec "$0" functions"#.as_ref(), path.as_os_str()],
        &report,
    )?;
    let child: u32 =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", trace.pid()))?.trim().parse()?;
    wait_until("the new program's gate", || Ok((armed_gates(child)? == 1).then_some(())))?;
    let counts = Counts::after_work(&mut trace)?;
    trace.finish()?.success()?;
    let profile = saved(&report)?;
    assert!(profile.notes("patched only after"), "{profile}");
    counts.check_sites(profile.through("main"))
}

#[test]
fn host_only_an_allocator_that_is_loaded_later_gets_a_gate() -> Result<()> {
    let mut command = program("late_allocator.c").command()?;
    command.env("LIBRARY", "libmimalloc.so.2").env("ALLOCATE", "mi_malloc").env("FREE", "mi_free");
    let mut target = ready(command.arg("load"))?;
    let trace = Attach::Gate.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("ready")?;
    wait_until("the second gate", || Ok((armed_gates(target.pid())? == 2).then_some(())))?;
    let counts = Counts::after_work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.notes("patched only after"), "{profile}");
    counts.check_sites(profile.through("in_library"))
}

#[test]
fn host_only_commands_that_exit_at_once_are_counted_and_no_alarm() -> Result<()> {
    let script = "for n in $(seq 300); do /bin/true; done";
    let profile = Profile::of(run(heaptrace()?.args(FAST).args(["--", "sh", "-c", script]))?)?;
    assert!(profile.notes("exited too soon") && !profile.notes("cannot patch"), "{profile}");
    Ok(())
}

#[test]
fn host_only_a_container() -> Result<()> {
    let mut container = Container::start(&program("exact_calls.c").build()?, &["functions"])?;
    let trace =
        Trace::start(&mut Attach::Gate.command(container.host_pid, &["--track-free", "--format", "json"])?)?;
    let counts = Counts::after_work(&mut container.process)?;
    counts.check(&Profile::of(trace.stop()?)?)
}

#[test]
fn host_only_a_child_that_is_not_followed_gets_its_code_back() -> Result<()> {
    let mut target = start("family.c", &["idle-child"])?;
    let trace = Attach::Gate.trace(&target, &["--fast", "--track-free"])?;
    target.send("")?;
    let child: u32 = target.stdout.wait_for("child ")?["child ".len()..].parse()?;
    assert!(is_patched(child)?);
    wait_until("the child's gate to be idle", || Ok((armed_gates(child)? == 0).then_some(())))?;
    assert_eq!(armed_gates(target.pid())?, 1);
    trace.stop()?.success()?;
    assert!(!is_patched(child)? && !is_patched(target.pid())?);
    target.send("")?;
    target.stdout.wait_for("allocated").map(drop)
}

#[test]
fn host_only_a_second_trace_is_refused_and_the_first_stays_right() -> Result<()> {
    for (first, second, reason) in [
        (Attach::Gate, Attach::Gate, "another heaptrace"),
        (Attach::Gate, Attach::Best, "another heaptrace"),
        (Attach::Best, Attach::Gate, "another trace has probes"),
    ] {
        let mut target = start("exact_calls.c", &["functions"])?;
        let trace = first.trace(&target, &["--track-free"])?;
        let refusal = run(&mut second.command(target.pid(), &["--track-free"])?)?.exited_with(1)?.stderr;
        assert!(refusal.contains(reason), "{first:?}, {second:?}: {refusal}");
        let counts = Counts::after_work(&mut target)?;
        counts.check(&Profile::of(trace.stop()?)?)?;
    }
    Ok(())
}

#[test]
fn host_only_any_trace_takes_over_from_one_that_was_killed() -> Result<()> {
    for next in [Attach::Gate, Attach::Best] {
        let mut target = start("exact_calls.c", &["functions"])?;
        let mut killed = Attach::Gate.trace(&target, &["--fast", "--track-free"])?;
        killed.signal(libc::SIGKILL)?;
        killed.wait()?;
        assert!(is_patched(target.pid())?);
        run(heaptrace()?.args(["doctor", "-p", &target.pid().to_string()]))?.success()?;
        let (counts, profile) = next.watch(&mut target, &["--track-free"])?;
        counts.check(&profile)?;
        assert_eq!((is_patched(target.pid())?, gates(target.pid())?), (false, 1));
    }
    Ok(())
}

#[test]
fn host_only_the_background_trace_goes_off_and_on() -> Result<()> {
    let mut target = start("sampled.c", &["periodic", "100"])?;
    let pid = target.pid().to_string();
    let order = |words: &[&str]| run(heaptrace()?.args(words).args(["-p", &pid]))?.success();
    run(Attach::Gate.apply(heaptrace()?).arg("on").args(EVERY_CALL).args(["-p", &pid]))?.success()?;
    order(&["off"])?;
    assert_eq!(armed_gates(target.pid())?, 0);
    order(&["on"])?;
    let counts = Counts::after_work(&mut target)?;
    counts.check(&Profile::of(order(&["dump", "--format", "json"])?)?)?;
    order(&["stop"])?;
    assert!(!is_patched(target.pid())?);
    Ok(())
}

#[test]
fn host_only_the_cost_includes_the_calls_that_are_not_sampled() -> Result<()> {
    let mut target = start("sampled.c", &["periodic", "500000"])?;
    let args = ["--fast", "--sample-bytes", "1G", "--internal-stats"];
    let (counts, profile) = Attach::Best.watch(&mut target, &args)?;
    assert_eq!(profile.json["internal"]["counters"]["gate_calls"], counts.totals().count);
    assert!(profile.json["overhead"]["cpu_ms"].as_f64() > Some(2.0), "{profile}");
    Ok(())
}

#[test]
fn host_only_what_cannot_be_patched_is_refused_untouched() -> Result<()> {
    let target = ready(&mut Program::cxx("replaced_new.cpp").flags(["-O2", "-g", "-DMAPPED"]).command()?)?;
    let refusal =
        run(heaptrace()?.args(["-p", &target.pid().to_string()]).args(FAST))?.exited_with(1)?.stderr;
    assert!(refusal.contains("not a known one") && refusal.contains("--sample-bytes"), "{refusal}");
    assert_eq!((is_patched(target.pid())?, gates(target.pid())?), (false, 0));
    for words in [&["--all"][..], &["-p", "1", "--growth"], &["-p", "1", "--pool-alloc", "get"]] {
        run(heaptrace()?.arg("--fast").args(words))?.exited_with(2)?;
    }
    Ok(())
}
