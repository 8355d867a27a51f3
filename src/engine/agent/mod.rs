//! What a call does inside a sandbox, by asking its guest agent. It starts from a
//! [`Lease`](lease::Lease), which keeps the sandbox running meanwhile.

pub mod channel;
pub mod fetch;
pub mod files;
pub mod follower;
pub mod input;
pub mod jobs;
pub mod lease;
mod objects;
pub mod rescue;
