//! `--fast` where no probe can load, so that a copy of the library records in the process.

use std::process::Command;
use std::time::Duration;

use heaptrace_tests::container::Container;
use heaptrace_tests::family::Family;
use heaptrace_tests::user::{NOBODY, User};
use heaptrace_tests::{heaptrace_path, program_source};

use super::unharmed::{check_alive, check_end, dies_at, start_patched};
use super::*;

const EVERY_CALL: &[&str] = &["--fast", "--sample-bytes", "0", "--track-free", "--format", "json"];

fn filtered(filter: &str, program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
    let mut command = Program::c("with_seccomp.c").command()?;
    command.arg(filter).arg(program);
    Ok(command)
}

fn check_exact(heaptrace: &mut Command, pid: u32, target: &mut Process) -> Result<()> {
    let trace = Trace::start(heaptrace.args(["-p", &pid.to_string()]).args(EVERY_CALL))?;
    Counts::after_work(target)?.check(&Profile::of(trace.stop()?)?)
}

/// The bytes of anonymous code, and the number of shared anonymous mappings.
fn left_behind(pid: u32) -> Result<(u64, usize)> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    let code = maps.lines().filter(|line| line.contains("r-xp") && line.split_whitespace().count() == 5);
    Ok((code.filter_map(size).sum(), maps.matches("/dev/zero").count()))
}

#[test]
fn a_kernel_with_no_bpf_names_fast_and_then_has_exact_counts() -> Result<()> {
    let mut target = start("exact_calls.c", &["functions"])?;
    let (pid, heaptrace) = (target.pid(), || filtered("no-bpf", heaptrace_path()?));
    let refusal = run(heaptrace()?.args(["-p", &pid.to_string()]))?.exited_with(1)?.stderr;
    assert!(refusal.contains("--fast needs no probes") && left_behind(pid)? == (0, 0), "{refusal}");
    check_exact(&mut heaptrace()?, pid, &mut target)
}

#[test]
fn host_only_counts_are_exact_in_odd_cases_and_under_threads() -> Result<()> {
    for scenario in ["edge-cases", "failures", "earlier-blocks", "holes"] {
        Attach::Recorder.check_exact("exact_calls.c", &[scenario])?;
    }
    for scenario in ["mix", "swap", "storm"] {
        Attach::Recorder.check_exact("exact_threads.c", &[scenario, "30000"])?;
    }
    // That is twice what a gate's set can hold.
    let (counts, profile) =
        Attach::Recorder.watch(&mut start("sampled.c", &["many", "400000"])?, &["--track-free"])?;
    counts.check(&profile)
}

#[test]
fn host_only_roots_exact_trace_has_no_trap_either() -> Result<()> {
    let mut target = start("exact_calls.c", &["functions"])?;
    check_exact(&mut heaptrace()?, target.pid(), &mut target)?;
    assert_eq!((gates(target.pid())?, left_behind(target.pid())?.1), (0, 1));
    Ok(())
}

