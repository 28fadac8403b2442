//! What cannot be traced or written gets one message, with its remedy.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, patched_libc_offsets, program, ready, start};
use heaptrace_tests::{Finished, Process, Program, Trace, copy_executable, heaptrace, heaptrace_path, run};

const PROGRAM: &str = "exact_lifetimes.c";
const NOBODY: u32 = 65534;
/// Above the kernel's highest.
const NO_PID: u32 = 4_200_000;

#[track_caller]
fn assert_refused(finished: Finished, words: &[&str]) -> Result<()> {
    let Finished { stdout, stderr, .. } = finished.exited_with(1)?;
    assert!(
        stdout.is_empty() && stderr.lines().count() == 1 && !stderr.starts_with("Tracing"),
        "{stdout}{stderr}"
    );
    assert!(words.iter().all(|word| stderr.contains(word)), "{stderr}");
    Ok(())
}

/// Where no probe can run at all, arena statistics are offered in place of a trace.
#[track_caller]
fn assert_unavailable(finished: Finished, words: &[&str]) -> Result<()> {
    let said = finished.exited_with(1)?.stderr;
    let [problem, instead] = said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
    assert!(
        words.iter().all(|word| problem.contains(word)) && instead.starts_with("No trace was made"),
        "{said}"
    );
    Ok(())
}

fn try_to_trace(pid: u32, args: &[&str]) -> Result<Finished> {
    run(Attach::Best.command(pid, args)?.args(["--duration", "1"]))
}

#[test]
fn no_privilege() -> Result<()> {
    let directory = tempfile::tempdir()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    let (tracer, app) = (directory.path().join("heaptrace"), directory.path().join("app"));
    copy_executable(&heaptrace_path()?, &tracer)?;
    copy_executable(&program(PROGRAM).build()?, &app)?;
    for owner in [NOBODY, 0] {
        let target = ready(Command::new(&app).arg("in-first").uid(owner).gid(owner))?;
        let mut command = Command::new(&tracer);
        assert_unavailable(
            run(command.args(["-p", &target.pid().to_string()]).uid(NOBODY).gid(NOBODY))?,
            &["sudo"],
        )?;
    }
    Ok(())
}

#[test]
fn no_such_pid() -> Result<()> {
    assert_refused(try_to_trace(NO_PID, &[])?, &[&NO_PID.to_string()])
}

#[test]
fn pids_are_taken_as_pidof_and_pgrep_print_them() -> Result<()> {
    let targets = [start(PROGRAM, &["exit"])?, start(PROGRAM, &["exit"])?];
    let [first, second] = targets.each_ref().map(|target| target.pid().to_string());
    for pids in [vec![first.clone(), second.clone()], vec![format!("{first}\n{second}")]] {
        let options = ["--duration", "0m1ms", "--format", "json"];
        let profile = run(heaptrace()?.arg("-p").args(&pids).args(options))?.success()?.json()?;
        assert_eq!(profile["processes"].as_array().map(Vec::len), Some(2), "{pids:?}");
        for command in ["on", "off", "dump", "reset", "status", "stop", "objects", "doctor"] {
            let said = run(heaptrace()?.args([command, "-p"]).args(&pids))?.exited_with(2)?.stderr;
            assert!(said.contains("names 2 processes"), "{command}: {said}");
        }
    }
    for command in ["--track-free", "top", "log", "on", "dump", "status", "objects", "doctor"] {
        let said = run(heaptrace()?.args([command, "-p"]))?.exited_with(2)?.stderr;
        assert!(said.contains("no pid is given"), "{command}: {said}");
    }
    Ok(())
}

#[test]
fn arguments_are_taken_as_people_type_them() -> Result<()> {
    let target = start(PROGRAM, &["exit"])?;
    let pid = target.pid().to_string();
    let sizes = ["--min-size", "100,000 bytes", "--max-size", "512Mi", "--only-nth", "1,000"];
    let typed = ["--format", "JSON", "--group-by", "Stack", "--max-entries", "1,000", "--duration", "1hr"];
    let profile =
        Trace::start(heaptrace()?.args(["-p", &pid]).args(sizes).args(typed))?.stop()?.success()?.json()?;
    let capture = &profile["capture"];
    assert_eq!([&capture["min_size"], &capture["max_size"]], [100_000, 512 << 20], "{capture}");
    assert_eq!(capture["sampling"]["only_nth"], 1000, "{capture}");

    let why = Trace::start(heaptrace()?.args(["why", &pid, "--duration", "5mins"]))?.stop()?.success()?;
    assert!(why.stderr.contains("5m00s") && why.stdout.contains(&format!("(pid {pid})")), "{why:?}");
    run(heaptrace()?.args(["arenas", "-p", &pid, "--format", "Json"]))?.success()?.json()?;
    for command in ["--track-free", "top", "log", "dump", "doctor", "arenas", "objects"] {
        let said = run(heaptrace()?.args([command, &pid]))?.exited_with(2)?.stderr;
        assert!(said.contains(&format!("for a process, write -p {pid}")), "{command}: {said}");
    }
    Ok(())
}

