//! The programs of the tracer's tests give the same figures through the library.

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Counts, program, ready};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::user::User;
use heaptrace_tests::{Daemon, Program, family, in_guest};

use super::{attach, launcher, report, start_waiting, watch};

fn check_exact(program: &Program, scenario: &[&str]) -> Result<Profile> {
    let (counts, profile) = watch(program, scenario, &["--track-free"])?;
    counts.check(&profile).and_then(|()| counts.check_uncounted(&profile)).context(scenario[0].to_owned())?;
    Ok(profile)
}

#[test]
fn every_function_and_its_odd_cases() -> Result<()> {
    for scenario in ["functions", "edge-cases", "failures", "earlier-blocks", "holes"] {
        let profile = check_exact(&program("exact_calls.c"), &[scenario])?;
        assert_eq!(profile.complete_share(), 1.0, "{profile}");
    }
    Ok(())
}

#[test]
fn host_only_totals_and_blocks_pass_four_gigabytes() -> Result<()> {
    check_exact(&program("exact_calls.c"), &["many-gigabytes"])?;
    check_exact(&program("exact_calls.c"), &["one-vast-block"]).map(drop)
}

#[test]
fn a_size_range_and_a_trace_with_no_frees() -> Result<()> {
    let range = ["--track-free", "--min-size", "100", "--max-size", "200"];
    let (counts, profile) = watch(&program("exact_calls.c"), &["size-range"], &range)?;
    counts.check(&profile)?;
    let (counts, profile) = watch(&program("exact_calls.c"), &["functions"], &[])?;
    counts.with_live(None).check(&profile)
}

#[test]
fn sixteen_threads_race() -> Result<()> {
    for scenario in ["mix", "swap", "storm", "first-calls"] {
        check_exact(&program("exact_threads.c"), &[scenario, if in_guest() { "300" } else { "10000" }])?;
    }
    Ok(())
}

#[test]
fn the_main_thread_exits_or_an_exec_fails() -> Result<()> {
    for scenario in ["main-exits", "main-exits-early", "failed-exec"] {
        check_exact(&program("exact_lifetimes.c"), &[scenario])?;
    }
    Ok(())
}

#[test]
fn a_target_that_exits_keeps_its_blocks() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program("exact_lifetimes.c"), &["exit"])?;
    let trace = attach(&user, &target, &["--track-free"])?;
    let (counts, profile) = (Counts::after_work(&mut target)?, Profile::of(trace.finish()?)?);
    assert_eq!(profile.json["processes"][0]["exited"], true);
    counts.check(&profile)
}

/// Neither image is position-independent, so they have different code at the same addresses.
#[test]
fn exec_ends_the_old_blocks_and_the_new_image_counts_from_its_start() -> Result<()> {
    let (user, first) = (User::nobody()?, program("exact_lifetimes.c").flags(["-no-pie"]));
    let next = user.install(&first.clone().flags(["-O0"]).named("next"))?;
    for scenario in ["exec", "exec-in-thread"] {
        let mut run = ready(
            launcher(&user, &[], user.install(&first)?).args([scenario, "1"]).env("NEXT_IMAGE", &next),
        )?;
        let mut counts = Counts::after_work(&mut run)?.with_live(Some(0));
        counts.sites.extend(Counts::read(&mut run)?.sites);
        run.finish()?.success()?;
        let profile = report(&user)?;
        super::check_own_sites(&counts, &profile)?;
        for site in profile.through("second") {
            assert!(site.complete && site.frames()[0]["module"].as_str() == next.to_str(), "{profile}");
        }
    }
    Ok(())
}

#[test]
fn children_and_their_programs_have_counts_of_their_own() -> Result<()> {
    for scenario in ["siblings", "generations", "execs"] {
        let user = User::nobody()?;
        let mut run = ready(launcher(&user, &[], user.install(&program("family.c"))?).arg(scenario))?;
        let counts = family::Family::after_work(&mut run)?;
        run.finish()?.success()?;
        counts.check(&report(&user)?).context(scenario)?;
    }
    Ok(())
}

/// A guest's files are in a tmpfs, so there the program and its libc count as shared memory.
#[test]
fn host_only_the_ring_is_no_memory_of_the_targets() -> Result<()> {
    let (_, profile) = watch(&program(super::PROGRAM), &["work", "50000"], &["--track-free"])?;
    let text = profile.json["memory_history"].to_string();
    let shared = text
        .split("\"shared\":")
        .skip(1)
        .map(|rest| rest.split([',', '}']).next().unwrap_or_default().parse::<u64>());
    let shared = shared.collect::<Result<Vec<_>, _>>()?;
    assert!(!shared.is_empty() && shared.iter().all(|bytes| *bytes < 256 << 10), "{text}");
    Ok(())
}

