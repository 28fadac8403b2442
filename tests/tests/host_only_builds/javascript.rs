//! Bundles and addons of Node.js.

use heaptrace_tests::{Program, copy_executable, runtime};

use super::*;

fn bundle(directory: &Path, flags: &str) -> Result<Process> {
    let esbuild = r#"esbuild "$SOURCES/server.js" --bundle --minify --platform=node --outfile=bundle.js"#;
    shell(directory, &format!("{esbuild} {flags}"))?;
    ready(runtime("node").arg(directory.join("bundle.js")))
}

#[test]
fn a_minified_bundle_has_the_files_functions_and_lines_of_its_sources() -> Result<()> {
    let expected = [
        marked("rememberReply", "cache.js", "leaks")?,
        marked("fillWith", "cache.js", "calls")?,
        marked("<anonymous>", "server.js", "starts")?,
    ];
    for flags in ["--sourcemap", "--sourcemap=inline"] {
        let directory = tempfile::tempdir()?;
        let seen = Seen::of_running(&mut bundle(directory.path(), flags)?, &[])?;
        seen.assert_blames(&expected[0]);
        assert_eq!(from_caller(seen.heaviest()?)[..3], expected, "{flags}");
        let file =
            seen.heaviest()?.frame("fillWith").and_then(|frame| frame["file"].as_str()).map(PathBuf::from);
        assert_eq!(file, Some(source("cache.js").canonicalize()?));
    }
    Ok(())
}

#[test]
fn a_source_map_that_cannot_be_trusted_is_not_used_and_that_is_said() -> Result<()> {
    for (change, reason) in [
        ("sed -i 's/^/;/' bundle.js", "has changed since it was loaded"),
        ("rm bundle.js.map; mkfifo bundle.js.map", "cannot be opened"),
        ("truncate -s 100 bundle.js.map", "is no source map"),
    ] {
        let directory = tempfile::tempdir()?;
        let mut target = bundle(directory.path(), "--sourcemap")?;
        shell(directory.path(), change)?;
        let seen = Seen::of_running(&mut target, &[])?;
        assert!(from_caller(seen.heaviest()?)[0].ends_with(" at bundle.js:1"), "{}", seen.text);
        assert!(seen.profile.notes(reason), "{}", seen.text);
    }
    Ok(())
}

#[test]
fn the_frames_of_an_addon_in_rust_are_shown() -> Result<()> {
    let built = Program::rust(source("addon.rs")).flags(["-g", "-O", "--crate-type=cdylib"]).build()?;
    let (leak, call) =
        (marked("addon::remember", "addon.rs", "leaks")?, marked("handle", "uses_addon.js", "calls")?);
    // A package's addon is a library like any other, so the user's line is the one in JavaScript.
    for (folder, caller) in
        [("own", leak), ("node_modules/fast", format!("{call}, calling addon::keep in fast"))]
    {
        let directory = tempfile::tempdir()?;
        let addon = directory.path().join(folder).join("index.node");
        std::fs::create_dir_all(directory.path().join(folder))?;
        copy_executable(&built, &addon)?;
        let seen = Seen::of(runtime("node").arg(source("uses_addon.js")).arg(&addon))?;
        seen.assert_blames(&caller);
        for frame in [" addon::remember+0x", " addon::keep+0x", "(javascript)   handle at"] {
            assert!(seen.text.contains(frame), "no {frame}:\n{}", seen.text);
        }
    }
    Ok(())
}
