//! `heaptrace why`: watches a family of processes, and says why their memory is large or grows.

mod causes;
mod counts;
mod quiet;
mod steps;
mod traces;
mod verdict;
mod watch;

pub use self::watch::Watch;
