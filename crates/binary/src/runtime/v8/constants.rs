//! The `v8dbg_` constants with which a build of V8 describes itself, and its other symbols that heaptrace reads.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use heaptrace_os::elf::Module;
use object::Architecture;

use crate::debug_files;
use crate::symbols::elf;

const MAJOR: &str = "_ZN2v88internal7Version6major_E";
const MINOR: &str = "_ZN2v88internal7Version6minor_E";

pub struct Constants<'a> {
    module: &'a Module,
    symbols: BTreeMap<String, Range<u64>>,
}

impl<'a> Constants<'a> {
    /// The first of `others` tells whether the dynamic symbols are enough.
    pub fn read(module: &'a Module, others: &[&str]) -> Self {
        let mut symbols = BTreeMap::new();
        let mut add = |file: &std::fs::File, table| {
            elf::walk(file, table, elf::NamesWanted::Most, |symbol| {
                let wanted = |name: &&str| {
                    name.starts_with("v8dbg_") || [MAJOR, MINOR].contains(name) || others.contains(name)
                };
                let name =
                    symbol.name().filter(wanted).map(|name| name.trim_start_matches("v8dbg_").to_owned());
                symbols.extend(name.map(|name| (name, symbol.range())));
            });
            others.first().is_none_or(|it| symbols.contains_key(*it))
        };
        let _ = add(&module.file, elf::Table::Dynamic)
            || add(&module.file, elf::Table::Full)
            || debug_files::find(module).is_some_and(|it| add(&it.file, elf::Table::Full));
        Self { module, symbols }
    }

    /// The address and the first bytes of the first symbol that begins so. What is not in the file is zero.
    pub fn contents(&self, prefix: &str) -> Option<(u64, Vec<u8>)> {
        let (_, range) =
            self.symbols.range(prefix.to_owned()..).next().filter(|(name, _)| name.starts_with(prefix))?;
        let mut bytes = vec![0; (range.end - range.start).clamp(4, 4096) as usize];
        let _ = self
            .module
            .offset_of(range.start)
            .map(|offset| self.module.file.read_exact_at(&mut bytes, offset));
        Some((range.start, bytes))
    }

    /// A field's name ends with its type, which changes from version to version. The error says what is missing.
    pub fn get(&self, prefix: &str) -> Result<i64, String> {
        let (_, bytes) = self.contents(prefix).ok_or_else(|| format!("it has no v8dbg_{prefix}"))?;
        Ok(bytemuck::pod_read_unaligned::<i32>(&bytes[..4]).into())
    }

    /// Each instance type, with the name of its class.
    pub fn types(&self) -> impl Iterator<Item = (u16, &str)> {
        let names = self
            .symbols
            .keys()
            .filter_map(|name| Some((name, name.strip_prefix("type_")?.split_once("__")?.0)));
        names.filter_map(|(symbol, class)| Some((self.get(symbol).ok()? as u16, class)))
    }

    pub fn version(&self) -> Result<(i64, i64), String> {
        Ok((self.get(MAJOR)?, self.get(MINOR)?))
    }

    /// The error says what the build is.
    pub fn check_build(&self) -> Result<(), String> {
        let (major, minor) = self.version()?;
        match (self.module.architecture, self.get("SmiShiftSize")?) {
            (Architecture::X86_64, 31) => Ok(()),
            (Architecture::X86_64, _) => Err(format!("V8 {major}.{minor} with compressed pointers")),
            _ => Err(format!("V8 {major}.{minor}, not for x86_64")),
        }
    }
}
