//! Finds out what a thread's seccomp filters would do with a system call, by running them here.

use anyhow::{Result, bail};
#[cfg(not(target_arch = "x86_64"))]
pub use syscalls::aarch64::Sysno;
#[cfg(target_arch = "x86_64")]
pub use syscalls::x86_64::Sysno;

use crate::process::Status;
use crate::ptrace::{Tracee, container};

const AUDIT_ARCH: u64 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };

/// A system call of a 64-bit thread, with its arguments.
#[derive(Clone, Copy)]
pub struct Call(pub Sysno, pub [u64; 6]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verdict {
    Allowed,
    /// With an error, and nothing more.
    Fails,
    /// It kills, raises a signal, or asks a supervisor.
    Harms,
}

pub(super) struct Filters(Vec<Vec<u64>>);

impl Filters {
    pub fn of(tracee: Tracee) -> Result<Self> {
        let mut filters = Vec::new();
        if !Status::read(tracee.0)?.seccomp {
            return Ok(Self(filters));
        }
        loop {
            match tracee.seccomp_filter(filters.len()) {
                Ok(filter) => filters.push(filter),
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => return Ok(Self(filters)),
                Err(error) => bail!(
                    "it is under seccomp, and its filter cannot be read ({error}), which takes CAP_SYS_ADMIN, a heaptrace \
                     that has no filter itself, and a kernel with CONFIG_CHECKPOINT_RESTORE"
                ),
            }
        }
    }

    /// A container's filter need not be read to judge calls that every program makes.
    pub fn for_calls(tracee: Tracee, calls: &[Call]) -> Result<Self> {
        Self::of(tracee).or_else(|error| match calls.iter().all(container::is_ordinary) {
            true => container::check(tracee.0, false).map(|()| Self(Vec::new())),
            false => Err(error),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `next` is the address after the instruction that makes the call.
    pub fn judge(&self, Call(number, arguments): &Call, next: u64) -> Verdict {
        let mut data = vec![number.id() as u64 | AUDIT_ARCH << 32, next];
        data.extend(arguments);
        let judge = |filter: &Vec<u64>| match run(filter, bytemuck::cast_slice(&data)) {
            Some(result) => match (result & libc::SECCOMP_RET_ACTION_FULL, result & libc::SECCOMP_RET_DATA) {
                (libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG, _) => Verdict::Allowed,
                (libc::SECCOMP_RET_ERRNO, 1..) => Verdict::Fails,
                _ => Verdict::Harms,
            },
            None => Verdict::Harms,
        };
        self.0.iter().map(judge).max().unwrap_or(Verdict::Allowed)
    }
}

/// Runs classic BPF as far as seccomp accepts it. `None` for anything else.
fn run(filter: &[u64], data: &[u32]) -> Option<u32> {
    use libc::*;
    let (mut a, mut x, mut scratch, mut next) = (0u32, 0u32, [0u32; 16], 0);
    loop {
        let word = *filter.get(next)?;
        let (code, if_true, if_false, k) =
            (word as u32 & 0xffff, (word >> 16) as u8, (word >> 24) as u8, (word >> 32) as u32);
        let operand = if code & BPF_X != 0 { x } else { k };
        let load = || match code & 0xe0 {
            BPF_IMM => Some(k),
            BPF_ABS => data.get(k as usize / 4).copied(),
            BPF_MEM => scratch.get(k as usize).copied(),
            BPF_LEN => Some(size_of_val(data) as u32),
            _ => None,
        };
        next += 1;
        match (code & 7, code & 0xf0) {
            (BPF_LD, _) => a = load()?,
            (BPF_LDX, _) => x = load()?,
            (BPF_ST, _) => *scratch.get_mut(k as usize)? = a,
            (BPF_STX, _) => *scratch.get_mut(k as usize)? = x,
            (BPF_ALU, BPF_ADD) => a = a.wrapping_add(operand),
            (BPF_ALU, BPF_SUB) => a = a.wrapping_sub(operand),
            (BPF_ALU, BPF_MUL) => a = a.wrapping_mul(operand),
            (BPF_ALU, BPF_DIV) => a = a.checked_div(operand)?,
            (BPF_ALU, BPF_AND) => a &= operand,
            (BPF_ALU, BPF_OR) => a |= operand,
            (BPF_ALU, BPF_XOR) => a ^= operand,
            (BPF_ALU, BPF_LSH) => a = a.checked_shl(operand)?,
            (BPF_ALU, BPF_RSH) => a = a.checked_shr(operand)?,
            (BPF_ALU, BPF_NEG) => a = a.wrapping_neg(),
            (BPF_JMP, BPF_JA) => next = next.checked_add(k as usize)?,
            (BPF_JMP, test) => {
                let holds = match test {
                    BPF_JEQ => a == operand,
                    BPF_JGT => a > operand,
                    BPF_JGE => a >= operand,
                    BPF_JSET => a & operand != 0,
                    _ => return None,
                };
                next += usize::from(if holds { if_true } else { if_false });
            }
            (BPF_RET, 0) => return Some(k),
            (BPF_RET, _) => return Some(a),
            (BPF_MISC, 0) => x = a,
            (BPF_MISC, _) => a = x,
            _ => return None,
        }
    }
}

#[cfg(test)]
mod tests {
    use libc::*;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn word(code: u32, if_true: u8, if_false: u8, k: u32) -> u64 {
        u64::from(code) | u64::from(if_true) << 16 | u64::from(if_false) << 24 | u64::from(k) << 32
    }

    #[test]
    fn the_strictest_filter_decides_by_number_and_arguments() {
        let answer = |action| word(BPF_RET, 0, 0, action);
        let load = |offset| word(BPF_LD | BPF_ABS, 0, 0, offset);
        let by_number = vec![
            load(0),
            word(BPF_JMP | BPF_JEQ, 0, 1, 7),
            answer(SECCOMP_RET_ERRNO | 1),
            answer(SECCOMP_RET_ALLOW),
        ];
        let by_third_argument = vec![
            load(32),
            word(BPF_ALU | BPF_AND, 0, 0, 6),
            word(BPF_JMP | BPF_JEQ, 0, 1, 6),
            answer(SECCOMP_RET_KILL_PROCESS),
            answer(SECCOMP_RET_LOG),
        ];
        let filters = Filters(vec![by_number, by_third_argument]);
        let judge = |number: u32, third| filters.judge(&Call(number.into(), [0, 0, third, 0, 0, 0]), 0);
        assert_eq!(
            [judge(1, 5), judge(7, 5), judge(7, 7)],
            [Verdict::Allowed, Verdict::Fails, Verdict::Harms]
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn a_filter_that_never_answers_allows_nothing(words in prop::collection::vec((0..256u32, 0..4u8, 0..4u8, 0..70u32), 0..30)) {
            let words = words.into_iter().filter(|(code, ..)| code & 7 != BPF_RET);
            let filters = Filters(vec![words.map(|(code, a, b, k)| word(code, a, b, k)).collect()]);
            prop_assert_eq!(filters.judge(&Call(Sysno::mmap, [1; 6]), 0), Verdict::Harms);
        }
    }
}
