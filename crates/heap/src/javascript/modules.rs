//! Finds the variables of modules, with which paths start.
//!
//! V8 keeps no list of them. A module's variables are in the outermost context of its functions, so a short search near the
//! handles finds them before the census begins.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::HashMap;

use super::shapes::{Builtin, Form};
use super::values::{Scope, Value};
use super::{JavaScriptHeap, Target, rank};
use crate::bitmap::Marks;
use crate::census::{Context, MOVING, Segment, Step};
use crate::reader::Reader;

/// The search looks at so many objects, and at so many words of each.
const MOST_SEARCHED: usize = 150_000;
const MOST_WORDS: u64 = 1 << 13;
/// And at so many that are alike, since the rest of them are data.
const MOST_ALIKE: u16 = 200;
/// Of a long array of data, the first elements stand for all.
const FEW_WORDS: u64 = 256;
/// A bundle has its modules within one function that covers most of it.
const BUNDLE: u64 = 100_000;

/// The types of contexts, counted from the first.
pub(super) mod kind {
    pub const FUNCTION: u16 = 5;
    pub const MODULE: u16 = 6;
    pub const NATIVE: u16 = 7;
    pub const SCRIPT: u16 = 8;
}

pub(super) const SCOPE: u64 = 16;
pub(super) const PREVIOUS: u64 = 24;

#[derive(Clone)]
pub(super) struct Script {
    pub name: Rc<str>,
    /// It starts a path.
    pub step: Step,
    pub rank: u32,
    length: u64,
}

#[derive(Default)]
pub(super) struct Modules {
    /// By the address of each.
    scripts: HashMap<u64, Script>,
    /// Likewise, the characters at which the lines of the program's own end.
    line_ends: HashMap<u64, Vec<u32>>,
    /// By the address of a scope: whether it is a module's.
    scopes: HashMap<u64, bool>,
    /// By its tagged address: each object that is a root, with the start of its paths and its rank.
    pub roots: HashMap<u64, (Step, u32)>,
    /// Those of the program's own that the search has missed, and the census has met.
    pub missed: HashMap<u64, (Step, u32)>,
}

/// As a person would call it: a package's file by its path from `node_modules` on, and the program's own by its name.
fn short_name(path: &str) -> (String, u32) {
    let path = path.strip_prefix("file://").unwrap_or(path).split(['?', '#']).next().unwrap_or_default();
    let mut parts = path.rsplitn(3, '/');
    match (
        path.rsplit_once("/node_modules/").or(path.split_once("/share/nodejs/")),
        parts.next(),
        parts.next(),
    ) {
        _ if path.starts_with("node:") => (path.into(), rank::NODE),
        _ if path.starts_with("data:") || path.is_empty() => ("<eval>".into(), rank::PACKAGES),
        (Some((_, within)), ..) => (within.into(), rank::PACKAGES),
        (_, Some(file), Some(directory)) if file.starts_with("index.") => {
            (format!("{directory}/{file}"), rank::OWN_MODULES)
        }
        (_, file, _) => (file.unwrap_or(path).into(), rank::OWN_MODULES),
    }
}

