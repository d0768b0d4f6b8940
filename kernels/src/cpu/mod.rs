//! The processor as a device: AVX-512 or AVX2 where it has them, and plain loops where it has not.

mod attention;
mod bandwidth;
mod buffer;
mod cache;
mod groups;
mod inputs;
pub mod logits;
mod matmul;
mod matrix;
mod memory;
mod packing;
mod pool;
mod products;
mod segment;
mod simd;

use self::buffer::{Buffer, Vector};
use self::cache::Cache;
use self::inputs::Inputs;
use self::matrix::{Matrix, Part};
use self::memory::{Arena, DisjointSlices};
use self::pool::Pool;
use self::segment::Partial;
pub use self::simd::Instructions;
use crate::formats::Rows;
use crate::{Attention, Batch, Device, Epilogue, Error, Norm, PAGE_TOKENS};

pub struct Cpu {
    instructions: Instructions,
    pool: Pool,
    arena: Arena,
    inputs: Inputs,
    partials: Vec<Partial>,
}

impl Cpu {
    pub fn new(instructions: Instructions, threads: usize) -> Result<Cpu, Error> {
        let (arena, inputs, partials) = Default::default();
        Ok(Cpu { instructions, pool: Pool::new(threads)?, arena, inputs, partials })
    }
}

impl Device for Cpu {
    type Matrix = Matrix;
    type Vector = Vector;
    type Buffer = Buffer;
    type Cache = Cache;

    fn name(&self) -> String {
        let instructions = self.instructions.name();
        let threads = self.pool.threads();
        format!("CPU ({instructions}, {threads} thread{})", if threads == 1 { "" } else { "s" })
    }

    fn free_memory(&self) -> Option<u64> {
        memory::available()
    }

    fn matrix(&mut self, parts: &[&dyn Rows]) -> Result<Matrix, Error> {
        let load = |rows: &&dyn Rows| Part::load(*rows, &mut self.arena, &mut self.pool);
        parts.iter().map(load).collect::<Result<_, _>>().map(Matrix)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vector, Error> {
        Ok(Vector::new(values))
    }

    fn buffer(&mut self, _: usize, width: usize) -> Result<Buffer, Error> {
        Ok(Buffer::new(width))
    }

    fn cache(&mut self, attention: &Attention, pages: usize) -> Result<Cache, Error> {
        assert!(attention.is_supported() && attention.frequencies.len() == attention.head_size / 2);
        let bytes =
            self.arena.take(pages.saturating_mul(PAGE_TOKENS * attention.bytes_per_token()))?;
        Ok(Cache { shape: attention.clone(), bytes, rope_table: Default::default() })
    }

    fn embed(&mut self, Matrix(table): &Matrix, batch: &Batch, output: &mut Buffer) {
        assert_eq!(table[0].layout.width, output.width);
        output.set_rows(batch.tokens.len());
        let instructions = self.instructions;
        let stride = output.stride;
        let rows = DisjointSlices::new(&mut output.lanes);
        self.pool.run(batch.tokens.len(), |row| {
            // SAFETY: each row has one task.
            let values = unsafe { rows.part(row * stride..(row + 1) * stride) };
            table[0].look_up(instructions, batch.tokens[row] as usize, values)
        });
    }

    fn matmul(
        &mut self,
        input: &Buffer,
        norm: Option<&Norm<Vector>>,
        matrix: &Matrix,
        epilogue: Epilogue<'_, Vector>,
        output: &mut Buffer,
    ) {
        assert!(matrix.0.iter().all(|part| part.layout.width == input.width));
        output.set_rows(input.rows);
        if input.rows == 0 {
            return;
        }
        let formats = matrix.0.iter().map(|part| part.layout.format);
        self.inputs.prepare((self.instructions, &mut self.pool), input, norm, formats);
        matmul::matmul((self.instructions, &mut self.pool), &self.inputs, matrix, epilogue, output);
    }

    fn attend(
        &mut self,
        qkv: &mut Buffer,
        norms: Option<&[Norm<Vector>; 2]>,
        (cache, layer): (&mut Cache, usize),
        batch: &Batch,
        output: &mut Buffer,
    ) {
        cache.store((self.instructions, &mut self.pool), qkv, norms, batch, layer);
        output.set_rows(qkv.rows);
        attention::attend(
            (self.instructions, &mut self.pool),
            qkv,
            (cache, layer),
            batch,
            (output, &mut self.partials),
        );
    }

    fn keep_outputs(&mut self, buffer: &mut Buffer, batch: &Batch) {
        let stride = buffer.stride;
        for (to, &from) in batch.outputs.iter().enumerate() {
            buffer.lanes.copy_within(from * stride..(from + 1) * stride, to * stride);
        }
        buffer.set_rows(batch.outputs.len());
    }

    fn read<'a>(&mut self, buffer: &'a mut Buffer) -> Result<Vec<&'a mut [f32]>, Error> {
        let width = buffer.width;
        let rows = buffer.lanes.chunks_exact_mut(buffer.stride).take(buffer.rows);
        Ok(rows.map(|row| &mut row.as_flattened_mut()[..width]).collect())
    }
}
