//! Installs heaptrace as users do, in a temporary directory, and has it do its job there.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use heaptrace_tests::{Process, Program, Trace, copy_executable, run as finish, workspace};
use serde_json::Value;

use super::formats::Packages;
use super::{COMPLETIONS, DOC, VERSION, containers};
use crate::cargo::{cargo, set_for_product};
use crate::setup::as_root;
use crate::shell::{Run, say};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Way {
    /// The package, with dpkg
    Deb,
    /// The RPM package, with rpm
    Rpm,
    /// The tarball
    Tarball,
    /// The image, under runc
    Image,
    /// `cargo install --git`, of the last commit
    Git,
}

pub fn run(packages: &Packages, ways: &[Way]) -> Result<()> {
    for way in if ways.is_empty() { Way::value_variants() } else { ways } {
        let root = tempfile::tempdir()?;
        match way {
            Way::Deb => install_package(&packages.deb, root.path()).and_then(|()| traces(root.path())),
            Way::Git => install_from_git(root.path()).and_then(|()| traces(root.path())),
            Way::Rpm => install_rpm(&packages.rpm, root.path()),
            Way::Tarball => unpack(&packages.tarball, root.path()),
            Way::Image => containers::check(&packages.image, root.path()),
        }
        .with_context(|| format!("heaptrace from {way:?} failed"))?;
        say(format!("{way:?}: installed, and it works"));
    }
    Ok(())
}

fn install_package(package: &Path, root: &Path) -> Result<()> {
    // dpkg gets an empty database of its own there.
    let database = root.join("var/lib/dpkg");
    ["updates", "info"].iter().try_for_each(|name| fs::create_dir_all(database.join(name)))?;
    fs::write(database.join("status"), "")?;
    let mut dpkg = Command::new("dpkg");
    dpkg.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").arg(format!("--root={}", root.display()));
    dpkg.args(["--log=/dev/null", "--force-not-root,script-chrootless", "--install"]).arg(package).read()?;
    let embedded = Command::new(root.join("usr/bin/heaptrace")).arg("library").read()?;
    ensure!(
        fs::read(embedded)? == fs::read(root.join("usr/lib/heaptrace/libheaptrace.so"))?,
        "the libraries differ"
    );
    // apt reads the control file.
    Command::new("apt-get").args(["install", "--simulate", "--reinstall"]).arg(package).read()?;

    let help = Command::new(root.join("usr/bin/heaptrace")).arg("--help").read()?;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| *line != "Options:");
    let commands = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands: Vec<&str> = commands.filter(|name| !["", "help"].contains(name)).collect();
    ensure!(commands.contains(&"top"), "no commands in:\n{help}");
    for page in commands.iter().map(|name| format!("heaptrace-{name}")).chain(["heaptrace".into()]) {
        let mut man = Command::new("man");
        man.env("MANPATH", root.join("usr/share/man")).env("LC_ALL", "C.UTF-8").args(["--warnings", &page]);
        let shown = finish(&mut man)?.success()?;
        ensure!(shown.stderr.is_empty(), "man {page}: {}", shown.stderr);
        let examples =
            shown.stdout.split("EXAMPLES").nth(1).and_then(|rest| rest.split("EXIT STATUS").next());
        ensure!(examples.is_some_and(|text| text.contains("heaptrace")), "man {page} has no examples");
    }

    let [bash, zsh, fish] = COMPLETIONS.map(|(_, path)| root.join(path));
    let complete = r#". "$0"; COMP_WORDS=(heaptrace top --track); COMP_CWORD=2
        _heaptrace heaptrace --track top; echo "${COMPREPLY[@]}""#;
    let offered = Command::new("bash").args(["-c", complete]).arg(bash).read()?;
    ensure!(offered == "--track-free", "bash completes --track as {offered:?}");
    Command::new("zsh").arg("-n").arg(zsh).run()?;
    ensure!(fs::read_to_string(fish)?.contains("-l track-free"), "fish would not complete --track-free");

    let unit = fs::read_to_string(root.join("lib/systemd/system/heaptrace@.service"))?;
    let program = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/")?.split(' ').next());
    Command::new("test").arg("-x").arg(root.join(program.context("the unit has no ExecStart")?)).run()?;
    let copyright = fs::read_to_string(root.join(DOC).join("copyright"))?;
    ensure!(copyright.contains("Permission is hereby granted"), "the package has no licence");
    Ok(())
}

