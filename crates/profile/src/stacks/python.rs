//! Whose code each frame of a Python program is, and which native frames are the interpreter's.

use std::sync::LazyLock;

use foldhash::HashMap;

use super::frame::file_name;
use super::languages::Owner;
use crate::Frame;

/// Among a process's allocators, it says that small objects are counted.
pub const POOLS: &str = "pymalloc";

/// By its name, the file holds nothing but CPython. A program that embeds it has code of its own too.
pub fn is_interpreter(module: &str) -> bool {
    let name = file_name(module);
    let rest = name.strip_prefix("lib").unwrap_or(name).strip_prefix("python");
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('3') && !rest.contains("cpython"))
}

/// The path below the directory that packages are installed in.
fn in_packages(path: &str) -> Option<&str> {
    ["/site-packages/", "/dist-packages/"].iter().find_map(|directory| Some(path.rsplit_once(directory)?.1))
}

fn in_standard_library(path: &str) -> Option<&str> {
    let below = ["/lib/python3.", "/lib64/python3."]
        .iter()
        .find_map(|start| path.split_once(start)?.1.split_once('/'));
    let frozen = || path.strip_prefix("<frozen ")?.strip_suffix('>');
    below.map(|(_, path)| path.trim_start_matches("lib-dynload/")).or_else(frozen)
}

/// A bundle such as PyInstaller's has all code under one directory, or names it by relative paths. Only its top-level name
/// then tells whose it is.
fn in_bundle(path: &str) -> Option<(&str, Owner)> {
    static KNOWN: LazyLock<HashMap<&str, Owner>> = LazyLock::new(|| {
        let names = |(list, owner): (&'static str, Owner)| {
            let lines = list.lines().filter(|line| !line.starts_with('#'));
            lines.flat_map(str::split_whitespace).map(move |name| (name, owner))
        };
        let lists = include_str!("python_modules.txt").split("\n\n");
        lists.zip([Owner::StandardLibrary, Owner::Package]).flat_map(names).collect()
    });
    let unpacked = || Some(path.rsplit_once("/_MEI")?.1.split_once('/')?.1);
    let below = match path.starts_with('/') {
        true if path.ends_with(".py") => return None,
        true => path.split_once("/_internal/").map(|(_, below)| below).or_else(unpacked)?,
        false => path,
    };
    let name = below.split(['/', '.']).next()?;
    let is_loader = name.starts_with("pyimod0") || name.starts_with("pyi_rth_") || name == "PyInstaller";
    Some((below, if is_loader { Owner::StandardLibrary } else { *KNOWN.get(name)? }))
}

/// The package or the standard module that a file is part of.
pub(super) fn package(path: &str) -> Option<&str> {
    let extension = || Some(path.rsplit_once("/lib-dynload/")?.1);
    let below = in_packages(path).or_else(|| in_standard_library(path)).or_else(extension);
    below.or_else(|| Some(in_bundle(path)?.0))?.split(['/', '.']).next()
}

/// The source file is neither a package's nor the standard library's.
pub fn is_users(path: &str) -> bool {
    package(path).is_none()
}

/// Of a native frame in a Python's stack. `interpreter` is the file that holds that Python.
pub(super) fn native_owner(path: &str, interpreter: &str) -> Owner {
    let (directory, name) = interpreter.rsplit_once('/').unwrap_or_default();
    let prefix = directory.rsplit_once('/').unwrap_or_default().0;
    // A bundle keeps every library that it needs with libpython.
    let is_bundled = name.starts_with("libpython")
        && path.strip_prefix(directory).is_some_and(|rest| rest.starts_with('/') && rest.contains(".so"));
    let in_libraries = |top: &&str| path.strip_prefix(top).is_some_and(|rest| rest.starts_with("/lib"));
    let is_others =
        package(path).is_some() || is_interpreter(path) || ["", "/usr", prefix].iter().any(in_libraries);
    if is_others || is_bundled || path.is_empty() { Owner::Native } else { Owner::User }
}

pub(super) fn owner(frame: &Frame) -> Owner {
    let (path, function) =
        (frame.file.as_deref().unwrap_or_default(), frame.function.as_deref().unwrap_or_default());
    // `dataclasses` and `namedtuple` write methods for the user's classes, and numpy its own front functions.
    let is_generated = (path == "<string>" && (function.starts_with("__") || function == "<lambda>"))
        || path == "<__array_function__ internals>";
    let is_launcher = function == "<module>"
        && path.rsplit_once('/').is_some_and(|(at, name)| at.ends_with("/bin") && !name.contains('.'));
    match in_packages(path) {
        Some(_) => Owner::Package,
        None if path.is_empty() || is_generated || is_launcher || in_standard_library(path).is_some() => {
            Owner::StandardLibrary
        }
        None => in_bundle(path).map_or(Owner::User, |(_, owner)| owner),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_file_has_its_owner_and_package() {
        use Owner::*;
        for (file, function, owner, package) in [
            ("/srv/app/views.py", "index", User, "views.py"),
            ("/srv/app/lib/python3/tool.py", "main", User, "tool.py"),
            ("<string>", "<module>", User, "<string>"),
            ("/srv/bin/worker.py", "<module>", User, "worker.py"),
            ("/srv/venv/lib/python3.12/site-packages/numpy/_core/numeric.py", "ones", Package, "numpy"),
            ("/usr/lib/python3/dist-packages/six.py", "b", Package, "six"),
            ("/usr/lib/python3.11/json/decoder.py", "decode", StandardLibrary, "json"),
            ("<frozen importlib._bootstrap>", "_load", StandardLibrary, "importlib"),
            ("<string>", "__init__", StandardLibrary, "<string>"),
            ("/srv/venv/bin/gunicorn", "<module>", StandardLibrary, "gunicorn"),
            ("json/decoder.py", "decode", StandardLibrary, "json"),
            ("/tmp/_MEI1a2b/json/decoder.pyc", "decode", StandardLibrary, "json"),
            ("numpy/_core/numeric.py", "ones", Package, "numpy"),
            ("shop/views.py", "index", User, "views.py"),
            ("/srv/app/_internal/logging.py", "note", User, "logging.py"),
        ] {
            let [file, function, module] = [file, function, "[python]"].map(|text| Some(text.into()));
            let frame = Frame { file, function, module, ..Frame::default() };
            assert_eq!((super::owner(&frame), frame.package()), (owner, package), "{frame:?}");
        }
        let native = |module| native_owner(module, "/opt/conda/bin/python3.12");
        let modules = [
            "/srv/app/_fast.so",
            "/opt/conda/lib/libz.so.1",
            "/usr/lib/libz.so.1",
            "/opt/conda/bin/python3.12",
        ];
        assert_eq!(modules.map(native), [User, Native, Native, Native]);
        let bundled = |module| native_owner(module, "/srv/app/_internal/libpython3.11.so.1.0");
        assert_eq!(["/srv/app/_internal/libz.so.1", "/srv/plugins/own.so"].map(bundled), [Native, User]);
    }
}
