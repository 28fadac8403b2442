//! A guest's kernel, and the initial RAM file system that is its whole root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::system::{Release, System};
use crate::cache;
use crate::debian::Archive;
use crate::shell::Run;

/// busybox supplies the commands that these lack.
const PACKAGES: &[&str] =
    &["bash", "busybox", "coreutils", "dash", "libjemalloc2", "libstdc++6", "musl", "util-linux"];

/// Enough to mount the host's directories, and to swap.
const MODULES: &[&str] = &[
    "9p",
    "9pnet",
    "9pnet_virtio",
    "fscache",
    "netfs",
    "virtio",
    "virtio_mmio",
    "virtio_pci*",
    "virtio_ring",
    "zram",
    "zsmalloc",
    "lz4*",
    "lzo*",
    "zstd*",
];

pub struct Image {
    pub kernel: PathBuf,
    /// The kernel unpacks archives that follow one another.
    archives: [PathBuf; 2],
}

impl Image {
    pub fn prepare(system: System, extra_packages: &[String]) -> Result<Self> {
        let kernel =
            cache::once(&format!("kernel-{system}"), MODULES, |directory| kernel(system, directory))?;
        let (release, allocators) = match system.release {
            Release::Bookworm => (Release::Bookworm, ["libmimalloc2.0", "libtcmalloc-minimal4"]),
            Release::Trixie | Release::TrixieBackports => {
                (Release::Trixie, ["libmimalloc3", "libtcmalloc-minimal4t64"])
            }
        };
        let system = System { release, ..system };
        let mut packages = [PACKAGES, &allocators].concat();
        packages.extend(extra_packages.iter().map(String::as_str));
        let root = cache::once(&format!("root-{system}"), &packages, |directory| {
            let tree = tempfile::tempdir_in(directory)?;
            archive(system)?.unpack_with_dependencies(&packages, &["--exclude=gconv"], tree.path())?;
            pack(tree.path(), File::create(directory.join("cpio"))?)
        })?;
        Ok(Self { kernel: kernel.join("vmlinuz"), archives: [root.join("cpio"), kernel.join("cpio")] })
    }

    /// Writes the root file system, with `overlay` on top. It is not compressed: an emulated CPU
    /// copies much faster than it inflates.
    pub fn write_initramfs(&self, overlay: &Path, path: &Path) -> Result<()> {
        let mut initramfs = File::create(path)?;
        for archive in &self.archives {
            std::io::copy(&mut File::open(archive)?, &mut initramfs)?;
        }
        pack(overlay, initramfs)
    }
}

pub fn archive(system: System) -> Result<Archive> {
    Archive::open(system.release.name(), system.arch.names().debian)
}

fn kernel(system: System, directory: &Path) -> Result<()> {
    let archive = archive(system)?;
    let packages = archive.dependencies(system.arch.names().kernel)?;
    let package =
        packages.iter().find(|name| name.starts_with("linux-image-")).context("no kernel package")?;
    let version = package.trim_start_matches("linux-image-");
    // Newer kernels keep the image and the modules in packages of their own.
    let parts = archive.dependencies(package)?;
    let parts = parts.iter().filter(|name| name.ends_with(version));
    let parts: Vec<&str> = parts.chain([package]).map(String::as_str).collect();
    let tree = tempfile::tempdir_in(directory)?;
    archive.unpack(&parts, &["--exclude=drivers/[ac-u]*", "--exclude=*.dtb"], tree.path())?;
    let places = [format!("usr/lib/modules/{version}/vmlinuz"), format!("boot/vmlinuz-{version}")];
    let image = places.iter().map(|place| tree.path().join(place)).find(|path| path.is_file());
    fs::rename(image.with_context(|| format!("{package} holds no kernel"))?, directory.join("vmlinuz"))?;
    let mut prune = Command::new("find");
    prune.arg(tree.path()).args(["-type", "f"]);
    for module in MODULES {
        prune.args(["!", "-name", &format!("{module}.ko*")]);
    }
    prune.args(["-delete", "-o", "-type", "d", "-path", "*/modules/*", "-empty", "-delete"]).run()?;
    pack(tree.path(), File::create(directory.join("cpio"))?)
}

fn pack(tree: &Path, output: File) -> Result<()> {
    let script = "find . -mindepth 1 -print0 | cpio --create --null --quiet --format=newc --owner=0:0";
    Command::new("bash").args(["-o", "pipefail", "-c", script]).current_dir(tree).stdout(output).run()
}
