//! A running trace.
