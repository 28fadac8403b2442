//! What cannot be read gets a quick answer that names the cause.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::cores::{gcore, kernel_core};
use heaptrace_tests::{Process, Program, heaptrace, run, wait_until};

use super::{Target, assert_contains, number, program};

fn refusal(target: &Target, arguments: &[&str]) -> Result<String> {
    let finished = target.arenas(arguments)?.exited_with(1)?;
    assert_eq!(finished.stdout, "");
    Ok(finished.stderr)
}

#[test]
fn a_corrupt_list_is_named_with_its_chunk() -> Result<()> {
    let mut cases = vec![
        ("bin loop", "the unsorted bin has a loop"),
        ("bin wild", "the unsorted bin has a wild pointer"),
        ("bin size", "the unsorted bin has a chunk"),
    ];
    let minor = number(&Target::new(&[])?.info()?["minor"]);
    if minor >= 26 {
        cases.extend([("tcache loop", "has a loop"), ("tcache wild", "in the tcache of thread")]);
    }
    if minor < 43 {
        cases.extend([
            ("fast loop", "has a loop"),
            ("fast wild", "has a wild pointer"),
            ("fast size", "fast bin"),
        ]);
    }
    for (how, expected) in cases {
        let mut target = Target::new(&[])?;
        let chunk = target.ask(&format!("corrupt {how}"))?;
        target.wait_for_state("S")?;
        let message = refusal(&target, &[])?;
        for part in ["the heap is corrupt", expected, &chunk] {
            assert_contains(&message, part);
        }
        assert_eq!(target.ask("interruptions")?, "0", "{how}: the target must live on");
    }
    Ok(())
}

#[test]
fn an_unknown_layout_is_refused() -> Result<()> {
    // Each structure moves by a word, as it would if glibc gave it a new field.
    for (structure, from, length) in [("mp", 8, 120), ("main_arena", 200, 2000)] {
        let target = Target::new(&["mix 100 1"])?;
        let found = target.reading()?["found"].clone();
        let (at, word) = (number(&found[structure]) + from, number(&found["word_size"]));
        let memory =
            OpenOptions::new().read(true).write(true).open(format!("/proc/{}/mem", target.0.pid()))?;
        let mut bytes = vec![0; length * word as usize / 8];
        memory.read_exact_at(&mut bytes, at + 3 * word)?;
        memory.write_all_at(&bytes, at + 4 * word)?;
        assert_contains(&refusal(&target, &[])?, "unknown layout");
    }
    Ok(())
}

#[test]
fn other_allocators_are_named() -> Result<()> {
    let tcmalloc =
        Target::start(program().command()?.env("LD_PRELOAD", "libtcmalloc_minimal.so.4"), &["mix 100 1"])?;
    assert_contains(&refusal(&tcmalloc, &[])?, "uses tcmalloc, not glibc's malloc");
    assert_contains(&refusal(&tcmalloc, &[])?, "MallocExtension");
    let musl = Target::start(&mut Program::musl("arenas.c").command()?, &["mix 100 1"])?;
    assert_contains(&refusal(&musl, &[])?, "uses musl's malloc");
    let alone = Target::start(&mut Program::musl("arenas.c").flags(["-static"]).command()?, &["mix 100 1"])?;
    assert_contains(&refusal(&alone, &[])?, "linked statically with musl");
    Ok(())
}

#[test]
fn host_only_glibcs_debugging_heap_is_not_taken_for_an_empty_one() -> Result<()> {
    let mut command = Program::c("arenas.c").flags(["-fno-builtin"]).command()?;
    command.env("LD_PRELOAD", "libc_malloc_debug.so.0").env("MALLOC_CHECK_", "3");
    assert_contains(&refusal(&Target::start(&mut command, &["mix 100 1"])?, &[])?, "libc_malloc_debug");
    Ok(())
}

