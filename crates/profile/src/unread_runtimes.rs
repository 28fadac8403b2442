//! The runtimes whose heaps and frames heaptrace cannot read yet. Their own C functions and variables explain nothing.

#[derive(Debug, PartialEq)]
pub struct UnreadRuntime {
    pub name: &'static str,
    /// The names of its programs and libraries, up to their versions.
    files: &'static str,
    /// Programs that are not written in it often have it as a library, for a few scripts.
    is_often_embedded: bool,
    /// What looks inside its heap.
    pub tool: &'static str,
}

const fn runtime(
    name: &'static str,
    files: &'static str,
    is_often_embedded: bool,
    tool: &'static str,
) -> UnreadRuntime {
    UnreadRuntime { name, files, is_often_embedded, tool }
}

static ALL: [UnreadRuntime; 14] = [
    runtime("Ruby", "ruby libruby", false, "ObjectSpace.dump_all in the process, which pauses it"),
    runtime(
        "PHP",
        "php php-fpm php-cgi libphp",
        false,
        "memory_get_usage() in the script, or the memprof extension",
    ),
    runtime(
        ".NET",
        "libcoreclr libclrgc libclrjit",
        false,
        "dotnet-gcdump collect, which pauses it for a full collection",
    ),
    runtime("Mono", "mono mono-sgen libmonosgen", false, "mono --profile=log:heapshot, after a restart"),
    runtime("Perl", "perl libperl", true, "Devel::MAT::Dumper in the process, which pauses it"),
    runtime("Erlang", "beam", false, "erlang:memory() and recon in a remote shell"),
    runtime(
        "OpenJ9",
        "libj9vm libj9gc libj9gc_full libj9prt libj9jit",
        false,
        "jcmd GC.class_histogram, which pauses it",
    ),
    runtime("PyPy", "pypy libpypy", false, "gc.get_stats() and gc.dump_rpy_heap() in the process"),
    runtime("Julia", "libjulia libjulia-internal", false, "Profile.take_heap_snapshot(), which pauses it"),
    runtime("R", "libR", false, "gc() and object.size() in the process"),
    runtime("Bun", "bun", false, "Bun.generateHeapSnapshot(), which pauses it"),
    runtime("Deno", "deno", false, "a heap snapshot through --inspect, which pauses it"),
    runtime("Lua", "lua liblua luajit libluajit", true, "collectgarbage(\"count\") in the script"),
    runtime("Tcl", "tclsh libtcl", true, "info vars and array size in the script"),
];

impl UnreadRuntime {
    /// The one that a file of this name is a part of.
    pub fn of_file(name: &str) -> Option<&'static Self> {
        let stem = name.split(['.', ' ']).next()?;
        let is_named = |file: &str| {
            stem.strip_prefix(file)
                .is_some_and(|rest| rest.chars().all(|it| it.is_ascii_digit() || it == '-'))
        };
        ALL.iter().find(|it| it.files.split(' ').any(is_named))
    }

    /// The one that a process with this file is a program of.
    pub fn of_process_with(name: &str) -> Option<&'static Self> {
        Self::of_file(name).filter(|it| !it.is_often_embedded || !name.starts_with("lib"))
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().find(|it| it.name == name)
    }

    pub fn title(&self) -> String {
        format!("the {} runtime", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::UnreadRuntime;

    #[test]
    fn a_runtime_is_known_by_its_files_whatever_their_version() {
        let name = |file| UnreadRuntime::of_process_with(file).map_or("", |it| it.name);
        let files = [
            "libruby-3.1.so.3.1.2",
            "php-fpm8.2",
            "perl5.36.0",
            "beam.smp",
            "libj9vm29.so",
            "lua5.4 (deleted)",
        ];
        assert_eq!(files.map(name), ["Ruby", "PHP", "Perl", "Erlang", "OpenJ9", "Lua"]);
        assert_eq!(["bundler", "libRemarks.so", "phpunit", "liblua5.1.so.0", "monod"].map(name), [""; 5]);
    }
}
