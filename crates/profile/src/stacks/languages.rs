//! What a report makes of a runtime's frames: whose code each is, and which only run the others.

use std::borrow::Cow;
use std::sync::Arc;

use super::frame::file_name;
use super::python;
use crate::{Frame, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Python,
    Java,
    JavaScript,
    Go,
}

impl Language {
    const WITH_MODULES: [Self; 3] = [Self::Python, Self::Java, Self::JavaScript];

    /// The `module` of its frames. Go's are in a file, like C's.
    pub fn module(self) -> Option<&'static str> {
        match self {
            Self::Python => Some("[python]"),
            Self::Java => Some("[java]"),
            Self::JavaScript => Some("[javascript]"),
            Self::Go => None,
        }
    }

    /// Splits the `module` of one of them off the start of `text`.
    pub fn split_module(text: &str) -> Option<(&'static str, &str)> {
        let mut modules = Self::WITH_MODULES.into_iter().filter_map(Self::module);
        modules.find_map(|module| Some((module, text.strip_prefix(module)?)))
    }
}

/// In the order in which they are preferred as the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    User,
    Package,
    /// Or code that a tool wrote, such as the script that starts a package.
    StandardLibrary,
    /// Or a library of the system's, or of the runtime's environment.
    Native,
}

const JDK: &str = "java javax jdk sun com.sun";
/// A class does not say where it was loaded from, so only well-known libraries are told from the user's code.
const JAVA_LIBRARIES: &str = "kotlin kotlinx scala clojure groovy jakarta akka reactor okio okhttp3 io.netty io.grpc \
    io.vertx io.undertow io.reactivex org.apache org.eclipse org.springframework org.hibernate org.rocksdb org.sqlite \
    org.lwjgl org.xerial org.bytedeco org.agrona org.codehaus com.google.common com.google.protobuf com.fasterxml \
    com.github.luben net.jpountz ch.qos org.slf4j org.jboss org.glassfish io.micrometer io.quarkus io.micronaut \
    com.zaxxer net.bytebuddy";
/// The first parts of the paths of Go's own packages.
const GO_LIBRARY: &str = "archive bufio bytes cmp compress container context crypto database debug embed encoding errors \
    expvar flag fmt go hash html image index internal io iter log maps math mime net os path plugin reflect regexp runtime \
    slices sort strconv strings sync syscall testing text time unicode unique vendor weak";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JavaAuthor {
    User,
    Library,
    Jdk,
}

impl JavaAuthor {
    /// By the full name of a class or a method.
    pub fn of(name: &str) -> Self {
        match [JDK, JAVA_LIBRARIES].map(|packages| is_under(name, packages, &['.'])) {
            [true, _] => Self::Jdk,
            [_, true] => Self::Library,
            _ => Self::User,
        }
    }
}

/// By the full name of a function or a variable.
pub fn is_go_library(name: &str) -> bool {
    // `go.uber.org/zap` is a host's, but `go/ast` and `log.New` are not.
    let is_hosted = name
        .split(['[', '('])
        .next()
        .and_then(|it| it.split_once('/'))
        .is_some_and(|(first, _)| first.contains('.'));
    !is_hosted && is_under(name, GO_LIBRARY, &['.', '/'])
}

/// One of the `names`, and then one of the `separators`, begin `text`.
fn is_under(text: &str, names: &str, separators: &[char]) -> bool {
    names
        .split_whitespace()
        .any(|name| text.strip_prefix(name).is_some_and(|rest| rest.starts_with(separators)))
}

impl Frame {
    pub fn language(&self) -> Option<Language> {
        // C in a Go file's preamble has that file's name too, but no package.
        let is_go = || self.file().ends_with(".go") && self.function().contains('.');
        let is_gos_assembly = || self.file().ends_with(".s") && self.function().starts_with("runtime.");
        let by_module = Language::WITH_MODULES.into_iter().find(|it| it.module() == self.module.as_deref());
        by_module.or_else(|| (is_go() || is_gos_assembly()).then_some(Language::Go))
    }

    /// The name of its language, if it has no address and no file of code.
    pub fn runtime(&self) -> Option<&str> {
        let (module, _) = Language::split_module(self.module.as_deref()?)?;
        Some(module.trim_matches(['[', ']']))
    }

    fn file(&self) -> &str {
        self.file.as_deref().unwrap_or_default()
    }

    fn function(&self) -> &str {
        self.function.as_deref().unwrap_or_default()
    }

    fn path(&self) -> &str {
        if self.runtime().is_some() { self.file() } else { self.module.as_deref().unwrap_or_default() }
    }

    /// The package or the standard module that has the code, or else its file.
    pub fn package(&self) -> &str {
        let in_node_modules = || self.path().rsplit_once("/node_modules/")?.1.split('/').next();
        let of_node = || Some(self.path()).filter(|path| path.starts_with("node:"));
        python::package(self.path())
            .or_else(in_node_modules)
            .or_else(of_node)
            .unwrap_or_else(|| file_name(self.path()))
    }

