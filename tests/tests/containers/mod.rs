//! Targets in other namespaces, and heaptrace in one.

mod memory_limit;

use std::fs;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::container::Container;
use heaptrace_tests::counted::{Attach, Counts, program, ready};
use heaptrace_tests::family::Family;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Trace, both_ways, heaptrace_path, run};
use tempfile::TempDir;

both_ways!(a_contained_target_is_traced_by_its_host_pid, heaptrace_runs_in_a_pid_namespace);

/// The container, and so every file of it, is gone before the report.
fn a_contained_target_is_traced_by_its_host_pid(attach: Attach) -> Result<()> {
    let mut container = Container::start(&program("allocators.c").build()?, &["everything"])?;
    let trace =
        Trace::start(&mut attach.command(container.host_pid, &["--track-free", "--format", "json"])?)?;
    let counts = Counts::after_work(&mut container.process)?;
    container.process.finish()?.success()?;
    let profile = Profile::of(trace.finish()?)?;
    counts.check(&profile)?;
    for site in &profile.sites {
        let frame = &site.frames()[0];
        assert!(site.pid == container.host_pid && site.complete, "{profile}");
        assert_eq!(frame["module"], "/app/server");
        assert!(frame["file"].as_str().is_some_and(|file| file.ends_with("allocators.c")), "{frame}");
    }
    Ok(())
}

#[test]
fn its_children_are_listed_by_their_host_pids() -> Result<()> {
    let mut container = Container::start(&program("family.c").build()?, &["execs"])?;
    let flags = ["--track-free", "--follow-forks", "--format", "json"];
    let trace = Trace::start(&mut Attach::Best.command(container.host_pid, &flags)?)?;
    let inside = Family::after_work(&mut container.process)?;
    let profile = Profile::of(trace.finish()?)?;
    let mut pids: Vec<u32> = profile.sites.iter().map(|site| site.pid).collect();
    // Both namespaces number them in the order of their birth, though the host's numbers may wrap.
    pids.sort_by_key(|pid| pid.wrapping_sub(container.host_pid));
    pids.dedup();
    assert_eq!((pids.len(), pids.first()), (7, Some(&container.host_pid)), "{profile}");
    Family(pids.into_iter().zip(inside.0.into_values()).collect()).check(&profile)
}

fn in_pid_namespace(script: &str) -> Result<Command> {
    let mut command = Command::new("unshare");
    command.args(["-p", "-f", "--mount-proc", "sh", "-c", script]).env("HEAPTRACE", heaptrace_path()?);
    Ok(command)
}

fn read_report(directory: &TempDir) -> Result<Profile> {
    Profile::from_json(serde_json::from_slice(&fs::read(directory.path().join("report.json"))?)?)
}

fn heaptrace_runs_in_a_pid_namespace(attach: Attach) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let script = r#"exec 3<&0; "$TARGET" everything <&3 &
                    echo $! >pid; until [ -e go ]; do sleep 0.1; done
                    "$HEAPTRACE" -p $! --track-free -o report.json"#;
    let mut command = attach.apply(in_pid_namespace(script)?);
    command.env("TARGET", program("allocators.c").build()?).current_dir(&directory);
    let mut shell = ready(&mut command)?;
    fs::write(directory.path().join("go"), "")?;
    shell.stderr.wait_for("Tracing")?;
    let counts = Counts::after_work(&mut shell)?;
    shell.finish()?.success()?;
    let profile = read_report(&directory)?;
    let pid: u32 = fs::read_to_string(directory.path().join("pid"))?.trim().parse()?;
    assert!(profile.sites.iter().all(|site| site.pid == pid && site.complete), "{profile}");
    counts.check(&profile)
}

#[test]
fn there_it_follows_a_commands_children() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut command =
        in_pid_namespace(r#"exec "$HEAPTRACE" --track-free -o report.json -- "$TARGET" execs"#)?;
    let mut trace = ready(command.env("TARGET", program("family.c").build()?).current_dir(&directory))?;
    let family = Family::after_work(&mut trace)?;
    trace.finish()?.success()?;
    assert_eq!(family.0.len(), 7);
    family.check(&read_report(&directory)?)
}

/// Its pids would name other processes than those that `/proc` describes.
#[test]
fn a_proc_of_another_namespace_is_refused() -> Result<()> {
    let mut command = Command::new("unshare");
    let stderr =
        run(command.args(["-p", "-f"]).arg(heaptrace_path()?).args(["--", "true"]))?.exited_with(1)?.stderr;
    assert!(stderr.contains("/proc") && stderr.contains("namespace"), "{stderr}");
    Ok(())
}
