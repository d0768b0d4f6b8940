//! Holds a whole model on a device to the same on the reference. It shows what no kernel does by itself:
//! that each waits for the one before it, and that a graph replayed for other tokens is still right.

use tacho_kernels::check::Outcome;
use tacho_kernels::{Batch, Device, Output, Reference, Run};

use crate::checkpoint::Tensors;
use crate::error::Result;
use crate::model::{Capacity, Formats, Model};

const TOLERANCE: f32 = 0.02;
const PAGES_EACH: u32 = 5;

/// How many tokens each of three sequences has in each step.
const STEPS: [[usize; 3]; 7] =
    [[45, 20, 3], [1, 1, 1], [1, 1, 2], [1, 1, 1], [1, 0, 0], [0, 1, 0], [1, 0, 0]];

pub(crate) fn self_test(device: &mut impl Device) -> Result<Outcome> {
    let tensors = Tensors::for_self_tests();
    let expected = logits(&mut Reference, &tensors)?;
    let found = logits(device, &tensors)?;
    Ok(Outcome::comparing("a whole model".into(), TOLERANCE, &expected, &found))
}

fn logits(device: &mut impl Device, tensors: &Tensors) -> Result<Vec<Vec<f32>>> {
    let capacity = Capacity {
        pages: 3 * PAGES_EACH as usize,
        step_tokens: STEPS[0].iter().sum(),
        outputs: 4,
        ..Capacity::default()
    };
    let mut model = Model::load(device, tensors, Formats { outer: None, inner: None }, capacity)?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut positions = [0; 3];
    let mut all = Vec::new();
    for step in STEPS {
        let mut batch = Batch::default();
        for ((first_page, position), tokens) in (0..)
            .step_by(PAGES_EACH as usize)
            .zip(&mut positions)
            .zip(step)
            .filter(|&(_, count)| count > 0)
        {
            batch.tokens.extend((0..tokens).map(|_| random.u32(..tensors.shape.vocabulary as u32)));
            batch.outputs.extend(
                batch.tokens.len() - if *position == 0 { 1 } else { tokens }..batch.tokens.len(),
            );
            batch.runs.push(Run {
                tokens,
                position: *position,
                pages: (first_page..first_page + PAGES_EACH).collect(),
                ..Run::default()
            });
            *position += tokens;
        }
        all.extend(
            model
                .step(device, &batch)?
                .into_iter()
                .filter_map(Output::logits)
                .map(|row| row.to_vec()),
        );
    }
    Ok(all)
}
