//! Compiles the small programs in `tests/programs`, once for each set of flags.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{guest, run, workspace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compiler {
    Gcc,
    Gxx,
    MuslGcc,
    Rustc,
    /// It makes a jar.
    Javac,
    /// It is the one that `cargo xtask runtimes` is trying, if any. A flag may name another source file.
    Go,
}

impl Compiler {
    const ALL: [Self; 6] = [Self::Gcc, Self::Gxx, Self::MuslGcc, Self::Rustc, Self::Javac, Self::Go];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gcc => "gcc",
            Self::Gxx => "g++",
            Self::MuslGcc => "musl-gcc",
            Self::Rustc => "rustc",
            Self::Javac => "javac",
            Self::Go => "go",
        }
    }

    /// For this machine.
    pub fn command(self) -> Command {
        let mut command = if self == Self::Go { runtime("go") } else { Command::new(self.name()) };
        command.envs((self == Self::Go).then_some(("CC", "gcc")));
        command
    }
}

/// Gives the command that runs a compiler for some machine.
pub type Toolchain<'a> = &'a (dyn Fn(Compiler) -> Command + Sync);

/// A source file and how to compile it. No flag is implied but `-pthread` and the language's version: ask
/// for `-g`, `-O2` or `-shared`.
#[derive(Clone, Debug)]
pub struct Program {
    compiler: Compiler,
    source: PathBuf,
    flags: Vec<String>,
    name: String,
}

/// The path of a file in `tests/programs`. An absolute path is kept as it is.
pub fn program_source(name: impl AsRef<Path>) -> PathBuf {
    workspace().join("tests/programs").join(name)
}

/// The runtime's program that `cargo xtask runtimes` is trying, or else the `usual` one.
pub fn runtime(usual: &str) -> Command {
    let chosen = std::env::var_os("HEAPTRACE_TEST_RUNTIME").zip(Path::new(usual).file_name());
    Command::new(chosen.map_or(usual.into(), |(directory, name)| Path::new(&directory).join(name)))
}

/// Copies a file that will be run. After `fs::copy`, a child that another test forked meanwhile
/// could still hold the copy open for writing, and running it would fail with `ETXTBSY`.
pub fn copy_executable(from: &Path, to: &Path) -> Result<()> {
    run(Command::new("cp").arg(from).arg(to))?.success().map(drop)
}

impl Program {
    pub fn new(compiler: Compiler, source: impl AsRef<Path>) -> Self {
        let source = program_source(source);
        let name = source.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Self { compiler, source, flags: Vec::new(), name }
    }

    pub fn c(source: impl AsRef<Path>) -> Self {
        Self::new(Compiler::Gcc, source)
    }

    pub fn cxx(source: impl AsRef<Path>) -> Self {
        Self::new(Compiler::Gxx, source)
    }

    pub fn musl(source: impl AsRef<Path>) -> Self {
        Self::new(Compiler::MuslGcc, source)
    }

    pub fn rust(source: impl AsRef<Path>) -> Self {
        Self::new(Compiler::Rustc, source)
    }

    pub fn go(source: impl AsRef<Path>) -> Self {
        Self::new(Compiler::Go, source)
    }

    /// Adds arguments after the source file. A relative path starts at `tests/programs`.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.flags.extend(flags.into_iter().map(|flag| flag.as_ref().to_string_lossy().into_owned()));
        self
    }

    /// Builds it for the glibc that `cargo xtask glibc` is trying, if any.
    pub fn with_chosen_glibc(self) -> Self {
        self.flags(std::env::var("HEAPTRACE_TEST_GLIBC_FLAGS").unwrap_or_default().lines())
    }

    /// Names the output file. The default is the source's name without its extension.
    pub fn named(mut self, name: &str) -> Self {
        self.name = name.to_owned();
        self
    }

    /// The path of the compiled file. Tests share it: change or delete only a [copy](copy_executable).
    pub fn build(&self) -> Result<PathBuf> {
        if guest::in_guest() {
            return guest::build_on_host(self);
        }
        self.build_with(&Compiler::command)
    }

    /// Builds the program and returns a command that runs it.
    pub fn command(&self) -> Result<Command> {
        Ok(Command::new(self.build()?))
    }

    pub(crate) fn build_with(&self, toolchain: Toolchain) -> Result<PathBuf> {
        let mut command = toolchain(self.compiler);
        command.current_dir(program_source(""));
        command.arg(match self.compiler {
            Compiler::Rustc => "--edition=2024",
            Compiler::Javac => "--release=11",
            Compiler::Go => "build",
            _ => "-pthread",
        });
        let (go_sources, flags): (Vec<_>, Vec<_>) = self.flags.iter().partition(|flag| flag.ends_with(".go"));
        let go_sources =
            Vec::from_iter(go_sources.into_iter().map(program_source).chain([self.source.clone()]));
        if self.compiler == Compiler::Go {
            let calls_c = |path| fs::read_to_string(path).is_ok_and(|text| text.contains("import \"C\""));
            command.env("CGO_ENABLED", if go_sources.iter().any(calls_c) { "1" } else { "0" }).args(flags);
        } else {
            command.arg(&self.source).args(flags);
        }
        let directory = format!("target/test-programs/{:016x}", self.fingerprint(&command)?);
        let output = workspace().join(directory).join(&self.name);
        create_once(&output, || {
            if self.compiler != Compiler::Javac {
                let last = go_sources.iter().filter(|_| self.compiler == Compiler::Go);
                return run(command.arg("-o").arg(&output).args(last))?.success().map(drop);
            }
            let classes = output.with_extension("classes");
            run(command.arg("-d").arg(&classes))?.success()?;
            run(Command::new("jar").arg("cf").arg(&output).arg("-C").arg(classes).arg("."))?
                .success()
                .map(drop)
        })?;
        Ok(output)
    }

    /// Covers the command, the source, the files that flags name, and the headers that it may include.
    fn fingerprint(&self, command: &Command) -> Result<u64> {
        let mut inputs: Vec<PathBuf> = self.flags.iter().map(program_source).collect();
        for directory in self.source.ancestors().skip(1).take(1).chain([program_source("").as_path()]) {
            let files = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
            inputs
                .extend(files.filter(|path| path.extension().is_some_and(|end| end == "h" || end == "hpp")));
        }
        inputs.retain(|path| path.is_file());
        inputs.sort();
        let mut hasher = DefaultHasher::new();
        (format!("{command:?}"), &self.name).hash(&mut hasher);
        for path in inputs.iter().chain([&self.source]) {
            fs::read(path).with_context(|| format!("cannot read {}", path.display()))?.hash(&mut hasher);
        }
        Ok(hasher.finish())
    }

    pub(crate) fn to_json(&self) -> Value {
        json!([self.compiler.name(), self.source.to_string_lossy(), self.flags, self.name])
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        let (compiler, source, flags, name): (String, _, _, _) = serde_json::from_slice(json)?;
        let compiler = Compiler::ALL.into_iter().find(|known| known.name() == compiler);
        Ok(Self { compiler: compiler.context("unknown compiler")?, source, flags, name })
    }
}

/// Runs `create` unless it once succeeded for this path, with other threads and processes kept out.
pub(crate) fn create_once(path: &Path, create: impl FnOnce() -> Result<()>) -> Result<()> {
    let directory = path.parent().context("a program needs a directory")?;
    fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    let lock = File::create(directory.join(".lock"))?;
    lock.lock()?;
    let done = directory.join(".done");
    if !done.exists() || !path.exists() {
        create()?;
        File::create(done)?;
    }
    Ok(())
}
