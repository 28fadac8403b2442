//! `scan` and `objects` on real processes and their cores.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use heaptrace_tests::cores::{gcore, kernel_core, wait_until_idle};
use heaptrace_tests::{
    Finished, Process, Program, copy_executable, heaptrace, heaptrace_path, run, wait_until, workspace,
};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

fn sessions(flags: &[&str]) -> Result<PathBuf> {
    Program::cxx("sessions.cpp").flags(["-O2"]).flags(flags).build()
}

fn core_of(program: &Path) -> Result<(TempDir, PathBuf)> {
    let directory = tempdir()?;
    let core = kernel_core(program, &[], directory.path())?;
    Ok((directory, core))
}

fn start(command: &mut Command) -> Result<Process> {
    let mut process = Process::spawn(command)?;
    wait_until_idle(&mut process)?;
    Ok(process)
}

fn scan(file: &Path, flags: &[&str]) -> Result<Finished> {
    run(heaptrace()?.arg("scan").arg(file).args(flags))?.success()
}

fn objects(core: &Path, flags: &[&str]) -> Result<Value> {
    run(heaptrace()?.args(["objects", "--format", "json"]).arg(core).args(flags))?.success()?.json()
}

fn objects_of(process: &Process) -> Result<Value> {
    run(heaptrace()?.args([
        "objects",
        "--format",
        "json",
        "--max-pause=1h",
        "-p",
        &process.pid().to_string(),
    ]))?
    .success()?
    .json()
}

fn groups(census: &Value) -> &[Value] {
    census["types"].as_array().unwrap()
}

#[track_caller]
fn class<'a>(census: &'a Value, name: &str) -> &'a Value {
    groups(census)
        .iter()
        .find(|group| group["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {census:#}"))
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn a_guard_page_hides_only_itself() -> Result<()> {
    let process = start(&mut Program::c("guarded.c").flags(["-fno-builtin"]).command()?)?;
    let directory = tempdir()?;
    let path = directory.path().join("Census.JSON.gz");
    run(heaptrace()?.args(["objects", "-p", &process.pid().to_string(), "-o"]).arg(&path))?.success()?;
    let census = run(Command::new("gzip").arg("-dc").arg(&path))?.success()?.json()?;
    assert!(census["totals"]["count"] == 40 && census["totals"]["unreachable_count"] == 0, "{census:#}");
    assert!(census["warnings"].to_string().contains("80.0 KiB of memory could not be read"), "{census:#}");
    Ok(())
}

/// `scan` ranks the vtable, and the member query counts the instances.
fn check_scan(core: &Path, flags: &[&str], word_size: u64) -> Result<()> {
    let top = scan(core, flags)?.stdout;
    let line = top.lines().take(5).find(|line| line.ends_with(" vtable for Session")).context(top.clone())?;
    let find = format!("-f{}", &line[..18]);
    let member = if word_size == 8 { "--memberType=uint64" } else { "--memberType=uint32" };
    let values = scan(core, &[&find, "--memberOffset=8", member])?.stdout;
    assert_eq!(values.lines().next(), Some("0x000000000000000f : 10001"));
    Ok(())
}

/// All that `sessions.cpp` does is found.
fn check_objects(census: &Value, word_size: u64) {
    assert_eq!(census["reachability_complete"], true, "{:#}", census["warnings"]);
    let session = class(census, "Session");
    assert_eq!(session["count"], 10_001);
    assert_eq!(session["bytes"], 10_001 * if word_size == 8 { 24 } else { 20 });
    // A stale pointer may hold the newest of each thread.
    assert!((9_998..=10_001).contains(&number(&session["unreachable_count"])), "{session:#}");
    for (name, count, root) in [
        ("cache::Entry", 300, "global cache::entries"),
        ("OnStack", 1, "stack of thread"),
        ("PerThread", 2, "thread-local storage of thread"),
        ("InMapping", 1, "anonymous mapping"),
        ("Element[]", 1, "global elements"),
    ] {
        let group = class(census, name);
        assert_eq!((number(&group["count"]), number(&group["unreachable_count"])), (count, 0), "{name}");
        assert!(group["holders"][0]["root"].as_str().unwrap().starts_with(root), "{group:#}");
    }
    let keys = groups(census).iter().find(|group| group["kind"] == "text").unwrap();
    assert!(keys["examples"][0]["address"].is_string() && keys["examples"][0]["text"].is_null(), "{keys:#}");
    assert_eq!(keys["holders"][0]["chain"][1], "cache::Entry");
    let large = groups(census).iter().filter(|group| number(&group["min_size"]) >= 1 << 20);
    assert_eq!(large.map(|group| number(&group["count"])).sum::<u64>(), 2);
    // The program's 10,608 blocks, a vector of thread-local blocks for each new thread, and the pool
    // that libstdc++ keeps for exceptions. So none of the 300 that were freed is counted.
    assert!((10_611..=10_616).contains(&number(&census["totals"]["count"])), "{census:#}");
}

