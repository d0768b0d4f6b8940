//! Packs the inputs of embedding and reranking requests into steps, and pools their outputs.
//!
//! Tenants take turns, an input at a time. A tenant's own requests run in the order in which they came.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tacho_kernels::{Batch, Output, PAGE_TOKENS, Run};
use tokio::sync::oneshot;

use super::runner::Planner;
use super::{EngineMetrics, TenantId};
use crate::Pooling;
use crate::model::Capacity;

pub(crate) struct InputBatcher {
    jobs: HashMap<u64, Progress>,
    next_id: u64,
    /// For each tenant, its jobs that have inputs yet to plan. No line is empty.
    lines: VecDeque<(TenantId, VecDeque<u64>)>,
    planned: Vec<Piece>,
    pooling: Pooling,
    capacity: Capacity,
    meters: Arc<EngineMetrics>,
}

/// A request's inputs. It has at least one, and each fits the context and is not empty.
pub(crate) struct InputJob {
    pub tenant: TenantId,
    pub inputs: Vec<Input>,
    /// Takes a row for each input, or the cause of a failure. Dropping its receiver ends the work.
    pub reply: oneshot::Sender<Result<Vec<Vec<f32>>, String>>,
    /// The request's place in the engine's queue, which is given back when it is dropped.
    pub _place: Box<dyn Send>,
}

pub(crate) struct Input {
    pub tokens: Vec<u32>,
    pub second_segment: Option<usize>,
}

struct Progress {
    job: InputJob,
    /// The input to plan next, and how many of its tokens earlier steps have had.
    next: usize,
    position: usize,
    rows: Vec<Vec<f32>>,
}

/// An input's part of a step.
struct Piece {
    job: u64,
    input: usize,
    tokens: usize,
    outputs: usize,
    is_last_of_job: bool,
}

impl InputBatcher {
    pub fn new(pooling: Pooling, capacity: Capacity, meters: Arc<EngineMetrics>) -> InputBatcher {
        let (jobs, lines, planned) = Default::default();
        InputBatcher { jobs, next_id: 0, lines, planned, pooling, capacity, meters }
    }

    /// Adds the next input to the step, if it fits. One that is longer than a step, which only a causal
    /// model takes, is the first in step after step, and so keeps its pages.
    fn add_next(&mut self, batch: &mut Batch) -> Option<()> {
        let (_, line) = self.lines.front_mut()?;
        let id = *line.front()?;
        let progress = self.jobs.get_mut(&id)?;
        let Input { tokens, second_segment } = &progress.job.inputs[progress.next];
        let first_page = batch.runs.iter().map(|run| run.pages.len()).sum::<usize>();
        let pages = first_page..first_page + tokens.len().div_ceil(PAGE_TOKENS);
        let room = self.capacity.step_tokens - batch.tokens.len();
        if !batch.tokens.is_empty() && (tokens.len() > room || pages.end > self.capacity.pages) {
            return None;
        }

        let positions = progress.position..tokens.len().min(progress.position + room);
        let pooled = match self.pooling {
            Pooling::Mean => 0..tokens.len(),
            Pooling::First => 0..1,
            Pooling::Last => tokens.len() - 1..tokens.len(),
        };
        let pooled = pooled.start.max(positions.start)..pooled.end.min(positions.end);
        batch
            .outputs
            .extend(pooled.clone().map(|position| batch.tokens.len() + position - positions.start));
        batch.tokens.extend(&tokens[positions.clone()]);
        batch.runs.push(Run {
            tokens: positions.len(),
            position: positions.start,
            pages: pages.map(|page| page as u32).collect(),
            second_segment: *second_segment,
            ..Run::default()
        });

        let is_whole = positions.end == tokens.len();
        let is_last_of_job = is_whole && progress.next + 1 == progress.job.inputs.len();
        let input = progress.next;
        self.planned.push(Piece {
            job: id,
            input,
            tokens: positions.len(),
            outputs: pooled.len(),
            is_last_of_job,
        });
        progress.position = if is_whole { 0 } else { positions.end };
        progress.next += usize::from(is_whole);
        if is_last_of_job {
            line.pop_front();
        }
        if is_whole && let Some(line) = self.lines.pop_front().filter(|(_, line)| !line.is_empty())
        {
            self.lines.push_back(line);
        }
        is_whole.then_some(())
    }

