//! A usage report as JSON and as CSV, which have the same columns.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, json_schema};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use strum::VariantArray;
use tacho_core::meter::totals::{Measure, Totals};
use tacho_core::pricing::{Money, Sum};
use tacho_core::quota::calendar::Zone;
use tacho_core::schema;
use tacho_store::ledger::usage::Row;

#[derive(Serialize, JsonSchema)]
pub(super) struct UsageReport {
    /// The rows, in order of time, then of the other groupings.
    pub data: Table,
    /// What to pass as `after` for the next page.
    pub next: Option<String>,
    pub currency: String,
    pub tz: Zone,
    /// Replicas that did not answer, and so may hold receipts that it lacks.
    pub silent_replicas: Vec<String>,
}

pub(super) struct Table {
    /// The names of each row's labels.
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
}

struct NamedRow<'a>(&'a [String], &'a Row);

enum Figure {
    Count(i128),
    Money(Option<Sum>),
}

impl Table {
    pub fn to_csv(&self, currency: &str) -> csv::Result<Vec<u8>> {
        let mut csv =
            csv::WriterBuilder::new().terminator(csv::Terminator::CRLF).from_writer(Vec::new());
        let names = figures(Totals::default()).map(|(name, _)| name);
        csv.write_record(self.columns.iter().map(String::as_str).chain(names).chain(["currency"]))?;
        for row in &self.rows {
            for label in &row.labels {
                csv.write_field(&*escape_formula(label.as_deref().unwrap_or_default()))?;
            }
            figures(row.totals).try_for_each(|(_, figure)| csv.write_field(figure.to_string()))?;
            csv.write_record([currency])?;
        }
        csv.into_inner().map_err(|error| error.into_error().into())
    }
}

fn figures(totals: Totals) -> impl Iterator<Item = (&'static str, Figure)> {
    let figure = move |&measure: &Measure| match measure {
        Measure::Cost => (measure.into(), Figure::Money(totals.cost().map(Sum))),
        Measure::AdjustedCost => (measure.into(), Figure::Money(Some(Sum(totals[measure])))),
        _ => (measure.into(), Figure::Count(totals[measure])),
    };
    let (counts, costs) = Measure::VARIANTS.split_at(Measure::Cost as usize);
    let total = ("total_tokens", Figure::Count(totals.tokens()));
    counts.iter().map(figure).chain([total]).chain(costs.iter().map(figure))
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. A label
/// that starts with an apostrophe gets one too, so that taking one away always gives the label back.
fn escape_formula(label: &str) -> Cow<'_, str> {
    let is_formula = label.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    if is_formula || label.starts_with(|first: char| first == '\'' || first.is_control()) {
        format!("'{label}").into()
    } else {
        label.into()
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows.iter().map(|row| NamedRow(&self.columns, row)))
    }
}

impl Serialize for NamedRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let NamedRow(columns, row) = self;
        let mut map = serializer.serialize_map(None)?;
        columns
            .iter()
            .zip(&row.labels)
            .try_for_each(|(name, label)| map.serialize_entry(name, label))?;
        for (name, figure) in figures(row.totals) {
            match figure {
                Figure::Count(count) => map.serialize_entry(name, &count)?,
                Figure::Money(sum) => map.serialize_entry(name, &sum.map(|sum| sum.to_string()))?,
            }
        }
        map.end()
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Figure::Count(count) => count.fmt(formatter),
            Figure::Money(sum) => sum.as_ref().map_or(Ok(()), |sum| sum.fmt(formatter)),
        }
    }
}

schema!(Table, |generator| {
    let described = figures(Totals::default()).map(|(name, figure)| match figure {
        Figure::Count(_) => (name.into(), serde_json::json!({"type": "integer"})),
        Figure::Money(_) => (name.into(), generator.subschema_for::<Option<Money>>().into()),
    });
    let figures = described.collect::<serde_json::Map<_, _>>();
    json_schema!({"type": "array", "items": {
        "type": "object", "required": figures.keys().collect::<Vec<_>>(), "properties": figures,
        "additionalProperties": {"type": ["string", "null"], "description": "A label for each grouping"},
    }})
});
