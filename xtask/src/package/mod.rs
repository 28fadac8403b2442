//! `cargo xtask package`: builds the Debian package.

mod check;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::workspace;

use crate::cargo::release_binary;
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

const DESCRIPTION: &str = "shows where a running process's native memory is going
 heaptrace attaches to a running process with eBPF, and ranks the call stacks
 that allocate and keep memory. It also reads glibc's arena statistics, and
 finds leaked objects in core files.";

#[derive(clap::Args)]
pub struct Args {
    /// Then install heaptrace outside the checkout and trace with it [default: in both ways]
    #[arg(long, value_name = "WAY", num_args = 0..)]
    check: Option<Vec<check::Way>>,
}

pub fn run(args: Args) -> Result<()> {
    let package = build(&release_binary()?)?;
    say(package.display());
    let Some(ways) = args.check else { return Ok(()) };
    setup::install(&[Job::Package])?;
    check::run(&package, &ways)
}

fn build(binary: &Path) -> Result<PathBuf> {
    let work = tempfile::tempdir()?;
    let root = work.path().join("debian/heaptrace");
    stage(binary, &root)?;

    // dpkg-shlibdeps expects to run in a source package.
    fs::create_dir(root.join("DEBIAN"))?;
    fs::write(
        work.path().join("debian/control"),
        "Source: heaptrace\n\nPackage: heaptrace\nArchitecture: any\n",
    )?;
    let mut libraries = Command::new("dpkg-shlibdeps");
    libraries.current_dir(&work).arg("-O").arg(root.join("usr/bin/heaptrace"));
    let libraries = libraries.read().context("packaging needs dpkg-dev: run `cargo xtask setup package`")?;
    let depends = libraries.trim_start_matches("shlibs:Depends=");
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let size = Command::new("du").args(["-sk", "--apparent-size"]).arg(&root).read()?;
    let size = size.split_whitespace().next().context("du gave no size")?;
    let maintainer = match (std::env::var("DEBFULLNAME"), std::env::var("DEBEMAIL")) {
        (Ok(name), Ok(address)) => format!("{name} <{address}>"),
        _ => "The heaptrace project".into(),
    };
    let control = format!(
        "Package: heaptrace\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: {maintainer}\n\
         Installed-Size: {size}\nDepends: {depends}\nSection: devel\nPriority: optional\nDescription: {DESCRIPTION}\n"
    );
    let sums = Command::new("find")
        .current_dir(&root)
        .args("usr lib -type f -exec md5sum {} +".split(' '))
        .read()?;
    write(&root.join("DEBIAN/md5sums"), &sums)?;
    fs::write(root.join("DEBIAN/control"), control)?;
    for script in ["postinst", "prerm"] {
        copy(&workspace().join("packaging/debian").join(script), &root.join("DEBIAN").join(script))?;
    }
    // Whatever the umask is.
    Command::new("chmod").args(["-R", "u+w,go-w,a+rX,g-s"]).arg(&root).run()?;

    let package = workspace().join(format!("target/package/heaptrace_{VERSION}_{architecture}.deb"));
    make_parent(&package)?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(&root)
        .arg(&package)
        .read()?;
    Ok(package)
}

/// Lays out the files as they are installed.
fn stage(binary: &Path, root: &Path) -> Result<()> {
    copy(binary, &root.join("usr/bin/heaptrace"))?;
    for (name, directory) in [
        ("heaptrace@.service", "lib/systemd/system"),
        ("prometheus.yml", "usr/share/doc/heaptrace/examples"),
        ("parca.yaml", "usr/share/doc/heaptrace/examples"),
        ("pyroscope.alloy", "usr/share/doc/heaptrace/examples"),
        ("heaptrace.rules.yml", "usr/share/doc/heaptrace/examples"),
    ] {
        copy(&workspace().join("packaging").join(name), &root.join(directory).join(name))?;
    }
    let library = format!("crates/trace/probes/agent-{}.so", Arch::host()?.names().own);
    copy(&workspace().join(library), &root.join("usr/lib/heaptrace/libheaptrace.so"))?;
    for (shell, path) in COMPLETIONS {
        write(&root.join(path), &Command::new(binary).args(["completions", shell]).read()?)?;
    }
    let pages = root.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    Command::new(binary).arg("man-pages").arg(&pages).run()?;
    Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(&pages).run()?;

    for entry in fs::read_dir(workspace().join("docs"))? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            copy(&entry.path(), &root.join(DOC).join(entry.file_name()))?;
        }
    }
    let mut copyright =
        format!("heaptrace is licensed under {}, at your choice.\n", env!("CARGO_PKG_LICENSE"));
    for licence in ["LICENSE-MIT", "LICENSE-GPL-2.0"] {
        copyright += &format!("\n{}", fs::read_to_string(workspace().join(licence))?);
    }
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
