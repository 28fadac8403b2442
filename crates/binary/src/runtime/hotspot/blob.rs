//! The code cache: which blob holds an address, and which methods a compiled call lies in.

use heaptrace_profile::Frame;

use super::layout::{DebugInfo, Layout, Metadata, Pointer};
use super::method::{Method, SourceMaps};
use super::packed::Packed;
use crate::runtime::peek::Peek;

pub struct Blob<'a> {
    layout: &'a Layout,
    memory: &'a Peek<'a>,
    /// The address of the code heap's header for it.
    pub block: u64,
    address: u64,
    pub name: String,
}

/// The addresses of the parts of a compiled method's debug information.
struct Tables {
    calls: std::ops::Range<u64>,
    scopes: std::ops::Range<u64>,
    methods: u64,
}

/// A heap has a byte for each segment: zero at a block's start, and else how far back to look.
fn block_at(pc: u64, heap: u64, layout: &Layout, memory: &Peek) -> Option<u64> {
    const FREE: u8 = 0xff;
    let bound = |space: u64, end: u64| memory.word(heap, space + end);
    let low = bound(layout.heap_memory, layout.space_low).filter(|low| *low <= pc)?;
    bound(layout.heap_memory, layout.space_high).filter(|high| pc < *high)?;
    let bits = memory.get::<u32>(heap, layout.heap_segment_bits)?;
    let (map, mut segment) =
        (bound(layout.heap_segment_map, layout.space_low)?, (pc - low).checked_shr(bits)?);
    loop {
        match memory.get::<u8>(map, segment)? {
            0 => return Some(low + (segment << bits)),
            FREE => return None,
            back => segment = segment.checked_sub(back.into())?,
        }
    }
}

impl<'a> Blob<'a> {
    pub fn holding(pc: u64, layout: &'a Layout, memory: &'a Peek) -> Option<Self> {
        const MOST_HEAPS: u32 = 8;
        let list = memory.word(layout.heaps, 0)?;
        let (count, items) =
            (memory.get::<u32>(list, layout.list_length)?, memory.word(list, layout.list_items)?);
        let mut heaps =
            (0..count.min(MOST_HEAPS)).filter_map(|index| memory.word(items, 8 * u64::from(index)));
        let block = heaps.find_map(|heap| block_at(pc, heap, layout, memory))?;
        memory.get::<u8>(block, layout.block_is_used).filter(|used| *used != 0)?;
        let address = block + layout.block_bytes;
        Some(Self {
            layout,
            memory,
            block,
            address,
            name: memory.c_string(memory.word(address, layout.blob_name)?)?,
        })
    }

    pub fn int(&self, field: u64) -> Option<i32> {
        self.memory.get(self.address, field)
    }

    fn place(&self, field: Pointer) -> Option<u64> {
        field.read(self.memory, self.address)
    }

    /// It is a method's compiled code, or the wrapper of a native one.
    pub fn is_method(&self) -> bool {
        self.name.ends_with("nmethod")
    }

    /// A frame that is to be deoptimized returns here, and keeps its real return address within itself.
    pub fn is_deopt_handler(&self, pc: u64) -> bool {
        self.layout.format.compiled_deopt_handlers.iter().any(|handler| self.place(*handler) == Some(pc))
    }

    pub fn method(&self) -> Option<u64> {
        self.memory.word(self.address, self.layout.compiled_method)
    }

    fn tables(&self) -> Option<Tables> {
        let after = |base: u64, field| Some(base.wrapping_add_signed(self.int(field)?.into()));
        let word = |field| self.memory.word(self.address, field);
        Some(match self.layout.format.debug_info {
            DebugInfo::Within { scopes, metadata, calls, calls_end } => {
                let calls = after(self.address, calls)?..after(self.address, calls_end)?;
                Tables { scopes: word(scopes)?..calls.start, calls, methods: after(self.address, metadata)? }
            }
            DebugInfo::Apart { base, bytes, calls, scopes, ref metadata } => {
                let base = word(base)?;
                let methods = match *metadata {
                    Metadata::Mutable { base, relocation_bytes } => after(word(base)?, relocation_bytes)?,
                    Metadata::AfterCode { data, metadata } => after(self.address, data)?
                        .wrapping_add(self.memory.get::<u16>(self.address, metadata)?.into()),
                };
                let scopes = after(base, scopes)?..after(base, bytes)?;
                Tables { calls: after(base, calls)?..scopes.start, scopes, methods }
            }
        })
    }

    /// Where the innermost scope of the call that returns to `pc` is described.
    fn scope_at(&self, pc: u64, tables: &Tables) -> Option<u32> {
        let offset = u32::try_from(pc.checked_sub(self.place(self.layout.format.blob_code)?)?).ok()?;
        let calls =
            self.memory.bytes(tables.calls.start, tables.calls.end.checked_sub(tables.calls.start)?)?;
        let field =
            |call: &[u8], at: u64| call.get(at as usize..)?.first_chunk().copied().map(u32::from_ne_bytes);
        let mut calls = calls.chunks_exact(self.layout.call_bytes.max(1) as usize);
        field(
            calls.find(|call| field(call, self.layout.call_offset) == Some(offset))?,
            self.layout.call_scope,
        )
    }

    /// The method, after those that were inlined into it at this call.
    pub fn frames(&self, pc: u64, maps: &mut SourceMaps) -> Option<Vec<Frame>> {
        /// The three numbers that a scope begins with.
        const SCOPE_BYTES: u64 = 15;
        let method = |address| Method::at(address, self.layout, self.memory);
        let tables = self.tables()?;
        // A native method has no scopes, and nor has a call that cannot stop for the collector.
        let Some(mut scope) = self.scope_at(pc, &tables).filter(|scope| *scope != 0) else {
            return Some(vec![method(self.method()?)?.frame(None)?]);
        };
        let mut frames = Vec::new();
        while scope != 0 {
            let start = tables.scopes.start.checked_add(scope.into())?;
            let bytes = self.memory.bytes(start, tables.scopes.end.checked_sub(start)?.min(SCOPE_BYTES))?;
            let mut packed = Packed { bytes: &bytes, excluded: self.layout.format.excluded_bytes };
            // The method and the index are each one too high, so that zero can mean none, or the entry.
            let (caller, number, index) = (packed.number()?, packed.number()?, packed.number()?);
            let address = self.memory.word(tables.methods, 8 * u64::from(number.checked_sub(1)?))?;
            frames.extend(method(address)?.frames(index.saturating_sub(1), maps)?);
            scope = Some(caller).filter(|caller| *caller < scope)?;
        }
        Some(frames)
    }
}
