//! Mixture of experts. The tokens are sorted by expert, so that each expert's weights are read once.
//!
//! A token's experts are summed in rising order, so its result does not depend on the batch.

use std::ops::Range;

use super::buffer::{Buffer, Vector};
use super::inputs::{Inputs, Tiling};
use super::matmul::{Product, run_products};
use super::matrix::{Matrix, Part};
use super::memory::DisjointSlices;
use super::pool::Pool;
use super::rows::AddScaled;
use super::simd::{Instructions, LANES, Lanes};
use crate::{Epilogue, Experts, Norm};

/// A row for each pair of a token and one of its experts.
#[derive(Default)]
pub(super) struct Workspace {
    inner: Buffer,
    outputs: Buffer,
}

/// The pairs, sorted by expert.
struct Assignment {
    /// Each expert's pairs.
    groups: Vec<Range<usize>>,
    /// Each pair's token.
    tokens: Vec<usize>,
    /// Token by token: its pairs, with their weights.
    choices: Vec<(usize, f32)>,
}

impl Workspace {
    pub fn run(
        &mut self,
        (instructions, pool, inputs): (Instructions, &mut Pool, &mut Inputs),
        (input, norm): (&Buffer, Option<&Norm<Vector>>),
        router_logits: &Buffer,
        experts: &Experts<Matrix, Vector>,
        output: &mut Buffer,
    ) {
        let ([gate, up], [down]) = (&experts.gate_and_up.0[..], &experts.down.0[..]) else {
            panic!("experts have gates, ups and downs");
        };
        let count = experts.routing.experts;
        assert_eq!((router_logits.rows, router_logits.width), (input.rows, count));
        assert_eq!(
            (gate.layout.rows, down.layout.rows),
            (count * down.layout.width, count * output.width)
        );
        assert!(down.layout.width.is_multiple_of(LANES) && output.width.is_multiple_of(LANES));
        let assignment = Assignment::new(router_logits, experts);
        let Assignment { groups, tokens, choices } = &assignment;
        let biases = [0, 1, 2].map(|which| experts.biases.as_ref().map(|all| &all[which]));

        let tiling = Tiling { input, norm, groups, rows: Some(tokens) };
        inputs.prepare(
            (instructions, pool),
            &tiling,
            [gate.layout.format, up.layout.format].into_iter(),
        );
        self.inner.set_shape(tokens.len(), down.layout.width);
        let products = assignment.products(gate, Some(up), [biases[0], biases[1]]);
        let epilogue = Epilogue::Gate(experts.gate);
        run_products((instructions, pool), inputs, &products, &epilogue, &mut self.inner);

        let tiling = Tiling { input: &self.inner, norm: None, groups, rows: None };
        inputs.prepare((instructions, pool), &tiling, [down.layout.format].into_iter());
        self.outputs.set_shape(tokens.len(), output.width);
        let products = assignment.products(down, None, [biases[2], None]);
        let epilogue = Epilogue::Store { bias: None };
        run_products((instructions, pool), inputs, &products, &epilogue, &mut self.outputs);

        let stride = output.stride;
        let used = experts.routing.used;
        let rows = DisjointSlices::new(&mut output.lanes);
        pool.run(input.rows, |token| {
            // SAFETY: each row has one task.
            let output = unsafe { rows.part(token * stride..(token + 1) * stride) };
            output.fill(Lanes::default());
            for &(pair, scale) in &choices[token * used..][..used] {
                instructions.run(AddScaled { input: self.outputs.row(pair), scale, output });
            }
        });
    }
}

impl Assignment {
    fn new(router_logits: &Buffer, experts: &Experts<Matrix, Vector>) -> Assignment {
        let routing = experts.routing;
        let logits = |token| &router_logits.row(token).as_flattened()[..routing.experts];
        let mut choices = (0..router_logits.rows)
            .flat_map(|token| routing.choose(logits(token)))
            .collect::<Vec<_>>();
        let mut counts = vec![0; routing.experts];
        for &(expert, _) in &choices {
            counts[expert] += 1;
        }
        let mut groups = Vec::new();
        let mut start = 0;
        for count in counts {
            groups.push(start..start);
            start += count;
        }
        let mut tokens = vec![0; choices.len()];
        for (number, choice) in choices.iter_mut().enumerate() {
            let (expert, weight) = *choice;
            let pair = groups[expert].end;
            groups[expert].end += 1;
            tokens[pair] = number / routing.used;
            *choice = (pair, weight * experts.scales.as_ref().map_or(1.0, |all| all.value(expert)));
        }
        Assignment { groups, tokens, choices }
    }

    fn products<'a>(
        &self,
        part: &'a Part,
        up: Option<&'a Part>,
        biases: [Option<&'a Vector>; 2],
    ) -> Vec<Product<'a>> {
        let each = part.groups / self.groups.len();
        let product = |(expert, pairs): (usize, &Range<usize>)| Product {
            part,
            up,
            groups: expert * each..(expert + 1) * each,
            tokens: pairs.clone(),
            first_column: 0,
            biases: biases.map(|bias| bias.map(|bias| &bias.0[expert * each..])),
        };
        self.groups.iter().enumerate().filter(|(_, pairs)| !pairs.is_empty()).map(product).collect()
    }
}