const WORD: u64 = size_of::<usize>() as u64;

#[test]
fn a_kernel_core_shows_the_leak() -> Result<()> {
    let (_directory, core) = core_of(&sessions(&[])?)?;
    check_scan(&core, &[], WORD)?;
    check_objects(&objects(&core, &[])?, WORD);
    let text = run(heaptrace()?.args(["objects", "--sort-by-unreachable"]).arg(&core))?.success()?.stdout;
    let first = text.lines().find(|line| line.starts_with("#1 ")).context(text.clone())?;
    assert!(first.contains(" in 10,001 blocks ") && first.ends_with(": Session"), "{text}");
    Ok(())
}

#[test]
fn a_live_process_shows_the_leak_and_runs_on() -> Result<()> {
    let process = start(&mut Command::new(sessions(&[])?))?;
    let resident = process.memory("RssAnon")?;
    check_objects(&objects_of(&process)?, WORD);
    assert_eq!(process.memory("RssAnon")?, resident);
    process.finish()?.success().map(drop)
}

fn objects_command(process: &Process, flags: &[&str]) -> Result<Command> {
    let mut command = heaptrace()?;
    command.args(["objects", "-p", &process.pid().to_string()]).args(flags);
    Ok(command)
}

/// A stop wakes a sleeping thread, which then sleeps again. The kernel counts that.
fn sleeps(process: &Process) -> Result<String> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid()))?;
    Ok(status.lines().find(|line| line.starts_with("voluntary_ctxt_switches")).context("no count")?.into())
}

#[test]
fn a_copy_gives_the_census_that_a_reading_in_place_does() -> Result<()> {
    let process = start(&mut Command::new(sessions(&[])?))?;
    let copied = run(&mut objects_command(&process, &["--format=json", "--max-pause=1h"])?)?.success()?;
    let in_place =
        run(&mut objects_command(&process, &["--format=json", "--max-pause=1h", "--no-copy"])?)?.success()?;
    assert!(
        copied.stderr.contains("(to copy ") && in_place.stderr.contains("in place"),
        "{copied:?}{in_place:?}"
    );
    let (copied, in_place) = (copied.json()?, in_place.json()?);
    for field in ["totals", "types", "tcache_blocks", "warnings"] {
        assert_eq!(copied[field], in_place[field], "{field}");
    }
    assert!(copied["approximate"] == false && copied["pause_ms"].as_f64() > Some(0.0), "{copied:#}");
    Ok(())
}

#[test]
fn no_copy_is_taken_on_a_host_that_is_short_of_memory() -> Result<()> {
    let (process, directory) =
        (start(Program::c("big_heap.c").command()?.args(["ordered", "400000"]))?, tempdir()?);
    let meminfo = directory.path().join("meminfo");
    std::fs::write(&meminfo, "MemAvailable: 32768 kB\n")?;
    let script =
        r#"mount --bind "$1" /proc/meminfo && exec "$2" objects --format=json --max-pause=1h -p "$3""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh"]).arg(meminfo).arg(heaptrace_path()?);
    let finished = run(command.arg(process.pid().to_string()))?.success()?;
    assert!(finished.stderr.contains("is too much for the 32.0 MiB that is available"), "{finished:?}");
    let totals = &finished.json()?["totals"];
    assert!(totals["count"] == 400_000 && *totals == objects_of(&process)?["totals"], "{totals}");
    Ok(())
}

