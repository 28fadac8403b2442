//! Read-only access to a target's memory, whether it is a live process or a core file.
