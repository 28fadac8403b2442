//! Finds the addresses that Go's code names. Its compiler has so few ways to do that, that no decoder is needed. Now
//! and then other bytes look the same, so whoever takes an address checks what is there.

use crate::code::arm64::adrp_page;

/// The most bytes that name one address.
pub(super) const LONGEST: u64 = 8;

/// `lea` and `mov` of 64 bits, relative to the next instruction. `each` gets the instruction and the address.
pub(super) fn of_x86(code: &[u8], start: u64, each: &mut dyn FnMut(u64, u64)) {
    for (&[prefix, operation, mode, a, b, c, d], at) in code.array_windows().zip(start..) {
        if (mode & 0xc7 == 5) & (prefix & 0xfb == 0x48) && matches!(operation, 0x89 | 0x8b | 0x8d) {
            each(at, (at + 7).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()));
        }
    }
}

/// `adrp`, and then an `add`, or a load or a store of 64 bits.
pub(super) fn of_arm64(code: &[u8], start: u64, each: &mut dyn FnMut(u64, u64)) {
    for (pair, at) in code.as_chunks::<4>().0.array_windows().zip((start..).step_by(4)) {
        let [page, next] = pair.map(u32::from_le_bytes);
        if page & 0x9f00_0000 != 0x9000_0000 || page & 31 != next >> 5 & 31 {
            continue;
        }
        let shift = match next & 0xffc0_0000 {
            0x9100_0000 => 0,
            0xf940_0000 | 0xf900_0000 => 3,
            _ => continue,
        };
        each(at, adrp_page(page, at).wrapping_add(u64::from(next >> 10 & 0xfff) << shift));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn loads_and_addresses_are_found_on_both_machines() {
        let mut found = Vec::new();
        // nop; lea rax, [rip+0x100]; mov r8, [rip-0x10]
        let x86 = [0x90, 0x48, 0x8d, 0x05, 0, 1, 0, 0, 0x4c, 0x8b, 0x05, 0xf0, 0xff, 0xff, 0xff];
        super::of_x86(&x86, 0x1000, &mut |at, address| found.push((at, address)));
        // adrp x16, +0x20000; ldr x17, [x16, #8]; adrp x16, +0x20000; add x16, x16, #8
        let arm = [0x9000_0110, 0xf940_0611, 0x9000_0110, 0x9100_2210].map(u32::to_le_bytes);
        super::of_arm64(arm.as_flattened(), 0x490, &mut |at, address| found.push((at, address)));
        assert_eq!(found, [(0x1001, 0x1108), (0x1008, 0xfff), (0x490, 0x20008), (0x498, 0x20008)]);
    }
}
