//! Small gzip files that stand for vast ones, read with 2 GB of address space.

use std::process::Command;

use heaptrace_tests::heaptrace_path;

use super::*;

const HEADER: &str = r#"{"format_version":1,"tracked_frees":false,"lost":{"events":0,"stacks":0},
    "totals":{"alloc_count":0,"alloc_bytes":0},"#;
const SITE: &str = r#"{"pid":1,"alloc_count":0,"alloc_bytes":0,"min_size":0,"max_size":0,"complete":true,"#;
const INIT: &str = "+ INIT [0:0]\n";

impl Saved {
    fn gzip(&self, text: &str) -> Result<Vec<u8>> {
        self.put("piece", text)?;
        run(Command::new("gzip").arg("-f").arg(self.path("piece")))?.success()?;
        Ok(std::fs::read(self.path("piece.gz"))?)
    }

    /// Reads `start`, then `unit` again and again for this many MiB.
    fn report_capped(&self, start: &str, unit: &str, mebibytes: usize, options: &[&str]) -> Result<Finished> {
        let repeated = self.gzip(&unit.repeat((1 << 20) / unit.len() + 1))?.repeat(mebibytes);
        self.put("vast.gz", [self.gzip(start)?, repeated].concat())?;
        let mut command = Command::new("prlimit");
        command.arg("--as=2000000000").arg(heaptrace_path()?).arg("report").arg(self.path("vast.gz"));
        run(command.args(options))
    }
}

#[track_caller]
fn assert_refused(start: &str, unit: &str, cause: &str) -> Result<()> {
    let said = Saved::new(&server())?.report_capped(start, unit, 8192, &[])?.exited_with(1)?.stderr;
    assert!(
        said.contains(cause) && said.contains("--no-limits") && said.lines().count() == 1,
        "{unit:.80}: {said}"
    );
    Ok(())
}

#[test]
fn a_vast_header_or_site_is_refused() -> Result<()> {
    let in_site = |field: &str| format!(r#""sites":[{SITE}{field}"#);
    for (start, unit, cause) in [
        (r#""notes":[""#.to_owned(), "a", "32 MiB"),
        (String::new(), " ", "32 MiB"),
        (r#""notes":["#.into(), r#""","#, "million values"),
        (r#""processes":["#.into(), "{},", "million values"),
        (r#""unknown":"#.into(), "[", "million values"),
        (in_site(r#""frames":[{"function":""#), "a", "32 MiB"),
        (in_site(r#""frames":["#), "{},", "million values"),
        (in_site(r#""history":["#), "0,", "million values"),
        (in_site(r#""unknown":["#), "[[[[[[[[0]]]]]]]],", "million values"),
    ] {
        assert_refused(&format!("{HEADER}{start}"), unit, cause)?;
    }
    Ok(())
}

#[test]
fn many_sites_are_refused() -> Result<()> {
    let start = format!(r#"{HEADER}"sites":["#);
    assert_refused(&start, &format!(r#"{SITE}"frames":[]}},"#), "500,000 sites")?;
    assert_refused(&start, &format!(r#"{SITE}"frames":[],"history":[{}0]}},"#, "0,".repeat(1024)), "512 MiB")
}

#[test]
fn a_log_that_runs_on_is_refused() -> Result<()> {
    assert_refused(INIT, "\n", "10 million lines")?;
    assert_refused(INIT, "a", "200 times its size")?;
    assert_refused(INIT, "+ FINI [0:0]\n+ INIT [0:0]\n", "512 MiB")?;
    assert_refused(&format!("{INIT}# NAME "), "a", "4 KiB")?;
    assert_refused(&format!(r#"{INIT}{{"event":"malloc","size":1,"frames":["#), "{},", "million values")
}

#[test]
fn the_limits_can_be_lifted() -> Result<()> {
    let saved = Saved::new(&server())?;
    saved.report_capped(&server().to_string(), " ", 40, &[])?.exited_with(1)?;
    let lifted = saved.report_capped(&server().to_string(), " ", 40, &["--no-limits"])?.success()?;
    assert_eq!(lifted.stdout, saved.report("")?.stdout);
    Ok(())
}
