//! Lets go of the programs that a tracer would break, before their first instruction.
//!
//! A thread can have one tracer, so debuggers and the sanitizers' leak check fail under another. And the kernel
//! withholds a set-user-ID program's privileges from the tracee of an ordinary user.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use object::{Object, ObjectSection, ReadCache};
use rustix::thread::CapabilitySet;

use super::{Call, Gadgets, Sysno};
use crate::elf::{FileId, Module};
use crate::files::{ReadAt, is_same};
use crate::machine::Register::Sp;
use crate::own::privilege;
use crate::process::{self, Waiting};
use crate::procfs::Proc;
use crate::ptrace::stop::Stopped;
use crate::ptrace::{TO_SYSTEM_CALL, Tracee, Trap};

const SANITIZERS: [&str; 3] = ["__asan_init", "__hwasan_init", "__lsan_init"];
const SANITIZER_LIBRARIES: [&str; 4] = ["libasan.", "liblsan.", "libhwasan.", "libclang_rt."];

#[derive(Clone, Copy)]
enum Need {
    Sanitizer,
    Debugger,
    Privileges,
}

/// What is known of each program, since a build runs the same few again and again.
#[derive(Default)]
pub(super) struct Exemptions(HashMap<FileId, Option<Need>>);

impl Exemptions {
    /// For a process that is stopped after its `exec`. Gives those that were let go, each with the reason, or `None`
    /// if it can stay.
    pub fn release(&mut self, tracee: Tracee) -> Option<Vec<(u32, String)>> {
        let (pid, proc) = (tracee.0, Proc::of(tracee.0));
        let need = match File::open(proc.executable()) {
            Ok(program) => {
                Ok(self.need(program).or_else(|| preloads_sanitizer(&proc).then_some(Need::Sanitizer))?)
            }
            Err(error) => Err(error),
        };
        let name = proc.status().unwrap_or_default().name;
        let mut released = Vec::new();
        let reason = match need {
            Ok(Need::Sanitizer) => format!("the sanitizer in {name} needs ptrace for a check of its own"),
            Ok(Need::Debugger) => {
                let reason = |pid| (pid, format!("it was left to {name}, which named it"));
                released.extend(named_pids(&proc).into_iter().filter(|pid| detach(*pid)).map(reason));
                format!("{name} uses ptrace itself, so it and its children were left alone")
            }
            Ok(Need::Privileges) => match execute_again(tracee, &proc) {
                Ok(()) => format!("{name} gains privileges, so it and its children were left alone"),
                Err(error) => {
                    format!("{name} ran without its privileges, as it was held by ptrace ({error:#})")
                }
            },
            Err(error) => format!(
                "the file of {name} cannot be read ({error}); if it is set-user-ID, it ran without its privileges"
            ),
        };
        tracee.detach();
        released.push((pid, reason));
        Some(released)
    }

    fn need(&mut self, program: File) -> Option<Need> {
        const MOST_KNOWN: usize = 4096;
        if is_denied_privileges(&program) {
            return Some(Need::Privileges);
        }
        if self.0.len() >= MOST_KNOWN {
            self.0.clear();
        }
        *self.0.entry(FileId::of(&program).ok()?).or_insert_with(|| {
            let module = Module::new(program, PathBuf::new(), None).ok()?;
            if module.links_to(&SANITIZERS) || has_sanitizer_linked_in(&module.file) {
                return Some(Need::Sanitizer);
            }
            module.links_to(&["ptrace"]).then_some(Need::Debugger)
        })
    }
}

/// A sanitizer starts from `.preinit_array`, which few other programs have. So few symbol tables are read.
fn has_sanitizer_linked_in(program: &File) -> bool {
    let cache = ReadCache::new(program);
    let elf = object::File::parse(&cache).ok().filter(|elf| elf.section_by_name(".preinit_array").is_some());
    let names = elf.and_then(|elf| elf.section_by_name(".strtab")?.data().ok()).unwrap_or_default();
    SANITIZERS.iter().any(|name| memchr::memmem::find(names, name.as_bytes()).is_some())
}

fn preloads_sanitizer(proc: &Proc) -> bool {
    // The loader takes the last of several.
    let list = proc.environment().into_iter().rfind(|it| it.starts_with(b"LD_PRELOAD=")).unwrap_or_default();
    SANITIZER_LIBRARIES.iter().any(|library| memchr::memmem::find(&list, library.as_bytes()).is_some())
}

/// The numbers that end its arguments, as in `-p 12` and `--pid=12`.
fn named_pids(proc: &Proc) -> Vec<u32> {
    let number = |argument: &Vec<u8>| {
        str::from_utf8(argument.rsplit(|byte| !byte.is_ascii_digit()).next()?).ok()?.parse().ok()
    };
    proc.arguments().iter().skip(1).filter_map(number).collect()
}

/// Lets go of a running process. False if it was not this thread's tracee.
fn detach(pid: u32) -> bool {
    // Only a stopped thread can be let go, and the debugger is about to stop them all anyway.
    let (mut seen, mut was_traced) = (foldhash::HashSet::default(), false);
    // A thread may start another before it stops.
    while let Some(tracee) = process::threads(pid).into_iter().find(|tid| seen.insert(*tid)).map(Tracee) {
        let waiting = Waiting::of(pid, tracee.0);
        if tracee.interrupt().is_ok()
            && let Ok(Some(thread)) = Stopped::settle(tracee, waiting, None)
        {
            thread.detach();
            was_traced = true;
        }
    }
    was_traced
}

fn is_denied_privileges(program: &File) -> bool {
    let sets_id = program.metadata().is_ok_and(|file| file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0);
    let has_capabilities = || rustix::fs::fgetxattr(program, "security.capability", &mut [0u8; 32]).is_ok();
    (sets_id || has_capabilities()) && !privilege::held().contains(CapabilitySet::SYS_PTRACE)
}

/// Has the process repeat its `exec` once it is let go, with the strings that the kernel has just put on its stack.
/// That takes one change to its registers, so it cannot be left half done.
fn execute_again(tracee: Tracee, proc: &Proc) -> Result<()> {
    let memory = proc.memory()?;
    let gadgets = Gadgets::find(&memory, &proc.mappings()?).ok().context("it has no code to call through")?;
    let path_at = proc.auxiliary_value(libc::AT_EXECFN).context("its path is unknown")?;
    let mut path = vec![0; libc::PATH_MAX as usize];
    memory.read_at(&mut path, path_at)?;
    let path =
        Path::new(std::ffi::OsStr::from_bytes(path.split(|byte| *byte == 0).next().unwrap_or_default()));
    let file = path.strip_prefix("/").map_or(proc.path("cwd").join(path), |rest| proc.root().join(rest));
    ensure!(is_same(&file.metadata()?, &proc.executable().metadata()?), "it was not started by its own path");

    // Until `exec` returns, its result would overwrite the registers.
    tracee.request(TO_SYSTEM_CALL, 0)?;
    ensure!(tracee.wait()? == Trap::SystemCall, "it did not stop");
    let registers = tracee.registers()?;
    let sp = registers.of_64_bits()?[Sp];
    let (arguments, count) = (sp + 8, memory.value_at::<u64>(sp)?);
    let call = Call(Sysno::execve, [path_at, arguments, arguments + 8 * (count + 1), 0, 0, 0]);
    Ok(tracee.set_registers(&gadgets.for_call(&registers, call, sp))?)
}
