//! `heaptrace report` on saved profiles, judged by the tools that read its output.

mod host_only_consumers;
mod host_only_limits;
mod host_only_page;
mod input;
mod options;
mod output;
mod peak;
mod secrets;
mod traced;

use std::path::PathBuf;

use anyhow::Result;
use heaptrace_tests::{Finished, heaptrace, run};
use serde_json::{Value, json};
use tempfile::TempDir;

const FORMATS: [&str; 6] = ["text", "json", "folded", "pprof", "svg", "html"];
const HOSTILE: &str =
    "</script><script>alert(1)</script><img src=x onerror=alert(2)>]]>--><!-- \"';\n\x1b[2J\u{ffff} 12";

/// A site with only the fields that the first format promises. `stack` is `function:line`, innermost first.
fn site(live_count: u64, alloc_count: u64, size: u64, stack: &[&str]) -> Value {
    let frame = |spec: &&str| {
        let (function, line) = spec.rsplit_once(':').unwrap();
        json!({ "function": function, "file": "app.c", "line": line.parse::<u32>().unwrap(), "module": "/bin/app" })
    };
    json!({
        "pid": 7, "alloc_count": alloc_count, "alloc_bytes": alloc_count * size,
        "live_count": live_count, "live_bytes": live_count * size,
        "min_size": size, "max_size": size, "complete": true, "frames": stack.iter().map(frame).collect::<Value>(),
    })
}

fn profile(sites: Vec<Value>) -> Value {
    let sum = |figure: &str| sites.iter().map(|site| site[figure].as_u64().unwrap()).sum::<u64>();
    let totals = ["alloc_count", "alloc_bytes", "live_count", "live_bytes"].map(|name| (name, sum(name)));
    json!({
        "format_version": 1, "tracked_frees": true, "totals": Value::from_iter(totals),
        "lost": { "events": 0, "stacks": 0 }, "sites": sites,
    })
}

/// 1,000,000 live bytes in 1,700 blocks, of 7,400,000 in 101,700.
fn server() -> Value {
    profile(vec![
        site(0, 100_000, 64, &["scratch:30", "serve:11", "main:1"]),
        site(1000, 1000, 300, &["remember:40", "start:20", "main:2"]),
        site(200, 200, 1000, &["xmalloc:5", "leak:50", "retry:60", "serve:12", "main:1"]),
        site(500, 500, 1000, &["xmalloc:5", "leak:50", "serve:10", "main:1"]),
    ])
}

/// A command that held 60 MiB for a moment between two points of its history, and exited with 1,000 bytes.
fn spiky() -> Value {
    const MIB: u64 = 1 << 20;
    let holding = |mut site: Value, at_peak: u64, history: [u64; 4]| {
        (site["bytes_at_peak"], site["history"]) = (at_peak.into(), json!(history));
        site
    };
    let mut sites = vec![
        holding(site(0, 40, MIB, &["xmalloc:5", "spike:70", "sort:80", "main:3"]), 40 * MIB, [0; 4]),
        holding(site(0, 20, MIB, &["xmalloc:5", "spike:70", "merge:90", "main:4"]), 20 * MIB, [0; 4]),
        holding(site(0, 900, MIB, &["xmalloc:5", "spike:70", "warm_up:95", "main:2"]), 0, [0; 4]),
        holding(site(1, 1, 1000, &["leftover:7", "main:1"]), 1000, [0, 1000, 1000, 1000]),
    ];
    let steady = |at| holding(site(0, 1, MIB, &[&format!("steady_{at}:6"), "main:1"]), MIB, [0, MIB, MIB, 0]);
    sites.extend((0..8).map(steady));
    let mut profile = profile(sites);
    profile["capture"] = json!({ "duration_ms": 3000 });
    profile["history"] = json!({ "step_ms": 1000, "bytes": [0, 8 * MIB + 1000, 8 * MIB + 1000, 1000] });
    profile["peak"] = json!({ "at_ms": 1500, "bytes": 68 * MIB + 1000 });
    profile["processes"] = json!([{ "pid": 7, "name": "app", "exited": true }]);
    profile
}

fn hostile() -> Value {
    let mut profile = profile(vec![site(3, 3, 100, &[&format!("{HOSTILE}:1"), "# main:2"])]);
    for field in ["file", "module", "build_id"] {
        profile["sites"][0]["frames"][0][field] = HOSTILE.into();
    }
    profile["processes"] =
        json!([{ "pid": 7, "name": HOSTILE, "command": HOSTILE }, { "pid": 8, "name": HOSTILE }]);
    profile["notes"] = json!([HOSTILE]);
    profile
}

/// A directory with a profile in `in.json`, where commands run.
struct Saved(TempDir);

impl Saved {
    fn new(profile: &Value) -> Result<Self> {
        let saved = Self(tempfile::tempdir()?);
        saved.put("in.json", profile.to_string())?;
        Ok(saved)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(std::fs::write(self.path(name), content)?)
    }

    /// Runs `heaptrace report` with these words.
    fn try_report(&self, words: &str) -> Result<Finished> {
        run(heaptrace()?.current_dir(&self.0).arg("report").args(words.split_whitespace()))
    }

    fn report(&self, options: &str) -> Result<Finished> {
        self.try_report(&format!("in.json {options}"))?.success()
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no `{part}` in:\n{text}");
}
