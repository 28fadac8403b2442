//! Frames are named from the code that ran, whatever becomes of its file.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Attach, Counts, program, ready, start};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Process, Program, Trace, copy_executable, run};
use object::{Object, ObjectSection, ObjectSymbol};
use tempfile::TempDir;

const PROGRAM: &str = "exact_lifetimes.c";

/// A private copy of a program, at a path with spaces.
fn install(program: Program) -> Result<(TempDir, PathBuf)> {
    let directory = tempfile::Builder::new().prefix("my apps ").tempdir()?;
    let path = directory.path().join("the app");
    copy_executable(&program.build()?, &path)?;
    Ok((directory, path))
}

fn shell(directory: &TempDir, script: &str) -> Result<()> {
    run(Command::new("sh").args(["-ec", script]).current_dir(directory))?.success().map(drop)
}

fn watch(path: &Path) -> Result<(Counts, Profile)> {
    Attach::Best.watch(&mut ready(Command::new(path).arg("in-first"))?, &["--track-free"])
}

#[track_caller]
fn assert_named(counts: &Counts, profile: &Profile, path: &Path) -> Result<()> {
    counts.check(profile)?;
    let source = fs::read_to_string(heaptrace_tests::program_source(PROGRAM))?;
    let line =
        source.lines().position(|line| line.contains("struct block first(")).context("no such site")? + 1;
    let (site, frame) = (&profile.sites[0], &profile.sites[0].frames()[0]);
    assert!(
        site.complete && frame["line"] == line && frame["module"].as_str() == path.to_str(),
        "{}",
        site.json
    );
    assert!(frame["file"].as_str().is_some_and(|file| file.ends_with(PROGRAM)), "{frame}");
    Ok(())
}

#[test]
fn a_program_that_was_deleted_or_replaced_keeps_its_names() -> Result<()> {
    let other = program("exact_calls.c").build()?;
    for (replace, before_the_trace) in [(false, true), (true, true), (false, false), (true, false)] {
        let (_directory, path) = install(program(PROGRAM))?;
        let upgrade = || {
            fs::remove_file(&path)?;
            if replace { copy_executable(&other, &path) } else { Ok(()) }
        };
        let mut target = ready(Command::new(&path).arg("exit"))?;
        if before_the_trace {
            upgrade()?;
        }
        let trace = Attach::Best.trace(&target, &["--track-free"])?;
        if !before_the_trace {
            upgrade()?;
        }
        let counts = Counts::after_work(&mut target)?;
        assert_named(&counts, &Profile::of(trace.finish()?)?, &path)?;
    }
    Ok(())
}

#[test]
fn a_program_in_another_mount_namespace_is_not_named_by_the_hosts_file() -> Result<()> {
    let (directory, path) = install(program("exact_calls.c"))?;
    let script = r#"mount -t tmpfs none "$1"; cp "$2" "$3"; exec "$3" exit"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh"]).args([
        directory.path(),
        &program(PROGRAM).build()?,
        &path,
    ]);
    let mut target = ready(&mut command)?;
    let trace = Attach::Best.trace(&target, &["--track-free"])?;
    let counts = Counts::after_work(&mut target)?;
    assert_named(&counts, &Profile::of(trace.finish()?)?, &path)
}

#[test]
fn a_stripped_program_shows_offsets_and_its_build_id() -> Result<()> {
    let (_, profile) = watch(&program(PROGRAM).flags(["-s", "-Wl,--build-id=0x0123456789abcdef"]).build()?)?;
    let (site, frame) = (&profile.sites[0], &profile.sites[0].frames()[0]);
    assert!(site.complete && frame["build_id"] == "0123456789abcdef", "{}", site.json);
    assert!(
        ["function", "file", "line"].iter().all(|name| frame.get(name) == Some(&serde_json::Value::Null))
    );
    assert!(profile.notes("is stripped"), "{profile}");

    let twin = fs::read(program(PROGRAM).flags(["-Wl,--build-id=0x0123456789abcdef"]).build()?)?;
    let twin = object::File::parse(&*twin)?;
    let first = twin.symbol_by_name("first").context("no symbol")?;
    let offset = frame["offset"].as_u64().context("no offset")?;
    assert!((first.address()..first.address() + first.size()).contains(&offset), "{frame}");
    Ok(())
}