#[test]
fn the_pause_is_announced_before_the_stop() -> Result<()> {
    let process = start(&mut Command::new(sessions(&[])?))?;
    let before = sleeps(&process)?;
    // With its stderr full, heaptrace waits at the first thing that it says.
    let (mut reader, mut writer) = std::io::pipe()?;
    // SAFETY: the call takes a descriptor that is open, and no pointer.
    let capacity = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
    writer.write_all(&vec![b'\n'; capacity as usize])?;
    let mut command = objects_command(&process, &["--max-pause=1h"])?;
    let census = Process::spawn_as_is(command.stdout(Stdio::null()).stderr(writer))?;
    drop(command);
    let writing = format!("{} 0x2 ", libc::SYS_write);
    wait_until("heaptrace to write to stderr", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", census.pid()))?.flatten();
        let mut calls =
            threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("syscall")).ok());
        Ok(calls.any(|call| call.starts_with(&writing)).then_some(()))
    })?;
    assert_eq!(sleeps(&process)?, before);
    let said = std::io::read_to_string(&mut reader)?;
    census.finish()?.success()?;
    assert!(said.contains(&format!("Stopping process {} for about ", process.pid())), "{said}");
    assert_ne!(sleeps(&process)?, before);
    Ok(())
}

#[test]
fn a_pause_that_would_be_too_long_never_begins() -> Result<()> {
    let process = start(&mut Command::new(sessions(&[])?))?;
    let before = sleeps(&process)?;
    for flags in [&["--max-pause=0.5ms"][..], &["--max-pause=0.5ms", "--no-copy"]] {
        let read = run(objects_command(&process, flags)?.arg("--format=json"))?.success()?;
        assert!(read.stderr.contains("was read with no stop, as the pause would be about"), "{read:?}");
        let census = read.json()?;
        assert!(census["approximate"] == true && census["pause_ms"].is_null(), "{census:#}");
        assert_eq!(class(&census, "Session")["count"], 10_001);
    }
    assert_eq!(sleeps(&process)?, before);
    run(&mut objects_command(&process, &["--max-pause=1s", "--no-stop"])?)?.exited_with(2)?;
    check_objects(
        &run(&mut objects_command(&process, &["--max-pause=1h", "--format=json"])?)?.success()?.json()?,
        WORD,
    );
    Ok(())
}

#[test]
fn without_a_stop_the_figures_are_marked() -> Result<()> {
    let process = start(&mut Command::new(sessions(&[])?))?;
    let before = sleeps(&process)?;
    for flags in [&["--no-stop", "--format=json"][..], &["--no-stop", "--format=json", "--no-copy"]] {
        let census = run(&mut objects_command(&process, flags)?)?.success()?.json()?;
        assert!(census["approximate"] == true && census["pause_ms"].is_null(), "{census:#}");
        assert_eq!(census["reachability_complete"], false);
        assert!(
            (9_998..=10_001).contains(&number(&class(&census, "Session")["unreachable_count"])),
            "{census:#}"
        );
        assert!((10_611..=10_616).contains(&number(&census["totals"]["count"])), "{census:#}");
    }
    let text = run(&mut objects_command(&process, &["--no-stop"])?)?.success()?;
    assert!(text.stdout.contains(" blocks (approximate)\nUnreachable:    about "), "{}", text.stdout);
    assert!(text.stderr.contains("was not stopped") && !text.stderr.contains("Stopping"), "{}", text.stderr);
    assert_eq!(sleeps(&process)?, before);
    Ok(())
}

#[test]
fn a_thread_that_cannot_stop_holds_up_no_other() -> Result<()> {
    let mut process = start(&mut Program::c("stalls.c").flags(["-pthread"]).command()?)?;
    assert_eq!(objects_of(&process)?["approximate"], false);
    process.send("")?;
    process.stdout.wait_for("running")?;
    Ok(())
}

