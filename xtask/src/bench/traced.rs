//! heaptrace as a contender, and the checks that make its run count.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use heaptrace_tests::Trace;
use serde_json::Value;

use super::Bench;
use super::workload::{LOOP_BLOCK, LOOP_DEPTH, Target, Workload};

/// `--sample-bytes 512k` records one in this many of the loop's 64-byte blocks.
const BLOCKS_PER_SAMPLE: f64 = 8192.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Exact,
    Sampled,
    /// Sampled, through a library that waits.
    Library,
    Fast,
    Growth,
}

impl Mode {
    pub fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Exact => &["--track-free"],
            Self::Sampled => &["--track-free", "--sample-bytes", "512k"],
            Self::Library => &["--track-free", "--sample-bytes", "512k", "--preload"],
            Self::Fast => &["--track-free", "--fast"],
            Self::Growth => &["--growth"],
        }
    }

    pub fn attach(self, bench: &Bench, target: &Target) -> Result<Trace> {
        self.attach_with(bench.heaptrace(), target)
    }

    pub fn attach_with(self, mut heaptrace: Command, target: &Target) -> Result<Trace> {
        let pid = target.process.pid().to_string();
        Trace::start(heaptrace.args(["-p", &pid, "--format", "json"]).args(self.flags()))
    }

    /// Fails unless the profile lost nothing, and agrees with the operations that the workload counted.
    pub fn check(self, profile: &Value, workload: Workload, operations: u64) -> Result<()> {
        ensure!(profile["lost"]["events"] == 0, "heaptrace lost events: {}", profile["lost"]);
        let sites = profile["sites"].as_array().context("the profile has no sites")?;
        let count = |wanted: &dyn Fn(&Value) -> bool| -> u64 {
            sites.iter().filter(|site| wanted(site)).filter_map(|site| site["alloc_count"].as_u64()).sum()
        };
        let (all, complete) = (count(&|_| true), count(&|site| site["complete"] == true));
        let in_loop = count(&is_whole_loop_stack);
        let is_loop = matches!(workload, Workload::Loop { .. });
        let valid = match self {
            // Only in the warm-up may calls lose frames, while the unwinder learns its rules.
            Self::Exact if is_loop => in_loop + count(&is_cut_in_warm_up) == operations && in_loop > 0,
            Self::Exact => all >= operations && complete * 100 >= all * 99,
            // Five standard errors.
            Self::Sampled | Self::Library | Self::Fast if is_loop => {
                in_loop > 0
                    && in_loop.abs_diff(operations) as f64
                        <= 5.0 * (operations as f64 * BLOCKS_PER_SAMPLE).sqrt()
            }
            Self::Sampled | Self::Library | Self::Fast => all > 0,
            Self::Growth => profile["capture"]["growth"] == true && (in_loop > 0 || !is_loop),
        };
        let odd = sites.iter().filter(|site| site["complete"] != true).take(3);
        let odd: Vec<_> = odd.map(|site| format!("{} B {}", site["max_size"], site["incomplete"])).collect();
        ensure!(
            valid,
            "heaptrace {} saw {all} allocations in {operations} operations: {complete} with complete stacks, \
             {in_loop} with the loop's whole stack; incomplete: {odd:?}; lost: {}",
            self.flags().join(" "),
            profile["lost"]
        );
        Ok(())
    }
}

fn is_whole_loop_stack(site: &Value) -> bool {
    let names =
        site["frames"].as_array().into_iter().flatten().filter_map(|frame| frame["function"].as_str());
    let own = names.filter(|name| *name == "churn" || name.starts_with("level"));
    site["complete"] == true && own.count() == LOOP_DEPTH
}

fn is_cut_in_warm_up(site: &Value) -> bool {
    !is_whole_loop_stack(site) && site["min_size"] == LOOP_BLOCK - 1 && site["max_size"] == LOOP_BLOCK - 1
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_loss_a_miscount_or_a_short_stack_spoils_a_run() {
        let check = |lost: u64, count: u64, depth: usize| {
            let site = json!({"alloc_count": count, "complete": true, "frames": vec![json!({"function": "churn"}); depth]});
            Mode::Exact.check(&json!({"lost": {"events": lost}, "sites": [site]}), Workload::PLAIN_LOOP, 100)
        };
        check(0, 100, LOOP_DEPTH).unwrap();
        assert!(check(1, 100, LOOP_DEPTH).is_err());
        assert!(check(0, 99, LOOP_DEPTH).is_err());
        assert!(check(0, 100, LOOP_DEPTH - 1).is_err());
    }
}
