use heaptrace_tests::require_guest;

use super::lines::grow;
use super::*;

#[test]
fn host_only_a_leak_has_its_variable_and_its_line_beside_a_larger_variable_and_more_garbage() -> Result<()> {
    let (mut process, _) = start_in(&plain().flags(["holders_profile.go"]), "growing")?;
    let line = format!("allocated by main.login at holders.go:{}", line_of("// allocates a session")?);
    let found = verdict(&mut process, &[], |process| grow(process, 10 * MIB))?;
    assert_verdict(&found, "runtime_heap", &["more is held by main.server.sessions, a map of ", &line]);
    assert_eq!(found["causes"][0]["is_estimate"], true);

    let directory = tempfile::tempdir()?;
    let base = directory.path().join("base.json").to_string_lossy().into_owned();
    objects(&process, &["-o", &base])?;
    grow(&mut process, 5 * MIB)?;
    process.suspend()?;
    let since = verdict(&mut process, &["--base", &base], |_| Ok(()))?;
    assert_verdict(
        &since,
        "runtime_heap",
        &["Since the base", "more is held by main.server.sessions", &line],
    );
    Ok(())
}

#[test]
fn a_pile_of_goroutines_has_its_go_statement() -> Result<()> {
    let (mut process, _) = start_in(&stripped_with_samples(), "piling")?;
    let started = format!("started by main.serve at holders.go:{}", line_of("// starts a goroutine")?);
    let waits =
        format!("wait in main.answer at holders.go:{} (chan send)", line_of("// waits for a reader")?);
    let growing = verdict(&mut process, &[], |process| until_resident(process, 3 * MIB))?;
    assert_verdict(&growing, "goroutines", &["goroutines that pile up", &started, &waits]);
    let (mut process, _) = start_in(&stripped_with_samples(), "goroutines 5000")?;
    process.suspend()?;
    assert_verdict(
        &verdict(&mut process, &[], |_| Ok(()))?,
        "goroutines",
        &["is held by 5,000 goroutines", &started],
    );
    Ok(())
}

#[test]
fn host_only_garbage_is_no_leak() -> Result<()> {
    let (mut process, _) =
        start(plain().command()?.arg("garbage").envs([("GOGC", "2000"), ("GOMEMLIMIT", "3GiB")]))?;
    let growing = verdict(&mut process, &[], |process| until_resident(process, 50 * MIB))?;
    assert_verdict(
        &growing,
        "garbage",
        &["growth is garbage, not a leak", "GOGC=2000", "GOMEMLIMIT is 3.0 GiB"],
    );
    process.suspend()?;
    let large = verdict(&mut process, &[], |_| Ok(()))?;
    assert_verdict(&large, "garbage", &["not a leak: only 20.", "GOGC=2000"]);
    assert!(is_near(&large["collector"]["live_bytes"], 20 * MIB), "{}", large["collector"]);
    Ok(())
}

#[test]
fn host_only_nor_is_free_memory() -> Result<()> {
    // An idle runtime would give it back within seconds.
    let (mut process, _) = start_in(&plain(), "freed")?;
    process.suspend()?;
    let found = verdict(&mut process, &[], |_| Ok(()))?;
    assert_verdict(&found, "held_free", &["that Go has not yet given back, not a leak", "GOGC=100"]);
    let (free, resident) = (number(&found["collector"]["free_bytes"]), process.memory("RssAnon")?);
    assert!((resident - resident / 10 - 8 * MIB..resident).contains(&free), "{free} of {resident}");
    Ok(())
}

#[test]
#[ignore = "runs in a guest"]
fn the_collectors_goal_is_set_against_the_limit_of_its_cgroup() -> Result<()> {
    require_guest()?;
    std::fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    std::fs::create_dir("/sys/fs/cgroup/go")?;
    std::fs::write("/sys/fs/cgroup/go/memory.max", "300M")?;
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"echo $$ >/sys/fs/cgroup/go/cgroup.procs && exec "$0" garbage"#])
        .arg(plain().build()?);
    let (mut process, _) = start(command.env("GOGC", "off"))?;
    until_resident(&mut process, 40 * MIB)?;
    process.suspend()?;
    let found = verdict(&mut process, &[], |_| Ok(()))?;
    assert_verdict(&found, "garbage", &["GOGC=off", "can pass its cgroup's limit of 300.0 MiB"]);
    assert!(found["next_steps"][0].as_str().is_some_and(|it| it.ends_with("GOMEMLIMIT=270MiB")), "{found}");
    Ok(())
}

#[test]
fn host_only_a_small_leak_is_named_while_garbage_fills_the_heap() -> Result<()> {
    let (mut process, _) = start(plain().command()?.arg("seeping").env("GOGC", "2000"))?;
    let found = verdict(&mut process, &[], |process| until_resident(process, 50 * MIB))?;
    assert_verdict(
        &found,
        "runtime_heap",
        &["more is held by main.server.sessions", "of the growth is garbage or free"],
    );
    Ok(())
}

#[test]
fn host_only_one_that_is_killed_meanwhile_still_has_its_line() -> Result<()> {
    let (mut process, _) = start_in(&stripped_with_samples(), "growing")?;
    let found = verdict(&mut process, &[], |process| {
        grow(process, 30 * MIB)?;
        process.signal(libc::SIGKILL)?;
        process.wait().map(drop)
    })?;
    assert_verdict(&found, "runtime_heap", &["more was allocated by main.login", "could be read only once"]);
    Ok(())
}
