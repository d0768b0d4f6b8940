//! Every operation in its plainest form, in 32-bit floats throughout.

use std::collections::HashMap;

use crate::formats::Rows;
use crate::{Attention, Batch, Device, Epilogue, Error, Norm, PAGE_TOKENS, SamplingParams};

pub struct Reference;

pub struct Cache {
    attention: Attention,
    /// A token's keys and then its values, by layer, page and place in the page.
    tokens: HashMap<(usize, u32, usize), Vec<f32>>,
}

impl Device for Reference {
    type Matrix = Vec<Vec<f32>>;
    type Vector = Vec<f32>;
    type Buffer = Vec<Vec<f32>>;
    type Cache = Cache;

    fn name(&self) -> String {
        "the reference".into()
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn matrix(&mut self, parts: &[&dyn Rows]) -> Result<Self::Matrix, Error> {
        let rows =
            parts.iter().flat_map(|part| (0..part.layout().rows).map(|at| part.floats(at..at + 1)));
        Ok(rows.collect::<Result<_, _>>()?)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, Error> {
        Ok(values.into())
    }

    fn buffer(&mut self, _: usize, _: usize) -> Result<Self::Buffer, Error> {
        Ok(Vec::new())
    }

    fn cache(&mut self, attention: &Attention, _: usize) -> Result<Cache, Error> {
        Ok(Cache { attention: attention.clone(), tokens: HashMap::new() })
    }

    fn embed(&mut self, table: &Self::Matrix, batch: &Batch, output: &mut Self::Buffer) {
        *output = batch.tokens.iter().map(|&token| table[token as usize].clone()).collect();
    }

    fn matmul(
        &mut self,
        input: &Self::Buffer,
        norm: Option<&Norm<Self::Vector>>,
        matrix: &Self::Matrix,
        epilogue: Epilogue<'_, Self::Vector>,
        output: &mut Self::Buffer,
    ) {
        output.resize(input.len(), Vec::new());
        for (mut row, output) in input.iter().cloned().zip(output) {
            if let Some(norm) = norm {
                normalise(&mut row, norm);
            }
            let products = matrix.iter().map(|weights| dot(weights, &row)).collect::<Vec<_>>();
            let plus = |more: &[f32]| products.iter().zip(more).map(|(a, b)| a + b).collect();
            *output = match epilogue {
                Epilogue::Store { bias: None } => products,
                Epilogue::Store { bias: Some(bias) } => plus(bias),
                Epilogue::Add => plus(output),
                Epilogue::Gate => {
                    let (gates, ups) = products.split_at(products.len() / 2);
                    gates
                        .iter()
                        .zip(ups)
                        .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
                        .collect()
                }
            };
        }
    }

    fn attend(
        &mut self,
        qkv: &mut Self::Buffer,
        norms: Option<&[Norm<Self::Vector>; 2]>,
        (cache, layer): (&mut Cache, usize),
        batch: &Batch,
        output: &mut Self::Buffer,
    ) {
        let Attention { heads, kv_heads, head_size: size, ref frequencies, .. } = cache.attention;
        let slot = |pages: &[u32], at: usize| (layer, pages[at / PAGE_TOKENS], at % PAGE_TOKENS);
        for (row, (run, position)) in qkv.iter_mut().zip(batch.places()) {
            for (number, head) in row.chunks_mut(size).take(heads + kv_heads).enumerate() {
                if let Some(norms) = norms {
                    normalise(head, &norms[usize::from(number >= heads)]);
                }
                for (first, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = (position as f32 * frequency).sin_cos();
                    let a = head[first];
                    let b = head[first + size / 2];
                    head[first] = a * cos - b * sin;
                    head[first + size / 2] = b * cos + a * sin;
                }
            }
            cache.tokens.insert(slot(&run.pages, position), row[heads * size..].into());
        }
        output.clear();
        for (row, (run, position)) in qkv.iter().zip(batch.places()) {
            let seen =
                (0..=position).map(|at| &cache.tokens[&slot(&run.pages, at)]).collect::<Vec<_>>();
            let mut attended = Vec::new();
            for (number, query) in row.chunks(size).take(heads).enumerate() {
                let key = number / (heads / kv_heads) * size;
                let scores = seen
                    .iter()
                    .map(|row| dot(query, &row[key..]) / (size as f32).sqrt())
                    .collect::<Vec<_>>();
                let most = scores.iter().copied().fold(f32::MIN, f32::max);
                let weights = scores.iter().map(|score| (score - most).exp()).collect::<Vec<_>>();
                for value in (kv_heads * size + key..).take(size) {
                    let sum: f32 =
                        seen.iter().zip(&weights).map(|(row, weight)| row[value] * weight).sum();
                    attended.push(sum / weights.iter().sum::<f32>());
                }
            }
            output.push(attended);
        }
    }

    fn keep_outputs(&mut self, buffer: &mut Self::Buffer, batch: &Batch) {
        *buffer = batch.outputs.iter().map(|&row| buffer[row].clone()).collect();
    }

    fn read<'a>(&mut self, buffer: &'a mut Self::Buffer) -> Result<Vec<&'a mut [f32]>, Error> {
        Ok(buffer.iter_mut().map(Vec::as_mut_slice).collect())
    }
}

impl Reference {
    pub fn sample(logits: &[f32], sample: &SamplingParams) -> Option<u32> {
        let mut kept = (0..).zip(logits.iter().map(|&logit| f64::from(logit))).collect::<Vec<_>>();
        kept.retain(|(token, logit)| !sample.banned.contains(token) && *logit > f64::NEG_INFINITY);
        kept.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)));
        let (likeliest, highest) = *kept.first().filter(|first| first.1.is_finite())?;
        if sample.temperature == 0.0 {
            return Some(likeliest);
        }
        for entry in kept.iter_mut() {
            entry.1 = ((entry.1 - highest) / f64::from(sample.temperature)).exp();
        }
        kept.retain(|entry| entry.1 >= f64::from(sample.min_p));
        kept.truncate(if sample.top_k == 0 { usize::MAX } else { sample.top_k });
        let reaching = |kept: &[(u32, f64)], share: f64| {
            let mass = share * kept.iter().map(|entry| entry.1).sum::<f64>();
            let mut sum = 0.0;
            let is_reached = |&(_, weight): &(u32, f64)| {
                sum += weight;
                sum >= mass
            };
            kept.iter().position(is_reached).unwrap_or(kept.len() - 1)
        };
        kept.truncate(reaching(&kept, sample.top_p.into()) + 1);
        kept.sort_by_key(|&(token, _)| token);
        Some(kept[reaching(&kept, sample.uniform)].0)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn normalise(values: &mut [f32], norm: &Norm<Vec<f32>>) {
    let scale = (dot(values, values) / values.len() as f32 + norm.epsilon).sqrt().recip();
    for (value, weight) in values.iter_mut().zip(&norm.weight) {
        *value *= scale * weight;
    }
}