#[test]
fn classes_are_named_however_the_program_was_built() -> Result<()> {
    for flags in [&["-s"][..], &["-s", "-no-pie"], &["-fno-rtti"], &["-static", "-s"]] {
        let (_directory, core) = core_of(&sessions(flags)?)?;
        check_scan(&core, &[], WORD).with_context(|| format!("{flags:?}"))?;
        assert_eq!(class(&objects(&core, &[])?, "Session")["count"], 10_001, "{flags:?}");
    }
    let (_directory, core) = core_of(&sessions(&["-s", "-fno-rtti"])?)?;
    let census = objects(&core, &["--sort-by-count"])?;
    assert_eq!((&groups(&census)[0]["name"], number(&groups(&census)[0]["count"])), (&Value::Null, 10_001));
    assert!(groups(&census)[0]["description"].as_str().unwrap().contains("vtable at sessions+0x"));
    Ok(())
}

#[test]
fn a_global_with_a_very_long_name_is_named() -> Result<()> {
    let name = "long".repeat(2000);
    let mut command = Program::c("big_heap.c").flags([format!("-Droot={name}")]).command()?;
    let census = objects_of(&start(command.args(["ordered", "100"]))?)?;
    assert_eq!(groups(&census)[0]["holders"][0]["root"], format!("global {name}"));
    Ok(())
}

#[test]
fn a_moved_executable_is_used_only_if_it_is_the_same_build() -> Result<()> {
    let (home, original) = (tempdir()?, sessions(&[])?);
    let program = home.path().join("sessions");
    copy_executable(&original, &program)?;
    let (_directory, core) = core_of(&program)?;
    copy_executable(&sessions(&["-DANOTHER", "-Wl,--build-id=0x0123456789abcdef"])?, &program)?;

    let census = objects(&core, &["--sort-by-count"])?;
    assert!(groups(&census).iter().all(|group| group["name"].is_null()), "{census:#}");
    assert_eq!(groups(&census)[0]["count"], 10_001);
    assert!(
        census["warnings"].to_string().contains("another build (build id 0123456789abcdef"),
        "{census:#}"
    );
    assert!(!scan(&core, &[])?.stdout.contains("Session"));

    check_objects(&objects(&core, &["--exe", original.to_str().unwrap()])?, WORD);
    let root = tempdir()?;
    let inside = root.path().join(program.strip_prefix("/")?);
    std::fs::create_dir_all(inside.parent().unwrap())?;
    copy_executable(&original, &inside)?;
    check_scan(&core, &["--sysroot", root.path().to_str().unwrap()], WORD)
}

#[test]
fn a_truncated_core_gives_its_main_heap_and_says_what_is_missing() -> Result<()> {
    let (_directory, core) = core_of(&sessions(&[])?)?;
    let bytes = std::fs::read(&core)?;
    let key = b"a key that is too long";
    let last_key = bytes[..2 << 20].windows(key.len()).rposition(|window| window == key).unwrap();
    std::fs::write(&core, &bytes[..last_key + 4096])?;
    assert!(scan(&core, &[])?.stderr.contains("is truncated at"));
    let census = objects(&core, &[])?;
    assert_eq!((&census["heap_complete"], &census["reachability_complete"]), (&false.into(), &false.into()));
    assert_eq!(class(&census, "Session")["count"], 8_001);
    assert_eq!(class(&census, "cache::Entry")["unreachable_count"], 0);
    Ok(())
}

