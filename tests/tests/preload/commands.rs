//! A command gets the library by itself, and one that ignores it gets a message.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use heaptrace_tests::counted::program;
use heaptrace_tests::user::{NOBODY, User};
use heaptrace_tests::{Program, run};

use super::{PROGRAM, REPORT, launcher, report};

#[test]
fn with_no_probes_it_is_chosen_and_that_is_said() -> Result<()> {
    let user = User::new(NOBODY)?;
    let script = format!("echo | {} work; exit 7", user.install(&program(PROGRAM))?.display());
    let finished = run(user.heaptrace().args(["--track-free", "-o", REPORT, "--", "sh", "-c", &script]))?
        .exited_with(7)?;
    assert!(finished.stderr.contains("uses --preload"), "{}", finished.stderr);
    let profile = report(&user)?;
    assert!(
        profile.totals_through("keep").live_bytes == Some(1000) && !profile.notes("library"),
        "{profile}"
    );
    Ok(())
}

#[test]
fn a_static_or_setuid_command_is_refused_before_it_runs() -> Result<()> {
    let user = User::new(NOBODY)?;
    let setuid = user.install(&Program::c("echo.c").named("setuid"))?;
    std::os::unix::fs::chown(&setuid, Some(NOBODY - 1), None)?;
    std::fs::set_permissions(&setuid, Permissions::from_mode(0o4755))?;
    let plain = user.install(&Program::c("echo.c").flags(["-static"]))?;
    // Where the bit has no effect, the library does.
    let is_honoured =
        !run(user.command("findmnt").args(["-no", "OPTIONS", "-T", "."]))?.stdout.contains("nosuid");
    for (command, cause) in
        [(plain, "statically")].into_iter().chain(is_honoured.then_some((setuid, "set-user-ID")))
    {
        let refused = run(&mut launcher(&user, &[], command))?.exited_with(1)?;
        assert!(refused.stderr.contains(cause) && refused.stdout.is_empty(), "{}", refused.stderr);
        assert!(!user.path(REPORT).exists());
    }
    Ok(())
}

#[test]
fn host_only_so_is_a_go_program() -> Result<()> {
    let user = User::nobody()?;
    let root = run(std::process::Command::new("go").args(["env", "GOROOT"]))?.success()?.stdout;
    let refused = run(&mut launcher(&user, &[], format!("{}/bin/gofmt", root.trim())))?.exited_with(1)?;
    assert!(refused.stderr.contains("Go program"), "{}", refused.stderr);
    Ok(())
}

#[test]
fn a_later_program_that_ignores_it_is_named() -> Result<()> {
    let user = User::nobody()?;
    let plain = user.install(&Program::c("echo.c").flags(["-static"]).named("alone"))?;
    for (script, is_wrong) in
        [(r#"exec "$0""#, true), (r#""$0"; true"#, false), (r#"exec env -i tail"#, true)]
    {
        let mut heaptrace =
            heaptrace_tests::Trace::start(launcher(&user, &[], "sh").args(["-c", script]).arg(&plain))?;
        let note = heaptrace.stderr.wait_for_text("did not load heaptrace's library")?;
        assert!(note.contains(if script.contains("tail") { "tail" } else { "alone" }), "{note}");
        heaptrace.finish()?.success()?;
        assert_eq!(report(&user)?.notes("these figures are wrong"), is_wrong, "{script}");
    }
    Ok(())
}

#[test]
fn host_only_an_allocator_that_is_linked_in_is_named() -> Result<()> {
    let user = User::nobody()?;
    let flags = ["-DJEMALLOC", "-DOPERATORS", "-l:libjemalloc_pic.a", "-lstdc++", "-lm"];
    let linked = user.install(&program("allocators.c").flags(flags))?;
    run(launcher(&user, &[], linked).arg("everything"))?.success()?;
    let profile = report(&user)?;
    assert!(profile.notes("figures are wrong") && profile.notes("has its own jemalloc"), "{profile}");
    Ok(())
}
