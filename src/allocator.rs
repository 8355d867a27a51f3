//! Tuning of the C library's allocator, for the daemon and the agent.

/// Has the allocator keep a few chunks' worth of memory, rather than give each back to the kernel
/// and fault it in anew, which would be half the cost of a transfer.
pub fn keep_buffers() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)] {
        // SAFETY: the call takes only numbers.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
