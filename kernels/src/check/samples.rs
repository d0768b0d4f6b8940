//! Holds the tokens that a device draws to the reference's.

use fastrand::Rng;

use super::Outcome;
use crate::formats::{Format, Layout, Stored, decode, encode};
use crate::{Batch, Device, Error, Output, Reference, SamplingParams};

/// A draw that moving its settings by this much would change is left out, since rounding could.
const MARGIN: f32 = 0.000_03;
const ROUNDS: usize = 2;

pub(super) fn check(device: &mut impl Device, random: &mut Rng) -> Result<Vec<Outcome>, Error> {
    [37, 9_001].into_iter().map(|width| among(device, random, width)).collect()
}

fn among(device: &mut impl Device, random: &mut Rng, width: usize) -> Result<Outcome, Error> {
    // The logits are coarse, so that many are equal. The last row leaves nothing to draw.
    let mut values = (0..4 * width)
        .map(|_| (random.f32().powi(12) * 64.0).round() / 8.0 - 3.0)
        .collect::<Vec<_>>();
    for logit in values[width..2 * width].iter_mut().step_by(5) {
        *logit = f32::NAN;
    }
    values[3 * width..].fill(f32::NEG_INFINITY);
    let table =
        Stored(Layout { format: Format::F16, rows: 4, width }, encode(Format::F16, &values));
    let values = decode(Format::F16, &table.1);
    let row = |token: u32| &values[token as usize * width..][..width];

    let settings = [
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (0.7, 0, 0.9, 0.0),
        (1.5, 20, 1.0, 0.0),
        (1.0, 0, 1.0, 0.05),
        (0.8, 40, 0.93, 0.02),
        (2.0, 700, 0.55, 0.0),
        (1.0, 0, 0.0, 0.0),
    ];
    let mut batch = Batch::default();
    for (number, (temperature, top_k, top_p, min_p)) in
        settings.repeat(ROUNDS).into_iter().enumerate()
    {
        let token = number as u32 % 3;
        let plain = SamplingParams { temperature, top_k, top_p, min_p, ..SamplingParams::greedy() };
        let banned = Reference::sample(row(token), &SamplingParams::greedy())
            .filter(|_| number >= settings.len());
        let mut tries = (0..8).map(|_| SamplingParams {
            uniform: random.f64(),
            banned: banned.into_iter().collect(),
            ..plain.clone()
        });
        batch.samples.push(tries.find(|sample| is_firm(row(token), sample)));
        batch.tokens.push(token);
    }
    batch.samples.extend([None, batch.samples[0].clone(), batch.samples[1].clone()]);
    batch.tokens.extend([0, 3, 3]);
    batch.outputs = (0..batch.tokens.len()).collect();

    let table = device.matrix(&[&table])?;
    let mut logits = device.buffer(batch.tokens.len(), width)?;
    device.embed(&table, &batch, &mut logits);
    let is_wrong = |((output, sample), &token): ((Output, &Option<SamplingParams>), &u32)| match (
        output, sample,
    ) {
        (Output::Token(found), Some(sample)) => found != Reference::sample(row(token), sample),
        (Output::Logits(found), None) => {
            !found.iter().zip(row(token)).all(|(a, b)| a == b || (a.is_nan() && b.is_nan()))
        }
        _ => true,
    };
    let outputs = device.outputs(&mut logits, &batch)?;
    let right = outputs
        .into_iter()
        .zip(&batch.samples)
        .zip(&batch.tokens)
        .map(is_wrong)
        .filter(|is_wrong| !is_wrong)
        .count();
    let error = 1.0 - right as f32 / batch.tokens.len() as f32;
    Ok(Outcome {
        name: format!("sampling among {width}"),
        error,
        tolerance: 0.0,
        depends_on_batch: false,
    })
}

fn is_firm(logits: &[f32], sample: &SamplingParams) -> bool {
    let token = Reference::sample(logits, sample);
    [-MARGIN, MARGIN].into_iter().all(|by| {
        let top_p = if sample.top_p < 1.0 { sample.top_p + by } else { 1.0 };
        let moved = SamplingParams {
            uniform: sample.uniform + f64::from(by),
            top_p,
            min_p: sample.min_p * (1.0 - by),
            ..sample.clone()
        };
        Reference::sample(logits, &moved) == token
    })
}
