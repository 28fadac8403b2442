//! Every allocator is found with no flag, and its counts are the program's own.

mod crates;
mod own;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Attach, Counts, program, ready};
use heaptrace_tests::profile::{Profile, Totals};
use heaptrace_tests::{Program, both_ways, heaptrace, run};

const PROGRAM: &str = "allocators.c";
const JEMALLOC: &[&str] = &["-ljemalloc"];
const STATIC_JEMALLOC: &[&str] = &["-l:libjemalloc_pic.a", "-lstdc++", "-lm"];
const TCMALLOC: &[&str] = &["-l:libtcmalloc_minimal.so.4"];
const MIMALLOC: &[&str] = &["-lmimalloc", "-lstdc++"];

both_ways!(
    musl,
    jemalloc,
    tcmalloc,
    mimalloc,
    new_that_throws,
    a_child_that_is_not_followed_can_throw,
    an_allocator_loaded_after_the_attach
);

/// Traces a program from `ready` to `done`.
fn until_done(attach: Attach, command: &mut Command) -> Result<Profile> {
    let mut target = ready(command)?;
    let trace = attach.trace(&target, &["--track-free", "--internal-stats"])?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    let profile = Profile::of(trace.stop()?)?;
    target.finish()?.success()?;
    Ok(profile)
}

/// The best way is followed by a gate.
fn check(attach: Attach, program: Program, allocator: &str) -> Result<()> {
    check_by(attach, &program, allocator)?;
    match attach {
        Attach::Best if cfg!(target_arch = "x86_64") && !heaptrace_tests::in_guest() => {
            check_by(Attach::Gate, &program, allocator).context("through a gate")?;
            check_by(Attach::Recorder, &program, allocator).context("with no probes")
        }
        Attach::Best => check_by(Attach::Gate, &program, allocator).context("through a gate"),
        _ => Ok(()),
    }
}

fn check_by(attach: Attach, program: &Program, allocator: &str) -> Result<()> {
    let mut target = ready(program.command()?.arg("everything"))?;
    let (counts, mut profile) = attach.watch(&mut target, &["--track-free"])?;
    // A `new` or a proxy that gets its block from a C function is that function's caller.
    for site in &mut profile.sites {
        let is_proxy = |frame: &&serde_json::Value| frame["module"].to_string().contains("tbbmalloc_proxy");
        site.functions.drain(..site.frames().iter().take_while(is_proxy).count());
        site.functions.retain(|name| !name.starts_with("operator new") && !name.starts_with("mi_"));
    }
    counts.check(&profile)?;
    if !attach.is_gated() {
        counts.check_uncounted(&profile)?;
    }
    let found = profile.json["processes"][0]["allocators"].as_array().context("no allocators")?;
    assert!(found.contains(&allocator.into()), "{profile}");
    assert!(profile.sites.iter().all(|site| site.frame("main").is_some()), "{profile}");
    assert!(!profile.notes("seen") && !profile.notes("not traced"), "{profile}");
    target.finish()?.success().map(drop)
}

fn with_musl() -> Program {
    Program::musl(PROGRAM).flags(["-O2", "-g", "-fno-builtin"])
}

fn musl(attach: Attach) -> Result<()> {
    check(attach, with_musl(), "musl")
}

#[test]
fn static_musl() -> Result<()> {
    check(Attach::Best, with_musl().flags(["-static"]), "musl")
}

#[test]
fn static_glibc() -> Result<()> {
    check(Attach::Best, program(PROGRAM).flags(["-static"]), "glibc")?;
    check(Attach::Best, program(PROGRAM).flags(["-static-pie"]), "glibc")
}

fn jemalloc(attach: Attach) -> Result<()> {
    check(attach, program(PROGRAM).flags(["-DJEMALLOC", "-DOPERATORS"]).flags(JEMALLOC), "jemalloc")
}

#[test]
fn static_jemalloc() -> Result<()> {
    check(
        Attach::Best,
        program(PROGRAM).flags(["-DJEMALLOC", "-DOPERATORS"]).flags(STATIC_JEMALLOC),
        "jemalloc",
    )
}

/// Debian's archive with its public names changed, as `--with-jemalloc-prefix` would have them.
#[test]
fn host_only_prefixed_jemalloc() -> Result<()> {
    let names = "malloc calloc realloc free memalign aligned_alloc posix_memalign valloc \
                 mallocx rallocx xallocx sallocx dallocx sdallocx nallocx malloc_usable_size";
    let original = run(Command::new("gcc").arg("-print-file-name=libjemalloc_pic.a"))?.success()?.stdout;
    for prefix in ["je_", "_rjem_"] {
        let archive = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{prefix}jemalloc.a"));
        let renames = names.split(' ').map(|name| format!("--redefine-sym={name}={prefix}{name}"));
        run(Command::new("objcopy").args(renames).arg("-g").arg(original.trim()).arg(&archive))?.success()?;
        let program = program(PROGRAM).flags(["-DJEMALLOC", &format!("-DPREFIX={prefix}")]);
        check(Attach::Best, program.flags([archive]).flags(["-lm"]), "jemalloc")?;
    }
    Ok(())
}

