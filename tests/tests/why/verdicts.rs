//! A program for each kind of memory, and mixtures.

use anyhow::Result;
use heaptrace_tests::counted::{patched_libc_offsets, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Trace, copy_executable, heaptrace, heaptrace_path, run};

use super::{GROWTH, MIB, assert_line, grow, is_near, profile, target, text, watch};

fn growth(profile: &Profile, kind: &str) -> Option<u64> {
    let memory = &profile.json["memory"];
    memory["end"][kind].as_u64()?.checked_sub(memory["start"][kind].as_u64().unwrap_or(0))
}

#[track_caller]
fn assert_cause(profile: &Profile, kind: &str, function: &str) {
    let verdict = &profile.json["verdict"];
    let cause = verdict["causes"].as_array().into_iter().flatten().find(|cause| cause["kind"] == kind);
    let is_named = cause
        .and_then(|cause| cause["caller"].as_str())
        .is_some_and(|it| it.starts_with(&format!("{function} at grows.c")));
    assert!(is_named && is_near(growth(profile, kind), GROWTH), "{function} should grow {kind}: {profile}");
    assert!(
        verdict["summary"].as_str().is_some_and(|it| it.contains(function))
            && verdict["next_steps"][0].is_string(),
        "{profile}"
    );
}

macro_rules! kinds {
    ($($name:ident: $ways:expr => $kind:literal by $function:literal;)*) => {$(
        #[test]
        fn $name() -> Result<()> {
            let profile = profile(&$ways, &["why"])?;
            assert_eq!(profile.json["verdict"]["kind"], $kind, "{profile}");
            assert_cause(&profile, $kind, $function);
            Ok(())
        }
    )*};
}

kinds! {
    a_leak: ["in_use"] => "in_use" by "in_use";
    a_leak_beside_an_untouched_block: ["in_use", "reserve"] => "in_use" by "in_use";
    freed_memory: ["held_free"] => "held_free" by "held_free";
    an_old_mapping: ["first_touch"] => "mapped" by "first_touch";
    shared_memory: ["shared"] => "shared" by "shared";
    lazily_freed_pages: ["lazy_free"] => "reclaimable" by "lazy_free";
    a_mapped_file: ["files"] => "files" by "files";
    threads: ["stacks"] => "stacks" by "deep_thread";
    workers_that_leak: ["workers", "in_use", "large"] => "in_use" by "in_use";
    workers_that_write_to_shared_pages: ["workers", "copies"] => "copy_on_write" by "copies";
    workers_forked_meanwhile: ["workers", "late", "copies"] => "copy_on_write" by "copies";
}

#[test]
fn a_mixture_names_the_code_of_both_kinds() -> Result<()> {
    for mixture in [
        [("in_use", "in_use"), ("mapped", "mapped")],
        [("reclaimable", "lazy_free"), ("mapped", "mapped")],
        [("shared", "system_v"), ("in_use", "in_use")],
    ] {
        let profile = profile(&mixture.map(|(_, way)| way), &["why"])?;
        mixture.iter().for_each(|(kind, function)| assert_cause(&profile, kind, function));
    }
    Ok(())
}

#[test]
fn the_screen_has_the_kernels_total_and_survives_saving() -> Result<()> {
    let (mut target, scratch) = (target(&["in_use"])?, tempfile::tempdir()?);
    let file = scratch.path().join("why.json");
    watch(&mut target, &["why", "-o", &file.to_string_lossy()])?;
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(&file)?)?;
    let total =
        saved["memory"]["end"].as_object().map(|kinds| kinds.values().filter_map(|it| it.as_u64()).sum());
    assert!(is_near(total, target.memory("VmRSS")?), "{saved}");
    assert_eq!(patched_libc_offsets(target.pid())?, [0; 0]);

    let screen = run(heaptrace()?.arg("report").arg(file))?.success()?.stdout;
    assert_line(&screen, 1, &["grows (pid", "resident, +64.", "MiB/s"]);
    assert_line(&screen, 2, &["heap memory in use", "by in_use at grows.c"]);
    assert!(screen.lines().count() <= 24 && screen.contains("--check-leaks"), "{screen}");
    Ok(())
}

