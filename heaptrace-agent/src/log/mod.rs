//! With descriptor 1022 open and no heaptrace, the library writes log-malloc2's log by itself.

mod sizes;

use core::ffi::{CStr, c_char, c_int};
use core::fmt::{self, Write};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use heaptrace_common::preload::LOG_DESCRIPTOR;
use heaptrace_common::probe::{Function, Role};

use self::sizes::{Size, Sizes};
use crate::arch::Frame;
use crate::forward::{self, Request};
use crate::hooks::{self, Hook};
use crate::linux::{self, BlockedSignals, elf};
use crate::lock::Lock;
use crate::thread;

const DEPTH: usize = 32;

static IS_ON: AtomicBool = AtomicBool::new(false);
/// glibc's `backtrace` and `backtrace_symbols`, once it is safe to call them, and the bounds of libgcc's code.
static UNWINDER: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

struct Log {
    /// The program may close the descriptor, and get its number for a file of its own.
    file: Option<(u64, u64)>,
    /// Of the process that the figures are of. A child of `vfork` has its heap, and so its figures.
    pid: u32,
    /// Zero after a fork.
    unforked: Option<&'static AtomicU32>,
    /// Every other process names itself before each record, and this one after.
    first_pid: u32,
    sizes: Sizes,
    live: Size,
    calls: [u64; 7],
    text: Text,
}

static LOG: Lock<Log> = Lock::new(Log {
    file: None,
    pid: 0,
    unforked: None,
    first_pid: 0,
    sizes: Sizes::new(),
    live: Size { requested: 0, usable: 0 },
    calls: [0; 7],
    text: Text { bytes: [0; _], length: 0 },
});

/// A record is written at once, so that those of several processes do not mix.
struct Text {
    bytes: [u8; 16 << 10],
    length: usize,
}

impl Text {
    /// `backtrace_symbols` puts a space before the address, which the log's own format lacks.
    fn frame(&mut self, name: &[u8]) {
        let start = self.length;
        self.line(name);
        if let Some(space) = self.bytes[start..self.length].windows(2).rposition(|pair| pair == b" [") {
            self.bytes.copy_within(start + space + 1..self.length, start + space);
            self.length -= 1;
        }
    }

    /// The end of the buffer is kept for the line that closes a record.
    fn line(&mut self, bytes: &[u8]) {
        if self.length + bytes.len() + 64 < self.bytes.len() {
            for (to, byte) in self.bytes[self.length..].iter_mut().zip(bytes) {
                *to = if byte.is_ascii_control() { b'?' } else { *byte };
            }
            self.length += bytes.len();
            let _ = self.write_char('\n');
        }
    }
}

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.bytes
            .get_mut(self.length..self.length + text.len())
            .ok_or(fmt::Error)?
            .copy_from_slice(text.as_bytes());
        self.length += text.len();
        Ok(())
    }
}

/// As `%p` writes it.
struct Pointer(usize);

impl fmt::Display for Pointer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { out.write_str("(nil)") } else { write!(out, "{:#x}", self.0) }
    }
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// False if the descriptor is not open.
pub fn start(unforked: &'static AtomicU32) -> bool {
    let mut log = LOG.lock();
    log.unforked = Some(unforked);
    log.file = linux::writable_file(LOG_DESCRIPTOR);
    IS_ON.store(log.file.is_some(), Relaxed);
    is_on()
}

/// The first `backtrace` loads a library, which must not happen inside one of the loader's own calls.
pub fn load_unwinder() {
    let Some((walk, name)) = elf::find_next(c"backtrace").zip(elf::find_next(c"backtrace_symbols")) else {
        return;
    };
    UNWINDER[1].store(name.address, Relaxed);
    UNWINDER[0].store(walk.address, Relaxed);
    thread::this().is_logging.set(true);
    drop(Backtrace::take(0));
    let code =
        elf::find_object(|object| object.find(c"_Unwind_Backtrace").and(object.code())).unwrap_or_default();
    UNWINDER[2].store(code.start, Relaxed);
    UNWINDER[3].store(code.end, Relaxed);
    thread::this().is_logging.set(false);
}

