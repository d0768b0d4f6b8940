//! PCIe traffic, from the output of `nvidia-smi dmon -s t`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::lines::Lines;
use crate::meter::spread::{Samples, share};

const MAX_GPUS: u8 = 64;
/// Megabytes a second each way, after the line code, for generations 1 to 6.
const LANE_MB_PER_SECOND: [f64; 6] = [250.0, 500.0, 984.615, 1969.231, 3938.462, 7562.5];

#[derive(Default)]
pub struct Dmon {
    lines: Lines,
    table: Table,
}

#[derive(Default)]
struct Table {
    columns: Option<Columns>,
    gpus: BTreeMap<u8, [Direction; 2]>,
    rows: u64,
    lines_skipped: u64,
}

/// `-o T` and the other letters of `-s` move them.
#[derive(Clone, Copy)]
struct Columns {
    count: usize,
    gpu: usize,
    received: usize,
    sent: usize,
}

#[derive(Default)]
struct Direction {
    samples: Samples,
    /// Apart, since the samples are only the latest.
    peak: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct Link {
    pub generation: u8,
    pub lanes: u8,
    pub mb_per_second: f64,
    pub source: &'static str,
}

#[derive(Serialize)]
pub struct PcieReport {
    pub lines_skipped: u64,
    pub gpus: Vec<GpuTraffic>,
}

#[derive(Serialize)]
pub struct GpuTraffic {
    pub gpu: u8,
    pub link: Option<Link>,
    pub rx: Option<Traffic>,
    pub tx: Option<Traffic>,
}

/// Idle is the 5th percentile: the output does not say when the engine was at rest.
#[derive(Serialize)]
pub struct Traffic {
    pub samples: usize,
    pub idle_mb_per_second: f64,
    pub peak_mb_per_second: f64,
    pub idle_share: Option<f64>,
    pub peak_share: Option<f64>,
}

impl Link {
    pub fn new(generation: u8, lanes: u8, source: &'static str) -> Option<Link> {
        let lane = LANE_MB_PER_SECOND.get(usize::from(generation).checked_sub(1)?)?;
        let mb_per_second = (lane * f64::from(lanes)).round();
        let link = Link { generation, lanes, mb_per_second, source };
        matches!(lanes, 1 | 2 | 4 | 8 | 12 | 16 | 32).then_some(link)
    }
}

impl Dmon {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.lines.feed(bytes, |line| self.table.read(line));
    }

    /// A last row with no line end is skipped: its last number may lack digits.
    pub fn end_line(&mut self) {
        self.lines.end(|_| self.table.lines_skipped += 1);
    }

    pub fn rows(&self) -> u64 {
        self.table.rows
    }

    pub fn report(&self, link_of: impl Fn(u8) -> Option<Link>) -> PcieReport {
        let gpus = self.table.gpus.iter().map(|(&gpu, [rx, tx])| {
            let link = link_of(gpu);
            GpuTraffic { gpu, link, rx: rx.traffic(link), tx: tx.traffic(link) }
        });
        PcieReport { lines_skipped: self.table.lines_skipped, gpus: gpus.collect() }
    }
}

impl Table {
    fn read(&mut self, line: Option<&str>) {
        let line = line.unwrap_or_default();
        let cells =
            line.split([' ', '\t', ',', '#']).filter(|cell| !cell.is_empty()).collect::<Vec<_>>();
        if line.starts_with('#') {
            if cells.contains(&"gpu") {
                self.columns = Columns::named(&cells);
            }
        } else if self.add_row(&cells).is_none() {
            self.lines_skipped += 1;
        }
    }

    fn add_row(&mut self, cells: &[&str]) -> Option<()> {
        let columns = self.columns.filter(|columns| columns.count == cells.len())?;
        let gpu = cells[columns.gpu].parse().ok().filter(|&index| index < MAX_GPUS)?;
        let [rx, tx] = [columns.received, columns.sent].map(|column| match cells[column] {
            "-" => Some(None),
            cell => cell.parse::<u32>().ok().map(|value| Some(f64::from(value))),
        });
        let values = [rx?, tx?];
        for (direction, value) in self.gpus.entry(gpu).or_default().iter_mut().zip(values) {
            direction.samples.add(value);
            direction.peak = direction.peak.max(value.unwrap_or(0.0));
        }
        self.rows += 1;
        Some(())
    }
}

impl Columns {
    fn named(names: &[&str]) -> Option<Columns> {
        let position = |name| names.iter().position(|&column| column == name);
        Some(Columns {
            count: names.len(),
            gpu: position("gpu")?,
            received: position("rxpci")?,
            sent: position("txpci")?,
        })
    }
}

impl Direction {
    fn traffic(&self, link: Option<Link>) -> Option<Traffic> {
        let spread = self.samples.spread()?;
        let of_link = |value| share(value, link?.mb_per_second);
        Some(Traffic {
            samples: spread.samples,
            idle_mb_per_second: spread.p5,
            peak_mb_per_second: self.peak,
            idle_share: of_link(spread.p5),
            peak_share: of_link(self.peak),
        })
    }
}
