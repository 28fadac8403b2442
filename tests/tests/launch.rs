//! `heaptrace -- COMMAND`: the command is traced from its first call, and runs as it would alone.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use heaptrace_tests::counted::{Counts, program};
use heaptrace_tests::profile::{Profile, Site};
use heaptrace_tests::{Process, Program, Trace, copy_executable, heaptrace, heaptrace_path, run};
use tempfile::TempDir;

/// Holds the report, so that the standard output is the command's alone.
struct Launcher(TempDir);

impl Launcher {
    fn new() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    fn command(&self, flags: &[&str], command: &[impl AsRef<OsStr>]) -> Result<Command> {
        let mut heaptrace = heaptrace()?;
        heaptrace.args(flags).args(["--track-free", "-o", "report.json", "--"]).args(command);
        heaptrace.current_dir(&self.0);
        Ok(heaptrace)
    }

    fn shell(&self, script: &str) -> Result<Command> {
        self.command(&[], &["sh", "-c", script])
    }

    fn profile(&self) -> Result<Profile> {
        Profile::from_json(serde_json::from_slice(&fs::read(self.0.path().join("report.json"))?)?)
    }

    fn script(&self, text: &str) -> Result<PathBuf> {
        let (draft, path) = (self.0.path().join("draft"), self.0.path().join("start script"));
        fs::write(&draft, text)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        copy_executable(&draft, &path)?;
        Ok(path)
    }

    /// Runs `first_call.c` by way of `command`.
    fn check_first_calls(&self, flags: &[&str], command: &[impl AsRef<OsStr>]) -> Result<Profile> {
        let mut trace = Trace::start(&mut self.command(flags, command)?)?;
        let counts = Counts::read(&mut trace)?;
        trace.finish()?.success()?;
        let profile = self.profile()?;
        assert_eq!(counts.sites.len(), 3);
        let own = || profile.sites.iter().filter(|site| counts.sites.contains_key(&site.functions[0]));
        counts.check_sites(own()).map_err(|error| error.context(profile.to_string()))?;
        // Debian's musl has no unwind table, so a walk ends in it.
        let ends_in_musl = |site: &Site| {
            site.frames().last().is_some_and(|last| last["module"].to_string().contains("musl"))
        };
        assert!(
            own().all(|site| site.complete || ends_in_musl(site)) && !profile.notes("not seen"),
            "{profile}"
        );
        Ok(profile)
    }
}

fn with_jemalloc() -> Result<PathBuf> {
    program("first_call.c").flags(["-ljemalloc"]).build()
}

#[test]
fn calls_before_and_after_main_are_counted() -> Result<()> {
    let path = program("first_call.c").build()?;
    for flags in [&[][..], &["--no-follow-forks"]] {
        let profile = Launcher::new()?.check_first_calls(flags, &[&path])?;
        assert_eq!(profile.totals.count, 3, "{profile}");
    }
    Ok(())
}

#[test]
fn so_they_are_with_other_allocators() -> Result<()> {
    let musl = Program::musl("first_call.c").flags(["-g", "-fno-builtin"]).build()?;
    for path in [with_jemalloc()?, program("first_call.c").flags(["-static"]).build()?, musl] {
        Launcher::new()?.check_first_calls(&[], &[path])?;
    }
    Ok(())
}

#[test]
fn so_they_are_behind_env_and_a_shell() -> Result<()> {
    let line = format!("'{}'; true", with_jemalloc()?.display());
    Launcher::new()?.check_first_calls(&[], &["env", "A=1", "sh", "-c", &line]).map(drop)
}

#[test]
fn so_they_are_behind_a_script() -> Result<()> {
    let (launcher, path) = (Launcher::new()?, with_jemalloc()?);
    let path = path.display();
    for text in
        [format!("#!{path}\n"), format!("#!/bin/sh\nset -e\nexec {path} \"$@\"\n"), format!("{path}\n")]
    {
        launcher.check_first_calls(&[], &[launcher.script(&text)?])?;
    }
    Ok(())
}

