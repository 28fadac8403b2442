//! The capabilities that the messages and the manual name are enough, and each is asked for when missed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::counted::{Attach, Counts, program, ready};
use heaptrace_tests::kernel::Link;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::{NOBODY, User};
use heaptrace_tests::{Process, both_ways, copy_executable, heaptrace_path, run};

both_ways!(the_named_capabilities_are_enough_and_each_is_asked_for, so_is_sys_admin_for_mounting_tracefs);

const NAMED: [&str; 4] = ["bpf", "perfmon", "sys_ptrace", "dac_override"];
const PARANOID: &str = "/proc/sys/kernel/perf_event_paranoid";
const TRACER: u32 = 65534;
const OWNER: u32 = 65533;

/// Traces another user's process as an ordinary user with these capabilities, and checks every figure.
/// It gives the refusal, if there is one.
fn try_with(attach: Attach, capabilities: &[&str], tracefs_is_mounted: bool) -> Result<Option<String>> {
    let directory = tempfile::tempdir()?;
    fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
    let (tracer, app) = (directory.path().join("heaptrace"), directory.path().join("app"));
    copy_executable(&heaptrace_path()?, &tracer)?;
    copy_executable(&program("exact_calls.c").build()?, &app)?;
    let mut target = ready(Command::new(&app).arg("functions").uid(OWNER).gid(OWNER))?;

    let set = capabilities.iter().map(|name| format!(",+{name}")).collect::<String>();
    let mut command = attach.apply(Command::new("unshare"));
    command.args([
        "--mount",
        "sh",
        "-ec",
        r#"for it in tmpfs "$0"; do mount -t "$it" none /sys/kernel/tracing; done; exec "$@""#,
    ]);
    command.arg(if tracefs_is_mounted { "tracefs" } else { "tmpfs" }).args(["setpriv", "--clear-groups"]);
    command.args(["reuid", "regid"].map(|option| format!("--{option}={TRACER}")));
    command.args(["inh-caps", "ambient-caps"].map(|option| format!("--{option}=-all{set}")));
    command.arg(tracer).args(["--track-free", "--format", "json", "-p", &target.pid().to_string()]);
    let mut heaptrace = Process::spawn(&mut command)?;
    if heaptrace.stderr.wait_for("Tracing").is_err() {
        return Ok(heaptrace.finish()?.exited_with(1)?.stderr.lines().next().map(Into::into));
    }
    let counts = Counts::after_work(&mut target)?;
    target.finish()?.success()?;
    counts.check(&Profile::of(heaptrace.finish()?)?).map(|()| None)
}

#[track_caller]
fn assert_asks_for(refusal: Option<String>, capability: &str) {
    let name = format!("CAP_{}", capability.to_uppercase());
    assert!(refusal.as_ref().is_some_and(|said| said.contains(&name)), "{name}: {refusal:?}");
}

fn is_strict() -> Result<bool> {
    Ok(fs::read_to_string(PARANOID)?.trim().parse::<i32>()? > 2)
}

fn the_named_capabilities_are_enough_and_each_is_asked_for(attach: Attach) -> Result<()> {
    if let Some(refusal) = try_with(attach, &NAMED, true)? {
        assert!(is_strict()? && refusal.contains("perf_event_paranoid"), "{refusal}");
        assert_asks_for(Some(refusal), "sys_admin");
        assert_eq!(try_with(attach, &["sys_admin", "sys_ptrace", "dac_override"], true)?, None);
        return Ok(());
    }
    for missing in NAMED {
        let rest: Vec<&str> = NAMED.into_iter().filter(|name| *name != missing).collect();
        assert_asks_for(try_with(attach, &rest, true)?, missing);
    }
    Ok(())
}

fn so_is_sys_admin_for_mounting_tracefs(attach: Attach) -> Result<()> {
    match try_with(attach, &NAMED, false)? {
        None => assert_eq!(attach.link(), Link::Multi),
        refusal => assert_asks_for(refusal, "sys_admin"),
    }
    assert_eq!(try_with(attach, &["sys_admin", "sys_ptrace", "dac_override"], false)?, None);
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn under_yama_fast_says_what_to_change_and_then_works() -> Result<()> {
    heaptrace_tests::require_guest()?;
    let user = User::new(NOBODY)?;
    let target = ready(user.command(user.install(&program("exact_calls.c"))?).arg("functions"))?;
    let attempt = |scope: &str| {
        std::fs::write("/proc/sys/kernel/yama/ptrace_scope", scope)?;
        run(user.heaptrace().args(["--fast", "--duration", "100ms", "-p", &target.pid().to_string()]))
    };
    let refusal = attempt("1")?.exited_with(1)?.stderr;
    attempt("0")?.success()?;
    assert!(refusal.contains("kernel.yama.ptrace_scope restricts that; set it to 0"), "{refusal}");
    Ok(())
}
