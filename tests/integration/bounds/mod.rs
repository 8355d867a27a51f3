//! Goes past the limits of `docs/limits.md` that no test of a feature does.

mod arguments;
mod connections;
mod images;
mod names;
mod sandboxes;
mod storage;
mod waits;
