//! V8's heap. The witness is a heap snapshot of the same process.

use heaptrace_tests::cores::gcore;
use heaptrace_tests::counted::ready;

use super::host_only_damage::{survives_damage, uncommon_words};
use super::*;

const MIB: u64 = 1 << 20;

fn node(flags: &[&str], scenario: &str) -> Command {
    let mut command = runtime("node");
    command.args(flags).arg(program_source("holders.js")).args(scenario.split(' '));
    command
}

/// What each path keeps, and how many collections there have been.
fn truth(process: &mut Process, paths: &[&str]) -> Result<(Truth, u64)> {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("snapshot");
    process.send(&file.to_string_lossy())?;
    let collections = process.stdout.line()?.parse()?;
    let truth =
        run(Command::new("node").arg(program_source("retained.js")).arg(file).args(paths))?.success()?.stdout;
    Ok((serde_json::from_str(&truth)?, collections))
}

#[test]
fn the_three_largest_are_right_in_twenty_runs_while_the_collector_runs() -> Result<()> {
    let mut process = ready(&mut node(&["--max-semi-space-size=2"], "busy 80000"))?;
    let reports = (0..20).map(|_| census(&process, &[])).collect::<Result<Vec<_>>>()?;
    let (truth, collections) =
        truth(&mut process, &["holders.js:shop.byId", "holders.js:newest", "holders.js:backlog"])?;
    assert!(collections > 100, "{collections}");
    for report in &reports {
        assert_holders(report, "", &truth);
        assert_eq!(report["reading"]["is_outrun"], false);
    }
    // V8 makes the bodies of the short-lived events in its old space, where the dead ones must not add up.
    let mut newest =
        Vec::from_iter(reports.iter().map(|it| holder(it, "holders.js:newest")["bytes"].as_u64()));
    newest.sort();
    assert!(newest[10] < Some(truth["holders.js:newest"] * 101 / 100), "{newest:?} {truth:?}");
    Ok(())
}

#[test]
fn each_way_of_keeping_has_its_path_and_nothing_weak_is_a_holder() -> Result<()> {
    let mut process = ready(&mut node(&[], "shapes 30000"))?;
    let (report, text) = (census(&process, &[])?, objects(&process, &["-n", "20"])?.stdout);
    let variables =
        "shop.byId seen sessions bus._events.tick gate buffers titles remember.<closure>.results".split(' ');
    let paths =
        Vec::from_iter(variables.map(|it| format!("holders.js:{it}")).chain(["globalThis.audit".into()]));
    let (mut truth, _) = truth(&mut process, &Vec::from_iter(paths.iter().map(String::as_str)))?;
    truth.insert("holders.js:consume.<locals>[…]".into(), truth["globalThis.audit"]);
    for (path, bytes) in &truth {
        assert!(
            is_near(&holder(&report, path)["bytes"], *bytes),
            "{path} has {bytes}:\n{}",
            summary(&report)
        );
    }
    assert_eq!(holders(&report)[0]["runtime"], "javascript");
    assert_answer(&text, &["20.0 MiB is held by holders.js:buffers, an Array of 20 Buffer"]);
    let source = std::fs::read_to_string(program_source("holders.js"))?;
    let line = 1 + source.lines().position(|it| it.contains("gate.then")).context("no line")?;
    let gate = format!("gate, a Promise of 30,000 function at holders.js:{line}");
    for line in [
        "<pending timers>, 30,001 Timeout",
        "tick, an Array of 30,000 function onTick",
        "an Object of 30,000 Order",
        &gate,
    ] {
        assert!(text.contains(line), "{line}:\n{text}");
    }
    Ok(())
}

#[test]
fn a_workers_variables_are_found_too() -> Result<()> {
    let report = census(&ready(&mut node(&[], "worker 50000"))?, &[])?;
    assert_eq!(holder(&report, "holders.js:backlog")["length"], 100_000);
    assert_eq!(holder(&report, "holders.js:seen")["length"], 50_000);
    Ok(())
}

