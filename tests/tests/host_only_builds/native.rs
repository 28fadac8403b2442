//! Split debug information, and Rust's dependencies.

use heaptrace_tests::crates::tokio_service;

use super::*;

#[test]
fn split_debug_information_gives_the_inlined_function_and_is_missed_aloud() -> Result<()> {
    let leak = marked("remember", "inlined_leak.cpp", "leaks")?;
    // The dwp of binutils knows only version 4.
    for (version, pack) in
        [(5, "mkdir moved; mv *.dwo moved"), (4, "mkdir moved; dwp -e app -o moved/app.dwp; rm *.dwo")]
    {
        let directory = tempfile::tempdir()?;
        let (app, moved) = (directory.path().join("app"), directory.path().join("moved"));
        let build =
            format!(r#"g++ -O2 -g -gdwarf-{version} -gsplit-dwarf "$SOURCES/inlined_leak.cpp" -o app"#);
        shell(directory.path(), &build)?;
        let seen = Seen::of(&mut Command::new(&app))?;
        seen.assert_blames(&leak);
        assert_eq!(from_caller(seen.heaviest()?)[1], marked("main", "inlined_leak.cpp", "calls")?);

        shell(directory.path(), pack)?;
        let seen = Seen::of(&mut Command::new(&app))?;
        seen.assert_blames("main+0x");
        assert!(seen.profile.notes("inlined_leak.dwo is missing"), "{}", seen.profile);
        let seen = Seen::of_running(
            &mut ready(&mut Command::new(&app))?,
            &["--debug-dir", &moved.to_string_lossy()],
        )?;
        seen.assert_blames(&leak);
        assert!(!seen.profile.notes(".dwo"), "{}", seen.profile);
    }
    Ok(())
}

#[test]
fn the_users_crate_comes_before_tokio() -> Result<()> {
    let (service, directory) = (tokio_service()?.with_file_name("join_set"), tempfile::tempdir()?);
    let call = ", calling tokio::task::join_set::JoinSet";
    let line = marked("join_set::start_job", "../tokio_service/join_set.rs", "leaks")?;
    Seen::of(&mut Command::new(&service))?.assert_blames(&(line + call));

    let without_lines = directory.path().join("service");
    run(Command::new("strip").arg("-g").arg(&service).arg("-o").arg(&without_lines))?.success()?;
    let seen = Seen::of(&mut Command::new(without_lines))?;
    seen.assert_blames("join_set::start_job+0x");
    assert!(seen.text.contains(call), "{}", seen.text);
    Ok(())
}
