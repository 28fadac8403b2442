//! Finds and redirects the symbols of loaded objects.
//!
//! `dlsym` would allocate, change what `dlerror` says, and need a library of its own on old glibc.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

#[cfg(target_pointer_width = "32")]
use libc::{Elf32_Ehdr as FileHeader, Elf32_Phdr as ProgramHeader, Elf32_Sym as RawSymbol};
#[cfg(target_pointer_width = "64")]
use libc::{Elf64_Ehdr as FileHeader, Elf64_Phdr as ProgramHeader, Elf64_Sym as RawSymbol};

const WORD: usize = size_of::<usize>();

mod tag {
    pub const PLTRELSZ: usize = 2;
    pub const HASH: usize = 4;
    pub const STRTAB: usize = 5;
    pub const SYMTAB: usize = 6;
    /// The address and the size of the relocations, and the words of each.
    pub const RELOCATIONS: (usize, usize, usize) =
        if cfg!(target_arch = "arm") { (17, 18, 2) } else { (7, 8, 3) };
    pub const DEBUG: usize = 21;
    pub const JMPREL: usize = 23;
    pub const GNU_HASH: usize = 0x6fff_fef5;
    pub const VERSYM: usize = 0x6fff_fff0;
}

/// It is valid while the loader shows it to [`find_object`].
pub struct Object<'a> {
    base: usize,
    headers: &'a [ProgramHeader],
}

#[derive(Clone, Copy)]
pub struct Symbol {
    pub address: usize,
    pub bytes: usize,
    /// Tells its object from others.
    pub object: usize,
    entry: *const RawSymbol,
}

