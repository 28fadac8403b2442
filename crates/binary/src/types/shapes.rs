//! What one type is made of.

use super::{Die, MOST_REFERENCES, Node, Types};

/// Without its typedefs and qualifiers.
#[derive(Default)]
pub struct Type {
    /// Without its namespaces. Empty for a pointer or an array.
    pub name: String,
    /// Zero if it is not known.
    pub size: u64,
    pub shape: Shape,
}

#[derive(Default)]
pub enum Shape {
    /// A number, or anything else that has no parts.
    #[default]
    Plain,
    /// `None` for `void`.
    Pointer(Option<Die>),
    /// The count is `None` where it is open.
    Array(Die, Option<u64>),
    Record(Record),
}

#[derive(Default)]
pub struct Record {
    /// With its base classes.
    pub members: Vec<Member>,
    pub parameters: Vec<(String, Die)>,
    pub variants: Option<Variants>,
    pub is_union: bool,
    pub is_rust: bool,
    /// It is of a standard library, or of one that is used like it.
    pub is_library: bool,
    /// If it is the state of an `async` function of Rust, that function.
    pub future_of: Option<String>,
}

pub struct Member {
    /// Empty for a base class.
    pub name: String,
    pub offset: u64,
    pub die: Die,
}

/// Of an enum of Rust.
pub struct Variants {
    pub tag: Option<Member>,
    /// Each with its value of the tag. One without is for every other value.
    pub cases: Vec<(Option<u64>, Member)>,
}

impl Types {
    pub fn describe(&self, die: Die) -> Type {
        self.read_type(die).unwrap_or_default()
    }

    fn read_type(&self, die: Die) -> Option<Type> {
        let (mut node, mut alias) = (self.node(die)?, None);
        for _ in 0..MOST_REFERENCES {
            let next = match node.entry.tag() {
                gimli::DW_TAG_typedef => {
                    alias = node.name();
                    node.type_of()?
                }
                gimli::DW_TAG_const_type
                | gimli::DW_TAG_volatile_type
                | gimli::DW_TAG_restrict_type
                | gimli::DW_TAG_atomic_type => node.type_of()?,
                // Another unit has what this one only declares.
                _ if node.entry.has_attr(gimli::DW_AT_declaration) => {
                    match self.named(&node.name()?).filter(|_| !self.index.nested.contains(&node.die())) {
                        Some(definition) => definition,
                        None => break,
                    }
                }
                _ => break,
            };
            node = self.node(next)?;
        }
        let (mut name, mut size) =
            (node.name().or(alias).unwrap_or_default(), node.number(gimli::DW_AT_byte_size));
        let shape = match node.entry.tag() {
            gimli::DW_TAG_pointer_type
            | gimli::DW_TAG_reference_type
            | gimli::DW_TAG_rvalue_reference_type => {
                (name, size) = (node.name().unwrap_or_default(), Some(self.pointer_size));
                Shape::Pointer(node.type_of())
            }
            gimli::DW_TAG_array_type => {
                let length = |range: &Node| {
                    range
                        .number(gimli::DW_AT_count)
                        .or_else(|| range.number(gimli::DW_AT_upper_bound)?.checked_add(1))
                };
                let count =
                    node.children().iter().try_fold(1u64, |count, range| count.checked_mul(length(range)?));
                Shape::Array(node.type_of()?, count.filter(|count| *count > 0))
            }
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type | gimli::DW_TAG_union_type => {
                Shape::Record(self.record(&node))
            }
            _ => Shape::Plain,
        };
        Some(Type { name, size: size.unwrap_or(0), shape })
    }

    fn record(&self, node: &Node) -> Record {
        let language = node
            .unit
            .entry(node.unit.header.root_offset())
            .ok()
            .and_then(|it| it.attr_value(gimli::DW_AT_language));
        let declared = node.refers_to(gimli::DW_AT_specification).unwrap_or(node.die());
        let mut record = Record {
            is_union: node.entry.tag() == gimli::DW_TAG_union_type,
            is_rust: language == Some(gimli::AttributeValue::Language(gimli::DW_LANG_Rust)),
            is_library: self.index.is_in_library(declared),
            future_of: self.index.futures.get(&node.die()).cloned(),
            ..Record::default()
        };
        for child in node.children() {
            match child.entry.tag() {
                gimli::DW_TAG_member | gimli::DW_TAG_inheritance => record.members.extend(member(&child)),
                gimli::DW_TAG_template_type_parameter => {
                    record.parameters.extend(child.name().zip(child.type_of()))
                }
                gimli::DW_TAG_variant_part => {
                    let tag = child.refers_to(gimli::DW_AT_discr).and_then(|tag| member(&self.node(tag)?));
                    let case = |it: &Node| {
                        Some((it.number(gimli::DW_AT_discr_value), member(it.children().first()?)?))
                    };
                    let variants =
                        child.children().into_iter().filter(|it| it.entry.tag() == gimli::DW_TAG_variant);
                    record.variants =
                        Some(Variants { tag, cases: variants.filter_map(|it| case(&it)).collect() });
                }
                _ => {}
            }
        }
        record
    }
}

/// `None` for a static member, a bit field and a virtual base.
fn member(node: &Node) -> Option<Member> {
    let is_placed =
        ![gimli::DW_AT_declaration, gimli::DW_AT_bit_size].iter().any(|it| node.entry.has_attr(*it));
    let location = gimli::DW_AT_data_member_location;
    let offset = if node.entry.has_attr(location) { node.number(location)? } else { 0 };
    is_placed.then_some(Member { name: node.name().unwrap_or_default(), offset, die: node.type_of()? })
}