#[test]
fn any_file_is_scanned_and_only_a_core_has_objects() -> Result<()> {
    let directory = tempdir()?;
    let file = directory.path().join("words");
    let words: Vec<u8> = [7u64, 9, 7, 9, 7, 1].into_iter().flat_map(u64::to_le_bytes).collect();
    std::fs::write(&file, [b"abc", &words[..]].concat())?;
    assert_eq!(scan(&file, &["-s3", "-n2"])?.stdout, "0x0000000000000007 : 3\n0x0000000000000009 : 2\n");
    assert_eq!(scan(&file, &["-s3", "-l1"])?.stdout, "0x0000000000000007 : 1\n");
    let around = scan(&file, &["-s3", "-f", "9", "-a1", "-n1", "-t"])?.stdout;
    assert!(around.starts_with("0x0000000000000007 0x0000000000000009 0x0000000000000007 at 0xb\nDone in "));

    let mut piped = Process::spawn(heaptrace()?.args(["scan", "/dev/stdin", "-n1"]))?;
    piped.write(&words)?;
    assert_eq!(piped.finish()?.success()?.stdout, "0x0000000000000007 : 3\n");
    assert_eq!(scan(Path::new("/dev/zero"), &["-l5"])?.stdout, "0x0000000000000000 : 5\n");

    let refusal = |command: &str, path: &Path| -> Result<String> {
        Ok(run(heaptrace()?.arg(command).arg(path))?.exited_with(1)?.stderr)
    };
    assert!(refusal("objects", &file)?.contains("not an ELF core"));
    assert!(refusal("scan", Path::new("/dev/zero"))?.contains("may never end"));
    assert!(refusal("scan", directory.path())?.contains("is a directory"));
    std::fs::write(&file, "")?;
    assert_eq!(scan(&file, &[])?.stdout, "");
    assert!(refusal("objects", &file)?.contains("is empty"));
    Ok(())
}

mod host_only {
    use super::*;

    #[test]
    fn a_gcore_shows_the_leak_and_gdb_takes_the_commands() -> Result<()> {
        let (directory, program) = (tempdir()?, sessions(&[])?);
        let core = gcore(&start(&mut Command::new(&program))?, directory.path())?;
        check_scan(&core, &[], WORD)?;
        check_objects(&objects(&core, &[])?, WORD);

        let mut gdb = Process::spawn(Command::new("gdb").args(["-nx", "-q"]).arg(&program).arg(&core))?;
        gdb.write(scan(&core, &["-o", "gdb", "-t"])?.stdout.as_bytes())?;
        let said = gdb.finish()?;
        assert!(said.stdout.contains("vtable for Session + 16"), "{}", said.stdout);
        assert!(said.stdout.contains("$10 = ") && !said.stderr.contains("Undefined command"), "{said:?}");

        // gdb writes the notes last.
        let file = std::fs::File::options().write(true).open(&core)?;
        file.set_len(file.metadata()?.len() / 2)?;
        let census = objects(&core, &["--exe", program.to_str().unwrap()])?;
        assert!(number(&class(&census, "Session")["count"]) >= 8_001);
        Ok(())
    }

    #[test]
    fn compressed_cores_of_other_machines_are_read() -> Result<()> {
        for (machine, word_size) in [("aarch64", 8), ("armhf", 4)] {
            let (samples, directory) = (workspace().join("tests/samples/cores"), tempdir()?);
            let program = directory.path().join("sessions");
            let packed = samples.join(format!("{machine}.exe.zst"));
            run(Command::new("zstd").arg("-d").arg(packed).arg("-o").arg(&program))?.success()?;
            let (core, flags) =
                (samples.join(format!("{machine}.core.zst")), ["--exe", program.to_str().unwrap()]);
            check_scan(&core, &flags, word_size)?;
            check_objects(&objects(&core, &flags)?, word_size);
        }
        Ok(())
    }

    #[test]
    fn unreachable_blocks_agree_with_valgrind() -> Result<()> {
        let program = Program::c("lost.c").flags(["-O2"]).build()?;
        // Each of the 16 threads may keep a stale pointer to its newest node, which has a name.
        for (shape, stale) in [("lists", 0), ("cycles", 0), ("interior", 0), ("threads", 32)] {
            let valgrind = |cleans_up: &str| -> Result<String> {
                let option = format!("--run-libc-freeres={cleans_up}");
                Ok(run(Command::new("valgrind").arg(option).arg(&program).arg(shape))?.success()?.stderr)
            };
            // valgrind takes the stacks of ended threads for roots until glibc cleans up, which also frees some blocks.
            let (said, cleaned) = (valgrind("no")?, valgrind("yes")?);
            let blocks = |said: &String, label: &str| -> Result<u64> {
                let line = said.lines().find(|line| line.contains(label)).context(said.clone())?;
                Ok(line.rsplit(' ').nth(1).unwrap().replace(',', "").parse()?)
            };
            let totals = &objects_of(&start(Command::new(&program).arg(shape))?)?["totals"];
            let lost = blocks(&cleaned, "definitely lost")? + blocks(&cleaned, "indirectly lost")?;
            assert!(
                lost >= 3000 && number(&totals["unreachable_count"]).abs_diff(lost) <= stale,
                "{cleaned}{totals}"
            );
            assert_eq!(totals["count"], blocks(&said, "in use at exit")?, "{shape}");
            assert_eq!(totals["interior_count"], blocks(&said, "possibly lost")?, "{shape}");
        }
        Ok(())
    }

