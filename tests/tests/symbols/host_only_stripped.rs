//! With no debug file, a function is known by where it starts.

use anyhow::{Context, Result};
use heaptrace_tests::profile::Profile;
use object::{Object, ObjectSymbol};
use serde_json::{Value, json};

use super::{Build, frames_mut, notes};

/// The label of a function, by the original's symbol table.
fn label(build: &Build, function: &str) -> Result<String> {
    let bytes = std::fs::read(build.path("full/app"))?;
    let start = object::File::parse(&*bytes)?.symbol_by_name(function).context("no symbol")?.address();
    Ok(format!("app+{start:#x}"))
}

fn titles(report: &str) -> Vec<&str> {
    report.lines().filter(|line| line.starts_with('#')).collect()
}

#[test]
fn the_calls_of_a_stripped_function_are_one_entry() -> Result<()> {
    let build = Build::new()?.save()?;
    let [two_calls, neighbour] = [label(&build, "two_calls")?, label(&build, "neighbour")?];
    let text = build.run("report heap.json")?.stdout;
    let has =
        |blocks: &str, label: &str| titles(&text).iter().any(|it| it.contains(blocks) && it.contains(label));
    assert!(has("in 2 blocks", &two_calls) && has("404 B live in 1 block", &neighbour), "{text}");

    let folded = build.run("report heap.json --format folded")?.stdout;
    for end in [format!(";{two_calls} 3003"), format!(";{neighbour} 404")] {
        assert!(folded.lines().any(|line| line.ends_with(&end)), "{end}\n{folded}");
    }
    build.run("report heap.json -o heap.pb.gz")?;
    let top = build.shell("HOME=$PWD go tool pprof -top -symbolize=none -unit=B heap.pb.gz")?;
    assert!(top.lines().any(|line| line.trim().starts_with("3003B") && line.ends_with(&two_calls)), "{top}");

    // The profile still tells them apart, for the day when they get lines.
    let profile = Profile::of(build.run("report heap.json --format json")?)?;
    let mut offsets = Vec::new();
    for size in [1001, 2002] {
        let frame = &profile.site_of_size(size)?.frames()[0];
        let [offset, into] = ["offset", "function_offset"].map(|name| frame[name].as_u64().unwrap_or(0));
        assert!(frame["function"].is_null() && two_calls == format!("app+{:#x}", offset - into), "{frame}");
        assert_eq!(frame["build_id"], build.id("app")?);
        offsets.push(offset);
    }
    assert_ne!(offsets[0], offsets[1]);

    let main = label(&build, "main")?;
    let call = format!("app+{:#x}", offsets[0]);
    for (options, figure) in [
        (format!("--wrapper {two_calls}"), "in 2 blocks"),
        (format!("--wrapper {call}"), "1001 B live in 1 block"),
    ] {
        let text = build.run(&format!("report heap.json {options}"))?.stdout;
        assert!(titles(&text).iter().any(|it| it.contains(figure) && it.contains(&main)), "{text}");
    }
    let named = build.run(&format!("report heap.json --wrapper {call} --debug-dir full"))?.stdout;
    assert!(titles(&named).iter().any(|it| it.contains("1001 B") && it.contains("main at")), "{named}");
    let filtered = Profile::of(build.run(&format!("report heap.json --format json --filter {call}"))?)?;
    assert_eq!(filtered.sites.iter().map(|site| site.totals.bytes).collect::<Vec<_>>(), [1001]);
    Ok(())
}

#[test]
fn stripped_files_share_one_note_and_old_profiles_still_compare() -> Result<()> {
    let build = Build::new()?.save()?;
    build.edit("old.json", |profile| {
        frames_mut(profile)
            .filter(|it| it["function"].is_null())
            .for_each(|it| it["function_offset"] = Value::Null);
        let note = |file| {
            format!("/{file} is stripped; install its debug symbols (build id 12) to name all its functions.")
        };
        profile["notes"] = json!(super::FILES.map(note));
        profile.as_object_mut().unwrap().remove("note_data");
    })?;
    let text = build.run("report heap.json")?.stdout;
    let said: Vec<_> =
        text.lines().filter(|it| it.contains("stripped") || it.contains("without a name")).collect();
    assert!(matches!(said[..], [one] if one.starts_with("app and libpart.so are stripped")), "{text}");
    let text = build.run("report old.json")?.stdout;
    assert!(super::FILES.iter().all(|file| text.contains(&format!("\n/{file} is stripped; "))), "{text}");
    for (pair, saved) in [("heap.json --base old.json", 1), ("old.json --base heap.json", super::FILES.len())]
    {
        for group in ["caller", "stack"] {
            let grown = Profile::of(build.run(&format!("report {pair} --group-by {group} --format json"))?)?;
            assert!(grown.sites.is_empty() && notes(&grown).len() == saved, "{grown}");
        }
    }
    build.edit("bare.json", |profile| profile["notes"] = json!([]))?;
    let text = build.run("report bare.json")?.stdout;
    assert!(text.contains("\nFrames without a name are in app and libpart.so.\n"), "{text}");
    Ok(())
}
