//! What a model needs of the hardware that runs it.

use std::sync::Arc;

use crate::formats::{Format, Layout, Rows};

/// The tokens in one page of keys and values.
pub const PAGE_TOKENS: usize = 16;

/// On the CPU, no operation lets one token's result depend on which others are in the batch, not even
/// in its last bit. That is what makes output the same alone or batched, cached or cold. A GPU chooses
/// its kernels by the batch, so there the rounding differs.
///
/// An operation panics if the sizes of its operands do not agree. It may return before its work is
/// done, and any failure of the hardware is then reported by [`Device::read`].
pub trait Device: Send + 'static {
    type Matrix: Send;
    type Vector: Send;
    /// A row of activations for each token.
    type Buffer: Send;
    /// The pages of keys and values, for every layer.
    type Cache: Send;

    /// Whether it has memory of its own, which nothing else on the machine is likely to want.
    const IS_DEDICATED: bool = false;
    const MAX_HEAD_SIZE: usize = Attention::MAX_HEAD_SIZE;

    fn name(&self) -> String;

    /// The free memory in bytes, if it can be known.
    fn free_memory(&self) -> Option<u64>;

    /// The format and the bytes that each part of a matrix would have here.
    fn resident_formats(&self, parts: &[Layout]) -> Vec<(Format, usize)> {
        parts.iter().map(|part| (part.format, part.bytes())).collect()
    }

    /// The parts one below the other. They have equal widths, but may differ in format.
    fn matrix(&mut self, parts: &[&dyn Rows]) -> Result<Self::Matrix, Error>;

    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector, Error>;

    fn buffer(&mut self, most_rows: usize, width: usize) -> Result<Self::Buffer, Error>;

    fn cache(&mut self, attention: &Attention, pages: usize) -> Result<Self::Cache, Error>;

    /// Starts a step, all of which must have this batch: `output` becomes the table's rows for its tokens.
    fn embed(&mut self, table: &Self::Matrix, batch: &Batch, output: &mut Self::Buffer);

    /// Multiplies each row of `input`, normalised first if there is a `norm`, by the matrix's rows.
    fn matmul(
        &mut self,
        input: &Self::Buffer,
        norm: Option<&Norm<Self::Vector>>,
        matrix: &Self::Matrix,
        epilogue: Epilogue<'_, Self::Vector>,
        output: &mut Self::Buffer,
    );

    /// Takes each token's queries, keys and values, side by side. It normalises the heads of the first
    /// two if there are `norms`, applies RoPE, stores the keys and values, and attends.
    ///
    /// Everything is stored before anything is read, so a run may read pages that another one fills.
    fn attend(
        &mut self,
        qkv: &mut Self::Buffer,
        norms: Option<&[Norm<Self::Vector>; 2]>,
        cache: (&mut Self::Cache, usize),
        batch: &Batch,
        output: &mut Self::Buffer,
    );

    /// Drops every row but the batch's outputs.
    fn keep_outputs(&mut self, buffer: &mut Self::Buffer, batch: &Batch);

    /// Waits for the work so far, and gives each row.
    fn read<'a>(&mut self, buffer: &'a mut Self::Buffer) -> Result<Vec<&'a mut [f32]>, Error>;

    /// As `read`, but a device may sample the batch's tokens itself, to spare bringing the logits back.
    fn outputs<'a>(
        &mut self,
        logits: &'a mut Self::Buffer,
        _: &Batch,
    ) -> Result<Vec<Output<'a>>, Error> {
        Ok(self.read(logits)?.into_iter().map(Output::Logits).collect())
    }
}

pub enum Output<'a> {
    Logits(&'a mut [f32]),
    /// `None` if no token was possible.
    Token(Option<u32>),
}

/// How to choose a token: weigh the logits, filter by min-p, top-k and top-p in that order, lay what is
/// left end to end in the order of its tokens, and take the one that is `uniform` of the way along.
#[derive(Clone, Debug)]
pub struct SamplingParams {
    /// Zero takes the likeliest. Among equals, the first token always counts as the likelier.
    pub temperature: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub uniform: f64,
    pub banned: Arc<[u32]>,
}

/// RMS normalisation.
pub struct Norm<V> {
    pub weight: V,
    pub epsilon: f32,
}

/// What is done with the products.
pub enum Epilogue<'a, V> {
    Store {
        bias: Option<&'a V>,
    },
    /// Adds them to the output.
    Add,
    /// The matrix has two parts. The SiLU of the first's products is multiplied by the second's.
    Gate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Radians for each position. Value `i` of a head rotates with value `i + head_size / 2`.
    pub frequencies: Vec<f32>,
}

/// The tokens of one step.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub tokens: Vec<u32>,
    /// The runs cover the tokens, in order.
    pub runs: Vec<Run>,
    /// The rows whose logits are wanted, in rising order.
    pub outputs: Vec<usize>,
    /// For the first outputs, the sampling parameters, if a token is all that their logits are wanted for.
    pub samples: Vec<Option<SamplingParams>>,
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug)]
pub struct Run {
    pub tokens: usize,
    /// The position of its first token.
    pub position: usize,
    /// The sequence's pages, up to that of its last token.
    pub pages: Vec<u32>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} bytes of memory cannot be had")]
    OutOfMemory(usize),
    /// The device is of no more use to this process.
    #[error("{0}")]
    Device(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Attention {
    pub const MAX_HEAD_SIZE: usize = 256;

    pub fn is_supported(&self) -> bool {
        let Attention { heads, kv_heads, head_size, .. } = *self;
        (8..=Self::MAX_HEAD_SIZE).contains(&head_size)
            && head_size.is_multiple_of(8)
            && heads > 0
            && heads.is_multiple_of(kv_heads)
    }

    /// Keys and values are kept as 16-bit floats.
    pub fn bytes_per_token(&self) -> usize {
        self.layers * self.kv_heads * self.head_size * 2 * 2
    }

    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_size
    }
}

impl SamplingParams {
    pub fn greedy() -> SamplingParams {
        SamplingParams {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            uniform: 0.0,
            banned: [].into(),
        }
    }
}

impl<'a> Output<'a> {
    pub fn logits(self) -> Option<&'a mut [f32]> {
        if let Output::Logits(logits) = self { Some(logits) } else { None }
    }
}

impl Batch {
    /// The run and the position of each token.
    pub fn places(&self) -> impl Iterator<Item = (&Run, usize)> {
        self.runs.iter().flat_map(|run| (0..run.tokens).map(move |at| (run, run.position + at)))
    }
}
