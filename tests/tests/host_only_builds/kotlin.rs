//! Kotlin's inline functions.

use heaptrace_tests::{Compiler, Program, runtime};

use super::*;

fn check(class_path: &Path, class: &str, expected: [String; 2]) -> Result<()> {
    let compiled =
        ["-Xcomp", &format!("-XX:CompileCommand=compileonly,{class}::main"), "-XX:TieredStopAtLevel=1"];
    for flags in [&["-Xint"][..], &compiled] {
        let seen = Seen::of(runtime("java").args(flags).arg("-cp").arg(class_path).arg(class))?;
        seen.assert_blames(&expected[0]);
        assert_eq!(from_caller(seen.heaviest()?)[..2], expected, "{flags:?}");
    }
    Ok(())
}

#[test]
fn a_class_with_kotlins_source_map() -> Result<()> {
    let jar = Program::new(Compiler::Javac, source("AsKotlin.java")).flags(["-g"]).build()?;
    let (mut class, directory) =
        (std::fs::read(jar.with_extension("classes").join("AsKotlin.class"))?, tempfile::tempdir()?);
    let (old, new) = (b"AsKotlin.java", b"AsKotlin__.kt");
    let at = class.windows(old.len()).position(|it| it == old).context("no source file")?;
    class[at..][..new.len()].copy_from_slice(new);
    std::fs::write(directory.path().join("AsKotlin.class"), class)?;
    check(
        directory.path(),
        "AsKotlin",
        ["BuffersKt.buffer at Buffers.kt:4", "AsKotlin.main at Main.kt:9"].map(Into::into),
    )
}

#[test]
#[ignore = "cargo xtask builds"]
fn kotlinc() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let jar = directory.path().join("app.jar");
    let mut kotlinc = tool("kotlin/libexec/kotlin/bin/kotlinc")?;
    kotlinc.args(["Inline.kt", "Buffers.kt"].map(source)).args(["-include-runtime", "-d"]).arg(&jar);
    anyhow::ensure!(kotlinc.status()?.success(), "{kotlinc:?} failed");
    check(
        &jar,
        "InlineKt",
        [marked("BuffersKt.buffer", "Buffers.kt", "leaks")?, marked("InlineKt.main", "Inline.kt", "calls")?],
    )
}
