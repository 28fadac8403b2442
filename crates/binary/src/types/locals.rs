//! Where the local variables of a running function are.

use gimli::{AttributeValue, EvaluationResult, Expression, Location, Piece, Value};

use super::{Bytes, Die, Node, Types};

/// Scopes nest, and so do inlined calls.
const DEEPEST: usize = 64;
const MOST_OPERATIONS: u32 = 256;

/// A call that is under way.
#[derive(Clone)]
pub struct Frame {
    /// Inside the instruction that it is at, as the file counts addresses.
    pub address: u64,
    /// The caller's stack pointer.
    pub cfa: u64,
    /// By their numbers in DWARF, as far as they are known.
    pub registers: [Option<u64>; 32],
}

/// A variable, or a piece of one that the compiler has taken apart.
pub struct Local {
    pub function: String,
    pub name: String,
    pub die: Die,
    /// Of the piece within the variable, and its size unless it is all of it.
    pub offset: u64,
    pub size: Option<u64>,
    pub place: Place,
    /// The function is of a standard library.
    pub is_library: bool,
}

#[derive(Clone, Copy)]
pub enum Place {
    Memory(u64),
    /// The value itself.
    Register(u64),
}

struct Search<'a> {
    frame: &'a Frame,
    base: Option<u64>,
    found: Vec<Local>,
}

impl Types {
    /// Those of the outer scopes come first.
    pub fn locals(&self, frame: &Frame) -> Vec<Local> {
        let mut search = Search { frame, base: None, found: Vec::new() };
        let function = self.index.function(frame.address).and_then(|die| self.node(die));
        if let Some(function) = function.filter(|it| search.is_in(it)) {
            let base = search.pieces(&function, gimli::DW_AT_frame_base).unwrap_or_default();
            search.base = base
                .first()
                .and_then(|it| search.place(it))
                .map(|(Place::Memory(at) | Place::Register(at))| at);
            search.add_scope(&function, &function, DEEPEST);
        }
        search.found
    }
}

impl Search<'_> {
    fn is_in(&self, scope: &Node) -> bool {
        let Some(mut ranges) = scope.unit().and_then(|unit| unit.die_ranges(&scope.entry).ok()) else {
            return false;
        };
        std::iter::from_fn(|| ranges.next().ok()?)
            .any(|range| (range.begin..range.end).contains(&self.frame.address))
    }

    fn add_scope(&mut self, scope: &Node, function: &Node, depth: usize) {
        let children = scope.children();
        let is_variable =
            |it: &&Node| matches!(it.entry.tag(), gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter);
        children.iter().filter(is_variable).for_each(|variable| _ = self.add_variable(variable, function));
        for inner in children.iter().filter(|_| depth > 0) {
            match inner.entry.tag() {
                gimli::DW_TAG_lexical_block if self.is_in(inner) => {
                    self.add_scope(inner, function, depth - 1)
                }
                gimli::DW_TAG_inlined_subroutine if self.is_in(inner) => {
                    self.add_scope(inner, inner, depth - 1)
                }
                _ => {}
            }
        }
    }

    fn add_variable(&mut self, variable: &Node, function: &Node) -> Option<()> {
        let pieces = self.pieces(variable, gimli::DW_AT_location)?;
        let (name, die) = (variable.name()?, variable.type_of()?);
        let (declared, _) = function.inherited(gimli::DW_AT_name)?;
        let (is_library, mut offset) = (function.types.index.is_in_library(declared.die()), 0u64);
        let function = function.full_name()?;
        for piece in pieces {
            let size = piece.size_in_bits.map(|bits| bits / 8);
            let local = |place| Local {
                function: function.clone(),
                name: name.clone(),
                die,
                offset,
                size,
                place,
                is_library,
            };
            self.found.extend(self.place(&piece).map(local));
            offset = offset.saturating_add(size.unwrap_or(0));
        }
        Some(())
    }

    fn register(&self, register: gimli::Register) -> Option<u64> {
        *self.frame.registers.get(usize::from(register.0))?
    }

    fn place(&self, piece: &Piece<Bytes>) -> Option<Place> {
        match piece.location {
            Location::Address { address } => Some(Place::Memory(address)),
            Location::Register { register } => self.register(register).map(Place::Register),
            Location::Value { value } => value.to_u64(u64::MAX).ok().map(Place::Register),
            _ => None,
        }
    }

    fn expression(&self, node: &Node, name: gimli::DwAt) -> Option<Expression<Bytes>> {
        match node.entry.attr_value(name)? {
            AttributeValue::Exprloc(expression) => Some(expression),
            list => {
                let mut list = node.unit()?.attr_locations(list).ok()??;
                let mut entries = std::iter::from_fn(|| list.next().ok()?);
                entries
                    .find(|it| (it.range.begin..it.range.end).contains(&self.frame.address))
                    .map(|it| it.data)
            }
        }
    }

    /// `None` for a static variable too.
    fn pieces(&self, node: &Node, name: gimli::DwAt) -> Option<Vec<Piece<Bytes>>> {
        let mut evaluation = self.expression(node, name)?.evaluation(node.unit.encoding());
        evaluation.set_max_iterations(MOST_OPERATIONS);
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => return Some(evaluation.result()),
                EvaluationResult::RequiresFrameBase => evaluation.resume_with_frame_base(self.base?),
                EvaluationResult::RequiresCallFrameCfa => {
                    evaluation.resume_with_call_frame_cfa(self.frame.cfa)
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.register(register)?))
                }
                _ => return None,
            };
        }
    }
}
