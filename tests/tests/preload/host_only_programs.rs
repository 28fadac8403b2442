//! Real programs.

use std::process::Command;

use anyhow::Result;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{Process, run};

use super::{attach, launcher, report};

fn has_source(profile: &Profile, function: &str, line: u64) -> bool {
    profile.sites[0].frame(function).is_some_and(|frame| frame["line"] == line)
}

#[test]
fn a_compiler_gives_the_same_object_and_whole_stacks() -> Result<()> {
    let user = User::nobody()?;
    std::fs::write(user.path("a.c"), "#include <stdio.h>\nint main(void) { return puts(\"a\"); }\n")?;
    run(user.command("gcc").args(["-O2", "-c", "a.c", "-o", "plain.o"]))?.success()?;
    run(launcher(&user, &["--stack-depth=256"], "gcc").args(["-O2", "-c", "a.c", "-o", "traced.o"]))?
        .success()?;
    assert!(std::fs::read(user.path("plain.o"))? == std::fs::read(user.path("traced.o"))?);
    let profile = report(&user)?;
    let processes = profile.json["processes"].to_string();
    assert!(processes.contains(r#""cc1""#) && processes.contains(r#""as""#), "{profile}");
    assert!(
        profile.totals.count > 5000 && profile.lost_events == 0 && profile.complete_share() > 0.99,
        "{profile}"
    );
    assert!(!profile.notes("not counted") && !profile.notes("handed out again"), "{profile}");
    Ok(())
}

#[test]
fn python_names_the_line_that_keeps_arrays() -> Result<()> {
    let user = User::nobody()?;
    let script = "import numpy, os\nkept = []\ndef keep():\n    kept.append(numpy.ones(100_000))\n\
                  for _ in range(50): keep()\nos._exit(0)\n";
    std::fs::write(user.path("app.py"), script)?;
    run(launcher(&user, &["--min-size=10k"], "/usr/bin/python3").arg("app.py"))?.success()?;
    let profile = report(&user)?;
    assert!(
        has_source(&profile, "keep", 4) && profile.totals_through("keep").live_bytes == Some(40_000_000),
        "{profile}"
    );
    Ok(())
}

#[test]
fn redis_on_its_jemalloc_keeps_what_it_says() -> Result<()> {
    let user = User::nobody()?;
    let mut redis = Process::spawn(user.waiting("redis-server")?.args([
        "--port",
        "0",
        "--unixsocket",
        "socket",
        "--save",
        "",
    ]))?;
    redis.stdout.wait_for_text("eady to accept connections")?;
    let trace = attach(&user, &redis, &["--track-free"])?;
    let load = ["-s", "socket", "-t", "set", "-P", "16", "-r", "100000000", "-d", "3000", "-n", "3200"];
    run(user.command("redis-benchmark").args(load))?.success()?;
    let keys: u64 =
        run(user.command("redis-cli").args(["-s", "socket", "dbsize"]))?.success()?.stdout.trim().parse()?;
    let profile = Profile::of(trace.stop()?)?;
    let values = profile.sites.iter().filter(|site| (3000..3100).contains(&site.max_size) && site.complete);
    assert_eq!(values.filter_map(|site| site.totals.live_count).sum::<u64>(), keys, "{profile}");
    assert!(keys > 3000 && profile.lost_events == 0, "{profile}");
    Ok(())
}

/// As root, whose Rust it is.
#[test]
fn cargo_test_names_the_test_that_leaks() -> Result<()> {
    let user = User::new(0)?;
    std::fs::write(
        user.path("Cargo.toml"),
        "[package]\nname = 'small'\nedition = '2024'\n[lib]\npath = 'lib.rs'\ndoctest = false\n",
    )?;
    std::fs::write(
        user.path("lib.rs"),
        "#[test]\nfn forgets() {\n    std::mem::forget(vec![1u8; 50 << 20]);\n}\n",
    )?;
    let sysroot = run(Command::new("rustc").args(["--print", "sysroot"]))?.success()?.stdout;
    let mut cargo = launcher(&user, &[], format!("{}/bin/cargo", sysroot.trim()));
    cargo
        .args(["test", "--offline"])
        .env("RUSTC", format!("{}/bin/rustc", sysroot.trim()))
        .env_remove("CARGO_TARGET_DIR");
    assert!(run(&mut cargo)?.success()?.stdout.contains("1 passed"));
    let profile = report(&user)?;
    assert!(has_source(&profile, "small::forgets", 3) && profile.lost_events == 0, "{profile}");
    Ok(())
}
