//! Rust's allocator crates, and the recent mimalloc that one of them builds.

use heaptrace_tests::crates::Built;
use heaptrace_tests::profile::Site;

use super::*;

const SIZES: u64 = 24 + 20_000 + 256;

/// What `global_allocator/main.rs` asks for.
pub const RUST_TOTALS: Totals = Totals {
    count: 3 * 800,
    bytes: 600 * SIZES + 600 * 64,
    live_count: Some(3 * 300),
    live_bytes: Some(300 * SIZES),
};

fn check_crate(allocator: &str) -> Result<()> {
    let Built(messages) = Built::global_allocator(allocator)?;
    let path = messages.iter().find_map(|message| message["executable"].as_str()).context("no program")?;
    let profile = until_done(Attach::Best, &mut Command::new(path))?;
    assert_eq!(
        [profile.totals, profile.totals_through("global_allocator::work")],
        [RUST_TOTALS; 2],
        "{profile}"
    );
    assert!(profile.json["processes"][0]["allocators"].to_string().contains(allocator), "{profile}");
    assert_eq!(profile.json["processes"][0]["earlier_frees"], 0, "{profile}");
    let caller = |site: &Site| Some(site.functions[site.json["caller"].as_u64()? as usize].ends_with("work"));
    assert!(profile.sites.iter().all(|site| caller(site) == Some(true)), "{profile}");
    assert_eq!(profile.json["notes"], serde_json::json!([]), "{profile}");
    Ok(())
}

#[test]
fn host_only_mimalloc() -> Result<()> {
    check_crate("mimalloc")
}

#[test]
fn host_only_tikv_jemallocator() -> Result<()> {
    check_crate("jemalloc")
}

/// Links a C program with the crate's archive, and drops what it does not call.
fn with_static_mimalloc(source: &str) -> Result<Program> {
    let built = Built::global_allocator("mimalloc")?;
    let (script, archive) = (built.script("mimalloc")?, built.directory("mimalloc")?.join("libmimalloc.a"));
    let mut variables = script["env"].as_array().into_iter().flatten();
    let headers =
        variables.find(|pair| pair[0] == "RUST_MIMALLOC_INCLUDE_DIR").and_then(|pair| pair[1].as_str());
    Ok(program(source).flags(["-I", headers.context("no headers")?, "-Wl,--gc-sections"]).flags([archive]))
}

#[test]
fn host_only_static_mimalloc() -> Result<()> {
    check(Attach::Best, with_static_mimalloc(PROGRAM)?.flags(["-DMIMALLOC", "-DPREFIX=mi_"]), "mimalloc")
}

#[test]
fn host_only_static_mimalloc_without_mi_malloc() -> Result<()> {
    let path = with_static_mimalloc("few_mimalloc_calls.c")?.build()?;
    let symbols = run(Command::new("nm").arg(&path))?.success()?.stdout;
    assert!(symbols.contains(" mi_malloc_aligned\n") && !symbols.contains(" mi_malloc\n"), "{symbols}");
    let (counts, profile) =
        Attach::Best.watch(&mut ready(Command::new(path).arg("aligned-only"))?, &["--track-free"])?;
    counts.check(&profile)
}
