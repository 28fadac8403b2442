//! Stripped code: grouped by function, and named from `--debug-dir` and debuginfod.

mod host_only_debug_dir;
mod host_only_debuginfod;
mod host_only_stripped;
mod mock;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use heaptrace_tests::profile::Profile;
use heaptrace_tests::{Finished, Program, copy_executable, heaptrace, program_source, run};
use object::Object;
use serde_json::Value;
use tempfile::TempDir;

const SOURCE: &str = "stripped.c";
const FILES: [&str; 2] = ["app", "libpart.so"];

/// A directory with the stripped [`FILES`], and their originals in `full`.
struct Build(TempDir);

impl Build {
    fn new() -> Result<Self> {
        Self::after("")
    }

    /// `script` may change the originals first.
    fn after(script: &str) -> Result<Self> {
        let program = || Program::c(SOURCE).flags(["-g", "-O2", "-fno-optimize-sibling-calls"]);
        let library = program().flags(["-DLIBRARY", "-shared", "-fPIC", "-Wl,-soname,libpart.so"]).build()?;
        let app = program().flags([&library]).flags(["-Wl,-rpath,$ORIGIN"]).build()?;
        let build = Self(tempfile::tempdir()?);
        fs::create_dir(build.path("full"))?;
        copy_executable(&app, &build.path("full/app"))?;
        copy_executable(&library, &build.path("full/libpart.so"))?;
        build.shell(&format!("{script}\nstrip full/app -o app; strip full/libpart.so -o libpart.so"))?;
        Ok(build)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, script: &str) -> Result<String> {
        Ok(run(Command::new("sh").args(["-ec", script]).current_dir(&self.0))?.success()?.stdout)
    }

    fn id(&self, file: &str) -> Result<String> {
        let bytes = fs::read(self.path(file))?;
        let id = object::File::parse(&*bytes)?.build_id()?.context("no build id")?;
        Ok(id.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// With a cache of its own, and none of the developer's limits and proxies.
    fn heaptrace(&self, args: &str) -> Result<Command> {
        let mut command = heaptrace()?;
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("DEBUGINFOD_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.args(args.split(' ')).current_dir(&self.0).env("DEBUGINFOD_CACHE_PATH", self.path("cache"));
        Ok(command)
    }

    fn run(&self, args: &str) -> Result<Finished> {
        run(&mut self.heaptrace(args)?)?.success()
    }

    /// Adds `heap.json`, a trace of the stripped program. Tests share one, made in a directory that is gone.
    fn save(self) -> Result<Self> {
        static SAVED: Mutex<Vec<u8>> = Mutex::new(Vec::new());
        let mut saved = SAVED.lock().unwrap_or_else(PoisonError::into_inner);
        if saved.is_empty() {
            *saved = Self::new()?.run("--track-free --format json -- ./app")?.stdout_bytes;
        }
        fs::write(self.path("heap.json"), &*saved)?;
        Ok(self)
    }

    /// Writes a changed copy of `heap.json`.
    fn edit(&self, copy: &str, change: impl FnOnce(&mut Value)) -> Result<()> {
        let mut json = serde_json::from_slice(&fs::read(self.path("heap.json"))?)?;
        change(&mut json);
        Ok(fs::write(self.path(copy), json.to_string())?)
    }
}

fn frames_mut(profile: &mut Value) -> impl Iterator<Item = &mut Value> {
    let sites = profile["sites"].as_array_mut().into_iter().flatten();
    sites.flat_map(|site| site["frames"].as_array_mut().into_iter().flatten())
}

fn notes(profile: &Profile) -> Vec<&str> {
    profile.json["notes"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}

/// Every call has its functions, and the line that the source marks.
#[track_caller]
fn assert_named(profile: &Profile) -> Result<()> {
    let source = fs::read_to_string(program_source(SOURCE))?;
    for (size, functions, module) in [
        (1001, &["inlined", "two_calls", "main"][..], "/app"),
        (2002, &["two_calls", "main"], "/app"),
        (404, &["neighbour", "main"], "/app"),
        (3003, &["hidden_in_library", "enter_library", "main"], "/libpart.so"),
    ] {
        let site = profile.site_of_size(size)?;
        let line =
            source.lines().position(|line| line.ends_with(&format!("// {size}"))).context("no mark")?;
        let frames = site.frames();
        assert_eq!(site.functions[..functions.len()], *functions, "{profile}");
        assert!(frames[0]["line"] == line + 1 && frames[0]["inlined"] == (size == 1001), "{}", site.json);
        assert!(frames[..functions.len()].iter().all(|frame| frame["line"].is_u64()), "{}", site.json);
        let path = frames[0]["module"].as_str().unwrap_or_default();
        assert!(path.ends_with(module) && !path.contains("/full/") && frames[0]["address"] != 0, "{path}");
    }
    assert!(!profile.notes("stripped"), "{profile}");
    Ok(())
}

#[track_caller]
fn assert_nameless(profile: &Profile) -> Result<()> {
    for size in [1001, 3003] {
        assert_eq!(profile.site_of_size(size)?.functions[0], "?", "{profile}");
    }
    assert!(profile.notes("app and libpart.so are stripped"), "{profile}");
    Ok(())
}
