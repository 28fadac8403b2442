//! Whether an interpreter was started so that it takes every object from `malloc`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use heaptrace_os::target::process;
use heaptrace_profile::caveat::Caveat;

/// Whether the heap that `caveat` warns of is not in use in this process.
pub fn is_switched_off(caveat: &Caveat, pid: u32) -> bool {
    match caveat {
        Caveat::PhpHeap => variable(pid, "USE_ZEND_ALLOC").is_some_and(|value| value == b"0"),
        Caveat::PythonPools => {
            variable(pid, "PYTHONMALLOC").is_some_and(|value| value.starts_with(b"malloc"))
                && !ignores_environment(&words(pid, "cmdline").unwrap_or_default())
        }
        _ => false,
    }
}

/// `None` once the process has exited.
fn words(pid: u32, file: &str) -> Option<Vec<Vec<u8>>> {
    let bytes = std::fs::read(process::live_directory(pid)?.join(file)).ok().filter(|it| !it.is_empty());
    let bytes = bytes.or_else(|| process::stat(pid).filter(|stat| stat.vsize > 0).map(|_| Vec::new()))?;
    Some(bytes.split(|byte| *byte == 0).map(Into::into).collect())
}

/// A process that is gone so soon is taken to have had the environment that heaptrace gives a command.
fn variable(pid: u32, name: &str) -> Option<Vec<u8>> {
    let Some(settings) = words(pid, "environ") else { return std::env::var_os(name).map(OsString::into_vec) };
    settings.iter().find_map(|it| Some(it.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?.into()))
}

/// Python's `-E` and `-I`.
fn ignores_environment(command: &[Vec<u8>]) -> bool {
    let mut arguments = command.iter().skip(1);
    while let Some(letters) = arguments.next().and_then(|argument| argument.strip_prefix(b"-")) {
        match letters.iter().position(|letter| b"EIcmWX-".contains(letter)).map(|at| &letters[at..]) {
            Some([b'E' | b'I', ..]) => return true,
            Some([b'c' | b'm', ..]) => break,
            Some(b"W" | b"X") => drop(arguments.next()),
            _ => {}
        }
    }
    false
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_pythons_own_options_count() {
        let ignores =
            |line: &str| super::ignores_environment(&line.split(' ').map(Into::into).collect::<Vec<_>>());
        assert_eq!(["py -I a.py", "py -X dev -uE a.py", "py -Es"].map(ignores), [true; 3]);
        assert_eq!(
            ["py a.py -I", "py -m pip -I", "py -Wignore::ImportWarning", "py"].map(ignores),
            [false; 4]
        );
    }
}
