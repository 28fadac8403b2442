//! Follows the advice of `why` and `arenas`: each command must work for whoever was given it.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::user::User;
use heaptrace_tests::{Process, Trace, heaptrace, heaptrace_path, run};
use serde_json::Value;

use super::{GROWTH, assert_line, grow, target, watch};

type Runner<'a> = &'a dyn Fn() -> Result<Command>;

/// The next steps of `why` while the target grows and afterwards, and those of `arenas`.
fn steps(target: &mut Process, heaptrace: Runner) -> Result<BTreeSet<String>> {
    let json = ["--format=json", "-p", &target.pid().to_string()].map(String::from);
    let trace = Trace::start(heaptrace()?.arg("why").args(&json))?;
    grow(target)?;
    let mut reports = vec![trace.stop()?.success()?.json()?];
    for command in [&["why", "--duration=0.1"][..], &["arenas"]] {
        reports.push(run(heaptrace()?.args(command).args(&json))?.success()?.json()?);
    }
    let all = reports.iter().flat_map(|report| report["verdict"]["next_steps"].as_array()).flatten();
    Ok(all.filter_map(Value::as_str).map(String::from).collect())
}

/// Runs the command that ends each step, if there is one, and cuts a trace short. Gives those that ran.
fn follow(steps: &BTreeSet<String>, user: Runner) -> Result<String> {
    let (mut ran, directory) = (String::new(), tempfile::tempdir()?);
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o777))?;
    let mut lines = Vec::from_iter(steps.iter().filter_map(|step| Some(step.rsplit_once(": ")?.1)));
    lines.sort_by_key(|line| line.contains("--base"));
    for line in lines {
        let words: Vec<&str> = line.split(' ').collect();
        let (mut command, arguments) = match words[..] {
            ["sudo", "heaptrace", ..] => (heaptrace()?, &words[2..]),
            ["heaptrace", ..] => (user()?, &words[1..]),
            _ => continue,
        };
        command.args(arguments).current_dir(&directory);
        let finished =
            if arguments[0] == "objects" { run(&mut command) } else { Trace::start(&mut command)?.stop() };
        ensure!(!finished?.success()?.stdout.is_empty() || line.contains(" -o "), "{line} gave no report");
        ran += &format!("{line}\n");
    }
    Ok(ran)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "one of {parts:?} is not in:\n{text}");
}

#[test]
fn every_command_runs_for_root() -> Result<()> {
    let mut ran = String::new();
    for ways in [&["in_use"][..], &["workers", "mapped"]] {
        let mut target = target(ways)?;
        ran += &follow(&steps(&mut target, &heaptrace)?, &heaptrace)?;
    }
    assert_has(
        &ran,
        &["--check-leaks", "objects", "--growth", "--resident --tree", "--duration 10m", "--base"],
    );
    assert!(!ran.contains("sudo"), "{ran}");
    Ok(())
}

/// Root as a container has it, with this capability alone.
fn root_with(capability: &str) -> Result<Command> {
    let mut command = Command::new("setpriv");
    command.arg(format!("--bounding-set=-all,+{capability}")).arg("--inh-caps=-all").arg(heaptrace_path()?);
    Ok(command)
}

#[test]
fn root_with_only_ptrace_gets_what_works_and_no_sudo() -> Result<()> {
    let root = || root_with("sys_ptrace");
    for (way, works) in [("in_use", "heaptrace objects -p"), ("mapped", "heaptrace why -p")] {
        let mut target = target(&[way])?;
        let (steps, pid) = (steps(&mut target, &root)?, target.pid().to_string());
        assert_has(&follow(&steps, &root)?, &[works]);
        let mut said = format!("{steps:?}");
        assert_has(&said, &["A trace would tell more", "CAP_BPF"]);
        for command in [
            &["why", "--duration=0.1"][..],
            &["why", "--fast", "--duration=0.1"],
            &["--track-free"],
            &["on"],
            &["doctor"],
        ] {
            let finished = run(root()?.args(command).args(["-p", &pid]))?;
            said += &(finished.stdout + &finished.stderr);
        }
        assert!(!said.contains("sudo"), "{said}");
        let patching = if cfg!(target_arch = "x86_64") { "ok    --fast" } else { "warn  --fast" };
        assert_has(&said, &[patching, "ok    ptrace"]);
    }
    Ok(())
}

