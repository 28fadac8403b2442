//! Builds heaptrace, its tests and their programs for a guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::{Compiler, workspace};

use super::system::{Arch, Release, System};
use crate::cache::{self, Locked};
use crate::cargo::{self, cargo};
use crate::shell::Run;

/// Runs cargo for one architecture.
pub struct Builder {
    arch: Arch,
    /// The target directory that all checkouts share. The host's architecture uses the checkout's own.
    shared: Option<Locked>,
}

impl Builder {
    pub fn new(arch: Arch) -> Result<Self> {
        if arch == Arch::host()? {
            return Ok(Self { arch, shared: None });
        }
        let shared = cache::lock("target")?;
        cargo::add_target(arch.names().rust)?;
        let builder = Self { arch, shared: Some(shared) };
        builder.forget_other_checkouts()?;
        Ok(builder)
    }

    /// cargo judges freshness by file times, so it would take another checkout's newer build for ours.
    fn forget_other_checkouts(&self) -> Result<()> {
        let Some(shared) = &self.shared else { return Ok(()) };
        let directory = shared.path.join(self.arch.names().rust).join("guest");
        let (owner, checkout) = (directory.join("checkout"), workspace().as_os_str().as_encoded_bytes());
        if fs::read(&owner).is_ok_and(|last| last == checkout) {
            return Ok(());
        }
        for entry in fs::read_dir(directory.join(".fingerprint")).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(b"heaptrace") {
                fs::remove_dir_all(entry.path())?;
            }
        }
        fs::create_dir_all(directory)?;
        Ok(fs::write(owner, checkout)?)
    }

    pub fn heaptrace(&self) -> Result<PathBuf> {
        match std::env::var_os("HEAPTRACE_BIN") {
            Some(_) if self.shared.is_none() => cargo::release_binary(),
            _ => cargo::static_binary(&mut self.cargo("rustc")),
        }
    }

    pub fn tests(&self) -> Result<PathBuf> {
        cargo::executable(self.cargo("test").args([
            "--no-run",
            "--package=heaptrace-tests",
            "--test=end_to_end",
        ]))
    }

    /// Copies an executable without its debug info, which a guest would spend seconds unpacking.
    pub fn install(&self, from: &Path, to: &Path) -> Result<()> {
        let strip = format!("{}-strip", self.arch.names().gnu);
        Command::new(strip).arg("--strip-debug").arg(from).arg("-o").arg(to).run()
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo(subcommand);
        if let Some(shared) = &self.shared {
            let names = self.arch.names();
            command.args(["--profile=guest", "--target", names.rust]).arg("--target-dir").arg(&shared.path);
            command.arg("--config").arg(format!("target.{}.linker='{}-gcc'", names.rust, names.gnu));
        }
        command
    }
}

/// The compilers for a guest's test programs.
pub struct Compilers {
    arch: Arch,
    /// musl and the other allocators, for an architecture that is not the host's.
    libraries: Option<PathBuf>,
}

impl Compilers {
    pub fn new(arch: Arch) -> Result<Self> {
        if arch == Arch::host()? {
            return Ok(Self { arch, libraries: None });
        }
        let packages = [
            "libjemalloc-dev",
            "libjemalloc2",
            "libmimalloc-dev",
            "libmimalloc2.0",
            "libtcmalloc-minimal4",
            "musl",
            "musl-dev",
        ];
        // What is linked against the older release runs on both.
        let system = System { arch, release: Release::Bookworm };
        let libraries = cache::once(&format!("libraries-{system}"), packages, |tree| {
            super::image::archive(system)?.unpack(&packages, &[], tree)?;
            let specs = tree.join(format!("usr/lib/{}/musl-gcc.specs", arch.names().musl));
            let text = fs::read_to_string(&specs).context("musl-dev has no specs file")?;
            Ok(fs::write(
                tree.join("musl.specs"),
                text.replace("/usr/", &format!("{}/usr/", tree.display())),
            )?)
        })?;
        Ok(Self { arch, libraries: Some(libraries) })
    }

    pub fn command(&self, compiler: Compiler) -> Command {
        let Some(tree) = &self.libraries else { return compiler.command() };
        let names = self.arch.names();
        let gcc = format!("{}-gcc", names.gnu);
        let libraries = tree.join("usr/lib").join(names.gnu);
        let mut command = match compiler {
            Compiler::Gcc | Compiler::MuslGcc => Command::new(&gcc),
            Compiler::Gxx => Command::new(format!("{}-g++", names.gnu)),
            Compiler::Rustc | Compiler::Javac | Compiler::Go => compiler.command(),
        };
        match compiler {
            Compiler::Gcc | Compiler::Gxx => {
                command.arg("-I").arg(tree.join("usr/include")).arg("-L").arg(libraries)
            }
            // On aarch64 libgcc's out-of-line atomics call into glibc.
            Compiler::MuslGcc => command
                .args(gcc.starts_with("aarch64").then_some("-mno-outline-atomics"))
                .arg("-specs")
                .arg(tree.join("musl.specs")),
            Compiler::Javac => &mut command,
            Compiler::Go => command.env("GOARCH", names.debian.trim_end_matches("hf")).env("CC", &gcc),
            Compiler::Rustc => {
                command.args(["--target", names.rust, &format!("-Clinker={gcc}"), "-L"]).arg(libraries)
            }
        };
        command
    }
}
