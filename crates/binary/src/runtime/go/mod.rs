//! What a Go executable says of itself, stripped or not: its version, its packages, and which code uses which data.

mod operands;

use std::cell::OnceCell;
use std::ops::Range;

use anyhow::{Result, anyhow};
use heaptrace_os::elf::Module;
use object::{Architecture, Object, ObjectSection};

use crate::contents::{has_section, with_elf};
pub use crate::unwind::go::{Functions, Sections, StackFrame};
use crate::varint::take_varint;

/// The versions whose runtime is known, as in 1.19.
const KNOWN: Range<u32> = 19..27;
/// The code is searched in pieces of this size.
const PIECE: u64 = 1 << 20;

/// Addresses are as the file's symbols count them.
pub struct Program {
    pub module: Module,
    pub functions: Functions,
    /// The 22 of Go 1.22.
    pub minor: u32,
    /// The import path of its main module.
    own_path: Option<String>,
    uses: OnceCell<Vec<[u32; 2]>>,
}

/// Who wrote a package.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Author {
    User,
    ThirdParty,
    StandardLibrary,
    Runtime,
}

pub fn is_go(module: &Module) -> bool {
    has_section(&module.file, ".go.buildinfo")
}

/// It has variables of Go's. A plugin does, and may have no build information.
pub fn has_go_data(module: &Module) -> bool {
    has_section(&module.file, ".noptrdata")
}

impl Program {
    /// `None` if it is not Go's. It fails for a version or a machine that is not known.
    pub fn open(module: Module) -> Option<Result<Self>> {
        let section =
            |elf: object::File<&_>| Some(elf.section_by_name(".go.buildinfo")?.data().ok()?.to_vec());
        let (version, own_path) = build_info(&with_elf(&module.file, section)?).unwrap_or_default();
        let digits =
            version.split("go1.").nth(1).and_then(|it| it.split(|c: char| !c.is_ascii_digit()).next());
        let is_known_machine = matches!(module.architecture, Architecture::X86_64 | Architecture::Aarch64);
        let Some(minor) =
            digits.and_then(|it| it.parse().ok()).filter(|it| KNOWN.contains(it) && is_known_machine)
        else {
            let version =
                if digits.is_some() { &version[..version.floor_char_boundary(40)] } else { "an old Go" };
            return Some(Err(anyhow!(
                "it was built by {version}, and heaptrace reads Go 1.{} to 1.{} on x86_64 and aarch64; `go tool pprof` shows its heap",
                KNOWN.start,
                KNOWN.end - 1
            )));
        };
        let functions = Functions::map(&module).ok_or(anyhow!("Go's table of its functions is damaged"));
        Some(functions.map(|functions| Self { module, functions, minor, own_path, uses: OnceCell::new() }))
    }

    pub fn is_arm64(&self) -> bool {
        self.module.architecture == Architecture::Aarch64
    }

    /// One of the runtime's. They come early in the code, so the names of most others need not be read.
    pub fn function(&self, name: &str) -> Option<Range<u64>> {
        const SEARCHED: usize = 8000;
        self.functions.all().take(SEARCHED).find(|(other, _)| *other == name).map(|(_, code)| code)
    }

    /// It can call C.
    pub fn has_cgo(&self) -> bool {
        self.functions.all().any(|(name, _)| name == "crosscall2")
    }

    /// The addresses that the instructions of this code name, in their order.
    pub fn operands(&self, code: Range<u64>) -> Vec<u64> {
        let mut found = Vec::new();
        self.each_operand(code, |_, operand| found.push(operand));
        found
    }

    fn each_operand(&self, code: Range<u64>, mut each: impl FnMut(u64, u64)) {
        for start in code.clone().step_by(PIECE as usize) {
            // What starts in one piece may end in the next.
            let size = (code.end - start).min(PIECE + operands::LONGEST) as usize;
            let Some(bytes) = self.module.bytes_at(start, size) else { return };
            let search = if self.is_arm64() { operands::of_arm64 } else { operands::of_x86 };
            search(&bytes, start, &mut each);
        }
    }

