//! Kotlin's inline functions.

use heaptrace_tests::{Compiler, Program, runtime};

use super::*;

fn check(class_path: &Path, class: &str, expected: &[&str]) -> Result<()> {
    let compiled =
        ["-Xcomp", &format!("-XX:CompileCommand=compileonly,{class}::main"), "-XX:TieredStopAtLevel=1"];
    for flags in [&["-Xint"][..], &compiled] {
        let seen = Seen::of(runtime("java").args(flags).arg("-cp").arg(class_path).arg(class))?;
        seen.assert_blames(expected[0]);
        assert_eq!(from_caller(seen.heaviest()?)[..expected.len()], *expected, "{flags:?}");
    }
    Ok(())
}

/// Each edit replaces a text in the class by another of its length.
fn check_edited(edits: &[[&str; 2]], expected: &[&str]) -> Result<()> {
    let jar = Program::new(Compiler::Javac, source("AsKotlin.java")).flags(["-g"]).build()?;
    let (mut class, directory) =
        (std::fs::read(jar.with_extension("classes").join("AsKotlin.class"))?, tempfile::tempdir()?);
    for [old, new] in [["AsKotlin.java", "AsKotlin__.kt"]].iter().chain(edits) {
        let at = class.windows(old.len()).position(|it| it == old.as_bytes()).context("no such text")?;
        class[at..][..new.len()].copy_from_slice(new.as_bytes());
    }
    std::fs::write(directory.path().join("AsKotlin.class"), class)?;
    check(directory.path(), "AsKotlin", expected)
}

#[test]
fn a_class_with_kotlins_source_map() -> Result<()> {
    check_edited(&[], &["BuffersKt.buffer at Buffers.kt:4", "AsKotlin.main at Main.kt:9"])
}

#[test]
fn a_class_without_it_has_the_line_of_the_call() -> Result<()> {
    check_edited(&[["SMAP", "none"]], &["AsKotlin.main at AsKotlin__.kt:14"])
}

#[test]
#[ignore = "cargo xtask builds"]
fn kotlinc() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let jar = directory.path().join("app.jar");
    let (inlined, call) =
        (marked("BuffersKt.buffer", "Buffers.kt", "leaks")?, marked("InlineKt.main", "Inline.kt", "calls")?);
    // Before 1.8 the compiler never wrote the annotation.
    for (flag, expected) in [(None, &[&*inlined, &call][..]), (Some("-Xno-source-debug-extension"), &[&call])]
    {
        let mut kotlinc = tool("kotlin/libexec/kotlin/bin/kotlinc")?;
        kotlinc
            .args(flag)
            .args(["Inline.kt", "Buffers.kt"].map(source))
            .args(["-include-runtime", "-d"])
            .arg(&jar);
        anyhow::ensure!(kotlinc.status()?.success(), "{kotlinc:?} failed");
        check(&jar, "InlineKt", expected)?;
    }
    Ok(())
}
