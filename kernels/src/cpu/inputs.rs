//! Activations as products take them: in tiles of tokens, each with its blocks in the order of use.

use std::ops::Range;

use super::buffer::{Buffer, Vector, norm_scale};
use super::memory::DisjointSlices;
use super::pool::Pool;
use super::products::split_into_bytes;
use super::simd::{Instructions, Kernel, LANES, Lanes, Pairs, Simd};
use crate::Norm;
use crate::formats::{BLOCK, Format};

/// The tokens that one reading of a block of weights serves.
pub(super) const TILE: usize = 32;

/// Fewer tokens than this are prepared sooner than another thread could be told to.
const TOKENS_IN_A_TASK: usize = 8;

/// A block of activations.
pub(super) trait Input: Copy + Default + Send + Sync {
    /// How many `Lanes` it is made from.
    const LANES: usize;
    /// A value that it holds exactly, if that is its largest.
    const EXACT: f32;

    /// `values` has just that many.
    fn new<S: Simd>(simd: S, values: &[S::Floats]) -> Self;

    fn among(inputs: &Inputs) -> &[Self];
}

/// Activations in 16 bits, for Q8_0, whose own error is so small that activations in eight bits would be most of the
/// whole.
#[derive(Clone, Copy, Default)]
pub(super) struct Shorts {
    /// Split into bytes, where the processor has a signed dot product of those.
    pub pairs: Pairs,
    pub scale: f32,
}

/// Activations in 8 bits, for weights of fewer bits.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(super) struct Bytes {
    pub levels: [[u8; 4]; 8],
    pub scale: f32,
    /// Minus eight times the sum of the values: what makes up for weights that are stored 8 too high.
    pub offset: f32,
    /// The like for Q6_K, whose weights are 32 too high, for each half of the block. It is in levels,
    /// as two 16-bit sums, which never wrap: of each four's first two, and of its last two.
    pub half_offsets: [[u8; 4]; 2],
}

#[derive(Default)]
pub(super) struct Inputs {
    bytes: Vec<Bytes>,
    shorts: Vec<Shorts>,
    floats: Vec<Lanes>,
}

/// The rows to prepare, and how they are divided into tiles.
pub(super) struct Tiling<'a> {
    pub input: &'a Buffer,
    pub norm: Option<&'a Norm<Vector>>,
    /// Each of these starts a tile, since its tokens go to an expert of their own.
    pub groups: &'a [Range<usize>],
    /// For each token, its row of the input, if they are not simply in order.
    pub rows: Option<&'a [usize]>,
}

struct Prepare<'a, I> {
    tiling: &'a Tiling<'a>,
    tile: Range<usize>,
    tokens: Range<usize>,
    prepared: &'a DisjointSlices<'a, I>,
}

impl Input for Lanes {
    const LANES: usize = 1;
    const EXACT: f32 = 1.0;

    #[inline(always)]
    fn new<S: Simd>(simd: S, values: &[S::Floats]) -> Lanes {
        simd.lanes(values[0])
    }

    fn among(inputs: &Inputs) -> &[Lanes] {
        &inputs.floats
    }
}

impl Input for Shorts {
    const LANES: usize = BLOCK / LANES;
    /// The most with which a block's sum fits 32 bits.
    const EXACT: f32 = 2047.0;

    #[inline(always)]
    fn new<S: Simd>(simd: S, values: &[S::Floats]) -> Shorts {
        let ([a, b, c, d], scale) = rounded(simd, values, Self::EXACT);
        let mut block = Shorts { scale, ..Shorts::default() };
        let halves = [simd.bytes(simd.halve_i32([a, b])), simd.bytes(simd.halve_i32([c, d]))];
        block.pairs.as_flattened_mut().copy_from_slice(halves.as_flattened());
        if S::HAS_SIGNED_DOT {
            block.pairs = split_into_bytes(&block.pairs);
        }
        block
    }

    fn among(inputs: &Inputs) -> &[Shorts] {
        &inputs.shorts
    }
}

impl Input for Bytes {
    const LANES: usize = BLOCK / LANES;
    const EXACT: f32 = 127.0;

