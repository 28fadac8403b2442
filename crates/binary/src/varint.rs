//! Numbers of varying length, as runtimes' tables have them.

/// Takes a number whose bytes each hold seven bits, lowest first, and say whether another follows.
pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut reader = gimli::EndianSlice::new(bytes, gimli::LittleEndian);
    let number = gimli::leb128::read::unsigned(&mut reader).ok()?;
    *bytes = reader.slice();
    Some(number)
}

/// Of a signed number that is stored with its sign in the lowest bit.
pub fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}
