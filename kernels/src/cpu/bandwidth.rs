//! Measures how fast these threads can read memory, which is what bounds decoding.

use std::time::Instant;

use super::Cpu;
use super::memory::Arena;
use super::simd::{Kernel, Simd};
use crate::Error;

/// Far more than any cache holds.
const BYTES: usize = 1 << 30;
const TASK_BYTES: usize = 4 << 20;

/// Reads its bytes as so many streams at once.
struct Read<'a>(&'a [u8], usize);

impl Cpu {
    /// Bytes a second: the best of several ways to read, and of several tries.
    pub fn measure_bandwidth(&mut self) -> Result<f64, Error> {
        let mut bytes = Arena::default().take(BYTES)?;
        bytes.fill(1);
        let instructions = self.instructions;
        let mut best = 0.0;
        for streams in [1, 2, 4, 8].repeat(3) {
            let started = Instant::now();
            self.pool.run(BYTES / TASK_BYTES, |task| {
                std::hint::black_box(
                    instructions.run(Read(&bytes[task * TASK_BYTES..][..TASK_BYTES], streams)),
                );
            });
            best = f64::max(best, BYTES as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}

impl Kernel for Read<'_> {
    type Output = [u8; 32];

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> [u8; 32] {
        let pieces = self.0.as_chunks::<256>().0;
        let mut all = simd.splat_4([0; 4]);
        let length = pieces.len() / self.1;
        for at in 0..length {
            for stream in 0..self.1 {
                for line in pieces[stream * length + at].as_chunks::<64>().0 {
                    simd.prefetch(line.as_ptr().wrapping_add(2048));
                    all = simd.or(all, simd.load_bits(&line.as_chunks().0[0]));
                }
            }
        }
        simd.bytes(all)
    }
}
