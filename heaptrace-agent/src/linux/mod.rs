//! All that is particular to Linux: system calls here, and the dynamic loader in [`elf`].
//!
//! The calls bypass libc, whose functions set `errno`, can be cancelled, and may be another library's.

pub mod clock;
pub mod elf;
pub mod seccomp;

use core::ffi::{CStr, c_char};
use core::sync::atomic::AtomicU32;

/// The smallest that any processor has.
pub const PAGE: usize = 4096;
/// Segments are attached at multiples of this.
pub const SEGMENT_ALIGNMENT: usize = 64 << 10;

/// The error is an `errno`.
fn call<const N: usize>(number: libc::c_long, given: [usize; N]) -> Result<usize, i32> {
    let [a, b, c, d, e, f] = core::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the functions of this file pass only their own memory, or are unsafe themselves.
    match unsafe { syscalls::raw::syscall6(number as usize, a, b, c, d, e, f) } as isize {
        error @ -4095..0 => Err(-error as i32),
        result => Ok(result as usize),
    }
}

fn address<T>(place: &T) -> usize {
    (&raw const *place).expose_provenance()
}

fn out<T>(place: &mut T) -> usize {
    (&raw mut *place).expose_provenance()
}

pub fn pid() -> u32 {
    call(libc::SYS_getpid, []).unwrap_or(0) as u32
}

pub fn tid() -> u32 {
    call(libc::SYS_gettid, []).unwrap_or(0) as u32
}

/// Waits until `word` is woken, unless it differs from `value`. The time is under a second.
pub fn wait(word: &AtomicU32, value: u32, nanoseconds: usize) {
    let _ =
        call(libc::SYS_futex, [address(word), libc::FUTEX_WAIT as _, value as _, address(&[0, nanoseconds])]);
}

pub fn wake(word: &AtomicU32) {
    let _ = call(libc::SYS_futex, [address(word), libc::FUTEX_WAKE as _, 1]);
}

/// Sleeps longer as a wait goes on, since many threads that kept waking would take the processors from heaptrace.
/// It sleeps by a futex, which every seccomp filter allows.
pub fn back_off(waited_ns: u64) {
    wait(&AtomicU32::new(0), 0, (waited_ns / 8).clamp(100_000, 10_000_000) as usize);
}

/// The kernel reads a new signal mask before it finds that the order makes no sense.
pub fn is_readable(at: usize) -> bool {
    at >= PAGE && call(libc::SYS_rt_sigprocmask, [usize::MAX, at & !7, 0, 8]) == Err(libc::EINVAL)
}

/// No signal handler runs on this thread until it is dropped.
pub struct BlockedSignals(u64);

impl BlockedSignals {
    pub fn new() -> Self {
        // The kernel kills a process that has these blocked when they arise.
        let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGSYS, libc::SIGTRAP];
        let (blocked, mut before) =
            (faults.iter().fold(!0u64, |set, signal| set & !(1 << (signal - 1))), 0u64);
        let _ =
            call(libc::SYS_rt_sigprocmask, [libc::SIG_BLOCK as _, address(&blocked), out(&mut before), 8]);
        Self(before)
    }

    /// Takes away the signal that a failed write has raised.
    pub fn discard(&self, signal: i32) {
        let (set, at_once) = (1u64 << (signal - 1), [0usize; 2]);
        let _ = call(libc::SYS_rt_sigtimedwait, [address(&set), 0, address(&at_once), 8]);
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        let _ = call(libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as _, address(&self.0), 0, 8]);
    }
}

/// # Safety
/// Unless `at` is zero, nothing may rely on the contents of that range.
pub unsafe fn map_zeros(at: usize, bytes: usize) -> Option<usize> {
    #[cfg(not(target_arch = "arm"))]
    use libc::SYS_mmap as MMAP;
    #[cfg(target_arch = "arm")]
    use libc::SYS_mmap2 as MMAP;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let flags = if at == 0 { flags } else { flags | libc::MAP_FIXED };
    call(MMAP, [at, bytes, (libc::PROT_READ | libc::PROT_WRITE) as _, flags as _, usize::MAX, 0]).ok()
}

pub fn allocate(bytes: usize) -> Option<usize> {
    // SAFETY: the kernel chooses the place.
    unsafe { map_zeros(0, bytes) }
}

/// # Safety
/// Nothing may use the range again.
pub unsafe fn unmap(at: usize, bytes: usize) {
    let _ = call(libc::SYS_munmap, [at, bytes]);
}

/// Words that are zero in any copy of this address space. Before Linux 4.14 they are ordinary ones.
pub fn words_wiped_on_fork() -> Option<&'static [AtomicU32; 2]> {
    let page = allocate(PAGE)?;
    let _ = call(libc::SYS_madvise, [page, PAGE, libc::MADV_WIPEONFORK as _]);
    // SAFETY: the page is never unmapped.
    Some(unsafe { &*(page as *const [AtomicU32; 2]) })
}

/// # Safety
/// The range must keep the access that its users need.
unsafe fn protect(at: usize, bytes: usize, access: i32) -> bool {
    call(libc::SYS_mprotect, [at, bytes, access as _]).is_ok()
}

/// Attaches a segment in place of what is at `at`, or anywhere if that is zero.
///
/// # Safety
/// Nothing may rely on the contents of the range that it covers.
pub unsafe fn attach(id: i32, at: usize) -> Option<usize> {
    call(libc::SYS_shmat, [id as _, at, if at == 0 { 0 } else { libc::SHM_REMAP as _ }]).ok()
}

