//! Holds a device to the reference, one operation at a time, on random numbers.

use fastrand::Rng;
use half::f16;
use strum::VariantArray;

use crate::formats::{BLOCK, Format, Layout, Rows, Stored, encode};
use crate::{Attention, Batch, Device, Error, Finish, Norm, PAGE_TOKENS, Reference, Run};

/// Activations are rounded to twelve bits before they meet Q8_0, and to eight for other quantised weights.
const ROUNDED_TO_SHORTS: f32 = 0.001;
const ROUNDED_TO_BYTES: f32 = 0.012;
/// Keys and values are kept in sixteen.
const ROUNDED_TO_HALVES: f32 = 0.002;
const UNROUNDED: f32 = 0.000_01;

pub struct Outcome {
    pub name: String,
    /// The root mean square of the differences, over that of the reference, in the row where it is highest.
    pub error: f32,
    pub tolerance: f32,
    /// Whether each token gave the very same result alone as in the batch.
    pub is_independent: bool,
}

type Table = Vec<Vec<f32>>;

/// Runs its tokens in steps of at most so many.
trait Case {
    fn run<D: Device>(&self, device: &mut D, step: usize) -> Result<Table, Error>;
}

struct LookUp(Stored);

struct Product {
    inputs: Stored,
    parts: Vec<Stored>,
    finish: &'static str,
}

struct Attending {
    shape: Attention,
    inputs: Stored,
    has_norms: bool,
    /// Of each sequence.
    lengths: [usize; 2],
}

impl Outcome {
    pub fn has_passed(&self) -> bool {
        self.error <= self.tolerance && self.is_independent
    }
}

pub fn check(device: &mut impl Device) -> Result<Vec<Outcome>, Error> {
    let (random, mut outcomes) = (&mut Rng::with_seed(1), Vec::new());
    for &format in Format::VARIANTS {
        let width = format.unit().0 * if format.is_quantised() { 3 } else { 100 };
        let table = LookUp(random_matrix(random, format, 13, width));
        outcomes.push(outcome(device, format!("{format} look-up"), UNROUNDED, table)?);
        for (finish, rows) in [("store", [72, 21]), ("add", [8, 3]), ("gate", [43, 43])] {
            // Files mix formats within what is one matrix here.
            let second = if finish == "add" { Format::F16 } else { format };
            let parts = [format, second]
                .into_iter()
                .zip(rows)
                .map(|(it, rows)| random_matrix(random, it, rows, width));
            let (parts, inputs) = (parts.collect(), random_matrix(random, Format::F32, 71, width));
            let tolerance = match format {
                Format::Q8_0 => ROUNDED_TO_SHORTS,
                _ if format.is_quantised() => ROUNDED_TO_BYTES,
                _ => UNROUNDED,
            };
            let tolerance = tolerance * if finish == "gate" { 3.0 } else { 1.0 };
            outcomes.push(outcome(
                device,
                format!("{format} product, {finish}"),
                tolerance,
                Product { inputs, parts, finish },
            )?);
        }
    }
    for (heads, kv_heads, head_size, has_norms) in
        [(9, 3, 64, false), (7, 1, 24, false), (4, 2, 128, true), (2, 2, 8, true)]
    {
        let frequencies = (0..head_size / 2)
            .map(|at| 1e4_f32.powf(-2.0 * at as f32 / head_size as f32))
            .collect();
        let (shape, lengths) =
            (Attention { layers: 2, heads, kv_heads, head_size, frequencies }, [21, 530]);
        let inputs = random_matrix(random, Format::F32, lengths.iter().sum(), shape.qkv_width());
        let name = format!("attention, {heads} heads of {head_size} on {kv_heads}");
        outcomes.push(outcome(
            device,
            name,
            ROUNDED_TO_HALVES,
            Attending { shape, inputs, has_norms, lengths },
        )?);
    }
    Ok(outcomes)
}

