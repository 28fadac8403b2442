//! `heaptrace library`: the path for `LD_PRELOAD`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use heaptrace_trace::source::preload::library;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  LD_PRELOAD=$(heaptrace library) ./server &        it runs at full speed
  heaptrace -p 1234 --track-free                    later, as the same user
  LD_PRELOAD=$(heaptrace library) ./app 1022>log    log-malloc2's log")]
pub struct Args {}

pub fn run() -> Result<ExitCode> {
    std::io::stdout().write_all(&[library::path()?.as_os_str().as_encoded_bytes(), b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}
