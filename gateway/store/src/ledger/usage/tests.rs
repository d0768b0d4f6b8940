use std::collections::BTreeMap;

use fastrand::Rng;
use tacho_core::meter::receipt::{Flag, Outcome, Receipt, TokenSource};
use tacho_core::meter::time::Timestamp;
use tacho_core::meter::totals::{Measure, Totals};
use tacho_core::pricing::Money;
use tacho_core::quota::calendar::{Step, Window, Zone};

use super::cover::{Span, cover};
use super::scope::Detail;
use super::*;
use crate::database::Database;
use crate::ledger::{Correction, adjustments, retention, rows, tests};
use crate::migrations::{CLUSTER, SINGLE, Schema};
use crate::secrets::random_name;
use crate::sql::postgres::Server;
use crate::sql::{Connection, Row, Value};
use crate::{Actor, PostgresSettings};

const DAY_MS: i64 = 86_400_000;
/// 2027-02-20. In the 75 days from it, clocks change in every zone below that changes them.
const FIRST_MS: i64 = 1_803_081_600_000;
const ZONES: [&str; 6] = [
    "UTC",
    "Asia/Kathmandu",
    "America/New_York",
    "Australia/Lord_Howe",
    "Pacific/Chatham",
    "Africa/Cairo",
];

fn time(random: &mut Rng, grain_ms: i64) -> Timestamp {
    // Half are on the two days around a change of clocks and a month's end, where they share rows.
    let days = if random.bool() { 0..75 * DAY_MS } else { 39 * DAY_MS..44 * DAY_MS };
    Timestamp::from_unix_us((FIRST_MS + random.i64(days) / grain_ms * grain_ms) * 1000)
}

fn pick(random: &mut Rng, names: &[&str]) -> String {
    names[random.usize(..names.len())].into()
}

fn receipts(random: &mut Rng, count: usize) -> Vec<Receipt> {
    let one = |_| {
        let grain_ms = [1, 900_000][random.usize(..2)];
        let mut receipt = tests::receipt(time(random, grain_ms).unix_us() / 1000);
        receipt.key_id = pick(random, &["a1", "a2", "b1"]).into();
        receipt.tenant = receipt.key_id[..1].into();
        receipt.model = pick(random, &["m", "m2"]).into();
        receipt.upstream = pick(random, &["u", "v"]).into();
        receipt.end_user =
            Some(pick(random, &["", "x", "x\0y", "日本"])).filter(|text| !text.is_empty());
        let tags =
            [("team", "a"), ("team", ""), ("env", "\"")].into_iter().filter(|_| random.bool());
        receipt.tags = tags.map(|(name, value)| (name.into(), value.into())).collect();
        receipt.outcome = if random.bool() { Outcome::Ok } else { Outcome::Cancelled };
        receipt.price = receipt.price.filter(|_| random.u8(..4) > 0);
        let mut tokens = receipt.tokens;
        tokens.input = Some(random.u64(5..1_000));
        tokens.cached_input = tokens.cached_input.filter(|_| random.bool());
        match random.u8(..8) {
            0 => tokens = Default::default(),
            1 => tokens.source = Some(TokenSource::Estimated),
            2 => receipt.raise(Flag::InputEstimated),
            _ => {}
        }
        receipt.charge(tokens);
        receipt
    };
    (0..count).map(one).collect()
}

fn in_memory(schema: Schema) -> Connection {
    let connection = Connection::Sqlite(rusqlite::Connection::open_in_memory().unwrap());
    schema.migrate(&connection).unwrap();
    connection
}

/// The interop suite runs these tests again with a PostgreSQL, in which each gets a schema of its own.
fn database() -> Connection {
    let Ok(url) = std::env::var("TACHO_TEST_POSTGRES") else { return with_keys(in_memory(SINGLE)) };
    let mut settings = PostgresSettings { client: url.parse().unwrap(), tls: None };
    settings.client.ssl_mode(tokio_postgres::config::SslMode::Disable);
    let connection = Database::at(Server::new(&settings).unwrap()).connect().unwrap();
    let name = random_name::<8>("test_");
    connection.script(&format!("CREATE SCHEMA {name}; SET search_path = {name}")).unwrap();
    CLUSTER.migrate(&connection).unwrap();
    with_keys(connection)
}

