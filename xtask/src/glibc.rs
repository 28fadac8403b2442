//! `cargo xtask glibc`: checks the arena statistics and the tracer against other releases of glibc, on x86.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::debian::Archive;
use crate::shell::{Run, note, say};
use crate::{cache, test};

/// Numbers are conda-forge's sysroots, which are Red Hat's builds. Names are Debian's releases.
const BUILDS: [&str; 9] =
    ["2.17", "2.28", "bullseye", "2.34", "bookworm", "2.39", "trixie", "sid", "experimental"];

/// The modules of tests/tests that are traced on the oldest and the newest of the builds that are tried.
const EXACTNESS: [&str; 3] = ["exact_calls", "exact_lifetimes", "exact_threads"];

/// Tells the harness how to build a program for another glibc: one of gcc's flags a line.
const FLAGS: &str = "HEAPTRACE_TEST_GLIBC_FLAGS";

#[derive(clap::Args)]
pub struct Args {
    /// The builds to try [default: all]
    #[arg(value_parser = BUILDS)]
    builds: Vec<String>,
    /// The tests of tests/tests/arenas to run
    #[arg(last = true, default_values = ["figures::", "corrupt", "blocks::"])]
    tests: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "these builds of glibc run only on x86_64; use `cargo xtask guest` here"
    );
    let chosen = [&["--quiet".into()], &args.tests[..]].concat();
    let (mut summary, mut failed) = (Vec::new(), false);
    let mut traceable = Vec::new();
    for build in
        BUILDS.into_iter().filter(|build| args.builds.is_empty() || args.builds.iter().any(|b| b == build))
    {
        let (root, links) = match fetch(build) {
            // That suite has a glibc only while a new release is on its way.
            Err(error) if build == "experimental" && args.builds.is_empty() => {
                summary.push(format!("{build}: NOT TRIED: {error:#}"));
                continue;
            }
            fetched => fetched?,
        };
        for (link, flags) in links {
            let name = format!("glibc 2.{} ({build}), {link}", minor_version(&root)?);
            note(format!("== {name}"));
            // The kernel's headers are this machine's.
            let flags = format!(
                "-DSAME_GLIBC\n--sysroot={}\n-idirafter/usr/include\n-idirafter/usr/include/x86_64-linux-gnu\n{}",
                root.display(),
                flags.join("\n")
            );
            let passed = test::end_to_end(&["arenas".into()], &chosen, &[(FLAGS, &flags)]).is_ok();
            summary.push(format!("{name}: {}", if passed { "passed" } else { "FAILED" }));
            failed |= !passed;
            traceable.extend((link == "shared").then_some((minor_version(&root)?, name, flags)));
        }
    }
    traceable.sort();
    let newest = traceable.pop();
    for (_, name, flags) in traceable.into_iter().take(1).chain(newest) {
        note(format!("== {name}, traced"));
        // Before 2.34, `dlopen` is in a library of its own.
        let flags = format!("{flags}\n-ldl");
        // One way of attaching is enough: the probes sit in the same places.
        let arguments = ["--quiet", "--skip=::tracefs"].map(String::from);
        let preloaded =
            ["--quiet", "every_function", "sixteen_threads", "forks_among", "come_and_go", "both_logs"];
        let outcome = test::end_to_end(&EXACTNESS.map(String::from), &arguments, &[(FLAGS, &flags)])
            .and(test::end_to_end(&["preload".into()], &preloaded.map(String::from), &[(FLAGS, &flags)]));
        summary.push(format!("{name}, traced: {}", if outcome.is_ok() { "passed" } else { "FAILED" }));
        failed |= outcome.is_err();
    }
    summary.iter().for_each(say);
    ensure!(!failed, "some tests failed");
    Ok(())
}

