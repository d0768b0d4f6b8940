//! The causal convolution of one head of one run, with SiLU, and the scaling of queries and keys.

use super::RunJob;
use crate::cpu::activation::activate;
use crate::cpu::memory::DisjointSlices;
use crate::cpu::simd::{Kernel, LANES, Lanes, Simd};
use crate::{Activation, Recurrence};

/// Added to a head's squared length before it is divided by its length.
const EPSILON: f32 = 1e-6;

pub(super) struct Convolve<'a> {
    pub job: &'a RunJob<'a>,
    pub head: usize,
    pub mixed: &'a DisjointSlices<'a, Lanes>,
    pub stride: usize,
}

impl Kernel for Convolve<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Convolve { job, head, mixed, stride } = self;
        let Recurrence { taps, key_heads, key_size, .. } = *job.shape;
        let channels = job.channels(head);
        let length = channels.len();
        // SAFETY: a head of a run has one task.
        let kept = unsafe { job.kept_inputs(head) };
        if job.is_new {
            kept.fill(Lanes::default());
        }
        // The inputs are numbered as one list: those kept from earlier runs, and then this run's.
        let earlier = taps - 1 + job.state.accepted;
        let tokens = job.state.accepted + job.rows.len();
        for token in 0..tokens {
            let start = (job.first_mixed + token) * stride + channels.start;
            // SAFETY: these columns belong to the head, and these rows to the run.
            let output = unsafe { mixed.part(start..start + length) };
            output.fill(Lanes::default());
            for tap in 0..taps {
                let input = match (token + tap).checked_sub(earlier) {
                    None => &kept[(token + tap) * length..][..length],
                    Some(own) => &job.input.row(job.rows.start + own)[channels.clone()],
                };
                let weights =
                    &job.rule.convolution.0[tap * job.shape.channels() / LANES..][channels.clone()];
                for ((sum, input), weight) in output.iter_mut().zip(input).zip(weights) {
                    *sum = simd.lanes(simd.mul_add(
                        simd.load(input),
                        simd.load(weight),
                        simd.load(sum),
                    ));
                }
            }
            let mut squares = simd.splat(0.0);
            for lanes in &mut *output {
                let activated = activate(simd, Activation::Silu, simd.load(lanes));
                squares = simd.mul_add(activated, activated, squares);
                *lanes = simd.lanes(activated);
            }
            if head < 2 * key_heads {
                let size = if head < key_heads { key_size as f32 } else { 1.0 };
                let scale = simd.splat(((simd.sum(squares) + EPSILON) * size).sqrt().recip());
                for lanes in output {
                    *lanes = simd.lanes(simd.mul(simd.load(lanes), scale));
                }
            }
        }

        for (place, number) in (tokens - job.state.drafts..taps - 1 + tokens).enumerate() {
            match number.checked_sub(earlier) {
                None => kept.copy_within(number * length..(number + 1) * length, place * length),
                Some(own) => kept[place * length..][..length]
                    .copy_from_slice(&job.input.row(job.rows.start + own)[channels.clone()]),
            }
        }
    }
}
