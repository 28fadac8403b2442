//! Where one build of HotSpot keeps things, from the tables in which it describes itself.

use std::collections::HashMap;

use heaptrace_os::elf::Module;

use crate::runtime::peek::Peek;
use crate::symbols::elf;

const VERSIONS: std::ops::RangeInclusive<u32> = 11..=25;

/// By `Type::field`, the offset of a field or the address of a static one. By `Type`, its size. By a
/// constant's name, its value.
pub struct Described(HashMap<String, u64>);

impl Described {
    /// `shift` turns the file's addresses into the process's.
    pub fn read(module: &Module, shift: u64, memory: &Peek) -> Option<Self> {
        const MOST_ENTRIES: u64 = 1 << 13;
        let mut symbols = HashMap::new();
        elf::walk(&module.file, elf::Table::Dynamic, elf::NamesWanted::Most, |symbol| {
            let name = symbol.name().and_then(|name| name.strip_prefix("gHotSpotVM"));
            symbols.extend(name.map(|name| (name.to_owned(), symbol.address)));
        });
        let value = |name: &str| memory.word(*symbols.get(name)?, shift);
        let entries = |table: &str| {
            let (start, stride) = (value(&format!("{table}s"))?, value(&format!("{table}EntryArrayStride"))?);
            let entries = (0..MOST_ENTRIES).map(move |index| start.wrapping_add(index.wrapping_mul(stride)));
            Some(entries.take_while(|entry| memory.word(*entry, 0).is_some_and(|name| name != 0)))
        };
        let text = |entry, offset| memory.c_string(memory.word(entry, offset)?);
        let mut described = HashMap::new();
        let [owner, field, is_static, offset, address] =
            ["TypeName", "FieldName", "IsStatic", "Offset", "Address"]
                .map(|part| value(&format!("StructEntry{part}Offset")));
        for entry in entries("Struct")? {
            let place = if memory.get::<i32>(entry, is_static?)? == 0 { offset? } else { address? };
            let name = format!("{}::{}", text(entry, owner?)?, text(entry, field?)?);
            described.insert(name, memory.word(entry, place)?);
        }
        let (name, size) = (value("TypeEntryTypeNameOffset")?, value("TypeEntrySizeOffset")?);
        for entry in entries("Type")? {
            described.insert(text(entry, name)?, memory.word(entry, size)?);
        }
        // None that heaptrace needs has more than 32 bits.
        for table in ["IntConstant", "LongConstant"] {
            let [name, number] = ["Name", "Value"].map(|part| value(&format!("{table}Entry{part}Offset")));
            for entry in entries(table)? {
                described.insert(text(entry, name?)?, memory.get::<u32>(entry, number?)?.into());
            }
        }
        Some(Self(described))
    }

    /// The JVM fills in parts of its tables as it starts, and makes its interpreter after that.
    pub fn has_started(&self, memory: &Peek) -> bool {
        self.get("AbstractInterpreter::_code")
            .is_none_or(|code| memory.word(code, 0).is_some_and(|it| it != 0))
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.0.get(name).copied()
    }

    /// Of the first of these names that this version has. The error is the first name.
    pub fn any(&self, names: &[&str]) -> Result<u64, String> {
        names.iter().find_map(|name| self.get(name)).ok_or_else(|| format!("it has no {}", names[0]))
    }
}

/// Where a compiled method's debug information is.
pub enum DebugInfo {
    /// Up to JDK 22, all is in the blob. These are offsets of an address and of three distances from its start.
    Within { scopes: u64, metadata: u64, calls: u64, calls_end: u64 },
    /// The calls and then the scopes have memory of their own.
    Apart { base: u64, bytes: u64, calls: u64, scopes: u64, metadata: Metadata },
}

pub enum Metadata {
    /// In JDK 23 and 24, at the sum of two distances from the blob's start.
    AfterCode { data: u64, metadata: u64 },
    /// From JDK 25, after the relocations, in memory of their own.
    Mutable { base: u64, relocation_bytes: u64 },
}

/// A field that says where something is in a blob.
#[derive(Clone, Copy)]
pub enum Pointer {
    Address(u64),
    Distance(u64),
}

impl Pointer {
    pub fn read(self, memory: &Peek, blob: u64) -> Option<u64> {
        match self {
            Self::Address(field) => memory.word(blob, field),
            Self::Distance(field) => Some(blob.wrapping_add_signed(memory.get::<i32>(blob, field)?.into())),
        }
    }
}

