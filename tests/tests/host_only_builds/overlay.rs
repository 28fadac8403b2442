//! A library that overlayfs has copied to its upper layer since the process loaded it.

use heaptrace_tests::Program;
use heaptrace_tests::counted::private_libc;

use super::*;

#[test]
fn a_library_that_was_copied_up_is_traced_by_fast_and_refused_with_the_cause_by_probes() -> Result<()> {
    let (lower, directory) = (private_libc()?, tempfile::tempdir()?);
    let script = r#"mount -t tmpfs none "$1"; cd "$1"; mkdir upper work merged
        mount -t overlay none -o "lowerdir=$2,upperdir=upper,workdir=work" merged
        LD_LIBRARY_PATH="$1/merged" exec "$3""#;
    let program = Program::cxx(source("inlined_leak.cpp")).flags(["-O2", "-g"]).build()?;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh"]).args([directory.path(), lower.path(), &program]);
    let mut target = ready(&mut command)?;
    let pid = target.pid().to_string();
    let libc = format!("/proc/{pid}/root{}/merged/libc.so.6", directory.path().display());
    let refusal = || anyhow::Ok(run(heaptrace()?.args(["-p", &pid]))?.exited_with(1)?.stderr);
    let leak = marked("remember", "inlined_leak.cpp", "leaks")?;
    Seen::of(&mut command)?.assert_blames(&leak);

    run(Command::new("touch").arg(&libc))?.success()?;
    let said = refusal()?;
    assert!(said.contains("overlayfs has copied") && said.contains("use --fast"), "{said}");
    let seen = Seen::of_running(&mut target, &["--fast", "--sample-bytes", "0"])?;
    seen.assert_blames(&leak);
    assert_eq!(seen.heaviest()?.totals.live_count, Some(100));

    run(Command::new("cp").arg(&program).arg(&libc))?.success()?;
    let said = refusal()?;
    assert!(said.contains("libc.so.6 was rewritten on overlayfs"), "{said}");
    target.finish()?.success().map(drop)
}
