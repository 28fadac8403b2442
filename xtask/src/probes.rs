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
}

pub fn run(args: Args) -> Result<()> {
    let sysroot = pinned_sysroot()?;
    let (linker, remapped) = (linker(&sysroot)?, remapped_paths(&sysroot)?);
    for arch in ["x86_64", "aarch64"] {
        let mut flags = vec![format!("--cfg=bpf_target_arch=\"{arch}\""), "-Clink-arg=--btf".into()];
        flags.push(format!("-Clinker={}", linker.display()));
        flags.extend(remapped.iter().cloned());
        let directory = workspace().join("target/probes").join(arch);
        let bpf = |subcommand| {
            let mut command = cargo(subcommand);
            command.args(["--quiet", "--locked", "--package=heaptrace-ebpf", "--profile=bpf"]);
            command.args(["-Zbuild-std=core", "--target", TARGET, "--target-dir"]).arg(&directory);
            command.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
            command.env("CARGO_INCREMENTAL", "0").env("LD_LIBRARY_PATH", sysroot.join("lib"));
            command
        };
        bpf("build").run()?;
        keep(&directory.join(TARGET).join("bpf/heaptrace-ebpf"), &format!("{arch}.o"), &args, "probes")?;
        if args.check {
            bpf("clippy").args(["--", "-D", "warnings"]).run()?;
        }
    }
    Ok(())
}

/// That of the one compiler whose output is committed, with its sources.
pub fn pinned_sysroot() -> Result<PathBuf> {
    let version = Command::new("rustc").arg("--version").read()?;
    ensure!(
        version.split(' ').nth(1) == Some(RUST),
        "the committed objects are built with Rust {RUST}, not {version}; run `cargo +{RUST} xtask`"
    );
    let sysroot = PathBuf::from(Command::new("rustc").args(["--print", "sysroot"]).read()?);
    if !sysroot.join(RUST_SOURCES).exists() {
        Command::new("rustup").args(["component", "add", "rust-src"]).run()?;
    }
    Ok(sysroot)
}

/// The flags that keep this machine's paths out of an object.
pub fn remapped_paths(sysroot: &Path) -> Result<[String; 3]> {
    let sources =
        [(workspace(), "heaptrace"), (&sysroot.join(RUST_SOURCES), "rust"), (&registry()?, "crates")];
    Ok(sources.map(|(path, name)| format!("--remap-path-prefix={}={name}", path.display())))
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
fn registry() -> Result<PathBuf> {
    let metadata = cargo("metadata").args(["--format-version=1", "--locked"]).read()?;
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
