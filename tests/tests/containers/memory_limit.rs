//! heaptrace never causes a kill for memory. The kernel's count of kills is the witness.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Trace, heaptrace, heaptrace_path, require_guest, run};

const MIB: u64 = 1 << 20;

/// A target with its library waiting, in a cgroup whose parent has the limit.
struct Scene {
    target: Process,
    outer: PathBuf,
}

fn inside(outer: &Path, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", r#"echo $$ >"$0/inner/cgroup.procs" && exec "$@""#]).arg(outer).arg(program.as_ref());
    command
}

impl Scene {
    fn new(name: &str, block_bytes: u64) -> Result<Self> {
        require_guest()?;
        fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
        let outer = Path::new("/sys/fs/cgroup").join(name);
        fs::create_dir_all(outer.join("inner"))?;
        let library = run(heaptrace()?.arg("library"))?.success()?.stdout;
        let mut command = inside(&outer, program("holder.c").build()?);
        let target = ready(command.arg(block_bytes.to_string()).env("LD_PRELOAD", library.trim()))?;
        Ok(Self { target, outer })
    }

    fn limit(&self, bytes: u64) -> Result<()> {
        Ok(fs::write(self.outer.join("memory.max"), bytes.to_string())?)
    }

    fn used(&self) -> Result<u64> {
        Ok(fs::read_to_string(self.outer.join("memory.current"))?.trim().parse()?)
    }

    fn aim(&self, mut command: Command, words: &str) -> Command {
        command.args(words.split(' ')).args(["-p", &self.target.pid().to_string()]);
        command
    }

    fn beside(&self, words: &str) -> Result<Command> {
        Ok(self.aim(inside(&self.outer, heaptrace_path()?), words))
    }

    /// Has the target take more, and checks that nothing was killed so far.
    fn hold(&mut self, mebibytes: u64) -> Result<()> {
        self.target.send(&mebibytes.to_string())?;
        self.target.stdout.wait_for("held")?;
        let events = fs::read_to_string(self.outer.join("memory.events"))?;
        ensure!(events.lines().any(|line| line == "oom_kill 0"), "{events}");
        Ok(())
    }
}

#[test]
#[ignore = "runs in a guest"]
fn with_little_room_each_command_works_or_says_why_not() -> Result<()> {
    let mut scene = Scene::new("little-room", 1 << 16)?;
    scene.hold(16)?;
    let used = scene.used()?;
    for (room, words, outcome) in [
        (3, "arenas", "is left"),
        (12, "--track-free --duration=1", "a trace needs"),
        (12, "why --duration=1", ""),
        (12, "objects", ""),
        (24, "--preload --track-free --duration=1", "Memory is short"),
        (52, "--track-free --duration=1", "a trace needs"),
        (84, "--track-free --duration=1", "Memory is short"),
    ] {
        scene.limit(used + room * MIB)?;
        let done = run(&mut scene.beside(words)?)?;
        assert!(done.stderr.contains(outcome), "{words}: {}", done.stderr);
        done.exited_with((room == 3 || outcome == "a trace needs").into())?;
        scene.hold(0)?;
    }
    Ok(())
}

/// The target fits by itself, but not beside heaptrace.
#[test]
#[ignore = "runs in a guest"]
fn a_trace_makes_way_for_a_growing_target_and_reports() -> Result<()> {
    let mut scene = Scene::new("growing-target", 1 << 16)?;
    let alone = scene.used()?;
    let mut trace = Trace::start(&mut scene.beside("--track-free --format=json")?)?;
    scene.limit(alone + 96 * MIB)?;
    let mut held = 0;
    while trace.is_running()? && !trace.stderr.text().contains("ended early") {
        scene.hold(1)?;
        held += 1;
    }
    let profile = Profile::of(trace.finish()?)?;
    assert!(profile.notes("of memory was left") && profile.totals_through("hold").count > 0, "{profile}");
    scene.hold(88 - held)
}

/// Its tables take more for such a block than the target does.
#[test]
#[ignore = "runs in a guest"]
fn a_trace_ends_before_its_tables_fill_the_room() -> Result<()> {
    let mut scene = Scene::new("growing-tables", 24)?;
    scene.limit(scene.used()? + 32 * MIB)?;
    let mut trace = Trace::start(&mut scene.beside("--preload --track-free --format=json")?)?;
    while trace.is_running()? && !trace.stderr.text().contains("ended early") {
        scene.hold(1)?;
    }
    let profile = Profile::of(trace.finish()?)?;
    assert!(profile.notes("of memory was left") && profile.totals_through("hold").count > 0, "{profile}");
    scene.hold(0)
}

#[test]
#[ignore = "runs in a guest"]
fn a_daemon_gives_up_its_report_before_the_target_lacks_the_room() -> Result<()> {
    let mut scene = Scene::new("daemon", 1 << 16)?;
    scene.limit(scene.used()? + 32 * MIB)?;
    run(&mut scene.beside("on --preload --track-free")?)?.success()?;
    scene.hold(30)
}

#[test]
#[ignore = "runs in a guest"]
fn from_outside_the_librarys_ring_is_not_forced_on_a_full_target() -> Result<()> {
    let mut scene = Scene::new("full-target", 24)?;
    scene.limit(scene.used()? + 3 * MIB)?;
    let said = run(&mut scene.aim(heaptrace()?, "--preload --track-free"))?.exited_with(1)?.stderr;
    assert!(said.contains("of its memory limit"), "{said}");
    scene.hold(1)
}

#[test]
fn heaptrace_is_the_first_to_be_killed_and_its_command_is_not() -> Result<()> {
    let mut command = Command::new("choom");
    command.args(["-n", "123", "--"]).arg(heaptrace_path()?).args(["--preload", "-o", "stderr", "--"]);
    command.args(["sh", "-c", "cat /proc/$PPID/oom_score_adj /proc/$$/oom_score_adj"]);
    assert_eq!(run(&mut command)?.success()?.stdout, "1000\n123\n");
    Ok(())
}
