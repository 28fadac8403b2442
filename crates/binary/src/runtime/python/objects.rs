//! Where the objects of each version keep what refers to others, from its own headers.

/// What is not here is the same in every version.
#[derive(Clone, Copy)]
pub struct ObjectLayout {
    /// The number after the 3.
    pub minor: u8,
    pub type_cached_keys: u64,
    pub function_code: u64,
    /// The defaults of keyword arguments follow, and then the closure.
    pub function_defaults: u64,
    pub code_stack_size: u64,
    /// The tuples that name a frame's variables, in the order of those. The free variables are the last.
    pub code_variables: &'static [u64],
    /// With its class, where the version has that.
    pub code_name: u64,
    /// Up to 3.10 a generator points to its frame, and later it has the frame in itself.
    pub generator_frame: u64,
    pub generator_name: u64,
    pub frame_globals: u64,
    pub frame_variables: u64,
}

const V3_9: ObjectLayout = ObjectLayout {
    minor: 9,
    type_cached_keys: 864,
    function_code: 16,
    function_defaults: 32,
    code_stack_size: 32,
    code_variables: &[72, 88, 80],
    code_name: 112,
    generator_frame: 16,
    generator_name: 56,
    frame_globals: 48,
    frame_variables: 360,
};

const V3_10: ObjectLayout = ObjectLayout {
    minor: 10,
    type_cached_keys: 872,
    function_code: 48,
    function_defaults: 56,
    generator_name: 48,
    frame_variables: 352,
    ..V3_9
};

const V3_11: ObjectLayout = ObjectLayout {
    minor: 11,
    code_stack_size: 68,
    code_variables: &[96],
    code_name: 128,
    generator_frame: 80,
    generator_name: 40,
    frame_globals: 8,
    frame_variables: 72,
    ..V3_10
};

const V3_12: ObjectLayout = ObjectLayout {
    minor: 12,
    type_cached_keys: 880,
    code_stack_size: 64,
    generator_frame: 72,
    generator_name: 32,
    frame_globals: 24,
    ..V3_11
};

pub(super) fn of(minor: u8) -> ObjectLayout {
    match minor {
        ..=9 => V3_9,
        10 => V3_10,
        11 => V3_11,
        12 | 13 => ObjectLayout { minor, ..V3_12 },
        _ => ObjectLayout { minor, frame_variables: 80, ..V3_12 },
    }
}