    /// The C function that this stub of cgo's calls.
    fn cgo_call(&self) -> Option<&str> {
        let name = ["._Cfunc_", "._C2func_"].iter().find_map(|mark| self.function().split_once(mark));
        name.map(|(_, name)| name.strip_prefix("_C").map_or(name, |_| "malloc"))
    }

    /// `interpreter` is the file that holds Python, if the stack is one's.
    pub(super) fn owner(&self, interpreter: Option<&str>) -> Owner {
        let (file, function) = (self.file(), self.function());
        let (is_standard, is_package) = match self.language() {
            None if self.is_dependency() => return Owner::Native,
            None if self.is_addons_own() && !self.path().contains("/node_modules/") => return Owner::User,
            None => return interpreter.map_or(Owner::Native, |it| python::native_owner(self.path(), it)),
            Some(Language::Python) => return python::owner(self),
            // The frames further out must not take the blame for one that could not be named.
            _ if self.function.is_none() => return Owner::User,
            _ if self.is_machinery() => return Owner::Native,
            Some(Language::Java) => {
                let is_native_method = self.line.is_none() && self.file.is_some();
                let author = JavaAuthor::of(function);
                (author == JavaAuthor::Jdk, is_native_method || author == JavaAuthor::Library)
            }
            // With no line of the user's, as after an `await`, the module that wanted a buffer says more.
            Some(Language::JavaScript) if file.starts_with("node:") && file.ends_with("buffer") => {
                return Owner::Native;
            }
            Some(Language::JavaScript) => {
                (file.is_empty() || file.starts_with("node:"), file.contains("/node_modules/"))
            }
            Some(Language::Go) => {
                let is_generated = file_name(file) == "_cgo_gotypes.go";
                let is_standard = is_go_library(function);
                (is_generated || is_standard, file.contains("@v") || file.contains("/vendor/"))
            }
        };
        match (is_standard, is_package) {
            (true, _) => Owner::StandardLibrary,
            (_, true) => Owner::Package,
            _ => Owner::User,
        }
    }

    /// It only runs the frames of a language, whose own stack traces do not show it.
    pub fn is_machinery(&self) -> bool {
        let function = self.function();
        let begins = |starts: &[&str]| starts.iter().any(|start| function.starts_with(start));
        match self.language() {
            Some(Language::Java) => {
                let is_stub = self.function.is_some() && !function.contains('.');
                let is_holder = begins(&["java.lang.invoke."]) && function.contains("$Holder.");
                is_stub
                    || is_holder
                    || function.contains("$$Lambda")
                    || function.contains("+0x")
                    || begins(&["java.lang.invoke.LambdaForm$"])
            }
            Some(_) => false,
            None => {
                self.module.as_deref().is_some_and(python::is_interpreter)
                    || begins(&["Builtins_", "JavaCalls::call", "v8::internal::Execution::"])
                    || begins(&["v8::internal::(anonymous namespace)::Invoke"])
                    || begins(&["v8::internal::FunctionCallbackArguments::Call"])
                    || begins(&["v8impl::(anonymous namespace)::FunctionCallbackWrapper::Invoke"])
                    || function.contains("v8::internal::") && function.contains("HandleApiCall")
            }
        }
    }
}

/// What [`Frame::owner`] has given.
pub(super) type Owners<'a> = foldhash::HashMap<(*const Frame, Option<&'a str>), Owner>;

/// The index of the caller among `candidates`: the user's innermost frame, or the nearest to that. `None` if the
/// stack has no frame of a runtime's.
pub(super) fn caller<'a>(
    frames: &'a [Arc<Frame>],
    candidates: impl Iterator<Item = usize>,
    owners: &mut Owners<'a>,
) -> Option<Option<usize>> {
    // What lies outside the outermost only started the runtime.
    let is_code = |frame: &Arc<Frame>| frame.language().is_some() && !frame.is_machinery();
    let outermost = frames.iter().rposition(is_code)?;
    let mut from_python =
        frames.iter().skip_while(|frame| frame.language() != Some(Language::Python)).peekable();
    let interpreter = from_python.peek().is_some().then(|| {
        let evaluator = from_python.find(|frame| frame.language().is_none());
        evaluator.and_then(|frame| frame.module.as_deref()).unwrap_or_default()
    });
    let owner = |at: &usize| {
        *owners
            .entry((Arc::as_ptr(&frames[*at]), interpreter))
            .or_insert_with(|| frames[*at].owner(interpreter))
    };
    Some(candidates.filter(|at| *at <= outermost).min_by_key(owner))
}

