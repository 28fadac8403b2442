//! `heaptrace why`: watches a family of processes, and says why their memory is large or grows.

mod family;
mod traces;
mod variables;
mod watch;

pub use self::variables::Variables;
pub use self::watch::Watch;