pub extern "C" fn finish() {
    if is_on() {
        record(|log| log.counts("FINI"));
        IS_ON.store(false, Relaxed);
    }
}

/// The names of the frames outside this library.
struct Backtrace {
    names: *const *const c_char,
    count: usize,
}

impl Backtrace {
    fn take(caller: usize) -> Option<Self> {
        type Walk = Option<extern "C" fn(*mut usize, c_int) -> c_int>;
        type Name = Option<extern "C" fn(*const usize, c_int) -> *const *const c_char>;
        let mut addresses = [0; DEPTH + 6];
        let [walk, name, start, end] = [0, 1, 2, 3].map(|index| UNWINDER[index].load(Relaxed));
        // libgcc allocates while it holds the lock that a walk takes.
        if (start..end).contains(&caller) {
            return None;
        }
        // SAFETY: each is null or that function, and they get a buffer of the stated length.
        let (walk, name) = unsafe {
            (core::mem::transmute::<usize, Walk>(walk)?, core::mem::transmute::<usize, Name>(name)?)
        };
        let count = walk(addresses.as_mut_ptr(), addresses.len() as c_int) as usize;
        let first = addresses[..count]
            .iter()
            .position(|address| address | 1 == caller | 1 && !hooks::is_ours(*address))?;
        let count = (count - first).min(DEPTH);
        let names = name(addresses[first..].as_ptr(), count as c_int);
        (!names.is_null()).then_some(Self { names, count })
    }

    fn names(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: there is a string for each frame.
        (0..self.count).map(|index| unsafe { CStr::from_ptr(*self.names.add(index)) }.to_bytes())
    }
}

impl Drop for Backtrace {
    fn drop(&mut self) {
        hooks::get(hooks::FREE).call([self.names.expose_provenance(), 0, 0, 0, 0, 0]);
    }
}

#[inline(never)]
pub fn handle(hook: &Hook, frame: &Frame) -> usize {
    let (thread, cookie) = (thread::this(), hook.cookie);
    let mut request = Request::of(cookie, frame);
    let old = request.block;
    if thread.is_logging.get()
        || cookie.heap_ending().is_some()
        || (cookie.is(Role::Free) && (old == 0 || forward::is_passed_on(frame, old)))
    {
        return forward::call(hook, frame);
    }
    if cookie.is(Role::Free) {
        record(|log| {
            let size = log.remove(old);
            write!(log.text, "+ free -{} {old:#x}", size.unwrap_or_default().requested)?;
            log.end_line(Function::Free, format_args!(""), size.is_none())
        });
        return forward::call_with(hook, frame, old);
    }
    // Another thread can have the old address before this call returns.
    let mut old_size = None;
    if old != 0 {
        record(|log| {
            old_size = log.sizes.remove(old);
            Ok(())
        });
    }
    thread.last_result.set(0);
    let result = forward::call_with(hook, frame, old);
    let address = request.new_block(cookie, frame, result);
    // A helper of the allocator's has called another of its functions, which was logged.
    let is_logged = thread.last_result.replace(!address) == !address && address != 0;
    let (Request { size, count, .. }, is_freed) = (request, address != 0 || request.frees_anyway(cookie));
    let blocked = BlockedSignals::new();
    thread.is_logging.set(true);
    let (backtrace, usable) = linux::keeping_errno(|| {
        (
            Backtrace::take(frame.return_address),
            if address == 0 { 0 } else { hook.usable_size(address) as u64 },
        )
    });
    thread.is_logging.set(false);
    record(|log| {
        let before = log.live.requested;
        match old_size {
            Some(old_size) if is_freed => log.subtract(old_size),
            Some(old_size) => log.sizes.insert(old, old_size),
            None => {}
        }
        if is_logged && old == 0 {
            return Ok(());
        }
        if address != 0 && !is_logged {
            let usable = usable.max(size);
            log.sizes.insert(address, Size { requested: size, usable });
            log.live = Size { requested: log.live.requested + size, usable: log.live.usable + usable };
        }
        let (function, new) = (Function::from_byte(cookie.function()).ok_or(fmt::Error)?, Pointer(address));
        if function == Function::Realloc {
            let (change, old_size) =
                (log.live.requested.wrapping_sub(before) as i64, old_size.unwrap_or_default());
            write!(log.text, "+ realloc {change} {} {new} ({} {size})", Pointer(old), old_size.requested)?;
        } else {
            write!(log.text, "+ {} {size} {new}", Function::NAMES[function as usize])?;
        }
        let (each, is_foreign) = (size.checked_div(count).unwrap_or(0), old != 0 && old_size.is_none());
        match function {
            Function::Calloc => log.end_line(function, format_args!(" ({count} {each})"), is_foreign)?,
            _ => log.end_line(function, format_args!(""), is_foreign)?,
        }
        match &backtrace {
            Some(backtrace) => {
                backtrace.names().for_each(|name| log.text.frame(name));
                Ok(())
            }
            None => writeln!(
                log.text,
                "[{:#x}]\n# INCOMPLETE the next frame could not be unwound",
                frame.return_address
            ),
        }
    });
    drop((backtrace, blocked));
    result
}

