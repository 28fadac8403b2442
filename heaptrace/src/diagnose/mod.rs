//! `heaptrace why`: watches a family of processes, and says why their memory is large or grows.

mod family;
mod traces;
mod watch;

pub use self::watch::Watch;
