//! Optimized C, C++ and Rust with no frame pointers: gdb vouches for the frames, and valgrind for the bytes.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::{Attach, ready};
use heaptrace_tests::profile::{Profile, Totals};
use heaptrace_tests::{Process, Program, run};
use serde_json::Value;

const LEAK: u64 = 4242;

/// Prints the callers of the current function. gdb also infers frames for tail calls, which no stack holds.
const BACKTRACE: &str = r#"python exec("f = gdb.newest_frame()\nwhile f := f.older():\n if f.type() != gdb.TAILCALL_FRAME: print('frame', f.pc(), int(f.type() == gdb.INLINE_FRAME))")"#;

/// For each frame of the target's next leak: the return address, and whether the call is inlined.
fn frames_by_gdb(target: &mut Process) -> Result<Vec<[u64; 2]>> {
    let size = if cfg!(target_arch = "x86_64") { "$rdi" } else { "$x0" };
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-iex", "set debuginfod enabled off", "-p", &target.pid().to_string()]);
    let stop = format!("break *__libc_malloc if {size} == {LEAK}");
    for step in ["set language c", "set backtrace past-main", &stop, "echo armed\\n", "continue", BACKTRACE] {
        gdb.args(["-ex", step]);
    }
    let mut gdb = Process::spawn(&mut gdb)?;
    gdb.stdout.wait_for("armed")?;
    target.send("")?;
    let said = gdb.finish()?.success()?.stdout;
    let frame = |line: &str| line.split(' ').flat_map(str::parse).collect::<Vec<u64>>().try_into().ok();
    Ok(said.lines().filter_map(|line| frame(line.strip_prefix("frame ")?)).collect())
}

/// gdb is no witness for lines: it passes over those rows of the table that start no statement.
fn lines_by_addr2line(program: &Path, calls: impl Iterator<Item = u64>) -> Result<Vec<u64>> {
    let mut addr2line = Command::new("addr2line");
    let said = run(addr2line.arg("-ie").arg(program).args(calls.map(|call| format!("{call:#x}"))))?
        .success()?
        .stdout;
    let line = |place: &str| place.rsplit(':').next()?.split(' ').next()?.parse().ok();
    Ok(said.lines().map(|place| line(place).unwrap_or(0)).collect())
}

/// What one line of input adds to valgrind's figures.
fn totals_by_valgrind(program: &Path) -> Result<Totals> {
    let figures = |input: &[u8]| {
        let mut valgrind =
            Process::spawn(Command::new("valgrind").arg("--read-inline-info=no").arg(program))?;
        valgrind.write(input)?;
        let said = valgrind.finish()?.success()?.stderr.replace(',', "");
        let numbers = |label| {
            let line =
                said.split_once(label).and_then(|(_, rest)| rest.lines().next()).context(said.clone())?;
            anyhow::Ok(line.split(' ').flat_map(str::parse).collect::<Vec<u64>>())
        };
        anyhow::Ok([numbers("in use at exit:")?, numbers("total heap usage:")?].concat())
    };
    let added: Vec<u64> =
        figures(b"\n")?.iter().zip(figures(b"")?).map(|(with, without)| with - without).collect();
    Ok(Totals { live_bytes: Some(added[0]), live_count: Some(added[1]), count: added[2], bytes: added[4] })
}

/// `names` are some of the leak's frames, innermost first.
fn check(program: Program, source: &str, names: &[&str]) -> Result<()> {
    let mut target = ready(&mut program.command()?)?;
    let trace = Attach::Best.trace(&target, &["--track-free"])?;
    target.send("")?;
    target.stdout.wait_for("done")?;
    let profile = Profile::of(trace.stop()?)?;
    assert!(profile.complete_share() >= 0.99, "{profile}");
    assert_eq!(profile.totals, totals_by_valgrind(&program.build()?)?, "{profile}");

    let leak = profile.site_of_size(LEAK)?;
    assert!(leak.complete, "{leak}");
    let mut functions = leak.functions.iter();
    assert!(names.iter().all(|name| functions.any(|function| function == name)), "{leak}");
    let file = leak.frame(names[names.len() - 1]).and_then(|frame| frame["file"].as_str());
    assert_eq!(file.map(Path::new), Some(&*heaptrace_tests::program_source(source)));
    let number = |frame: &Value, name| frame[name].as_u64().unwrap_or(0);
    let frames =
        leak.frames().iter().map(|frame| [number(frame, "address"), (frame["inlined"] == true).into()]);
    assert_eq!(frames.collect::<Vec<_>>(), frames_by_gdb(&mut target)?, "{leak}");

    let path = program.build()?;
    let own = leak.frames().iter().filter(|frame| frame["module"].as_str() == path.to_str());
    let calls = own.clone().filter(|frame| frame["inlined"] != true).map(|frame| number(frame, "offset") - 1);
    assert_eq!(own.map(|frame| number(frame, "line")).collect::<Vec<_>>(), lines_by_addr2line(&path, calls)?);
    Ok(())
}

const FLAGS: [&str; 3] = ["-O2", "-g", "-fomit-frame-pointer"];

#[test]
fn host_only_c() -> Result<()> {
    check(Program::c("witness.c").flags(FLAGS), "witness.c", &["remember", "compare", "sort_two", "main"])
}

#[test]
fn host_only_cpp() -> Result<()> {
    let names = [
        "operator new(unsigned long)",
        "shop::Cache<int>::remember(int)",
        "shop::call(std::function<void ()> const&)",
        "main",
    ];
    check(Program::cxx("witness.cpp").flags(FLAGS), "witness.cpp", &names)
}

#[test]
fn host_only_rust() -> Result<()> {
    let program = Program::rust("witness.rs").flags(["-O", "-g", "-Cforce-frame-pointers=no"]);
    check(program, "witness.rs", &["witness::Cache::remember", "witness::Cache::fill", "witness::main"])
}
