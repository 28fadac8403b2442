//! When the text report leads with the peak.

use heaptrace_tests::Program;

use super::*;

#[test]
fn a_command_that_freed_nearly_everything_is_answered_with_its_peak() -> Result<()> {
    let program = Program::c("spike.c").flags(["-g", "-O0"]).build()?;
    let text = run(heaptrace()?.args(["--track-free", "--"]).arg(program))?.success()?.stdout;
    let lines: Vec<&str> = text.lines().collect();
    assert_has(lines[0], "a peak of 60.0 MiB after ");
    assert_has(lines[0], "; 100 B live in 1 block at exit");
    assert_has(lines[1], "99.9% of the peak comes from build_index at spike.c:");
    assert_has(lines[3], "60.0 MiB at the peak, 99.9%: build_index at spike.c:");
    assert_has(&text, "Still live at exit\n\n#1  100 B live in 1 block, 100%: remember at spike.c:");
    Ok(())
}

#[test]
fn the_stack_that_is_shown_is_the_one_that_made_the_peak() -> Result<()> {
    let saved = Saved::new(&spiky())?;
    let text = saved.report("--max-entries 1")?.stdout;
    assert_eq!(text.lines().nth(1), Some("88.2% of the peak comes from spike at app.c:70."), "{text}");
    assert!(text.contains(" sort at app.c:80") && !text.contains("warm_up"), "{text}");

    saved.report("--max-entries 1 -o cut.json")?;
    let cut = saved.try_report("cut.json")?.success()?.stdout;
    assert_eq!(cut.lines().nth(1), text.lines().nth(1), "{cut}");
    Ok(())
}

#[test]
fn the_end_leads_while_it_runs_or_holds_much_or_is_asked_for() -> Result<()> {
    let changed = |pointer: &str, value: Value| {
        let mut profile = spiky();
        *profile.pointer_mut(pointer).unwrap() = value;
        profile
    };
    let (mut leaky, mut checked) = (spiky(), spiky());
    for pointer in ["/totals", "/sites/3"] {
        leaky.pointer_mut(pointer).unwrap()["live_bytes"] = (7 << 20).into();
        checked.pointer_mut(pointer).unwrap()["unreachable_bytes"] = 1000.into();
    }
    let running = changed("/processes/0/exited", false.into());
    for (profile, options) in [(running, ""), (leaky, ""), (checked, ""), (spiky(), "--sort-by-count")] {
        let text = Saved::new(&profile)?.report(options)?.stdout;
        assert!(!text.contains("a peak of"), "{text}");
        assert_has(text.lines().nth(1).unwrap_or_default(), "from leftover at app.c:7");
    }
    Ok(())
}
