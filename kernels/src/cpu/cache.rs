//! The pages of keys and values, and the storing of a step's in them.
//!
//! A page has a slab for each layer and head. A slab has its keys with the tokens side by side, so
//! that scores need no sum across lanes, and then its values token by token. All are 16-bit floats.

use super::buffer::{Buffer, Vector, norm_scale};
use super::memory::{DisjointSlices, Piece};
use super::pool::Pool;
use super::simd::{Instructions, Kernel, LANES, Lanes, Simd};
use crate::{Attention, Batch, Norm, PAGE_TOKENS};

/// Eight 16-bit floats.
pub(super) type Halves = [u8; 16];

const LARGEST_HALF: f32 = 65_504.0;

/// Fewer tokens than this are stored sooner than another thread could be told to.
const TOKENS_WORTH_SHARING: usize = 4;

pub struct Cache {
    pub(super) shape: Attention,
    pub(super) bytes: Piece,
    /// The positions of the latest step, and for each of them every cosine and then every sine.
    pub(super) rope_table: (Vec<usize>, Vec<f32>),
}

struct Store<'a> {
    shape: &'a Attention,
    slabs: &'a DisjointSlices<'a, u8>,
    rope_table: &'a [f32],
    qkv: &'a DisjointSlices<'a, Lanes>,
    stride: usize,
    norms: Option<&'a [Norm<Vector>; 2]>,
    batch: &'a Batch,
    layer: usize,
    kv_head: usize,
}

/// Where a slab lies among the cache's bytes.
#[inline(always)]
pub(super) fn slab(
    shape: &Attention,
    page: u32,
    layer: usize,
    kv_head: usize,
) -> std::ops::Range<usize> {
    let size = 2 * PAGE_TOKENS * shape.head_size * 2;
    let start = ((page as usize * shape.layers + layer) * shape.kv_heads + kv_head) * size;
    start..start + size
}

impl Cache {
    /// Leaves the queries rotated (RoPE), and scaled for their scores.
    pub(super) fn store(
        &mut self,
        (instructions, pool): (Instructions, &mut Pool),
        qkv: &mut Buffer,
        norms: Option<&[Norm<Vector>; 2]>,
        batch: &Batch,
        layer: usize,
    ) {
        assert!(layer < self.shape.layers && qkv.width == self.shape.qkv_width());
        self.compute_rope_table(batch);
        assert_eq!(self.rope_table.0.len(), qkv.rows);
        let shape = &self.shape;
        let rope_table = &self.rope_table.1[..];
        let stride = qkv.stride;
        let tokens = qkv.rows;
        let slabs = &DisjointSlices::new(&mut self.bytes);
        let qkv = &DisjointSlices::new(&mut qkv.lanes);
        let store = |kv_head| {
            instructions.run(Store {
                shape,
                slabs,
                rope_table,
                qkv,
                stride,
                norms,
                batch,
                layer,
                kv_head,
            })
        };
        if tokens < TOKENS_WORTH_SHARING {
            (0..shape.kv_heads).for_each(store)
        } else {
            pool.run(shape.kv_heads, store)
        }
    }

    fn compute_rope_table(&mut self, batch: &Batch) {
        let (positions, rope_table) = &mut self.rope_table;
        let wanted = || batch.places().map(|(_, position)| position);
        if !positions.iter().copied().eq(wanted()) {
            *positions = wanted().collect();
            rope_table.clear();
            for position in wanted() {
                let angles =
                    self.shape.frequencies.iter().map(|frequency| position as f32 * frequency);
                rope_table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
            }
        }
    }
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Attention { heads, kv_heads, head_size, .. } = *self.shape;
        let group = heads / kv_heads;
        for (token, (run, position)) in self.batch.places().enumerate() {
            let rope_table =
                self.rope_table[token * head_size..][..head_size].split_at(head_size / 2);
            for query in self.kv_head * group..(self.kv_head + 1) * group {
                self.apply_rope(
                    simd,
                    self.head(token, query),
                    0,
                    rope_table,
                    (head_size as f32).sqrt().recip(),
                );
            }
            let key = self.head(token, heads + self.kv_head);
            self.apply_rope(simd, key, 1, rope_table, 1.0);

            let place = position % PAGE_TOKENS;
            let range =
                slab(self.shape, run.pages[position / PAGE_TOKENS], self.layer, self.kv_head);
            // SAFETY: a slab belongs to one head of keys, and that to one task.
            let (keys, values) =
                unsafe { self.slabs.part(range) }.split_at_mut(PAGE_TOKENS * head_size * 2);
            for (lanes, rows) in
                key.iter().zip(keys.as_chunks_mut::<2>().0.chunks_exact_mut(LANES * PAGE_TOKENS))
            {
                for (at, half) in narrowed(simd, lanes).as_chunks().0.iter().enumerate() {
                    rows[at * PAGE_TOKENS + place] = *half;
                }
            }
            let values = &mut values.as_chunks_mut().0[place * head_size / LANES..];
            for (lanes, halves) in
                self.head(token, heads + kv_heads + self.kv_head).iter().zip(values)
            {
                *halves = narrowed(simd, lanes);
            }
        }
    }
}

impl<'a> Store<'a> {
    #[inline(always)]
    fn head(&self, token: usize, number: usize) -> &'a mut [Lanes] {
        let length = self.shape.head_size / LANES;
        let start = token * self.stride + number * length;
        // SAFETY: a task takes only the heads that go with its own head of keys, each once.
        unsafe { self.qkv.part(start..start + length) }
    }

    #[inline(always)]
    fn apply_rope<S: Simd>(
        &self,
        simd: S,
        head: &mut [Lanes],
        norm: usize,
        (cosines, sines): (&[f32], &[f32]),
        scale: f32,
    ) {
        if let Some(norms) = self.norms {
            let scale = norm_scale(simd, head, self.shape.head_size, &norms[norm]);
            for (lanes, weight) in head.iter_mut().zip(&norms[norm].weight.0) {
                *lanes = simd.lanes(simd.mul(simd.mul(simd.load(lanes), scale), simd.load(weight)));
            }
        }
        let (first, second) = head.as_flattened_mut().split_at_mut(cosines.len());
        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
            (*a, *b) = ((*a * cos - *b * sin) * scale, (*b * cos + *a * sin) * scale);
        }
    }
}

/// Always finite, since a value that is masked is still multiplied by its weight of zero.
#[inline(always)]
fn narrowed<S: Simd>(simd: S, lanes: &Lanes) -> Halves {
    simd.narrow_f16(
        simd.min(simd.max(simd.load(lanes), simd.splat(-LARGEST_HALF)), simd.splat(LARGEST_HALF)),
    )
}
