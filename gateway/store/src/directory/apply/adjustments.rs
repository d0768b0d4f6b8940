//! The adjustments of a manifest.
//!
//! A stored adjustment is never edited. So when an entry changes, what it last came to is reversed, at that one's own time,
//! and it is entered again. The further adjustments have its reference with `#2`, `#3` and so on.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use tacho_core::pricing::Money;

use super::{Action, AdjustmentEntry, Kind, Place, Result, Run};
use crate::directory::audit::differences;
use crate::directory::keys;
use crate::ledger::{AdjustmentError, Correction, adjustments};

impl Run<'_> {
    pub(super) fn adjustments(&mut self, entries: Vec<AdjustmentEntry>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut key_ids = HashMap::<_, Vec<Arc<str>>>::new();
        for key in keys::select(self.change.connection, "revoked_at IS NULL", &[])? {
            key_ids.entry((key.tenant.to_string(), key.settings.name)).or_default().push(key.id);
        }
        for (position, AdjustmentEntry { key_name, is_dated, mut correction }) in
            entries.into_iter().enumerate()
        {
            let place = Place("adjustments", position);
            let reference = correction.reference.take().unwrap_or_default();
            let (count, latest) = self.entered_under(&correction.tenant, &reference)?;
            let nothing = Correction { at: correction.at, ..Correction::default() };
            let before = latest.as_ref().unwrap_or(&nothing);
            let changes = differences(&amounts(before, is_dated), &amounts(&correction, is_dated));
            if changes.is_empty() {
                continue;
            }
            self.require_tenant(&correction.tenant, place)?;
            if key_name.is_some() {
                let Some([id]) =
                    key_ids.get(&(correction.tenant.clone(), key_name)).map(Vec::as_slice)
                else {
                    return Err(place.fault("key", "must be the name of one key of the tenant"));
                };
                correction.key_id = Some(id.clone());
            }
            let action = if latest.is_some() { Action::Update } else { Action::Create };
            let key_id = correction.key_id.clone().filter(|_| !self.options.dry_run);
            self.note(
                action,
                Kind::Adjustment,
                &correction.tenant,
                Some(reference.clone()),
                key_id,
                changes,
            );
            for (number, correction) in
                (count + 1..).zip(latest.map(reversal).into_iter().chain([correction]))
            {
                self.enter(
                    Correction { reference: Some(numbered(&reference, number)), ..correction },
                    place,
                )?;
            }
        }
        Ok(())
    }

    /// How many adjustments an entry has led to, and the last of them.
    fn entered_under(&self, tenant: &str, reference: &str) -> Result<(usize, Option<Correction>)> {
        let (mut count, mut latest) = (0, None);
        while let Some(next) = adjustments::with_reference(
            self.change.connection,
            tenant,
            &numbered(reference, count + 1),
        )? {
            count += 1;
            latest = Some(next.correction);
        }
        Ok((count, latest))
    }

    fn enter(&self, correction: Correction, place: Place) -> Result<()> {
        match adjustments::check_and_insert(
            self.change.connection,
            self.change.actor.clone(),
            correction,
        ) {
            Ok(_) => Ok(()),
            Err(AdjustmentError::Store(error)) => Err(error.into()),
            Err(error) => Err(place.fault("reference", format!("cannot be entered: {error}"))),
        }
    }
}

/// What is compared. The time of an adjustment of nothing makes no difference.
fn amounts(correction: &Correction, is_dated: bool) -> Value {
    let Correction { tokens, cost, at, .. } = correction;
    let has_amount = *tokens != 0 || cost.billionths() != 0;
    json!({"tokens": tokens, "cost": cost, "at": (is_dated && has_amount).then_some(at)})
}

fn reversal(entered: Correction) -> Correction {
    Correction {
        tokens: -entered.tokens,
        cost: Money::from_billionths(-entered.cost.billionths()),
        reason: format!("Reverses {}", entered.reference.as_deref().unwrap_or_default()),
        ..entered
    }
}

fn numbered(reference: &str, number: usize) -> String {
    if number == 1 { reference.into() } else { format!("{reference}#{number}") }
}