impl Site {
    /// What the caller, a line of a runtime's language or of Rust, called in a library.
    pub fn library_call(&self, shorten: fn(&str) -> Cow<str>) -> Option<String> {
        let Some(language) = self.caller_frame()?.language() else {
            let call = self.frames[..self.caller]
                .iter()
                .rfind(|frame| frame.is_dependency() && !frame.is_wrapper())?;
            return Some(shorten(call.function.as_deref()?).into());
        };
        let mut inner = self.frames[..self.caller].iter().rev().filter(|frame| !frame.is_machinery());
        let call = inner.find(|frame| language == Language::Go || !frame.inlined)?;
        let name = call.function.as_deref().map(shorten);
        let text = match (call.language(), name) {
            _ if call.cgo_call().is_some() => format!("C.{}", call.cgo_call()?),
            (Some(Language::Java | Language::Go), Some(name)) => name.into(),
            (_, Some(name)) => format!("{name} in {}", call.package()),
            (_, None) => Some(call.package()).filter(|it| !it.is_empty())?.into(),
        };
        // Where the user's own C is what allocates, its line is part of the answer.
        let is_bridge =
            call.cgo_call().is_some() || (call.language() == Some(Language::Java) && call.line.is_none());
        let own_c = |frame: &&Arc<Frame>| {
            let is_generated = frame.function().starts_with("_cgo_");
            frame.language().is_none() && frame.line.is_some() && !is_generated && !is_installed(frame.path())
        };
        let source =
            (is_bridge && !is_under(call.function(), JDK, &['.'])).then(|| inner.rfind(own_c)).flatten();
        let source = source.and_then(|frame| Some(format!(" ({}:{})", file_name(frame.file()), frame.line?)));
        Some(text + &source.unwrap_or_default())
    }

    /// Takes a runtime's machinery out of a stack that has frames of its language.
    pub fn fold_machinery(&mut self) {
        if self.frames.iter().any(|frame| frame.runtime().is_some()) {
            let caller = self.frames.get(self.caller).cloned();
            let stays = |frame: &Arc<Frame>| {
                !frame.is_machinery() || caller.as_ref().is_some_and(|caller| Arc::ptr_eq(caller, frame))
            };
            self.caller = self.frames.iter().take(self.caller).filter(|frame| stays(frame)).count();
            self.frames.retain(stays);
        }
    }
}

fn is_installed(module: &str) -> bool {
    ["/usr/lib", "/lib"].iter().any(|top| module.starts_with(top)) || module.ends_with("/libjvm.so")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The caller's function, and its call, in a stack of `module function file line`.
    fn blame(stack: &[&str]) -> (String, Option<String>) {
        let frame = |text: &&str| {
            let mut parts = text.split(' ').map(String::from);
            let [module, function, file, line] = std::array::from_fn(|_| parts.next());
            Arc::new(Frame {
                module,
                function,
                file,
                line: line.map(|it| it.parse().unwrap()),
                ..Frame::default()
            })
        };
        let frames: Vec<_> = stack.iter().map(frame).collect();
        let site = Site {
            caller: caller(&frames, 0..frames.len(), &mut Owners::default()).unwrap().unwrap(),
            frames,
            ..Site::default()
        };
        (site.caller_frame().unwrap().function().into(), site.library_call(|name| name.into()))
    }

    #[test]
    fn the_caller_is_the_users_line_and_is_shown_with_its_call() {
        let cases: [(&[&str], &str, Option<&str>); 6] = [
            (
                &[
                    "/usr/lib/libz.so inflateInit2_",
                    "[java] java.util.zip.Inflater.<init> Inflater.java 133",
                    "[java] io.netty.Zlib.open Zlib.java 9",
                    "[java] javascript.Codec$$Lambda+0x1.run",
                    "[java] javascript.Codec.decode Codec.java 8",
                ],
                "javascript.Codec.decode",
                Some("io.netty.Zlib.open"),
            ),
            (
                &[
                    "/srv/libown.so make own.c 7",
                    "/srv/libown.so Java_App_make own.c 9",
                    "[java] App.make App.java",
                    "[java] App.main App.java 3",
                ],
                "App.main",
                Some("App.make (own.c:7)"),
            ),
            (
                &["/usr/lib/libz.so deflate", "[java]", "[java] App.main App.java 3"],
                "",
                Some("deflate in libz.so"),
            ),
            (
                &[
                    "/bin/node Builtins_X",
                    "[javascript] alloc node:buffer 1",
                    "[javascript] f /a/node_modules/b/c.js 2",
                    "[javascript] g /a/d.js 3",
                ],
                "g",
                Some("f in b"),
            ),
            (
                &[
                    "/a runtime.asmcgocall asm.s 1",
                    "/a main._Cfunc_CString _cgo_gotypes.go 2",
                    "/a netbox/db.Open /b/db.go 3",
                ],
                "netbox/db.Open",
                Some("C.CString"),
            ),
            (
                &["/a getaddrinfo", "/a net.cgoLookup /go/src/net/cgo.go 1", "/a runtime.goexit asm.s 2"],
                "net.cgoLookup",
                Some("getaddrinfo in a"),
            ),
        ];
        for (stack, function, call) in cases {
            assert_eq!(blame(stack), (function.into(), call.map(Into::into)));
        }
    }
}
