//! `--debug-dir`, in a trace and on a saved profile.

use anyhow::Result;
use heaptrace_tests::profile::Profile;
use heaptrace_tests::run;

use super::{Build, FILES, assert_named, assert_nameless, frames_mut};

#[test]
fn a_trace_is_named_as_a_saved_profile_is_later() -> Result<()> {
    let build = Build::new()?.save()?;
    build.run("--track-free --debug-dir full -o named.json -- ./app")?;
    assert_named(&Profile::of(build.run("report named.json --format json")?)?)?;
    for pair in ["heap.json --base named.json", "named.json --base heap.json", "heap.json --base heap.json"] {
        let grown = Profile::of(build.run(&format!("report {pair} --debug-dir full --format json"))?)?;
        assert!(grown.sites.is_empty(), "{pair}: {grown}");
    }
    Ok(())
}

#[test]
fn a_saved_profile_is_named_from_each_kind_of_directory() -> Result<()> {
    let build =
        Build::after("cp full/app twin; mkdir dwz; dwz -m dwz/shared -M /nowhere full/app twin")?.save()?;
    for file in FILES {
        let id = build.id(file)?;
        let (tree, name) = (format!("tree/.build-id/{}", &id[..2]), &id[2..]);
        // The stripped file has the same build id, and comes first.
        build.shell(&format!(
            "mkdir -p {tree} loose/deep; objcopy --only-keep-debug full/{file} {tree}/{name}.debug
             cp {tree}/{name}.debug loose/deep/{name}; mv {file} loose/0-{file}"
        ))?;
    }
    build.shell("mkfifo loose/pipe; ln -s . loose/loop")?;
    assert_nameless(&Profile::of(build.run("report heap.json --format json")?)?)?;
    for directory in ["full", "tree", "loose"] {
        let args = format!("report heap.json --format json --debug-dir {directory} --debug-dir dwz");
        assert_named(&Profile::of(build.run(&args)?)?)?;
    }
    let partly = Profile::of(build.run("report heap.json --format json --debug-dir tree")?)?;
    assert!(partly.notes("/nowhere is missing") && partly.site_of_size(1001)?.functions[0] == "two_calls");
    Ok(())
}

#[test]
fn what_cannot_be_named_is_said() -> Result<()> {
    let build = Build::new()?.save()?;
    build.shell("mkdir some; cp full/app some; cp /bin/true some/libpart.so.debug")?;
    let profile = Profile::of(build.run("report heap.json --format json --debug-dir some")?)?;
    assert_eq!(profile.site_of_size(3003)?.functions[..3], ["?", "enter_library", "main"]);
    assert!(profile.notes("libpart.so.debug is not the debug file of this build"), "{profile}");
    assert!(profile.notes("libpart.so is stripped") && !profile.notes("app and"), "{profile}");

    build.run("report heap.json --group-by caller -o merged.json")?;
    assert!(
        build.run("report merged.json --debug-dir full")?.stdout.contains("before its frames were named")
    );

    build.edit("odd.json", |profile| frames_mut(profile).for_each(|it| it["build_id"] = "../é".into()))?;
    assert_nameless(&Profile::of(build.run("report odd.json --format json --debug-dir full")?)?)?;

    for (args, cause) in [
        ("report heap.json --debug-dir nowhere", "No such file"),
        ("--debug-dir full/app -- ./app", "name the one that holds it"),
        (&format!("dump -p {} --debug-dir full", i32::MAX), "heaptrace report heap.json --debug-dir"),
    ] {
        let said = run(&mut build.heaptrace(args)?)?.exited_with(2)?.stderr;
        assert!(said.contains(cause), "{said}");
    }
    Ok(())
}