#[test]
fn root_without_ptrace_is_not_sent_to_sudo_either() -> Result<()> {
    let user = User::new(heaptrace_tests::user::NOBODY)?;
    let target = ready(&mut user.command(user.install(&program("grows.c"))?))?;
    for command in [&["why", "--duration=0.1"][..], &["arenas"], &["objects"], &["--track-free"], &["doctor"]]
    {
        let finished = run(root_with("kill")?.args(command).args(["-p", &target.pid().to_string()]))?;
        let said = finished.stdout + &finished.stderr;
        assert!(said.contains("CAP_SYS_PTRACE") && !said.contains("ok    ptrace"), "{command:?}: {said}");
        assert!(!said.contains("sudo") && !said.contains("as root"), "{command:?}: {said}");
    }
    Ok(())
}

#[test]
fn a_plain_user_gets_sudo_where_it_is_needed() -> Result<()> {
    let user = User::new(heaptrace_tests::user::NOBODY)?;
    let (own, grows) = (|| Ok(user.heaptrace()), user.install(&program("grows.c"))?);
    let mut target = ready(user.command(&grows).arg("in_use"))?;
    let ran = follow(&steps(&mut target, &own)?, &own)?;
    assert_has(&ran, &["heaptrace why", "--fast", "sudo heaptrace -p"]);
    assert_eq!(ran.contains("sudo heaptrace why"), !cfg!(target_arch = "x86_64"), "{ran}");
    let mut waiting = ready(user.waiting(&grows)?.arg("in_use"))?;
    let ran = follow(&steps(&mut waiting, &own)?, &own)?;
    assert!(ran.lines().any(|line| line.starts_with("heaptrace -p")), "{ran}");
    Ok(())
}

#[test]
fn locked_files_are_not_said_to_be_reclaimable() -> Result<()> {
    let mut target = target(&["files", "locked"])?;
    let report = watch(&mut target, &["why"])?.stdout;
    assert_eq!(target.memory("VmLck")?, GROWTH);
    assert_line(&report, 2, &["mapped files that are locked in memory"]);
    let arenas = run(heaptrace()?.args(["arenas", "-p", &target.pid().to_string()]))?.success()?.stdout;
    for said in [report, arenas] {
        assert_has(&said, &["64.0 MiB of it is locked"]);
        assert!(!said.contains("no kill") && !said.contains("can reclaim"), "{said}");
    }
    Ok(())
}

#[test]
fn malloc_trim_is_not_promised_for_a_locked_heap() -> Result<()> {
    let mut target = target(&["held_free", "lock_all"])?;
    let report = watch(&mut target, &["why"])?.stdout;
    assert_has(&report, &["since the heap is locked"]);
    let before = target.memory("VmRSS")?;
    target.send("")?;
    target.stdout.wait_for("trimmed")?;
    assert!(target.memory("VmRSS")? > before - GROWTH / 16, "{before}");
    Ok(())
}

#[test]
fn another_allocators_statistics_come_as_advised() -> Result<()> {
    for (library, heading) in
        [("libtcmalloc_minimal.so.4", "Bytes in use"), ("libmimalloc.so.2", "heap stats")]
    {
        let mut command = program("grows.c").command()?;
        let report = watch(&mut ready(command.arg("in_use").env("LD_PRELOAD", library))?, &["why"])?.stdout;
        let variable = report.split(' ').find_map(|word| word.strip_suffix("=1")).context(report.clone())?;
        assert_has(&run(command.env(variable, "1"))?.success()?.stderr, &[heading]);
    }
    Ok(())
}