#[test]
fn host_only_estimates_are_within_their_margin() -> Result<()> {
    for (scenario, rate) in
        [(["mixed", "200000"], "8k"), (["storm", "40000"], "6k"), (["crowd", "200"], "32k")]
    {
        let args = ["--fast", "--track-free", "--sample-bytes", rate];
        // Among 2,000 threads heaptrace keeps pace only if it may raise its priority.
        let (mut target, mut command) =
            (start("sampled.c", &scenario)?, filtered("no-bpf", heaptrace_path()?)?);
        let trace =
            Trace::start(command.args(["-p", &target.pid().to_string(), "--format", "json"]).args(args))?;
        let (counts, profile) = (Counts::after_work(&mut target)?, Profile::of(trace.stop()?)?);
        counts.check_estimates(&profile)?;
        ensure!(profile.complete_share() >= 0.99 && profile.lost_events == 0, "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_a_user_with_no_capability_and_a_container_on_its_own() -> Result<()> {
    let user = User::new(NOBODY)?;
    let mut target = ready(user.command(user.install(&program("exact_calls.c"))?).arg("functions"))?;
    check_exact(&mut user.heaptrace(), target.pid(), &mut target)?;
    let mut container = Container::start(&program("exact_calls.c").build()?, &["functions"])?;
    check_exact(&mut Attach::Recorder.apply(heaptrace()?), container.host_pid, &mut container.process)?;

    let of_root = start("exact_calls.c", &["functions"])?;
    let refusal =
        run(user.heaptrace().args(["-p", &of_root.pid().to_string(), "--fast"]))?.exited_with(1)?.stderr;
    assert!(refusal.contains("CAP_SYS_PTRACE"), "{refusal}");
    Ok(())
}

#[test]
fn host_only_children_have_counts_of_their_own() -> Result<()> {
    for scenario in ["siblings", "generations", "threads"] {
        // Root can read the ring after the last exit.
        let (mut target, mut command) =
            (start("family.c", &[scenario])?, filtered("no-bpf", heaptrace_path()?)?);
        let trace =
            Trace::start(command.args(["-p", &target.pid().to_string(), "--follow-forks"]).args(EVERY_CALL))?;
        Family::after_work(&mut target)?.check(&Profile::of(trace.finish()?)?)?;
    }
    Ok(())
}

#[test]
fn host_only_a_child_that_is_not_followed_is_not_counted_and_gets_its_code_back() -> Result<()> {
    let mut target = start("family.c", &["idle-child"])?;
    let trace = Attach::Recorder.trace(&target, &["--track-free"])?;
    target.send("")?;
    let child: u32 = target.stdout.wait_for("child ")?["child ".len()..].parse()?;
    assert!(is_patched(child)?);
    let profile = Profile::of(trace.stop()?)?;
    assert!(!is_patched(child)? && profile.sites.iter().all(|site| site.pid == target.pid()), "{profile}");
    target.send("")?;
    target.stdout.wait_for("allocated").map(drop)
}

#[test]
fn host_only_another_program_is_patched_and_its_end_is_told() -> Result<()> {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"echo ready; read -r line; exec "$0" functions"#])
        .arg(program("exact_calls.c").build()?);
    let mut target = ready(&mut shell)?;
    let trace = Attach::Recorder.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("ready")?;
    wait_until("the new program's patch", || Ok(is_patched(target.pid())?.then_some(())))?;
    // The recorder is set up a moment after the jumps are written.
    std::thread::sleep(Duration::from_millis(500));
    let counts = Counts::after_work(&mut target)?;
    std::thread::sleep(Duration::from_millis(500));
    target.finish()?.success()?;
    let profile = Profile::of(trace.finish()?)?;
    assert!(
        profile.notes("patched only after") && profile.notes("took the records of its last"),
        "{profile}"
    );
    counts.check_sites(profile.through("main"))
}

#[test]
fn host_only_a_containers_filter_is_accepted_and_a_programs_own_is_not() -> Result<()> {
    let path = program("exact_calls.c").build()?;
    let contained = |own_filter: &[&std::ffi::OsStr]| {
        let (mut command, script) = (Command::new("unshare"), r#"exec 3<&0; "$@" functions <&3 & wait"#);
        command.args(["-p", "-f", "--kill-child"]).arg(Program::c("with_seccomp.c").build()?);
        let target =
            ready(command.args(["kill-memfd", "/bin/sh", "-c", script, "sh"]).args(own_filter).arg(&path))?;
        let child = |pid: u32| {
            anyhow::Ok(fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))?.trim().parse::<u32>()?)
        };
        anyhow::Ok((child(child(target.pid())?)?, target))
    };
    let (pid, mut target) = contained(&[])?;
    check_exact(&mut Attach::Recorder.apply(heaptrace()?), pid, &mut target)?;

    let on_host = ready(filtered("kill-gettid", &path)?.arg("functions"))?;
    let with_own = contained(&[Program::c("with_seccomp.c").build()?.as_os_str(), "kill-gettid".as_ref()])?;
    for ((pid, mut target), is_contained) in [(with_own, true), ((on_host.pid(), on_host), false)] {
        let refusal = run(&mut Attach::Recorder.command(pid, &[])?)?.exited_with(1)?.stderr;
        assert!(refusal.contains("nothing shows that it is only a container runtime's"), "{refusal}");
        assert!(refusal.contains("with CAP_SYS_ADMIN"), "{refusal}");
        assert_eq!(refusal.contains("in the process's container"), is_contained, "{refusal}");
        assert_eq!((is_patched(pid)?, left_behind(pid)?), (false, (0, 0)));
        Counts::after_work(&mut target)?;
    }
    Ok(())
}

/// `HEAPTRACE_TEST_CYCLES` asks for more.
#[test]
fn host_only_cycles_under_load_leave_no_more_than_one() -> Result<()> {
    let cycles = std::env::var("HEAPTRACE_TEST_CYCLES").map_or(Ok(10), |it| it.parse())?;
    let (mut target, mut first) = (start_patched("storm", &["-ljemalloc"])?, None);
    for rate in ["64k", "0"].into_iter().cycle().take(cycles) {
        let trace = Attach::Recorder.trace(&target, &["--fast", "--track-free", "--sample-bytes", rate])?;
        check_alive(&mut target)?;
        let (profile, left) = (Profile::of(trace.stop()?)?, left_behind(target.pid())?);
        ensure!(!profile.notes("restored") && (rate != "0" || profile.totals.count > 0), "{profile}");
        assert_eq!((is_patched(target.pid())?, left), (false, *first.get_or_insert(left)));
    }
    check_end(target)
}

#[test]
fn host_only_heaptrace_dies_at_each_step() -> Result<()> {
    for step in 1.. {
        let mut target = start_patched(["read", "compute", "sleep", "coroutine"][step % 4], &[])?;
        let has_died = dies_at(Attach::Recorder, step, &mut target)?;
        let trace = Attach::Recorder.trace(&target, &["--track-free"])?;
        check_alive(&mut target)?;
        check_alive(&mut target)?;
        assert!(
            Profile::of(trace.stop()?)?.totals.count >= 100 && !is_patched(target.pid())?,
            "after step {step}"
        );
        check_end(target)?;
        if !has_died {
            assert!(step > 30, "heaptrace took only {step} steps");
            break;
        }
    }
    Ok(())
}

#[test]
fn host_only_a_stopped_heaptrace_blocks_nothing_and_counts_the_loss() -> Result<()> {
    let mut target = start("sampled.c", &["many", "400000"])?;
    let trace = Attach::Recorder.trace(&target, &["--track-free"])?;
    trace.suspend()?;
    let counts = Counts::after_work(&mut target)?;
    trace.signal(libc::SIGCONT)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.lost_events > 0, "{profile}");
    assert_eq!(profile.totals.count + profile.lost_events, counts.totals().count, "{profile}");
    Ok(())
}

