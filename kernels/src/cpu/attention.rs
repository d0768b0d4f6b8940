//! Attention over pages: how it is divided into tasks, and how their results are put together.
//!
//! A query attends to one segment of positions after another, and the results are merged in order.
//! Segments start at fixed positions, so it makes no difference whether one task takes them all, as
//! for a prompt, or each has a task of its own, as for a lone token in a long context.

use std::cell::RefCell;
use std::ops::Range;

use super::buffer::{Buffer, Vector};
use super::cache::Cache;
use super::memory::DisjointSlices;
use super::pool::Pool;
use super::segment::{MOST_QUERIES, Partial, Query, SEGMENT, Segment};
use super::simd::{Instructions, LANES, Lanes};
use crate::{Batch, Mask, PAGE_TOKENS, Run};

/// A task's tokens share each segment while it is in the core's cache.
const TOKENS_IN_A_TASK: usize = 16;

/// With fewer tasks than this for each thread, some threads would wait for others.
const ENOUGH_TASKS: usize = 4;

/// Some tokens of one run, with the heads of queries that share one head of keys and values.
struct QueryTile<'a> {
    run: &'a Run,
    rows: Range<usize>,
    position: usize,
    kv_head: usize,
    /// The positions that any of its tokens sees.
    visible: Range<usize>,
}

struct Job<'a> {
    instructions: Instructions,
    cache: &'a Cache,
    layer: usize,
    qkv: &'a Buffer,
    sinks: Option<&'a Vector>,
    output: DisjointSlices<'a, Lanes>,
    stride: usize,
}

thread_local! {
    /// For each query of a task: its result so far, and that of the latest segment.
    static PARTIALS: RefCell<[Vec<Partial>; 2]> = RefCell::default();
}

/// `apart` is room for the results of segments that have tasks of their own.
pub(super) fn attend(
    (instructions, pool): (Instructions, &mut Pool),
    (qkv, sinks): (&Buffer, Option<&Vector>),
    (cache, layer): (&Cache, usize),
    batch: &Batch,
    (output, apart): (&mut Buffer, &mut Vec<Partial>),
) {
    assert_eq!(output.width, cache.shape.heads * cache.shape.head_size);
    let job = Job {
        instructions,
        cache,
        layer,
        qkv,
        sinks,
        stride: output.stride,
        output: DisjointSlices::new(&mut output.lanes),
    };
    let tiles = tiles(batch, cache.shape.kv_heads, cache.shape.mask);
    let is_enough = tiles.len() >= ENOUGH_TASKS * pool.threads() || pool.threads() == 1;
    if is_enough || tiles.iter().all(|tile| tile.segments().len() == 1) {
        return pool.run(tiles.len(), |task| job.whole(&tiles[task]));
    }

    let mut tasks = Vec::new();
    let mut end = 0;
    for tile in &tiles {
        for segment in tile.segments() {
            let start = end;
            end += job.queries_in(tile);
            tasks.push((tile, segment, start..end));
        }
    }
    apart.resize(end.max(apart.len()), Partial::default());
    let divided = DisjointSlices::new(apart);
    pool.run(tasks.len(), |task| {
        let (tile, segment, places) = tasks[task].clone();
        // SAFETY: each task was given its own places.
        job.segment(tile, segment, unsafe { divided.part(places) });
    });
    let mut rest = &mut apart[..];
    for tile in &tiles {
        let (own, others) = rest.split_at_mut(tile.segments().len() * job.queries_in(tile));
        let (merged, later) = own.split_at_mut(job.queries_in(tile));
        later.chunks(merged.len()).for_each(|partials| job.merge(merged, partials));
        job.write(tile, merged);
        rest = others;
    }
}