/// Quantised ones have every level and factor at random, up to the extremes.
pub fn random_matrix(random: &mut Rng, format: Format, rows: usize, width: usize) -> Stored {
    let layout = Layout { format, rows, width };
    let (scales, size) = match format {
        Format::F32 | Format::F16 | Format::BF16 => {
            return Stored(
                layout,
                encode(
                    format,
                    &Vec::from_iter((0..rows * width).map(|_| random.f32() * 4.0 - 2.0)),
                ),
            );
        }
        Format::Q8_0 => (0..2, 0.002),
        Format::Q4_0 | Format::Q5_0 => (0..2, 0.02),
        Format::Q4_1 | Format::Q5_1 => (0..4, 0.02),
        Format::Q4_K | Format::Q5_K => (0..4, 0.000_4),
        Format::Q6_K => (208..210, 0.000_1),
    };
    let mut bytes = vec![0; layout.bytes()];
    random.fill(&mut bytes);
    for unit in bytes.chunks_exact_mut(format.unit().1) {
        // As in real files, a floor takes off about half the range, so weights lie around zero.
        let half_range = if matches!(format, Format::Q5_1 | Format::Q5_K) { 16.0 } else { 8.0 };
        let sizes = [size, size * if format.unit().0 == BLOCK { -half_range } else { half_range }];
        for (scale, size) in unit[scales.clone()].as_chunks_mut().0.iter_mut().zip(sizes) {
            *scale = f16::from_f32(size * (0.5 + random.f32())).to_le_bytes();
        }
    }
    Stored(layout, bytes)
}

fn outcome(
    device: &mut impl Device,
    name: String,
    tolerance: f32,
    case: impl Case,
) -> Result<Outcome, Error> {
    let (expected, found) = (case.run(&mut Reference, usize::MAX)?, case.run(device, usize::MAX)?);
    let error = |(expected, found): (&Vec<f32>, &Vec<f32>)| {
        let differences: f32 = expected.iter().zip(found).map(|(a, b)| (a - b).powi(2)).sum();
        (differences / expected.iter().map(|it| it * it).sum::<f32>()).sqrt()
    };
    let is_whole = expected.iter().map(Vec::len).eq(found.iter().map(Vec::len));
    let error = expected.iter().zip(&found).map(|rows| error(rows).abs()).max_by(f32::total_cmp);
    let is_independent = case.run(device, 1)? == found && case.run(device, 7)? == found;
    Ok(Outcome {
        name,
        error: error.filter(|_| is_whole).unwrap_or(f32::INFINITY),
        tolerance,
        is_independent,
    })
}

/// The table's rows in steps, each as a buffer that `work` makes an output of.
fn in_steps<D: Device>(
    device: &mut D,
    table: &Stored,
    step: usize,
    mut work: impl FnMut(&mut D, &mut Batch, D::Buffer) -> Result<D::Buffer, Error>,
) -> Result<Table, Error> {
    let (Layout { rows, width, .. }, table, mut results) =
        (table.0, device.matrix(&[table])?, Vec::new());
    for tokens in Vec::from_iter(0..rows as u32).chunks(step) {
        let mut batch = Batch { tokens: tokens.into(), ..Batch::default() };
        let mut input = device.buffer(tokens.len(), width)?;
        device.embed(&table, &batch, &mut input);
        let mut output = work(device, &mut batch, input)?;
        results.extend(device.read(&mut output)?.into_iter().map(|row| row.to_vec()));
    }
    Ok(results)
}

fn norm<D: Device>(device: &mut D, width: usize, slope: f32) -> Result<Norm<D::Vector>, Error> {
    let weight = Vec::from_iter((0..width).map(|at| 1.0 + slope * at as f32 / width as f32));
    Ok(Norm { weight: device.vector(&weight)?, epsilon: 0.01 })
}

impl Case for LookUp {
    fn run<D: Device>(&self, device: &mut D, step: usize) -> Result<Table, Error> {
        in_steps(device, &self.0, step, |device, batch, mut rows| {
            batch.outputs =
                (0..batch.tokens.len()).filter(|&row| batch.tokens[row] % 3 > 0).collect();
            device.keep_outputs(&mut rows, batch);
            Ok(rows)
        })
    }
}

impl Case for Product {
    fn run<D: Device>(&self, device: &mut D, step: usize) -> Result<Table, Error> {
        let matrix =
            device.matrix(&Vec::from_iter(self.parts.iter().map(|part| part as &dyn Rows)))?;
        let rows: usize = self.parts.iter().map(|part| part.0.rows).sum();
        let (normalising, bias) =
            (norm(device, self.inputs.0.width, 0.5)?, norm(device, rows, -2.0)?.weight);
        in_steps(device, &self.inputs, step, |device, batch, input| {
            let mut output = device
                .buffer(batch.tokens.len(), if self.finish == "gate" { rows / 2 } else { rows })?;
            let finish = if self.finish == "gate" {
                Finish::Gate
            } else {
                Finish::Store { bias: Some(&bias) }
            };
            device.multiply(&input, Some(&normalising), &matrix, finish, &mut output);
            if self.finish == "add" {
                device.multiply(&input, None, &matrix, Finish::Add, &mut output);
            }
            Ok(output)
        })
    }
}