    fn report(&self) {
        let running =
            self.jobs.values().filter(|progress| progress.next + progress.position > 0).count();
        self.meters.load(running, self.jobs.len() - running, 0.0);
    }
}

impl Planner for InputBatcher {
    type Work = InputJob;

    fn add(&mut self, job: InputJob) {
        self.next_id += 1;
        match self.lines.iter_mut().find(|(tenant, _)| *tenant == job.tenant) {
            Some((_, line)) => line.push_back(self.next_id),
            None => self.lines.push_back((job.tenant, [self.next_id].into())),
        }
        let rows = vec![Vec::new(); job.inputs.len()];
        self.jobs.insert(self.next_id, Progress { job, next: 0, position: 0, rows });
    }

    fn plan(&mut self, _: Instant) -> Result<Batch, Option<Instant>> {
        let abandoned = self.jobs.extract_if(|_, progress| progress.job.reply.is_closed()).count();
        self.meters.disconnects.inc_by(abandoned as u64);
        self.lines.retain_mut(|(_, line)| {
            line.retain(|id| self.jobs.contains_key(id));
            !line.is_empty()
        });
        self.planned.clear();
        let mut batch = Batch::default();
        while self.add_next(&mut batch).is_some() {}
        self.report();
        if batch.tokens.is_empty() { Err(None) } else { Ok(batch) }
    }

    /// A mean is left as a sum, since an embedding is scaled to a length of one.
    fn complete(&mut self, outputs: Vec<Output>, started: Instant, now: Instant) {
        self.meters.step(0, self.planned.len(), now - started);
        let mut outputs = outputs.into_iter().filter_map(Output::logits);
        for piece in &self.planned {
            let Some(progress) = self.jobs.get_mut(&piece.job) else { continue };
            let sum = &mut progress.rows[piece.input];
            for row in outputs.by_ref().take(piece.outputs) {
                sum.resize(row.len(), 0.0);
                for (sum, value) in sum.iter_mut().zip(row) {
                    *sum += *value;
                }
            }
            self.meters.prompt_tokens.inc_by(piece.tokens as u64);
            self.meters.computed_tokens.inc_by(piece.tokens as u64);
            if piece.is_last_of_job
                && let Some(Progress { job, rows, .. }) = self.jobs.remove(&piece.job)
            {
                drop(job._place);
                let _ = job.reply.send(Ok(rows));
            }
        }
        self.report();
    }

    fn abandon_running(&mut self, cause: &str, _: Instant) {
        for progress in self.planned.iter().filter_map(|piece| self.jobs.remove(&piece.job)) {
            let _ = progress.job.reply.send(Err(cause.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Metrics;
    use crate::load::load;
    use crate::schedule::runner::step;
    use crate::testing::settings;

    #[test]
    fn a_tenant_s_flood_does_not_hold_up_another_s_input_and_ends_when_its_client_leaves() {
        let mut placed = load(&settings("families/bert")).unwrap().placed;
        let meters = Metrics::default().add_engine(&placed.summary, 0).1;
        let mut batcher = InputBatcher::new(Pooling::Mean, placed.capacity, meters.into());
        let [mut flood, mut other] = [(b"a", 100), (b"b", 1)].map(|(tenant, count)| {
            let inputs = (0..count).map(|_| Input { tokens: vec![5; 100], second_segment: None });
            let (reply, rows) = oneshot::channel();
            let tenant = TenantId::named(tenant);
            batcher.add(InputJob { tenant, inputs: inputs.collect(), reply, _place: Box::new(()) });
            rows
        });
        let mut has_stepped =
            || step(&mut batcher, &mut *placed.model, &Default::default(), Instant::now()).is_ok();
        assert!(has_stepped() && has_stepped());
        assert!(other.try_recv().unwrap().is_ok() && flood.try_recv().is_err());
        drop(flood);
        assert!(!has_stepped());
    }
}
