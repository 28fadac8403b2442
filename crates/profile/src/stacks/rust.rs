//! Tells the user's crates from their dependencies.

use std::sync::Arc;

use crate::Frame;

/// Where cargo keeps the sources of dependencies.
const SOURCES: [&str; 4] =
    ["cargo/registry/", "cargo/git/checkouts/", "/registry/src/index.", "/registry/src/github.com-"];
/// With no debug information only names are left. One of these also stands for its family, as `tokio` for `tokio_util`.
const WELL_KNOWN: &str = "actix anyhow arrow async_std axum bumpalo bytes crossbeam dashmap futures h2 http hyper \
    indexmap mio moka napi neon parking_lot prost pyo3 rayon regex reqwest rustls serde sharded_slab slab smallvec smol \
    sqlx thread_local tokio tonic tower tracing";
/// Their names also begin those of many programs, such as `http_server`.
const WITH_NO_FAMILY: [&str; 6] = ["bytes", "h2", "http", "moka", "slab", "smol"];

/// The crate of a function, or of the type in `<Type as Trait>::method`. A C++ function's name has its parameters.
fn crate_of(function: &str) -> Option<&str> {
    let path = function.trim_start_matches(['<', '&']).trim_start_matches("mut ");
    let is_name = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_cxx = function.ends_with(')') || function.ends_with(" const") || function.contains(" [clone ");
    path.split_once("::").map(|(name, _)| name).filter(is_name).filter(|_| !is_cxx)
}

impl Frame {
    fn is_rust(&self) -> bool {
        self.file.as_deref().map_or_else(|| self.crate_name().is_some(), |file| file.ends_with(".rs"))
    }

    fn crate_name(&self) -> Option<&str> {
        crate_of(self.function.as_deref()?)
    }

    /// It is the code of a crate that the user only depends on, which may be in C.
    pub(super) fn is_dependency(&self) -> bool {
        let is_well_known = |name: &str| {
            let is_programs = self.module_name().is_some_and(|module| module.replace('-', "_") == name);
            let is_in = |family: &str| match name.strip_prefix(family) {
                Some(rest) => rest.is_empty() || rest.starts_with('_') && !WITH_NO_FAMILY.contains(&family),
                None => false,
            };
            !is_programs && WELL_KNOWN.split_whitespace().any(is_in)
        };
        match self.file.as_deref() {
            Some(file) => {
                SOURCES.iter().any(|top| file.contains(top))
                    || file.ends_with(".rs") && file.contains("/vendor/")
            }
            None => self.crate_name().is_some_and(is_well_known),
        }
    }
}

/// The first of `candidates`, or if that is a dependency's, the user's frame that called into it. An executor's own
/// tasks were not asked for by the line that started it.
pub(super) fn caller(frames: &[Arc<Frame>], mut candidates: impl Iterator<Item = usize>) -> Option<usize> {
    let first = candidates.next()?;
    if !frames[first].is_dependency() {
        return Some(first);
    }
    let runs_tasks = |frame: &Frame| frame.function.as_deref().is_some_and(|name| name.contains("block_on"));
    let mut outward = candidates.take_while(|at| !runs_tasks(&frames[*at]));
    Some(outward.find(|at| frames[*at].is_rust() && !frames[*at].is_dependency()).unwrap_or(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_crate_comes_before_its_dependencies() {
        const TOKIO: &str = "/root/.cargo/registry/src/index/tokio-1.0.0/src/task.rs";
        for (stack, expected) in [
            (&[("new", TOKIO), ("spawn", TOKIO), ("serve", "/srv/main.rs")][..], 2),
            (&[("new", TOKIO), ("block_on", TOKIO), ("main", "/srv/main.rs")], 0),
            (&[("new", TOKIO), ("main", ""), ("_start", "")], 0),
            (&[("<tokio_util::A as b::C>::d", ""), ("http_server::serve", "")], 1),
            (&[("tokio_service::serve", ""), ("app::main", "")], 0),
            (&[("arrow::Allocate(long)", ""), ("app::main", "")], 0),
            (&[("get", "/srv/registry/src/lib.rs"), ("serve", "/srv/main.rs")], 0),
        ] {
            let frame = |&(function, file): &(&str, &str)| {
                let (function, file) = (Some(function.into()), (!file.is_empty()).then(|| file.into()));
                Arc::new(Frame {
                    function,
                    file,
                    module: Some("/bin/tokio-service".into()),
                    ..Frame::default()
                })
            };
            let frames: Vec<_> = stack.iter().map(frame).collect();
            assert_eq!(caller(&frames, 0..frames.len()), Some(expected), "{stack:?}");
        }
    }
}
