//! What a report makes of Python's frames: whose code each is, and which native frames are the interpreter's.

use std::sync::Arc;

use super::frame::file_name;
use super::{Frame, Site};

/// The `module` of a Python frame.
pub const MODULE: &str = "[python]";
/// Among a process's allocators, it says that small objects are counted.
pub const POOLS: &str = "pymalloc";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    User,
    Package,
    /// Or the script that an installer wrote to start a package.
    StandardLibrary,
    /// Or a library of the system's, or of the interpreter's environment.
    Native,
}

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

impl Frame {
    pub(crate) fn is_python(&self) -> bool {
        self.module.as_deref() == Some(MODULE)
    }

    fn path(&self) -> &str {
        if self.is_python() { &self.file } else { &self.module }.as_deref().unwrap_or_default()
    }

    /// The package or the standard module that has the code, or else its file.
    pub(crate) fn package(&self) -> &str {
        let below = in_packages(self.path()).or_else(|| in_standard_library(self.path()));
        below.and_then(|path| path.split(['/', '.']).next()).unwrap_or_else(|| file_name(self.path()))
    }

    /// `prefix` is the directory that the interpreter is installed under.
    pub(super) fn owner(&self, prefix: &str) -> Owner {
        let (path, function) = (self.path(), self.function.as_deref().unwrap_or_default());
        let is_installed = in_packages(path).is_some();
        if !self.is_python() {
            let in_libraries =
                |top: &&str| path.strip_prefix(top).is_some_and(|rest| rest.starts_with("/lib"));
            let is_others =
                is_installed || is_interpreter(path) || ["", "/usr", prefix].iter().any(in_libraries);
            return if is_others || path.is_empty() || in_standard_library(path).is_some() {
                Owner::Native
            } else {
                Owner::User
            };
        }
        // `dataclasses` and `namedtuple` write methods for the user's classes.
        let is_generated = path == "<string>" && (function.starts_with("__") || function == "<lambda>");
        let is_launcher = function == "<module>"
            && path.rsplit_once('/').is_some_and(|(at, name)| at.ends_with("/bin") && !name.contains('.'));
        match is_installed {
            true => Owner::Package,
            false
                if path.is_empty() || is_generated || is_launcher || in_standard_library(path).is_some() =>
            {
                Owner::StandardLibrary
            }
            false => Owner::User,
        }
    }

    pub(crate) fn is_interpreters(&self) -> bool {
        self.module.as_deref().is_some_and(is_interpreter)
    }
}

/// The directory that the interpreter of a stack is installed under. `None` if it has no Python frame.
pub(super) fn prefix(frames: &[Arc<Frame>]) -> Option<&str> {
    let evaluator =
        frames[frames.iter().position(|frame| frame.is_python())?..].iter().find(|frame| !frame.is_python());
    Some(evaluator.and_then(|frame| frame.module.as_deref()?.rsplitn(3, '/').nth(2)).unwrap_or_default())
}

impl Site {
    /// What the caller, a line of Python, called in a library.
    pub(crate) fn library_call(&self) -> Option<&Frame> {
        let inner =
            self.frames.get(..self.caller).filter(|_| self.caller_frame().is_some_and(Frame::is_python))?;
        inner.iter().rfind(|frame| !frame.is_interpreters() && !frame.inlined).map(|frame| &**frame)
    }

    /// Takes the interpreter's own frames out of a stack that has Python's.
    pub(crate) fn fold_interpreter(&mut self) {
        if self.frames.iter().any(|frame| frame.is_python()) {
            let caller = self.frames.get(self.caller).cloned();
            let is_caller =
                |frame: &Arc<Frame>| caller.as_ref().is_some_and(|caller| Arc::ptr_eq(caller, frame));
            self.caller = self
                .frames
                .iter()
                .take(self.caller)
                .filter(|frame| !frame.is_interpreters() || is_caller(frame))
                .count();
            self.frames.retain(|frame| !frame.is_interpreters() || is_caller(frame));
        }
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
        ] {
            let [file, function, module] = [file, function, MODULE].map(|text| Some(text.into()));
            let frame = Frame { file, function, module, ..Frame::default() };
            assert_eq!((frame.owner("/opt/conda"), frame.package()), (owner, package), "{frame:?}");
        }
        let native =
            |module: &str| Frame { module: Some(module.into()), ..Frame::default() }.owner("/opt/conda");
        let modules = [
            "/srv/app/_fast.so",
            "/opt/conda/lib/libz.so.1",
            "/usr/lib/libz.so.1",
            "/opt/conda/bin/python3.12",
        ];
        assert_eq!(modules.map(native), [User, Native, Native, Native]);
    }
}
