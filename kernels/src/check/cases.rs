//! The operations that are checked, each written once for any device.

use std::ops::Range;

use fastrand::Rng;

use super::random_matrix;
use crate::formats::{Format, Layout, Rows, Stored};
use crate::{Attention, Batch, Device, Epilogue, Error, Norm, PAGE_TOKENS, Run};

pub type Table = Vec<Vec<f32>>;

pub(super) trait Case {
    /// Takes its tokens in steps of these sizes, over and over.
    fn run<D: Device>(&self, device: &mut D, steps: &[usize]) -> Result<Table, Error>;
}

pub(super) struct LookUp(pub Stored);

pub(super) struct Product {
    pub inputs: Stored,
    pub parts: Vec<Stored>,
    pub epilogue: EpilogueKind,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum EpilogueKind {
    Store,
    Add,
    Gate,
}

pub(super) struct Attending {
    shape: Attention,
    inputs: Stored,
    has_norms: bool,
    /// The length of each sequence.
    lengths: [usize; 2],
}

impl EpilogueKind {
    /// A gate multiplies two errors, and bends one of them.
    pub fn widen(self, tolerance: f32) -> f32 {
        tolerance * if self == EpilogueKind::Gate { 3.0 } else { 1.0 }
    }
}

impl Product {
    pub fn new(
        random: &mut Rng,
        formats: [Format; 2],
        rows: [usize; 2],
        width: usize,
        tokens: usize,
        epilogue: EpilogueKind,
    ) -> Product {
        let parts = formats
            .into_iter()
            .zip(rows)
            .map(|(format, rows)| random_matrix(random, format, rows, width))
            .collect();
        Product { parts, inputs: inputs(random, tokens, width), epilogue }
    }
}

impl Attending {
    pub fn new(
        random: &mut Rng,
        [heads, kv_heads, head_size]: [usize; 3],
        has_norms: bool,
        lengths: [usize; 2],
    ) -> Attending {
        let frequencies = (0..head_size / 2)
            .map(|at| 1e4_f32.powf(-2.0 * at as f32 / head_size as f32))
            .collect();
        let shape = Attention { layers: 2, heads, kv_heads, head_size, frequencies };
        Attending {
            inputs: inputs(random, lengths.iter().sum(), shape.qkv_width()),
            shape,
            has_norms,
            lengths,
        }
    }

    pub fn name(&self) -> String {
        let Attention { heads, kv_heads, head_size, .. } = self.shape;
        format!("attention, {heads} heads of {head_size} on {kv_heads}")
    }
}

/// Inputs reach a device as a table, and every device keeps one in F16 exactly.
fn inputs(random: &mut Rng, tokens: usize, width: usize) -> Stored {
    random_matrix(random, Format::F16, tokens, width)
}

/// Looks up the table's rows in steps. `work` makes each step's output of them, or leaves it in their place.
fn in_steps<D: Device>(
    device: &mut D,
    (table, steps): (&Stored, &[usize]),
    complete: impl Fn(&mut Batch, Range<usize>),
    mut output: Option<D::Buffer>,
    mut work: impl FnMut(&mut D, &Batch, &mut D::Buffer, Option<&mut D::Buffer>),
) -> Result<Table, Error> {
    let Layout { rows, width, .. } = table.0;
    let table = device.matrix(&[table])?;
    let mut input = device.buffer(rows, width)?;
    let mut results = Vec::new();
    let mut first = 0;
    for step in steps.iter().cycle() {
        let count @ 1.. = (rows - first).min(*step) else { break };
        let tokens = (first as u32..).take(count).collect();
        let mut batch = Batch { tokens, outputs: (0..count).collect(), ..Batch::default() };
        complete(&mut batch, first..first + count);
        device.embed(&table, &batch, &mut input);
        work(device, &batch, &mut input, output.as_mut());
        results.extend(
            device.read(output.as_mut().unwrap_or(&mut input))?.into_iter().map(|row| row.to_vec()),
        );
        first += count;
    }
    Ok(results)
}

fn norm<D: Device>(device: &mut D, width: usize, slope: f32) -> Result<Norm<D::Vector>, Error> {
    let weight = (0..width).map(|at| 1.0 + slope * at as f32 / width as f32).collect::<Vec<_>>();
    Ok(Norm { weight: device.vector(&weight)?, epsilon: 0.01 })
}

impl Case for LookUp {
    fn run<D: Device>(&self, device: &mut D, steps: &[usize]) -> Result<Table, Error> {
        let complete = |batch: &mut Batch, rows: Range<usize>| {
            batch.outputs.retain(|row| !(rows.start + row).is_multiple_of(3))
        };
        in_steps(device, (&self.0, steps), complete, None, |device, batch, rows, _| {
            device.keep_outputs(rows, batch)
        })
    }
}

impl Case for Product {
    fn run<D: Device>(&self, device: &mut D, steps: &[usize]) -> Result<Table, Error> {
        let matrix =
            device.matrix(&self.parts.iter().map(|part| part as &dyn Rows).collect::<Vec<_>>())?;
        let rows = self.parts.iter().map(|part| part.0.rows).sum();
        let is_gate = self.epilogue == EpilogueKind::Gate;
        let normalising = norm(device, self.inputs.0.width, 0.5)?;
        let bias = norm(device, rows, -2.0)?.weight;
        let output = device.buffer(self.inputs.0.rows, if is_gate { rows / 2 } else { rows })?;
        in_steps(
            device,
            (&self.inputs, steps),
            |_, _| {},
            Some(output),
            |device, _, input, output| {
                let Some(output) = output else { return };
                let epilogue =
                    if is_gate { Epilogue::Gate } else { Epilogue::Store { bias: Some(&bias) } };
                device.matmul(input, Some(&normalising), &matrix, epilogue, output);
                if self.epilogue == EpilogueKind::Add {
                    device.matmul(input, None, &matrix, Epilogue::Add, output);
                }
            },
        )
    }
}

impl Case for Attending {
    fn run<D: Device>(&self, device: &mut D, steps: &[usize]) -> Result<Table, Error> {
        let size = self.shape.head_size;
        let norms = [norm(device, size, 0.5)?, norm(device, size, -0.5)?];
        // Each sequence has every other page, from the last to the first.
        let pages = self.lengths[1].div_ceil(PAGE_TOKENS) as u32;
        let mut cache = device.cache(&self.shape, 2 * pages as usize)?;
        let complete = |batch: &mut Batch, step: Range<usize>| {
            for ((sequence, start), length) in (0..).zip([0, self.lengths[0]]).zip(self.lengths) {
                let rows = step.start.max(start)..step.end.min(start + length);
                let pages = (0..pages).rev().map(|page| 2 * page + sequence).collect();
                batch.runs.extend((!rows.is_empty()).then(|| Run {
                    tokens: rows.len(),
                    position: rows.start - start,
                    pages,
                }));
            }
        };
        let output = device.buffer(self.inputs.0.rows, self.shape.heads * size)?;
        in_steps(
            device,
            (&self.inputs, steps),
            complete,
            Some(output),
            |device, batch, qkv, output| {
                let Some(output) = output else { return };
                device.attend(
                    qkv,
                    self.has_norms.then_some(&norms),
                    (&mut cache, 1),
                    batch,
                    output,
                );
            },
        )
    }
}
