//! What one running HotSpot says of itself: its flags, the form of its pointers, and where its structures keep things.

use std::ops::Range;

use anyhow::{Context as _, Result, anyhow};
use foldhash::HashMap;
use heaptrace_binary::runtime::hotspot::{Described, Layout};
use heaptrace_binary::runtime::peek::Peek;
use heaptrace_os::elf::Module;

use crate::reader::Reader;

pub(crate) struct Vm {
    described: Described,
    pub layout: Layout,
    pub(super) offsets: Offsets,
    /// The address of each flag's value.
    flags: HashMap<String, u64>,
    /// The address of the `CollectedHeap`.
    pub heap: u64,
    pub reserved: Range<u64>,
    /// `None` if pointers to objects have eight bytes.
    pub(super) narrow: Option<Compression>,
    header: Header,
    pub alignment: u64,
    /// Where a class's mirror has that class, and its own size in words.
    pub mirror_class: u64,
    pub mirror_words: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Compression {
    base: u64,
    shift: u32,
}

/// How an object tells its class.
#[derive(Clone, Copy)]
enum Header {
    Wide,
    Narrow(Compression),
    /// In the first word, from this bit on.
    Compact(Compression, u32),
}

macro_rules! offsets {
    ($($field:ident: $($name:literal)|+,)*) => {
        pub(super) struct Offsets {
            $(pub $field: u64,)*
        }

        impl Offsets {
            fn new(described: &Described) -> Result<Self, String> {
                Ok(Self { $($field: described.any(&[$($name),+])?,)* })
            }
        }
    };
}

offsets! {
    class_shape: "Klass::_layout_helper",
    class_mirror: "Klass::_java_mirror",
    class_super: "Klass::_super",
    class_first_super: "Klass::_primary_supers[0]",
    class_interfaces: "Klass::_secondary_supers",
    class_next: "Klass::_next_link",
    class_constants: "InstanceKlass::_constants",
    class_fields: "InstanceKlass::_fieldinfo_stream" | "InstanceKlass::_fields",
    class_static_references: "InstanceKlass::_static_oop_field_count",
    class_methods: "InstanceKlass::_methods",
    class_virtual_methods: "Klass::_vtable_len",
    class_interface_methods: "InstanceKlass::_itable_len",
    class_bytes: "InstanceKlass",
    method_bytes: "Method",
    pool_length: "ConstantPool::_length",
    pool_cache: "ConstantPool::_cache",
    cache_references: "ConstantPoolCache::_resolved_references",
    loader_object: "ClassLoaderData::_class_loader",
    loader_is_hidden: "ClassLoaderData::_has_class_mirror_holder" | "ClassLoaderData::_is_anonymous",
    thread_object: "JavaThread::_threadObj",
    thread_anchor: "JavaThread::_anchor",
    thread_stack_base: "JavaThread::_stack_base",
    thread_stack_bytes: "JavaThread::_stack_size",
    thread_handles: "JavaThread::_active_handles" | "Thread::_active_handles",
    handles_count: "JNIHandleBlock::_top",
    handles_next: "JNIHandleBlock::_next",
    global_handles: "JNIHandles::_global_handles",
}

impl Compression {
    #[inline(always)]
    pub fn expand(self, narrow: u32) -> u64 {
        self.base.wrapping_add(u64::from(narrow) << self.shift)
    }
}

impl Vm {
    /// `bias` turns the file's addresses into the process's.
    pub fn new(module: &Module, bias: u64, reader: &mut Reader) -> Result<Self> {
        let peek = Peek::Memory(reader.memory);
        let described = Described::read(module, bias, &peek)
            .filter(|it| it.has_started(&peek) && reader.machine.word_size == 8);
        let described = described.context("its JVM has not started yet, or cannot be read")?;
        let unknown =
            |build| anyhow!("heaptrace reads the heaps of HotSpot 11 to 25, and not of this one ({build})");
        let layout = Layout::new(&described, &peek).map_err(unknown)?;
        let offsets = Offsets::new(&described).map_err(unknown)?;
        let get = |name: &str| described.get(name);
        let mut read = || {
            let (first, count) =
                (peek.word(get("JVMFlag::flags")?, 0)?, peek.word(get("JVMFlag::numFlags")?, 0)?);
            let [size, name, address] = [get("JVMFlag")?, get("JVMFlag::_name")?, get("JVMFlag::_addr")?];
            let flag = |at: u64| Some((peek.c_string(reader.long(at, name)?)?, reader.long(at, address)?));
            let flags = HashMap::from_iter(
                (0..count.min(1 << 12)).map(|index| first.wrapping_add(index * size)).filter_map(flag),
            );
            let is_on =
                |name: &str| flags.get(name).and_then(|it| peek.get::<u8>(*it, 0)).is_some_and(|it| it != 0);
            let compression = |class: &str, kind: &str| {
                let [base, shift] = ["_base", "_shift"].map(|part| {
                    let names = [
                        format!("{class}::{part}"),
                        format!("{class}::{kind}.{part}"),
                        format!("Universe::{kind}.{part}"),
                    ];
                    names.iter().find_map(|name| get(name))
                });
                Some(Compression {
                    base: peek.word(base?, 0)?,
                    shift: peek.get::<u32>(shift?, 0).filter(|it| *it < 32)?,
                })
            };
            let classes = compression("CompressedKlassPointers", "_narrow_klass");
            let header = match (is_on("UseCompactObjectHeaders"), is_on("UseCompressedClassPointers")) {
                (true, _) => Header::Compact(classes?, get("markWord::klass_shift")? as u32 % 64),
                (_, true) => Header::Narrow(classes?),
                _ => Header::Wide,
            };
            let narrow =
                Some(compression("CompressedOops", "_narrow_oop")?).filter(|_| is_on("UseCompressedOops"));
            let alignment = peek
                .get::<u32>(*flags.get("ObjectAlignmentInBytes")?, 0)
                .filter(|it| it.is_power_of_two())?;
            let heap = peek.word(layout.java_heap, 0)?;
            let [start, words] = peek.get::<[u64; 2]>(heap, get("CollectedHeap::_reserved")?)?;
            let in_mirror = |name| peek.get::<u32>(get(name)?, 0).map(u64::from);
            let mirror = [
                in_mirror("java_lang_Class::_klass_offset")?,
                in_mirror("java_lang_Class::_oop_size_offset")?,
            ];
            Some((
                flags,
                header,
                narrow,
                alignment.into(),
                heap,
                start..start.saturating_add(words.saturating_mul(8)),
                mirror,
            ))
        };
        let (flags, header, narrow, alignment, heap, reserved, [mirror_class, mirror_words]) =
            read().context("its JVM's settings cannot be read")?;
        Ok(Self {
            described,
            layout,
            offsets,
            flags,
            heap,
            reserved,
            narrow,
            header,
            alignment,
            mirror_class,
            mirror_words,
        })
    }

