//! `cargo xtask unit`: runs the unit tests of every crate.

use anyhow::Result;

use crate::cargo::{cargo, product_crates, set_for_product};
use crate::shell::Run;

#[derive(clap::Args)]
pub struct Args {
    /// Only build them
    #[arg(long)]
    pub no_run: bool,
    /// Arguments for each test binary: names to run, `--skip NAME`, `--nocapture`
    #[arg(last = true)]
    pub arguments: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let (mut product, mut tools) = (cargo("test"), cargo("test"));
    // The dependencies are those of the release binary, which saves building them twice.
    product.arg("--release").args(product_crates()?.iter().map(|(name, _)| format!("--package={name}")));
    set_for_product(&mut product, &["debug-assertions=true", "overflow-checks=true", "opt-level=0"])?;
    tools.arg("--package=xtask");
    let [product, tools] = [product, tools].map(|mut test| {
        test.arg(if args.no_run { "--no-run" } else { "--no-fail-fast" })
            .arg("--")
            .args(&args.arguments)
            .run()
    });
    product.and(tools)
}
