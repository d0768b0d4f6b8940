//! The products of a few groups of quantised rows with one tile of tokens.
//!
//! Each sum takes its row's blocks in order, whichever kernel and thread it falls to.

use std::ops::Range;

use super::groups::Groups;
use super::inputs::{Input, Inputs, TILE};
use super::matrix::Part;
use super::products::Packed;
use super::simd::{Joined, Kernel, Lanes, Simd};

/// The groups of rows in a task. They stay in the core's cache from one tile of tokens to the next.
pub(super) const GROUPS: usize = 4;

/// How far ahead of its place a thread asks for weights. Several streams at once were no faster.
const READ_AHEAD: usize = 2048;

/// The tokens whose sums are worked on at once, where there are registers enough.
const TOGETHER: usize = 4;

pub(super) type Sums = [[Lanes; GROUPS]; TILE];

pub(super) struct Products<'a, P: Packed> {
    pub part: &'a Part,
    pub groups: Range<usize>,
    pub inputs: &'a [P::Input],
    pub tokens: usize,
    pub sums: &'a mut Sums,
}

impl<'a, P: Packed> Products<'a, P> {
    pub fn new(
        (part, groups): (&'a Part, Range<usize>),
        (inputs, tokens): (&'a Inputs, Range<usize>),
        sums: &'a mut Sums,
    ) -> Self {
        let blocks = part.group_bytes / P::UNIT.bytes() * P::UNIT.blocks;
        let inputs = &Input::among(inputs)[tokens.start * blocks..tokens.end * blocks];
        Products { part, groups, inputs, tokens: tokens.len(), sums }
    }
}

impl<P: Packed> Kernel for Products<'_, P> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        if self.tokens == 1 {
            return self.for_one_token(simd);
        }
        for group in 0..self.groups.len() {
            self.for_tile::<S, 1>(simd, group);
        }
    }

    /// One token waits for memory, however wide its vectors.
    #[inline(always)]
    fn run_wide<W: Joined<2>>(mut self, wide: W) {
        if self.tokens == 1 || !self.groups.len().is_multiple_of(2) {
            return self.run(wide.part());
        }
        for pair in 0..self.groups.len() / 2 {
            self.for_tile::<W, 2>(wide, pair);
        }
    }
}

impl<P: Packed> Products<'_, P> {
    /// Does the `place`th `N` of the task's groups.
    #[inline(always)]
    fn for_tile<S: Joined<N>, const N: usize>(&mut self, simd: S, place: usize) {
        let mut groups = Groups([&[][..]; N]);
        for (bytes, group) in groups.0.iter_mut().zip(self.groups.start + place * N..) {
            *bytes = self.part.group(group);
        }
        let sums = &mut self.sums[..self.tokens];
        let mut inputs = self.inputs;
        for sums in &mut *sums {
            sums.as_chunks_mut().0[place] = [Lanes::default(); N];
        }
        let group_bytes = self.part.group_bytes;
        // Groups that are read side by side are still asked for as one stream, and so a whole turn early.
        let mut ahead =
            groups.0[0].as_ptr().wrapping_add(if N == 1 { READ_AHEAD } else { N * group_bytes });
        for start in (0..group_bytes).step_by(P::UNIT.bytes()) {
            let unit = groups.piece(start, P::UNIT.bytes());
            let head = unit.piece(0, P::UNIT.head_bytes);
            let blocks = unit.after(P::UNIT.head_bytes);
            for block in 0..P::UNIT.blocks {
                let block = blocks.piece(block * P::UNIT.block_bytes, P::UNIT.block_bytes);
                for _ in 0..N {
                    read_ahead::<_, P>(simd.part(), ahead);
                    ahead = ahead.wrapping_add(P::UNIT.bytes() / P::UNIT.blocks);
                }
                let weights = P::unpack(simd, head, block);
                let these = &inputs[..self.tokens];
                let together = if N == 1 { 0 } else { self.tokens / TOGETHER * TOGETHER };
                let (first, rest) = sums.split_at_mut(together);
                add_block::<S, P, N, TOGETHER>(simd, &weights, &these[..together], first, place);
                add_block::<S, P, N, 1>(simd, &weights, &these[together..], rest, place);
                inputs = &inputs[self.tokens..];
            }
        }
    }

    #[inline(always)]
    fn for_one_token<S: Simd>(self, simd: S) {
        for (group, total) in self.groups.zip(&mut self.sums[0]) {
            let mut sum = simd.splat(0.0);
            for (unit, inputs) in self
                .part
                .group(group)
                .chunks_exact(P::UNIT.bytes())
                .zip(self.inputs.chunks_exact(P::UNIT.blocks))
            {
                let (head, blocks) = unit.split_at(P::UNIT.head_bytes);
                for (block, input) in blocks.chunks_exact(P::UNIT.block_bytes).zip(inputs) {
                    read_ahead::<S, P>(simd, block.as_ptr().wrapping_add(READ_AHEAD));
                    let weights = P::unpack(simd, Groups([head]), Groups([block]));
                    sum = P::add_product(simd, &weights, input, sum);
                }
            }
            *total = simd.lanes(sum);
        }
    }
}

#[inline(always)]
fn add_block<S: Joined<N>, P: Packed, const N: usize, const TOKENS: usize>(
    simd: S,
    weights: &P::Weights<S>,
    inputs: &[P::Input],
    sums: &mut [[Lanes; GROUPS]],
    place: usize,
) {
    for (sums, inputs) in sums.as_chunks_mut::<TOKENS>().0.iter_mut().zip(inputs.as_chunks().0) {
        let mut held = [simd.splat(0.0); TOKENS];
        for (held, sums) in held.iter_mut().zip(&*sums) {
            *held = simd.load_all(&sums.as_chunks().0[place]);
        }
        P::add_products(simd, weights, inputs, &mut held);
        for (held, sums) in held.into_iter().zip(sums) {
            sums.as_chunks_mut().0[place] = simd.all_lanes(held);
        }
    }
}

#[inline(always)]
fn read_ahead<S: Simd, P: Packed>(simd: S, block: *const u8) {
    for line in 0..(P::UNIT.bytes() / P::UNIT.blocks).div_ceil(64) {
        simd.prefetch(block.wrapping_add(line * 64));
    }
}
