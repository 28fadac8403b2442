//! C, C++ and Rust.

use anyhow::Result;
use heaptrace_tests::cores::gcore;
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::{Program, heaptrace, require_guest, run};

use super::*;
use crate::fast::unharmed::start_patched;

fn cxx(flags: &[&str]) -> Result<Command> {
    Program::cxx("holders.cpp").flags(flags).command()
}

#[test]
fn each_container_of_cxx_is_one_step_of_a_path() -> Result<()> {
    for flags in [&["-g", "-O2"][..], &["-g", "-O0"], &["-gdwarf-4", "-gz", "-O1", "-no-pie"]] {
        let (process, truth) = start_idle(&mut cxx(flags)?)?;
        assert_holders(&census(&process, &["--no-stop"])?, "", &truth);
        let text = objects(&process, &[])?.stdout;
        assert_answer(&text, &["is held by g_server.sessions, an unordered_map of 3,000 Session."]);
        assert!(
            text.contains("g_head, 9,000 linked Link")
                && text.contains("g_server.by_age, a map of 3,000 Session"),
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn each_container_of_rust_is_one_step_of_a_path() -> Result<()> {
    for flags in [&["-g", "-O"][..], &["-g"]] {
        let (process, truth) = start_idle(&mut Program::rust("holders.rs").flags(flags).command()?)?;
        assert_holders(&census(&process, &["--no-stop"])?, "", &truth);
        assert_answer(
            &objects(&process, &[])?.stdout,
            &["held by holders::SESSIONS, a HashMap of 3,000 Session."],
        );
    }
    Ok(())
}

#[test]
fn without_types_a_path_has_symbols_offsets_and_classes() -> Result<()> {
    let (process, truth) = start_idle(&mut cxx(&["-O2"])?)?;
    let report = census(&process, &[])?;
    for (path, variable) in [
        ("g_server+0x20", "g_server.sessions"),
        ("g_head", "g_head"),
        ("registry::instances", "registry::instances"),
    ] {
        assert!(
            is_near(&holder(&report, path)["bytes"], truth[variable]),
            "{path}: {truth:?}\n{}",
            summary(&report)
        );
    }
    assert!(summary(&report).contains("->Recorder+0x8"), "{}", summary(&report));
    let (process, truth) = start_idle(&mut cxx(&["-O2", "-s"])?)?;
    let report = census(&process, &[])?;
    let first = &holders(&report)[0];
    assert!(
        first["path"].to_string().contains("holders+0x")
            && is_near(&first["bytes"], truth["g_server.sessions"]),
        "{}",
        summary(&report)
    );
    Ok(())
}

#[test]
fn jemallocs_heap_is_read_too() -> Result<()> {
    let (process, truth) = start_idle(cxx(&["-g", "-O2"])?.env("LD_PRELOAD", "libjemalloc.so.2"))?;
    let report = census(&process, &[])?;
    assert_holders(&report, "", &truth);
    assert!(
        report["pause_ms"].is_null() && report["unreached"]["bytes"].as_u64() < Some(1 << 20),
        "{}",
        summary(&report)
    );
    Ok(())
}

/// This much also holds on aarch64, where jemalloc has larger pages and its tree is used from the other end.
#[test]
fn the_three_largest_are_right_on_jemalloc() -> Result<()> {
    let (process, truth) = start_idle(cxx(&["-g", "-O2"])?.env("LD_PRELOAD", "libjemalloc.so.2"))?;
    let report = census(&process, &[])?;
    for (rank, path) in ["g_server.sessions", "g_server.by_age", "g_head"].into_iter().enumerate() {
        let found = &holders(&report)[rank];
        assert!(
            found["path"] == path && is_near(&found["bytes"], truth[path]),
            "{truth:?}\n{}",
            summary(&report)
        );
    }
    Ok(())
}

/// It takes Linux 6.7.
#[test]
#[ignore = "runs in a guest"]
fn a_vast_reservation_is_passed_over() -> Result<()> {
    require_guest()?;
    let process = ready(&mut program("reservation.c").flags(["-ljemalloc"]).command()?)?;
    let report = census(&process, &[])?;
    let first = &holders(&report)[0];
    assert!(first["path"] == "kept" && is_near(&first["bytes"], 2000 << 10), "{}", summary(&report));
    let arenas = run(heaptrace()?.args(["arenas", "-p", &process.pid().to_string()]))?.success()?.stdout;
    assert!(arenas.contains("jemalloc"), "{arenas}");
    Ok(())
}

#[test]
fn host_only_jemallocs_heap_is_read_while_threads_take_and_free_extents() -> Result<()> {
    let process = start_patched("storm", &["-ljemalloc"])?;
    for _ in 0..10 {
        let report = census(&process, &[])?;
        assert!(!holders(&report).is_empty(), "{}", summary(&report));
    }
    Ok(())
}

#[test]
fn host_only_a_core_has_the_same_holders() -> Result<()> {
    for library in ["", "libjemalloc.so.2"] {
        let ((process, truth), directory) =
            (start_idle(cxx(&["-g", "-O2"])?.env("LD_PRELOAD", library))?, tempfile::tempdir()?);
        let core = gcore(&process, directory.path())?;
        assert_holders(
            &run(heaptrace()?.args(["objects", "--format=json"]).arg(core))?.success()?.json()?,
            "",
            &truth,
        );
    }
    Ok(())
}

#[test]
fn host_only_the_three_largest_are_right_in_twenty_runs_at_full_speed() -> Result<()> {
    for library in ["", "libjemalloc.so.2"] {
        let (process, mut truth) = start(cxx(&["-g", "-O2"])?.arg("churn").env("LD_PRELOAD", library))?;
        truth.retain(|_, bytes| *bytes > 10 << 20);
        assert_eq!(truth.len(), 3);
        for _ in 0..20 {
            assert_holders(&census(&process, &["--no-stop"])?, "", &truth);
        }
    }
    Ok(())
}

#[test]
fn a_leak_is_the_answer_when_it_is_larger_than_any_holder() -> Result<()> {
    let process = ready(Program::c("big_heap.c").command()?.args(["ordered", "40000"]))?;
    let report = census(&process, &["--no-stop"])?;
    assert!(
        report["unreached"]["count"].as_u64().is_some_and(|it| it.abs_diff(20_000) <= 100),
        "{}",
        summary(&report)
    );
    let answer = objects(&process, &["--no-stop"])?.stdout;
    assert_answer(&answer, &["is held by", "nothing points to it"]);
    Ok(())
}

#[test]
fn a_heap_that_cannot_be_listed_is_not_passed_off_as_small() -> Result<()> {
    let mut process = ready(program("grows.c").command()?.arg("mapped"))?;
    process.send("")?;
    process.stdout.wait_for("done")?;
    assert_answer(&objects(&process, &[])?.stdout, &["Most of it, 64.", "is in no object"]);
    Ok(())
}
