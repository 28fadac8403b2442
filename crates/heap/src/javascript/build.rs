//! What one build of V8 says of its objects.

use std::rc::Rc;

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use heaptrace_binary::runtime::v8::{Collector, Constants};
use heaptrace_os::elf::Module;

/// Those of Node.js 18 to 26.
const VERSIONS: std::ops::RangeInclusive<i64> = 10..=14;

/// Each is the constant with the first of its names that the build has.
macro_rules! build {
    ($($field:ident: $type:ty = $($name:literal)|+,)*) => {
        /// Instance types, and offsets.
        pub(crate) struct Build {
            pub(super) collector: Collector,
            /// The class of each instance type that has a constant.
            pub(super) classes: HashMap<u16, Rc<str>>,
            $(pub(super) $field: $type,)*
        }

        impl Build {
            fn of(constants: &Constants, collector: Collector) -> Result<Self, String> {
                let any = |names: &[&str]| names.iter().find_map(|it| constants.get(it).ok()).map_or_else(|| constants.get(names[0]), Ok);
                let classes = constants.types().map(|(kind, class)| (kind, class.into())).collect();
                Ok(Self { collector, classes, $($field: any(&[$($name),+])? as $type,)* })
            }
        }
    };
}

build! {
    map: u16 = "type_Map__",
    first_context: u16 = "FirstContextType",
    last_context: u16 = "LastContextType",
    first_function: u16 = "type_JSFunction__",
    first_receiver: u16 = "type_JSProxy__",
    shared: u16 = "type_SharedFunctionInfo__",
    script: u16 = "type_Script__",
    scope_info: u16 = "type_ScopeInfo__",
    weak_list: u16 = "type_WeakArrayList__",
    function_shared: u64 = "class_JSFunction__shared__",
    function_context: u64 = "class_JSFunction__context__",
    function_prototype: u64 = "class_JSFunction__prototype_or_initial_map__",
    shared_name: u64 = "class_SharedFunctionInfo__name_or_scope_info__",
    shared_script: u64 = "class_SharedFunctionInfo__script_",
    buffer_bytes: u64 = "class_JSArrayBuffer__byte_length__",
    buffer_start: u64 = "class_JSArrayBuffer__backing_store__",
    bytecode_header: u64 = "class_BytecodeArray__data__",
    descriptors_header: u64 = "class_DescriptorArray__header_size__",
    dictionary_prefix: u64 = "namedictionaryshape_prefix_size",
    scope_first_name: u64 = "scopeinfo_idx_first_vars",
    field_index_mask: u32 = "prop_index_mask",
    field_index_shift: u32 = "prop_index_shift",
    not_a_field: u32 = "prop_location_mask",
}

impl Build {
    /// `bias` turns the file's addresses into the process's.
    pub fn new(module: &Module, bias: u64) -> Result<Self> {
        let constants = Constants::read(module, &Collector::SYMBOLS);
        let read = || {
            let (major, minor) = constants.version()?;
            VERSIONS.contains(&major).then_some(()).ok_or(format!("V8 {major}.{minor}"))?;
            constants.check_build()?;
            let collector =
                Collector::new(&constants, bias).ok_or("its file is stripped: install its debug symbols")?;
            Self::of(&constants, collector)
        };
        read().map_err(|build| {
            anyhow!("heaptrace reads the heaps of Node.js 18 to 26 on x86_64, and not of this one ({build})")
        })
    }
}