fn with_keys(connection: Connection) -> Connection {
    let keys = "INSERT INTO tenants VALUES ('a', '{}', 0, NULL), ('b', '{}', 0, NULL);
                INSERT INTO keys (id, tenant, settings, created_at)
                VALUES ('a1', 'a', '{}', 0), ('a2', 'a', '{}', 0), ('b1', 'b', '{}', 0)";
    connection.script(keys).unwrap();
    connection
}

fn query(random: &mut Rng, grain_ms: i64) -> UsageQuery {
    let names = [
        "tenant", "key", "end_user", "tag", "tag:team", "model", "upstream", "hour", "day", "month",
    ];
    let group_by =
        names.iter().filter(|_| random.u8(..5) == 0).map(|name| name.parse().unwrap()).collect();
    let mut some = |names| Some(pick(random, names)).filter(|_| random.u8(..7) == 0);
    let scope = Scope {
        tenant: some(&["a", "b"]),
        key_id: some(&["a1", "none"]),
        end_user: some(&["x", "x\0y"]),
        tag: some(&["a", ""]).map(|value| ("team".into(), value)),
        model: some(&["m"]),
        upstream: some(&["v"]),
    };
    let mut ends = [(); 2].map(|()| time(random, grain_ms));
    ends.sort();
    let window = Window { start: ends[0], end: Some(ends[1]).filter(|_| random.u8(..5) > 0) };
    let zone = pick(random, &ZONES).try_into().unwrap();
    UsageQuery { scope, window, zone, group_by, after: None, limit: Some(random.usize(40..400)) }
}

