//! Plans the probes of an allocator's functions.

use std::collections::HashSet;
use std::ops::Range;

use heaptrace_binary::code::Code;
use heaptrace_binary::symbols::demangle;
use heaptrace_common::probe::{Cookie, Role};
use heaptrace_os::elf::Module;
use heaptrace_profile::Note;

use super::allocator::Allocator;
use super::placement::{self, Place};
use super::{Probe, ReturnProbe};

/// The probes to attach when the functions up to `allowed` get return probes, and the rest do not.
pub fn select(probes: &[Probe], allowed: Option<ReturnProbe>) -> Vec<Probe> {
    let is_needed = |probe: &&Probe| match Some(probe.return_probe) <= allowed {
        true => !probe.cookie.is(Role::Exit) && !probe.cookie.has(Cookie::BY_EXITS),
        false => !probe.cookie.has_return_probe(),
    };
    once_each(probes.iter().filter(is_needed).cloned())
}

/// Functions share the code that they end in.
fn once_each(probes: impl Iterator<Item = Probe>) -> Vec<Probe> {
    let mut seen = HashSet::new();
    probes.filter(|probe| seen.insert((probe.offset, probe.cookie))).collect()
}

impl Allocator {
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        self.releasing.iter().chain(&self.allocating)
    }

    pub(super) fn place(&mut self, code: &Code, name: &str, function: Range<u64>, cookie: Cookie) {
        let name = demangle(name);
        // A pool's own function may change the size on the way, and the first is the one asked for.
        if cookie.is(Role::AllocUntilExit)
            && self.pool_functions.is_empty()
            && placement::only_forwards(code, function.clone())
        {
            return;
        }
        let path = code.module.path.display();
        let entry = placement::entry(code, function.clone(), cookie);
        let mut places = Vec::new();
        if cookie.is(Role::Free) {
            places.push((entry, ReturnProbe::Never));
        } else {
            let (mut by_exits, mut return_probe) = (entry, ReturnProbe::Never);
            if cookie.is(Role::Alloc) {
                let later = placement::after_first_push(code, function.clone(), &entry).unwrap_or(entry);
                by_exits = Place { cookie: later.cookie.with(Cookie::BY_EXITS), ..later };
                // Up to glibc 2.33, a process's first call of each function leaves through a hook.
                let has_hook =
                    cookie.has(Cookie::GLIBC) && placement::jumps_through_pointer(code, function.clone());
                return_probe = if has_hook { ReturnProbe::Needed } else { ReturnProbe::OnRequest };
            }
            match placement::exits(code, function.clone(), &by_exits) {
                Some(exits) => {
                    let entries = cookie.is(Role::Alloc).then_some(entry).into_iter().chain([by_exits]);
                    places.extend(entries.chain(exits).map(|place| (place, return_probe)));
                }
                None if self.can_bear_return_probe(code.module, cookie) => {
                    self.undecodable.push(name.to_string());
                    places.push((entry, ReturnProbe::Needed));
                }
                None => {
                    let (function, file) = (name.to_string(), code.module.path.clone());
                    return self.caveats.push(Note::Undecodable { function, file });
                }
            }
        }
        places.extend(
            placement::restarts(code, function.clone()).into_iter().map(|jump| (jump, ReturnProbe::Never)),
        );
        let probes =
            if cookie.block().index().is_some() { &mut self.releasing } else { &mut self.allocating };
        for (Place { address, emulated, reason, cookie }, return_probe) in places {
            let Some(offset) = code.module.offset_of(address) else { continue };
            let distance = address.wrapping_sub(function.start);
            let how = if emulated { "emulated" } else { "single-stepped" };
            probes.push(Probe {
                offset,
                cookie: if emulated { cookie } else { cookie.with(Cookie::STEPPED) },
                lead: if cookie.is(Role::Exit) { 0 } else { distance },
                return_probe,
                description: format!("{name}{:+} in {path}: {how}; {reason}", distance as i64),
            });
        }
    }

    /// Its C functions run none of the program's code, so nothing unwinds through them.
    pub fn is_known(&self) -> bool {
        const KNOWN: [&str; 5] = ["glibc", "musl", "jemalloc", "tcmalloc", "mimalloc"];
        self.names.iter().all(|name| KNOWN.contains(name))
    }

    /// A program that has an allocator linked in may have its own wrappers under the same names.
    fn can_bear_return_probe(&self, module: &Module, cookie: Cookie) -> bool {
        cookie.is(Role::Alloc) && (cookie.has(Cookie::GLIBC) || (!module.is_program() && self.is_known()))
    }
}