fn install_rpm(package: &Path, root: &Path) -> Result<()> {
    // The database is empty, so a package that depends on anything is refused.
    as_root("rpm").arg("--root").arg(root).arg("--install").arg(package).read()?;
    as_root("chown").args(["-R", "--reference"]).args([root, root]).run()?;
    ensure!(root.join("usr/lib/systemd/system/heaptrace@.service").exists(), "the package has no unit");
    runs_alone(root, "usr")
}

fn unpack(tarball: &Path, root: &Path) -> Result<()> {
    Command::new("tar").arg("-C").arg(root).arg("-xf").arg(tarball).run()?;
    runs_alone(root, &format!("heaptrace-{VERSION}"))
}

/// With no loader and no library to be found.
fn runs_alone(root: &Path, prefix: &str) -> Result<()> {
    let version =
        as_root("chroot").arg(root).args([&format!("/{prefix}/bin/heaptrace"), "--version"]).read()?;
    ensure!(version.ends_with(VERSION), "its version is {version}");
    ensure!(root.join(prefix).join("share/man/man1/heaptrace-why.1.gz").exists(), "it has no man pages");
    Ok(())
}

fn install_from_git(root: &Path) -> Result<()> {
    // A copy of the release build saves compiling the dependencies. Our own crates must go from it:
    // cargo holds a git source to be unchanging, and would take the checkout's builds for its own.
    let (build, release) =
        (tempfile::tempdir_in(workspace().join("target"))?, workspace().join("target/release"));
    if release.exists() {
        Command::new("cp").args(["-a", "--reflink=auto"]).arg(release).arg(build.path()).run()?;
        for entry in fs::read_dir(build.path().join("release/.fingerprint"))? {
            let entry = entry?;
            if entry.file_name().to_string_lossy().starts_with("heaptrace-") {
                fs::remove_dir_all(entry.path())?;
            }
        }
    }
    let mut install = cargo("install");
    install.args(["--locked", "--git", &format!("file://{}", workspace().display()), "heaptrace"]);
    // What is checked is that it builds and runs, which takes a third of the time this way.
    set_for_product(&mut install, &["opt-level=0"])?;
    install.current_dir(root).arg("--target-dir").arg(build.path()).arg("--root").arg(root.join("usr")).run()
}

/// Each way to trace, with the checkout hidden under an empty file system.
fn traces(root: &Path) -> Result<()> {
    copy_executable(&Program::c("watched.c").flags(["-g", "-O0"]).build()?, &root.join("watched"))?;
    let hidden = |arguments: &str| {
        let script = format!(r#"mount -t tmpfs none "$0" && exec usr/bin/heaptrace {arguments}"#);
        let mut command = as_root("unshare");
        command.current_dir(root).args(["--mount", "sh", "-c", &script]).arg(workspace());
        Trace::start(&mut command)
    };
    for way in ["--track-free", "--track-free --fast --sample-bytes 0", "why --duration 2", "--preload"] {
        let mut target = Process::spawn(Command::new(root.join("watched")).current_dir(root))?;
        target.stdout.wait_for("ready")?;
        let mut trace = hidden(&match way {
            "--preload" => "--preload --track-free -o report.json -- ./watched".into(),
            _ => format!("{way} -o report.json -p {}", target.pid()),
        })?;
        if way == "--preload" { trace.send("a") } else { target.send("a") }?;
        if !way.starts_with("why") {
            target.close_stdin();
        }
        trace.finish()?.success()?;
        let profile: Value = serde_json::from_str(&as_root("cat").arg(root.join("report.json")).read()?)?;
        let top = &profile["sites"][0];
        let is_right = match way.starts_with("why") {
            true => profile["verdict"]["pid"] == target.pid() && top["frames"].to_string().contains("keep_"),
            false => top["live_bytes"] == 4 << 20 && top["frames"][0]["function"] == "keep_large",
        };
        ensure!(is_right, "{way}: the top site is {top}, and the verdict {}", profile["verdict"]);
    }
    Ok(())
}
