//! `heaptrace why`: watches a service or a family of processes, and says why their memory is large or grows.

mod family;
mod follower;
mod host;
mod schedule;
mod traces;
mod variables;
mod watch;

pub use self::follower::Follower;
pub use self::host::Host;
pub use self::variables::Variables;
