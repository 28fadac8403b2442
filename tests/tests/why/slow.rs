//! Growth that resident memory hardly shows. The answer says what was measured, and what could have been missed.

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{program, ready, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{heaptrace, run};
use serde_json::json;

use super::{assert_line, watch};

const PROGRAM: &str = "creeps.c";

#[test]
fn five_megabytes_an_hour_are_found_and_named() -> Result<()> {
    let target = start(PROGRAM, &["drip"])?;
    let report =
        run(heaptrace()?.args(["why", "--duration=6", "-p", &target.pid().to_string()]))?.success()?.stdout;
    assert_line(
        &report,
        2,
        &["It grows slowly", "MiB/h", "heap memory in use", "allocated by drip at creeps.c"],
    );
    Ok(())
}

#[test]
fn host_only_a_slow_leak_of_pythons_small_objects_has_its_line_and_a_step_that_finds_it() -> Result<()> {
    let script = "import time\nseen = []\ndef remember(): seen.append('x' * 200 + str(len(seen)))\n\
                  for _ in range(20_000): remember()\nprint('ready')\nwhile True: remember(); time.sleep(0.005)";
    let target = ready(Command::new("/usr/bin/python3").args(["-uc", script]))?;
    let report =
        run(heaptrace()?.args(["why", "--duration=6", &target.pid().to_string()]))?.success()?.stdout;
    assert_line(&report, 2, &["It grows slowly", "Python's arenas", "remember at <string>:3"]);
    let step = report
        .lines()
        .find_map(|line| line.split_once("patch in the process: heaptrace "))
        .context(report.clone())?;
    let traced = run(heaptrace()?.args(step.1.split(' ')).arg("--duration=6"))?.success()?.stdout;
    assert_line(&traced, 2, &["remember at <string>:3"]);
    Ok(())
}

#[test]
fn with_no_probes_the_readings_find_it() -> Result<()> {
    let user = User::nobody()?;
    let target = ready(user.command(user.install(&program(PROGRAM))?).arg("drip"))?;
    let arguments = ["why", "--duration=5", "--format=json", "-p", &target.pid().to_string()];
    let profile = Profile::of(run(user.heaptrace().args(arguments))?)?;
    let verdict = &profile.json["verdict"];
    // A slow machine has time for fewer readings, and must then own up to the rate that it could not see.
    if profile.json["memory_history"]["readings"].as_u64() >= Some(5) || verdict["kind"] != "steady" {
        assert_eq!(verdict["kind"], "in_use", "{profile}");
    }
    assert!(verdict["sure_from_bytes_per_second"].as_f64() > Some(5e6 / 3600.0), "{profile}");
    Ok(())
}

#[test]
fn blocks_that_replace_older_ones_are_no_growth_and_the_limit_of_that_is_given() -> Result<()> {
    let target = start(PROGRAM, &["replace"])?;
    let scratch = tempfile::tempdir()?;
    let file = scratch.path().join("why.json");
    run(heaptrace()?.args(["why", "--duration=3", "-p", &target.pid().to_string(), "-o"]).arg(&file))?
        .success()?;
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(&file)?)?;
    let (rate, ms) = (&saved["verdict"]["sure_from_bytes_per_second"], &saved["capture"]["duration_ms"]);
    let least = rate.as_f64().zip(ms.as_f64()).map_or(0.0, |(rate, ms)| rate * ms / 1000.0);
    assert!(saved["verdict"]["kind"] == "steady" && (least / 1024.0 - 512.0).abs() < 1.0, "{saved:#}");
    let report = run(heaptrace()?.arg("report").arg(file))?.success()?.stdout;
    assert_line(
        &report,
        2,
        &["No growth stood out (heap in use", "sockets +0", "can miss growth under", "MiB/h"],
    );
    Ok(())
}

#[test]
fn sockets_and_other_descriptors_that_pile_up_are_the_answer() -> Result<()> {
    let report = watch(&mut start(PROGRAM, &["sockets"])?, &["why"])?.stdout;
    assert_line(&report, 2, &["Its sockets went from 46 to 206.", "can miss growth under"]);
    let mut target = start(PROGRAM, &["files"])?;
    let profile = Profile::of(watch(&mut target, &["why", "--format=json"])?)?;
    let open = std::fs::read_dir(format!("/proc/{}/fd", target.pid()))?.count();
    assert_eq!(profile.json["verdict"]["kind"], "kernel", "{profile}");
    assert_eq!(
        profile.json["verdict"]["counts"]["other_descriptors"],
        json!([open - 160, open]),
        "{profile}"
    );
    Ok(())
}