#[test]
fn streams_arguments_and_the_status_pass_through() -> Result<()> {
    let launcher = Launcher::new()?;
    let script = r#"cat; printf '[%s]' "$@"; echo complaint >&2; exit 42"#;
    let mut trace = Trace::start(launcher.shell(script)?.args(["sh", "two words", "", "--all"]))?;
    trace.write(b"in\xff\0put")?;
    let finished = trace.finish()?.exited_with(42)?;
    assert_eq!(finished.stdout_bytes, b"in\xff\0put[two words][][--all]");
    assert!(finished.stderr.contains("\ncomplaint\n"), "{}", finished.stderr);
    assert!(launcher.profile()?.totals.count > 0);
    Ok(())
}

#[test]
fn the_report_follows_the_commands_output() -> Result<()> {
    let stdout = run(heaptrace()?.arg("--").arg(program("first_call.c").build()?))?.success()?.stdout;
    let report = stdout.split_once("done 0 0\n").map_or("", |(_, report)| report);
    assert!(report.contains("after_main"), "{stdout}");
    Ok(())
}

#[test]
fn the_command_inherits_nothing_of_heaptraces() -> Result<()> {
    let script = "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; ulimit -n; umask; \
                  cut -d' ' -f19 /proc/self/stat; env | sort";
    let launcher = Launcher::new()?;
    let alone = run(Command::new("sh").args(["-c", script]).current_dir(&launcher.0))?.success()?;
    assert_eq!(run(&mut launcher.shell(script)?)?.success()?.stdout, alone.stdout);
    Ok(())
}

#[test]
fn a_command_that_is_killed_has_a_shells_status_and_a_report() -> Result<()> {
    let launcher = Launcher::new()?;
    run(&mut launcher.shell("kill -KILL $$")?)?.exited_with(128 + libc::SIGKILL)?;
    assert_eq!(launcher.profile()?.json["processes"][0]["exited"], true);
    Ok(())
}

#[test]
fn signals_reach_the_command_and_heaptrace_waits_for_it() -> Result<()> {
    let launcher = Launcher::new()?;
    let mut trace = Trace::start(&mut launcher.command(&[], &[Program::c("signals.c").build()?])?)?;
    trace.stdout.wait_for("ready")?;
    for signal in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP, libc::SIGINT] {
        trace.signal(signal)?;
        assert_eq!(trace.stdout.line()?, signal.to_string());
    }
    trace.stderr.wait_for_text("waiting for the command")?;
    launcher.profile()?;
    trace.finish()?.exited_with(7).map(drop)
}

/// heaptrace leads the session of a new terminal. The file is the terminal's other end.
fn on_a_terminal(mut command: Command) -> Result<(Process, File)> {
    use std::os::unix::process::CommandExt;
    use std::ptr::{null, null_mut};
    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: the call fills in two new descriptors, which are then ours alone.
    let (keyboard, terminal) = unsafe {
        ensure!(libc::openpty(&mut keyboard, &mut terminal, null_mut(), null(), null()) == 0, "no terminal");
        libc::fcntl(keyboard, libc::F_SETFD, libc::FD_CLOEXEC);
        (File::from_raw_fd(keyboard), OwnedFd::from_raw_fd(terminal))
    };
    command.stdin(terminal).stdout(Stdio::piped()).stderr(Stdio::piped());
    // SAFETY: the child makes only system calls.
    unsafe {
        command.pre_exec(|| {
            libc::setsid();
            libc::ioctl(0, libc::TIOCSCTTY, 0);
            Ok(())
        })
    };
    let mut trace = Process::spawn_as_is(&mut command)?;
    trace.stdout.wait_for("ready")?;
    Ok((trace, keyboard))
}