/// Writes what `fill` adds to the text, after the lines that open a process's log if this is its first record.
fn record(fill: impl FnOnce(&mut Log) -> fmt::Result) {
    let blocked = BlockedSignals::new();
    let log = &mut *LOG.lock();
    let is_new = log.pid == 0 || log.unforked.is_some_and(|mark| mark.swap(1, Relaxed) == 0);
    if is_new {
        // A forked child's figures start empty. Its copy of the old table may be half written.
        (log.pid, log.sizes, log.live, log.calls) = (linux::pid(), Sizes::new(), Size::default(), [0; _]);
        log.first_pid = linux::first_user(LOG_DESCRIPTOR);
    }
    log.text.length = 0;
    let (pid, first_pid) = (log.pid, log.first_pid);
    let compose = || {
        if pid != first_pid {
            writeln!(log.text, "# PROCESS {pid}")?;
        }
        if is_new {
            log.counts("INIT")?;
            write!(log.text, "# PID {pid}\n# NAME ")?;
            log.text.line(linux::read_line(c"/proc/self/comm", &mut [0; 32]).unwrap_or_default());
            writeln!(log.text, "# DEPTH {DEPTH}")?;
        }
        fill(log)?;
        if pid != first_pid { writeln!(log.text, "# PROCESS {first_pid}") } else { Ok(()) }
    };
    let _ = compose();
    let written = match linux::writable_file(LOG_DESCRIPTOR) == log.file {
        true => linux::write_all(LOG_DESCRIPTOR, &log.text.bytes[..log.text.length]),
        false => Err(None),
    };
    if let Err(signal) = written {
        signal.inspect(|signal| blocked.discard(*signal));
        IS_ON.store(false, Relaxed);
    }
}

impl Log {
    fn subtract(&mut self, size: Size) {
        self.live.requested = self.live.requested.saturating_sub(size.requested);
        self.live.usable = self.live.usable.saturating_sub(size.usable);
    }

    fn remove(&mut self, block: usize) -> Option<Size> {
        self.sizes.remove(block).inspect(|size| self.subtract(*size))
    }

    fn end_line(&mut self, function: Function, details: fmt::Arguments, is_foreign: bool) -> fmt::Result {
        self.calls[function as usize] += 1;
        let mark = if is_foreign { " !f" } else { "" };
        write!(self.text, " [{}:{}]{details}{mark} #", self.live.requested, self.live.usable)?;
        self.text.line(linux::read_line(c"/proc/self/statm", &mut [0; 128]).unwrap_or(b"0 0 0 0 0 0 0"));
        Ok(())
    }

    fn counts(&mut self, word: &str) -> fmt::Result {
        let [malloc, calloc, realloc, memalign, posix_memalign, valloc, free] = self.calls;
        writeln!(
            self.text,
            "+ {word} [{}:{}] malloc={malloc} calloc={calloc} realloc={realloc} \
             memalign={memalign}/{posix_memalign} valloc={valloc} free={free}",
            self.live.requested, self.live.usable
        )
    }
}