    /// Each variable with pointers and each type that the code names, with an instruction that does. In order.
    pub fn uses(&self) -> impl Iterator<Item = (u64, u64)> {
        self.all_uses().iter().map(|pair| pair.map(u64::from).into())
    }

    /// The nearest address at or below this one that the code names, and the instructions that do.
    pub fn nearest_use(&self, address: u64) -> Option<(u64, impl Iterator<Item = u64>)> {
        let all = self.all_uses();
        let below = &all[..all.partition_point(|[it, _]| u64::from(*it) <= address)];
        let [nearest, _] = *below.last()?;
        let same = &below[below.partition_point(|[it, _]| *it < nearest)..];
        Some((nearest.into(), same.iter().map(|[_, at]| (*at).into())))
    }

    fn all_uses(&self) -> &[[u32; 2]] {
        self.uses.get_or_init(|| {
            let (Sections { pointers, types, .. }, mut all) = (&self.functions.sections, Vec::new());
            let mut types_seen = foldhash::HashSet::default();
            self.each_operand(self.functions.code(), |at, operand| {
                // Of a type it is enough to know that it is used.
                let is_type =
                    types.contains(&operand) && operand.is_multiple_of(8) && types_seen.insert(operand);
                if is_type || pointers.iter().any(|it| it.contains(&operand)) {
                    all.push([operand as u32, at as u32]);
                }
            });
            all.sort_unstable();
            all
        })
    }

    /// Of a function or a variable, by its full name.
    pub fn author(&self, name: &str) -> Author {
        let before_brackets = name.split(['[', '(']).next().unwrap_or_default();
        let first = before_brackets.split_once('/').map_or(name.split('.').next(), |it| Some(it.0));
        let is_under = |own: &String| name.strip_prefix(own).is_some_and(|rest| rest.starts_with(['.', '/']));
        match first.unwrap_or_default() {
            _ if self.own_path.as_ref().is_some_and(is_under) => Author::User,
            "main" => Author::User,
            "runtime" | "internal" | "type:" | "type" | "go:" => Author::Runtime,
            // Assembly has no package.
            _ if !name.contains('.') => Author::Runtime,
            _ if heaptrace_profile::is_go_library(name) => Author::StandardLibrary,
            _ => Author::ThirdParty,
        }
    }
}

/// As the source has it: `tsdb.(*DB).run`, without the directories of its package.
pub fn short_name(name: &str) -> &str {
    let before_brackets = name.split(['[', '(']).next().unwrap_or_default();
    &name[before_brackets.rfind('/').map_or(0, |at| at + 1)..]
}

/// The version, and the path of the main module. From Go 1.18 on they follow a header, each with its length.
fn build_info(section: &[u8]) -> Option<(String, Option<String>)> {
    let mut rest = section.get(32..).filter(|_| section[15] & 2 != 0)?;
    let mut text = || {
        let length = take_varint(&mut rest)?;
        Some(String::from_utf8_lossy(rest.split_off(..length as usize)?).into_owned())
    };
    let (version, modules) = (text()?, text().unwrap_or_default());
    let own = modules.lines().find_map(|line| line.strip_prefix("mod\t")?.split('\t').next());
    Some((version, own.map(Into::into)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_only_the_directories_of_its_package() {
        assert_eq!(short_name("example.com/a/tsdb.(*DB).run"), "tsdb.(*DB).run");
        assert_eq!(short_name("main.cache[example.com/a/b.T].get"), "main.cache[example.com/a/b.T].get");
    }

    #[test]
    fn the_build_information_may_end_anywhere() {
        let modules = "path\ta/cmd\nmod\ta\t(devel)\t\n";
        let whole = [&[2; 32][..], b"\x08go1.22.3", &[modules.len() as u8], modules.as_bytes()].concat();
        assert_eq!(build_info(&whole), Some(("go1.22.3".into(), Some("a".into()))));
        assert!((0..whole.len()).all(|end| build_info(&whole[..end]).is_none_or(|(_, own)| own.is_none())));
    }
}
