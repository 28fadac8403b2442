//! The allocators' functions that the library stands in front of.
//!
//! It exports the standard ones. To export an allocator's own, such as `mallocx`, would make programs that look
//! for them believe in an allocator that is not there. So those are redirected where they are defined.

use core::cell::UnsafeCell;
use core::ffi::CStr;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use heaptrace_common::functions;
use heaptrace_common::probe::Cookie;

use crate::arch::{self, Function, THUNKS};
use crate::linux::elf::{self, Object};

pub type Export = extern "C" fn(usize, usize, usize) -> usize;
/// A standard function's name, this library's, and what serves that where nothing else has the name.
pub type Standard = (&'static CStr, Export, Export);
/// The standard functions' hooks come first. This is the index of one.
pub const FREE: usize = 1;

#[derive(Clone, Copy)]
pub struct Hook {
    pub address: usize,
    bytes: usize,
    pub cookie: Cookie,
    /// Its allocator's `malloc_usable_size`, or zero.
    usable_size: usize,
    pub is_libcs: bool,
    standard: Option<&'static Standard>,
}

impl Hook {
    pub const NONE: Self =
        Self { address: 0, bytes: 0, cookie: Cookie(0), usable_size: 0, is_libcs: false, standard: None };

    #[inline(always)]
    pub fn call(&self, [a, b, c, d, e, f]: [usize; 6]) -> usize {
        // SAFETY: it is the function that the program meant to call, and none takes more arguments.
        unsafe { core::mem::transmute::<usize, Function>(self.address)(a, b, c, d, e, f) }
    }

    /// Of a block that it has just given, or zero if that is unknown.
    pub fn usable_size(&self, block: usize) -> usize {
        // SAFETY: the function is null, or takes a block of this allocator.
        unsafe { core::mem::transmute::<usize, Option<extern "C" fn(usize) -> usize>>(self.usable_size) }
            .map_or(0, |measure| measure(block))
    }
}

struct Table(UnsafeCell<[Hook; THUNKS]>);

// SAFETY: a hook is written once, as the process starts, and before any call can have its index.
unsafe impl Sync for Table {}

static TABLE: Table = Table(UnsafeCell::new([Hook::NONE; THUNKS]));
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The bounds of this library's code, and then of all the hooked functions.
static OWN_CODE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
static SPAN: [AtomicUsize; 2] = [AtomicUsize::new(usize::MAX), AtomicUsize::new(0)];

#[inline(always)]
pub fn get(index: usize) -> &'static Hook {
    // SAFETY: see `Table`.
    unsafe { &(*TABLE.0.get())[index % THUNKS] }
}

fn all() -> impl Iterator<Item = &'static Hook> {
    (0..COUNT.load(Acquire)).map(get)
}

fn add(hook: Hook) -> Option<usize> {
    let Hook { address, bytes, .. } = hook;
    let index = Some(COUNT.load(Relaxed)).filter(|index| *index < THUNKS)?;
    // SAFETY: see `Table`.
    unsafe { (*TABLE.0.get())[index] = hook };
    if bytes != 0 {
        SPAN[0].fetch_min(address, Relaxed);
        SPAN[1].fetch_max(address + bytes + 1, Relaxed);
    }
    COUNT.store(index + 1, Release);
    Some(index)
}

#[inline(always)]
fn range([start, end]: &[AtomicUsize; 2]) -> Range<usize> {
    start.load(Relaxed)..end.load(Relaxed)
}

/// One of the hooked functions has made this call, or jumped here. That needs no state, which a `longjmp` would
/// leave behind and a signal handler would find.
#[inline(always)]
pub fn is_nested(return_address: usize) -> bool {
    is_ours(return_address)
        || range(&SPAN).contains(&return_address)
            && all().any(|hook| return_address.wrapping_sub(hook.address + 1) < hook.bytes)
}

/// It lies among the hooked functions, as their helpers do.
pub fn is_in_allocator(address: usize) -> bool {
    all().any(|hook| hook.address.abs_diff(address) < 64 << 10)
}

#[inline(always)]
pub fn is_ours(address: usize) -> bool {
    range(&OWN_CODE).contains(&address)
}

/// The first call comes from the loader or a constructor, before there is a second thread.
#[inline(always)]
pub fn find_once(standard: &'static [Standard]) {
    if COUNT.load(Acquire) == 0 {
        find_standard(standard);
    }
}

