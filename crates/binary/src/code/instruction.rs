//! What an instruction does, on any architecture.

use heaptrace_common::exit::{Condition, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Address(u64),
    /// The address that is stored at this one.
    Slot(u64),
    Unknown,
}

/// Where an instruction goes next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Flow {
    #[default]
    Next,
    SystemCall,
    /// To the target, or to the next.
    Branch(u64),
    Jump(Target),
    Call(Target),
    Return,
    Trap,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Instruction {
    pub address: u64,
    pub end: u64,
    pub flow: Flow,
    /// Under a uprobe, the kernel emulates it and need not single-step it.
    pub emulated: bool,
    /// The kernel is known to accept a probe on it, and to single-step it.
    pub can_be_stepped: bool,
    /// It goes on to the next, and has no effect but those below.
    pub plain: bool,
    /// A bit for each of the first four arguments that it changes.
    pub changes_arguments: u8,
    /// It copies one of those registers to another.
    pub copies: Option<(usize, usize)>,
    /// It moves the stack pointer, or saves or signs the return address.
    pub changes_frame: bool,
    /// It may be part of a jump through a table.
    pub reads_table: bool,
    /// When an emulated jump is taken.
    pub condition: Option<Condition>,
    pub is_padding: bool,
    /// For an x86 push of a register, whether that is the frame pointer.
    pub pushes_fp: Option<bool>,
    /// A bit for each register, numbered as in a [`Value`], that it leaves as it was.
    pub keeps: u32,
    /// A register that it sets, and to what.
    pub assigns: Option<(u8, Value)>,
}

impl Instruction {
    /// The target of a direct jump, conditional or not.
    pub fn jumps_to(&self) -> Option<u64> {
        if let Flow::Branch(to) | Flow::Jump(Target::Address(to)) = self.flow { Some(to) } else { None }
    }

    pub fn jumps_anywhere(&self) -> bool {
        self.flow == Flow::Jump(Target::Unknown)
    }

    pub fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call(_) | Flow::SystemCall)
    }

    /// The next instruction may follow it.
    pub fn goes_on(&self) -> bool {
        !matches!(self.flow, Flow::Jump(_) | Flow::Return | Flow::Trap)
    }

    /// Where to find, before it runs, what will be `value` afterwards.
    pub fn value_before(&self, value: Value) -> Option<Value> {
        match self.assigns {
            Some((register, from)) if register == value.register => {
                Some(Value { offset: from.offset.checked_add(value.offset)?, ..from })
            }
            _ => (value.register == Value::NO_REGISTER || self.keeps >> value.register & 1 != 0)
                .then_some(value),
        }
    }
}
