//! What a map, V8's hidden class, says of its objects: their size, their type and the names of their properties.

use std::rc::Rc;

use foldhash::HashMap;
use heaptrace_os::process::contents;
use heaptrace_profile::census::Kind;

use super::build::Build;
use super::values::{FIRST_NON_STRING, ITEMS, Value, Vocabulary, small_integer};
use crate::census::{Context, Labels, Segment, Step, TypeId};
use crate::memo::Memo;
use crate::reader::Reader;

const SYMBOL: u16 = 128;
const BIG_INT: u16 = 129;
/// Objects that serve as tables can have a map for each length.
const MOST_STEPS: usize = 1 << 20;
pub(super) const MOST_SHAPES: usize = 1 << 18;

pub(super) struct Shape {
    pub form: Form,
    pub kind: u16,
    pub type_id: TypeId,
    /// Zero if each object has a size of its own.
    pub bytes: u64,
    /// The offset of its first property. Before that is what its kind of object has.
    pub header: u64,
    /// Those within the object, and then those in its array of properties.
    pub properties: Vec<Step>,
    pub is_dictionary: bool,
}

/// Objects of one form are read alike.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Object(Builtin),
    Characters {
        width: u64,
    },
    /// A string that is a slice of another, or a pair of others.
    Rope,
    /// A string whose characters lie outside the heap.
    External {
        width: u64,
    },
    /// It has its number of words after its map.
    Array,
    Properties,
    Context,
    /// One variable, at this offset.
    Cell(u64),
    Module,
    /// What is to happen when a promise is settled.
    Reaction,
    /// Numbers or bytes.
    Data {
        header: u64,
        unit: u64,
    },
    BigInt,
    /// It is of the program's code, and not of its data.
    Metadata(Metadata),
    /// What it refers to is no reason to keep that.
    Leaf,
    /// A getter and a setter.
    Accessors,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Metadata {
    Fixed,
    Descriptors,
    Feedback,
    Scope,
    Bytecode,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Builtin {
    Plain,
    Array,
    Map,
    Set,
    WeakMap,
    /// Such as a `WeakRef`.
    Weak,
    Function,
    BoundFunction,
    Generator,
    Promise,
    Buffer,
    View,
    Proxy,
    Global,
}

#[derive(Default)]
pub(super) struct Shapes {
    pub all: Vec<Rc<Shape>>,
    by_map: Memo<u64, u32>,
    by_prototype: HashMap<(u16, u64), TypeId>,
    steps: usize,
    pub vocabulary: Vocabulary,
}

impl Shapes {
    /// A full collection moves maps.
    pub fn forget(&mut self) {
        (self.all, self.by_map, self.by_prototype, self.steps) = Default::default();
    }

    /// The index of the shape for an object's first word, if that is a map.
    #[inline(always)]
    pub fn find(&mut self, build: &Build, context: &mut Context, map: u64) -> Option<u32> {
        self.by_map.get(map).or_else(|| self.add(build, context, map))
    }

    #[cold]
    fn add(&mut self, build: &Build, context: &mut Context, word: u64) -> Option<u32> {
        let read = |context: &mut Context| {
            Value::at(&mut context.reader, word).filter(|it| it.start + 1 == word)?.of(build.map)
        };
        // It may be newer than the copy of its page.
        let map = read(context).or_else(|| {
            context.reader.forget_page(word);
            read(context)
        })?;
        let shape = self.read(build, context, map)?;
        // From then on objects share the shapes that have no names.
        let alike = |it: &Rc<Shape>| {
            (it.kind, it.type_id, it.bytes, it.header, it.is_dictionary)
                == (shape.kind, shape.type_id, shape.bytes, shape.header, shape.is_dictionary)
        };
        let shared = (self.all.len() >= MOST_SHAPES / 4)
            .then(|| self.all.iter().rev().take(64).position(|it| alike(it) && it.properties.is_empty()))
            .flatten();
        let index = shared.map_or(self.all.len(), |it| self.all.len() - 1 - it);
        self.all.extend((shared.is_none() && index < MOST_SHAPES).then(|| shape.into()));
        self.all.get(index)?;
        if self.by_map.len() >= MOST_SHAPES {
            self.by_map = Memo::default();
        }
        self.by_map.insert(word, index as u32);
        Some(index as u32)
    }

    fn read(&mut self, build: &Build, context: &mut Context, map: Value) -> Option<Shape> {
        let reader = &mut context.reader;
        let (kind, bits) = (reader.short(map.start, 12)?, reader.int(map.start, 16)?);
        let [bytes, header] =
            [reader.byte(map.start, 8)?, reader.byte(map.start, 9)?].map(|words| 8 * u64::from(words));
        let (form, name) = form_of(build, kind, bytes);
        let is_object = matches!(form, Form::Object(builtin) if builtin != Builtin::Proxy);
        let type_id = match form {
            Form::Object(Builtin::Plain | Builtin::Array | Builtin::Map | Builtin::Set | Builtin::View) => {
                let key = (kind, context.reader.long(map.start, 24)?);
                *self.by_prototype.entry(key).or_insert_with(|| {
                    match constructor(build, context, map).filter(|it| *it != name) {
                        Some(class) => context.labels.class_named(&class, &class, false),
                        None => context.labels.type_named(&name, Kind::Class),
                    }
                })
            }
            _ => context.labels.type_named(&name, Kind::Class),
        };
        let is_dictionary = bits >> 21 & 1 != 0;
        let has_names =
            is_object && !is_dictionary && self.steps < MOST_STEPS && self.all.len() < MOST_SHAPES / 4;
        let mut properties = Vec::new();
        // The names may be young, and move.
        for _ in 0..if has_names { 3 } else { 0 } {
            match self.properties(build, context, map, u64::from(bits >> 10 & 1023)) {
                Some(found) => {
                    properties = found;
                    break;
                }
                None => context.reader.forget(),
            }
        }
        self.steps += properties.len();
        Some(Shape {
            form,
            kind,
            type_id,
            bytes,
            header: if is_object { header.min(bytes) } else { bytes },
            properties,
            is_dictionary,
        })
    }

    fn properties(&self, build: &Build, context: &mut Context, map: Value, count: u64) -> Option<Vec<Step>> {
        let (descriptors, mut steps) = (map.field(&mut context.reader, 40)?, Vec::new());
        for entry in (0..count).map(|it| build.descriptors_header + 24 * it) {
            let details = small_integer(context.reader.long(descriptors.start, entry + 8)?)? as u32;
            if details & build.not_a_field == 0 {
                let index = build.field_index(details) as usize;
                steps.resize(steps.len().max(index + 1), Step::ELEMENT);
                let key = descriptors.field(&mut context.reader, entry).filter(|it| it.kind <= SYMBOL)?;
                steps[index] = self.step_of(context, key);
            }
        }
        Some(steps)
    }

    /// For a property with this key.
    pub fn step_of(&self, Context { reader, labels, .. }: &mut Context, key: Value) -> Step {
        let text = if key.kind == SYMBOL {
            key.field(reader, 16).and_then(|it| it.text(reader))
        } else {
            key.text(reader)
        };
        let text = match text.as_deref() {
            Some(name)
                if key.kind == SYMBOL
                    && !name.starts_with('#')
                    && name.split([':', '.']).all(|it| self.vocabulary.has(it)) =>
            {
                format!("[Symbol({name})]")
            }
            Some(name) if self.vocabulary.has(name) => format!(".{name}"),
            Some(name) if contents::are_shown() => format!("[{name:?}]"),
            _ => return Step::ELEMENT,
        };
        labels.step(Segment::Field(text.into()))
    }
}

/// The value of a property that an object has itself.
fn property(build: &Build, reader: &mut Reader, object: Value, name: &str) -> Option<Value> {
    const MOST_SEARCHED: u64 = 512;
    let (map, storage) = (object.field(reader, 0)?, object.field(reader, 8));
    let bits = reader.int(map.start, 16)?;
    let (table, first, count) = match bits >> 21 & 1 {
        0 => (map.field(reader, 40)?, build.descriptors_header, u64::from(bits >> 10 & 1023)),
        _ => (storage?, ITEMS + 8 * (3 + build.dictionary_prefix), storage?.integer(reader, ITEMS + 16)?),
    };
    let mut entries = (0..count.min(MOST_SEARCHED)).map(|it| first + 24 * it);
    let entry = entries.find(|it| {
        table.field(reader, *it).and_then(|key| key.text(reader)).is_some_and(|key| key == name)
    })?;
    let details = table.integer(reader, entry + 8).map(|it| it as u32);
    match details.filter(|_| bits >> 21 & 1 == 0) {
        None => table.field(reader, entry + 8),
        Some(details) if details & build.not_a_field != 0 => table.field(reader, entry + 16),
        Some(details) => {
            let [words, header] = [reader.byte(map.start, 8)?, reader.byte(map.start, 9)?].map(u64::from);
            match header + build.field_index(details) {
                word if word < words => object.field(reader, 8 * word),
                word => storage?.field(reader, ITEMS + 8 * (word - words)),
            }
        }
    }
}

/// The name of the class that makes a map's objects.
fn constructor(build: &Build, Context { reader, .. }: &mut Context, map: Value) -> Option<String> {
    let prototype = map.field(reader, 24).filter(|it| it.kind > build.first_receiver)?;
    let function = property(build, reader, prototype, "constructor")?;
    let name = build.shared_of(reader, function).and_then(|it| build.function_name(reader, it))?;
    // Node.js makes every Buffer with a class of another name.
    Some(if name == "FastBuffer" { "Buffer".into() } else { name })
}

/// With the name that its type has in a report.
fn form_of(build: &Build, kind: u16, bytes: u64) -> (Form, String) {
    let class = build.classes.get(&kind).map_or("", |it| it);
    let object = |builtin, name| (Form::Object(builtin), name);
    let (form, name) = match class {
        _ if kind < FIRST_NON_STRING => match (kind & 7, if kind & 8 == 0 { 2 } else { 1 }) {
            (0, width) => (Form::Characters { width }, "string"),
            (2, width) => (Form::External { width }, "string"),
            (3, _) => (Form::Rope, "sliced string"),
            _ => (Form::Rope, "string"),
        },
        _ if kind == BIG_INT => (Form::BigInt, "bigint"),
        _ if build.is_function(kind) => object(Builtin::Function, "function"),
        _ if build.is_context(kind) => (Form::Context, "scope"),
        "JSArray" => object(Builtin::Array, "Array"),
        "JSMap" => object(Builtin::Map, "Map"),
        "JSSet" => object(Builtin::Set, "Set"),
        "JSWeakMap" => object(Builtin::WeakMap, "WeakMap"),
        "JSWeakSet" => object(Builtin::WeakMap, "WeakSet"),
        "JSWeakRef" => object(Builtin::Weak, "WeakRef"),
        "JSBoundFunction" => object(Builtin::BoundFunction, "bound function"),
        "JSAsyncFunctionObject" | "JSAsyncGeneratorObject" | "JSGeneratorObject" => {
            object(Builtin::Generator, "suspended call")
        }
        "JSPromise" => object(Builtin::Promise, "Promise"),
        "JSArrayBuffer" => object(Builtin::Buffer, "ArrayBuffer"),
        "JSTypedArray" | "JSDataView" | "JSRabGsabDataView" => object(Builtin::View, "typed array"),
        "JSProxy" => object(Builtin::Proxy, "Proxy"),
        "JSGlobalObject" | "JSGlobalProxy" => object(Builtin::Global, "global object"),
        // A generator has no constant. Its type comes before that of an async function.
        _ if build.classes.get(&kind.wrapping_add(1)).is_some_and(|it| &**it == "JSAsyncFunctionObject") => {
            object(Builtin::Generator, "suspended call")
        }
        _ if kind >= build.first_receiver => object(Builtin::Plain, "Object"),
        "HeapNumber" => (Form::Leaf, "number"),
        "Symbol" => (Form::Other, "symbol"),
        "FixedDoubleArray" => (Form::Data { header: 16, unit: 8 }, "array storage"),
        "ByteArray" | "TrustedByteArray" => (Form::Data { header: 16, unit: 1 }, "raw bytes"),
        "PropertyArray" => (Form::Properties, "property storage"),
        "Cell" | "ContextCell" => (Form::Cell(8), Labels::CELL),
        "PropertyCell" => (Form::Cell(24), Labels::CELL),
        "AccessorPair" => (Form::Accessors, "V8 metadata"),
        "SourceTextModule" => (Form::Module, "module"),
        "PromiseReaction" => (Form::Reaction, "promise reaction"),
        "WeakCell" | "AllocationSite" => (Form::Leaf, "V8 metadata"),
        "DescriptorArray" | "StrongDescriptorArray" => (Form::Metadata(Metadata::Descriptors), "V8 metadata"),
        "FeedbackVector" => (Form::Metadata(Metadata::Feedback), "V8 metadata"),
        "ScopeInfo" => (Form::Metadata(Metadata::Scope), "V8 metadata"),
        "BytecodeArray" => (Form::Metadata(Metadata::Bytecode), "bytecode"),
        "Map"
        | "SharedFunctionInfo"
        | "Script"
        | "FeedbackCell"
        | "Code"
        | "CodeDataContainer"
        | "FunctionTemplateInfo"
        | "ObjectTemplateInfo"
            if bytes > 0 =>
        {
            (Form::Metadata(Metadata::Fixed), "V8 metadata")
        }
        _ if bytes == 0 => (Form::Array, "array storage"),
        _ => (Form::Other, "V8 metadata"),
    };
    (form, name.into())
}
