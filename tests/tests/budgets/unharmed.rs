//! The processes that are watched for their exits do what they would have done anyway.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::{Program, Trace, copy_executable, heaptrace, heaptrace_path, run, wait_until};

use super::{Job, assert_has, launch, leaks_in, program, suite};

fn status_has(pid: i32, line: &str) -> Result<Option<()>> {
    Ok(fs::read_to_string(format!("/proc/{pid}/status"))?.contains(line).then_some(()))
}

#[test]
fn signals_and_stops_work_and_the_family_outlives_heaptrace() -> Result<()> {
    let command = ["sh", "-c", r#""$0" signals wait signals threads fork && echo survived"#, &suite()?];
    let mut trace = Trace::start(&mut launch(heaptrace()?, &["--check-leaks"], &command))?;
    let pid: i32 = trace.stdout.wait_for("waiting")?.rsplit(' ').next().context("no pid")?.trim().parse()?;
    assert!(status_has(pid, "TracerPid:\t0")?.is_none());
    if cfg!(target_arch = "x86_64") {
        wait_until("it to sleep", || status_has(pid, "State:\tS"))?;
        // SAFETY: `kill` takes no pointers.
        unsafe { libc::kill(pid, libc::SIGWINCH) };
        wait_until("it to take the signal", || status_has(pid, "ShdPnd:\t0000000000000000"))?;
        wait_until("it to sleep again", || status_has(pid, "State:\tS"))?;
    }
    trace.signal(libc::SIGKILL)?;
    wait_until("its release", || status_has(pid, "TracerPid:\t0"))?;
    assert_has(&trace.finish()?.stdout, &["woken\nsurvived"]);
    Ok(())
}

#[test]
fn host_only_sanitizers_and_debuggers_keep_ptrace_and_a_budget_says_what_it_missed() -> Result<()> {
    let (job, suite) = (Job::new()?, suite()?);
    let sanitized = program().flags(["-fsanitize=leak"]).build()?.display().to_string();
    let linked_in = Program::c("leaky_suite.c")
        .flags(["-fsanitize=address", "-static-libasan"])
        .build()?
        .display()
        .to_string();
    // strace starts a child, and then attaches to a shell that is being watched.
    let script = r#""$1" apart; "$2" apart apart
        strace -o /dev/null "$0" table && echo traced
        sh -c 'strace -o /dev/null -p $$ 2>attached & until [ -s attached ]; do :; done'"#;
    let command = ["sh", "-c", script, &suite, &sanitized, &linked_in];
    let traced = job.trace("--check-leaks --max-leaked 512k", &command)?.exited_with(1)?;
    assert_has(&traced.stderr, &["LeakSanitizer: 101300 byte(s)", "AddressSanitizer: 202600 byte(s)"]);
    assert_has(&traced.stderr, &["Cannot tell", "could not be checked.\n  1.0 MiB from set_up"]);
    assert_has(&traced.stdout, &["traced\n", "strace uses ptrace itself", "the sanitizer in leaky_suite"]);
    assert_has(&fs::read_to_string(job.path("attached"))?, &[" attached"]);
    Ok(())
}

/// The probes need capabilities, but the watch gets none that bears on ptrace, and the command none at all.
#[test]
fn host_only_an_ordinary_user_checks_children_and_a_setuid_one_keeps_its_privileges() -> Result<()> {
    let job = Job::new()?;
    fs::set_permissions(job.path("."), Permissions::from_mode(0o777))?;
    copy_executable(&heaptrace_path()?, &job.path("heaptrace"))?;
    for name in ["plain", "setuid"] {
        copy_executable(&program().build()?, &job.path(name))?;
    }
    std::os::unix::fs::chown(job.path("setuid"), Some(65533), None)?;
    fs::set_permissions(job.path("setuid"), Permissions::from_mode(0o4755))?;

    let mut heaptrace = Command::new("setpriv");
    heaptrace.current_dir(job.path(".")).env("GREETING", "hello");
    heaptrace.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    heaptrace
        .args(["inh-caps", "ambient-caps"].map(|option| format!("--{option}=-all,+sys_admin,+dac_override")));
    heaptrace.arg("./heaptrace");
    let script = "./plain threads leak; ./setuid user user";
    let command = ["setpriv", "--inh-caps=-all", "--ambient-caps=-all", "sh", "-c", script];
    let traced = run(&mut launch(heaptrace, &["--check-leaks", "-o", "all.json"], &command))?.success()?;
    assert_eq!(traced.stdout, "user 65533, hello\n".repeat(2));
    let profile = job.json("all.json")?;
    assert_eq!(leaks_in(&profile, job.path("plain")), [101_000], "{profile}");
    assert_has(&profile["notes"].to_string(), &["setuid gains privileges"]);
    Ok(())
}