#[test]
fn host_only_a_separate_debug_file_gives_lines() -> Result<()> {
    let (directory, path) = install(program(PROGRAM))?;
    shell(
        &directory,
        "objcopy --only-keep-debug the* app.debug; objcopy -S --add-gnu-debuglink=app.debug the*",
    )?;
    let (counts, profile) = watch(&path)?;
    assert_named(&counts, &profile, &path)?;
    // libc's is found by its build id, and is compressed.
    let start = profile.sites[0].frame("__libc_start_call_main").context(format!("{profile}"))?;
    assert!(start["line"].is_u64(), "{start}");
    Ok(())
}

#[test]
fn damaged_debug_information_leaves_names_and_one_note() -> Result<()> {
    let mut bytes = fs::read(program(PROGRAM).build()?)?;
    let section =
        object::File::parse(&*bytes)?.section_by_name(".debug_info").and_then(|section| section.file_range());
    let (start, size) = section.context("no debug information")?;
    bytes[start as usize..][..size as usize].fill(0xfe);
    let (directory, path) = install(program(PROGRAM))?;
    fs::write(directory.path().join("damaged"), bytes)?;
    shell(&directory, "cat damaged > 'the app'")?;
    let (counts, profile) = watch(&path)?;
    counts.check(&profile)?;
    assert!(profile.sites[0].frames()[0]["line"].is_null());
    assert_eq!(profile.json["notes"].to_string().matches("is unusable").count(), 1, "{profile}");
    Ok(())
}

/// Has the host close its library, open another and leak through it. Gives the address and line of the leak.
fn use_plugin(host: &mut Process, path: &Path, function: &str, size: u64) -> Result<(String, u64)> {
    host.send(&format!("{}\t{function}\t{size}", path.display()))?;
    let answer = host.stdout.wait_for("called")?;
    let words: Vec<&str> = answer.split(' ').collect();
    Ok((words[1].to_owned(), words[2].parse()?))
}

/// The libraries have their calls at the same addresses, in frames of different sizes.
#[test]
fn closed_libraries_that_shared_an_address_keep_their_own_names() -> Result<()> {
    let plugin = |name: &str, padding: u32| {
        let flags =
            ["-shared".into(), "-fPIC".into(), format!("-DLEAK={name}"), format!("-DPADDING={padding}")];
        program("leaky_library.c").flags(flags).named(&format!("lib{name}.so")).build()
    };
    let plugins = [("alpha", plugin("alpha", 200)?, 1001), ("gamma", plugin("gamma", 400)?, 1002)];
    let mut host = ready(&mut program("plugin_host.c").command()?)?;
    let trace = Attach::Best.trace(&host, &["--track-free"])?;
    let mut calls = Vec::new();
    for (name, path, size) in plugins.iter().cycle().take(4) {
        calls.push(use_plugin(&mut host, path, name, *size)?);
    }
    host.send("")?;
    host.stdout.wait_for("closed")?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(calls.iter().all(|call| *call == calls[0]), "the address was not reused: {calls:?}");
    for (name, path, size) in &plugins {
        assert_eq!(profile.totals_through(name).live_bytes, Some(100 * size), "{profile}");
        for site in profile.through(name) {
            assert!(
                site.complete && site.functions[..4] == ["xmalloc", name, "use_plugin", "main"],
                "{profile}"
            );
            let frame = &site.frames()[1];
            assert!(frame["module"].as_str() == path.to_str() && frame["line"] == calls[0].1, "{frame}");
        }
    }
    Ok(())
}

#[test]
fn a_flag_names_more_wrappers() -> Result<()> {
    let library = program("leaky_library.c").flags(["-shared", "-fPIC", "-DLEAK=parse_record"]).build()?;
    for (args, caller) in [(&[][..], "parse_record"), (&["--wrapper", "parse_*"], "use_plugin")] {
        let mut host = ready(&mut program("plugin_host.c").command()?)?;
        let trace = Trace::attach(host.pid(), &[&["--track-free"], args].concat())?;
        use_plugin(&mut host, &library, "parse_record", 10_000)?;
        let report = trace.stop()?.success()?.stdout;
        assert!(report.lines().take(2).any(|line| line.contains(&format!("from {caller} at"))), "{report}");
    }
    Ok(())
}

#[test]
fn generated_code_is_named_by_a_map_that_appears_later() -> Result<()> {
    let mut target = start("generated_code.c", &["jit"])?;
    let watched = Attach::Best.watch(&mut target, &["--track-free"]);
    fs::remove_file(format!("/tmp/perf-{}.map", target.pid()))?;
    let (counts, profile) = watched?;
    counts.check(&profile)?;
    for site in &profile.sites {
        assert!(
            site.functions.get(1..3).is_some_and(|names| names == ["JS:*grow app.js:3", "runtime"]),
            "{profile}"
        );
        assert!(!site.complete, "{profile}");
    }
    Ok(())
}
