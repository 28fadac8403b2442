//! Short spellings of profiles, for tests.

use std::sync::Arc;

use super::{Frame, Process, Profile, Site, Totals};

/// `f:12` has a line, `f@lib` only a symbol, and `lib+1a` no name.
pub fn frame(spec: &str) -> Arc<Frame> {
    let module = |name: &str| Some(format!("/opt/{name}"));
    Arc::new(if let Some((function, name)) = spec.split_once('@') {
        Frame { function: Some(function.into()), module: module(name), ..Frame::default() }
    } else if let Some((name, offset)) = spec.split_once('+') {
        let offset = u64::from_str_radix(offset, 16).unwrap();
        Frame {
            module: module(name),
            build_id: Some("b1d".into()),
            offset: Some(offset),
            address: 0x1000 + offset,
            ..Frame::default()
        }
    } else {
        let (function, line) = spec.rsplit_once(':').unwrap();
        let line: u32 = line.parse().unwrap();
        Frame {
            function: Some(function.into()),
            file: Some("app.c".into()),
            line: Some(line),
            module: module("app"),
            address: 0x1000 + u64::from(line),
            offset: Some(line.into()),
            ..Frame::default()
        }
    })
}

/// `live` blocks of 100 bytes, and one more that was freed.
pub fn site(live: u64, stack: &str) -> Site {
    Site {
        pid: 7,
        totals: Totals {
            alloc_count: live + 1,
            alloc_bytes: (live + 1) * 100,
            live_count: Some(live),
            live_bytes: Some(live * 100),
        },
        min_size: 100,
        max_size: 100,
        complete: true,
        frames: stack.split_whitespace().map(frame).collect(),
        ..Site::default()
    }
}

pub fn profile(sites: impl IntoIterator<Item = Site>) -> Profile {
    let sites: Vec<_> = sites.into_iter().collect();
    let totals = Totals::sum(true, sites.iter().map(|site| &site.totals));
    let process =
        Process { pid: 7, name: "app".into(), command: "app -v".into(), totals, ..Process::default() };
    let mut profile = Profile { sites, ..Profile::new(true) };
    (profile.totals, profile.processes) = (totals.into(), vec![process]);
    profile.method.capture.duration_ms = 10_000;
    profile
}

/// The same cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(6);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
