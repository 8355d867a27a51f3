//! Small tools that know nothing of sandboxes. Any module may use them.

pub mod allocator;
pub mod authority;
pub mod clock;
pub mod descriptors;
pub mod folder;
pub mod json_limits;
pub mod locks;
pub mod mount;
pub mod namespace;
pub mod pidfd;
pub mod proc;
pub mod protected;
pub mod quota;
pub mod s3;
#[cfg(test)]
pub mod testing;
pub mod text_file;
pub mod tickets;
pub mod tls;
