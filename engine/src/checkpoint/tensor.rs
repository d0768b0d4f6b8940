//! A matrix in a file, or a view of one: some of its rows, or its rows in another order.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tacho_kernels::formats::{BLOCK, Format, Layout, Quantised, Rows, mxfp4_from_safetensors};

/// A tensor of more than two dimensions is a matrix of all its innermost rows.
#[derive(Clone)]
pub(crate) struct Tensor {
    origin: Arc<Origin>,
    layout: Layout,
}

/// Where some bytes start. The file is read, not mapped, so one that changes meanwhile gives an error and not a crash.
#[derive(Clone)]
pub(super) struct Place {
    /// `None` if only the header has been fetched.
    pub file: Option<Arc<File>>,
    pub offset: u64,
}

enum Origin {
    Stored(Place),
    /// MXFP4 as safetensors have it, with the scales apart.
    Mxfp4 {
        blocks: Place,
        scales: Place,
    },
    /// A few rows, repeated to fill the tensor.
    Repeating {
        rows: Arc<[u8]>,
        first: usize,
    },
    /// For each row, which of the source's it is.
    Picked {
        source: Tensor,
        row: Box<dyn Fn(usize) -> usize + Send + Sync>,
    },
    /// Tensors of one size, one below the other.
    Stacked(Vec<Tensor>),
}

impl Tensor {
    pub(super) fn stored(layout: Layout, place: Place) -> Tensor {
        Tensor { origin: Origin::Stored(place).into(), layout }
    }

    pub(super) fn mxfp4(rows: usize, width: usize, blocks: Place, scales: Place) -> Tensor {
        let layout = Layout { format: Format::MXFP4, rows, width };
        Tensor { origin: Origin::Mxfp4 { blocks, scales }.into(), layout }
    }

    pub(super) fn repeating(layout: Layout, rows: Arc<[u8]>, first: usize) -> Tensor {
        Tensor { origin: Origin::Repeating { rows, first }.into(), layout }
    }

    /// The parts have one size. If their formats differ, the whole is F32.
    pub(super) fn stacked(parts: Vec<Tensor>) -> Tensor {
        let first = parts[0].layout;
        let format =
            if parts.iter().all(|part| part.layout == first) { first.format } else { Format::F32 };
        let layout = Layout { format, rows: first.rows * parts.len(), ..first };
        Tensor { origin: Origin::Stacked(parts).into(), layout }
    }

    pub(super) fn pick(
        &self,
        rows: usize,
        row: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Tensor {
        let origin = Origin::Picked { source: self.clone(), row: Box::new(row) };
        Tensor { origin: origin.into(), layout: Layout { rows, ..self.layout } }
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Tensor {
        self.pick(rows.len(), move |row| rows.start + row)
    }

    /// Separates two matrices that take turns, `run` rows at a time.
    pub(super) fn deinterleave(&self, run: usize) -> [Tensor; 2] {
        [0, run].map(|first| {
            self.pick(self.layout.rows / 2, move |row| row / run * 2 * run + first + row % run)
        })
    }

    /// The same stored bytes as shorter rows, if those are whole units of its format.
    pub(super) fn with_width(&self, width: usize) -> Option<Tensor> {
        let Origin::Stored(place) = &*self.origin else { return None };
        let Layout { format, rows, width: whole } = self.layout;
        let layout = Layout { format, rows: rows * whole / width, width };
        width.is_multiple_of(format.unit().0).then(|| Tensor::stored(layout, place.clone()))
    }

    /// Whether its bytes can be read, which those of a file that is not yet downloaded cannot.
    pub(super) fn is_at_hand(&self) -> bool {
        !matches!(*self.origin, Origin::Stored(Place { file: None, .. }))
    }

    pub(super) fn is_copy_of(&self, other: &Tensor) -> io::Result<bool> {
        const ROWS_AT_ONCE: usize = 256;
        if self.layout != other.layout {
            return Ok(false);
        }
        for first in (0..self.layout.rows).step_by(ROWS_AT_ONCE) {
            let rows = first..self.layout.rows.min(first + ROWS_AT_ONCE);
            let bytes_of = |tensor: &Tensor| {
                let mut bytes = vec![0; rows.len() * self.layout.row_bytes()];
                tensor.read(rows.clone(), &mut bytes).map(|()| bytes)
            };
            if bytes_of(self)? != bytes_of(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn values(&self) -> io::Result<Vec<f32>> {
        <dyn Rows>::floats(self, 0..self.layout.rows)
    }
}

impl Place {
    fn read(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        let file =
            self.file.as_ref().ok_or_else(|| io::Error::other("the file is not downloaded"))?;
        file.read_exact_at(bytes, self.offset + start as u64)
    }
}

impl Rows for Tensor {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn read(&self, rows: Range<usize>, mut bytes: &mut [u8]) -> io::Result<()> {
        let length = self.layout.row_bytes();
        match &*self.origin {
            Origin::Stored(place) => place.read(rows.start * length, bytes)?,
            Origin::Mxfp4 { blocks, scales } => {
                let per_row = self.layout.width / BLOCK;
                let mut exponents = vec![0; rows.len() * per_row];
                let mut nibbles = vec![0; exponents.len() * BLOCK / 2];
                scales.read(rows.start * per_row, &mut exponents)?;
                blocks.read(rows.start * per_row * BLOCK / 2, &mut nibbles)?;
                bytes.copy_from_slice(&mxfp4_from_safetensors(&nibbles, &exponents));
            }
            Origin::Repeating { rows: all, first } => {
                let repeated = all
                    .chunks_exact(length)
                    .cycle()
                    .skip((first + rows.start) % (all.len() / length));
                for (to, from) in bytes.chunks_exact_mut(length).zip(repeated) {
                    to.copy_from_slice(from);
                }
            }
            // Rows that lie together in the source are read together.
            Origin::Picked { source, row } => {
                for run in rows.map(row).collect::<Vec<_>>().chunk_by(|a, b| a + 1 == *b) {
                    let (these, rest) = bytes.split_at_mut(run.len() * length);
                    source.read(run[0]..run[0] + run.len(), these)?;
                    bytes = rest;
                }
            }
            Origin::Stacked(parts) => {
                let each = parts[0].layout.rows;
                for run in rows.collect::<Vec<_>>().chunk_by(|a, b| a / each == b / each) {
                    let (these, rest) = bytes.split_at_mut(run.len() * length);
                    let part = Quantised(parts[run[0] / each].clone(), self.layout.format);
                    part.read(run[0] % each..run[0] % each + run.len(), these)?;
                    bytes = rest;
                }
            }
        }
        Ok(())
    }
}
