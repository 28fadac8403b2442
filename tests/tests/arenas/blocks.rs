//! The walk over chunks, seen through `objects`, meets exactly the blocks that the target holds.

use anyhow::Result;
use heaptrace_tests::{heaptrace, run};

use super::{Target, number};

/// The blocks and usable bytes that the walk finds beyond those that the target knows of.
fn surplus(target: &mut Target) -> Result<[u64; 2]> {
    let own: [u64; 2] = serde_json::from_str(&target.ask("held")?)?;
    let mut objects = heaptrace()?;
    let census =
        run(objects.args(["objects", "--format=json", "--max-pause=1h", "-p", &target.0.pid().to_string()]))?
            .success()?
            .json()?;
    let sum =
        |field| census["types"].as_array().unwrap().iter().map(|group| number(&group[field])).sum::<u64>();
    assert!(
        sum("count") >= own[0] && sum("bytes") >= own[1],
        "the target holds {own:?}: {}",
        census["warnings"]
    );
    Ok([sum("count") - own[0], sum("bytes") - own[1]])
}

#[test]
fn in_every_shape_of_the_main_arena() -> Result<()> {
    let mut target = Target::new(&["mix 100 1"])?;
    // A static program's start-up allocates.
    let start = surplus(&mut target)?;
    let shapes: [&[&str]; 4] = [
        &["mix 2000 2", "allocate 100 24", "free 1 100"],
        &[
            "fill 2 300000",
            "map 100000",
            "fill 1 300000",
            "align 64 300000",
            "align 4096 300000",
            "align 1048576 300000",
        ],
        &["sbrk 10001", "mix 1000 3"],
        &["block-brk", "mix 2000 4", "map 100000", "fill 30 100000", "free 3 30"],
    ];
    for shape in shapes {
        target.obey(shape)?;
        assert_eq!(surplus(&mut target)?, start, "{shape:?}");
    }
    Ok(())
}

#[test]
fn in_the_heaps_of_other_threads() -> Result<()> {
    let mut target = Target::new(&["mix 100 1"])?;
    let start = surplus(&mut target)?;
    target.obey(&["thread mix 2000 2", "thread allocate 1500 100000", "free 3 1500"])?;
    // glibc allocates one table for each new thread.
    let end = surplus(&mut target)?;
    assert!(end[0] == start[0] + 2 && end[1] < start[1] + 2000, "{start:?} {end:?}");
    Ok(())
}

#[test]
fn what_is_left_out_makes_up_the_bytes_that_malloc_counts_as_used() -> Result<()> {
    let mut target = Target::new(&["allocate 100 24", "free 20 100"])?;
    let (own, reading, pid) = (target.info()?, target.reading()?, target.0.pid().to_string());
    let census = run(heaptrace()?.args(["objects", "--format=json", "--max-pause=1h", "-p", &pid]))?
        .success()?
        .json()?;
    let word = number(&reading["found"]["word_size"]);
    let chunks = |part: &str| number(&census[part]["bytes"]) + word * number(&census[part]["count"]);
    let found = chunks("totals") + chunks("tcache_blocks") + reading["tcache"]["bytes"].as_u64().unwrap_or(0);
    // malloc also counts the bytes that align its first chunk.
    assert!((found..found + 16).contains(&number(&own["uordblks"])), "{own}\n{census:#}");
    let text = run(heaptrace()?.args(["objects", "-p", &pid]))?.success()?.stdout;
    assert_eq!(text.contains("in 1 block, malloc's own"), number(&own["minor"]) >= 26, "{text}");
    Ok(())
}
