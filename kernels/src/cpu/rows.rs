//! Operations on each row by itself, which cost little beside a product.

use super::buffer::{Buffer, Vector, norm_scale};
use super::matrix::Part;
use super::memory::DisjointSlices;
use super::pool::Pool;
use super::simd::{Instructions, Kernel, LANES, Lanes, Simd};
use crate::Norm;

/// Fewer rows than this are done sooner than another thread could be told to.
const ROWS_IN_A_TASK: usize = 8;

pub(super) enum RowOperation<'a> {
    Add { input: &'a Buffer, scale: f32 },
    AddRows { table: &'a Part, rows: &'a [usize], scale: f32 },
    Scale(f32),
    Normalise(&'a Norm<Vector>),
}

pub(super) struct AddScaled<'a> {
    pub input: &'a [Lanes],
    pub scale: f32,
    pub output: &'a mut [Lanes],
}

struct Normalise<'a> {
    row: &'a mut [Lanes],
    width: usize,
    norm: &'a Norm<Vector>,
}

impl RowOperation<'_> {
    pub fn apply(&self, (instructions, pool): (Instructions, &mut Pool), buffer: &mut Buffer) {
        let Buffer { rows, width, stride, .. } = *buffer;
        let lanes = DisjointSlices::new(&mut buffer.lanes);
        pool.run(rows.div_ceil(ROWS_IN_A_TASK), |task| {
            for number in task * ROWS_IN_A_TASK..rows.min((task + 1) * ROWS_IN_A_TASK) {
                // SAFETY: each row has one task.
                let output = unsafe { lanes.part(number * stride..(number + 1) * stride) };
                match *self {
                    RowOperation::Add { input, scale } => {
                        instructions.run(AddScaled { input: input.row(number), scale, output })
                    }
                    RowOperation::AddRows { table, rows, scale } => {
                        let input = &mut vec![Lanes::default(); stride];
                        table.look_up(instructions, rows[number], input);
                        instructions.run(AddScaled { input, scale, output })
                    }
                    RowOperation::Scale(factor) => {
                        for value in output.as_flattened_mut() {
                            *value *= factor;
                        }
                    }
                    RowOperation::Normalise(norm) => {
                        instructions.run(Normalise { row: output, width, norm })
                    }
                }
            }
        });
    }
}

impl Kernel for AddScaled<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let scale = simd.splat(self.scale);
        for (output, input) in self.output.iter_mut().zip(self.input) {
            *output = simd.lanes(simd.mul_add(simd.load(input), scale, simd.load(output)));
        }
    }
}

impl Kernel for Normalise<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Normalise { row, width, norm } = self;
        let Some(bias) = &norm.bias else { return normalise(simd, row, width, norm) };
        // The zeros that fill out a row must stay zeros.
        assert!(width.is_multiple_of(LANES));
        let row = &mut row[..width / LANES];
        let mut sum = simd.splat(0.0);
        for lanes in &*row {
            sum = simd.add(sum, simd.load(lanes));
        }
        let mean = simd.splat(simd.sum(sum) / width as f32);
        for lanes in &mut *row {
            *lanes = simd.lanes(simd.sub(simd.load(lanes), mean));
        }
        normalise(simd, row, width, norm);
        AddScaled { input: &bias.0, scale: 1.0, output: row }.run(simd);
    }
}

/// RMS normalisation of `width` values, in place.
#[inline(always)]
pub(super) fn normalise<S: Simd>(simd: S, values: &mut [Lanes], width: usize, norm: &Norm<Vector>) {
    let scale = norm_scale(simd, values, width, norm);
    for (lanes, weight) in values.iter_mut().zip(&norm.weight.0) {
        *lanes = simd.lanes(simd.mul(simd.mul(simd.load(lanes), scale), simd.load(weight)));
    }
}
