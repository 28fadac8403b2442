//! What a class says of its objects: their size, their references, and what the JDK means by them.

use std::rc::Rc;

use heaptrace_profile::JavaAuthor;
use heaptrace_profile::census::Kind;

use super::fields::{Declared, declared};
use super::vm::Vm;
use super::{Part, rank};
use crate::census::{Context, Labels, Step, TypeId};
use crate::memo::Memo;
use crate::reader::Reader;

/// Of the superclasses of one class.
const DEEPEST: usize = 64;

pub(super) struct Class {
    pub type_id: TypeId,
    /// The address of its `ClassLoaderData`.
    pub loader: u64,
    pub shape: Shape,
    pub role: Role,
    /// Those that are references, with the inherited ones.
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Instance { bytes: u64 },
    Array { header: u64, element_bits: u32, has_references: bool },
}

/// Each number is the offset of a field.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Plain,
    /// One of the JDK's. What it is made of adds no step to a path.
    Collection {
        is_map: bool,
        length: Length,
    },
    Mirror,
    Loader,
    /// That field is zero unless it runs.
    Thread {
        native: u64,
    },
    /// An entry of a thread's table of thread-locals.
    ThreadLocal {
        key: u64,
        value: u64,
    },
    /// It keeps its object once a collection has found that to be waiting for `finalize`, which sets `next`.
    Finalizer {
        referent: u64,
        next: u64,
    },
    Buffer {
        address: u64,
        capacity: u64,
        parent: u64,
        file: u64,
    },
    /// It frees a direct buffer's memory.
    Deallocator {
        address: u64,
        capacity: u64,
    },
    /// The frames of a virtual thread that is not running. They take so many words, and those from `top` on are in use.
    Stack {
        words: u64,
        top: u64,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Length {
    Unknown,
    Int(u64),
    /// A `ConcurrentHashMap` has a count, and more in cells.
    Striped {
        base: u64,
        cells: u64,
    },
    /// In an `AtomicInteger`.
    Atomic(u64),
    Array(u64),
    Ring {
        head: u64,
        tail: u64,
        array: u64,
    },
    /// That of the collection that it wraps.
    Inner(u64),
}

#[derive(Clone, Copy)]
pub(super) struct Field {
    pub offset: u64,
    pub step: Step,
    /// What it is to a collection, if one of the JDK's collections declares it.
    pub meaning: Option<Meaning>,
    pub turn: Turn,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Meaning {
    Key,
    Element,
    Part(Part),
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Now,
    /// With the roots of this rank.
    Later(u32),
    Soft,
}

#[derive(Default)]
pub(super) struct Classes {
    pub all: Vec<Rc<Class>>,
    by_address: Memo<u64, Option<u32>>,
    /// `java.lang.Object`, which every class has for its first superclass.
    pub object: u64,
}

/// As in `java.util.Map$Entry`, or `[B` for an array.
pub(super) fn name_of(vm: &Vm, reader: &mut Reader, class: u64) -> Option<String> {
    let symbol = reader.long(class, vm.layout.class_name)?;
    Some(vm.symbol(reader, symbol)?.replace('/', "."))
}

/// As the source writes it. A hidden class, such as a lambda's, loses the numbers that differ from run to run.
pub(super) fn source_name(name: &str) -> String {
    let element = name.trim_start_matches('[');
    let brackets = "[]".repeat(name.len() - element.len());
    let primitives = [
        ("Z", "boolean"),
        ("B", "byte"),
        ("C", "char"),
        ("S", "short"),
        ("I", "int"),
        ("J", "long"),
        ("F", "float"),
        ("D", "double"),
    ];
    let element = match primitives.iter().find(|(letter, _)| *letter == element) {
        _ if brackets.is_empty() => element,
        Some((_, primitive)) => primitive,
        None => element.get(1..).unwrap_or_default().trim_end_matches(';'),
    };
    let element = element.split("+0x").next().unwrap_or_default();
    let element = element.find("$$Lambda").map_or(element, |at| &element[..at + "$$Lambda".len()]);
    // A dollar sign is a part of the name unless a class of that name is nested there.
    let is_nested = |at: usize| {
        element[at + 1..].starts_with(char::is_alphabetic) && !element[..at].ends_with(['$', '.']) && at > 0
    };
    element
        .char_indices()
        .map(|(at, it)| if it == '$' && is_nested(at) { '.' } else { it })
        .chain(brackets.chars())
        .collect()
}

/// The same, with no package.
pub(super) fn short_name(name: &str) -> String {
    let (brackets, element) = name.split_at(name.rfind("[L").map_or(0, |at| at + 2));
    let end = element.find("$$Lambda").unwrap_or(element.len());
    source_name(&format!("{brackets}{}", &element[element[..end].rfind('.').map_or(0, |at| at + 1)..]))
}

impl Classes {
    /// The index of the class at this address, if there is one.
    #[inline(always)]
    pub fn find(&mut self, vm: &Vm, context: &mut Context, address: u64) -> Option<u32> {
        self.by_address.get(address).unwrap_or_else(|| self.add(vm, context, address))
    }

    #[cold]
    fn add(&mut self, vm: &Vm, context: &mut Context, address: u64) -> Option<u32> {
        const MOST_KNOWN: usize = 1 << 19;
        // It may have been loaded since its page was read.
        context.reader.forget_page(address.wrapping_add(vm.offsets.class_first_super));
        let is_class = address.is_multiple_of(8)
            && context.reader.long(address, vm.offsets.class_first_super) == Some(self.object);
        let index = is_class.then(|| Class::read(vm, context, address)).flatten().map(|class| {
            self.all.push(class.into());
            self.all.len() as u32 - 1
        });
        if index.is_some() || self.by_address.len() < MOST_KNOWN {
            self.by_address.insert(address, index);
        }
        index
    }
}

impl Class {
    fn read(vm: &Vm, Context { reader, labels, .. }: &mut Context, address: u64) -> Option<Self> {
        let (name, loader) = (name_of(vm, reader, address)?, reader.long(address, vm.layout.class_loader)?);
        let helper = reader.int(address, vm.offsets.class_shape)?;
        let type_id = match JavaAuthor::of(&name) {
            author if author != JavaAuthor::Jdk && !name.starts_with('[') && !name.contains("$$Lambda") => {
                labels.class_named(&short_name(&name), &source_name(&name), author == JavaAuthor::User)
            }
            _ => labels.type_named(&short_name(&name), Kind::Class),
        };
        if helper.cast_signed() < 0 {
            let (header, element_bits, has_references) =
                (u64::from(helper >> 16 & 0xff), helper & 3, helper >> 30 == 2);
            let shape = Shape::Array { header, element_bits, has_references };
            return Some(Self { type_id, loader, shape, role: Role::Plain, fields: Vec::new() });
        }
        let mut lineage = Vec::new();
        let mut class = address;
        while class != 0 && lineage.len() < DEEPEST {
            lineage.push((name_of(vm, reader, class)?, declared(vm, reader, class, false)?));
            class = reader.long(class, vm.offsets.class_super)?;
        }
        let is_of_jdk =
            lineage.iter().any(|(name, fields)| name.starts_with("java.util.") && !fields.is_empty());
        let interfaces = reader
            .long(address, vm.offsets.class_interfaces)
            .filter(|_| is_of_jdk)
            .map(|it| vm.pointers(reader, it));
        let interfaces =
            Vec::from_iter(interfaces.into_iter().flatten().filter_map(|it| name_of(vm, reader, it)));
        let lineage = Lineage(lineage);
        let role = lineage.role(&interfaces).unwrap_or(Role::Plain);
        let bytes = u64::from(helper & !7);
        let mut fields = lineage.fields(labels);
        fields.retain(|it| it.offset < bytes);
        (bytes > 0).then_some(Self { type_id, loader, shape: Shape::Instance { bytes }, role, fields })
    }
}

/// A class and then its superclasses, each with its name and its fields.
struct Lineage(Vec<(String, Vec<Declared>)>);

impl Lineage {
    fn is(&self, class: &str) -> bool {
        self.0.iter().any(|(name, _)| name == class)
    }

    /// Of the JDK's own fields.
    fn all(&self) -> impl Iterator<Item = &Declared> {
        self.0
            .iter()
            .filter(|(name, _)| name.starts_with("java.") || name.starts_with("jdk."))
            .flat_map(|(_, fields)| fields)
    }

    fn offset(&self, field: &str) -> Option<u64> {
        self.all().find(|it| it.name == field).map(|it| it.offset)
    }

    fn role(&self, interfaces: &[String]) -> Option<Role> {
        let at = |field| self.offset(field);
        let is_map = interfaces.iter().any(|it| it == "java.util.Map");
        Some(match &*self.0.first()?.0 {
            _ if is_map || interfaces.iter().any(|it| it == "java.util.Collection") => {
                Role::Collection { is_map, length: self.length().unwrap_or(Length::Unknown) }
            }
            "java.lang.Class" => Role::Mirror,
            "java.lang.ThreadLocal$ThreadLocalMap$Entry" => {
                Role::ThreadLocal { key: at("referent")?, value: at("value")? }
            }
            "java.lang.ref.Finalizer" => {
                let (_, of_reference) = self.0.iter().find(|(name, _)| name == "java.lang.ref.Reference")?;
                Role::Finalizer {
                    referent: at("referent")?,
                    next: of_reference.iter().find(|it| it.name == "next")?.offset,
                }
            }
            "java.nio.DirectByteBuffer$Deallocator" => {
                Role::Deallocator { address: at("address")?, capacity: at("capacity")? }
            }
            "jdk.internal.vm.StackChunk" => Role::Stack { words: at("size")?, top: at("sp")? },
            _ if self.is("java.nio.DirectByteBuffer") => Role::Buffer {
                address: at("address")?,
                capacity: at("capacity")?,
                parent: at("att")?,
                file: at("fd")?,
            },
            _ if self.is("java.lang.ClassLoader") => Role::Loader,
            _ if self.is("java.lang.Thread") => Role::Thread { native: at("eetop")? },
            _ => Role::Plain,
        })
    }

    fn length(&self) -> Option<Length> {
        let at = |field| self.offset(field);
        let count = self.all().find(|it| ["size", "count", "elementCount"].contains(&&*it.name));
        let inner = || {
            self.all().find(|it| it.name != "keySet" && it.name != "values" && is_collection(&it.signature))
        };
        Some(match count.map(|it| (&*it.signature, it.offset)) {
            Some(("I", offset)) => Length::Int(offset),
            Some(("Ljava/util/concurrent/atomic/AtomicInteger;", offset)) => Length::Atomic(offset),
            _ if self.is("java.util.concurrent.ConcurrentHashMap") => {
                Length::Striped { base: at("baseCount")?, cells: at("counterCells")? }
            }
            _ if self.is("java.util.ArrayDeque") => {
                Length::Ring { head: at("head")?, tail: at("tail")?, array: at("elements")? }
            }
            _ if self.is("java.util.concurrent.ConcurrentSkipListMap") => Length::Unknown,
            _ => at("array").or(at("a")).map(Length::Array).or(inner().map(|it| Length::Inner(it.offset)))?,
        })
    }

    fn fields(&self, labels: &mut Labels) -> Vec<Field> {
        let mut fields = Vec::new();
        for (class, field) in self
            .0
            .iter()
            .flat_map(|(class, all)| all.iter().map(move |it| (&**class, it)))
            .filter(|(_, it)| it.is_reference())
        {
            let turn = match (class, &*field.name) {
                ("java.lang.ref.Reference", "referent") if self.is("java.lang.ref.SoftReference") => {
                    Turn::Soft
                }
                ("java.lang.ref.Reference", "referent" | "discovered") => continue,
                // The lists of all that is to be cleaned would lead from any one object to all the others.
                ("jdk.internal.ref.Cleaner" | "jdk.internal.ref.PhantomCleanable", _)
                | ("java.lang.ref.Reference", _) => Turn::Later(rank::JDK),
                ("java.lang.Thread", "threadLocals" | "inheritableThreadLocals") => Turn::Now,
                _ if self.is("java.lang.Thread") => Turn::Later(rank::THREADS),
                _ => Turn::Now,
            };
            let step = match (class, &*field.name) {
                (
                    "java.lang.String"
                    | "java.lang.AbstractStringBuilder"
                    | "java.nio.ByteBuffer"
                    | "java.nio.DirectByteBuffer",
                    _,
                ) => Step::CUT,
                (_, name) => labels.attribute(Step::SAME, name),
            };
            let is_of_collection =
                class.starts_with("java.util.") || class.starts_with("java.lang.ThreadLocal$");
            fields.push(Field {
                offset: field.offset,
                step,
                meaning: is_of_collection.then(|| meaning(field)),
                turn,
            });
        }
        fields.sort_by_key(|it| it.offset);
        fields
    }
}

fn is_collection(signature: &str) -> bool {
    signature.starts_with("Ljava/util/")
        && ["Map;", "List;", "Set;", "Collection;", "Queue;", "Deque;"]
            .iter()
            .any(|it| signature.ends_with(it))
}

/// Generic types are erased, so an element is an `Object`. The nodes of a collection are nested classes.
fn meaning(field: &Declared) -> Meaning {
    match &*field.signature {
        "Ljava/lang/Object;" if ["lock", "mutex"].contains(&&*field.name) => Meaning::Other,
        "Ljava/lang/Object;" if ["key", "k", "k0"].contains(&&*field.name) => Meaning::Key,
        "Ljava/lang/Object;" => Meaning::Element,
        nested if nested.contains('$') || is_collection(nested) => Meaning::Part(Part::Nodes),
        array if array.starts_with(['[']) => Meaning::Part(Part::Elements),
        _ => Meaning::Other,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_those_of_the_source() {
        for (name, full, short) in [
            ("java.util.HashMap$Node", "java.util.HashMap.Node", "HashMap.Node"),
            ("[[Lshop.Order;", "shop.Order[][]", "Order[][]"),
            ("[B", "byte[]", "byte[]"),
            ("B", "B", "B"),
            ("shop.App$1", "shop.App$1", "App$1"),
            ("shop.App$$Lambda$14+0x00007f5c", "shop.App$$Lambda", "App$$Lambda"),
            ("shop.App$$Lambda$14.1706234378", "shop.App$$Lambda", "App$$Lambda"),
            ("jdk.proxy1.$Proxy3", "jdk.proxy1.$Proxy3", "$Proxy3"),
        ] {
            assert_eq!([super::source_name(name), super::short_name(name)], [full, short]);
        }
    }
}