/// Tiles are ordered by head first, so that each thread gets both early and late tokens, which cost less and more.
fn tiles(batch: &Batch, kv_heads: usize, mask: Mask) -> Vec<QueryTile<'_>> {
    let mut tiles = Vec::new();
    for kv_head in 0..kv_heads {
        let mut row = 0;
        for run in &batch.runs {
            for start in (0..run.tokens).step_by(TOKENS_IN_A_TASK) {
                let rows = row + start..row + run.tokens.min(start + TOKENS_IN_A_TASK);
                let position = run.position + start;
                let last = position + rows.len() - 1;
                let visible = mask.visible(run, position).start..mask.visible(run, last).end;
                tiles.push(QueryTile { run, rows, position, kv_head, visible });
            }
            row += run.tokens;
        }
    }
    tiles
}

impl QueryTile<'_> {
    fn segments(&self) -> Range<usize> {
        self.visible.start / SEGMENT..self.visible.end.div_ceil(SEGMENT)
    }
}

impl Job<'_> {
    fn group(&self) -> usize {
        self.cache.shape.heads / self.cache.shape.kv_heads
    }

    fn queries_in(&self, tile: &QueryTile<'_>) -> usize {
        tile.rows.len() * self.group()
    }

    /// The row of one of a share's queries, and its place in that row.
    fn place(&self, tile: &QueryTile<'_>, query: usize) -> (usize, Range<usize>) {
        let group = self.group();
        let length = self.cache.shape.head_size / LANES;
        let start = (tile.kv_head * group + query % group) * length;
        (tile.rows.start + query / group, start..start + length)
    }

    fn whole(&self, tile: &QueryTile<'_>) {
        PARTIALS.with_borrow_mut(|both| {
            let count = self.queries_in(tile);
            let [merged, latest] = both.each_mut().map(|partials| {
                partials.resize(count.max(partials.len()), Partial::default());
                &mut partials[..count]
            });
            self.segment(tile, tile.segments().start, merged);
            for segment in tile.segments().skip(1) {
                self.segment(tile, segment, latest);
                self.merge(merged, latest);
            }
            self.write(tile, merged);
        })
    }

    fn segment(&self, tile: &QueryTile<'_>, segment: usize, partials: &mut [Partial]) {
        let mask = self.cache.shape.mask;
        // Pages that the window has passed may have been freed. Leaving them out changes no sum.
        let first_page = tile.visible.start.max(segment * SEGMENT) / PAGE_TOKENS;
        let positions = first_page * PAGE_TOKENS..(segment + 1) * SEGMENT;
        let within =
            |position: usize| position.clamp(positions.start, positions.end) - positions.start;
        // Evenly, since a kernel for one or two queries leaves most of the core idle.
        let each = partials.len().div_ceil(partials.len().div_ceil(MOST_QUERIES));
        for (number, partials) in partials.chunks_mut(each).enumerate() {
            let mut queries = [Query::default(); MOST_QUERIES];
            for (query, at) in queries.iter_mut().zip(number * each..).take(partials.len()) {
                let (row, place) = self.place(tile, at);
                let visible = mask.visible(tile.run, tile.position + row - tile.rows.start);
                *query = Query {
                    values: self.qkv.row(row)[place].as_flattened(),
                    first_visible: within(visible.start),
                    end_of_visible: within(visible.end),
                };
            }
            let pages = tile.run.pages_from(first_page, mask);
            let cache = self.cache;
            let layer = self.layer;
            let kv_head = tile.kv_head;
            let is_cold = number == 0;
            Segment { cache, layer, kv_head, pages, is_cold }.attend(
                self.instructions,
                &queries,
                partials,
            );
        }
    }

    fn merge(&self, merged: &mut [Partial], later: &[Partial]) {
        let size = self.cache.shape.head_size;
        merged.iter_mut().zip(later).for_each(|(merged, later)| merged.merge(later, size));
    }

    fn write(&self, tile: &QueryTile<'_>, merged: &[Partial]) {
        for (query, partial) in merged.iter().enumerate() {
            let (row, place) = self.place(tile, query);
            // SAFETY: a head of a row belongs to one share.
            let head = unsafe {
                self.output.part(row * self.stride + place.start..row * self.stride + place.end)
            };
            let sink = self.sinks.map(|sinks| sinks.value(place.start / place.len()));
            partial.write(head.as_flattened_mut(), sink);
        }
    }
}