#[test]
fn host_only_a_target_under_gdb_is_read_without_a_stop() -> Result<()> {
    let mut target = Target::new(&["mix 300 1"])?;
    let own = target.info()?;
    target.wait_for_state("S")?;
    let mut gdb = Command::new("gdb");
    let gdb = Process::spawn(gdb.args(["-nx", "-q", "--readnever", "-p", &target.0.pid().to_string()]))?;
    target.wait_for_state("t")?;
    let message = refusal(&target, &[])?;
    assert_contains(&message, &format!("already under a debugger (gdb, pid {})", gdb.pid()));
    assert_contains(&message, "--no-stop");
    let reading = wait_until("gdb to settle", || {
        let reading = target.arenas(&["--no-stop", "--format=json"])?.success()?.json()?;
        Ok(Some(reading).filter(|reading| reading["exact"] == true))
    })?;
    super::assert_agrees(&reading, &own);
    Ok(())
}

#[test]
fn host_only_a_truncated_core_is_not_blamed_on_another_allocator() -> Result<()> {
    for flags in [&[][..], &["-static"]] {
        let (path, directory) = (program().flags(flags).build()?, tempfile::tempdir()?);
        let target = Target::start(&mut Command::new(&path), &["mix 100 1"])?;
        for core in [kernel_core(&path, &[], directory.path())?, gcore(&target.0, directory.path())?] {
            let file = OpenOptions::new().write(true).open(&core)?;
            let (size, mut refusals) = (file.metadata()?.len(), 0);
            for kept in (1..16).rev().map(|part| size * part / 16).chain([9000, 3000, 500]) {
                file.set_len(kept)?;
                let finished = run(heaptrace()?.args(["arenas", "-D"]).arg(&core))?;
                let said = &finished.stderr;
                assert!(!said.contains("musl") && !said.contains(" :") && !said.contains("\n:"), "{said}");
                if !finished.status.success() {
                    let last = said.lines().last().unwrap_or_default();
                    assert!(last.contains("truncated") || last.contains("not all in this core"), "{said}");
                    refusals += 1;
                }
            }
            assert!(refusals > 0);
        }
    }
    Ok(())
}

#[test]
fn host_only_a_refusal_gives_an_address_where_the_core_names_no_file() -> Result<()> {
    let (target, directory) = (Target::new(&["mix 100 1"])?, tempfile::tempdir()?);
    let core = gcore(&target.0, directory.path())?;
    let mut bytes = std::fs::read(&core)?;
    // The kind of the note that lists the files, and its owner.
    let note = bytes.windows(8).rposition(|window| window == b"ELIFCORE").unwrap();
    bytes[note] = 0;
    std::fs::write(&core, bytes)?;
    let refused = run(heaptrace()?.args(["arenas", "-P", "1"]).arg(&core))?.exited_with(1)?;
    assert_contains(&refused.stderr, "of the unnamed mapping at 0x");
    assert_contains(
        &run(heaptrace()?.args(["arenas", "-D"]).arg(&core))?.success()?.stderr,
        "an unnamed file: ",
    );
    Ok(())
}

#[test]
fn wrong_targets_and_arguments() -> Result<()> {
    let arenas = |arguments: &[&str], code| {
        Ok::<_, anyhow::Error>(run(heaptrace()?.arg("arenas").args(arguments))?.exited_with(code)?.stderr)
    };
    assert_contains(&arenas(&["-p", "4194305"], 1)?, "there is no process 4194305");
    assert_contains(&arenas(&["/dev/null"], 1)?, "/dev/null");
    for wrong in [
        &[][..],
        &["core", "-p", "4194305"],
        &["core", "--interval=1"],
        &["core", "-t", "jemalloc"],
        &["core", "-P", "x"],
    ] {
        arenas(wrong, 2)?;
    }
    let target = Target::new(&["thread mix 10 1"])?;
    let tids = std::fs::read_dir(format!("/proc/{}/task", target.0.pid()))?;
    let tid = tids.last().unwrap()?.file_name().into_string().unwrap();
    assert_contains(&arenas(&["-p", &tid], 1)?, &format!("use -p {}", target.0.pid()));
    assert_contains(&refusal(&target, &["-P", "0x1000"])?, "mp_ is not at offset 0x1000");
    Ok(())
}
