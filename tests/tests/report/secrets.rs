//! A program's data is quoted only with `--show-contents`.

use heaptrace_tests::cores::{kernel_core, wait_until_idle};
use heaptrace_tests::{Process, Program, Trace};

use super::*;

const PASSWORD: &str = "--pass=hunter2";
/// `sessions.cpp` has it on its heap.
const STRING: &str = "a key that is too long";

/// All that a command prints: by default, and with the flag.
fn plain_and_shown(words: &[&str]) -> Result<[String; 2]> {
    let said = |flags: &[&str]| -> Result<String> {
        let done = run(heaptrace()?.args(words).args(flags))?.success()?;
        Ok(done.stdout + &done.stderr)
    };
    Ok([said(&[])?, said(&["--show-contents"])?])
}

#[track_caller]
fn assert_is_asked_for(secret: &str, [plain, shown]: &[String; 2]) {
    assert!(!plain.contains(secret), "`{secret}` in:\n{plain}");
    assert_has(shown, secret);
}

#[test]
fn a_process_and_its_core_give_away_neither_strings_nor_arguments() -> Result<()> {
    let (built, directory) = (Program::cxx("sessions.cpp").flags(["-O2"]).build()?, tempfile::tempdir()?);
    // A core has room for 80 bytes of the command line.
    let program = directory.path().join("my server");
    heaptrace_tests::copy_executable(&built, &program)?;
    let mut process = Process::spawn(std::process::Command::new(&program).arg(PASSWORD))?;
    wait_until_idle(&mut process)?;
    let core = kernel_core(&program, &[PASSWORD], directory.path())?;
    let (pid, core) = (format!("-p{}", process.pid()), &*core.to_string_lossy());
    for target in [&pid, core] {
        let census = plain_and_shown(&["objects", target, "--format=json"])?;
        assert_is_asked_for(STRING, &census);
        assert_is_asked_for(PASSWORD, &census);
        assert_has(&census[0], &format!("\"{}\"", program.display()));
        assert_is_asked_for(PASSWORD, &plain_and_shown(&["arenas", target])?);
    }
    assert_is_asked_for(PASSWORD, &plain_and_shown(&["why", &pid, "--duration=1s", "--format=json"])?);

    let word = |at: usize| {
        let bytes = STRING.as_bytes()[at..].first_chunk().copied().unwrap_or_default();
        format!("{:#018x}", usize::from_le_bytes(bytes))
    };
    let (first, second) = (word(0), word(size_of::<usize>()));
    assert_is_asked_for(&second, &plain_and_shown(&["scan", core, "--find", &first])?);
    assert_is_asked_for(&first, &plain_and_shown(&["scan", core, "-n100"])?);
    assert_is_asked_for(&first, &plain_and_shown(&["scan", core, "-n100", "-ogdb"])?);
    Ok(())
}

#[test]
fn a_programs_output_in_a_log_is_not_quoted() -> Result<()> {
    let saved = Saved::new(&server())?;
    saved.put("mixed", format!("{PASSWORD}\n{}", include_str!("../../data/log-v1.log")))?;
    assert_is_asked_for(PASSWORD, &plain_and_shown(&["report", &saved.path("mixed").to_string_lossy()])?);
    Ok(())
}

#[test]
fn a_trace_saves_the_program_and_its_script() -> Result<()> {
    let saved = Saved::new(&server())?;
    saved.put("job", format!("sh -c 'exit 0' {PASSWORD}; exit"))?;
    for (flags, command) in
        [(&[][..], "sh job".into()), (&["--show-contents"], format!("sh -e job {PASSWORD}"))]
    {
        let mut heaptrace = heaptrace()?;
        heaptrace.current_dir(&saved.0).args(flags).args([
            "--format=json",
            "--",
            "sh",
            "-e",
            "job",
            PASSWORD,
        ]);
        let done = Trace::start(&mut heaptrace)?.finish()?.success()?;
        assert_has(&done.stdout, &format!("\"command\":\"{command}\""));
        assert!(!flags.is_empty() || !(done.stdout + &done.stderr).contains(PASSWORD));
    }
    Ok(())
}
