//! Allocators that a program brings itself: counted once, or named in the answer.

use heaptrace_tests::Trace;

use super::*;

both_ways!(a_new_with_no_malloc_behind_it_is_counted);

const STATIC_LIBSTDCXX: &str = "-static-libstdc++";

fn replaced_new(flags: &[&str]) -> Result<Command> {
    Program::cxx("replaced_new.cpp").flags(["-O2", "-g"]).flags(flags).command()
}

fn objects(size: u64) -> Totals {
    Totals { count: 2000, bytes: 2000 * size, live_count: Some(1000), live_bytes: Some(1000 * size) }
}

fn a_new_with_no_malloc_behind_it_is_counted(attach: Attach) -> Result<()> {
    for link in ["-pie", "-O0", STATIC_LIBSTDCXX, "-static"] {
        let profile = until_done(attach, &mut replaced_new(&["-DMAPPED", link])?)?;
        assert_eq!([profile.totals, profile.totals_through("main")], [objects(4000); 2], "{link}: {profile}");
        assert_eq!(profile.json["processes"][0]["earlier_frees"], 0, "{link}: {profile}");
    }
    Ok(())
}

#[track_caller]
fn assert_only_malloc_is_probed(profile: &Profile, size: u64) {
    assert_eq!(profile.totals, objects(size), "{profile}");
    let probes = profile.json["internal"]["probes"].to_string();
    assert!(probes.contains("malloc") && !probes.contains("operator"), "{profile}");
    assert!(!profile.notes("operator new"), "{profile}");
}

#[test]
fn a_new_that_calls_malloc_counts_once_and_gets_no_probe() -> Result<()> {
    for link in ["-pie", STATIC_LIBSTDCXX, "-static", "-fno-plt"] {
        for (operators, size) in [("-DLIBRARY", 4000), ("-DHEADER=0", 4000), ("-DHEADER=16", 4016)] {
            assert_only_malloc_is_probed(
                &until_done(Attach::Best, &mut replaced_new(&[operators, link])?)?,
                size,
            );
        }
    }
    Ok(())
}

#[test]
fn host_only_so_does_that_of_llvms_library() -> Result<()> {
    let library = format!("/usr/lib/{}-linux-gnu/libc++.so.1", std::env::consts::ARCH);
    assert!(Path::new(&library).exists(), "there is no {library}; run `cargo xtask setup`");
    let profile = until_done(Attach::Best, replaced_new(&["-DLIBRARY", "-pie"])?.env("LD_PRELOAD", library))?;
    assert_only_malloc_is_probed(&profile, 4000);
    Ok(())
}

#[test]
fn a_new_that_only_sometimes_calls_malloc_is_named() -> Result<()> {
    let answer = answer(&mut replaced_new(&["-DMAPPED", "-DHEADER=16"])?)?;
    assert!(answer.contains("but resident memory grew by"), "{answer}");
    assert!(answer.contains("has an operator new of its own, and only what"), "{answer}");
    Ok(())
}

fn rust(flags: &[&str]) -> Result<Command> {
    Program::rust("global_allocator/main.rs").flags(["-Awarnings"]).flags(flags).command()
}

#[test]
fn host_only_a_rust_allocator_with_memory_of_its_own_is_named() -> Result<()> {
    for build in [&["-Copt-level=0"][..], &["-O"], &["-O", "-Clto"]] {
        let answer = answer(&mut rust(&[&["--cfg=bump"], build].concat())?)?;
        assert!(answer.contains("resident memory grew by"), "{build:?}: {answer}");
        assert!(answer.contains("a Rust global allocator"), "{build:?}: {answer}");
    }
    Ok(())
}

#[test]
fn host_only_one_that_passes_calls_on_is_counted_with_no_note() -> Result<()> {
    for flags in [&["-O"][..], &["--cfg=counting"], &["--cfg=counting", "-O"]] {
        let profile = until_done(Attach::Best, &mut rust(flags)?)?;
        assert_eq!(profile.totals, crates::RUST_TOTALS, "{flags:?}: {profile}");
        assert!(!profile.notes("Rust"), "{flags:?}: {profile}");
    }
    Ok(())
}

#[test]
fn host_only_phps_heap_gets_advice_that_works() -> Result<()> {
    let script = "echo \"ready\\n\"; fgets(STDIN);
                  for ($i = 0; $i < 1000; $i++) $kept[] = str_repeat('x', 7000);
                  echo \"done\\n\"; fgets(STDIN);";
    let mut php = Command::new("php");
    let answer = answer(php.args(["-n", "-r", script]).env_remove("USE_ZEND_ALLOC"))?;
    assert!(answer.contains("resident memory grew by"), "{answer}");
    let profile = until_done(Attach::Best, &mut php)?;
    assert!(profile.notes("started with USE_ZEND_ALLOC=0") && profile.totals.bytes < 1 << 20, "{profile}");

    let profile = until_done(Attach::Best, php.env("USE_ZEND_ALLOC", "0"))?;
    let strings = profile.sites.iter().filter(|site| (7000..7100).contains(&site.max_size));
    assert_eq!(strings.map(|site| site.totals).sum::<Totals>().live_count, Some(1000), "{profile}");
    Ok(())
}

/// The second line of the text report.
fn answer(command: &mut Command) -> Result<String> {
    let mut target = ready(command)?;
    let trace = Trace::attach(target.pid(), &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    Ok(trace.stop()?.success()?.stdout.lines().nth(1).context("the report has no answer")?.into())
}
