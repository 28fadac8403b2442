//! A report says how its target ended, and how far its cgroup's limit is.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::cgroup::Cgroup;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, heaptrace, run};

use super::{MIB, assert_line, target, watch};

/// Drop it after the process.
fn limited(process: &Process, limit: u64) -> Result<Cgroup> {
    let group = Cgroup::new("limited")?;
    group.limit(limit).and(group.add(process.pid())).map(|()| group)
}

#[test]
fn a_kill_for_memory_is_reported_as_one() -> Result<()> {
    for command in ["why", "--track-free"] {
        let mut target = target(&["in_use"])?;
        let _group = limited(&target, 48 * MIB)?;
        let trace = Trace::start(heaptrace()?.args([command, "-p", &target.pid().to_string()]))?;
        target.send("")?;
        let report = trace.finish()?.success()?.stdout;
        target.wait()?;
        assert_line(&report, 1, &["killed for memory", "limit of 48.0 MiB", "it last had"]);
        assert_line(&report, 2, &["in_use at grows.c"]);
    }
    Ok(())
}

#[test]
fn the_time_to_the_limit_follows_from_the_rate() -> Result<()> {
    let mut target = target(&["in_use"])?;
    let _group = limited(&target, 11 * 64 * MIB)?;
    let profile = Profile::of(watch(&mut target, &["why", "--format=json"])?)?;
    target.finish()?;
    let seconds =
        profile.json["limit"]["seconds_away"].as_f64().zip(profile.json["capture"]["duration_ms"].as_f64());
    assert!(seconds.is_some_and(|(away, ms)| (7.0..13.0).contains(&(away * 1000.0 / ms))), "{profile}");
    Ok(())
}

/// Waits to be put in a group, and makes that the root of a cgroup namespace, as a container's runtime does.
/// With `mount`, that root is all that its mounts show.
fn container(mount: bool, command: &Command, limit: u64) -> Result<(Process, Cgroup)> {
    const MOUNT: &str = r#"umount -l /sys/fs/cgroup
if grep -q :memory: /proc/self/cgroup; then
    mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory
    mount -t cgroup -o memory none /sys/fs/cgroup/memory
else
    mount -t cgroup2 none /sys/fs/cgroup
fi"#;
    let inside = format!("{}\nexec \"$@\"", if mount { MOUNT } else { "" });
    let mut shell = Command::new("sh");
    shell.args(["-ec", r#"read -r go; exec unshare --cgroup --mount sh -ec "$0" sh "$@""#, &inside]);
    let mut process = Process::spawn(shell.arg(command.get_program()).args(command.get_args()))?;
    let group = limited(&process, limit)?;
    process.send("")?;
    Ok((process, group))
}

#[test]
fn from_a_container_the_limit_is_the_targets_or_none() -> Result<()> {
    let limit_from_container = |mount, pid: u32| {
        let mut why = heaptrace()?;
        why.args(["why", "--duration=0.2", "--format=json", "-p", &pid.to_string()]);
        let (why, _group) = container(mount, &why, 900 * MIB)?;
        anyhow::Ok(why.finish()?.success()?.json()?["limit"]["bytes"].as_u64())
    };
    for target_mounts in [true, false] {
        let (mut target, _group) = container(target_mounts, Command::new("cat").arg("-"), 300 * MIB)?;
        target.send("ready")?;
        target.stdout.wait_for("ready")?;
        for mount in [true, false] {
            assert_eq!(
                limit_from_container(mount, target.pid())?,
                Some(300 * MIB),
                "{target_mounts} {mount}"
            );
        }
        let hide = ["-t", &target.pid().to_string(), "--mount", "umount", "-l", "/sys/fs/cgroup"];
        run(Command::new("nsenter").args(hide))?.success()?;
        assert_eq!(limit_from_container(true, target.pid())?, None);
        target.finish()?;
    }
    Ok(())
}

#[test]
fn a_status_and_a_signal_are_told_from_that() -> Result<()> {
    for (signal, words) in
        [(None, "exited with status 7"), (Some(libc::SIGKILL), "was ended by signal 9 (SIGKILL)")]
    {
        let mut target = target(&[])?;
        let trace = Trace::attach(target.pid(), &["--track-free"])?;
        match signal {
            Some(signal) => target.signal(signal)?,
            None => target.send("\n")?,
        }
        let report = trace.finish()?.success()?.stdout;
        assert!(report.contains(words) && !report.contains("OOM"), "{report}");
    }
    Ok(())
}
