//! The heap of C, C++ and Rust, for the census.
//!
//! Any word that points into a block is a reference. Where there are types, they name the word's field and tell which
//! words are weak or no pointers. Where there are none, a path has offsets and the names of classes.

mod blocks;
mod containers;
mod fields;
mod files;
mod frames;
mod layouts;
mod references;
mod roots;
mod zones;

use std::ops::Range;

use foldhash::HashMap;

use self::blocks::Known;
use self::fields::Target;
pub(crate) use self::files::Files;
use self::layouts::Layouts;
use self::roots::{Contents, REGION_ADDRESSES, Region};
pub(crate) use self::zones::Zones;
use crate::Names;
use crate::allocator::Allocator;
use crate::bitmap::Marks;
use crate::census::{Breadth, Context, Heap, Hint, LISTED, Object, Root, Visitor};
use crate::reader::Reader;

/// Nothing is known of the block. Other hints count on from the next two.
pub(crate) const UNKNOWN: Hint = 0;
const REGION: Hint = 1;
/// A variable of this size is read with the bulk of the heap, and so is a block of the second.
const LARGE_REGION: u64 = 64 << 10;
const LARGE_BLOCK: u64 = 8 << 10;

pub(crate) struct Native<'a> {
    names: &'a Names<'a>,
    files: &'a mut Files,
    allocators: Vec<Box<dyn Allocator>>,
    pub zones: Zones,
    regions: Vec<Region>,
    layouts: Layouts,
    targets: Targets,
    known: Known,
}

/// Gives each target a hint.
struct Targets(Vec<Target>, HashMap<Target, Hint>);

impl Targets {
    #[inline]
    fn hint(&mut self, target: Target) -> Hint {
        if target == Target::Unknown {
            return UNKNOWN;
        }
        *self.1.entry(target).or_insert_with(|| {
            self.0.push(target);
            self.0.len() as Hint - 1
        })
    }

    fn get(&self, hint: Hint) -> Target {
        self.0.get(hint as usize).copied().unwrap_or(Target::Unknown)
    }
}

impl<'a> Native<'a> {
    /// An address is asked of the allocators in their order.
    pub fn new(
        names: &'a Names<'a>,
        files: &'a mut Files,
        allocators: Vec<Box<dyn Allocator>>,
        reader: &Reader,
    ) -> Self {
        let zones =
            Zones::new(reader.memory, names.modules.iter().map(|it| it.range.clone()), reader.is_live);
        let (regions, layouts, known) = Default::default();
        let targets = Targets(vec![Target::Unknown; 2], HashMap::default());
        Self { names, files, allocators, zones, regions, layouts, targets, known }
    }

    #[inline]
    pub fn find(&mut self, reader: &mut Reader, address: u64) -> Option<Range<u64>> {
        self.allocators.iter_mut().find_map(|allocator| allocator.find(reader, address))
    }

    pub fn allocator_count(&self) -> usize {
        self.allocators.len()
    }

    /// The object is a variable, and not in the heap.
    pub fn is_region(hint: Hint) -> bool {
        hint == REGION
    }
}

impl Heap for Native<'_> {
    fn roots(&mut self, context: &mut Context) -> Vec<Root> {
        roots::find(self, context)
    }

    #[inline]
    fn object(&mut self, context: &mut Context, address: u64, hint: Hint) -> Option<Object> {
        if hint == REGION {
            let Region { range, contents } =
                self.regions.get((address.checked_sub(REGION_ADDRESSES)? / 16) as usize)?;
            let is_large = range.end - range.start > LARGE_REGION;
            let type_id = match contents {
                Contents::Typed(layout, _) | Contents::Register(layout, ..) => self.layouts.get(*layout).name,
                _ => Default::default(),
            };
            let breadth = if is_large { Breadth::Many } else { Breadth::Few };
            return Some(Object { address, start: address, hint, type_id, breadth, ..Object::default() });
        }
        let block = self.find(&mut context.reader, address)?;
        Some(self.block(context, address, block, if hint == LISTED { UNKNOWN } else { hint }))
    }

    #[inline]
    fn references(&mut self, context: &mut Context, object: &Object, visitor: &mut Visitor) {
        if object.hint == REGION {
            self.of_region(context, ((object.address - REGION_ADDRESSES) / 16) as usize, visitor);
        } else {
            self.of_block(context, object, visitor);
        }
    }

    fn unmarked(
        &mut self,
        context: &mut Context,
        mut batch: usize,
        marks: &mut Marks,
        starts: &mut Vec<u64>,
    ) -> bool {
        for allocator in &mut self.allocators {
            match batch.checked_sub(allocator.batches()) {
                Some(later) => batch = later,
                None => {
                    allocator.unmarked(&mut context.reader, batch, marks, starts);
                    return true;
                }
            }
        }
        false
    }
}
