//! HotSpot's heap. The witness is `jcmd GC.class_histogram`, before and after a field is cleared.

use std::path::Path;

use heaptrace_tests::cores::gcore;
use heaptrace_tests::counted::ready;
use heaptrace_tests::{Compiler, Program};

use super::host_only_damage::{survives_damage, uncommon_words};
use super::*;

const MIB: u64 = 1 << 20;
const COLLECTORS: [&str; 3] = ["-XX:+UseG1GC", "-XX:+UseParallelGC", "-XX:+UseSerialGC"];
const BUSY: [&str; 3] = ["registry.byId", "newest", "backlog"];

fn java(flags: &[&str], scenario: &str) -> Result<Command> {
    let (mut command, program) = (
        runtime("/usr/lib/jvm/default-java/bin/java"),
        Program::new(Compiler::Javac, "Holders.java").flags(["-g"]),
    );
    // Only the newest versions have compact headers.
    command
        .arg("-XX:+IgnoreUnrecognizedVMOptions")
        .args(flags)
        .arg("-cp")
        .arg(program.build()?)
        .arg("Holders")
        .args(scenario.split(' '));
    Ok(command)
}

fn jcmd(process: &Process, command: &str) -> Result<String> {
    Ok(run(runtime("/usr/lib/jvm/default-java/bin/jcmd").arg(process.pid().to_string()).arg(command))?
        .success()?
        .stdout)
}

/// The count and the bytes in the row of a histogram that has this word.
fn row(histogram: &str, word: &str) -> Result<[u64; 2]> {
    let row = histogram
        .lines()
        .find(|line| line.split_whitespace().any(|it| it == word))
        .context(histogram.to_owned())?;
    let numbers = Vec::from_iter(row.split_whitespace().filter_map(|it| it.parse().ok()));
    numbers.first_chunk().copied().context(row.to_owned())
}

/// A collection may leave gaps, and fills them with arrays.
fn live_bytes(histogram: &str) -> Result<u64> {
    let fillers = histogram.lines().filter(|it| it.contains(" [I ") || it.contains("jdk.internal.vm.Filler"));
    let bytes = fillers.filter_map(|it| it.split_whitespace().nth(2)?.parse::<u64>().ok());
    Ok(row(histogram, "Total")?[1] - bytes.sum::<u64>())
}

/// What goes with each path's static field, which is cleared.
fn truth(process: &mut Process, paths: &[&str]) -> Result<Truth> {
    let total = |process: &Process| live_bytes(&jcmd(process, "GC.class_histogram")?);
    let (mut before, mut truth) = (total(process)?, Truth::new());
    for path in paths {
        process.send(path.split('.').next().unwrap_or(path))?;
        process.stdout.line()?;
        let after = total(process)?;
        truth.insert(path.to_string(), std::mem::replace(&mut before, after) - after);
    }
    Ok(truth)
}

/// On a loaded machine, a leak that went on could outrun the last reading.
fn rest(process: &mut Process) -> Result<()> {
    process.send("running")?;
    process.stdout.line().map(drop)
}

fn collections(log: &Path) -> Result<usize> {
    Ok(std::fs::read_to_string(log)?.matches("Pause").count())
}

#[test]
fn the_three_largest_are_right_in_twenty_runs_while_each_collector_runs() -> Result<()> {
    for collector in COLLECTORS {
        let log = tempfile::NamedTempFile::new()?;
        let flags = [collector, "-Xmn12m", &format!("-Xlog:gc:file={}::filecount=0", log.path().display())];
        let mut process = ready(&mut java(&flags, "busy 100000")?)?;
        let before = collections(log.path())?;
        let reports = (0..20).map(|_| census(&process, &[])).collect::<Result<Vec<_>>>()?;
        ensure!(collections(log.path())? >= before + 20, "{collector} has hardly run");
        let truth = truth(&mut process, &BUSY)?;
        for report in &reports {
            assert_holders(report, "Holders.", &truth);
            assert_eq!(report["reading"]["is_outrun"], false);
        }
    }
    Ok(())
}

#[test]
fn so_they_are_with_each_form_of_pointers_and_headers() -> Result<()> {
    let forms: [&[&str]; 3] = [
        &["-XX:-UseCompressedOops", "-XX:-UseCompressedClassPointers", "-XX:-PrintWarnings", "-Xshare:off"],
        &["-XX:+UseCompactObjectHeaders"],
        &["-XX:ObjectAlignmentInBytes=16", "-Xmx40g", "-Xshare:off"],
    ];
    for (collector, form) in COLLECTORS.into_iter().zip(forms) {
        let mut process = ready(&mut java(&[&[collector, "-Xmn12m"], form].concat(), "busy 50000")?)?;
        let report = census(&process, &[])?;
        assert_holders(&report, "Holders.", &truth(&mut process, &BUSY)?);
    }
    Ok(())
}

