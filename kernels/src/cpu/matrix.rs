//! Matrices in memory: loading them, and looking rows up.

use std::marker::PhantomData;
use std::sync::OnceLock;

use super::groups::Groups;
use super::inputs::Input;
use super::memory::{Arena, DisjointSlices, Piece};
use super::packing::{group_bytes, pack};
use super::pool::Pool;
use super::products::{Packed, with_packed};
use super::simd::{Instructions, Kernel, LANES, Lanes, Simd};
use crate::Error;
use crate::formats::{BLOCK, Layout, Rows};

const BYTES_IN_A_READ: usize = 128 << 10;

pub struct Matrix(pub(super) Vec<Part>);

pub(super) struct Part {
    pub layout: Layout,
    pub groups: usize,
    pub group_bytes: usize,
    pub bytes: Piece,
}

struct LookUp<'a, P> {
    group: &'a [u8],
    lane: usize,
    row: &'a mut [f32],
    packed: PhantomData<P>,
}

impl Part {
    pub fn load(rows: &dyn Rows, arena: &mut Arena, pool: &mut Pool) -> Result<Part, Error> {
        let layout = rows.layout();
        assert!(layout.width > 0 && layout.width.is_multiple_of(layout.format.unit().0));
        let groups = layout.rows.div_ceil(LANES);
        let group_bytes = group_bytes(layout);
        let mut bytes = arena.take(groups * group_bytes)?;
        let packed = DisjointSlices::new(&mut bytes);
        let failure = OnceLock::new();
        let rows_in_a_read = BYTES_IN_A_READ.div_ceil(group_bytes) * LANES;
        pool.run(layout.rows.div_ceil(rows_in_a_read), |task| {
            let range = task * rows_in_a_read..layout.rows.min((task + 1) * rows_in_a_read);
            let mut stored = vec![0; range.len() * layout.row_bytes()];
            if let Err(error) = rows.read(range.clone(), &mut stored) {
                return drop(failure.set(error));
            }
            for (number, row) in range.zip(stored.chunks_exact(layout.row_bytes())) {
                let start = number / LANES * group_bytes;
                // SAFETY: a task has whole groups.
                pack(layout.format, row, number % LANES, unsafe {
                    packed.part(start..start + group_bytes)
                });
            }
        });
        failure
            .into_inner()
            .map_or(Ok(Part { layout, groups, group_bytes, bytes }), |error| Err(error.into()))
    }

    #[inline(always)]
    pub fn group(&self, number: usize) -> &[u8] {
        &self.bytes[number * self.group_bytes..][..self.group_bytes]
    }

    pub fn look_up(&self, instructions: Instructions, number: usize, row: &mut [Lanes]) {
        assert!(number < self.layout.rows);
        let group = self.group(number / LANES);
        let lane = number % LANES;
        let row = row.as_flattened_mut();
        with_packed!(self.layout.format, P => instructions.run(LookUp { group, lane, row, packed: PhantomData::<P> }))
    }
}

/// A weight is its product with a one among zeros. So a table that is also the output head is kept
/// only once, and no format needs a second way to be read.
impl<P: Packed> Kernel for LookUp<'_, P> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let width = P::Input::LANES * LANES;
        let mut ones = [P::Input::default(); BLOCK];
        for (at, one) in ones[..width].iter_mut().enumerate() {
            let mut lanes = Lanes::default();
            let mut values = [simd.splat(0.0); BLOCK / LANES];
            lanes[at % LANES] = P::Input::EXACT;
            values[at / LANES] = simd.load(&lanes);
            *one = P::Input::new(simd, &values[..P::Input::LANES]);
        }
        for (unit, row) in
            self.group.chunks_exact(P::UNIT.bytes()).zip(self.row.chunks_exact_mut(P::UNIT.weights))
        {
            let (head, blocks) = unit.split_at(P::UNIT.head_bytes);
            for (block, row) in
                blocks.chunks_exact(P::UNIT.block_bytes).zip(row.chunks_exact_mut(width))
            {
                let weights = P::unpack(simd, Groups([head]), Groups([block]));
                for (value, one) in row.iter_mut().zip(&ones) {
                    *value = simd.lanes(P::add_product(simd, &weights, one, simd.splat(0.0)))
                        [self.lane]
                        / P::Input::EXACT;
                }
            }
        }
    }
}
