//! A usage report as JSON and as CSV, which have the same columns.

use std::sync::Arc;

use schemars::{JsonSchema, json_schema};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::{Measure, Totals};
use tacho_core::pricing::{Money, Sum};
use tacho_core::quota::calendar::Zone;
use tacho_core::schema;
use tacho_store::Directory;
use tacho_store::ledger::usage::{Dimension, Row};

use crate::admin::csv::CsvWriter;

/// The figures of a row, in the order of the CSV's columns. `None` is the total of tokens.
const FIGURES: [Option<Measure>; 18] = [
    Some(Measure::Requests),
    Some(Measure::OkRequests),
    Some(Measure::UnpricedRequests),
    Some(Measure::InputTokens),
    Some(Measure::CachedInputTokens),
    Some(Measure::CacheWriteTokens),
    Some(Measure::CachedUnknownTokens),
    Some(Measure::OutputTokens),
    Some(Measure::ReasoningTokens),
    Some(Measure::EstimatedInputTokens),
    Some(Measure::EstimatedOutputTokens),
    Some(Measure::AdjustedTokens),
    None,
    Some(Measure::Cost),
    Some(Measure::AdjustedCost),
    Some(Measure::UnpricedUsageRequests),
    Some(Measure::UnpricedUsageCost),
    Some(Measure::ProviderCost),
];

/// How many figures come before `currency`. Programs may read columns by position, so new ones go at the end.
const FIGURES_BEFORE_CURRENCY: usize = 15;

#[derive(Serialize, JsonSchema)]
pub(super) struct UsageReport {
    /// The rows, in order of time, then of the other groupings.
    pub data: Table,
    /// What to pass as `after` for the next page.
    pub next: Option<String>,
    pub currency: String,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub tz: Zone,
    /// Replicas that did not answer, and so may hold receipts that it lacks.
    pub silent_replicas: Vec<String>,
}

/// What all rows of a report have in common.
pub(super) struct Layout {
    pub group_by: Vec<Dimension>,
    pub currency: String,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub zone: Zone,
    /// It has the names of keys.
    pub directory: Directory,
}

pub(super) struct Table {
    pub layout: Arc<Layout>,
    pub rows: Vec<Row>,
}

struct NamedRow<'a> {
    layout: &'a Layout,
    label_names: &'a [String],
    row: &'a Row,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Figure {
    Count(i128),
    Money(Option<Sum>),
}

impl Layout {
    pub fn has(&self, dimension: &Dimension) -> bool {
        self.group_by.contains(dimension)
    }

    pub fn label<'a>(&self, row: &'a Row, dimension: &Dimension) -> Option<&'a str> {
        row.labels[self.group_by.iter().position(|known| known == dimension)?].as_deref()
    }

    pub fn key_name(&self, row: &Row) -> Option<String> {
        self.directory.key_name(self.label(row, &Dimension::Key)?)
    }

    pub fn write_heading(&self, csv: &mut CsvWriter) {
        let mut names: Vec<&str> = figures(&Totals::default()).map(|(name, _)| name).collect();
        names.insert(FIGURES_BEFORE_CURRENCY, "currency");
        names.extend(self.has(&Dimension::Unit).then_some("quantity"));
        names.extend(self.has(&Dimension::Key).then_some("key_name"));
        names.extend(["from", "to", "tz"]);
        csv.heading(
            self.group_by.iter().map(Dimension::to_string).chain(names.into_iter().map(Into::into)),
        );
    }

    pub fn write_rows(&self, csv: &mut CsvWriter, rows: &[Row]) {
        let [from, to] =
            [self.from, self.to].map(|time| time.map(|time| time.to_string()).unwrap_or_default());
        let period = [from, to, self.zone.clone().into()];
        for row in rows {
            for label in &row.labels {
                csv.label(label.as_deref());
            }
            for (position, (_, figure)) in figures(&row.totals).enumerate() {
                if position == FIGURES_BEFORE_CURRENCY {
                    csv.field(&self.currency);
                }
                match figure {
                    Figure::Count(count) => csv.figure(Some(count)),
                    Figure::Money(sum) => csv.figure(sum),
                }
            }
            if self.has(&Dimension::Unit) {
                csv.figure(row.quantity);
            }
            if self.has(&Dimension::Key) {
                csv.label(self.key_name(row).as_deref());
            }
            for text in &period {
                csv.field(text);
            }
            csv.end_row();
        }
    }
}

fn figures(totals: &Totals) -> impl Iterator<Item = (&'static str, Figure)> {
    FIGURES.into_iter().map(|measure| {
        let Some(measure) = measure else {
            return ("total_tokens", Figure::Count(totals.tokens()));
        };
        let sum = totals[measure];
        let figure = match measure {
            Measure::Cost => Figure::Money(totals.cost().map(Sum)),
            Measure::AdjustedCost | Measure::UnpricedUsageCost => Figure::Money(Some(Sum(sum))),
            // Most providers report none, which is not a cost of zero.
            Measure::ProviderCost => Figure::Money((sum != 0).then_some(Sum(sum))),
            _ => Figure::Count(sum),
        };
        (measure.into(), figure)
    })
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let layout = &*self.layout;
        let label_names: Vec<String> = layout.group_by.iter().map(Dimension::to_string).collect();
        serializer.collect_seq(self.rows.iter().map(|row| NamedRow {
            layout,
            label_names: &label_names,
            row,
        }))
    }
}

impl Serialize for NamedRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let NamedRow { layout, label_names, row } = self;
        let mut map = serializer.serialize_map(None)?;
        for (name, label) in label_names.iter().zip(&row.labels) {
            map.serialize_entry(name, label)?;
        }
        if layout.has(&Dimension::Key) {
            map.serialize_entry("key_name", &layout.key_name(row))?;
        }
        if layout.has(&Dimension::Unit) {
            map.serialize_entry("quantity", &row.quantity)?;
        }
        for (name, figure) in figures(&row.totals) {
            map.serialize_entry(name, &figure)?;
        }
        map.end()
    }
}

schema!(Table, |generator| {
    let no_usage = Totals::default();
    let described = figures(&no_usage).map(|(name, figure)| match figure {
        Figure::Count(_) => (name.into(), serde_json::json!({"type": "integer"})),
        Figure::Money(_) => (name.into(), generator.subschema_for::<Option<Money>>().into()),
    });
    let mut properties = described.collect::<serde_json::Map<_, _>>();
    let required = properties.keys().cloned().collect::<Vec<_>>();
    let quantity =
        serde_json::json!({"type": ["number", "null"], "description": "With the grouping `unit`"});
    properties.insert("quantity".into(), quantity);
    json_schema!({"type": "array", "items": {
        "type": "object", "required": required, "properties": properties,
        "additionalProperties": {"type": ["string", "null"], "description": "A label for each grouping, and `key_name` with `key`"},
    }})
});
