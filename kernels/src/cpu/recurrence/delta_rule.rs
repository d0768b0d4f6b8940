//! The delta rule on one value head of one run, and the norm and gate of its output.
//!
//! A matrix's columns do not depend on each other. It is kept in strips of 32, so that one strip stays
//! in the core's first cache while every token passes over it.

use super::RunJob;
use crate::cpu::activation::gated;
use crate::cpu::buffer::Buffer;
use crate::cpu::memory::DisjointSlices;
use crate::cpu::rows::normalise;
use crate::cpu::simd::{Kernel, LANES, Lanes, Simd};
use crate::{Gate, Recurrence};

/// The vectors in a row of a strip.
const STRIP: usize = 4;

type StripRow = [Lanes; STRIP];

pub(super) struct ApplyRule<'a> {
    pub job: &'a RunJob<'a>,
    pub head: usize,
    pub mixed: &'a Buffer,
    pub output: &'a DisjointSlices<'a, Lanes>,
    pub stride: usize,
}

/// What one token does to a head, in every strip.
struct Token<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [StripRow],
    query_dot_key: f32,
    decay: f32,
    beta: f32,
}

impl Kernel for ApplyRule<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let job = self.job;
        let Recurrence { key_size, value_size, .. } = *job.shape;
        // SAFETY: a value head of a run has one task.
        let matrix = unsafe { job.matrix(self.head) };
        if job.is_new {
            matrix.fill(Lanes::default());
        }
        let tokens = self.tokens(simd);
        let certain = tokens.len() - job.state.drafts;
        let mut scratch = Vec::new();
        for (number, mut strip) in matrix.as_chunks_mut().0.chunks_exact_mut(key_size).enumerate() {
            for (position, token) in tokens.iter().enumerate() {
                if position == certain {
                    scratch = strip.to_vec();
                    strip = &mut [];
                }
                let rows = if position < certain { &mut *strip } else { &mut scratch[..] };
                let read = token.apply(simd, rows, number, position == 0);
                if let Some(own) = position.checked_sub(job.state.accepted) {
                    self.output_of(job.rows.start + own).as_chunks_mut().0[number] = read;
                }
            }
        }

        let first_gate = (job.shape.channels() + self.head * value_size) / LANES;
        for row in job.rows.clone() {
            let output = self.output_of(row);
            normalise(simd, output, value_size, &job.rule.norm);
            for (lanes, gate) in output.iter_mut().zip(&job.input.row(row)[first_gate..]) {
                *lanes = simd.lanes(gated(simd, Gate::SILU, simd.load(gate), simd.load(lanes)));
            }
        }
    }
}

impl<'a> ApplyRule<'a> {
    /// The accepted drafts, and then the run's tokens. It also keeps the gates of the run's own drafts.
    #[inline(always)]
    fn tokens<S: Simd>(&self, simd: S) -> Vec<Token<'a>> {
        let ApplyRule { job, head, mixed, .. } = *self;
        let Recurrence { key_heads, value_heads, .. } = *job.shape;
        // SAFETY: a value head of a run has one task.
        let draft_gates = unsafe { job.draft_gates(head) };
        let first_gate = job.shape.input_width() - 2 * value_heads + head;
        let mut gates = draft_gates[..job.state.accepted].to_vec();
        for row in job.rows.clone() {
            let row = job.input.row(row).as_flattened();
            gates.push([row[first_gate], row[first_gate + value_heads]]);
        }
        draft_gates[..job.state.drafts].copy_from_slice(&gates[gates.len() - job.state.drafts..]);

        let key_head = job.shape.key_head(head);
        let mut tokens = Vec::with_capacity(gates.len());
        for (position, [b, a]) in gates.into_iter().enumerate() {
            let row = mixed.row(job.first_mixed + position);
            let query = &row[job.channels(key_head)];
            let key = &row[job.channels(key_heads + key_head)];
            let mut products = simd.splat(0.0);
            for (query, key) in query.iter().zip(key) {
                products = simd.mul_add(simd.load(query), simd.load(key), products);
            }
            let a = a + job.rule.decay_bias.value(head);
            let softplus = a.max(0.0) + (-a.abs()).exp().ln_1p();
            tokens.push(Token {
                query: query.as_flattened(),
                key: key.as_flattened(),
                value: row[job.channels(2 * key_heads + head)].as_chunks().0,
                query_dot_key: simd.sum(products),
                decay: (job.rule.decay_rate.value(head) * softplus).exp(),
                beta: (1.0 + (-b).exp()).recip(),
            });
        }
        tokens
    }

    #[inline(always)]
    fn output_of(&self, row: usize) -> &'a mut [Lanes] {
        let length = self.job.shape.value_size / LANES;
        let start = row * self.stride + self.head * length;
        // SAFETY: these columns belong to the head, and the row to the run. One part is in use at a time.
        unsafe { self.output.part(start..start + length) }
    }
}

impl Token<'_> {
    /// Updates a strip, and gives what the query reads from it. The new state is `decay * S + key * update`,
    /// so one pass over the old one serves both the key and the query.
    #[inline(always)]
    fn apply<S: Simd>(
        &self,
        simd: S,
        rows: &mut [StripRow],
        strip: usize,
        is_cold: bool,
    ) -> StripRow {
        let mut by_key = [simd.splat(0.0); STRIP];
        let mut by_query = [simd.splat(0.0); STRIP];
        for ((row, &key), &query) in rows.iter().zip(self.key).zip(self.query) {
            for at in 0..STRIP {
                let entry = simd.load(&row[at]);
                by_key[at] = simd.mul_add(entry, simd.splat(key), by_key[at]);
                by_query[at] = simd.mul_add(entry, simd.splat(query), by_query[at]);
            }
        }
        let decay = simd.splat(self.decay);
        let mut update = by_key;
        let mut read = StripRow::default();
        for at in 0..STRIP {
            let error = simd.sub(simd.load(&self.value[strip][at]), simd.mul(by_key[at], decay));
            update[at] = simd.mul(error, simd.splat(self.beta));
            let old = simd.mul(by_query[at], decay);
            read[at] = simd.lanes(simd.mul_add(update[at], simd.splat(self.query_dot_key), old));
        }
        let strip_bytes = size_of_val(rows);
        for (row, &key) in rows.iter_mut().zip(self.key) {
            if is_cold {
                // The next strip comes from memory while this one is written in the cache.
                let next = row.as_ptr().cast::<u8>().wrapping_add(strip_bytes);
                simd.prefetch(next);
                simd.prefetch(next.wrapping_add(64));
            }
            for at in 0..STRIP {
                let kept = simd.mul(simd.load(&row[at]), decay);
                row[at] = simd.lanes(simd.mul_add(update[at], simd.splat(key), kept));
            }
        }
        read
    }
}
