//! Ends a step: sends its work, and brings back tokens or whole rows.

use super::Cuda;
use super::arguments::Sample;
use super::buffer::Buffer;
use super::kernels::Launch;
use super::memory::{Pinned, Scratch};
use super::sources::Kernel;
use super::step::on_device;
use crate::{Batch, Error, Output};

#[derive(Default)]
pub(super) struct Sampler {
    keys: Scratch,
    tokens: Scratch,
    tokens_on_host: Option<Pinned>,
}

impl Cuda {
    /// Sends what has been noted, and lets `fetch` start its copies before it waits.
    pub(super) fn epilogue(
        &mut self,
        fetch: impl FnOnce(&Cuda) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let work = self.queue.take();
        self.gpu.enter()?;
        let sent = self.failure.take().map_or(Ok(()), Err).and_then(|()| {
            let staged = Pinned::with_room(&mut self.staged, &self.gpu, self.step.bytes.len())?;
            staged.as_slice_of()[..self.step.bytes.len()].copy_from_slice(&self.step.bytes);
            if !self.step.bytes.is_empty() {
                staged.start_upload(self.step.bytes.len(), self.step.address)?;
            }
            if self.step.is_bucket && !work.is_empty() {
                self.queue.send_as_graph(work)?
            } else {
                self.queue.send(&work)?
            }
            fetch(self)
        });
        // Whatever went wrong, no copy may be left under way.
        sent.and(self.gpu.enter().and_then(|()| self.gpu.wait()))
            .and_then(|()| self.gpu.free_retired())
    }

    /// A token for each row that has a draw in the batch, and the others whole.
    pub(super) fn results<'a>(
        &mut self,
        buffer: &'a mut Buffer,
        batch: &Batch,
    ) -> Result<Vec<Output<'a>>, Error> {
        let rows = buffer.rows;
        let width = buffer.width;
        let row_bytes = 4 * buffer.stride;
        let address = buffer.address();
        let whole = (0..rows).filter(|&row| on_device(batch, row).is_none()).collect::<Vec<_>>();
        let tokens = (whole.len() < rows).then(|| self.enqueue_sampling(buffer, batch));
        let on_host = Pinned::with_room(&mut buffer.on_host, &self.gpu, whole.len() * row_bytes);
        let (tokens, on_host) = match (tokens.transpose(), on_host) {
            (Ok(tokens), Ok(on_host)) => (tokens, on_host),
            (Err(error), _) | (_, Err(error)) => {
                _ = self.queue.take();
                self.failure = None;
                return Err(error);
            }
        };
        self.epilogue(|cuda| {
            let mut to = 0;
            for run in whole.chunk_by(|a, b| a + 1 == *b) {
                on_host.start_download(
                    address + (run[0] * row_bytes) as u64,
                    to..to + run.len() * row_bytes,
                )?;
                to += run.len() * row_bytes;
            }
            let tokens = cuda.sampler.tokens_on_host.as_ref().zip(tokens);
            tokens.map_or(Ok(()), |(on_host, tokens)| on_host.start_download(tokens, 0..4 * rows))
        })?;
        let tokens = self
            .sampler
            .tokens_on_host
            .as_mut()
            .map(Pinned::as_slice_of::<u32>)
            .unwrap_or_default();
        let mut whole = on_host.as_slice_of::<f32>().chunks_exact_mut(row_bytes / 4);
        let output = |row| match on_device(batch, row) {
            Some(_) => Output::Token(Some(tokens[row]).filter(|&token| (token as usize) < width)),
            None => {
                Output::Logits(&mut whole.next().expect("there was room for each row")[..width])
            }
        };
        Ok((0..rows).map(output).collect())
    }

    /// Where the tokens will be.
    fn enqueue_sampling(&mut self, logits: &Buffer, batch: &Batch) -> Result<u64, Error> {
        let Cuda { gpu, step, sampler, .. } = &mut *self;
        let rows = logits.rows;
        let mut banned = batch.samples.iter().flatten().flat_map(|sample| sample.banned.iter());
        assert!(
            step.padded(rows) == step.samples.count
                && banned.all(|&token| (token as usize) < logits.width)
        );
        Pinned::with_room(&mut sampler.tokens_on_host, gpu, 4 * rows)?;
        let sample = Sample {
            logits: logits.address(),
            samples: step.address_of(step.samples),
            keys: sampler.keys.with_room(gpu, 8 * step.samples.count * logits.stride)?,
            tokens: sampler.tokens.with_room(gpu, 4 * step.samples.count)?,
            stride: logits.stride as i32,
            width: logits.width as i32,
        };
        self.queue.launch(Launch::new(Kernel::Sample, [self.step.samples.count, 1, 1], sample));
        Ok(sample.tokens)
    }
}
