//! For each line of input: works, leaks 4242 bytes, and says "done".

use std::collections::BTreeMap;
use std::hint::black_box;
use std::io::{Read, stdin};

struct Cache;

impl Cache {
    #[inline(always)]
    fn remember(size: usize) {
        std::mem::forget(black_box(Vec::<u8>::with_capacity(size)));
    }

    #[inline(never)]
    fn fill(size: usize) {
        Self::remember(size);
    }
}

#[inline(never)]
fn churn(round: usize) {
    let mut orders = BTreeMap::<usize, Vec<String>>::new();
    for i in 0..20 {
        orders.entry(i % 7).or_default().push(format!("order {i} of round {round}"));
    }
    if round % 10 == 0 {
        std::mem::forget(black_box(vec![0u32; round + 1]));
    }
    black_box(orders);
}

fn main() {
    let lines = stdin().lock().bytes();
    println!("ready");
    for _ in lines {
        Cache::fill(black_box(4242));
        (0..200).for_each(churn);
        println!("done");
    }
}
