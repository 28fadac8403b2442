//! Root's command is traced when it goes on as another user.

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Counts, program, ready};
use heaptrace_tests::user::User;
use heaptrace_tests::{Program, heaptrace_path, run};

use super::{PROGRAM, REPORT, check_own_sites, launcher, report};

/// Over 16 bits, as in many containers.
const UID: u32 = 100_001;

fn as_user(uid: u32) -> String {
    format!("setpriv --reuid={uid} --regid={uid} --clear-groups")
}

/// Root in a container cannot read another user's processes or shared memory.
#[test]
fn host_only_it_counts_from_its_first_call_with_a_containers_capabilities_too() -> Result<()> {
    let root = User::new(0)?;
    let target = root.install(&program(PROGRAM))?;
    for bounds in ["+all", "-all,+setuid,+setgid,+dac_override"] {
        let mut command = root.command("setpriv");
        command.arg(format!("--bounding-set={bounds}")).arg(heaptrace_path()?);
        command.args(["--preload", "--track-free", "-o", REPORT, "--"]).args(as_user(UID).split(' '));
        let mut heaptrace = ready(command.arg(&target).arg("work"))?;
        let counts = Counts::after_work(&mut heaptrace)?;
        heaptrace.finish()?.success()?;
        let profile = report(&root)?;
        check_own_sites(&counts, &profile)?;
        assert!(!profile.notes("missing") && !profile.notes("sudo"), "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_short_programs_of_several_users_at_once() -> Result<()> {
    let root = User::new(0)?;
    root.install(&program(PROGRAM))?;
    let job = |uid| format!("echo | {} ./preloaded work &", as_user(uid));
    let script = format!("{} wait", [UID, UID + 1, UID + 2, UID].map(job).concat());
    run(launcher(&root, &[], "sh").args(["-c", &script]))?.success()?;
    let profile = report(&root)?;
    assert_eq!(profile.totals_through("keep").live_bytes, Some(4000), "{profile}");
    Ok(())
}

/// `gosu` is static too.
#[test]
fn a_static_wrapper_is_not_refused() -> Result<()> {
    let root = User::new(0)?;
    let wrapper = root.install(&Program::c("with_seccomp.c").flags(["-static"]))?;
    let target = root.install(&program(PROGRAM))?;
    let mut heaptrace = ready(launcher(&root, &[], wrapper).arg("no-bpf").arg(target).arg("work"))?;
    let counts = Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.success()?;
    check_own_sites(&counts, &report(&root)?)
}

#[test]
fn host_only_a_user_without_the_secret_is_not_let_in() -> Result<()> {
    let root = User::new(0)?;
    let target = root.install(&program(PROGRAM))?;
    let script = format!("echo $HEAPTRACE_SESSION >session; exec {} ./preloaded work", as_user(UID));
    let mut heaptrace = ready(launcher(&root, &[], "sh").args(["-c", &script]))?;
    let session = std::fs::read_to_string(root.path("session"))?;
    let fields: Vec<&str> = session.trim().split(':').collect();

    let stranger = User::new(UID + 1)?;
    let mut guess = stranger.waiting(&target)?;
    ready(guess.env("HEAPTRACE_SESSION", format!("{}:1:{}", fields[0], fields[2])).arg("work"))?;

    let segments = std::fs::read_to_string("/proc/sysvipc/shm")?;
    let mut rows = segments.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let control = rows.find(|row| row[1] == fields[0]).context("there is no control block")?;
    assert_eq!([control[2], control[7]], ["1600", &UID.to_string()]);
    Counts::after_work(&mut heaptrace)?;
    heaptrace.finish()?.success().map(drop)
}