    /// The census of a real program's core, which must be whole and hold most of its blocks.
    fn real(process: &Process) -> Result<Value> {
        let directory = tempdir()?;
        let census = objects(&gcore(process, directory.path())?, &[])?;
        assert_eq!(census["reachability_complete"], true, "{:#}", census["warnings"]);
        Ok(census)
    }

    #[test]
    fn python_has_lost_only_what_it_was_made_to_lose() -> Result<()> {
        let script = "import ctypes, sys\n\
                      kept = [bytes([65]) * 3000 for _ in range(2000)]\n\
                      for _ in range(1000): ctypes.CDLL(None).calloc(1, 5000)\n\
                      print('ready', flush=True); sys.stdin.read()";
        let census = real(&start(Command::new("/usr/bin/python3").args(["-c", script]))?)?;
        let (kept, lost) = (&groups(&census)[0], &groups(&census)[1]);
        let holder = &census["holders"][0];
        assert!(holder["path"] == "__main__.kept" && holder["length"] == 2000, "{holder:#}");
        assert_eq!(kept["description"], "bytes");
        assert_eq!(lost["description"], "zeros (up to 8.0 KiB)");
        // Stale words of the interpreter still point to a few.
        assert!((980..=1000).contains(&number(&lost["unreachable_count"])), "{lost:#}");
        let others = number(&census["unreached"]["bytes"]) - number(&lost["unreachable_bytes"]);
        assert!(others < 20_000, "{:#}", census["unreached"]);
        Ok(())
    }

    #[test]
    fn a_jvm_shows_its_own_classes() -> Result<()> {
        let directory = tempdir()?;
        let source = directory.path().join("Idle.java");
        let main = r#"System.out.println("ready"); System.in.read();"#;
        std::fs::write(
            &source,
            format!("class Idle {{ public static void main(String[] a) throws Exception {{ {main} }} }}"),
        )?;
        let small = [
            "-Xint",
            "-Xmx32m",
            "-XX:+UseSerialGC",
            "-XX:CompressedClassSpaceSize=16m",
            "-XX:ReservedCodeCacheSize=8m",
        ];
        let census =
            real(&start(Command::new("java").env("MALLOC_ARENA_MAX", "2").args(small).arg(&source))?)?;
        assert!(groups(&census).iter().filter(|group| group["kind"] == "class").count() > 20, "{census:#}");
        let totals = &census["totals"];
        assert!(
            number(&totals["count"]) > 2000
                && number(&totals["unreachable_bytes"]) < number(&totals["bytes"]) / 20,
            "{totals}"
        );
        Ok(())
    }

    #[test]
    fn a_large_stripped_cxx_program_shows_its_classes() -> Result<()> {
        let directory = tempdir()?;
        let mut gdb = Command::new("gdb");
        gdb.args(["-nx", "-q", "-ex", "break main", "-ex", "break work", "-ex", r"echo ready\n"])
            .arg(sessions(&[])?);
        let census = real(&start(gdb.current_dir(directory.path()))?)?;
        let is_breakpoint =
            |group: &&Value| group["name"].as_str().is_some_and(|name| name.ends_with("breakpoint"));
        let breakpoints: u64 =
            groups(&census).iter().filter(is_breakpoint).map(|group| number(&group["count"])).sum();
        assert_eq!(breakpoints, 2, "{census:#}");
        Ok(())
    }
}
