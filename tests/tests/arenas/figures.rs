//! Every figure equals the quiet target's own. These also run on each glibc of `cargo xtask glibc`.

use anyhow::Result;
use heaptrace_tests::in_guest;

use super::{MIB, Target, assert_agrees, number, program};

fn minor(target: &mut Target) -> Result<u64> {
    Ok(number(&target.info()?["minor"]))
}

#[test]
fn before_the_first_allocation() -> Result<()> {
    // mallinfo itself sets malloc up, so it comes second.
    let mut target = Target::new(&[])?;
    assert_agrees(&target.reading()?, &target.info()?);
    target.obey(&["allocate 1 1000000"])?;
    assert_eq!(target.agreed()?["mallinfo"]["hblks"], 1);
    Ok(())
}

#[test]
fn one_arena_with_every_kind_of_chunk() -> Result<()> {
    let mut target =
        Target::new(&["mix 3000 1", "allocate 3 500000", "align 4096 300000", "align 65536 300000"])?;
    target.obey(&["allocate 200 24", "free 1 200"])?;
    let reading = target.agreed()?;
    let info = &reading["mallinfo"];
    assert!(number(&info["ordblks"]) > 100 && number(&info["hblks"]) >= 3, "{info}");
    assert_eq!(number(&info["smblks"]) > 100, minor(&mut target)? < 43, "{info}");
    // It is not stopped at all if it has gone back to sleep by then.
    assert!(reading["pauses_ms"].as_array().is_some_and(|pauses| pauses.len() <= 1), "{reading}");

    let classes = reading["free_by_size"].as_array().unwrap();
    let sum = |field| classes.iter().map(|class| number(&class[field])).sum::<u64>();
    assert_eq!(sum("chunks") + 1, number(&info["ordblks"]) + number(&info["smblks"]));
    assert_eq!(sum("bytes") + number(&info["keepcost"]), number(&info["fordblks"]));
    Ok(())
}

#[test]
fn many_arenas_with_many_heaps() -> Result<()> {
    let mut target = Target::new(&["mallopt -8 9", "mix 500 1"])?;
    for seed in 0..5 {
        target.obey(&[&format!("thread mix 1000 {seed}")])?;
    }
    target.obey(&["thread allocate 1500 100000", "free 3 1500"])?;
    let reading = target.agreed()?;
    assert_eq!((&reading["threads"], reading["arenas"].as_array().unwrap().len()), (&7.into(), 7));
    assert!(number(&reading["arenas"][6]["system_bytes"]) > 128 * MIB, "{reading:#}");
    Ok(())
}

#[test]
fn a_heap_past_4_gib() -> Result<()> {
    let mut target = Target::new(&["mallopt -4 0", "allocate 1 1"])?;
    // A 32-bit process gets as near to that as it can.
    let (blocks, least) =
        if target.reading()?["found"]["word_size"] == 8 { (700, 4096 * MIB) } else { (130, 1024 * MIB) };
    target.obey(&[&format!("allocate {blocks} 16000000"), "allocate 1 1000", &format!("free 2 {blocks}")])?;
    let reading = target.agreed()?;
    assert!(number(&reading["total_bytes"]) > least, "{reading:#}");
    assert!(blocks < 700 || number(&reading["avail_bytes"]) > least, "{reading:#}");
    Ok(())
}

#[test]
fn a_main_arena_that_brk_could_not_extend() -> Result<()> {
    let mut target =
        Target::new(&["mix 300 1", "block-brk", "mix 2000 2", "map 300000", "fill 50 100000", "free 2 50"])?;
    let reading = target.agreed()?;
    assert_eq!(reading["releasable_top_bytes"], 0);
    assert!(number(&reading["arenas"][0]["resident_bytes"]) > 5_000_000, "{reading:#}");
    Ok(())
}

#[test]
fn a_program_that_calls_sbrk_too() -> Result<()> {
    Target::new(&["mix 300 1", "sbrk 10001", "mix 2000 2"])?.agreed().map(drop)
}

