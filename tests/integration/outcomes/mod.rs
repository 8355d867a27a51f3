//! Results that must not mislead, and work that must not stall.

mod random;
mod timers;
