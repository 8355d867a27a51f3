//! Results that must not mislead, and work that must not stall.

mod cells;
mod files;
mod random;
mod timers;
