//! A usage report in FOCUS 1.0, the FinOps Foundation's format for cost and usage data.

use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::Measure;
use tacho_core::pricing::{Sum, Unit};
use tacho_core::quota::calendar::Step;
use tacho_store::ledger::usage::{Dimension, Row};

use super::table::Layout;
use crate::admin::csv::CsvWriter;

/// The gateway is what issues the bill that its tenants get.
const ISSUER: &str = "Tacho";

const COLUMNS: [&str; 33] = [
    "BillingAccountId",
    "BillingAccountName",
    "SubAccountId",
    "SubAccountName",
    "BillingCurrency",
    "BillingPeriodStart",
    "BillingPeriodEnd",
    "ChargePeriodStart",
    "ChargePeriodEnd",
    "ChargeCategory",
    "ChargeClass",
    "ChargeFrequency",
    "ChargeDescription",
    "BilledCost",
    "EffectiveCost",
    "ContractedCost",
    "ListCost",
    "ConsumedQuantity",
    "ConsumedUnit",
    "PricingQuantity",
    "PricingUnit",
    "InvoiceIssuerName",
    "ProviderName",
    "PublisherName",
    "ServiceCategory",
    "ServiceName",
    "SkuId",
    "Tags",
    "x_Unit",
    "x_Model",
    "x_EndUser",
    "x_UnpricedRequests",
    "x_UnpricedUsageCost",
];

/// Adds to the groupings that were asked for those that every row needs.
pub(super) fn complete(group_by: &mut Vec<Dimension>) -> Result<(), ApiError> {
    if group_by.contains(&Dimension::EachTag) {
        let problem = "may not have `tag` in FOCUS, since usage with two tags would be billed twice; use tag:NAME";
        return Err(ApiError::in_field(Code::InvalidValue, "group_by", problem));
    }
    if group_by.contains(&Dimension::Session) {
        let problem = "may not have `session` in FOCUS, which has no column for it";
        return Err(ApiError::in_field(Code::InvalidValue, "group_by", problem));
    }
    if !group_by.iter().any(|dimension| matches!(dimension, Dimension::Time(_))) {
        group_by.push(Dimension::Time(Step::Day));
    }
    for needed in [Dimension::Tenant, Dimension::ServedModel, Dimension::Upstream, Dimension::Unit]
    {
        if !group_by.contains(&needed) {
            group_by.push(needed);
        }
    }
    Ok(())
}

pub(super) fn write_heading(csv: &mut CsvWriter) {
    csv.heading(COLUMNS);
}

pub(super) fn write_rows(layout: &Layout, csv: &mut CsvWriter, rows: &[Row]) {
    // Requests that used nothing, and adjustments of tokens alone, are no charge.
    for row in rows.iter().filter(|row| row.quantity.is_some() || row.totals[Measure::Cost] != 0) {
        write_row(layout, csv, row);
    }
}

fn write_row(layout: &Layout, csv: &mut CsvWriter, row: &Row) {
    let label = |dimension| layout.label(row, &dimension);
    let (tenant, model) = (label(Dimension::Tenant), label(Dimension::ServedModel));
    let unit = label(Dimension::Unit).and_then(|name| name.parse::<Unit>().ok());
    for text in [tenant, tenant, label(Dimension::Key), layout.key_name(row).as_deref()] {
        csv.label(text);
    }
    csv.field(&layout.currency);

    let [start, end] = [row.times.start, row.times.end].map(Timestamp::from_unix_us);
    let month = layout.zone.step_at(Step::Month, start);
    for time in [month.start, month.end.unwrap_or(end), start, end] {
        csv.field(format!("{:.0}", jiff::Timestamp::from(time)));
    }

    let (category, frequency) =
        if unit.is_some() { ("Usage", "Usage-Based") } else { ("Adjustment", "One-Time") };
    for text in [category, "", frequency] {
        csv.field(text);
    }
    let what = label(Dimension::Unit).unwrap_or("adjustments");
    csv.label(Some(&model.map_or(what.into(), |model| format!("{model}: {what}"))));
    // Tacho knows one price for each unit, so there is no discount that would tell the four costs apart.
    let cost = Sum(row.totals[Measure::Cost]).to_string();
    for _ in 0..4 {
        csv.field(&cost);
    }
    for _ in 0..2 {
        csv.figure(row.quantity);
        csv.figure(unit.map(Unit::noun));
    }

    let upstream = label(Dimension::Upstream).unwrap_or(ISSUER);
    let sku = model.zip(unit).map(|(model, unit)| format!("{model}/{unit}"));
    for text in [ISSUER, upstream, upstream, "AI and Machine Learning", model.unwrap_or(ISSUER)] {
        csv.label(Some(text));
    }
    csv.label(sku.as_deref());
    csv.figure(tags(layout, row));
    for dimension in [Dimension::Unit, Dimension::Model, Dimension::EndUser] {
        csv.label(label(dimension));
    }
    csv.figure(Some(row.totals[Measure::UnpricedRequests]));
    csv.figure(Some(Sum(row.totals[Measure::UnpricedUsageCost])));
    csv.end_row();
}

/// The row's tags as a JSON object, if it has any.
fn tags(layout: &Layout, row: &Row) -> Option<serde_json::Value> {
    let tags = layout.group_by.iter().zip(&row.labels).filter_map(|pair| match pair {
        (Dimension::Tag(name), Some(value)) => Some((name.clone(), value.as_str().into())),
        _ => None,
    });
    let tags: serde_json::Map<_, _> = tags.collect();
    (!tags.is_empty()).then(|| tags.into())
}