/// A sysroot, and each way to link a program in it, as a name and gcc's flags.
type Sysroot = (PathBuf, Vec<(&'static str, Vec<String>)>);

/// Fetches the builds that always exist.
pub fn prepare() -> Result<()> {
    BUILDS.into_iter().filter(|build| *build != "experimental").try_for_each(|build| fetch(build).map(drop))
}

fn fetch(build: &str) -> Result<Sysroot> {
    if build.starts_with("2.") { conda(build) } else { debian(build) }
}

fn conda(version: &str) -> Result<Sysroot> {
    let directory = cache::once(&format!("glibc-{version}"), version, |directory| {
        let mut create = Command::new("micromamba");
        create.args(["create", "--quiet", "--yes", "--no-deps", "--channel=conda-forge", "--prefix"]);
        create.arg(directory.join("conda")).arg(format!("sysroot_linux-64={version}"));
        create.run().context("conda-forge's builds of glibc need micromamba on the PATH")
    })?;
    let root = directory.join("conda/x86_64-conda-linux-gnu/sysroot");
    let start_files = format!("-B{}", root.join("usr/lib64").display());
    let shared = [shared(&root.join("lib64"), "ld-linux-x86-64.so.2"), vec![start_files.clone()]].concat();
    let links = vec![("shared", shared), ("static", alone(&root, start_files)?)];
    Ok((root, links))
}

fn debian(release: &str) -> Result<Sysroot> {
    let packages = ["libc6", "libc6-dev", "libc6-i386", "libc6-dev-i386"];
    let root = cache::once(&format!("glibc-{release}"), packages, |directory| {
        fs::create_dir_all(directory.join("usr/lib32"))?;
        symlink("usr/lib32", directory.join("lib32"))?;
        Archive::open(release, "amd64")?.unpack(&packages, &["--exclude=gconv"], directory)?;
        // An absolute link would lead out of the sysroot, to this machine's own glibc.
        for entry in ["usr/lib64", "usr/lib/x86_64-linux-gnu"]
            .iter()
            .flat_map(|lib| fs::read_dir(directory.join(lib)))
            .flatten()
        {
            let link = entry?.path();
            if let Ok(target) = fs::read_link(&link)
                && let Ok(inside) = target.strip_prefix("/")
            {
                fs::remove_file(&link)?;
                symlink(directory.join(inside), link)?;
            }
        }
        Ok(())
    })?;
    let (lib, lib32) = (root.join("usr/lib/x86_64-linux-gnu"), root.join("usr/lib32"));
    let start_files = format!("-B{}", lib.display());
    // gcc's own 32-bit libraries conflict with the cross compilers, and this program needs none of them.
    let mut narrow = ["-m32", "-no-pie", "-fno-pie", "-nostdlib"].map(String::from).to_vec();
    narrow.push(format!("-I{}", root.join("usr/include/x86_64-linux-gnu").display()));
    let files = ["crt1.o", "crti.o", "libpthread.so.0", "libc.so.6", "libc_nonshared.a", "crtn.o"];
    narrow.extend(files.map(|file| lib32.join(file).display().to_string()));
    narrow.extend(shared(&lib32, "ld-linux.so.2"));
    let links = vec![
        ("shared", [shared(&lib, "ld-linux-x86-64.so.2"), vec![start_files.clone()]].concat()),
        ("static", alone(&root, start_files)?),
        ("32-bit", narrow),
    ];
    Ok((root, links))
}

/// The older kind of search path also serves the libraries that libc loads by itself.
fn shared(lib: &Path, loader: &str) -> Vec<String> {
    let lib = lib.display();
    vec![
        format!("-L{lib}"),
        format!("-Wl,--disable-new-dtags,-rpath={lib},-rpath-link={lib},--dynamic-linker={lib}/{loader}"),
    ]
}

fn alone(root: &Path, start_files: String) -> Result<Vec<String>> {
    // This machine's unwinder refers to a function of 2.35. These tests never unwind.
    let stand_in = (minor_version(root)? < 35).then(|| "-Wl,--defsym=_dl_find_object=abort".into());
    Ok(["-static".into(), start_files].into_iter().chain(stand_in).collect())
}

fn minor_version(root: &Path) -> Result<u32> {
    let features = fs::read_to_string(root.join("usr/include/features.h"))?;
    let version = features.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["#define", "__GLIBC_MINOR__", minor] => minor.parse().ok(),
        _ => None,
    });
    version.context("features.h names no version")
}
