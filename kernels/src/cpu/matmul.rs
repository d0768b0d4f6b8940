//! Products of a batch with a matrix: how they are divided into tasks, and what is done with the sums.

use std::cell::RefCell;
use std::ops::Range;

use super::activation::{activate, gated};
use super::buffer::{Buffer, Vector};
use super::float_tile::FloatProducts;
use super::inputs::{Inputs, TILE, pieces};
use super::matrix::{Matrix, Part};
use super::memory::DisjointSlices;
use super::pool::Pool;
use super::products::with_packed;
use super::simd::{Instructions, Kernel, LANES, Lanes, Simd};
use super::tile::{GROUPS, Products, Sums};
use crate::Epilogue;
use crate::formats::Format;

/// Some rows of a matrix, and the tokens that they multiply: a whole part and the whole batch, or one expert's.
pub(super) struct Product<'a> {
    pub part: &'a Part,
    /// The second part, where the first is a gate.
    pub up: Option<&'a Part>,
    pub groups: Range<usize>,
    pub tokens: Range<usize>,
    /// Where in a token's output the first group goes.
    pub first_column: usize,
    /// For the part and for `up`, from the first group's on.
    pub biases: [Option<&'a [Lanes]>; 2],
}

struct EpilogueJob<'a> {
    epilogue: &'a Epilogue<'a, Vector>,
    product: &'a Product<'a>,
    /// The second are those of `up`.
    sums: [&'a Sums; 2],
    /// Counted from the product's first.
    groups: Range<usize>,
    tokens: Range<usize>,
    output: &'a DisjointSlices<'a, Lanes>,
    stride: usize,
}

#[repr(align(64))]
struct Aligned([Sums; 2]);

thread_local! {
    /// Clearing this much for every task would cost more than a small task does.
    static SUMS: RefCell<Aligned> = const { RefCell::new(Aligned([[[[0.0; 8]; GROUPS]; TILE]; 2])) };
}

pub(super) fn matmul(
    threads: (Instructions, &mut Pool),
    inputs: &Inputs,
    Matrix(parts): &Matrix,
    epilogue: Epilogue<'_, Vector>,
    output: &mut Buffer,
) {
    let (parts, up, bias) = match epilogue {
        Epilogue::Gate(_) => (&parts[..1], Some(&parts[1]), None),
        Epilogue::Store { bias } | Epilogue::Activate { bias, .. } => (&parts[..], None, bias),
        Epilogue::Add | Epilogue::Multiply(_) => (&parts[..], None, None),
    };
    assert_eq!(parts.iter().map(|part| part.layout.rows).sum::<usize>(), output.width);
    let mut products = Vec::new();
    let mut first_column = 0;
    for part in parts {
        let biases = [bias.map(|bias| &bias.0[first_column..]), None];
        let tokens = 0..output.rows;
        products.push(Product { part, up, groups: 0..part.groups, tokens, first_column, biases });
        first_column += part.groups;
    }
    assert_eq!(first_column, output.width.div_ceil(LANES));
    run_products(threads, inputs, &products, &epilogue, output);
}

/// No two products may write the same column of the same token. The biases are theirs, not the epilogue's.
pub(super) fn run_products(
    (instructions, pool): (Instructions, &mut Pool),
    inputs: &Inputs,
    products: &[Product<'_>],
    epilogue: &Epilogue<'_, Vector>,
    output: &mut Buffer,
) {
    let stride = output.stride;
    let output = &DisjointSlices::new(&mut output.lanes);
    let mut first_tasks = vec![0];
    for (number, product) in products.iter().enumerate() {
        first_tasks.push(first_tasks[number] + product.groups.len().div_ceil(GROUPS));
    }
    pool.run(first_tasks[products.len()], |task| {
        let number = first_tasks.partition_point(|first| *first <= task) - 1;
        let product = &products[number];
        let start = (task - first_tasks[number]) * GROUPS;
        let groups = start..product.groups.len().min(start + GROUPS);
        let in_part = product.groups.start + groups.start..product.groups.start + groups.end;
        SUMS.with_borrow_mut(|Aligned([sums, up_sums])| {
            for tokens in pieces(product.tokens.clone(), TILE) {
                multiply(
                    instructions,
                    (product.part, in_part.clone()),
                    (inputs, tokens.clone()),
                    sums,
                );
                if let Some(up) = product.up {
                    multiply(
                        instructions,
                        (up, in_part.clone()),
                        (inputs, tokens.clone()),
                        up_sums,
                    );
                }
                let sums = [&*sums, up_sums];
                let groups = groups.clone();
                instructions.run(EpilogueJob {
                    epilogue,
                    product,
                    sums,
                    groups,
                    tokens,
                    output,
                    stride,
                });
            }
        })
    });
}

fn multiply(
    instructions: Instructions,
    rows: (&Part, Range<usize>),
    inputs: (&Inputs, Range<usize>),
    sums: &mut Sums,
) {
    match rows.0.layout.format {
        Format::F32 => instructions
            .run(FloatProducts::<{ Format::F32 as u8 }>(Products::new(rows, inputs, sums))),
        Format::F16 => instructions
            .run(FloatProducts::<{ Format::F16 as u8 }>(Products::new(rows, inputs, sums))),
        Format::BF16 => instructions
            .run(FloatProducts::<{ Format::BF16 as u8 }>(Products::new(rows, inputs, sums))),
        format => {
            with_packed!(format, P => instructions.run(Products::<P>::new(rows, inputs, sums)))
        }
    }
}

impl Kernel for EpilogueJob<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let EpilogueJob {
            epilogue,
            product,
            sums: [sums, up_sums],
            groups,
            tokens,
            output,
            stride,
        } = self;
        let mut biases = [[Lanes::default(); GROUPS]; 2];
        for (own, all) in biases.iter_mut().zip(product.biases) {
            if let Some(all) = all {
                own[..groups.len()].copy_from_slice(&all[groups.clone()]);
            }
        }
        for ((token, sums), up_sums) in tokens.zip(sums).zip(up_sums) {
            let start = token * stride + product.first_column + groups.start;
            // SAFETY: each column of a token belongs to one task.
            let outputs = unsafe { output.part(start..start + groups.len()) };
            for (group, output) in (0..GROUPS).zip(outputs) {
                let sum = simd.add(simd.load(&sums[group]), simd.load(&biases[0][group]));
                *output = simd.lanes(match *epilogue {
                    Epilogue::Store { .. } => sum,
                    Epilogue::Add => simd.add(sum, simd.load(output)),
                    Epilogue::Gate(gate) => gated(
                        simd,
                        gate,
                        sum,
                        simd.add(simd.load(&up_sums[group]), simd.load(&biases[1][group])),
                    ),
                    Epilogue::Activate { activation, .. } => activate(simd, activation, sum),
                    Epilogue::Multiply(activation) => {
                        simd.mul(activate(simd, activation, sum), simd.load(output))
                    }
                });
            }
        }
    }
}
