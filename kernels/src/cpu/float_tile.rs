//! The products of a few groups of rows of floats with one tile of tokens.
//!
//! Floats need no unpacking, so here the sums stay in registers while the rows pass, and not the weights
//! while the tokens do. Each sum takes its row's weights in order, whatever is computed beside it.

use super::groups::Groups;
use super::products::{Floats, Packed};
use super::simd::{Joined, Kernel, LANES, Simd};
use super::tile::Products;

/// Two vectors of sums for each of these tokens keep the multipliers busy. With six, the compiler spills some.
const TOGETHER: usize = 4;

pub(super) struct FloatProducts<'a, const FORMAT: u8>(pub Products<'a, Floats<FORMAT>>);

impl<const FORMAT: u8> Kernel for FloatProducts<'_, FORMAT> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let mut done = 0;
        while done < self.0.groups.len() {
            done += match self.0.groups.len() - done {
                // Few tokens take more groups at once, since each step of a sum waits for the step before.
                4.. if self.0.tokens == 1 => self.block::<S, 1, 4, 1>(simd, done, 0).0,
                4.. if self.0.tokens == 2 => self.block::<S, 1, 4, 2>(simd, done, 0).0,
                2.. => self.for_all_tokens::<S, 1, 2>(simd, done),
                _ => self.for_all_tokens::<S, 1, 1>(simd, done),
            };
        }
    }

    #[inline(always)]
    fn run_wide<W: Joined<2>>(mut self, wide: W) {
        if self.0.tokens == 1 || self.0.groups.len() != 4 {
            return self.run(wide.part());
        }
        self.for_all_tokens::<W, 2, 2>(wide, 0);
    }
}

impl<const FORMAT: u8> FloatProducts<'_, FORMAT> {
    const BLOCK_BYTES: usize = Floats::<FORMAT>::UNIT.bytes();

    /// Does `VECTORS` vectors of `N` groups each, and tells how many groups that is.
    #[inline(always)]
    fn for_all_tokens<S: Joined<N>, const N: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first_group: usize,
    ) -> usize {
        let mut done = 0;
        while done < self.0.tokens {
            let (_, tokens) = match self.0.tokens - done {
                TOGETHER.. => self.block::<S, N, VECTORS, TOGETHER>(simd, first_group, done),
                3 => self.block::<S, N, VECTORS, 3>(simd, first_group, done),
                2 => self.block::<S, N, VECTORS, 2>(simd, first_group, done),
                _ => self.block::<S, N, VECTORS, 1>(simd, first_group, done),
            };
            done += tokens;
        }
        N * VECTORS
    }

    /// Tells how many groups and how many tokens it has done.
    #[inline(always)]
    fn block<S: Joined<N>, const N: usize, const VECTORS: usize, const TOKENS: usize>(
        &mut self,
        simd: S,
        first_group: usize,
        first_token: usize,
    ) -> (usize, usize) {
        let mut rows = [Groups([&[][..]; N]); VECTORS];
        for group in 0..N * VECTORS {
            rows[group / N].0[group % N] =
                self.0.part.group(self.0.groups.start + first_group + group);
        }
        // Groups that are read side by side are still asked for as one stream, and so a whole turn early.
        let mut ahead = rows[0].0[0].as_ptr().wrapping_add(N * VECTORS * self.0.part.group_bytes);
        let mut sums = [[simd.splat(0.0); VECTORS]; TOKENS];
        for (number, inputs) in self.0.inputs.chunks_exact(self.0.tokens).enumerate() {
            let inputs = &inputs[first_token..][..TOKENS];
            let mut blocks = rows;
            for block in &mut blocks {
                *block = block.piece(number * Self::BLOCK_BYTES, Self::BLOCK_BYTES);
            }
            if first_token == 0 {
                for _ in 0..N * VECTORS * Self::BLOCK_BYTES / 64 {
                    simd.part().prefetch(ahead);
                    ahead = ahead.wrapping_add(64);
                }
            }
            for at in 0..LANES {
                let mut weights = [simd.splat(0.0); VECTORS];
                for (weights, block) in weights.iter_mut().zip(blocks) {
                    *weights = Floats::<FORMAT>::column(simd, block, at);
                }
                for (sums, input) in sums.iter_mut().zip(inputs) {
                    let input = simd.splat(input[at]);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = simd.mul_add(weights, input, *sum);
                    }
                }
            }
        }
        for (sums, stored) in sums.into_iter().zip(&mut self.0.sums[first_token..]) {
            for (sum, stored) in sums.into_iter().zip(stored[first_group..].as_chunks_mut().0) {
                *stored = simd.all_lanes(sum);
            }
        }
        (N * VECTORS, TOKENS)
    }
}
