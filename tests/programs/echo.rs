//! Says "ready", then repeats its input.

use std::io::{self, Write};

fn main() -> io::Result<()> {
    writeln!(io::stdout(), "ready")?;
    io::stdin().lines().try_for_each(|line| writeln!(io::stdout(), "{}", line?))
}
