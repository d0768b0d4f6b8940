//! The gated delta net, one token at a time, with a whole copy of the state after each draft.

use std::collections::HashMap;

use super::rows::{activate, add_scaled, dot, gated, normalised};
use super::{Row, Table};
use crate::{Activation, Batch, DeltaRule, Gate, Recurrence, StateCopy};

pub struct States {
    shape: Recurrence,
    /// By slot and layer: the state before the last run's drafts, and after each of them.
    states: HashMap<(u32, usize), Vec<State>>,
}

#[derive(Clone)]
struct State {
    /// The convolution's inputs, from the oldest on.
    inputs: Table,
    /// For each value head, a row for each value of a key.
    matrices: Vec<Table>,
}

impl States {
    pub(super) fn new(shape: &Recurrence) -> States {
        States { shape: shape.clone(), states: HashMap::new() }
    }

    pub(super) fn copy(&mut self, StateCopy { from, to }: StateCopy) {
        for layer in 0..self.shape.layers {
            let copy = self.states.get(&(from, layer)).cloned();
            self.states.insert((to, layer), copy.unwrap_or_default());
        }
    }

    pub(super) fn recur(
        &mut self,
        input: &Table,
        rule: &DeltaRule<Row>,
        layer: usize,
        batch: &Batch,
    ) -> Table {
        let mut rows = input.iter();
        let mut output = Vec::new();
        for run in &batch.runs {
            let kept = self.states.entry((run.state.slot, layer)).or_default();
            let mut state = match run.position {
                0 => State::zeros(&self.shape),
                _ => kept[run.state.accepted].clone(),
            };
            kept.clear();
            for (number, row) in rows.by_ref().take(run.tokens).enumerate() {
                output.push(state.advance(&self.shape, rule, row));
                kept.extend((number + 1 + run.state.drafts >= run.tokens).then(|| state.clone()));
            }
        }
        output
    }
}

impl State {
    fn zeros(shape: &Recurrence) -> State {
        State {
            inputs: vec![vec![0.0; shape.channels()]; shape.taps],
            matrices: vec![vec![vec![0.0; shape.value_size]; shape.key_size]; shape.value_heads],
        }
    }

    fn advance(&mut self, shape: &Recurrence, rule: &DeltaRule<Row>, row: &[f32]) -> Row {
        let (channels, rest) = row.split_at(shape.channels());
        let (gates, rest) = rest.split_at(shape.output_width());
        let (b, a) = rest.split_at(shape.value_heads);
        self.inputs.remove(0);
        self.inputs.push(channels.into());
        let convolved = |channel: usize| {
            let taps = self.inputs.iter().zip(rule.convolution.chunks(channels.len()));
            let sum = taps.map(|(input, weights)| input[channel] * weights[channel]).sum();
            activate(Activation::Silu, sum)
        };
        let mixed = (0..channels.len()).map(convolved).collect::<Row>();
        let (queries_and_keys, values) = mixed.split_at(2 * shape.key_heads * shape.key_size);
        let unit = |head: usize| {
            let head = &queries_and_keys[head * shape.key_size..][..shape.key_size];
            head.iter().map(|value| value / (dot(head, head) + 1e-6).sqrt()).collect::<Row>()
        };

        let mut output = Vec::new();
        let heads = values.chunks(shape.value_size).zip(gates.chunks(shape.value_size));
        for (head, (matrix, (value, gates))) in self.matrices.iter_mut().zip(heads).enumerate() {
            let query = unit(shape.key_head(head));
            let key = unit(shape.key_heads + shape.key_head(head));
            let softplus = f64::from(a[head] + rule.decay_bias[head]).exp().ln_1p() as f32;
            for entry in matrix.iter_mut().flatten() {
                *entry *= (rule.decay_rate[head] * softplus).exp();
            }
            let mut error = value.to_vec();
            for (row, key) in matrix.iter().zip(&key) {
                add_scaled(row, -key, &mut error);
            }
            let mut read = vec![0.0; shape.value_size];
            for ((row, key), query) in matrix.iter_mut().zip(key).zip(query) {
                add_scaled(&error, key * activate(Activation::Sigmoid, b[head]), row);
                add_scaled(row, query / (shape.key_size as f32).sqrt(), &mut read);
            }
            output.extend(gated(Gate::SILU, gates, &normalised(&read, Some(&rule.norm))));
        }
        output
    }
}
