//! Runtimes whose heaps heaptrace cannot read.

use heaptrace_tests::counted::ready;

use super::*;

#[test]
fn each_is_named_and_its_own_functions_are_no_cause() -> Result<()> {
    for (name, command) in [
        (
            "Ruby",
            [
                "ruby",
                "-e",
                r#"puts "ready"; $stdout.flush; a = []; loop { 100.times { a << "x" * 1000 }; sleep 0.01 }"#,
            ],
        ),
        (
            "Perl",
            [
                "perl",
                "-e",
                r#"$| = 1; print "ready\n"; while (1) { push @a, "x" x 1000 for 1..100; select undef, undef, undef, 0.01 }"#,
            ],
        ),
        (
            "PHP",
            [
                "php",
                "-r",
                r#"echo "ready\n"; for ($i = 0; ; $i++) { $a[] = str_repeat("x", 1000) . $i; $i % 100 or usleep(10000); }"#,
            ],
        ),
    ] {
        let mut process = ready(Command::new(command[0]).args(&command[1..]))?;
        let (runs, runtime) =
            (format!("It runs {name}, whose variables and lines"), format!("the {name} runtime, for code"));
        let found = verdict(&mut process, &[], |process| until_resident(process, 8 << 20))?;
        let summary = found["summary"].as_str().unwrap_or_default();
        assert!(summary.starts_with(&runs) && !summary.contains("held by"), "{summary}");
        assert!(
            found["causes"][0]["caller"].as_str().is_some_and(|it| it.starts_with(&runtime)),
            "{}",
            found["causes"]
        );
        assert_answer(&objects(&process, &["--no-stop"])?.stdout, &[&runs]);
        let trace = Trace::attach(process.pid(), &["--resident"])?;
        until_resident(&mut process, 4 << 20)?;
        assert_answer(&trace.stop()?.success()?.stdout, &[&runtime]);
    }
    Ok(())
}
