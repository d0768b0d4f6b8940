//! Rows of activations.

use super::simd::{LANES, Lanes, Simd};
use crate::Norm;
use crate::formats::BLOCK;

/// Each row is filled out with zeros to a whole number of blocks.
#[derive(Default)]
pub struct Buffer {
    pub(super) lanes: Vec<Lanes>,
    pub(super) rows: usize,
    pub(super) width: usize,
    /// The `Lanes` in a row.
    pub(super) stride: usize,
}

/// Filled out like a row.
pub struct Vector(pub(super) Vec<Lanes>);

impl Buffer {
    pub(super) fn new(width: usize) -> Buffer {
        Buffer { lanes: Vec::new(), rows: 0, width, stride: stride(width) }
    }

    /// The buffer grows as it is used, since most steps need few of the rows that some do.
    pub(super) fn set_rows(&mut self, rows: usize) {
        if self.lanes.len() < rows * self.stride {
            self.lanes.resize(rows * self.stride, Lanes::default());
        }
        self.rows = rows;
    }

    /// For a buffer that serves several widths. What was there no longer fills out a row with zeros.
    pub(super) fn set_shape(&mut self, rows: usize, width: usize) {
        if width != self.width {
            self.lanes.clear();
            self.width = width;
            self.stride = stride(width);
        }
        self.set_rows(rows);
    }

    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[Lanes] {
        &self.lanes[row * self.stride..][..self.stride]
    }
}

impl Vector {
    pub(super) fn new(values: &[f32]) -> Vector {
        let mut lanes = vec![Lanes::default(); stride(values.len())];
        lanes.as_flattened_mut()[..values.len()].copy_from_slice(values);
        Vector(lanes)
    }

    #[inline(always)]
    pub(super) fn value(&self, at: usize) -> f32 {
        self.0.as_flattened()[at]
    }
}

/// What normalising multiplies `width` values by, before it applies its weights.
#[inline(always)]
pub(super) fn norm_scale<S: Simd>(
    simd: S,
    values: &[Lanes],
    width: usize,
    norm: &Norm<Vector>,
) -> S::Floats {
    let mut squares = simd.splat(0.0);
    for lanes in values {
        squares = simd.mul_add(simd.load(lanes), simd.load(lanes), squares);
    }
    simd.splat((simd.sum(squares) / width as f32 + norm.epsilon).sqrt().recip())
}

fn stride(width: usize) -> usize {
    width.next_multiple_of(BLOCK) / LANES
}
