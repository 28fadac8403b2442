//! What a log says.

use super::*;

#[test]
fn a_known_sequence_has_exactly_its_records_and_totals() -> Result<()> {
    let (log, done) = log_of(&[], &[])?;
    let expected = done.success()?.stdout;
    assert_eq!(calls(&log), expected.lines().collect::<Vec<_>>());
    let lines: Vec<&str> = log.lines().collect();
    assert_eq!(lines[0], "+ INIT [0:0] malloc=0 calloc=0 realloc=0 memalign=0/0 valloc=0 free=0");
    let totals = expected.trim().rsplit(' ').next().context("no totals")?;
    let fini = format!("+ FINI {totals} malloc=7 calloc=1 realloc=5 memalign=2/1 valloc=1 free=5");
    assert_eq!(lines[lines.len() - 1], fini);

    let program = known_calls().build()?.canonicalize()?;
    for pair in lines.windows(2) {
        let caller = match pair[0].split(' ').take(3).collect::<Vec<_>>()[..] {
            ["+", "INIT", _] => continue,
            ["+", "free", _] => {
                assert!(pair[1].starts_with("+ "), "{pair:?}");
                continue;
            }
            ["+", "realloc", _] => "resize",
            ["+", _, "777"] => "leak",
            ["+", ..] => "sequence",
            _ => continue,
        };
        assert!(pair[1].starts_with(&format!("{}({caller}+0x", program.display())), "{pair:?}");
        assert!(pair[1].contains(")[0x") && pair[1].ends_with(']'), "{pair:?}");
    }
    assert_eq!(log.matches("(main+0x").count(), 17);
    Ok(())
}

#[test]
fn stacks_can_be_cut_or_left_out() -> Result<()> {
    for depth in [0, 2] {
        let (log, done) = log_of(&["--stack-depth", &depth.to_string()], &[])?;
        assert_eq!(calls(&log), done.success()?.stdout.lines().collect::<Vec<_>>());
        assert_eq!(log.lines().filter(|line| !line.starts_with(['+', '#'])).count(), 17 * depth);
    }
    Ok(())
}

#[test]
fn size_filters_apply() -> Result<()> {
    let (log, _) = log_of(&["--min-size", "700", "--max-size", "4000"], &[])?;
    let shapes: Vec<_> = calls(&log).iter().map(|call| call.split(" 0x").next().unwrap_or(call)).collect();
    assert_eq!(shapes, ["+ realloc 3000", "+ realloc -3000", "+ malloc 777", "+ malloc 777", "+ malloc 777"]);
    assert_has(&log, "(3000 40) [0:0] !s #");
    assert_eq!(report(&log)?["totals"]["live_bytes"], 3 * 777);
    Ok(())
}

#[test]
fn lines_of_a_running_process_come_at_once() -> Result<()> {
    let mut target = start_target()?;
    order(&mut target, "keep 2")?;
    let mut trace = Trace::start(&mut log_command(&target)?)?;
    trace.stdout.wait_for("+ INIT")?;
    order(&mut target, "drop 1")?;
    let line = trace.stdout.wait_for("+ ")?;
    let statm = fs::read_to_string(format!("/proc/{}/statm", target.pid()))?;
    let (record, logged) = line.split_once(" #").context("no statm")?;
    assert!(record.starts_with("+ free -0 0x") && record.ends_with(" [0:0] !f"), "{line}");
    // The size and the text, which stay the same meanwhile.
    let steady = |statm: &str| statm.split(' ').step_by(3).map(|it| it.trim().to_owned()).collect::<Vec<_>>();
    assert_eq!(steady(logged), steady(&statm));
    order(&mut target, "grow 1")?;
    assert_has(&trace.stdout.wait_for("+ realloc 5000 0x")?, "(0 5000) [5000:5000] !f #");
    assert_has(&trace.stop()?.success()?.stdout, "+ FINI [5000:5000] malloc=0 calloc=0 realloc=1");
    order(&mut target, "keep 1")
}

#[test]
fn a_double_free_is_flagged_with_three_stacks() -> Result<()> {
    let (log, done) = log_of(&[], &["twice"])?;
    assert_has(&done.exited_with(128 + libc::SIGABRT)?.stderr, "with 1 double free");
    assert_eq!(
        calls(&log).iter().map(|it| it.ends_with("!d")).collect::<Vec<_>>(),
        [false, false, false, false, true]
    );
    for (title, caller) in
        [("allocated", "make"), ("first freed", "free_once"), ("freed again", "free_again")]
    {
        let (_, stack) = log.split_once(&format!("#   {title} at:\n")).with_context(|| log.clone())?;
        assert_has(stack.lines().next().unwrap_or_default(), &format!("({caller}+0x"));
    }
    assert_has(&report(&log)?["notes"].to_string(), "flags 1 double free");
    Ok(())
}

#[test]
fn json_has_the_time_the_thread_and_source_lines() -> Result<()> {
    let now = || std::time::UNIX_EPOCH.elapsed().map(|time| time.as_secs_f64());
    let (before, (log, _), after) = (now()?, log_of(&["--format", "json"], &["twice"])?, now()?);
    let objects = log.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let events: Vec<_> = objects.iter().filter_map(|object| object["event"].as_str()).collect();
    assert_eq!(events, ["init", "malloc", "free", "malloc", "free", "free", "double_free", "fini"]);
    let (malloc, source) =
        (&objects[1], fs::read_to_string(heaptrace_tests::program_source("known_calls.c"))?);
    assert!((before..after).contains(&malloc["time"].as_f64().context("no time")?), "{malloc}");
    assert_eq!((&malloc["tid"], &malloc["size"]), (&objects[0]["pid"], &24.into()));
    let line = source.lines().position(|line| line.contains("*make(void)")).context("no make")? + 1;
    assert_eq!(malloc["frames"][0]["line"], line);
    assert_eq!(objects[2]["frames"][0]["function"], "free_once");
    assert_eq!(objects[6]["freed_again"][0]["function"], "free_again");
    Ok(())
}