#[test]
fn host_only_the_recorder_gives_up_on_a_heaptrace_that_stays_stopped() -> Result<()> {
    let mut target = start_patched("read", &[])?;
    let trace = Attach::Recorder.trace(&target, &["--track-free"])?;
    trace.suspend()?;
    for _ in 0..9 {
        check_alive(&mut target)?;
        std::thread::sleep(Duration::from_millis(500));
    }
    trace.signal(libc::SIGCONT)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.notes("stopped recording") && !is_patched(target.pid())?, "{profile}");
    check_end(target)
}

#[test]
fn host_only_a_second_trace_is_refused_until_the_first_is_killed() -> Result<()> {
    for next in [Attach::Recorder, Attach::Gate, Attach::Best] {
        let mut target = start("exact_calls.c", &["functions"])?;
        let mut first = Attach::Recorder.trace(&target, &["--track-free"])?;
        let refusal = run(&mut next.command(target.pid(), &[])?)?.exited_with(1)?.stderr;
        assert!(refusal.contains("another heaptrace"), "{next:?}: {refusal}");
        first.signal(libc::SIGKILL)?;
        first.wait()?;
        let (counts, profile) = next.watch(&mut target, &["--track-free"])?;
        counts.check(&profile)?;
        assert!(!is_patched(target.pid())?);
    }
    Ok(())
}

#[test]
fn host_only_why_names_a_python_line_on_any_thread() -> Result<()> {
    let user = User::new(NOBODY)?;
    let script = user.copy(&program_source("threads_that_keep.py"))?;
    let target = ready(user.command("/usr/bin/python3").arg(&script))?;
    let (pid, source) = (target.pid().to_string(), fs::read_to_string(script)?);
    let line = |text| 1 + source.lines().position(|it| it.contains(text)).unwrap_or(0);
    let answer = run(user.heaptrace().args(["why", &pid, "--fast", "--duration", "3s"]))?.success()?.stdout;
    assert!(
        answer.contains(&format!("keep_large at threads_that_keep.py:{}", line("large.append"))),
        "{answer}"
    );
    let args = ["-p", &pid, "--fast", "--track-free", "--sample-bytes", "4k", "--duration", "1s"];
    let report = run(user.heaptrace().args(args))?.success()?.stdout;
    assert!(report.contains(&format!("threads_that_keep.py:{}", line("small.append"))), "{report}");
    Ok(())
}