#[test]
fn thresholds_follow_mallopt_and_frees() -> Result<()> {
    let thresholds = |target: &mut Target| -> Result<_> {
        let reading = target.agreed()?;
        Ok([number(&reading["trim_threshold"]), number(&reading["mmap_threshold"])])
    };
    let mut target = Target::new(&["allocate 1 100", "allocate 1 400000"])?;
    assert_eq!(thresholds(&mut target)?, [128 << 10, 128 << 10]);
    // Freeing an mmapped chunk raises the one to its size, and the other to twice that.
    target.obey(&["free 1 1"])?;
    let [trim, mmap] = thresholds(&mut target)?;
    assert!((400_000..410_000).contains(&mmap) && trim == 2 * mmap, "{trim} {mmap}");
    target.obey(&[
        "mallopt -1 777777",
        "mallopt -3 55555",
        "mallopt -2 0",
        "mallopt -4 0",
        "mallopt -8 1",
        "mix 500 1",
    ])?;
    assert_eq!(thresholds(&mut target)?, [777_777, 55_555]);
    Ok(())
}

#[test]
fn thresholds_follow_the_environment() -> Result<()> {
    let mut command = program().command()?;
    if minor(&mut Target::new(&[])?)? >= 26 {
        let tunables =
            ["trim_threshold=999999", "mmap_threshold=66666", "arena_max=2", "tcache_count=100", "hugetlb=1"];
        command.env("GLIBC_TUNABLES", tunables.map(|tunable| format!("glibc.malloc.{tunable}")).join(":"));
    } else {
        command.envs([
            ("MALLOC_TRIM_THRESHOLD_", "999999"),
            ("MALLOC_MMAP_THRESHOLD_", "66666"),
            ("MALLOC_ARENA_MAX", "2"),
        ]);
    }
    let reading =
        Target::start(&mut command, &["mix 500 1", "thread mix 500 2", "thread mix 500 3"])?.agreed()?;
    let figures = ["trim_threshold", "mmap_threshold", "arena_max"].map(|field| number(&reading[field]));
    assert_eq!(figures, [999_999, 66_666, 2]);
    Ok(())
}

#[test]
fn tcaches_are_counted_apart() -> Result<()> {
    let mut target = Target::new(&["allocate 12 200", "free 1 1", "thread free 1 2"])?;
    let before = target.agreed()?["tcache"].clone();
    if minor(&mut target)? < 26 {
        assert!(before.is_null(), "{before}");
        return Ok(());
    }
    // The last two of each run are free already.
    target.obey(&["free 1 5", "thread free 1 9"])?;
    let after = target.agreed()?["tcache"].clone();
    let change = |field| number(&after[field]) - number(&before[field]);
    assert_eq!([change("threads"), change("chunks"), change("bytes")], [1, 7, 7 * 208], "{before} {after}");
    Ok(())
}

#[test]
fn a_quiet_process_needs_no_stop() -> Result<()> {
    let mut target = Target::new(&["mix 1000 1", "thread mix 1000 2"])?;
    let own = target.info()?;
    let mut exact = heaptrace_tests::wait_until("a reading of the sleeping target", || {
        let reading = target.arenas(&["--no-stop", "--format", "json"])?.success()?.json()?;
        Ok(Some(reading).filter(|reading| reading["exact"] == true))
    })?;
    // Only a stop finds the tcaches of a 32-bit process on a 64-bit kernel, and a note says so.
    if exact["found"]["word_size"] != size_of::<usize>() {
        exact["notes"] = serde_json::json!([]);
    }
    assert_agrees(&exact, &own);
    assert_eq!(exact["pauses_ms"], serde_json::json!([]));

    target.obey(&["spin"])?;
    let running = target.arenas(&["--no-stop", "--brief"])?.success()?;
    assert_eq!(running.stdout.matches("(approximate)").count(), 7, "{}", running.stdout);
    target.agreed().map(drop)
}

#[test]
fn random_heaps() -> Result<()> {
    let mut target = Target::new(&[])?;
    for seed in 0..if in_guest() { 2 } else { 20 } {
        target.obey(&[
            &format!("mix {} {seed}", 20 + seed * 37),
            if seed % 4 == 3 { "trim" } else { "free 3 20" },
        ])?;
        target.agreed()?;
    }
    Ok(())
}
