//! Unpacks Debian packages of any release and architecture, with an apt that has its own state.
//! Nothing is installed, no package's script runs, and root is not needed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::cache::{self, Locked};
use crate::shell::Run;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub struct Archive {
    state: Locked,
}

impl Archive {
    /// Fetches the package index from the Debian mirror that this machine's apt uses.
    pub fn open(release: &str, architecture: &str) -> Result<Self> {
        let state = cache::lock(&format!("apt-{release}-{architecture}"))?;
        for directory in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(state.path.join(directory))?;
        }
        let directory = state.path.display();
        // It is read after the machine's own settings, so proxies carry over.
        let settings = format!(
            r#"#clear APT::Architectures;
            #clear APT::Update;
            #clear APT::Default-Release;
            APT::Architecture "{architecture}";
            APT::Architectures {{ "{architecture}"; }};
            APT::Install-Recommends "false";
            APT::Sandbox::User "root";
            Acquire::Languages "none";
            Acquire::Retries "3";
            Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
            Debug::NoLocking "true";
            Dir::Cache "{directory}";
            Dir::Cache::pkgcache "pkgcache.bin";
            Dir::State "{directory}";
            Dir::State::status "{directory}/status";
            Dir::Etc::sourcelist "{directory}/sources.list";
            Dir::Etc::sourceparts "{directory}/empty";
            Dir::Etc::preferences "{directory}/preferences";
            Dir::Etc::preferencesparts "{directory}/empty";
            "#
        );
        let settings: Vec<&str> = settings.lines().map(str::trim).collect();
        fs::write(state.path.join("apt.conf"), settings.join("\n"))?;
        fs::write(state.path.join("status"), "")?;
        let source = format!("deb [signed-by={KEYRING}] {} {release} main\n", mirror()?);
        fs::write(state.path.join("sources.list"), source)?;
        let archive = Self { state };
        archive.apt("apt-get").args(["update", "--error-on=any"]).run()?;
        Ok(archive)
    }

    /// The packages that a package directly depends on.
    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let listing = self.apt("apt-cache").args(["-q=0", "depends", package]).read()?;
        Ok(listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: ")).map(Into::into).collect())
    }

    /// Unpacks packages and all that they depend on. `filter` holds arguments for tar.
    pub fn unpack_with_dependencies(&self, packages: &[&str], filter: &[&str], tree: &Path) -> Result<()> {
        self.apt("apt-get").arg("clean").run()?;
        self.apt("apt-get").args(["install", "--download-only"]).args(packages).read()?;
        self.unpack_downloads(filter, tree)
    }

    /// Unpacks these packages alone.
    pub fn unpack(&self, packages: &[&str], filter: &[&str], tree: &Path) -> Result<()> {
        self.apt("apt-get").arg("clean").run()?;
        self.apt("apt-get").current_dir(self.downloads()).arg("download").args(packages).run()?;
        self.unpack_downloads(filter, tree)
    }

    fn unpack_downloads(&self, filter: &[&str], tree: &Path) -> Result<()> {
        // Older packages have files in /lib and /bin, and newer ones only in /usr.
        for name in ["bin", "lib", "lib64", "sbin"] {
            fs::create_dir_all(tree.join("usr").join(name))?;
            if !tree.join(name).exists() {
                std::os::unix::fs::symlink(format!("usr/{name}"), tree.join(name))?;
            }
        }
        for entry in fs::read_dir(self.downloads())? {
            let package = entry?.path();
            if package.extension().is_some_and(|extension| extension == "deb") {
                extract(&package, filter, tree)?;
                fs::remove_file(package)?;
            }
        }
        Ok(())
    }

    fn downloads(&self) -> PathBuf {
        self.state.path.join("archives")
    }

    fn apt(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").arg("-qq").arg("-c").arg(self.state.path.join("apt.conf"));
        command
    }
}

fn extract(package: &Path, filter: &[&str], tree: &Path) -> Result<()> {
    let mut dpkg =
        Command::new("dpkg-deb").arg("--fsys-tarfile").arg(package).stdout(Stdio::piped()).spawn()?;
    let unpacked = Command::new("tar")
        .args(["--extract", "--keep-directory-symlink", "--no-same-owner", "--wildcards", "--directory"])
        .arg(tree)
        .args(["doc", "info", "locale", "man"].map(|name| format!("--exclude=./usr/share/{name}")))
        .args(filter)
        .stdin(dpkg.stdout.take().context("dpkg-deb has no output")?)
        .run();
    let read = dpkg.wait()?;
    unpacked?;
    ensure!(read.success(), "dpkg-deb cannot read {}", package.display());
    Ok(())
}

fn mirror() -> Result<String> {
    let format = ["--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"];
    let mirrors = Command::new("apt-get").arg("indextargets").args(format).read()?;
    let first = mirrors.lines().next().map(Into::into);
    first.context("apt knows no Debian mirror: add one to its sources, and run `apt-get update`")
}
