//! CPython. `cargo xtask runtimes` runs these on each version.

use anyhow::Result;
use heaptrace_tests::cores::gcore;
use heaptrace_tests::{heaptrace, run};

use super::*;

const WAYS: &str = "catalog.cache catalog.history Product.registry slotted.rows record.<closure>.seen price \
                    remember.__defaults__[…] work.<locals>.batch consume.<locals>.backlog stream.<locals>.pending head tags \
                    settings[…] fail.<locals>.attachment garbage";

fn check(report: &Value, truth: &Truth) {
    let mut truth = truth.clone();
    assert!(
        is_near(&report["garbage"]["bytes"], truth.remove("garbage").unwrap()),
        "{truth:?} {}",
        report["garbage"]
    );
    // The interpreter's own variables are larger than the smallest of these.
    for (path, bytes) in truth {
        let found = holder(report, &format!("__main__.{path}"));
        assert!(
            is_near(&found["bytes"], bytes) && found["runtime"] == "python",
            "{path} has {bytes}:\n{}",
            summary(report)
        );
    }
    assert!(report["unreached"]["bytes"].as_u64() < Some(1 << 20), "{}", summary(report));
}

#[test]
fn each_way_of_keeping_memory_has_its_name_and_its_size() -> Result<()> {
    for allocator in ["pymalloc", "malloc"] {
        let (process, truth) =
            start_idle(python("holders.py").args(WAYS.split_whitespace()).env("PYTHONMALLOC", allocator))?;
        let report = census(&process, &[])?;
        check(&report, &truth);
        for group in report["types"].as_array().into_iter().flatten() {
            let held =
                group["holders"].as_array().into_iter().flatten().filter_map(|it| it["bytes"].as_u64());
            assert!(Some(held.sum()) <= group["bytes"].as_u64(), "{group:#}");
        }
        assert!(report["pause_ms"].is_null() && !report.to_string().contains("hunter2"), "{report:#}");
        let text = objects(&process, &["-n0"])?.stdout;
        assert_answer(&text, &["is held by __main__.catalog.cache, a dict of 4,000 Product."]);
        for line in [
            "price, an lru_cache of 4,000 bytes objects",
            "head, 4,000 linked Node",
            "history, a deque of 4,000 Product",
        ] {
            assert!(text.contains(line), "no {line} in\n{text}");
        }
    }
    Ok(())
}

#[test]
fn keys_are_shown_only_on_request() -> Result<()> {
    let (process, _) = start_idle(python("holders.py").arg("settings[…]"))?;
    assert_answer(
        &objects(&process, &["--show-contents"])?.stdout,
        &["__main__.settings[\"hunter2_is_data\"], a list of 4,000 Product"],
    );
    Ok(())
}

#[test]
fn host_only_a_core_has_the_same_holders() -> Result<()> {
    let ((process, truth), directory) =
        (start_idle(python("holders.py").args(WAYS.split_whitespace()))?, tempfile::tempdir()?);
    let core = gcore(&process, directory.path())?;
    check(&run(heaptrace()?.args(["objects", "--format=json"]).arg(core))?.success()?.json()?, &truth);
    Ok(())
}

#[test]
fn host_only_debians_three_largest_are_right_in_twenty_runs_at_full_speed() -> Result<()> {
    let (process, truth) = start(&mut python("churn.py"))?;
    for _ in 0..20 {
        assert_holders(&census(&process, &[])?, "__main__.", &truth);
    }
    Ok(())
}

#[test]
fn dictionaries_inside_others_are_no_linked_structure() -> Result<()> {
    let process = python_code(
        "class Connection: pass\nstate = {1: {2: Connection()}}\nstate[1][2].log = [{'sql': '%01000d' % n} for n in range(8000)]\nprint('ready'); input()",
    )?;
    assert_answer(&objects(&process, &[])?.stdout, &["__main__.state[…][…].log, a list of 8,000 dict."]);
    Ok(())
}

#[test]
fn tasks_that_pile_up_go_by_the_variable_of_their_coroutine() -> Result<()> {
    let process = python_code(
        "import asyncio\nasync def wait(body): await asyncio.sleep(3600)\nasync def main():\n    for n in range(1500): asyncio.create_task(wait('%020000d' % n))\n    await asyncio.sleep(0); print('ready'); input()\nasyncio.run(main())",
    )?;
    assert_answer(&objects(&process, &[])?.stdout, &["__main__.wait.<locals>.body, 1,500 str."]);
    Ok(())
}

#[test]
fn an_extensions_blocks_count_for_its_object() -> Result<()> {
    let process = python_code(
        "import io\nlog = io.StringIO()\nlog.write('x' * 5_000_000); log.seek(0); log.write('y')\nprint('ready'); input()",
    )?;
    let report = census(&process, &[])?;
    assert!(is_near(&holder(&report, "__main__.log")["bytes"], 20_000_000), "{}", summary(&report));
    Ok(())
}

#[test]
fn a_reference_that_was_never_released_is_a_leak_and_no_garbage() -> Result<()> {
    let process = python_code(
        "import ctypes\nfor n in range(2000): ctypes.pythonapi.Py_IncRef(ctypes.py_object([bytes(9999) + b'.']))\nprint('ready'); input()",
    )?;
    let report = census(&process, &[])?;
    assert!(
        is_near(&report["unreached"]["bytes"], 20_000_000)
            && report["garbage"]["bytes"].as_u64() < Some(1 << 20),
        "{}",
        summary(&report)
    );
    Ok(())
}

/// The program is a copy whose version number has been changed.
#[test]
fn host_only_debians_unknown_version_gets_a_reason_and_no_holder() -> Result<()> {
    let (directory, original) = (tempfile::tempdir()?, std::fs::read("/usr/bin/python3")?);
    let ask = |code: &str| {
        anyhow::Ok(
            run(Command::new("/usr/bin/python3").args(["-c", code]))?.success()?.stdout.trim().to_owned(),
        )
    };
    let symbols = run(Command::new("objdump").args(["-TF", "/usr/bin/python3"]))?.success()?.stdout;
    let address = symbols
        .lines()
        .find(|line| line.ends_with(" Py_Version"))
        .and_then(|line| u64::from_str_radix(&line[..16], 16).ok());
    let (at, version) =
        (address.unwrap() as usize - 0x40_0000, ask("import sys; print(sys.hexversion)")?.parse::<u32>()?);
    assert_eq!(original[at..at + 4], version.to_le_bytes());
    let (changed, copy) = (directory.path().join("changed"), directory.path().join("python3"));
    std::fs::write(&changed, [&original[..at + 2], &[99], &original[at + 3..]].concat())?;
    heaptrace_tests::copy_executable(&changed, &copy)?;
    std::fs::set_permissions(&copy, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    let process = heaptrace_tests::counted::ready(
        Command::new(copy).args(["-uc", "kept = list(range(10**6)); print('ready'); input()"]),
    )?;
    assert_answer(
        &objects(&process, &[])?.stdout,
        &["Its holders are not known: its Python is version 3.99"],
    );
    assert!(holders(&census(&process, &[])?).is_empty());
    Ok(())
}