#[test]
fn a_steady_family_is_explained_and_its_shared_pages_count_once() -> Result<()> {
    let family = target(&["workers", "large"])?;
    let profile = Profile::of(run(heaptrace()?.args([
        "why",
        "--duration=0.5",
        "--format=json",
        "-p",
        &family.pid().to_string(),
    ]))?)?;
    assert_eq!(profile.json["verdict"]["kind"], "steady", "{profile}");
    assert!(
        is_near(profile.json["memory"]["end"]["in_use"].as_u64(), GROWTH)
            && profile.json["memory"]["processes"] == 5,
        "{profile}"
    );
    Ok(())
}

#[test]
fn fast_names_who_keeps_the_blocks() -> Result<()> {
    assert_line(&text(&["in_use"], &["why", "--fast"])?, 2, &["allocated by in_use at grows.c"]);
    Ok(())
}

#[test]
fn without_root_it_says_what_it_can() -> Result<()> {
    use std::os::unix::{fs::PermissionsExt, process::CommandExt};
    const NOBODY: u32 = 65534;
    let scratch = tempfile::tempdir()?;
    std::fs::set_permissions(scratch.path(), PermissionsExt::from_mode(0o755))?;
    let as_nobody = |from: std::path::PathBuf, name: &str| -> Result<_> {
        copy_executable(&from, &scratch.path().join(name))?;
        let mut command = std::process::Command::new(scratch.path().join(name));
        command.uid(NOBODY).gid(NOBODY);
        Ok(command)
    };
    let own = ready(as_nobody(program("grows.c").build()?, "grows")?.arg("lazy_free"))?;
    for (name, mut target, kind) in [("own", own, "reclaimable"), ("another", target(&["shared"])?, "shared")]
    {
        let trace = Trace::start(as_nobody(heaptrace_path()?, name)?.args([
            "why",
            "--format=json",
            "-p",
            &target.pid().to_string(),
        ]))?;
        grow(&mut target)?;
        let profile = Profile::of(trace.stop()?)?;
        assert!(profile.json["verdict"]["kind"] == kind && profile.notes("needs root"), "{profile}");
        assert!(growth(&profile, kind) > Some(GROWTH - 4 * MIB), "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_a_runtimes_heap_is_named_with_the_users_line() -> Result<()> {
    let script = "import sys\nkept = []\ndef remember():\n    for n in range(40000): kept.append((n, str(n) * 40))\n\
                  print('ready', flush=True); input()\nfor _ in range(8): remember()\nprint('done', flush=True); input()";
    let mut python = ready(std::process::Command::new("/usr/bin/python3").args(["-c", script]))?;
    assert_line(&watch(&mut python, &["why"])?.stdout, 2, &["Python's arenas", "remember at <string>:4"]);
    Ok(())
}

#[test]
fn looking_at_a_forked_family_copies_none_of_its_pages() -> Result<()> {
    let family = target(&["workers", "large"])?;
    let share = || {
        let sums = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", family.pid()))?;
        let line = sums.lines().find_map(|line| line.strip_prefix("Pss_Anon:")).unwrap_or_default();
        anyhow::Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? << 10)
    };
    let before = share()?;
    for command in [
        &["why", "--duration=0.2"][..],
        &["arenas"],
        &["objects"],
        &["--tree", "--check-leaks", "--duration=0.2"],
    ] {
        run(heaptrace()?.args(command).args(["-p", &family.pid().to_string()]))?.success()?;
        assert!(
            before < GROWTH / 4 && share()? < before + MIB,
            "{command:?} took it from {before} to {}",
            share()?
        );
    }
    Ok(())
}

#[test]
fn an_orphan_and_shared_memory_that_is_only_written_are_seen() -> Result<()> {
    assert_cause(&profile(&["orphan", "mapped"], &["why"])?, "mapped", "mapped");
    let written = profile(&["written"], &["why"])?;
    assert!(
        written.json["verdict"]["kind"] == "shared" && is_near(growth(&written, "shared"), GROWTH),
        "{written}"
    );
    Ok(())
}