impl JavaScriptHeap<'_> {
    pub(super) fn script(
        &mut self,
        Context { reader, labels, .. }: &mut Context,
        shared: Value,
    ) -> Option<Script> {
        let script = self.build.script_of(reader, shared)?;
        if let Some(known) = self.modules.scripts.get(&script.start) {
            return Some(known.clone());
        }
        let (name, rank) = short_name(&script.field(reader, 16)?.text(reader).unwrap_or_default());
        let length =
            script.field(reader, 8).and_then(|source| reader.int(source.start, 12)).unwrap_or(0).into();
        let found = Script {
            step: labels.step(Segment::Frame(name.as_str().into())),
            name: name.into(),
            rank,
            length,
        };
        Some(self.modules.scripts.entry(script.start).or_insert(found).clone())
    }

    /// As in `function onTick`. One of the program's own that has no name goes by its line.
    pub(super) fn describe_function(&mut self, context: &mut Context, shared: Value) -> String {
        let name = self.build.function_name(&mut context.reader, shared);
        let mut place = |context: &mut Context| {
            let name = self
                .script(context, shared)
                .filter(|it| it.rank == rank::OWN_MODULES && it.length < 8 << 20)?
                .name;
            let reader = &mut context.reader;
            let (script, start) =
                (self.build.script_of(reader, shared)?, self.build.start_of(reader, shared)?);
            let source = script.field(reader, 8)?;
            let ends = self.modules.line_ends.entry(script.start).or_insert_with(|| {
                let (mut ends, mut at) = (Vec::new(), 0);
                source.each_character(reader, |byte| {
                    ends.extend((byte == b'\n').then_some(at));
                    at += 1;
                });
                ends
            });
            Some(format!("at {name}:{}", 1 + ends.partition_point(|end| u64::from(*end) < start)))
        };
        name.or_else(|| place(context)).map_or("function".into(), |it| format!("function {it}"))
    }

    /// The context of a function's module, if it has one, and that module's script.
    pub(super) fn module_of(&mut self, context: &mut Context, function: Value) -> Option<(Value, Script)> {
        let (build, reader) = (self.build, &mut context.reader);
        let mut outermost = function
            .field(reader, build.function_context)
            .filter(|it| build.is_context(it.kind) && it.kind != build.first_context + kind::NATIVE)?;
        for _ in 0..64 {
            let previous = outermost.field(reader, PREVIOUS).filter(|it| build.is_context(it.kind))?;
            if previous.kind == build.first_context + kind::NATIVE
                || self.is_module(reader, outermost) == Some(true)
            {
                break;
            }
            outermost = previous;
        }
        let is_module = self.is_module(reader, outermost);
        let shared = build.shared_of(reader, function).filter(|_| is_module != Some(false))?;
        let (script, reader) = (self.script(context, shared)?, &mut context.reader);
        if is_module.is_none() {
            let info = outermost.field(reader, SCOPE)?;
            let span = Scope::new(build, reader, info).and_then(|it| it.span(build, reader));
            let is_whole = span.is_some_and(|[start, end]| {
                start == 0 || (script.length >= BUNDLE && end.saturating_sub(start) > script.length / 5 * 4)
            });
            self.modules.scopes.insert(info.start, is_whole);
            is_whole.then_some(())?;
        }
        Some((outermost, script))
    }

    /// `None` if that is not known yet.
    pub(super) fn is_module(&self, reader: &mut Reader, context: Value) -> Option<bool> {
        match context.kind.wrapping_sub(self.build.first_context) {
            kind::MODULE | kind::SCRIPT => Some(true),
            kind::FUNCTION => {
                self.modules.scopes.get(&reader.long(context.start, SCOPE)?.wrapping_sub(1)).copied()
            }
            _ => Some(false),
        }
    }

    /// Of an ECMAScript module: its script, and the offset of the array of its own exports, which follows its code.
    pub(super) fn code_of_module(
        &mut self,
        context: &mut Context,
        module: Value,
        bytes: u64,
    ) -> Option<(Script, u64)> {
        let (build, reader) = (self.build, &mut context.reader);
        let (shared, offset) = (16..bytes).step_by(8).find_map(|offset| {
            let code = module.field(reader, offset)?;
            let is_running = code.kind >= build.first_receiver && !build.is_function(code.kind);
            let code = if is_running { code.field(reader, 24)? } else { code };
            Some((code.of(build.shared).or_else(|| build.shared_of(reader, code))?, offset))
        })?;
        Some((self.script(context, shared)?, offset + 8))
    }

    /// Searches from these tagged addresses, breadth first.
    pub(super) fn find_modules(&mut self, context: &mut Context, first: impl Iterator<Item = u64>) {
        let (mut seen, global) = (Marks::default(), self.steps.global);
        let mut queue = VecDeque::from_iter(first.filter(|it| *it != 0 && seen.insert(*it)));
        let (mut room, mut alike) = (MOST_SEARCHED, HashMap::<(u32, u64), u16>::default());
        while room > 0
            && let Some(address) = queue.pop_front()
        {
            let start = address & !MOVING;
            let Some((index, bytes)) = self.measure(context, start) else { continue };
            let shape = self.shapes.all[index as usize].clone();
            let value = Value { start, kind: shape.kind };
            let code = match shape.form {
                Form::Object(Builtin::Function) => context.reader.long(start, self.build.function_shared),
                Form::Context => context.reader.long(start, SCOPE),
                Form::Object(Builtin::Array) => None,
                Form::Object(_) | Form::Reaction if !shape.is_dictionary => Some(0),
                _ => None,
            };
            if code.is_some_and(|code| {
                *alike.entry((index, code)).and_modify(|it| *it = it.saturating_add(1)).or_default()
                    > MOST_ALIKE
            }) {
                continue;
            }
            let found = match shape.form {
                Form::Object(Builtin::Function) => {
                    self.module_of(context, value).map(|(module, it)| (module.start, it.step, it.rank))
                }
                Form::Module => {
                    self.code_of_module(context, value, bytes).map(|(it, _)| (start, it.step, it.rank))
                }
                Form::Object(Builtin::Global) => Some((start, global, rank::OWN_MODULES)),
                Form::Object(Builtin::WeakMap | Builtin::Weak) => continue,
                Form::Object(_)
                | Form::Array
                | Form::Properties
                | Form::Context
                | Form::Cell(_)
                | Form::Reaction
                | Form::Accessors
                | Form::Other => None,
                // It leads to the prototype, which has the methods.
                Form::Metadata(_) if shape.kind == self.build.map => None,
                _ => continue,
            };
            if let Some((root, step, rank)) = found {
                self.modules
                    .roots
                    .entry(self.pages.tag(&mut context.reader, root + 1))
                    .or_insert((step, rank));
            }
            room -= 1;
            let is_long = shape.form == Form::Array && bytes / 8 > MOST_WORDS;
            let words = if shape.kind == self.build.map {
                24..32
            } else {
                0..bytes.min(8 * if is_long { FEW_WORDS } else { MOST_WORDS })
            };
            for offset in words.step_by(8) {
                let target = self.load(context, start + offset, Target::Plain).unwrap_or(0);
                if target != 0 && queue.len() < MOST_SEARCHED && seen.insert(target) {
                    queue.push_back(target);
                }
            }
        }
        self.modules.roots.remove(&0);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_script_goes_by_a_short_name_that_has_no_data() {
        for (path, name) in [
            ("/srv/shop/app.js", "app.js"),
            ("file:///srv/shop/routes/index.mjs?token=1", "routes/index.mjs"),
            ("/srv/node_modules/a/node_modules/@b/c/lib/x.js", "@b/c/lib/x.js"),
            ("node:internal/timers", "node:internal/timers"),
            ("data:text/javascript,secret", "<eval>"),
            ("[eval]", "[eval]"),
        ] {
            assert_eq!(super::short_name(path).0, name);
        }
    }
}