#[test]
fn one_bad_pid_among_several_is_reported_and_remembered() -> Result<()> {
    let mut target = start(PROGRAM, &["exit"])?;
    let pids = format!("{NO_PID},{}", target.pid());
    let trace = Trace::start(heaptrace()?.args(["--track-free", "--format", "json", "-p", &pids]))?;
    let counts = Counts::after_work(&mut target)?;
    let finished = trace.finish()?.exited_with(1)?;
    assert!(finished.stderr.contains(&NO_PID.to_string()), "{}", finished.stderr);
    counts.check(&heaptrace_tests::profile::Profile::from_json(finished.json()?)?)
}

#[test]
fn a_static_program_with_no_symbols() -> Result<()> {
    let target = ready(program(PROGRAM).flags(["-static", "-s"]).command()?.arg("in-first"))?;
    assert_refused(try_to_trace(target.pid(), &[])?, &["symbols", "--growth"])
}

#[test]
fn a_kernel_without_bpf() -> Result<()> {
    let target = start(PROGRAM, &["in-first"])?;
    let mut command = Program::c("with_seccomp.c").command()?;
    command.arg("no-bpf").arg(heaptrace_path()?).args(["-p", &target.pid().to_string()]);
    assert_unavailable(run(&mut command)?, &["BPF", "kernel"])
}

#[test]
fn an_unwritable_output_is_found_before_tracing() -> Result<()> {
    let (target, directory) = (start(PROGRAM, &["in-first"])?, tempfile::tempdir()?);
    let path = format!("{}/missing/heap.json", directory.path().display());
    assert_refused(try_to_trace(target.pid(), &["-o", &path])?, &[&path, "-o"])
}

#[test]
fn a_disk_that_fills_during_the_trace_costs_neither_the_old_file_nor_the_report() -> Result<()> {
    let (mut target, directory) = (start(PROGRAM, &["in-first"])?, tempfile::tempdir()?);
    let script = r#"mount -t tmpfs -o size=256k none "$1"; cd "$1"; echo old > heap.txt; shift
        "$@" -o heap.txt || { status=$?; cat heap.txt; ls -A; exit $status; }"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh"]).arg(directory.path()).arg(heaptrace_path()?);
    let trace = Trace::start(command.args(["--track-free", "-p", &target.pid().to_string()]))?;
    assert!(fs::write(format!("/proc/{}/cwd/filler", trace.pid()), vec![1; 1 << 20]).is_err());
    Counts::after_work(&mut target)?;
    target.finish()?;
    let Finished { stdout, stderr, .. } = trace.finish()?.exited_with(1)?;
    assert!(
        stdout.ends_with("old\nfiller\nheap.txt\n") && stderr.contains("No space left"),
        "{stdout}{stderr}"
    );
    assert!(format!("{stdout}{stderr}").contains("first at"), "the report is lost: {stdout}{stderr}");
    Ok(())
}

#[test]
fn a_closed_pipe_ends_the_trace_with_one_line() -> Result<()> {
    for interval in [false, true] {
        let target = start(PROGRAM, &["in-first"])?;
        let args = if interval { ["--interval", "0.1"] } else { ["--duration", "0.1"] };
        let (_, writer) = std::io::pipe()?;
        let mut command = Attach::Best.command(target.pid(), &args)?;
        let heaptrace = Process::spawn_as_is(command.stdout(writer).stderr(Stdio::piped()))?;
        let said = heaptrace.finish()?.success()?.stderr;
        let after: Vec<&str> = said.lines().skip(1).collect();
        assert!(
            after.len() == 1 && after[0].contains("closed the pipe") && after[0].contains("-o"),
            "{said}"
        );
        assert_eq!(patched_libc_offsets(target.pid())?, [0; 0]);
    }
    Ok(())
}

#[test]
fn a_closed_stderr_does_not_cost_the_report() -> Result<()> {
    let target = start(PROGRAM, &["in-first"])?;
    let (_, writer) = std::io::pipe()?;
    let mut command = Attach::Best.command(target.pid(), &["--duration", "0.1"])?;
    let report =
        Process::spawn_as_is(command.stdout(Stdio::piped()).stderr(writer))?.finish()?.success()?.stdout;
    assert!(report.contains("No allocation was seen"), "{report}");
    Ok(())
}

#[test]
fn options_that_make_no_sense_are_wrong_usage() -> Result<()> {
    let target = start(PROGRAM, &["in-first"])?;
    for args in [
        &["--stack-depth", "0"][..],
        &["--stack-depth", "1000000"],
        &["--min-size", "2k", "--max-size", "1k"],
        &["--only-nth", "0"],
        &["--sample-bytes", "1000G"],
        &["--only-nth", "5", "--sample-bytes", "5k"],
        &["--interval", "0"],
        &["--max-overhead", "much"],
    ] {
        let said = try_to_trace(target.pid(), args)?.exited_with(2)?.stderr;
        assert!(said.contains(args[0]) && !said.contains("Tracing"), "{said}");
    }
    Ok(())
}