#[cold]
fn find_standard(all: &'static [Standard]) {
    elf::start();
    let own = elf::find_object(|object| object.is_ours().then(|| object.code())?).unwrap_or_default();
    OWN_CODE[0].store(own.start, Relaxed);
    OWN_CODE[1].store(own.end, Relaxed);
    let (measure, libc) = (elf::find_next(c"malloc_usable_size"), elf::find_next(c"__libc_start_main"));
    for standard @ (name, _, fallback) in all {
        let cookie = name.to_str().ok().and_then(functions::standard).unwrap_or(Cookie(0));
        let mut hook = Hook { address: *fallback as usize, cookie, standard: Some(standard), ..Hook::NONE };
        if let Some(symbol) = elf::find_next(name) {
            (hook.address, hook.bytes) = (symbol.address, symbol.bytes);
            hook.usable_size = measure.filter(|it| it.object == symbol.object).map_or(0, |it| it.address);
            hook.is_libcs = libc.is_some_and(|it| it.object == symbol.object);
        }
        add(hook);
    }
}

type CookieOf = fn(&str) -> Option<Cookie>;

/// How to read the names of the allocator that an object holds.
fn family(object: &Object) -> Option<CookieOf> {
    let families: [(&CStr, CookieOf); 6] = [
        (c"mallocx", functions::standard),
        (c"je_mallocx", |name| functions::standard(name.strip_prefix("je_")?)),
        (c"tc_malloc", functions::gperftools),
        (c"mi_malloc", functions::mimalloc),
        (c"scalable_malloc", functions::tbbmalloc),
        (c"__TBB_malloc_proxy", |_| None),
    ];
    families.into_iter().find(|(mark, _)| object.find(mark).is_some()).map(|(_, cookie_of)| cookie_of)
}

/// A lookup that begins in libc, as with `RTLD_DEEPBIND` or its handle, then finds this library's functions too.
fn redefine_standard(libc: &Object) {
    for (address, &(name, export, _)) in all().filter_map(|hook| Some((hook.address, hook.standard?))) {
        if let Some(symbol) = libc.find(name).filter(|it| it.address == address && it.bytes != 0) {
            // SAFETY: the export calls that function.
            unsafe { libc.redefine(symbol, export as usize) };
        }
    }
}

/// Gives an address in each allocator whose own functions are then all redirected.
///
/// It is for the first call after libc has started: the loader has bound every object by then, and mapped no other.
pub fn redirect_allocators() -> [usize; 8] {
    let (standard_count, mut is_past) = (COUNT.load(Relaxed), false);
    let is_standard = |name: &CStr| all().any(|hook| hook.standard.is_some_and(|it| it.0 == name));
    let index_of = |address| (standard_count..COUNT.load(Relaxed)).find(|it| get(*it).address == address);
    let mut redirected = [0; _];
    let mut slots = redirected.iter_mut();
    elf::find_object::<()>(|object| {
        // A program calls its own functions directly.
        let was_past = is_past;
        is_past |= object.is_ours();
        if was_past && object.find(c"__libc_start_main").is_some() {
            redefine_standard(object);
        }
        let cookie_of = family(object).filter(|_| was_past)?;
        let mut is_whole = true;
        for (name, symbol) in object.functions().filter(|(name, _)| !is_standard(name)) {
            let cookie = name.to_str().ok().and_then(|name| cookie_of(name).or(functions::operator(name)));
            let Some(cookie) = cookie else { continue };
            let hook = Hook { address: symbol.address, bytes: symbol.bytes, cookie, ..Hook::NONE };
            let index = index_of(symbol.address).or_else(|| add(hook));
            // SAFETY: the thunk calls that function.
            is_whole &= index.is_some_and(|index| unsafe { object.redefine(symbol, arch::thunk(index)) });
        }
        *slots.next()? = if is_whole { object.code()?.start } else { 0 };
        None
    });
    if COUNT.load(Relaxed) == standard_count {
        return redirected;
    }
    let thunk_for = |address| range(&SPAN).contains(&address).then(|| index_of(address))?.map(arch::thunk);
    // SAFETY: each thunk calls the function whose address it replaces.
    let failed = elf::find_object(|object| (!unsafe { object.rebind(thunk_for) }).then_some(()));
    if failed.is_none() { redirected } else { [0; _] }
}