#[test]
fn a_terminal_that_hangs_up_ends_the_command() -> Result<()> {
    let launcher = Launcher::new()?;
    let (trace, keyboard) = on_a_terminal(launcher.shell("echo ready; exec sleep 1000")?)?;
    drop(keyboard);
    trace.finish()?.exited_with(128 + libc::SIGHUP)?;
    launcher.profile().map(drop)
}

#[test]
fn ctrl_c_reaches_the_command_once() -> Result<()> {
    let launcher = Launcher::new()?;
    let (mut trace, mut keyboard) =
        on_a_terminal(launcher.command(&[], &[Program::c("signals.c").build()?])?)?;
    keyboard.write_all(b"\x03")?;
    trace.stderr.wait_for_text("waiting for the command")?;
    keyboard.write_all(b"\n")?;
    assert_eq!(trace.finish()?.exited_with(7)?.stdout, format!("ready\n{}\n", libc::SIGINT));
    Ok(())
}

#[test]
fn the_command_outlives_the_duration() -> Result<()> {
    let launcher = Launcher::new()?;
    let mut trace = Trace::start(&mut launcher.command(&["--duration", "0.2"], &["cat"])?)?;
    trace.stderr.wait_for_text("waiting for the command")?;
    trace.send("still here")?;
    assert_eq!(trace.finish()?.success()?.stdout, "still here\n");
    Ok(())
}

#[test]
fn a_command_that_cannot_run_is_named_and_leaves_no_report() -> Result<()> {
    let launcher = Launcher::new()?;
    let no_interpreter = launcher.script("#!/no/such/shell\n")?;
    for (path, cause) in [
        (Path::new("no-such-program"), "no such program"),
        (Path::new("/etc/passwd"), "Permission denied"),
        (Path::new("/tmp"), "Permission denied"),
        (&no_interpreter, "interpreter"),
    ] {
        let stderr = run(&mut launcher.command(&[], &[path])?)?.exited_with(1)?.stderr;
        assert!(
            stderr.contains(&format!("cannot run {}", path.display())) && stderr.contains(cause),
            "{stderr}"
        );
        assert!(launcher.profile().is_err());
    }
    Ok(())
}

/// The rule that admits `nobody` exists only in a mount namespace of the test's own.
#[test]
fn host_only_under_sudo_the_command_and_the_files_are_the_users() -> Result<()> {
    const NOBODY: u32 = 65534;
    let launcher = Launcher::new()?;
    let directory = launcher.0.path();
    std::os::unix::fs::chown(directory, Some(NOBODY), Some(NOBODY))?;
    let rules = directory.join("sudoers");
    let heaptrace = heaptrace_path()?;
    let defaults = "Defaults !fqdn, !syslog, !pam_session, !pam_acct_mgmt";
    fs::write(&rules, format!("{defaults}\nnobody ALL=(root) NOPASSWD: {}\n", heaptrace.display()))?;
    fs::set_permissions(&rules, Permissions::from_mode(0o440))?;
    let enter = r#"mount --bind sudoers /etc/sudoers && echo localhost >/proc/sys/kernel/hostname &&
                   exec setpriv --reuid=nobody --regid=nogroup --init-groups sudo -n "$@""#;
    let script = "id -u; id -ru; id -G; echo $USER $HOME; grep CapEff /proc/self/status; : >made";
    let mut command = Command::new("unshare");
    command.args(["--mount", "--uts", "sh", "-c", enter, "sh"]).arg(heaptrace).current_dir(directory);
    let finished = run(command.args(["-o", "report.json", "--", "sh", "-c", script]))?.success()?;
    assert_eq!(finished.stdout, "65534\n65534\n65534\nnobody /nonexistent\nCapEff:\t0000000000000000\n");
    for name in ["made", "report.json"] {
        let file = fs::metadata(directory.join(name))?;
        assert_eq!((file.uid(), file.gid()), (NOBODY, NOBODY), "{name}");
    }
    let profile = launcher.profile()?;
    assert!(profile.json["processes"].as_array().is_some_and(|all| all.len() >= 5), "{profile}");
    Ok(())
}