fn tcmalloc(attach: Attach) -> Result<()> {
    check(attach, program(PROGRAM).flags(["-DTCMALLOC", "-DOPERATORS"]).flags(TCMALLOC), "tcmalloc")
}

#[test]
fn host_only_static_tcmalloc() -> Result<()> {
    let link = ["-l:libtcmalloc_minimal.a", "-lstdc++", "-lm", "-Wl,--gc-sections"];
    check(Attach::Best, program(PROGRAM).flags(["-DTCMALLOC", "-DOPERATORS"]).flags(link), "tcmalloc")
}

#[test]
fn host_only_the_names_of_googles_tcmalloc() -> Result<()> {
    check(
        Attach::Best,
        program(PROGRAM).flags(["-DGOOGLE_TCMALLOC", "-DOPERATORS", "google_tcmalloc.c"]),
        "tcmalloc",
    )
}

#[test]
fn host_only_tbbmalloc_and_its_proxy() -> Result<()> {
    let link = ["-l:libtbbmalloc_proxy.so.2", "-l:libtbbmalloc.so.2", "-lstdc++"];
    check(Attach::Best, program(PROGRAM).flags(["-DTBBMALLOC", "-DOPERATORS"]).flags(link), "tbbmalloc")
}

fn mimalloc(attach: Attach) -> Result<()> {
    check(attach, program(PROGRAM).flags(["-DMIMALLOC", "-DOPERATORS"]).flags(MIMALLOC), "mimalloc")
}

fn throwing(libraries: &[&str]) -> Result<Command> {
    Program::cxx("throwing_new.cpp").flags(["-O2", "-g", "-std=c++17"]).flags(libraries).command()
}

/// It has a copy of every breakpoint, and none of them may turn into a return probe.
fn a_child_that_is_not_followed_can_throw(attach: Attach) -> Result<()> {
    for libraries in [JEMALLOC, TCMALLOC] {
        let mut target = ready(throwing(libraries)?.arg("in a child"))?;
        let trace = attach.trace(&target, &["--track-free"])?;
        target.send("")?;
        target.finish()?.success().with_context(|| format!("with {libraries:?}"))?;
        trace.finish()?.success()?;
    }
    Ok(())
}

/// mimalloc is built as C here, so its `new` aborts where it should throw, traced or not.
fn new_that_throws(attach: Attach) -> Result<()> {
    for libraries in [&[], JEMALLOC, STATIC_JEMALLOC, TCMALLOC] {
        let mut target = ready(&mut throwing(libraries)?)?;
        let trace = attach.trace(&target, &["--track-free"])?;
        target.send("")?;
        target.finish()?.success().with_context(|| format!("with {libraries:?}"))?;
        let profile = Profile::of(trace.finish()?)?;
        let expected = Totals { count: 20, bytes: 20 * 1234, live_count: Some(10), live_bytes: Some(12340) };
        let is_ours = |names: &[String]| names.iter().any(|name| name.starts_with("succeed"));
        let ours = profile.sites.iter().filter(|site| is_ours(&site.functions)).map(|site| site.totals);
        assert_eq!(ours.sum::<Totals>(), expected, "{libraries:?}: {profile}");
        assert_eq!(profile.totals.live_count, Some(10), "{libraries:?}: {profile}");
    }
    Ok(())
}

#[test]
fn new_that_throws_under_a_gate() -> Result<()> {
    new_that_throws(Attach::Gate)?;
    a_child_that_is_not_followed_can_throw(Attach::Gate)
}

fn an_allocator_loaded_after_the_attach(attach: Attach) -> Result<()> {
    let mut command = program("late_allocator.c").command()?;
    command.env("LIBRARY", "libmimalloc.so.2").env("ALLOCATE", "mi_malloc").env("FREE", "mi_free");
    let mut target = ready(command.arg("load"))?;
    let mut trace = attach.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("ready")?;
    trace.stderr.wait_for_text("Now tracing mimalloc")?;
    let counts = Counts::after_work(&mut target)?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.notes("after it was loaded were not seen"), "{profile}");
    counts.check_sites(profile.through("in_library")).with_context(|| profile.to_string())
}

#[test]
fn an_allocator_with_no_symbols_is_named_as_unseen() -> Result<()> {
    let hidden = program(PROGRAM).flags(STATIC_JEMALLOC).flags(["-s", "-Wl,--exclude-libs=ALL"]);
    let mut target = ready(hidden.command()?.arg("everything"))?;
    let (_, profile) = Attach::Best.watch(&mut target, &[])?;
    assert!(profile.notes("contains jemalloc, which heaptrace cannot probe"), "{profile}");
    Ok(())
}

#[test]
fn so_is_that_of_a_static_command_with_no_symbols() -> Result<()> {
    let path = program("first_call.c").flags(["-static", "-s"]).build()?;
    let report = run(heaptrace()?.arg("--").arg(path))?.success()?.stdout;
    assert!(report.contains("No allocator could be seen in first_call"), "{report}");
    Ok(())
}
