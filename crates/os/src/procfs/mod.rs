//! `/proc`. No other module builds a path into it.

pub mod command_line;
pub mod contents;
pub mod maps;
mod status;

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::{Limits, MountInfo, Stat};

use self::maps::Mapping;
pub(crate) use self::status::Waiting;
pub use self::status::{Sizes, Status};

/// The directory of a process or of a thread.
#[derive(Clone, Debug)]
pub struct Proc(pub(crate) PathBuf);

impl Proc {
    /// `id` is a pid or a thread's id.
    pub fn of(id: u32) -> Self {
        Self(format!("/proc/{id}").into())
    }

    pub fn own() -> Self {
        Self("/proc/self".into())
    }

    /// It is empty if another process has taken the thread's id.
    pub(crate) fn thread(&self, tid: u32) -> Self {
        Self(self.path(&format!("task/{tid}")))
    }

    /// By way of a thread that still runs. A main thread which has exited shows no memory.
    pub fn live(pid: u32) -> Option<Self> {
        let live = |id| Some(Self::of(id)).filter(|it| it.status().is_ok_and(|status| !status.dead));
        live(pid).or_else(|| Self::of(pid).threads().ok()?.into_iter().find_map(live))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Empty if the file cannot be read.
    pub(crate) fn text(&self, name: &str) -> String {
        text(&self.path(name))
    }

    pub fn status(&self) -> io::Result<Status> {
        Ok(Status::parse(&String::from_utf8_lossy(&fs::read(self.path("status"))?)))
    }

    /// The inode of its pid namespace, unless that is the host's.
    pub fn nested_pid_namespace(&self) -> Option<u64> {
        const HOST: u64 = 0xefff_fffc;
        self.namespace("pid").filter(|inode| *inode != HOST)
    }

    pub fn stat(&self) -> Option<Stat> {
        Stat::from_file(self.path("stat")).ok()
    }

    /// The sizes of its memory in pages, as the kernel writes them. `None` once it has given that up.
    pub fn statm(&self) -> Option<String> {
        Some(self.text("statm").trim().to_owned()).filter(|line| !line.is_empty() && !line.starts_with("0 "))
    }

    pub fn limits(&self) -> Option<Limits> {
        Limits::from_file(self.path("limits")).ok()
    }

    pub fn name(&self) -> Option<Vec<u8>> {
        Some(fs::read(self.path("comm")).ok()?.strip_suffix(b"\n")?.into())
    }

    /// How long a thread has run. The kernel adds to it at each tick and each switch.
    pub(crate) fn cpu_time(&self) -> Duration {
        Duration::from_nanos(number_after(&self.text("schedstat"), "").unwrap_or(0))
    }

    /// The uid and the gid that it works with.
    pub fn owner(&self) -> Option<(u32, u32)> {
        self.0.metadata().ok().map(|it| (it.uid(), it.gid()))
    }

    /// The inode of its namespace of this kind, such as `pid`.
    pub fn namespace(&self, kind: &str) -> Option<u64> {
        self.path("ns").join(kind).metadata().ok().map(|it| it.ino())
    }

    /// Empty only if the process is gone.
    pub fn threads(&self) -> io::Result<Vec<u32>> {
        Ok(unless_gone(numbered_entries(&self.path("task")))?.unwrap_or_default())
    }

    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        maps::parse(BufReader::new(File::open(self.path("maps"))?))
    }

    pub(crate) fn mounts(&self) -> Vec<MountInfo> {
        self.text("mountinfo").lines().filter_map(|line| MountInfo::from_line(line).ok()).collect()
    }

    /// It shows nothing once the process has run another program.
    pub fn memory(&self) -> io::Result<File> {
        File::open(self.path("mem"))
    }

