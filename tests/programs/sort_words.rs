//! The plain way to find a file's commonest words: read them all, sort them, count the runs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{Read, Write};

/// sort_words FILE
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let mut file = std::fs::File::open(&arguments[1])?;
    let mut words = Vec::with_capacity(file.metadata()?.len() as usize / 8);
    let mut buffer = vec![0; 1 << 18];
    while let length @ 1.. = file.read(&mut buffer)? {
        words.extend(buffer[..length].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
    }
    words.sort_unstable();
    let mut best = BinaryHeap::new();
    for run in words.chunk_by(|a, b| a == b) {
        let entry = (Reverse(run.len()), run[0]);
        if best.len() < 10 {
            best.push(entry);
        } else if let Some(mut worst) = best.peek_mut().filter(|worst| entry < **worst) {
            *worst = entry;
        }
    }
    for (Reverse(count), word) in best.into_sorted_vec() {
        writeln!(std::io::stdout(), "{word:#018x} : {count}")?;
    }
    Ok(())
}
