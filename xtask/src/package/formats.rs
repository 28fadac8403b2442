//! Packs the staged files as a Debian package, an RPM package, a tarball and an OCI image.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::workspace;
use serde_json::{Value, json};

use super::{DOC, VERSION, copy, write};
use crate::guest::Arch;
use crate::shell::Run;

const SUMMARY: &str = "says why the memory of a process, a service or a container grows";
const DESCRIPTION: &str = "heaptrace names the kind of memory that grows, the variable that holds it and
the code that allocated it. It needs no restart, and does not pause the process.";

/// The files of one architecture.
pub struct Packages {
    pub deb: PathBuf,
    pub rpm: PathBuf,
    pub tarball: PathBuf,
    pub image: PathBuf,
}

impl Packages {
    /// `root` has the files as they are installed.
    pub fn build(root: &Path, arch: Arch) -> Result<Self> {
        let (out, (rpm, platform)) = (workspace().join("target/package"), names(arch));
        fs::create_dir_all(&out)?;
        let packages = Self {
            deb: out.join(format!("heaptrace_{VERSION}_{}.deb", arch.names().debian)),
            rpm: out.join(format!("heaptrace-{VERSION}-1.{rpm}.rpm")),
            tarball: out.join(format!("heaptrace-{VERSION}-{}.tar.gz", arch.names().own)),
            image: out.join(format!("heaptrace-{VERSION}-{}.oci.tar", arch.names().own)),
        };
        let rename = format!("--transform=s,^usr,heaptrace-{VERSION},");
        tar(root, &packages.tarball).args(["--gzip", &rename, "usr"]).run()?;
        image(root, platform, &packages.image)?;
        build_rpm(root, rpm, &packages.rpm)?;
        // It adds its own files to the root.
        deb(root, arch, &packages.deb)?;
        Ok(packages)
    }

    pub fn paths(&self) -> [&Path; 4] {
        [&self.deb, &self.rpm, &self.tarball, &self.image].map(PathBuf::as_path)
    }
}

/// RPM's name of an architecture, and that of images.
fn names(arch: Arch) -> (&'static str, Value) {
    match arch {
        Arch::X86_64 => ("x86_64", json!({ "os": "linux", "architecture": "amd64" })),
        Arch::Aarch64 => ("aarch64", json!({ "os": "linux", "architecture": "arm64" })),
        Arch::Armhf => ("armv7hl", json!({ "os": "linux", "architecture": "arm", "variant": "v7" })),
    }
}