#[test]
fn estimates_are_within_their_margin() -> Result<()> {
    let mixed = [("mixed", "200000", "--sample-bytes=8k"), ("storm", "40000", "--sample-bytes=6k")];
    let periodic = [("periodic", "32000", "--only-nth=20"), ("periodic", "32000", "--sample-bytes=4k")];
    for (scenario, calls, rate) in periodic.into_iter().chain(mixed.into_iter().filter(|_| !in_guest())) {
        let (counts, profile) = watch(&program("sampled.c"), &[scenario, calls], &["--track-free", rate])?;
        counts.check_estimates(&profile)?;
    }
    Ok(())
}

#[test]
fn hard_frames_are_walked() -> Result<()> {
    let shapes = [("huge-frames", "vast"), ("dynamic-frames", "both"), ("signal", "interrupted")];
    // The first has a frame that is too long for the rules of 32-bit arm.
    for (scenario, caller) in shapes.into_iter().skip(cfg!(target_arch = "arm").into()) {
        let profile = check_exact(&program("stack_shapes.c"), &[scenario, "1000"])?;
        let whole = profile.through(caller).filter(|site| site.complete && site.frame("main").is_some());
        let counts: Vec<u64> = whole.map(|site| site.totals.count).collect();
        assert_eq!(counts, [1000], "{scenario}: {profile}");
        assert_eq!(profile.sites.len(), 1, "{scenario}: {profile}");
    }
    let profile = check_exact(&program("stack_shapes.c"), &["threads", "1000"])?;
    // There the guest's libc has no table for a thread's first function.
    let is_whole = profile.complete_share() == 1.0 || cfg!(target_arch = "arm");
    assert!(
        profile.sites.len() == 1 && profile.sites[0].frame("crew_member").is_some() && is_whole,
        "{profile}"
    );
    Ok(())
}

/// A copy of that stack lacks the interrupted frames, so the library must have been taught the way to them.
#[test]
fn stacks_on_a_signal_stack_are_whole_once_heaptrace_has_seen_one() -> Result<()> {
    let user = User::nobody()?;
    let mut target = start_waiting(&user, &program("stack_shapes.c"), &["signal-stack-twice", "1000"])?;
    let daemon = Daemon::on(&user, target.pid(), &["--preload", "--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("ready")?;
    daemon.catch_up()?;
    let (counts, profile) = (Counts::after_work(&mut target)?, daemon.profile()?);
    counts.check(&profile)?;
    let mut sites: Vec<_> = profile
        .sites
        .iter()
        .map(|site| (site.totals.count, site.complete, site.frame("main").is_some()))
        .collect();
    sites.sort_unstable();
    assert_eq!(sites, [(1, false, false), (1000, true, true)], "{profile}");
    Ok(())
}

fn check_allocator(program: Program, allocator: &str) -> Result<()> {
    let (counts, mut profile) = watch(&program, &["everything"], &["--track-free"])?;
    // A `new` or a proxy that gets its block from a C function is that function's caller.
    for site in &mut profile.sites {
        site.functions.retain(|name| !name.starts_with("operator new") && !name.starts_with("mi_"));
    }
    counts.check(&profile).and_then(|()| counts.check_uncounted(&profile)).context(allocator.to_owned())?;
    assert!(profile.json["processes"][0]["allocators"].to_string().contains(allocator), "{profile}");
    assert!(
        profile.sites.iter().all(|site| site.frame("main").is_some()) && !profile.notes("not counted"),
        "{profile}"
    );
    Ok(())
}

#[test]
fn musl() -> Result<()> {
    check_allocator(Program::musl("allocators.c").flags(["-O2", "-g", "-fno-builtin"]), "musl")
}

#[test]
fn host_only_shared_allocators_with_their_own_functions() -> Result<()> {
    let with = |flags: &[&str]| program("allocators.c").flags(["-DOPERATORS"]).flags(flags);
    check_allocator(with(&["-DJEMALLOC", "-ljemalloc"]), "jemalloc")?;
    check_allocator(with(&["-DJEMALLOC", "-ljemalloc", "-Wl,-z,now"]), "jemalloc")?;
    check_allocator(with(&["-DTCMALLOC", "-l:libtcmalloc_minimal.so.4"]), "tcmalloc")?;
    check_allocator(with(&["-DMIMALLOC", "-lmimalloc", "-lstdc++"]), "mimalloc")?;
    check_allocator(
        with(&["-DTBBMALLOC", "-l:libtbbmalloc_proxy.so.2", "-l:libtbbmalloc.so.2", "-lstdc++"]),
        "tbbmalloc",
    )
}

#[test]
fn an_exception_passes_through() -> Result<()> {
    for libraries in [&[][..], &["-ljemalloc"]] {
        let (user, throwing) =
            (User::nobody()?, Program::cxx("throwing_new.cpp").flags(["-O2", "-g", "-std=c++17"]));
        let mut target = start_waiting(&user, &throwing.flags(libraries), &[])?;
        let trace = attach(&user, &target, &["--track-free"])?;
        target.send("")?;
        target.finish()?.success()?;
        let profile = Profile::of(trace.finish()?)?;
        assert_eq!(
            (profile.totals.live_count, profile.totals.live_bytes),
            (Some(10), Some(12340)),
            "{profile}"
        );
    }
    Ok(())
}