#[test]
fn each_way_of_keeping_has_its_path_and_no_weak_reference_is_a_holder() -> Result<()> {
    let (mut process, directory) =
        (ready(&mut java(&["-Xmx200m", "-XX:+UseSerialGC"], "shapes 20000")?)?, tempfile::tempdir()?);
    let (report, text) = (census(&process, &[])?, objects(&process, &["-n", "20"])?.stdout);
    let of_core =
        run(heaptrace()?.args(["objects", "--format=json"]).arg(gcore(&process, directory.path())?))?
            .success()?
            .json()?;
    let histogram = jcmd(&process, "GC.class_histogram")?;
    let orders = report["types"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["name"] == "Holders.Order")
        .context("no orders")?;
    assert_eq!([&orders["count"], &orders["bytes"]], row(&histogram, "Holders$Order")?);
    let reached = ["live_bytes", "soft_bytes"].map(|it| report["collector"][it].as_u64().unwrap_or(0));
    assert!(
        is_near(&(reached[0] + reached[1]).into(), live_bytes(&histogram)?),
        "{reached:?}\n{histogram:.600}"
    );

    let mut truth = truth(
        &mut process,
        &["concurrent", "tree", "set", "lru", "linked", "deque", "wrapped", "array", "registry.byId"],
    )?;
    truth.extend([
        ("BATCH.get()".into(), truth["array"]),
        ("work.<locals>.pending".into(), 2 * truth["array"]),
        ("buffers".into(), 20 * MIB),
    ]);
    for report in [&report, &of_core] {
        assert_holders(report, "Holders.", &truth);
        assert!(is_near(&report["softly_held"]["bytes"], 8 * MIB), "{}", report["softly_held"]);
        assert_eq!(holders(report)[0]["runtime"], "java");
    }
    assert_answer(&text, &["20.0 MiB is held by Holders.buffers, an ArrayList of 20 DirectByteBuffer"]);
    for line in [
        "wrapped, a Collections.SynchronizedMap of 20,000 Holders.Order",
        "concurrent, a ConcurrentHashMap of 20,000",
        "deque, an ArrayDeque of 20,000",
        "(softly held)",
    ] {
        assert!(text.contains(line), "{line}:\n{text}");
    }
    Ok(())
}

#[test]
fn a_reading_that_full_collections_disturb_is_right_or_says_that_it_was_outrun() -> Result<()> {
    let mut outrun = 0;
    for (flags, scenario) in
        [(["-XX:+UseSerialGC", "-Xmx1g"], "collects 60000"), (["-XX:+UseG1GC", "-Xmx64m"], "replaces 100000")]
    {
        let mut process = ready(&mut java(&flags, scenario)?)?;
        let reports = (0..2).map(|_| census(&process, &[])).collect::<Result<Vec<_>>>()?;
        if scenario.starts_with("collects") {
            assert_answer(
                &objects(&process, &[])?.stdout,
                &["The collector moved objects faster than they could be read"],
            );
        }
        let truth = truth(&mut process, &BUSY)?;
        let (doubted, sure): (Vec<_>, Vec<_>) =
            reports.iter().partition(|it| it["reading"]["is_outrun"] == true);
        sure.into_iter().for_each(|report| assert_holders(report, "Holders.", &truth));
        assert!(doubted.iter().all(|it| it["collector"]["garbage_bytes"] == 0), "{doubted:?}");
        outrun += doubted.len();
    }
    assert!(outrun >= 2);
    Ok(())
}

#[test]
fn a_leak_and_garbage_get_different_verdicts() -> Result<()> {
    let flags = ["-Xms1g", "-Xmx1g", "-Xmn900m"];
    let grow = |process: &mut Process| until_resident(process, 100 * MIB).and_then(|()| rest(process));
    let leaks = verdict(&mut ready(&mut java(&flags, "leaks 1000")?)?, &[], grow)?;
    assert_verdict(&leaks, "runtime_heap", &["more is held by Holders.leak, a HashSet of "]);
    let garbage = verdict(&mut ready(&mut java(&flags, "garbage")?)?, &[], grow)?;
    assert_verdict(
        &garbage,
        "garbage",
        &["The growth is garbage, not a leak: only ", "lets its heap reach 1.0 GiB, which -Xmx sets"],
    );
    Ok(())
}

#[test]
fn a_full_heap_unused_buffers_and_a_leak_into_touched_memory_are_told_first() -> Result<()> {
    let full = verdict(&mut ready(&mut java(&["-Xmx100m", "-XX:+UseG1GC"], "fills")?)?, &[], |_| Ok(()))?;
    assert_verdict(
        &full,
        "runtime_heap",
        &["Its heap is nearly full: ", "100.0 MiB that -Xmx", "Holders.leak"],
    );
    let grow = |process: &mut Process| until_resident(process, 40 * MIB);
    let buffers = verdict(&mut ready(&mut java(&["-Xmx1g"], "drops")?)?, &[], grow)?;
    assert_verdict(&buffers, "garbage", &["is in direct buffers that are no longer used"]);
    let flags = ["-Xms400m", "-Xmx400m", "-XX:+AlwaysPreTouch"];
    let wait = |process: &mut Process| {
        std::thread::sleep(std::time::Duration::from_secs(2));
        rest(process)
    };
    let touched = verdict(&mut ready(&mut java(&flags, "leaks 1000")?)?, &[], wait)?;
    assert_verdict(&touched, "runtime_heap", &["more is held by Holders.leak"]);
    assert!(!touched["summary"].to_string().contains("No growth stood out"), "{touched}");
    Ok(())
}

