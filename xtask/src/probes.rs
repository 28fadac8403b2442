//! `cargo xtask probes`: builds the BPF objects that heaptrace embeds, on stable Rust.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::workspace;

use crate::cargo::cargo;
use crate::shell::{Run, note};

/// The objects depend on the compiler, and the linker must be built against that compiler's LLVM.
const RUST: &str = "1.95.0";
const LINKER: &str = "0.13.0";
const LINKER_FEATURE: &str = "llvm-22";
const RUST_SOURCES: &str = "lib/rustlib/src/rust";
const TARGET: &str = "bpfel-unknown-none";

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing: lint the source, and fail if a committed object differs from it
    #[arg(long)]
    pub check: bool,
    /// Download nothing: use the Rust that is installed, whatever its version, and the bpf-linker on PATH
    #[arg(long)]
    pub offline: bool,
}

pub fn run(args: Args) -> Result<()> {
    let toolchain = Toolchain::find(&args)?;
    let linker = if args.offline { "bpf-linker".into() } else { linker(&toolchain.sysroot)? };
    for arch in ["x86_64", "aarch64"] {
        let own = [format!("--cfg=bpf_target_arch=\"{arch}\""), format!("-Clinker={}", linker.display())];
        let directory = workspace().join("target/probes").join(arch);
        let bpf = |subcommand| {
            let mut command = toolchain.cargo(subcommand, &[&own[0], "-Clink-arg=--btf", &own[1]]);
            command.args(["--package=heaptrace-ebpf", "--profile=bpf"]);
            command.args(["-Zbuild-std=core", "--target", TARGET, "--target-dir"]).arg(&directory);
            command.env("LD_LIBRARY_PATH", toolchain.sysroot.join("lib"));
            command
        };
        bpf("build").run()?;
        // BTF is made from the debug information. The loader needs neither that nor BTF's relocations.
        let (built, stripped) =
            (directory.join(TARGET).join("bpf/heaptrace-ebpf"), directory.join("stripped.o"));
        toolchain
            .objcopy()?
            .args(["--strip-debug", "--remove-section=.rel.BTF*"])
            .args([&built, &stripped])
            .run()?;
        keep(&stripped, &format!("{arch}.o"), &args, "probes")?;
        if args.check {
            bpf("clippy").args(["--", "-D", "warnings"]).run()?;
        }
    }
    Ok(())
}

/// The compiler, with its sources. Unless it is `--offline`, it is the one whose output is committed.
pub struct Toolchain {
    sysroot: PathBuf,
    is_offline: bool,
    /// The flags that keep this machine's paths out of an object.
    remapped: [String; 3],
}

impl Toolchain {
    pub fn find(args: &Args) -> Result<Self> {
        let version = Command::new("rustc").arg("--version").read()?;
        ensure!(
            args.offline || version.split(' ').nth(1) == Some(RUST),
            "the committed objects are built with Rust {RUST}, not {version}; run `cargo +{RUST} xtask`"
        );
        let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?);
        let (library, crates) = (sysroot.join(RUST_SOURCES), registry(args.offline)?);
        if !args.offline && !library.exists() {
            Command::new("rustup").args(["component", "add", "rust-src"]).run()?;
        }
        let sources = [(workspace(), "heaptrace"), (&library, "rust"), (&crates, "crates")];
        let remapped = sources.map(|(path, name)| format!("--remap-path-prefix={}={name}", path.display()));
        Ok(Self { sysroot, is_offline: args.offline, remapped })
    }

    /// `cargo SUBCOMMAND`, which gives rustc these flags and lets it use unstable features.
    pub fn cargo(&self, subcommand: &str, flags: &[&str]) -> Command {
        let flags = [flags.join("\x1f"), self.remapped.join("\x1f")].join("\x1f");
        let mut command = cargo(subcommand);
        command.args(["--quiet", "--locked"]).args(self.is_offline.then_some("--offline"));
        command
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags)
            .env("CARGO_INCREMENTAL", "0");
        command
    }

    /// The compiler's own, which a distribution's build of Rust may leave to LLVM's package.
    fn objcopy(&self) -> Result<Command> {
        let libraries = PathBuf::from(Command::new("rustc").arg("--print=target-libdir").read()?);
        let own = libraries.with_file_name("bin/rust-objcopy");
        let mut command = Command::new(if own.exists() { own } else { "llvm-objcopy".into() });
        command.env("LD_LIBRARY_PATH", self.sysroot.join("lib"));
        Ok(command)
    }
}

/// Puts what `task` has built among the committed objects, or compares it with the one that is there.
pub fn keep(built: &Path, name: &str, args: &Args, task: &str) -> Result<()> {
    let (built, committed) = (fs::read(built)?, workspace().join("crates/trace/probes").join(name));
    if fs::read(&committed).is_ok_and(|bytes| bytes == built) {
        return Ok(());
    }
    ensure!(!args.check, "{} differs from its source; run `cargo xtask {task}`", committed.display());
    Ok(fs::write(&committed, built)?)
}

/// The directory into which cargo unpacks crates.
fn registry(is_offline: bool) -> Result<PathBuf> {
    let metadata = cargo("metadata")
        .args(["--format-version=1", "--locked"])
        .args(is_offline.then_some("--offline"))
        .read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest =
        packages.find(|package| package["name"] == "aya-ebpf").and_then(|p| p["manifest_path"].as_str());
    Ok(manifest
        .and_then(|path| Path::new(path).ancestors().nth(2))
        .context("aya-ebpf is not a dependency")?
        .into())
}

/// Builds bpf-linker against rustc's own LLVM, once.
fn linker(sysroot: &Path) -> Result<PathBuf> {
    let root = workspace().join(format!("target/probes/bpf-linker-{LINKER}-{RUST}"));
    let linker = root.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    note(format!("Building bpf-linker {LINKER}"));
    let mut libraries = fs::read_dir(sysroot.join("lib"))?.flatten();
    let llvm = libraries.find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."));
    let llvm = llvm.context("this Rust has no LLVM library of its own; install it with rustup")?;
    let _ = fs::remove_dir_all(&root);
    fs::create_dir_all(root.join("lib"))?;
    symlink(llvm.path(), root.join("lib/libLLVM.so"))?;
    symlink(llvm.path(), root.join("lib").join(llvm.file_name()))?;
    cargo("install")
        .args(["bpf-linker", "--quiet", "--debug", "--locked", "--version", LINKER])
        .args(["--no-default-features", "--features", LINKER_FEATURE, "--root"])
        .arg(&root)
        .env("LLVM_PREFIX", &root)
        .run()?;
    Ok(linker)
}
