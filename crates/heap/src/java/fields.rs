//! The fields that a class declares.

use heaptrace_binary::runtime::hotspot::Packed;

use super::vm::Vm;
use crate::reader::Reader;

pub(super) struct Declared {
    pub name: String,
    /// As in `Ljava/util/Map;`, `[B` or `I`.
    pub signature: String,
    /// In an object, or for a static one in the class's mirror.
    pub offset: u64,
}

impl Declared {
    pub fn is_reference(&self) -> bool {
        self.signature.starts_with(['L', '['])
    }
}

/// The static ones or the others, without those that the JVM has added.
pub(super) fn declared(vm: &Vm, reader: &mut Reader, class: u64, are_static: bool) -> Option<Vec<Declared>> {
    const STATIC: u32 = 8;
    let (table, pool) =
        (reader.long(class, vm.offsets.class_fields)?, reader.long(class, vm.offsets.class_constants)?);
    let length = reader.int(table, 0)?.min(1 << 20) as usize;
    let entries = match vm.get(&["InstanceKlass::_java_fields_count"]) {
        Some(count) => {
            let count = usize::from(reader.short(class, count)?);
            in_shorts(&reader.bytes(table.wrapping_add(4), (2 * length).min(12 * count)))
        }
        None => in_stream(&reader.bytes(table.wrapping_add(4), length))?,
    };
    let mut symbol = |index: u32| {
        let entry = reader.long(pool, vm.layout.pool_bytes + 8 * u64::from(index))?;
        vm.symbol(reader, entry & !1)
    };
    let wanted = entries.into_iter().filter(|[.., access]| (access & STATIC != 0) == are_static);
    wanted
        .map(|[name, signature, offset, _]| {
            Some(Declared { name: symbol(name)?, signature: symbol(signature)?, offset: offset.into() })
        })
        .collect()
}

/// The indexes of a field's name and signature, its offset and its access flags.
type Entry = [u32; 4];

/// Up to JDK 20 each field has six numbers of 16 bits.
fn in_shorts(bytes: &[u8]) -> Vec<Entry> {
    let entry = |bytes: &[u8; 12]| {
        let [access, name, signature, _, low, high] = bytemuck::cast::<_, [u16; 6]>(*bytes).map(u32::from);
        [name, signature, (high << 16 | low) >> 2, access]
    };
    bytes.as_chunks().0.iter().map(entry).collect()
}

fn in_stream(bytes: &[u8]) -> Option<Vec<Entry>> {
    /// The flags that each say that one more number follows: an initial value, a generic signature, a group.
    const OPTIONAL: u32 = 0b10101;
    let mut packed = Packed { bytes, excluded: 1 };
    let (count, _added) = (packed.number()?, packed.number()?);
    let entry = |_| {
        let entry = [packed.number()?, packed.number()?, packed.number()?, packed.number()?];
        (0..(packed.number()? & OPTIONAL).count_ones()).try_for_each(|_| packed.number().map(drop))?;
        Some(entry)
    };
    (0..count).map(entry).collect()
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::testing::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn a_stream_gives_its_fields_whatever_else_they_have(
            fields in prop::collection::vec((prop::array::uniform4(0..190u32), 0..32u32), 0..20),
            cut in 1..5usize,
        ) {
            let mut numbers = vec![fields.len() as u32, 3];
            for (entry, flags) in &fields {
                numbers.extend(entry.iter().chain([flags]));
                numbers.extend([0, 2, 4].into_iter().filter(|bit| flags >> bit & 1 != 0));
            }
            let bytes = Vec::from_iter(numbers.iter().map(|it| *it as u8 + 1));
            prop_assert_eq!(super::in_stream(&bytes), Some(fields.iter().map(|it| it.0).collect()));
            prop_assert_eq!(super::in_stream(&bytes[..bytes.len().saturating_sub(cut)]), None);
        }
    }
}
