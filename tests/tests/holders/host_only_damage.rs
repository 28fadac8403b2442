//! Seeded damage to real cores and to debug information. `HEAPTRACE_TEST_CYCLES` asks for more rounds.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use heaptrace_tests::cores::gcore;
use heaptrace_tests::{Program, copy_executable, heaptrace, run};

use super::*;

/// Changes some words of `file` at these offsets, examines the core, and puts them back.
pub fn survives_damage(file: &Path, places: &[u64], words_a_round: u64, core: &Path) -> Result<()> {
    let rounds: u64 = std::env::var("HEAPTRACE_TEST_CYCLES").map_or(Ok(12), |it| it.parse())?;
    let (file, size, mut state) =
        (File::options().read(true).write(true).open(file)?, core.metadata()?.len(), 1u64);
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        state >> 24
    };
    let word = |at: u64| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, at).map(|()| u64::from_le_bytes(bytes))
    };
    let mut read = 0;
    for round in 0..rounds {
        let mut originals = Vec::new();
        for _ in 0..1 + words_a_round * (round % 4).pow(3) {
            let [at, other] = [(); 2].map(|()| places[random() as usize % places.len()]);
            let (old, other) = (word(at)?, word(other)?);
            let new = [0, u64::MAX, other, old ^ 1 << (random() % 64), old ^ random() & 0xff, random()]
                [random() as usize % 6];
            file.write_all_at(&new.to_le_bytes(), at)?;
            originals.push((at, old));
        }
        let finished = run(heaptrace()?.args(["objects", "--format=json"]).arg(core))?;
        match finished.status.code() {
            Some(0) => {
                let found = finished.json()?["reading"]["heap_bytes"].as_u64();
                ensure!(
                    found < Some(2 * size),
                    "round {round}: {found:?} bytes of objects in a core of {size}"
                );
                read += 1;
            }
            code => ensure!(
                code == Some(1) && finished.stderr.contains("heaptrace: "),
                "round {round}: {finished:?}"
            ),
        }
        originals.into_iter().rev().try_for_each(|(at, old)| file.write_all_at(&old.to_le_bytes(), at))?;
    }
    ensure!(read >= rounds / 2, "only {read} of {rounds} rounds got past the first checks");
    Ok(())
}

/// The offsets of its words, but for most of those that are common.
pub fn uncommon_words(core: &Path) -> Result<Vec<u64>> {
    let (bytes, mut seen) = (std::fs::read(core)?, std::collections::HashMap::<[u8; 8], u8>::new());
    let mut is_uncommon = |word: &[u8; 8]| {
        *word != [0; 8]
            && *word != [b'x'; 8]
            && *seen.entry(*word).and_modify(|it| *it = it.saturating_add(1)).or_default() < 200
    };
    // gdb puts the segments one after another, behind the headers.
    let first = u64::from_le_bytes(bytes[64 + 56 + 8..][..8].try_into()?);
    let words = bytes[first as usize..].as_chunks::<8>().0.iter().zip((first..).step_by(8));
    Ok(words.filter(|(word, _)| is_uncommon(word)).map(|(_, at)| at).collect())
}

#[test]
fn to_pythons_heap() -> Result<()> {
    let ways = ["catalog.history", "consume.<locals>.backlog", "head", "tags", "record.<closure>.seen"];
    let ((process, _), directory) =
        (start_idle(python("holders.py").args(ways).env("MALLOC_ARENA_MAX", "1"))?, tempfile::tempdir()?);
    let core = gcore(&process, directory.path())?;
    survives_damage(&core, &uncommon_words(&core)?, 300, &core)
}

#[test]
fn to_jemallocs_heap() -> Result<()> {
    let mut command = Program::cxx("holders.cpp").flags(["-g", "-O2"]).command()?;
    let ((process, _), directory) =
        (start_idle(command.env("LD_PRELOAD", "libjemalloc.so.2"))?, tempfile::tempdir()?);
    let core = gcore(&process, directory.path())?;
    survives_damage(&core, &uncommon_words(&core)?, 100, &core)
}

#[test]
fn to_debug_information() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let copy = directory.path().join("holders");
    copy_executable(&Program::cxx("holders.cpp").flags(["-g", "-O2"]).build()?, &copy)?;
    let core = gcore(&start_idle(&mut Command::new(&copy))?.0, directory.path())?;
    let sections = run(Command::new("objdump").arg("-h").arg(&copy))?.success()?.stdout;
    let fields = Vec::from_iter(
        sections.lines().find(|line| line.contains(" .debug_info ")).unwrap_or_default().split_whitespace(),
    );
    let (size, start) = (u64::from_str_radix(fields[2], 16)?, u64::from_str_radix(fields[5], 16)?);
    survives_damage(&copy, &Vec::from_iter(start..start + size - 8), 1, &core)
}