/// Each field has the first of its names that the build describes.
macro_rules! layout {
    ($($(#[$doc:meta])* $field:ident: $($name:literal)|+,)*) => {
        /// Offsets, unless a field says otherwise.
        pub struct Layout {
            pub format: Format,
            $($(#[$doc])* pub $field: u64,)*
        }

        impl Layout {
            /// The error says what the build is, or lacks.
            pub fn new(described: &Described, memory: &Peek) -> Result<Self, String> {
                Ok(Self { format: Format::new(described, memory)?, $($field: described.any(&[$($name),+])?,)* })
            }
        }
    };
}

layout! {
    /// The addresses of the bounds of the code cache.
    code_start: "CodeCache::_low_bound",
    code_end: "CodeCache::_high_bound",
    /// The address of the pointer to the list of code heaps.
    heaps: "CodeCache::_heaps",
    list_length: "GrowableArrayBase::_len" | "GenericGrowableArray::_len",
    list_items: "GrowableArray<int>::_data",
    heap_memory: "CodeHeap::_memory",
    heap_segment_map: "CodeHeap::_segmap",
    heap_segment_bits: "CodeHeap::_log2_segment_size",
    space_low: "VirtualSpace::_low",
    space_high: "VirtualSpace::_high",
    block_bytes: "HeapBlock",
    block_is_used: "HeapBlock::Header::_used",
    blob_name: "CodeBlob::_name",
    blob_bytes: "CodeBlob::_size",
    blob_frame_words: "CodeBlob::_frame_size",
    compiled_id: "nmethod::_compile_id",
    compiled_method: "nmethod::_method" | "CompiledMethod::_method",
    compiled_original_pc: "nmethod::_orig_pc_offset",
    call_bytes: "PcDesc",
    call_offset: "PcDesc::_pc_offset",
    call_scope: "PcDesc::_scope_decode_offset",
    method_constant_part: "Method::_constMethod",
    constant_part_bytes: "ConstMethod",
    method_bytes: "ConstMethod::_constMethod_size",
    method_pool: "ConstMethod::_constants",
    method_flags: "ConstMethod::_flags" | "ConstMethod::_flags._flags",
    method_code_bytes: "ConstMethod::_code_size",
    method_name: "ConstMethod::_name_index",
    method_locals: "ConstMethod::_max_locals",
    pool_bytes: "ConstantPool",
    pool_tags: "ConstantPool::_tags",
    pool_class: "ConstantPool::_pool_holder",
    /// The index of the source file's name is in the pool, or in older versions in the class.
    source_file: "ConstantPool::_source_file_name_index" | "InstanceKlass::_source_file_name_index",
    class_name: "Klass::_name",
    class_loader: "Klass::_class_loader_data",
    /// The addresses of the pointers to the newest class loader and to the Java heap.
    first_loader: "ClassLoaderDataGraph::_head",
    java_heap: "Universe::_collectedHeap",
    loader_next: "ClassLoaderData::_next",
    loader_classes: "ClassLoaderData::_klasses",
    heap_collections: "CollectedHeap::_total_collections",
    symbol_references: "Symbol::_hash_and_refcount" | "Symbol::_refcount",
    symbol_length: "Symbol::_length",
    symbol_text: "Symbol::_body",
}

/// What differs between versions in more than its place.
pub struct Format {
    pub version: u32,
    /// From JDK 20 on, no byte of a packed number is zero.
    pub excluded_bytes: u8,
    pub blob_code: Pointer,
    pub compiled_deopt_handlers: [Pointer; 2],
    pub debug_info: DebugInfo,
    pub is_source_file_in_pool: bool,
}

impl Format {
    fn new(described: &Described, memory: &Peek) -> Result<Self, String> {
        let get = |name: &str| described.any(&[name]);
        let version =
            described.any(&["Abstract_VM_Version::_vm_major_version", "VM_Version::_vm_major_version"])?;
        let version = memory.get::<u32>(version, 0).unwrap_or(0);
        // Up to JDK 8 HotSpot had numbers of its own.
        described.get("CodeCache::_heaps").ok_or("JDK 8 or older")?;
        if !VERSIONS.contains(&version) {
            return Err(format!("JDK {version}"));
        }
        let pointer = |address: &str, distance: &str| match described.get(address) {
            Some(field) => Ok(Pointer::Address(field)),
            None => get(distance).map(Pointer::Distance),
        };
        let handler =
            |name| pointer(&format!("CompiledMethod::{name}_begin"), &format!("nmethod::{name}_offset"));
        let calls = get("nmethod::_scopes_pcs_offset")?;
        let debug_info = match described.get("nmethod::_immutable_data") {
            None => DebugInfo::Within {
                scopes: get("CompiledMethod::_scopes_data_begin")?,
                metadata: get("nmethod::_metadata_offset")?,
                calls,
                calls_end: get("nmethod::_dependencies_offset")?,
            },
            Some(base) => DebugInfo::Apart {
                base,
                bytes: get("nmethod::_immutable_data_size")?,
                calls,
                scopes: get("nmethod::_scopes_data_offset")?,
                metadata: match described.get("CodeBlob::_mutable_data") {
                    Some(base) => {
                        Metadata::Mutable { base, relocation_bytes: get("CodeBlob::_relocation_size")? }
                    }
                    None => Metadata::AfterCode {
                        data: get("CodeBlob::_data_offset")?,
                        metadata: get("nmethod::_metadata_offset")?,
                    },
                },
            },
        };
        Ok(Self {
            version,
            excluded_bytes: u8::from(version >= 20),
            blob_code: pointer("CodeBlob::_code_begin", "CodeBlob::_code_offset")?,
            compiled_deopt_handlers: [handler("_deopt_handler")?, handler("_deopt_mh_handler")?],
            debug_info,
            is_source_file_in_pool: described.get("ConstantPool::_source_file_name_index").is_some(),
        })
    }
}