/// Makes a segment for this user alone, which lasts as long as it is attached. Gives its id and its address.
///
/// # Safety
/// As for [`attach`].
pub unsafe fn create(key: i32, bytes: usize, at: usize) -> Option<(i32, usize)> {
    let flags = libc::IPC_CREAT | libc::IPC_EXCL | libc::SHM_NORESERVE | 0o600;
    let mut tries = (0..256).map(|low| call(libc::SYS_shmget, [(key | low) as _, bytes, flags as _]));
    let id = tries.find(|outcome| *outcome != Err(libc::EEXIST))?.ok()?;
    // SAFETY: the caller vouches for the place.
    let attached = unsafe { attach(id as i32, at) };
    let _ = call(libc::SYS_shmctl, [id, libc::IPC_RMID as _, 0]);
    Some((id as i32, attached?))
}

pub enum Segment {
    Gone,
    NotOurs,
    Bytes(usize),
}

pub fn segment(id: i32) -> Segment {
    /// Asks for the structure that `libc` describes, which only 32-bit kernels have two of.
    const IPC_64: i32 = if cfg!(target_arch = "arm") { 0x100 } else { 0 };
    // SAFETY: it has only numbers.
    let mut state: libc::shmid_ds = unsafe { core::mem::zeroed() };
    match call(libc::SYS_shmctl, [id as _, (libc::IPC_STAT | IPC_64) as _, out(&mut state)]) {
        Ok(_) => Segment::Bytes(state.shm_segsz),
        Err(libc::EINVAL | libc::EIDRM) => Segment::Gone,
        Err(_) => Segment::NotOurs,
    }
}

/// The addresses that the first thread's stack has, or may grow to.
pub fn first_stack() -> core::ops::Range<usize> {
    const MOST: u64 = if cfg!(target_pointer_width = "64") { 1 << 30 } else { 64 << 20 };
    let mut limits = [8u64 << 20; 2];
    let _ = call(libc::SYS_prlimit64, [0, libc::RLIMIT_STACK as _, 0, out(&mut limits)]);
    // The random bytes lie just above the first frame and the pointers to the arguments.
    let top = auxiliary(libc::AT_RANDOM) & !15;
    // The limit counts from the end of the strings.
    auxiliary(libc::AT_EXECFN).saturating_sub(limits[0].min(MOST) as usize)..top
}

fn auxiliary(key: libc::c_ulong) -> usize {
    // SAFETY: it only looks up a number.
    unsafe { libc::getauxval(key) as usize }
}

/// The program has more privileges than whoever ran it.
pub fn is_privileged() -> bool {
    auxiliary(libc::AT_SECURE) != 0
}

/// `None` until libc has started.
pub fn environment() -> Option<impl Iterator<Item = &'static [u8]>> {
    unsafe extern "C" {
        static environ: *const *const c_char;
    }
    // SAFETY: it is null, or a list of strings that a null ends. It is read before the program can change it.
    unsafe {
        let strings = Some(environ).filter(|list| !list.is_null())?;
        let entries = (0..).map(move |index| *strings.add(index)).take_while(|entry| !entry.is_null());
        Some(entries.map(|entry| CStr::from_ptr(entry).to_bytes()))
    }
}

/// The device and the inode of a descriptor that is open for writing.
pub fn writable_file(descriptor: i32) -> Option<(u64, u64)> {
    #[cfg(not(target_arch = "arm"))]
    use libc::SYS_fstat as FSTAT;
    #[cfg(target_arch = "arm")]
    use libc::SYS_fstat64 as FSTAT;
    let mode = call(libc::SYS_fcntl, [descriptor as _, libc::F_GETFL as _]).ok()? as i32 & libc::O_ACCMODE;
    // SAFETY: it has only numbers.
    let mut state: libc::stat64 = unsafe { core::mem::zeroed() };
    call(FSTAT, [descriptor as _, out(&mut state)]).ok()?;
    (mode != libc::O_RDONLY).then_some((state.st_dev, state.st_ino))
}

/// The first process to ask this of an open file, while that one runs.
pub fn first_user(descriptor: i32) -> u32 {
    // The owner is only whom the file would send signals to, if it were told to send any.
    match call(libc::SYS_fcntl, [descriptor as _, libc::F_GETOWN as _]) {
        Ok(0) => {
            call(libc::SYS_fcntl, [descriptor as _, libc::F_SETOWN as _, pid() as _]).map_or(0, |_| pid())
        }
        owner => owner.unwrap_or(0) as u32,
    }
}

/// The error is the signal that the failure has raised, if any.
pub fn write_all(descriptor: i32, mut bytes: &[u8]) -> Result<(), Option<i32>> {
    while !bytes.is_empty() {
        match call(libc::SYS_write, [descriptor as _, bytes.as_ptr().expose_provenance(), bytes.len()]) {
            Ok(written) => bytes = bytes.get(written..).unwrap_or_default(),
            Err(libc::EAGAIN | libc::EINTR) => back_off(0),
            Err(libc::EPIPE) => return Err(Some(libc::SIGPIPE)),
            Err(error) => return Err((error == libc::EFBIG).then_some(libc::SIGXFSZ)),
        }
    }
    Ok(())
}

/// As much of a file of `/proc` as fits.
fn read<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let flags = libc::O_RDONLY | libc::O_CLOEXEC;
    let file =
        call(libc::SYS_openat, [libc::AT_FDCWD as _, path.as_ptr().expose_provenance(), flags as _]).ok()?;
    let read = call(libc::SYS_read, [file, buffer.as_mut_ptr().expose_provenance(), buffer.len()]);
    let _ = call(libc::SYS_close, [file]);
    buffer.get(..read.ok()?)
}

pub fn read_line<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    read(path, buffer)?.split(|byte| *byte == b'\n').next()
}

/// For work that calls libc.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: it points to this thread's `errno`.
    unsafe {
        let (place, before) = (libc::__errno_location(), *libc::__errno_location());
        let result = work();
        *place = before;
        result
    }
}
