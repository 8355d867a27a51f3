//! Cuts a stream where its content says, so that data which has only moved is cut as before.
//!
//! The rules may change freely. Old chunks stay readable, and only share less with new ones.

use std::io::{self, Write};

use fastcdc::v2020::FastCDC;
use twox_hash::XxHash3_128;

const PAGE_BYTES: usize = 4096;
/// The pages that change between saves are scattered, so chunks of pages must be small.
const MEAN_PAGES: u128 = 4;
const MAX_PAGES: usize = 16;
const MIN_BYTES: usize = 16 << 10;
const MEAN_BYTES: usize = 64 << 10;
const MAX_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Cut {
    /// For checkpoints, whose data moves only by whole pages.
    Pages,
    Bytes,
}

impl Cut {
    fn first_chunk(self, data: &[u8]) -> usize {
        match self {
            Self::Pages => {
                let is_last = |page| XxHash3_128::oneshot(page).is_multiple_of(MEAN_PAGES);
                let last = data.chunks(PAGE_BYTES).take(MAX_PAGES).position(is_last);
                data.len().min(last.map_or(MAX_PAGES, |index| index + 1) * PAGE_BYTES)
            }
            Self::Bytes => {
                FastCDC::new(data, MIN_BYTES, MEAN_BYTES, MAX_BYTES).cut(0, data.len()).1
            }
        }
    }
}

/// Passes each chunk of what is written to `emit`, the last ones in [`Chunker::finish`].
pub struct Chunker<F> {
    cut: Cut,
    pending: Vec<u8>,
    emit: F,
}

impl<F: FnMut(&[u8]) -> io::Result<()>> Chunker<F> {
    pub fn new(cut: Cut, emit: F) -> Self {
        Self { cut, pending: Vec::new(), emit }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.emit_all_but(0)
    }

    fn emit_all_but(&mut self, kept: usize) -> io::Result<()> {
        let mut rest = &self.pending[..];
        while rest.len() > kept {
            let chunk;
            (chunk, rest) = rest.split_at(self.cut.first_chunk(rest));
            (self.emit)(chunk)?;
        }
        self.pending.drain(..self.pending.len() - rest.len());
        Ok(())
    }
}

impl<F: FnMut(&[u8]) -> io::Result<()>> Write for Chunker<F> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.pending.len() >= 4 * MAX_BYTES {
            self.emit_all_but(MAX_BYTES)?;
        }
        self.pending.extend_from_slice(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn chunks(cut: Cut, data: &[u8], step: usize) -> Vec<Vec<u8>> {
        let mut chunks = Vec::new();
        let mut chunker = Chunker::new(cut, |chunk: &[u8]| {
            chunks.push(chunk.to_vec());
            Ok(())
        });
        data.chunks(step).for_each(|part| chunker.write_all(part).unwrap());
        chunker.finish().unwrap();
        assert!(chunks.concat() == data);
        chunks
    }

    #[test]
    fn data_that_has_moved_is_cut_as_before_however_it_is_written() {
        let mut data = vec![0; (2 << 20) + 17];
        StdRng::seed_from_u64(1).fill_bytes(&mut data);
        for (cut, shift) in [(Cut::Pages, 3 * PAGE_BYTES), (Cut::Bytes, 1001)] {
            let (before, after) = (chunks(cut, &data, 1 << 30), chunks(cut, &data[shift..], 777));
            let new = after.iter().filter(|chunk| !before.contains(chunk)).count();
            assert!(after.len() > 20 && new <= 2, "{new} of {}", after.len());
        }
    }
}
