//! MCP: the tool table, reading arguments, shaping results, and the transports.

mod arguments;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod http;
mod line;
mod reference;
mod schema;
mod server;
pub mod socket;
pub mod tools;
mod transport;

pub use reference::markdown as reference;
pub use server::{Backend, serve};
pub use transport::refusal;
