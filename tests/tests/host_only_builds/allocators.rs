//! A file that holds two allocators, beside glibc's.

use heaptrace_tests::Program;
use heaptrace_tests::counted::program;
use heaptrace_tests::crates::Built;

use super::*;

fn with_both() -> Result<Program> {
    let mimalloc = Built::global_allocator("mimalloc")?.directory("mimalloc")?.join("libmimalloc.a");
    let jemalloc = Built::global_allocator("jemalloc")?.directory("jemalloc")?.join("lib/libjemalloc_pic.a");
    Ok(program("builds/two_allocators.c").flags([mimalloc, jemalloc]))
}

/// The sizes are those of mimalloc's blocks and of jemalloc's.
fn check(seen: &Seen, sizes: [u64; 2]) {
    assert_eq!(
        seen.profile.json["processes"][0]["allocators"],
        serde_json::json!(["glibc", "jemalloc", "mimalloc"])
    );
    for size in sizes {
        let sites = seen.profile.sites.iter().filter(|site| [site.min_size, site.max_size] == [size; 2]);
        assert_eq!(
            sites.flat_map(|site| site.totals.live_count).sum::<u64>(),
            100,
            "{size}: {}",
            seen.profile
        );
    }
    let explained =
        seen.text.split_once(" and explain ").map(|(_, rest)| rest.trim_start_matches("at most "));
    let percent = explained.and_then(|rest| rest.split_once('%')?.0.parse::<f64>().ok());
    assert!(percent > Some(50.0) && !seen.text.contains("outside jemalloc"), "{}", seen.text);
}

#[test]
fn both_are_traced_and_explain_the_growth() -> Result<()> {
    check(&Seen::of(&mut with_both()?.command()?)?, [128_000, 640]);
    Ok(())
}

#[test]
fn those_in_a_stripped_library_are_named_in_a_note() -> Result<()> {
    let library = with_both()?
        .flags(["-shared", "-fPIC", "-s", "-Wl,--exclude-libs=ALL"])
        .named("libboth.so")
        .build()?;
    let directory = tempfile::tempdir()?;
    let app = directory.path().join("app");
    run(Command::new("gcc").arg(&library).arg("-o").arg(&app))?.success()?;
    let Seen { profile, text } = Seen::of(&mut Command::new(app))?;
    let notes = || profile.json["notes"].as_array().into_iter().flatten().filter_map(|note| note.as_str());
    for allocator in ["jemalloc", "mimalloc"] {
        assert!(notes().any(|note| note.contains(allocator) && note.contains("libboth.so")), "{text}");
    }
    Ok(())
}

#[test]
#[ignore = "cargo xtask builds"]
fn pyarrow() -> Result<()> {
    let seen = Seen::of(tool("python/bin/python")?.arg("-B").arg(source("arrow_buffers.py")))?;
    seen.assert_blames(&marked("remember", "arrow_buffers.py", "leaks")?);
    check(&seen, [128_000, 64_000]);
    Ok(())
}
