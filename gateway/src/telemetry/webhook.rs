//! Sends warnings to the operator's webhook, signed as Standard Webhooks has it.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Uri};
use ring::hmac;
use serde_json::json;
use tacho_store::wall_clock;
use tacho_store::{StoreError, StoredWarning, Warning, Warnings};

use super::Metrics;
use crate::config::WebhookSettings;
use crate::net::Client;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Only the status is used, and a receiver has no reason to say much.
const MAX_REPLY_BYTES: usize = 1 << 20;

/// The wait doubles from a second to an hour, so these take about a day.
const MAX_ATTEMPTS: u32 = 36;
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub struct Webhook {
    url: String,
    key: hmac::Key,
}

impl Webhook {
    pub fn new(WebhookSettings { url, signing_key }: WebhookSettings) -> Webhook {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &signing_key);
        Webhook { url, key }
    }

    /// Delivers warnings one at a time, until none is due.
    pub async fn deliver_due(&self, outbox: &Warnings, metrics: &Metrics) {
        while let Ok(Some(due)) = outbox.claim_due(TIMEOUT + TIMEOUT / 2).await {
            if let Err(error) = self.attempt(due, outbox, metrics).await {
                tracing::warn!(
                    "a call of the webhook could not be noted, and will be repeated: {error}"
                );
                // Without this wait, a full disk would have the same warning sent without pause.
                return tokio::time::sleep(Duration::from_secs(60)).await;
            }
        }
    }

    async fn attempt(
        &self,
        StoredWarning { warning, attempts, seq, .. }: StoredWarning,
        outbox: &Warnings,
        metrics: &Metrics,
    ) -> Result<(), StoreError> {
        let id = &warning.id;
        let sent = self.send(&warning).await;
        let now = wall_clock::now();
        let Err(cause) = sent else {
            metrics.count_webhook_call("delivered");
            return outbox.note_attempt(seq, Some(now), None).await;
        };
        let wait = Duration::from_secs(2_u64.saturating_pow(attempts)).min(LONGEST_WAIT);
        let wait = Some(wait).filter(|_| attempts + 1 < MAX_ATTEMPTS);
        let sequel = wait.map_or("given up".into(), |wait| format!("tried again in {wait:?}"));
        tracing::warn!("the webhook did not take {id}, which is {sequel}: {cause}");
        metrics.count_webhook_call(if wait.is_some() { "failed" } else { "given_up" });
        outbox.note_attempt(seq, None, wait.map(|wait| now.after(wait))).await
    }

    async fn send(&self, warning: &Warning) -> Result<(), String> {
        let body = json!({"type": "budget.warning", "timestamp": warning.at, "data": warning});
        let body = body.to_string();
        let now = crate::clock::unix_seconds();
        let signature = hmac::sign(&self.key, format!("{}.{now}.{body}", warning.id).as_bytes());
        // The errors do not quote the URL, which may hold a secret.
        let url: Uri = self.url.parse().map_err(|_| "its URL is not valid")?;
        let client = Client::for_url(&url)?;
        let request = Request::post(url)
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &warning.id)
            .header("webhook-timestamp", now)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
            .body(Bytes::from(body))
            .map_err(|error| error.to_string())?;
        match client.fetch(request, TIMEOUT, MAX_REPLY_BYTES).await {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(format!("it answered {}", reply.status())),
            Err(error) => Err(error.to_string()),
        }
    }
}