/// Visits the objects in the order in which the loader searches them, until one gives a result.
pub fn find_object<T>(mut visit: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    let mut result = None;
    each_info(&mut |info| {
        // SAFETY: the loader gives the headers of an object that stays mapped meanwhile.
        let headers = unsafe { core::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        result = visit(&Object { base: info.dlpi_addr as usize, headers });
        result.is_some()
    });
    result
}

type Visitor<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;

fn each_info(mut visit: Visitor) {
    unsafe extern "C" fn call(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the first is the loader's, and the last is the one given below.
        unsafe { (*visit.cast::<Visitor>())(&*info).into() }
    }
    // SAFETY: the function is null or libc's, and the visitor outlives the call.
    unsafe {
        let iterate = core::mem::transmute::<usize, Option<Iterate>>(ITERATE.load(Relaxed));
        iterate.unwrap_or(libc::dl_iterate_phdr)(Some(call), (&raw mut visit).cast());
    }
}

type Callback = unsafe extern "C" fn(*mut libc::dl_phdr_info, usize, *mut c_void) -> c_int;
type Iterate = unsafe extern "C" fn(Option<Callback>, *mut c_void) -> c_int;

static ITERATE: AtomicUsize = AtomicUsize::new(0);

/// Finds libc's own `dl_iterate_phdr`, by the list for debuggers. A sanitizer's, which the name would lead to, does
/// not work while the sanitizer starts, and that is when it first allocates.
pub fn start() -> Option<()> {
    // SAFETY: the kernel or the loader has put the program's headers there.
    let headers: &[ProgramHeader] = unsafe {
        core::slice::from_raw_parts(super::auxiliary(libc::AT_PHDR) as _, super::auxiliary(libc::AT_PHNUM))
    };
    let own = headers.iter().find(|header| header.p_type == libc::PT_PHDR)?;
    let program = Object { base: headers.as_ptr().addr().wrapping_sub(own.p_vaddr as usize), headers };
    // SAFETY: `r_debug` has the first `link_map` in its second word. That has the base first, and the next fourth.
    let word = |at: usize, index: usize| (at != 0).then(|| unsafe { *(at as *const usize).add(index) });
    let maps = core::iter::successors(word(program.value(tag::DEBUG)?, 1), |map| word(*map, 3));
    let libraries = maps.filter_map(|map| Object::at(word(map, 0)?));
    let found = libraries
        .filter(|it| it.find(c"__libc_start_main").is_some())
        .find_map(|it| it.find(c"dl_iterate_phdr"));
    found.map(|symbol| ITERATE.store(symbol.address, Relaxed))
}

/// The definition that this library's own hides.
pub fn find_next(name: &CStr) -> Option<Symbol> {
    let mut is_past = false;
    find_object(|object| match is_past {
        true => object.find(name),
        false => {
            is_past = object.is_ours();
            None
        }
    })
}

pub fn find_anywhere(name: &CStr) -> Option<usize> {
    find_object(|object| object.find(name)).map(|symbol| symbol.address)
}

/// glibc exports the first function of these, and links the second into each program.
pub fn at_fork(before: extern "C" fn(), in_child: extern "C" fn()) {
    type Register = extern "C" fn(extern "C" fn(), usize, extern "C" fn(), usize);
    if let Some(found) = [c"__register_atfork", c"pthread_atfork"].into_iter().find_map(find_next) {
        // SAFETY: both take three handlers, which may be null, and the first also an owner, which may be too.
        unsafe { core::mem::transmute::<usize, Register>(found.address)(before, 0, in_child, 0) }
    }
}

impl Object<'_> {
    /// A library has its file's header at its base.
    fn at(base: usize) -> Option<Self> {
        // SAFETY: the page has been found readable, and the loader has used these headers too.
        unsafe {
            let header = super::is_readable(base).then(|| &*(base as *const FileHeader))?;
            let headers =
                header.e_ident.starts_with(b"\x7fELF").then_some((base + header.e_phoff as usize) as _)?;
            Some(Self { base, headers: core::slice::from_raw_parts(headers, header.e_phnum.into()) })
        }
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    pub fn code(&self) -> Option<Range<usize>> {
        self.segments(libc::PT_LOAD).find(|(_, flags)| flags & libc::PF_X != 0).map(|(range, _)| range)
    }

    pub fn is_ours(&self) -> bool {
        self.code().is_some_and(|code| code.contains(&crate::arch::thunk(0)))
    }

    fn value(&self, wanted: usize) -> Option<usize> {
        let (dynamic, _) = self.segments(libc::PT_DYNAMIC).next()?;
        // SAFETY: the segment is a mapped list of tags and values.
        let entries = dynamic.step_by(2 * WORD).map(|at| unsafe { *(at as *const [usize; 2]) });
        entries.take_while(|[tag, _]| *tag != 0).find(|[tag, _]| *tag == wanted).map(|[_, value]| value)
    }

    /// glibc adds the base to these where it can write them. musl never does.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        let value = self.value(tag)?;
        let is_absolute = self.segments(libc::PT_LOAD).any(|(range, _)| range.contains(&value));
        Some(if is_absolute { value } else { value.wrapping_add(self.base) } as *const T)
    }

    /// The indices of the symbols that may have this name, or of all.
    fn candidates(&self, name: Option<&CStr>) -> Option<Range<usize>> {
        // SAFETY: the tables are those by which the loader finds symbols too.
        unsafe {
            let Some(table) = self.table::<u32>(tag::GNU_HASH) else {
                return Some(0..*self.table::<u32>(tag::HASH)?.add(1) as usize);
            };
            let [count, first, filter_words] = [0, 1, 2].map(|index| *table.add(index) as usize);
            let buckets = core::slice::from_raw_parts(table.add(4 + filter_words * WORD / 4), count);
            let start = match name {
                Some(name) => {
                    let step = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add((*byte).into());
                    buckets[(name.to_bytes().iter().fold(5381, step) as usize).checked_rem(count)?]
                }
                None => *buckets.iter().max()?,
            };
            let (start, chains) =
                (Some(start as usize).filter(|start| *start != 0)?, buckets.as_ptr_range().end);
            let last = (start..).find(|index| *chains.add(index - first) & 1 != 0)?;
            Some(if name.is_some() { start } else { first }..last + 1)
        }
    }

    /// What the object defines, and whether in the default version.
    fn definitions(&self, name: Option<&CStr>) -> Option<impl Iterator<Item = (&CStr, &RawSymbol, bool)>> {
        const HIDDEN: u16 = 0x8000;
        let (symbols, names) = (self.table::<RawSymbol>(tag::SYMTAB)?, self.table::<c_char>(tag::STRTAB)?);
        let versions = self.table::<u16>(tag::VERSYM);
        // SAFETY: the indices come from the object's own hash table.
        Some(self.candidates(name)?.filter_map(move |index| unsafe {
            let (symbol, version) = (&*symbols.add(index), versions.map_or(0, |all| *all.add(index)));
            (symbol.st_shndx != 0)
                .then(|| (CStr::from_ptr(names.add(symbol.st_name as usize)), symbol, version & HIDDEN == 0))
        }))
    }

    fn symbol(&self, raw: &RawSymbol) -> Symbol {
        let address = self.base.wrapping_add(raw.st_value as usize);
        Symbol { address, bytes: raw.st_size as usize, object: self.headers.as_ptr().addr(), entry: raw }
    }

    pub fn find(&self, name: &CStr) -> Option<Symbol> {
        const INDIRECT: u8 = 10;
        // glibc's library for debugging the heap has no default versions, and programs bind to it all the same.
        let versions = self.definitions(Some(name))?.filter(|(other, ..)| *other == name);
        let (_, raw, _) = versions.max_by_key(|(.., is_default)| *is_default)?;
        let symbol = self.symbol(raw);
        if raw.st_info & 15 != INDIRECT {
            return Some(symbol);
        }
        // SAFETY: such a symbol is a function that chooses the real one, by the processor's features.
        let choose = unsafe { core::mem::transmute::<usize, extern "C" fn(usize) -> usize>(symbol.address) };
        Some(Symbol { address: choose(super::auxiliary(libc::AT_HWCAP)), bytes: 0, ..symbol })
    }

    pub fn functions(&self) -> impl Iterator<Item = (&CStr, Symbol)> {
        const FUNCTION: u8 = 2;
        let functions =
            self.definitions(None).into_iter().flatten().filter(|(_, raw, _)| raw.st_info & 15 == FUNCTION);
        functions.map(|(name, raw, _)| (name, self.symbol(raw)))
    }

    /// Stores a word, whatever the access of its page.
    ///
    /// # Safety
    /// The loader must have finished with the object, and the new value must serve in place of the old.
    unsafe fn overwrite(&self, at: usize, value: usize) -> bool {
        let page_bytes = super::auxiliary(libc::AT_PAGESZ);
        let page = at & !(page_bytes - 1);
        let Some((_, flags)) = self.segments(libc::PT_LOAD).find(|(range, _)| range.contains(&at)) else {
            return false;
        };
        // The loader protects that range from its first page, but not a last one that it only begins.
        let is_sealed = |(range, _): (Range<usize>, u32)| {
            range.start < page + page_bytes && page + page_bytes <= range.end
        };
        let is_writable = flags & libc::PF_W != 0 && !self.segments(libc::PT_GNU_RELRO).any(is_sealed);
        let access = libc::PROT_READ | if flags & libc::PF_X != 0 { libc::PROT_EXEC } else { 0 };
        // SAFETY: the page loses no access that it had, and the caller vouches for the word.
        unsafe {
            if !is_writable && !super::protect(page, page_bytes, access | libc::PROT_WRITE) {
                return false;
            }
            AtomicUsize::from_ptr(at as *mut usize).store(value, Relaxed);
            is_writable || super::protect(page, page_bytes, access)
        }
    }

    /// Has the loader give `address` for one of this object's symbols from now on.
    ///
    /// # Safety
    /// As for [`Self::overwrite`].
    pub unsafe fn redefine(&self, symbol: Symbol, address: usize) -> bool {
        let field = symbol.entry.expose_provenance() + core::mem::offset_of!(RawSymbol, st_value);
        // SAFETY: the caller vouches for it.
        unsafe { self.overwrite(field, address.wrapping_sub(self.base)) }
    }

    /// Replaces the addresses that the loader has already given to this object.
    ///
    /// # Safety
    /// As for [`Self::overwrite`].
    pub unsafe fn rebind(&self, replacement: impl Fn(usize) -> Option<usize>) -> bool {
        const SYMBOL_SHIFT: u32 = if WORD == 8 { 32 } else { 8 };
        let (start, bytes, words) = tag::RELOCATIONS;
        let mut is_done = true;
        for (start, bytes) in [(start, bytes), (tag::JMPREL, tag::PLTRELSZ)] {
            let Some((table, bytes)) = self.table::<usize>(start).zip(self.value(bytes)) else { continue };
            // SAFETY: each relocation names a word of the object, and the caller vouches for its new value.
            unsafe {
                for entry in core::slice::from_raw_parts(table, bytes / WORD).chunks_exact(words) {
                    let at = self.base.wrapping_add(entry[0]);
                    if entry[1] >> SYMBOL_SHIFT != 0
                        && at % WORD == 0
                        && let Some(new) = replacement(*(at as *const usize))
                    {
                        is_done &= self.overwrite(at, new);
                    }
                }
            }
        }
        is_done
    }
}