#[test]
fn class_loaders_that_pile_up_are_named_with_their_metaspace() -> Result<()> {
    let mut process = ready(&mut java(&[], "plugins 2000")?)?;
    let report = census(&process, &[])?;
    // One more is garbage.
    let loaders = &report["collector"]["loaders"][0];
    assert_eq!([&loaders["type"], &loaders["held_by"]], ["Holders.PluginLoader", "Holders.plugins"]);
    assert_eq!(loaders["count"], 2000);
    process.send("sink")?;
    let (ours, committed) =
        (loaders["metaspace_bytes"].as_u64().unwrap_or(0), process.stdout.line()?.parse()?);
    assert!((committed / 4 * 3..=committed).contains(&ours), "{ours} of {committed}");
    let growing = verdict(&mut ready(&mut java(&[], "reloads 100")?)?, &[], |process| {
        until_resident(process, 40 * MIB)
    })?;
    assert_verdict(
        &growing,
        "runtime_heap",
        &["more is held by Holders.plugins", "Class loaders pile up", "of metaspace"],
    );
    Ok(())
}

#[test]
fn a_concurrent_collector_gets_a_split_and_the_reason() -> Result<()> {
    let mut process =
        ready(&mut java(&["-XX:+UnlockExperimentalVMOptions", "-XX:+UseZGC", "-Xmx1g"], "leaks 1000")?)?;
    let found = verdict(&mut process, &[], |process| {
        let before = process.memory("RssShmem")?;
        wait_until("it to grow", || Ok((process.memory("RssShmem")? > before + 50 * MIB).then_some(())))
    })?;
    assert_verdict(&found, "runtime_heap", &["holders are not known: ZGC moves objects", "reach 1.0 GiB"]);
    let advice = found["next_steps"][0]
        .as_str()
        .and_then(|it| it.split_once(": jcmd ")?.1.split_once(", "))
        .context("no advice")?;
    ensure!(advice.1.contains("pauses the JVM"), "{advice:?}");
    row(&jcmd(&process, advice.0.rsplit(' ').next().unwrap_or_default())?, "Holders$Order").map(drop)
}

#[test]
fn damage_to_a_core_is_survived() -> Result<()> {
    let flags = [
        "-Xmx48m",
        "-XX:+UseSerialGC",
        "-Xint",
        "-XX:ReservedCodeCacheSize=4m",
        "-XX:CompressedClassSpaceSize=8m",
    ];
    let (process, directory) =
        (ready(java(&flags, "shapes 500")?.env("MALLOC_ARENA_MAX", "1"))?, tempfile::tempdir()?);
    let core = gcore(&process, directory.path())?;
    survives_damage(&core, &uncommon_words(&core)?, 100, &core)
}

#[test]
fn debians_tomcat_with_ever_new_sessions() -> Result<()> {
    const HOME: &str = "/usr/share/tomcat10";
    let (address, work, mut command) = (free_address()?, tempfile::tempdir()?, Command::new("java"));
    command.args([
        "-cp",
        &format!("{HOME}/bin/bootstrap.jar:{HOME}/bin/tomcat-juli.jar"),
        &format!("-Dcatalina.home={HOME}"),
    ]);
    command
        .arg(format!("-Dcatalina.base={}", program_source("tomcat").display()))
        .arg(format!("-Dwork={}", work.path().display()));
    // After a collection the garbage would fill pages that are resident already, and only the compiler's memory would grow.
    command.arg(address.replace("127.0.0.1:", "-Dport=")).args([
        "-Xms1200m",
        "-Xmn1100m",
        "-XX:MetaspaceSize=256m",
        "org.apache.catalina.startup.Bootstrap",
        "start",
    ]);
    let mut server = Process::spawn(&mut command)?;
    let visit = |page: &str, times| {
        (0..times).try_for_each(|_| request(&address, &format!("GET /{page}.jsp"), "").map(drop))
    };
    wait_until("Tomcat to start", || Ok(visit("cart", 1).ok()))?;
    visit("plain", 200)?;
    assert_verdict(
        &verdict(&mut server, &[], |_| visit("plain", 1500))?,
        "garbage",
        &["The growth is garbage, not a leak"],
    );
    let sessions = "more is held by org.apache.catalina.session.StandardManager.sessions, a ConcurrentHashMap of 2,001 StandardSession";
    assert_verdict(&verdict(&mut server, &[], |_| visit("cart", 2000))?, "runtime_heap", &[sessions]);
    let (report, histogram) = (census(&server, &[])?, jcmd(&server, "GC.class_histogram")?);
    let reached = ["live_bytes", "soft_bytes"].map(|it| report["collector"][it].as_u64().unwrap_or(0));
    assert!(
        is_near(&(reached[0] + reached[1]).into(), row(&histogram, "Total")?[1]),
        "{reached:?}\n{histogram:.600}"
    );
    Ok(())
}
