//! The pages of keys and values, and the launches that store in them and attend to them.

use std::sync::Arc;

use super::Cuda;
use super::arguments::{self, Attend, Rope};
use super::buffer::{Buffer, Vector};
use super::gpu::Gpu;
use super::kernels::Launch;
use super::memory::Allocation;
use super::sources::{HEAD_SIZES, Kernel};
use crate::{Attention, Error, Heads, PAGE_TOKENS};

/// A token's keys are split among enough blocks to give each multiprocessor about so many.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// Even in a full batch, one sequence may be far longer than the rest. `merge` has a lane for each split.
const FEWEST_SPLITS: usize = 8;
const MOST_SPLITS: usize = 32;

/// The same constants as in `rope.cu` and `sweep.cuh`.
const HEADS_PER_BLOCK: usize = 4;
const QUERIES_PER_WARP: usize = 16;

pub struct Cache {
    shape: Attention,
    pages: usize,
    /// Layer after layer.
    memory: Allocation,
    frequencies: Vector,
    padded_size: usize,
}

impl Cache {
    pub(super) fn new(gpu: &Arc<Gpu>, shape: &Attention, pages: usize) -> Result<Cache, Error> {
        assert!(shape.is_supported());
        if !shape.is_plain() {
            return Err(Error::Unsupported("this kind of attention"));
        }
        let padded_size = HEAD_SIZES
            .into_iter()
            .find(|&size| size >= shape.head_size)
            .expect("the heads are too large");
        let memory =
            Allocation::new(gpu, pages.saturating_mul(PAGE_TOKENS * shape.bytes_per_token()))?;
        Ok(Cache {
            shape: shape.clone(),
            pages,
            memory,
            frequencies: Vector::new(gpu, &shape.rope.frequencies)?,
            padded_size,
        })
    }
}

impl Cuda {
    pub(super) fn enqueue_attention(
        &mut self,
        qkv: &Buffer,
        Heads { query_norm, key_norm, value_norm, sinks, shares_keys }: &Heads<Vector>,
        (cache, layer): (&Cache, usize),
        output: &mut Buffer,
    ) -> Result<(), Error> {
        if value_norm.is_some() || sinks.is_some() || *shares_keys {
            return Err(Error::Unsupported("this kind of attention"));
        }
        let Attention { layers, heads, kv_heads, head_size, .. } = &cache.shape;
        let step = &self.step;
        let size = cache.padded_size;
        let layers = *layers;
        let heads = *heads;
        let kv_heads = *kv_heads;
        let head_size = *head_size;
        assert!(layer < layers && step.pages <= cache.pages);
        assert_eq!(
            (qkv.width, step.padded(qkv.rows)),
            (cache.shape.qkv_width(), step.places.count)
        );
        output.set_shape(qkv.rows, heads * head_size);
        let pages = arguments::Cache {
            pages: cache.memory.address + (cache.memory.bytes / layers * layer) as u64,
            heads: heads as i32,
            kv_heads: kv_heads as i32,
            head_size: head_size as i32,
            spare: 0,
        };
        let [(query_norm, query_epsilon), (key_norm, key_epsilon)] =
            [query_norm, key_norm].map(|norm| {
                norm.as_ref()
                    .map_or((0, 0.0), |norm| (norm.weight.address_for(head_size), norm.epsilon))
            });
        let rope = Rope {
            cache: pages,
            qkv: qkv.address(),
            places: step.address_of(step.places),
            frequencies: cache.frequencies.address_for(head_size / 2),
            query_norm,
            key_norm,
            stride: qkv.stride as i32,
            query_epsilon,
            key_epsilon,
            spare: 0,
        };
        let grid = [step.places.count, (heads + 2 * kv_heads).div_ceil(HEADS_PER_BLOCK), 1];
        self.queue.launch(Launch::new(Kernel::Rope, grid, rope));

        let group = heads / kv_heads;
        let tiled = Attend {
            cache: pages,
            qkv: qkv.address(),
            spans: step.address_of(step.tiled),
            tables: step.address_of(step.tables),
            output: output.address(),
            partials: 0,
            qkv_stride: qkv.stride as i32,
            output_stride: output.stride as i32,
            splits: 0,
            spare: 0,
        };
        if step.tiled.count > 0 {
            self.queue.launch(Launch::new(
                Kernel::Tiled { size },
                [step.tiled.count, kv_heads, group],
                tiled,
            ));
        }
        if let tokens @ 1.. = step.split.count {
            let each = kv_heads * group.div_ceil(QUERIES_PER_WARP);
            let splits = (BLOCKS_PER_MULTIPROCESSOR * self.gpu.facts.multiprocessors
                / (tokens * each))
                .clamp(FEWEST_SPLITS, MOST_SPLITS);
            let partials = self
                .partials
                .with_room(&self.gpu, 4 * tokens * heads * splits * (head_size + 2))?;
            let split = Attend {
                spans: step.address_of(step.split),
                partials,
                splits: splits as i32,
                ..tiled
            };
            self.queue.launch(Launch::new(Kernel::Split { size }, [tokens, each, splits], split));
            self.queue.launch(Launch::new(Kernel::Merge, [tokens, heads, 1], split));
        }
        Ok(())
    }
}