static AT_REST: AtomicU32 = AtomicU32::new(0);
/// `r_state` in glibc's interface for debuggers.
static STATE: AtomicPtr<AtomicU32> = AtomicPtr::new((&raw const AT_REST).cast_mut());

pub const LOADING: u32 = 1;

pub fn watch_loader() {
    if let Some(interface) = find_next(c"_r_debug") {
        STATE.store((interface.address + 3 * WORD) as *mut AtomicU32, Relaxed);
    }
}

/// Zero, [`LOADING`] or else unloading. glibc's loader allocates while it loads, and frees while it unloads.
#[inline(always)]
pub fn loader_state() -> u32 {
    // SAFETY: the loader is never unmapped.
    unsafe { (*STATE.load(Relaxed)).load(Relaxed) }
}

/// A number that changes with the loads that [`loader_state`] does not show.
pub fn loads_unwatched() -> u32 {
    let state = STATE.load(Relaxed);
    if core::ptr::eq(state, &AT_REST) {
        // musl's loader has its own allocator. It gives the first object with no lock, which glibc does not.
        let mut loads = 0;
        each_info(&mut |info| {
            loads = info.dlpi_adds as u32;
            true
        });
        return loads;
    }
    // SAFETY: from its version 2, `r_debug` has in its sixth word that of the first namespace of `dlmopen`.
    unsafe {
        let interface = state.cast::<usize>().sub(3);
        let other =
            if *interface.cast::<u32>() >= 2 { *interface.add(5) as *const usize } else { core::ptr::null() };
        if other.is_null() { 0 } else { 1 + *other.add(3).cast::<u32>() }
    }
}