/// By looking at every entry, with no rollup and no stretch of time.
fn by_hand(entries: &[Entry<'_>], query: &UsageQuery) -> BTreeMap<Vec<Option<String>>, Totals> {
    let mut groups = BTreeMap::<_, Totals>::new();
    for entry in
        entries.iter().filter(|entry| query.window.contains(entry.at) && entry.is_in(&query.scope))
    {
        let tags = entry.labels().tags();
        let mut each_tag =
            tags.iter().map(|(name, value)| Some(format!("{name}={value}"))).collect::<Vec<_>>();
        if each_tag.is_empty() || !query.group_by.contains(&Dimension::EachTag) {
            each_tag = vec![None];
        }
        for tag in each_tag {
            let given = |label: &str| (!label.is_empty()).then(|| label.to_owned());
            let labels = query.group_by.iter().map(|dimension| match dimension {
                Dimension::Tenant => given(entry.tenant),
                Dimension::Key => given(entry.key_id),
                Dimension::EndUser => given(entry.end_user),
                Dimension::EachTag => tag.clone(),
                Dimension::Tag(name) => tags.get(name).cloned(),
                Dimension::Model => given(entry.model),
                Dimension::Upstream => given(entry.upstream),
                Dimension::Time(step) => Some(query.zone.name_of(*step, entry.at)),
            });
            groups.entry(labels.collect()).or_default().add(&entry.totals);
        }
    }
    groups
}

/// Tells how many rows there were.
fn check(connection: &Connection, entries: &[Entry<'_>], mut query: UsageQuery) -> usize {
    let (expected, mut found) = (by_hand(entries, &query), BTreeMap::new());
    loop {
        let Report { rows, next } = answer(connection, query.clone()).unwrap();
        for row in rows.into_iter().filter(|row| row.totals != Totals::default()) {
            assert_eq!(found.insert(row.labels, row.totals), None, "a group came twice: {query:?}");
        }
        query.after = next;
        if query.after.is_none() {
            assert_eq!(found, expected, "{query:?}");
            return found.len();
        }
    }
}

#[test]
fn any_report_equals_the_sum_of_its_receipts_and_adjustments_before_and_after_pruning() {
    let (mut random, connection) = (Rng::with_seed(3), database());
    let receipts = receipts(&mut random, 500);
    // Batches overlap, as they do when a journal is replayed.
    for batch in receipts.windows(60).step_by(20) {
        rows::insert(&connection, &Vec::from_iter(batch)).unwrap();
    }
    let adjust = |_| {
        let correction = Correction {
            at: time(&mut random, 1),
            tenant: "a".into(),
            key_id: random.bool().then(|| "a1".into()),
            model: random.bool().then(|| "m".into()),
            tokens: random.i64(-999..999) * 2 + 1,
            cost: Money::from_billionths(random.i64(-999..999)),
            ..Correction::default()
        };
        adjustments::insert(&connection, Actor("test".into()), correction).unwrap()
    };
    let adjustments = (0..40).map(adjust).collect::<Vec<_>>();
    let entries = receipts
        .iter()
        .map(Entry::of)
        .chain(adjustments.iter().map(|adjustment| adjustment.entry()))
        .collect::<Vec<_>>();

    let rows: usize = (0..150).map(|_| check(&connection, &entries, query(&mut random, 1))).sum();
    assert!(rows > 2_000, "{rows}");

    retention::prune(&connection, Timestamp::from_unix_us(i64::MAX / 1_000), 1_000).unwrap();
    assert!(!connection.exists("SELECT 1 FROM receipts", &[]).unwrap());
    let rows: usize =
        (0..100).map(|_| check(&connection, &entries, query(&mut random, 900_000))).sum();
    assert!(rows > 1_000, "{rows}");
    let odd = UsageQuery { scope: Scope::default(), group_by: Vec::new(), ..query(&mut random, 1) };
    assert!(matches!(answer(&connection, odd), Err(ReportError::Pruned(_))));
}

#[test]
fn receipts_of_the_first_format_get_the_rollups_that_new_ones_do() {
    let receipts = receipts(&mut Rng::with_seed(4), 300);
    let first = Schema { migrations: &SINGLE.migrations[..1], ..SINGLE };
    let (new, old) = (in_memory(SINGLE), in_memory(first));
    rows::insert(&new, &Vec::from_iter(&receipts)).unwrap();
    old.execute_each(&rows::INSERT, receipts.iter().map(rows::values_of)).unwrap();
    SINGLE.migrate(&old).unwrap();

    let [new, old] = [new, old].map(|connection| {
        let read = |row: &dyn Row| (0..23).map(|column| row.get(column)).collect();
        connection.all::<Vec<Value>>("SELECT * FROM usage", &[], read).unwrap()
    });
    assert!(new.len() > 1_000);
    assert_eq!(old, new);
}

#[test]
fn ten_thousand_billionths_sum_exactly() {
    let (connection, receipt) = (database(), tests::receipt(FIRST_MS));
    let thousand = (0..1_000).map(|_| Entry::of(&receipt)).collect::<Vec<_>>();
    (0..10).for_each(|_| add(&connection, &thousand).unwrap());
    let all_time = Window { start: Timestamp::default(), end: None };
    assert_eq!(total(&connection, &Scope::default(), all_time).unwrap()[Measure::Cost], 10_000);
}

#[test]
fn a_month_in_tokyo_is_a_month_and_two_edges() {
    let zone = Zone::try_from("Asia/Tokyo".to_owned()).unwrap();
    let month = zone.step_at(Step::Month, Timestamp::from_unix_us(FIRST_MS * 1000));
    let pieces = cover(month.start.unix_us()..month.end.unwrap().unix_us(), Detail::Tenant.spans());
    let hours = |piece: &super::cover::Piece| {
        (piece.span, (piece.times.end - piece.times.start) / 3_600_000_000, piece.is_subtracted)
    };
    let expected = [
        (Some(Span::Month), 28 * 24, false),
        (Some(Span::Hour), 9, false),
        (Some(Span::Hour), 9, true),
    ];
    assert_eq!(pieces.iter().map(hours).collect::<Vec<_>>(), expected);
}

#[test]
fn the_hour_that_is_lived_twice_has_two_names() {
    let zone = Zone::try_from("America/New_York".to_owned()).unwrap();
    let name =
        |time: &str| zone.name_of(Step::Hour, time.parse::<jiff::Timestamp>().unwrap().into());
    assert_eq!(
        ["2026-11-01T05:59:59Z", "2026-11-01T06:00:00Z"].map(name),
        ["2026-11-01T01:00:00-04:00", "2026-11-01T01:00:00-05:00"]
    );
}
