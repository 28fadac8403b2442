//! Renders a profile: one file for each format.
