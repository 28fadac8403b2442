//! Whether an interpreter was started so that it takes every object from `malloc`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use heaptrace_os::procfs::Proc;
use heaptrace_profile::Note;

/// Whether the heap that `caveat` warns of is not in use in this process.
pub fn is_switched_off(caveat: &Note, pid: u32) -> bool {
    match caveat {
        Note::PhpHeap => variable(pid, "USE_ZEND_ALLOC").is_some_and(|value| value == b"0"),
        Note::PythonPools => {
            variable(pid, "PYTHONMALLOC").is_some_and(|value| value.starts_with(b"malloc"))
                && !ignores_environment(&Proc::live(pid).map(|it| it.arguments()).unwrap_or_default())
        }
        _ => false,
    }
}

/// A process that is gone so soon is taken to have had the environment that heaptrace gives a command.
fn variable(pid: u32, name: &str) -> Option<Vec<u8>> {
    let found = Proc::live(pid).and_then(|it| it.variable(name));
    let is_gone = || Proc::live(pid).and_then(|it| it.statm()).is_none();
    found.or_else(|| std::env::var_os(name).filter(|_| is_gone()).map(OsString::into_vec))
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
