//! The variables of libpython that the loader has copied into a program, because the program's code names them. The
//! library then uses those copies, and its own are dead.

use heaptrace_os::elf::Module;

use super::{CODE_TYPE, EVALUATORS, RUNTIME};
use crate::symbols::elf;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CopiedVariables {
    pub(super) code_type: Option<u64>,
    pub(super) runtime: Option<u64>,
}

impl CopiedVariables {
    /// Their addresses as the program's symbols count them. `None` if it has no copy.
    pub fn find(program: &Module) -> Option<Self> {
        program.links_to(&[CODE_TYPE, RUNTIME]).then_some(())?;
        let (mut found, mut has_evaluator) = (Self::default(), false);
        elf::walk(&program.file, elf::Table::Dynamic, elf::NamesWanted::Most, |symbol| match symbol.name() {
            Some(CODE_TYPE) => found.code_type = Some(symbol.address),
            Some(RUNTIME) => found.runtime = Some(symbol.address),
            name => has_evaluator |= name.is_some_and(|name| EVALUATORS.contains(&name)),
        });
        (found != Self::default() && !has_evaluator).then_some(found)
    }

    /// `shift` turns the program's addresses into the process's.
    pub fn loaded(self, shift: u64) -> Self {
        let [code_type, runtime] = [self.code_type, self.runtime].map(|at| Some(at?.wrapping_add(shift)));
        Self { code_type, runtime }
    }
}
