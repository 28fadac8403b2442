//! What the commands do to the figures and the probes.

use super::*;

#[test]
fn figures_survive_off_and_on_and_no_freed_block_looks_live() -> Result<()> {
    for method in ["", "tracefs"] {
        let mut scene = Scene::new()?;
        let on =
            run(scene.aim(heaptrace()?, "on --track-free").env("HEAPTRACE_ATTACH", method))?.success()?;
        assert!(on.stderr.starts_with("Tracing") && on.stdout.is_empty(), "{on:?}");
        scene.order("keep 100")?;
        assert_eq!(scene.counts()?, (100, Some(100)));
        let patched = patched_bytes(scene.target.pid())?;

        scene.run("off")?.success()?;
        scene.run("off")?.success()?;
        assert_eq!(scene.json("status")?["state"], "off");
        assert!((1..patched).contains(&patched_bytes(scene.target.pid())?));
        for order in ["drop 30", "grow 10", "keep 7", "churn 50"] {
            scene.order(order)?;
        }
        assert_eq!(scene.counts()?, (100, Some(60)));
        assert_has(&scene.run("dump")?.success()?.stdout, "The trace was off for");

        assert!(scene.run("on")?.success()?.stderr.starts_with("Tracing"));
        assert_eq!(patched_bytes(scene.target.pid())?, patched);
        scene.order("drop 20")?;
        scene.order("keep 5")?;
        assert_eq!(scene.counts()?, (105, Some(62)));
        let capture = &scene.json("dump")?["capture"];
        assert!(
            capture["last_on_ms"][0].as_u64() > Some(0) && capture["last_on_ms"][1] == capture["duration_ms"]
        );

        let daemon = scene.daemon()?;
        scene.run("stop")?.success()?;
        assert_eq!((patched_bytes(scene.target.pid())?, scene.sockets()?.len()), (0, 0));
        await_exit(daemon)?;
        scene.refuses("dump", "has no background trace")?;
        scene.order("churn 1")?;
    }
    Ok(())
}

#[test]
fn off_leaves_no_probe_when_frees_are_not_followed() -> Result<()> {
    let mut scene = Scene::traced("")?;
    scene.order("churn 9")?;
    assert!(patched_bytes(scene.target.pid())? > 0);
    scene.run("off")?.success()?;
    assert_eq!(patched_bytes(scene.target.pid())?, 0);
    assert_eq!(scene.counts()?, (9, None));
    scene.refuses("dump --min-age 1", "--track-free")
}

#[test]
fn a_dump_shows_the_change_since_the_last_one_that_was_written() -> Result<()> {
    let mut scene = Scene::traced("--track-free")?;
    scene.order("keep 10")?;
    assert!(!scene.run("dump")?.success()?.stdout.contains("(+"));
    scene.order("keep 3")?;
    scene.refuses("dump -o /dev/full", "No space left")?;
    let text = scene.run("dump")?.success()?.stdout;
    for part in ["13 calls (+3)", "13 blocks (+3)", "100 B each", " keep+0x", "(orders)", "> 0x"] {
        assert_has(&text, part);
    }
    assert_has(&scene.run("dump --min-age 1h")?.success()?.stdout, "another --min-age");

    scene.run("reset")?.success()?;
    assert_eq!(scene.json("status")?["totals"]["alloc_count"], 0);
    for order in ["drop 5", "keep 2", "churn 40"] {
        scene.order(order)?;
    }
    scene.run("dump --dump-file heap.json --filter keep --internal-stats")?.success()?;
    let saved: Value = serde_json::from_slice(&fs::read(scene.scratch.path().join("heap.json"))?)?;
    let [site] = &saved["sites"].as_array().context("no sites")?[..] else { panic!("{saved}") };
    assert_eq!((&site["alloc_count"], &site["live_bytes"]), (&2.into(), &200.into()));
    assert!(site["change"].is_null() && saved["internal"].is_object(), "{saved}");
    assert_eq!(saved["totals"]["alloc_count"], 42);
    Ok(())
}

#[test]
fn a_second_on_is_refused_unless_forced() -> Result<()> {
    let mut scene = Scene::traced("--stack-depth 2")?;
    scene.order("keep 4")?;
    scene.refuses("on --stack-depth 2", "already traced; add --force")?;
    scene.run("off")?.success()?;
    scene.refuses("on --track-free", "has other options")?;
    scene.run("on --stack-depth 2")?.success()?;
    scene.refuses("on --force --pool-alloc absent", "no function named absent")?;
    assert_eq!(scene.counts()?, (4, None));

    let old = scene.daemon()?;
    scene.run("on --force --track-free")?.success()?;
    await_exit(old)?;
    scene.order("keep 1")?;
    assert_eq!(scene.counts()?, (1, Some(1)));
    Ok(())
}

#[test]
fn a_target_that_exits_leaves_its_report() -> Result<()> {
    let mut scene = Scene::traced("--track-free")?;
    scene.order("keep 6")?;
    scene.target.close_stdin();
    scene.target.wait()?;
    scene.await_state("exited")?;
    scene.refuses("reset", "has ended")?;
    for _ in 0..2 {
        let site = &scene.json("dump")?["sites"][0];
        assert_eq!((&site["live_bytes"], &site["frames"][0]["function"]), (&600.into(), &"keep".into()));
    }
    let listed = run(scene.prepare(heaptrace()?.arg("status")))?.success()?.stdout;
    assert_has(&listed, &format!("orders (pid {}): exited", scene.target.pid()));
    assert_has(&listed, "600 B live in 6 blocks");
    scene.run("stop")?.success()?;
    scene.refuses("status", "has no background trace")
}

#[test]
fn a_trace_that_cost_too_much_keeps_its_report() -> Result<()> {
    let mut scene = Scene::traced("--max-overhead 0.1")?;
    scene.target.send("churn 100000000000")?;
    scene.await_state("ended")?;
    assert_has(&scene.run("dump")?.success()?.stdout, "--max-overhead allows");
    scene.refuses("on", "`on --force`")
}

#[test]
fn a_dump_tells_of_growth_since_the_last_reset() -> Result<()> {
    let mut scene = Scene::new()?;
    scene.target = heaptrace_tests::counted::start("unseen_growth.c", &["silent"])?;
    scene.run("on --track-free")?.success()?;
    scene.order("")?;
    assert_has(
        &scene.run("dump")?.success()?.stdout,
        "No allocation was seen, but resident memory grew by 16.",
    );
    scene.run("reset")?.success()?;
    assert_has(&scene.run("dump")?.success()?.stdout, "seems idle");
    Ok(())
}
