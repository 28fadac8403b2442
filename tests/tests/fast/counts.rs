//! With every call chosen the counts are exact, and with sampling they are within their stated margin.

use heaptrace_tests::family::Family;

use super::*;

#[test]
fn every_function_and_its_odd_cases() -> Result<()> {
    let scenarios = ["functions", "edge-cases", "failures", "earlier-blocks", "holes"];
    let tried = if in_guest() { &scenarios[..3] } else { &scenarios };
    tried.iter().try_for_each(|scenario| Attach::Gate.check_exact("exact_calls.c", &[scenario]).map(drop))
}

#[test]
fn host_only_size_filters_and_no_frees() -> Result<()> {
    let args = ["--track-free", "--min-size", "100", "--max-size", "200"];
    let (counts, profile) = Attach::Gate.watch(&mut start("exact_calls.c", &["size-range"])?, &args)?;
    counts.check(&profile)?;
    let (counts, profile) = Attach::Gate.watch(&mut start("exact_calls.c", &["functions"])?, &[])?;
    counts.with_live(None).check(&profile)
}

#[test]
fn racing_threads() -> Result<()> {
    let (scenarios, rounds) =
        if in_guest() { (&["storm"][..], "300") } else { (&["mix", "swap", "storm"][..], "3000") };
    scenarios.iter().try_for_each(|it| Attach::Gate.check_exact("exact_threads.c", &[it, rounds]).map(drop))
}

#[test]
fn host_only_through_tracefs() -> Result<()> {
    let args = ["--track-free", "--fast", "--sample-bytes", "0"];
    let (counts, profile) = Attach::Tracefs.watch(&mut start("exact_calls.c", &["functions"])?, &args)?;
    counts.check(&profile)
}

#[test]
fn children_have_counts_of_their_own() -> Result<()> {
    for scenario in ["siblings", "generations", "threads"].into_iter().take(if in_guest() { 1 } else { 3 }) {
        let mut target = start("family.c", &[scenario])?;
        let trace = Attach::Gate.trace(&target, &["--track-free", "--follow-forks"])?;
        let family = Family::after_work(&mut target)?;
        family.check(&Profile::of(trace.finish()?)?)?;
    }
    Ok(())
}

fn estimate(program: Program, scenario: [&str; 2], sampling: &[&str]) -> Result<Profile> {
    let mut target = ready(program.command()?.args(scenario))?;
    let (counts, profile) =
        Attach::Gate.watch(&mut target, &[&["--fast", "--track-free"], sampling].concat())?;
    counts.check_estimates(&profile)?;
    let mut frames = profile.sites.iter().flat_map(|site| site.frames());
    ensure!(!frames.any(|frame| frame["module"].to_string().contains("gate")), "{profile}");
    Ok(profile)
}

fn estimate_on_glibc(scenario: [&str; 2], sampling: &[&str]) -> Result<Profile> {
    let profile = estimate(program("sampled.c"), scenario, sampling)?;
    ensure!(profile.complete_share() >= 0.99 && !profile.notes("Calls are missing"), "{profile}");
    Ok(profile)
}

#[test]
fn a_periodic_program() -> Result<()> {
    estimate_on_glibc(["periodic", "32000"], &["--sample-bytes", "4k"]).map(drop)
}

#[test]
fn host_only_mixed_sizes() -> Result<()> {
    estimate_on_glibc(["mixed", "200000"], &["--sample-bytes", "8k"])?;
    estimate_on_glibc(["mixed", "150000"], &["--only-nth", "4"]).map(drop)
}

#[test]
fn host_only_a_storm_of_realloc() -> Result<()> {
    estimate_on_glibc(["storm", "40000"], &["--sample-bytes", "6k"]).map(drop)
}

#[test]
fn host_only_2000_threads_that_free_each_others_blocks() -> Result<()> {
    estimate_on_glibc(["crowd", "200"], &["--sample-bytes", "32k"]).map(drop)
}

#[test]
fn host_only_sixteen_gigabytes_stay_live() -> Result<()> {
    let profile = estimate_on_glibc(["vast", "262144"], &[])?;
    assert!(
        profile.totals.live_bytes > Some(15 << 30)
            && profile.json["capture"]["sampling"]["sample_bytes"] == 512 << 10
    );
    Ok(())
}

#[test]
fn a_call_that_passes_through_two_functions_has_one_chance() -> Result<()> {
    let with = |library| program("sampled.c").flags(["-DOPERATORS", library, "-lstdc++"]);
    let programs = [
        program("sampled.c"),
        with("-ljemalloc"),
        Program::musl("sampled.c").flags(["-O2", "-g", "-fno-builtin"]),
        with("-l:libtcmalloc_minimal.so.4"),
        with("-lmimalloc"),
    ];
    let mut tried = programs.into_iter().take(if in_guest() { 2 } else { 5 });
    tried.try_for_each(|program| estimate(program, ["nested", "20000"], &["--only-nth", "10"]).map(drop))
}

#[test]
fn host_only_a_full_set_is_counted_and_comes_first() -> Result<()> {
    const BLOCKS: u64 = 400_000;
    let mut target = start("sampled.c", &["many", &BLOCKS.to_string()])?;
    let (_, profile) = Attach::Gate.watch(&mut target, &["--track-free", "--buffer-size", "64M"])?;
    let note = profile.json["notes"][0].as_str().unwrap_or_default();
    let dropped = note.split(' ').find_map(|word| word.replace(',', "").parse::<u64>().ok());
    assert!(note.starts_with("Calls are missing") && note.contains("raise --sample-bytes"), "{profile}");
    assert_eq!(
        profile.totals.live_count.zip(dropped).map(|(live, dropped)| live + dropped),
        Some(BLOCKS),
        "{profile}"
    );
    Ok(())
}
