//! The class loaders and their classes, and which of them should have gone.
//!
//! A static field is a root only for as long as its loader lives. A loader whose classes a newer one has loaded again, or
//! one of very many small ones, is therefore an object like any other: what holds it, holds its classes and their fields.

use foldhash::{HashMap, HashSet};
use heaptrace_profile::JavaAuthor;

use super::classes::{name_of, short_name};
use super::vm::Vm;
use crate::reader::Reader;

/// So many loaders of one type, each with no more than so many classes, are a pile.
const PILE: usize = 20;
const FEW_CLASSES: usize = 8;

pub(super) struct Loader {
    /// Of its `ClassLoaderData`.
    pub address: u64,
    /// Where the pointer to its Java object is. Zero for the JVM's own.
    pub handle: u64,
    pub type_name: String,
    /// Each with its name.
    pub classes: Vec<(u64, String)>,
    pub is_disposable: bool,
}

/// The newest comes first.
pub(super) fn list(vm: &Vm, reader: &mut Reader) -> Vec<Loader> {
    let first = reader.long(vm.layout.first_loader, 0);
    let (mut loaders, mut newer) = (Vec::new(), HashSet::default());
    for address in reader.linked(first, vm.layout.loader_next) {
        if reader.byte(address, vm.offsets.loader_is_hidden) != Some(0) {
            continue;
        }
        let (first, handle) = (
            reader.long(address, vm.layout.loader_classes),
            reader.long(address, vm.offsets.loader_object).unwrap_or(0),
        );
        let classes = reader
            .linked(first, vm.offsets.class_next)
            .into_iter()
            .filter_map(|it| Some((it, name_of(vm, reader, it)?)));
        let classes = Vec::from_iter(classes.filter(|(_, name)| !name.starts_with('[')));
        let type_name = type_of(vm, reader, handle).unwrap_or_default();
        // Two applications in one server have the same libraries.
        // A lambda's class, or a proxy's, has a new name each time.
        let names = classes.iter().map(|(_, name)| name).filter(|name| !name.contains("$$"));
        let has_own = names.clone().any(|name| JavaAuthor::of(name) == JavaAuthor::User);
        let names = names.filter(|name| !has_own || JavaAuthor::of(name) == JavaAuthor::User);
        let is_replaced =
            2 * names.clone().filter(|name| newer.contains(*name)).count() > names.clone().count();
        newer.extend(names.cloned());
        loaders.push(Loader { address, handle, type_name, classes, is_disposable: is_replaced });
    }
    let mut small = HashMap::<String, usize>::default();
    loaders
        .iter()
        .filter(|it| it.classes.len() <= FEW_CLASSES)
        .for_each(|it| *small.entry(it.type_name.clone()).or_default() += 1);
    for loader in &mut loaders {
        let is_piled = loader.classes.len() <= FEW_CLASSES && small[&loader.type_name] >= PILE;
        let is_builtin = loader.handle == 0 || loader.type_name.starts_with("ClassLoaders.");
        loader.is_disposable = (loader.is_disposable || is_piled) && !is_builtin;
    }
    loaders
}

/// The object may move between the two readings.
fn type_of(vm: &Vm, reader: &mut Reader, handle: u64) -> Option<String> {
    (0..4).find_map(|_| {
        let object = reader.long(handle, 0)?;
        let class = vm.class_of(reader, object).filter(|_| !reader.has_moved);
        let name = class.and_then(|it| name_of(vm, reader, it));
        if name.is_none() {
            reader.await_collector(std::time::Instant::now() + std::time::Duration::from_millis(100));
        }
        name.as_deref().map(short_name)
    })
}

impl Loader {
    /// What its classes, their constants and their methods take. The JVM has more, which it does not describe.
    pub fn metaspace(&self, vm: &Vm, reader: &mut Reader) -> u64 {
        let (offsets, layout) = (&vm.offsets, &vm.layout);
        let mut of_class = |class: u64| {
            let tables = reader
                .int(class, offsets.class_virtual_methods)?
                .saturating_add(reader.int(class, offsets.class_interface_methods)?);
            let (pool, methods) =
                (reader.long(class, offsets.class_constants)?, reader.long(class, offsets.class_methods)?);
            // Each constant has a word and a tag.
            let mut bytes = offsets.class_bytes
                + 8 * u64::from(tables)
                + layout.pool_bytes
                + 9 * u64::from(reader.int(pool, offsets.pool_length)?);
            for method in vm.pointers(reader, methods) {
                let constant_part = reader.long(method, layout.method_constant_part)?;
                bytes +=
                    offsets.method_bytes + 8 + 8 * u64::from(reader.int(constant_part, layout.method_bytes)?);
            }
            Some(bytes)
        };
        // A loader's first two chunks are its own, however little of them it fills.
        let least = if self.type_name == "DelegatingClassLoader" { 2 << 10 } else { 6 << 10 };
        self.classes.iter().filter_map(|(class, _)| of_class(*class)).sum::<u64>().max(least)
    }
}