    #[inline(always)]
    fn new<S: Simd>(simd: S, values: &[S::Floats]) -> Bytes {
        let (rounded, scale) = rounded(simd, values, Self::EXACT);
        let levels = simd.narrow_i32(rounded);
        let mut block = Bytes { scale, ..Bytes::default() };
        block.levels.as_flattened_mut().copy_from_slice(&simd.bytes(levels));
        let pairs = simd.bytes(simd.dot_u8(simd.splat_4([1; 4]), levels));
        let mut sums = [0; 4];
        for (at, pair) in pairs.as_chunks().0.iter().enumerate() {
            sums[at / 8 * 2 + at % 2] += i16::from_le_bytes(*pair);
        }
        block.offset = f32::from(sums[0] + sums[1] + sums[2] + sums[3]) * -8.0 * block.scale;
        for (offset, sum) in
            block.half_offsets.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(sums)
        {
            *offset = sum.wrapping_mul(-32).to_le_bytes();
        }
        block
    }

    fn among(inputs: &Inputs) -> &[Bytes] {
        &inputs.bytes
    }
}

/// A block as integers of which the largest is `top`, and what they must be multiplied by.
#[inline(always)]
fn rounded<S: Simd>(simd: S, values: &[S::Floats], top: f32) -> ([S::Bits; 4], f32) {
    let zero = simd.splat(0.0);
    let mut largest = zero;
    for &lanes in values {
        largest = simd.max(simd.max(lanes, simd.sub(zero, lanes)), largest);
    }
    let largest = simd.largest(largest);
    let inverse = simd.splat(if largest > 1e-30 { top / largest } else { 0.0 });
    let mut rounded = [simd.round_i32(zero); 4];
    for (rounded, &lanes) in rounded.iter_mut().zip(values) {
        *rounded = simd.round_i32(simd.mul(lanes, inverse));
    }
    (rounded, largest / top)
}

impl Inputs {
    /// Prepares the activations in each form that one of these formats takes.
    pub fn prepare(
        &mut self,
        (instructions, pool): (Instructions, &mut Pool),
        tiling: &Tiling<'_>,
        formats: impl Iterator<Item = Format> + Clone,
    ) {
        if formats.clone().any(|format| !format.is_quantised()) {
            prepare((instructions, pool), tiling, &mut self.floats);
        }
        if formats.clone().any(|format| format == Format::Q8_0) {
            prepare((instructions, pool), tiling, &mut self.shorts);
        }
        if formats.clone().any(|format| format.is_quantised() && format != Format::Q8_0) {
            prepare((instructions, pool), tiling, &mut self.bytes);
        }
    }
}

fn prepare<I: Input>(
    (instructions, pool): (Instructions, &mut Pool),
    tiling: &Tiling<'_>,
    prepared: &mut Vec<I>,
) {
    let count = tiling.groups.last().map_or(0, |group| group.end);
    let blocks = count * tiling.input.stride / I::LANES;
    prepared.resize(blocks.max(prepared.len()), I::default());
    let prepared = &DisjointSlices::new(prepared);
    // Neighbouring tokens share cache lines, so a task takes whole tiles where there are enough.
    let in_a_task = if count >= 2 * TILE { TILE } else { TOKENS_IN_A_TASK };
    let tiles = tiling.groups.iter().flat_map(|group| pieces(group.clone(), TILE));
    let tasks = tiles
        .flat_map(|tile| pieces(tile.clone(), in_a_task).map(move |tokens| (tile.clone(), tokens)))
        .collect::<Vec<_>>();
    pool.run(tasks.len(), |task| {
        let (tile, tokens) = tasks[task].clone();
        instructions.run(Prepare { tiling, tile, tokens, prepared })
    });
}

/// The range in pieces of `size`, and what is left.
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

impl<I: Input> Kernel for Prepare<'_, I> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Prepare { tiling: &Tiling { input, norm, rows, .. }, tile, tokens, prepared } = self;
        let blocks = input.stride / I::LANES;
        for token in tokens {
            let row = input.row(if let Some(rows) = rows { rows[token] } else { token });
            let scale = match norm {
                Some(norm) => norm_scale(simd, row, input.width, norm),
                None => simd.splat(1.0),
            };
            for block in 0..blocks {
                let mut values = [scale; BLOCK / LANES];
                for (value, at) in values.iter_mut().zip(block * I::LANES..).take(I::LANES) {
                    *value = simd.load(&row[at]);
                    if let Some(norm) = norm {
                        *value = simd.mul(simd.mul(*value, scale), simd.load(&norm.weight.0[at]));
                    }
                }
                let place = tile.start * blocks + block * tile.len() + token - tile.start;
                // SAFETY: a place belongs to one token, and a token to one task.
                let place = unsafe { prepared.part(place..place + 1) };
                place[0] = I::new(simd, &values[..I::LANES]);
            }
        }
    }
}