#[test]
fn so_are_the_exports_of_an_ecmascript_module_and_the_variables_of_a_function_that_runs() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let names = Vec::from_iter((0..80).map(|it| format!("v{it}")));
    let main = format!(
        "import {{ cache }} from './state.mjs'; const rows = () => Array.from({{ length: 50000 }}, (_, id) => ({{ id }}));
         let {0}; v77 = rows(); cache.push(...rows()); globalThis.all = () => [{0}];
         function spin() {{ const batch = rows(); console.log('ready'); while (batch.length) batch[0].id++; }} spin();",
        names.join(", ")
    );
    std::fs::write(directory.path().join("state.mjs"), "export const cache = [];")?;
    std::fs::write(directory.path().join("main.mjs"), main)?;
    let report = census(
        &ready(runtime("node").args(["--no-opt", "--no-sparkplug"]).arg(directory.path().join("main.mjs")))?,
        &[],
    )?;
    for path in ["state.mjs:cache", "main.mjs:v77", "main.mjs:spin.<locals>[…]"] {
        assert_eq!(holder(&report, path)["length"], 50_000);
    }
    Ok(())
}

#[test]
fn keys_are_data_and_show_only_when_asked_for() -> Result<()> {
    let process = ready(node(&[], "secret 20000").env("SECRET", "hunterTwo"))?;
    let report = census(&process, &[])?;
    assert!(
        !report.to_string().contains("hunterTwo") && holders(&report)[0]["bytes"].as_u64() > Some(MIB),
        "{}",
        summary(&report)
    );
    let shown = census(&process, &["--show-contents"])?;
    for path in [r#"holders.js:sessions["hunterTwo"]"#, r#"holders.js:shop.byId.get("hunterTwo")"#] {
        assert_eq!(holder(&shown, path)["length"], 20_000);
    }
    Ok(())
}

#[test]
fn a_leak_and_garbage_get_different_verdicts() -> Result<()> {
    let flags = ["--min-semi-space-size=128", "--max-semi-space-size=128", "--max-old-space-size=640"];
    let grow = |process: &mut Process| until_resident(process, 30 * MIB);
    let leaks = verdict(&mut ready(&mut node(&flags, "leaks 300"))?, &[], grow)?;
    assert_verdict(&leaks, "runtime_heap", &["more is held by holders.js:seen, a Set of "]);
    let garbage = verdict(&mut ready(&mut node(&flags, "garbage 3"))?, &[], grow)?;
    assert_verdict(
        &garbage,
        "garbage",
        &["The growth is garbage, not a leak: only ", "which --max-old-space-size sets"],
    );
    let limit = run(runtime("node").args(flags).args(["-p", "v8.getHeapStatistics().heap_size_limit"]))?
        .success()?
        .json()?;
    assert_eq!(garbage["collector"]["goal_bytes"], limit);
    Ok(())
}

#[test]
fn a_core_is_read_and_damage_to_it_is_survived() -> Result<()> {
    let (process, directory) =
        (ready(node(&["--jitless"], "secret 20000").env("MALLOC_ARENA_MAX", "1"))?, tempfile::tempdir()?);
    let core = gcore(&process, directory.path())?;
    let report = run(heaptrace()?.args(["objects", "--format=json"]).arg(&core))?.success()?.json()?;
    assert_eq!(holder(&report, "holders.js:shop.byId[…]")["length"], 20_000);
    survives_damage(&core, &uncommon_words(&core)?, 100, &core)
}

#[test]
fn debians_express_with_a_list_of_requests() -> Result<()> {
    let mut server = Process::spawn(
        Command::new("node").env("NODE_PATH", "/usr/share/nodejs").arg(program_source("express_shop.js")),
    )?;
    let address = server.stdout.line()?;
    let visit = |page: &str, times| {
        (0..times).try_for_each(|_| request(&address, &format!("GET /{page}"), "").map(drop))
    };
    visit("plain", 20)?;
    assert_verdict(
        &verdict(&mut server, &[], |_| visit("plain", 2000))?,
        "garbage",
        &["The growth is garbage, not a leak"],
    );
    let visits = "more is held by express_shop.js:app.locals.visits, an Array of 2,000 Object";
    assert_verdict(&verdict(&mut server, &[], |_| visit("cart", 2000))?, "runtime_heap", &[visits]);
    Ok(())
}
