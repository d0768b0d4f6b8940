//! The stretch of time that a report covers.

use std::ops::Range;
use std::time::Duration;

use tacho_core::api::error::ApiError;
use tacho_core::meter::time::Timestamp;
use tacho_core::quota::calendar::Zone;
use tacho_store::wall_clock;

use crate::admin::fields::Time;
use crate::app::Gateway;

pub(in crate::admin) const DAY: Duration = Duration::from_secs(24 * 3_600);

/// It ends by now and begins where receipts are still kept, since any other time would look idle. Without `from`, it is
/// a day, or as much of that as `tenant`, or any, has had receipts.
pub(super) async fn resolve(
    gateway: &Gateway,
    tenant: Option<String>,
    from: Option<Time>,
    to: Option<Time>,
) -> Result<Range<Timestamp>, ApiError> {
    let ledger = &gateway.store.ledger;
    let now = wall_clock::now();
    let [from, to] = [from, to].map(|time| Some(time?.in_zone(&Zone::default())));
    let end = to.map_or(now, |to| to.min(now)).max(Timestamp::default());
    let start = match from {
        Some(from) => from,
        None => {
            gateway.gather_receipts().await;
            end.before(DAY).max(
                ledger.first_start(tenant).await?.unwrap_or(gateway.started_at).to_millisecond(),
            )
        }
    };
    Ok(start.max(ledger.pruned_before().await?.unwrap_or_default()).min(end)..end)
}

pub(super) fn microseconds(period: &Range<Timestamp>) -> Range<i64> {
    period.start.unix_us()..period.end.unix_us()
}