    /// An offset, a size or a constant, by the first of these names that this version has.
    pub(super) fn get(&self, names: &[&str]) -> Option<u64> {
        self.described.any(names).ok()
    }

    /// The word in that field. The base of a static one is zero.
    pub(super) fn field(&self, reader: &mut Reader, base: u64, names: &[&str]) -> Option<u64> {
        reader.long(base, self.get(names)?)
    }

    pub(super) fn is_on(&self, reader: &mut Reader, flag: &str) -> bool {
        self.flags.get(flag).and_then(|it| reader.byte(*it, 0)).is_some_and(|it| it != 0)
    }

    pub(super) fn largest_heap(&self, reader: &mut Reader) -> Option<u64> {
        reader.long(*self.flags.get("MaxHeapSize")?, 0)
    }

    pub(super) fn has_compact_headers(&self) -> bool {
        matches!(self.header, Header::Compact(..))
    }

    /// Of a pointer to an object, within another.
    #[inline(always)]
    pub(super) fn pointer_bytes(&self) -> u64 {
        if self.narrow.is_some() { 4 } else { 8 }
    }

    /// The object that a field points to. Zero for none.
    #[inline(always)]
    pub(super) fn pointer(&self, reader: &mut Reader, base: u64, offset: u64) -> Option<u64> {
        match self.narrow {
            Some(narrow) => reader.int(base, offset).map(|it| if it == 0 { 0 } else { narrow.expand(it) }),
            None => reader.long(base, offset),
        }
    }

    /// The address of an object's class, if an object is there.
    #[inline(always)]
    pub(super) fn class_of(&self, reader: &mut Reader, object: u64) -> Option<u64> {
        match self.header {
            Header::Wide => reader.long(object, 8),
            Header::Narrow(classes) => reader.int(object, 8).map(|it| classes.expand(it)),
            Header::Compact(classes, shift) => {
                reader.long(object, 0).map(|it| classes.expand((it >> shift) as u32))
            }
        }
    }

    #[inline(always)]
    pub(super) fn length_of(&self, reader: &mut Reader, array: u64) -> Option<u64> {
        let offset = match self.header {
            Header::Wide => 16,
            Header::Narrow(_) => 12,
            Header::Compact(..) => 8,
        };
        reader.int(array, offset).map(u64::from)
    }

    pub(super) fn symbol(&self, reader: &mut Reader, address: u64) -> Option<String> {
        let length = reader.short(address, self.layout.symbol_length)?;
        let bytes = reader.bytes(address.wrapping_add(self.layout.symbol_text), length.into());
        Some(simd_cesu8::mutf8::decode_lossy(&bytes).into_owned())
    }

    /// The items of one of HotSpot's own arrays of pointers.
    pub(super) fn pointers(&self, reader: &mut Reader, array: u64) -> Vec<u64> {
        let length = reader.int(array, 0).map_or(0, |it| u64::from(it).min(1 << 16));
        (0..length).map_while(|index| reader.long(array, 8 + 8 * index)).collect()
    }
}
