//! Starts tasks in a `JoinSet`, and never takes the finished ones out.

use std::io::Read;

use tokio::task::JoinSet;

fn start_job(jobs: &mut JoinSet<[u8; 5000]>) {
    jobs.spawn(async { [1; 5000] }); // leaks
}

fn main() -> std::io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).build()?.block_on(async {
        let mut jobs = JoinSet::new();
        println!("ready");
        std::io::stdin().read_exact(&mut [0])?;
        (0..200).for_each(|_| start_job(&mut jobs));
        println!("done");
        std::io::stdin().read_to_end(&mut Vec::new()).map(drop)
    })
}
