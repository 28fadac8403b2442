//! What each kind of memory and each runtime's heap is called.

use heaptrace_profile::{Heap, Kind, MemoryChange};

pub trait Named: Copy {
    fn words(self) -> [&'static str; 2];

    /// Its row in a table.
    fn label(self) -> &'static str {
        self.words()[0]
    }

    /// It goes after "it is".
    fn meaning(self) -> &'static str {
        self.words()[1]
    }
}

impl Named for Kind {
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::InUse => ["In use", "heap memory in use"],
            Self::HeldFree => ["Held free by malloc", "freed memory that malloc holds, not a leak"],
            Self::RuntimeHeap => ["Runtime's heap", "a runtime's own heap"],
            Self::Mapped => ["Direct mappings", "anonymous mappings outside malloc"],
            Self::Shared => ["Shared memory", "shared memory"],
            Self::CopyOnWrite => ["Copied on write", "private copies of shared pages (copy-on-write)"],
            Self::Reclaimable => {
                ["Reclaimable", "reclaimable: given back with MADV_FREE, for the kernel to take"]
            }
            Self::Files => ["Files", "mapped files"],
            Self::Stacks => ["Stacks", "thread stacks"],
            Self::Steady => ["No growth seen", "steady"],
            Self::Sockets => ["Sockets", "sockets"],
            Self::Kernel => ["Kernel", "the kernel's own memory"],
            Self::Processes => ["Processes", "processes"],
            Self::Swap => ["Swap", "memory in swap"],
            Self::Garbage => ["Garbage", "garbage that waits for the collector"],
            Self::Goroutines => ["Goroutines", "goroutines"],
            Self::PageCache => ["Page cache", "the page cache"],
            Self::Tmpfs => ["Files in tmpfs", "tmpfs"],
            Self::Anonymous => ["Anonymous", "anonymous memory"],
            Self::Heaptrace => ["heaptrace itself", "heaptrace's own memory"],
            Self::Unexplained => ["Unexplained", "unexplained"],
        }
    }
}

impl Named for Heap {
    fn words(self) -> [&'static str; 2] {
        match self {
            Self::Java => ["Java heap", "the Java heap"],
            Self::Metaspace => ["Metaspace", "the JVM's metaspace"],
            Self::CodeCache => ["Code cache", "the JVM's code cache"],
            Self::V8 => ["V8's heap", "V8's heap"],
            Self::Go => ["Go's heap", "Go's heap"],
            Self::Python => ["Python's arenas", "Python's arenas of small objects"],
        }
    }
}

/// The same as [`Named::label`], but true also where an allocator could not be read.
pub fn label(memory: &MemoryChange, kind: Kind) -> &'static str {
    match kind {
        Kind::InUse if !memory.knows_malloc() => "Anonymous",
        Kind::InUse if memory.unsplit => "Heap, in use or free",
        _ => kind.label(),
    }
}

/// What shows a heap's contents. It goes after "see".
pub fn tool(heap: Heap, pid: u32) -> String {
    match heap {
        Heap::Java | Heap::Metaspace | Heap::V8 | Heap::Go => format!("heaptrace why -p {pid}"),
        Heap::CodeCache | Heap::Python => own_tool(heap, pid),
    }
}

/// The same where `why` cannot tell, with what that does to the process.
pub fn own_tool(heap: Heap, pid: u32) -> String {
    match heap {
        Heap::Java => format!("jcmd {pid} GC.class_histogram, which pauses the JVM for a full collection"),
        Heap::Metaspace => format!("jcmd {pid} VM.classloader_stats, which pauses the JVM"),
        Heap::CodeCache => format!("jcmd {pid} Compiler.codecache, which may pause the JVM briefly"),
        Heap::V8 => format!(
            "a heap snapshot: takeHeapSnapshot() in node inspect -p {pid}, which opens a debugging port (9229) \
             until the process exits, pauses it, and can double its memory"
        ),
        Heap::Go => "go tool pprof, if the program serves its heap profile".into(),
        Heap::Python => format!("heaptrace -p {pid} --track-free --fast"),
    }
}