impl Case for Attending {
    fn run<D: Device>(&self, device: &mut D, step: usize) -> Result<Table, Error> {
        let size = self.shape.head_size;
        let norms = [norm(device, size, 0.5)?, norm(device, size, -0.5)?];
        // Each sequence has every other page, from the last to the first.
        let pages = self.lengths[1].div_ceil(PAGE_TOKENS) as u32;
        let mut cache = device.cache(&self.shape, 2 * pages as usize)?;
        in_steps(device, &self.inputs, step, |device, batch, mut qkv| {
            let (first, mut start) = (batch.tokens[0] as usize, 0);
            for (sequence, length) in (0..).zip(self.lengths) {
                let rows = first.max(start)..(first + batch.tokens.len()).min(start + length);
                let pages = (0..pages).rev().map(|page| 2 * page + sequence).collect();
                batch.runs.extend((!rows.is_empty()).then(|| Run {
                    tokens: rows.len(),
                    position: rows.start - start,
                    pages,
                }));
                start += length;
            }
            let mut output = device.buffer(batch.tokens.len(), self.shape.heads * size)?;
            device.attend(
                &mut qkv,
                self.has_norms.then_some(&norms),
                (&mut cache, 1),
                batch,
                &mut output,
            );
            Ok(output)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cpu;
    use crate::cpu::Instructions;
    use crate::formats::decode;

    #[test]
    fn every_kernel_agrees_with_the_reference_and_ignores_the_rest_of_its_batch() {
        for (instructions, threads) in [(Instructions::best(), 3), (Instructions::PORTABLE, 1)] {
            for it in check(&mut Cpu::new(instructions, threads).unwrap()).unwrap() {
                let (name, error, is_independent) = (&it.name, it.error, it.is_independent);
                assert!(it.has_passed(), "{instructions:?} {name}: {error}, {is_independent}");
            }
        }
    }

    #[test]
    fn the_largest_levels_overflow_no_sum() {
        for &format in Format::VARIANTS.iter().filter(|format| format.is_quantised()) {
            for (byte, activation) in
                [(0xff, 1.0), (0xff, -1.0), (0x00, 1.0), (0x80, -1.0), (0x7f, 1.0)]
            {
                let Stored(layout, mut bytes) =
                    random_matrix(&mut Rng::with_seed(1), format, 8, 256);
                let levels = match format {
                    Format::Q6_K => 0..192,
                    Format::Q4_K | Format::Q5_K => 16..format.unit().1,
                    Format::Q4_1 | Format::Q5_1 => 4..format.unit().1,
                    _ => 2..format.unit().1,
                };
                bytes.chunks_mut(format.unit().1).for_each(|unit| unit[levels.clone()].fill(byte));
                let inputs = Stored(
                    Layout { format: Format::F32, rows: 1, width: 256 },
                    encode(Format::F32, &[activation; 256]),
                );
                let case = Product { inputs, parts: vec![Stored(layout, bytes)], finish: "add" };
                let it = outcome(
                    &mut Cpu::new(Instructions::best(), 1).unwrap(),
                    String::new(),
                    0.01,
                    case,
                )
                .unwrap();
                assert!(it.has_passed(), "{format} {byte}: {}", it.error);
            }
        }
    }

    #[test]
    fn quantising_is_off_by_at_most_its_step() {
        let mut random = Rng::with_seed(2);
        let values = Vec::from_iter(
            (0..8 * BLOCK).map(|at| if at < BLOCK { 0.0 } else { random.f32() * 2.0 - 1.0 }),
        );
        for (format, most) in [(Format::Q8_0, 0.57 / 127.0), (Format::Q4_0, 1.0 / 8.0)] {
            let decoded = decode(format, &encode(format, &values));
            assert!(
                decoded.len() == values.len()
                    && values.iter().zip(decoded).all(|(a, b)| (a - b).abs() <= most)
            );
        }
    }
}
