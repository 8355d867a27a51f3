//! Tuning of the C library's allocator, for the daemon and the guest agent.

/// Has the allocator keep a few chunks' worth of memory, rather than give each back to the kernel
/// and fault it in anew, which would be half the cost of a transfer.
pub fn keep_buffers() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)] {
        // SAFETY: the call takes only numbers.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Left alone, the allocator makes up to eight heaps for each CPU, and each keeps its own spare
/// memory. This must come before any thread starts.
pub fn limit_arenas() {
    // SAFETY: the call takes only numbers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}

/// Returns the free pages in the middle of the heaps, which would otherwise stay at their peak.
pub fn trim() {
    // SAFETY: the call takes only a number.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}
