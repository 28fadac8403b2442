//! `cargo xtask package`: builds the static binary, and its packages and image.

mod check;
mod containers;
mod formats;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::workspace;

use self::formats::Packages;
use crate::cargo::{add_target, cargo, release_binary, static_binary};
use crate::guest::Arch;
use crate::setup::{self, Job};
use crate::shell::{Run, say};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOC: &str = "usr/share/doc/heaptrace";

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/heaptrace"),
    ("zsh", "usr/share/zsh/vendor-completions/_heaptrace"),
    ("fish", "usr/share/fish/vendor_completions.d/heaptrace.fish"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The architectures to build for, with commas between [default: this machine's]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Arch>,
    /// Then install this machine's heaptrace outside the checkout and trace with it [default: in every way]
    #[arg(long, value_name = "WAY", num_args = 0.., conflicts_with = "arch")]
    check: Option<Vec<check::Way>>,
}

pub fn run(args: Args) -> Result<()> {
    let (own, host) = (release_binary()?, Arch::host()?);
    let is_cross = args.arch.iter().any(|arch| *arch != host);
    setup::install(if is_cross { &[Job::Package, Job::Guest] } else { &[Job::Package] })?;
    for arch in if args.arch.is_empty() { vec![host] } else { args.arch } {
        let (root, binary) =
            (tempfile::tempdir()?, if arch == host { own.clone() } else { cross_binary(arch)? });
        stage(&binary, arch, &own, root.path())?;
        let packages = Packages::build(root.path(), arch)?;
        packages.paths().iter().for_each(|path| say(path.display()));
        args.check.iter().try_for_each(|ways| check::run(&packages, ways))?;
    }
    Ok(())
}

fn cross_binary(arch: Arch) -> Result<PathBuf> {
    let names = arch.names();
    add_target(names.rust)?;
    let linker = format!("target.{}.linker='{}-gcc'", names.rust, names.gnu);
    static_binary(cargo("rustc").args(["--release", "--target", names.rust, "--config", &linker]))
}

/// Lays out the files as they are installed. The binary that runs here writes the man pages and the completions.
fn stage(binary: &Path, arch: Arch, own: &Path, root: &Path) -> Result<()> {
    copy(binary, &root.join("usr/bin/heaptrace"))?;
    for (name, directory) in [
        ("heaptrace@.service", "lib/systemd/system"),
        ("daemonset.yaml", "usr/share/doc/heaptrace/examples"),
        ("prometheus.yml", "usr/share/doc/heaptrace/examples"),
        ("parca.yaml", "usr/share/doc/heaptrace/examples"),
        ("pyroscope.alloy", "usr/share/doc/heaptrace/examples"),
        ("heaptrace.rules.yml", "usr/share/doc/heaptrace/examples"),
    ] {
        copy(&workspace().join("packaging").join(name), &root.join(directory).join(name))?;
    }
    let library = format!("crates/trace/probes/agent-{}.so", arch.names().own);
    copy(&workspace().join(library), &root.join("usr/lib/heaptrace/libheaptrace.so"))?;
    for (shell, path) in COMPLETIONS {
        write(&root.join(path), &Command::new(own).args(["completions", shell]).read()?)?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    Command::new(own).arg("man-pages").arg(&pages).run()?;
    Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(&pages).run()?;

    fs::create_dir_all(root.join(DOC))?;
    Command::new("cp").arg("-R").arg(workspace().join("docs/.")).arg(root.join(DOC)).run()?;
    let mut copyright =
        format!("heaptrace is licensed under {}, at your choice.\n", env!("CARGO_PKG_LICENSE"));
    for licence in ["LICENSE-MIT", "LICENSE-GPL-2.0"] {
        copyright += &format!("\n{}", fs::read_to_string(workspace().join(licence))?);
    }
    copyright += "\nThe binary contains the GNU C Library, which is under the LGPL, version 2.1 or later. \
                  `cargo install` builds heaptrace against any other version of it.";
    write(&root.join(DOC).join("copyright"), copyright.trim_end())
}

fn make_parent(path: &Path) -> Result<()> {
    Ok(path.parent().map_or(Ok(()), fs::create_dir_all)?)
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    make_parent(to)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

/// Writes the text and a final newline.
fn write(path: &Path, text: &str) -> Result<()> {
    make_parent(path)?;
    Ok(fs::write(path, format!("{text}\n"))?)
}
