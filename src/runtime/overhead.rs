//! The memory that a save or a restore leaves behind in gVisor's own heap.
//!
//! gVisor builds a graph of all its objects for either, which with many files is several times the
//! size of the objects, and its garbage collector returns that only slowly. It is not the user's
//! doing, so it does not count against their limit.

use std::fs;
use std::path::PathBuf;

/// With less, it is not worth a file for the next daemon, nor the work of collecting it.
pub const NEGLIGIBLE_BYTES: u64 = 48 << 20;

pub struct Overhead {
    /// Keeps `baseline` for a daemon that adopts the instance.
    file: PathBuf,
    /// The heap's size without the overhead.
    baseline: u64,
    /// An upper bound on the overhead, which only falls. None during a save, when all that the heap
    /// gains is overhead.
    max_bytes: Option<u64>,
}

impl Overhead {
    pub fn load_saved(file: PathBuf) -> Self {
        let baseline = fs::read_to_string(&file).ok().and_then(|text| text.parse().ok());
        let max_bytes = Some(baseline.map_or(0, |_| u64::MAX));
        Self { file, baseline: baseline.unwrap_or(0), max_bytes }
    }

    /// How much of a heap of this size is overhead.
    pub fn bytes_in(&mut self, heap: u64) -> u64 {
        let gain = heap.saturating_sub(self.baseline);
        let Some(max_bytes) = &mut self.max_bytes else { return gain };
        *max_bytes = gain.min(*max_bytes);
        *max_bytes
    }

    /// From now until `end`, whatever the heap has beyond `baseline` is overhead.
    pub fn begin(&mut self, baseline: u64) {
        (self.baseline, self.max_bytes) = (baseline, None);
        let _ = fs::write(&self.file, baseline.to_string());
    }

    pub fn end(&mut self, heap: u64) {
        self.max_bytes = Some(self.bytes_in(heap));
        self.forget_if_negligible();
    }

    pub fn forget_if_negligible(&self) {
        if self.max_bytes.is_some_and(|bytes| bytes < NEGLIGIBLE_BYTES) {
            let _ = fs::remove_file(&self.file);
        }
    }
}