#[test]
fn host_only_a_process_that_keeps_mapping_is_patched() -> Result<()> {
    let script = "import mmap, time\nkept = []\nprint('ready', flush=True)\nwhile True:\n kept.append(mmap.mmap(-1, 256 << 10, flags=mmap.MAP_PRIVATE)); time.sleep(0.001)";
    for attach in [Attach::Recorder, Attach::Gate].into_iter().cycle().take(6) {
        let target = ready(Command::new("/usr/bin/python3").args(["-c", script]))?;
        Profile::of(attach.trace(&target, &["--fast"])?.stop()?)?;
    }
    Ok(())
}

#[test]
fn host_only_a_process_that_keeps_running_programs_is_patched_and_no_right_is_missed() -> Result<()> {
    let script = "import os, sys, threading, time\nthreading.Thread(target=time.sleep, args=[9], daemon=True).start()\n\
                  if len(sys.argv) < 2: print('ready', flush=True)\ntime.sleep(0.02); os.execv(sys.executable, sys.orig_argv[:4] + ['again'])";
    for attach in [Attach::Recorder, Attach::Gate].into_iter().cycle().take(6) {
        let mut target = ready(Command::new("/usr/bin/python3").args(["-S", "-c", script]))?;
        let profile = Profile::of(attach.trace(&target, &["--fast"])?.stop()?)?;
        assert!(!profile.notes("CAP_SYS_PTRACE") && target.is_running()?, "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_a_users_background_trace_is_replaced_and_root_is_told_whose_it_is() -> Result<()> {
    let user = User::new(NOBODY)?;
    let mut target = ready(user.command(user.install(&program("exact_calls.c"))?).arg("functions"))?;
    let pid = target.pid().to_string();
    let order = |mut heaptrace: Command, words: &str| {
        run(heaptrace.env_remove("HEAPTRACE_STATE_DIR").args(words.split(' ')).args(["-p", &pid]))
    };
    order(user.heaptrace(), "on --fast")?.success()?;
    let replaced = order(user.heaptrace(), "on --force --fast --track-free --sample-bytes 0")?;
    let counts = Counts::after_work(&mut target)?;
    let (of_root, dump) = (order(heaptrace()?, "dump")?, order(user.heaptrace(), "dump --format=json")?);
    order(user.heaptrace(), "stop")?.success()?;
    replaced.success()?;
    assert!(of_root.stderr.contains("user 65534 has started a trace"), "{}", of_root.stderr);
    counts.check(&Profile::of(dump)?)
}

#[test]
fn host_only_why_names_the_line_behind_a_first_process_that_is_refused() -> Result<()> {
    let mut command = Command::new("unshare");
    command.args(["-p", "-f", "--kill-child"]).arg(Program::c("with_seccomp.c").build()?);
    command.args(["kill-memfd", "/bin/sh", "-c", r#"/usr/bin/python3 "$0"; :"#]);
    let target = ready(command.arg(program_source("threads_that_keep.py")))?;
    let first = fs::read_to_string(format!("/proc/{0}/task/{0}/children", target.pid()))?;
    let mut why = Attach::Recorder.apply(heaptrace()?);
    let answer = run(why.args(["why", first.trim(), "--fast", "--duration", "3s"]))?.success()?.stdout;
    assert!(
        answer.contains("keep_large at threads_that_keep.py")
            && answer.contains("filter that heaptrace cannot read"),
        "{answer}"
    );
    Ok(())
}

#[test]
fn host_only_another_users_worker_asks_for_the_capability_that_is_missing() -> Result<()> {
    let user = User::new(NOBODY)?;
    let mut target = ready(user.command(user.install(&program("family.c"))?).arg("idle-child"))?;
    target.send("")?;
    let child = target.stdout.wait_for("child ")?;
    for words in ["arenas", "--fast"] {
        let mut confined = Attach::Recorder.apply(heaptrace()?);
        let refusal = run(confined.args([words, "-p", &child["child ".len()..]]))?.exited_with(1)?.stderr;
        assert!(refusal.contains("CAP_DAC_OVERRIDE"), "{refusal}");
    }
    Ok(())
}
