use std::collections::BTreeMap;

use fastrand::Rng;
use tacho_core::meter::receipt::Receipt;

use super::close::close;
use super::*;
use crate::Actor;
use crate::ledger::fixtures::*;
use crate::ledger::{adjustments, rows};

const CENT: i128 = 10_000_000;

fn closing(month: &str, zone: &str) -> Closing {
    Closing {
        month: month.parse().unwrap(),
        zone: zone.to_owned().try_into().unwrap(),
        currency: "USD".into(),
        actor: Actor::named("test"),
        now: "2028-01-01T00:00:00Z".parse::<jiff::Timestamp>().unwrap().into(),
        is_dry_run: false,
    }
}

fn billionths(amount: &str) -> i128 {
    serde_json::from_value::<Sum>(amount.into()).unwrap().0
}

fn assert_adds_up(statement: &Statement) {
    for tenant in &statement.tenants {
        let exact: i128 = tenant.rows.iter().map(|row| row.cost.0).sum();
        assert_eq!(
            tenant.rows.iter().map(|row| billionths(&row.amount)).sum::<i128>(),
            billionths(&tenant.total)
        );
        assert!((billionths(&tenant.total) - exact).abs() <= CENT / 2);
        assert!(tenant.rows.iter().all(|row| (billionths(&row.amount) - row.cost.0).abs() < CENT));
    }
    let totals = statement.tenants.iter().map(|tenant| billionths(&tenant.total));
    assert_eq!(totals.sum::<i128>(), billionths(&statement.summary.total));
}

/// Receipts and adjustments of every month keep coming while months are closed, in any order and any zones.
#[test]
fn every_line_and_adjustment_is_stated_once_under_the_month_that_it_belongs_to() {
    for seed in 0..6 {
        let (mut random, connection) = (Rng::with_seed(seed), database());
        let mut months = ["2027-02", "2027-03", "2027-04", "2027-05"];
        if seed > 1 {
            random.shuffle(&mut months);
        }
        let mut all_receipts: Vec<Receipt> = Vec::new();
        let mut all_adjustments = Vec::new();
        let mut statements: Vec<Statement> = Vec::new();
        for month in months.into_iter().chain(["2027-06"]) {
            let more = receipts(&mut random, 80, true);
            rows::insert(&connection, &Vec::from_iter(&more)).unwrap();
            all_receipts.extend(more);
            for _ in 0..5 {
                let adjustment = adjust(&mut random, &connection);
                let at = adjustment.correction.at;
                let closed = statements
                    .iter()
                    .map(|closed| &closed.summary)
                    .find(|closed| (closed.from..closed.to).contains(&at));
                assert_eq!(adjustment.corrects, closed.map(|closed| closed.month.to_string()));
                all_adjustments.push(adjustment);
            }
            statements
                .push(close(&connection, &closing(month, &pick(&mut random, &ZONES))).unwrap());
        }

        let month_of = |at: Timestamp| {
            let mut having = statements
                .iter()
                .filter(|closed| (closed.summary.from..closed.summary.to).contains(&at));
            let month = having.next().unwrap().summary.month;
            assert!(having.next().is_none());
            month
        };
        let mut unstated = BTreeMap::<_, i128>::new();
        for receipt in &all_receipts {
            for line in &receipt.lines {
                let row = (
                    month_of(receipt.started_at),
                    receipt.tenant.to_string(),
                    Some(receipt.served_model.to_string()),
                    Some(line.unit.to_string()),
                );
                *unstated.entry(row).or_default() += i128::from(line.cost.billionths());
            }
        }
        for correction in all_adjustments.iter().map(|adjustment| &adjustment.correction) {
            let row = (
                month_of(correction.at),
                correction.tenant.clone(),
                correction.model.clone(),
                None,
            );
            *unstated.entry(row).or_default() += i128::from(correction.cost.billionths());
        }
        for statement in &statements {
            assert_adds_up(statement);
            assert_eq!(
                tenants_of(&connection, &statement.summary, None).unwrap(),
                statement.tenants,
                "it is frozen"
            );
            for tenant in &statement.tenants {
                for row in &tenant.rows {
                    assert!(row.corrects.is_none_or(|month| month < statement.summary.month));
                    let month = row.corrects.unwrap_or(statement.summary.month);
                    *unstated
                        .entry((
                            month,
                            tenant.tenant.clone(),
                            row.served_model.clone(),
                            row.unit.clone(),
                        ))
                        .or_default() -= row.cost.0;
                }
            }
        }
        unstated.retain(|_, cost| *cost != 0);
        assert_eq!(unstated, BTreeMap::new());
        assert_eq!(close(&connection, &closing("2027-07", "UTC")).unwrap().tenants, []);

        let stored = adjustments::within(&connection, 0..i64::MAX).unwrap();
        let corrects = |all: Vec<crate::ledger::Adjustment>| {
            all.into_iter().map(|one| (one.id, one.corrects)).collect::<BTreeMap<_, _>>()
        };
        assert_eq!(corrects(stored), corrects(all_adjustments));
    }
}

#[test]
fn a_month_is_closed_once_and_only_after_its_end() {
    let connection = database();
    let in_new_york = closing("2027-12", "America/New_York");
    assert!(matches!(close(&connection, &in_new_york), Err(StatementError::NotEnded(_))));
    assert_eq!(
        close(&connection, &Closing { is_dry_run: true, ..in_new_york }).unwrap().summary.id,
        None
    );
    let id = close(&connection, &closing("2027-12", "Asia/Tokyo")).unwrap().summary.id;
    let again = close(&connection, &closing("2027-12", "UTC"));
    assert!(
        matches!(again, Err(StatementError::AlreadyClosed(first)) if Some(&first) == id.as_ref())
    );
}