    pub fn writable_memory(&self) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path("mem"))
    }

    /// Leads to the very file that is mapped there. Only root may follow it.
    pub fn mapped_file(&self, range: std::ops::Range<u64>) -> PathBuf {
        self.path(&format!("map_files/{:x}-{:x}", range.start, range.end))
    }

    pub fn executable(&self) -> PathBuf {
        self.path("exe")
    }

    pub fn root(&self) -> PathBuf {
        self.path("root")
    }

    pub fn descriptors(&self) -> io::Result<Vec<u32>> {
        numbered_entries(&self.path("fd"))
    }

    /// A link to the open file. Its text is that file's path, or its kind, as in `socket:[7]`.
    pub fn descriptor(&self, fd: u32) -> PathBuf {
        self.path(&format!("fd/{fd}"))
    }

    pub fn descriptor_starts_with(&self, fd: u32, text: &str) -> bool {
        self.descriptor(fd).read_link().is_ok_and(|to| to.to_string_lossy().starts_with(text))
    }

    /// What the kernel tells of an open file, in lines that start with a name.
    pub fn descriptor_info(&self, fd: u32) -> String {
        self.text(&format!("fdinfo/{fd}"))
    }

    /// Its POSIX timers, likewise.
    pub fn timers(&self) -> String {
        self.text("timers")
    }

    /// Empty once the process has given up its memory.
    pub fn arguments(&self) -> Vec<Vec<u8>> {
        // A JVM's main class can come after a long class path.
        self.strings("cmdline", 256 << 10)
    }

    /// What its program was started with.
    pub fn environment(&self) -> Vec<Vec<u8>> {
        self.strings("environ", u64::MAX)
    }

    pub fn variable(&self, name: impl AsRef<[u8]>) -> Option<Vec<u8>> {
        let value = |setting: &Vec<u8>| Some(setting.strip_prefix(name.as_ref())?.strip_prefix(b"=")?.into());
        self.environment().iter().find_map(value)
    }

    fn strings(&self, name: &str, most_bytes: u64) -> Vec<Vec<u8>> {
        let mut bytes = Vec::new();
        let _ = File::open(self.path(name)).and_then(|file| file.take(most_bytes).read_to_end(&mut bytes));
        let Some(last) = bytes.iter().rposition(|byte| *byte != 0) else { return Vec::new() };
        bytes[..=last].split(|byte| *byte == 0).map(Vec::from).collect()
    }

    /// As [a report shows it](command_line).
    pub fn command_line(&self) -> Option<String> {
        let arguments = self.arguments();
        let arguments: Vec<_> = arguments.iter().map(|it| String::from_utf8_lossy(it)).collect();
        let executable = self.executable().read_link().unwrap_or_default();
        Some(command_line::shown(&arguments, &executable)).filter(|line| !line.is_empty())
    }

    /// An entry of a 64-bit process's auxiliary vector.
    pub fn auxiliary_value(&self, key: impl Into<u64> + Copy) -> Option<u64> {
        let vector = fs::read(self.path("auxv")).ok()?;
        let mut pairs = vector.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
        pairs.find_map(|[found, value]| (found == key.into()).then_some(value))
    }
}

/// Every process in heaptrace's pid namespace and below.
pub fn pids() -> Vec<u32> {
    numbered_entries(Path::new("/proc")).unwrap_or_default()
}

/// Otherwise a pid names one process to the kernel, and another here.
pub fn is_of_own_namespace() -> bool {
    Proc::own().0.read_link().is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()))
}

/// A path that leads to an open file or directory, whatever became of its name.
pub fn fd_path(file: &impl AsRawFd) -> PathBuf {
    Proc::own().descriptor(file.as_raw_fd() as u32)
}

/// A file about the whole host, such as `kpageflags`.
pub(crate) fn host_file(name: &str) -> PathBuf {
    Path::new("/proc").join(name)
}

/// A numeric setting, such as `kernel.yama.ptrace_scope`.
pub fn sysctl(name: &str) -> Option<i32> {
    text(&host_file("sys").join(name.replace('.', "/"))).trim().parse().ok()
}

/// A line of `meminfo`, such as `SwapFree:`, in bytes.
pub fn host_memory(name: &str) -> Option<u64> {
    Some(number_after(&text(&host_file("meminfo")), name)? << 10)
}

/// The table of System V shared memory, with a line for each segment.
pub fn shared_segments() -> String {
    text(&host_file("sysvipc/shm"))
}

/// The number that follows `name` at the start of a line.
pub fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

pub(crate) fn text(file: &Path) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// `None` if it failed because the thread or its process is gone.
pub(crate) fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn numbered_entries(directory: &Path) -> io::Result<Vec<u32>> {
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    fs::read_dir(directory)?.filter_map(|entry| entry.map(number).transpose()).collect()
}