fn tar(directory: &Path, archive: &Path) -> Command {
    let mut tar = Command::new("tar");
    tar.current_dir(directory).args(["--create", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    tar.args(["--mode=u+w,go-w,a+rX", "--file"]).arg(archive);
    tar
}

fn deb(root: &Path, arch: Arch, package: &Path) -> Result<()> {
    let size = Command::new("du").args(["-sk", "--apparent-size"]).arg(root).read()?;
    let size = size.split_whitespace().next().context("du gave no size")?;
    let maintainer = match (std::env::var("DEBFULLNAME"), std::env::var("DEBEMAIL")) {
        (Ok(name), Ok(address)) => format!("{name} <{address}>"),
        _ => "The heaptrace project".into(),
    };
    let control = format!(
        "Package: heaptrace\nVersion: {VERSION}\nArchitecture: {}\nMaintainer: {maintainer}\nInstalled-Size: {size}\n\
         Section: devel\nPriority: optional\nDescription: {SUMMARY}\n {}",
        arch.names().debian,
        DESCRIPTION.replace('\n', "\n ")
    );
    let sums =
        Command::new("find").current_dir(root).args("usr lib -type f -exec md5sum {} +".split(' ')).read()?;
    write(&root.join("DEBIAN/md5sums"), &sums)?;
    write(&root.join("DEBIAN/control"), &control)?;
    for script in ["postinst", "prerm"] {
        copy(&workspace().join("packaging/debian").join(script), &root.join("DEBIAN").join(script))?;
    }
    // Whatever the umask is.
    Command::new("chmod").args(["-R", "u+w,go-w,a+rX,g-s"]).arg(root).run()?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .arg(root)
        .arg(package)
        .read()
        .map(drop)
}

fn build_rpm(root: &Path, arch: &str, package: &Path) -> Result<()> {
    let (work, licence) = (tempfile::tempdir()?, env!("CARGO_PKG_LICENSE"));
    let spec = format!(
        r#"Name: heaptrace
Version: {VERSION}
Release: 1
Summary: {SUMMARY}
License: ({licence}) AND LGPL-2.1-or-later
AutoReqProv: no
%define __os_install_post %{{nil}}
%define _build_id_links none
%define _binary_payload w6.gzdio
%description
{DESCRIPTION}
%install
cp -R "$STAGED/usr" %{{buildroot}}/
cp -R "$STAGED/lib" %{{buildroot}}/usr/
mv %{{buildroot}}/usr/share/zsh/vendor-completions %{{buildroot}}/usr/share/zsh/site-functions
chmod -R u+w,go-w,a+rX %{{buildroot}}
(cd %{{buildroot}} && find . -type f ! -path './{DOC}/*' ! -path './usr/lib/heaptrace/*' | cut -c2-) >files
%files -f files
%defattr(-,root,root)
/{DOC}
/usr/lib/heaptrace"#
    );
    write(&work.path().join("heaptrace.spec"), &spec)?;
    let mut build = Command::new("rpmbuild");
    build.current_dir(&work).env("STAGED", root).args([
        "-bb",
        "--quiet",
        "--target",
        &format!("{arch}-linux"),
        "heaptrace.spec",
    ]);
    for (name, value) in [
        ("_topdir", work.path()),
        ("_dbpath", work.path()),
        ("_rpmdir", work.path()),
        ("_rpmfilename", "built.rpm".as_ref()),
    ] {
        build.arg("--define").arg(format!("{name} {}", value.display()));
    }
    build.read().context("an RPM package needs rpmbuild: run `cargo xtask setup package`")?;
    copy(&work.path().join("built.rpm"), package)
}

/// An OCI layout with one layer. It also has the manifest that older versions of `docker load` look for.
fn image(root: &Path, platform: Value, archive: &Path) -> Result<()> {
    let (files, layout) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (draft, name) = (layout.path().join("draft"), format!("heaptrace:{VERSION}"));
    let store = |media_type: &str| {
        let (sum, size) =
            (Command::new("sha256sum").arg(&draft).read()?[..64].to_owned(), draft.metadata()?.len());
        let path = format!("blobs/sha256/{sum}");
        copy(&draft, &layout.path().join(&path))?;
        let media_type = format!("application/vnd.oci.image.{media_type}");
        anyhow::Ok((
            json!({ "mediaType": media_type, "digest": format!("sha256:{sum}"), "size": size }),
            path,
        ))
    };
    let store_json =
        |media_type, value: Value| write(&draft, &value.to_string()).and_then(|()| store(media_type));

    copy(&root.join("usr/bin/heaptrace"), &files.path().join("heaptrace"))?;
    copy(&root.join(DOC).join("copyright"), &files.path().join("copyright"))?;
    tar(files.path(), &draft).args(["copyright", "heaptrace"]).run()?;
    let (layer, layer_path) = store("layer.v1.tar")?;
    let mut config = platform.clone();
    config["config"] = json!({ "Entrypoint": ["/heaptrace"], "Cmd": ["why"], "Env": ["PATH=/"] });
    config["rootfs"] = json!({ "type": "layers", "diff_ids": [layer["digest"]] });
    let (config, config_path) = store_json("config.v1+json", config)?;
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": media_type, "config": config, "layers": [layer] });
    let (mut manifest, _) = store_json("manifest.v1+json", manifest)?;
    manifest["platform"] = platform;
    manifest["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
    for (file, value) in [
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ("index.json", json!({ "schemaVersion": 2, "manifests": [manifest] })),
        ("manifest.json", json!([{ "Config": config_path, "RepoTags": [name], "Layers": [layer_path] }])),
    ] {
        write(&layout.path().join(file), &value.to_string())?;
    }
    tar(layout.path(), archive).args(["blobs", "index.json", "manifest.json", "oci-layout"]).run()
}
