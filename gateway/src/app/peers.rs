//! What only the replica that has a request knows. Each call here covers the whole cluster, or a single node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::responses::kept::Name;
use tacho_core::meter::id::RequestId;
use tacho_core::meter::receipt::Receipt;
use tacho_store::StoreError;
use tacho_store::ledger::Running;
use tokio::sync::Semaphore;

use super::Gateway;
use crate::clock::until;
use crate::cluster::{Cluster, ClusterEvent};
use crate::telemetry::{BudgetRefusal, Refused, TenantScope};
use crate::upstream::{Released, SessionDigest, Upstream};

/// A replica that has frozen is waited for so long. One that has died is not.
const TIMEOUT: Duration = Duration::from_secs(1);
const SHIP_TIMEOUT: Duration = Duration::from_millis(2_500);
/// The wait for a replica to delete a session. Its engine answers between steps, and a prefill step may take seconds.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the deletion of a session waits for a permit.
const DELETION_WAIT: Duration = Duration::from_secs(2);

/// Shorter than `TIMEOUT`, since a replica may wait so long before it answers.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(500);

const ANSWERS_AT_ONCE: usize = 256;

/// A release that does not know a question answers null, which is left out.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum PeerRequest {
    Ship,
    Receipt(RequestId),
    Running { tenant: Option<String>, after: Option<RequestId>, most: usize },
    WithoutReceipt(RequestId),
    Stop(RequestId),
    Refusals { tenant: Option<String>, before: u64, most: u32 },
    BudgetRefusals(Vec<TenantScope>),
    ForgetName { tenant: String, end_user: String },
    Load,
    KeptResponses(Vec<Name>),
    ForgetResponses(Vec<Name>),
    DeleteSession { tenant: String, session: SessionDigest },
}

/// What is known of a request.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KnownRequest {
    Ended(Arc<Receipt>),
    Running(Running),
    Refused(Refused),
}

impl KnownRequest {
    /// Its tenant and its end user. `None` for a refusal of a caller who had no valid key.
    pub fn owner(&self) -> Option<(&str, Option<&str>)> {
        match self {
            KnownRequest::Ended(receipt) => Some((&receipt.tenant, receipt.end_user.as_deref())),
            KnownRequest::Running(running) => Some((&running.tenant, running.end_user.as_deref())),
            KnownRequest::Refused(refused) => {
                Some((refused.tenant.as_deref()?, refused.end_user.as_deref()))
            }
        }
    }
}

/// The load of one upstream.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    pub in_flight: u32,
    pub queued: usize,
}

impl Gateway {
    /// Has the other replicas ship what has ended by now. It gives the id of each that answers, and whether it has.
    pub async fn gather_receipts(&self) -> Vec<(String, bool)> {
        self.ask_others(&PeerRequest::Ship).await
    }

    /// The same, for a bill. It names those that are silent, and fails if one says that it is behind.
    pub async fn gather_all_receipts(&self) -> Result<Vec<String>, StoreError> {
        let Some(membership) = &self.store.membership else { return Ok(Vec::new()) };
        let mut listed = membership.replicas().await?;
        let answers = self.gather_receipts().await;
        if !answers.iter().all(|(_, has_shipped)| *has_shipped) {
            return Err(StoreError::Behind);
        }
        listed.retain(|replica| {
            replica.id != membership.replica_id && answers.iter().all(|(id, _)| *id != replica.id)
        });
        Ok(listed.into_iter().map(|replica| replica.name).collect())
    }

    /// Waits, though not for long, until every replica has stored the receipts of the requests that have ended.
    pub async fn flush_receipts(&self) {
        tokio::join!(self.gather_receipts(), self.store.ledger.catch_up());
    }

    /// As a tenant may see it.
    pub async fn receipt(&self, id: &str) -> Result<Option<Receipt>, ApiError> {
        let stored = self.stored_receipt(id).await?;
        Ok(stored.map(|receipt| Arc::unwrap_or_clone(receipt).published()))
    }

    async fn stored_receipt(&self, id: &str) -> Result<Option<Arc<Receipt>>, ApiError> {
        let Ok(id) = id.parse() else { return Ok(None) };
        match self.store.ledger.get(id).await {
            Ok(None) | Err(_) if self.cluster.is_some() => {}
            found => return Ok(found?),
        }
        match self.ask_others::<Receipt>(&PeerRequest::Receipt(id)).await.pop() {
            Some(receipt) => Ok(Some(receipt.into())),
            // The receipt may have been shipped meanwhile.
            None => Ok(self.store.ledger.get(id).await?),
        }
    }

    /// A request may end meanwhile, so its receipt is looked for last.
    pub async fn find_request(&self, id: &str) -> Result<Option<KnownRequest>, ApiError> {
        let Ok(parsed) = id.parse() else { return Ok(None) };
        let found = match self.without_receipt_here(parsed).await {
            None => self.ask_others(&PeerRequest::WithoutReceipt(parsed)).await.pop(),
            here => here,
        };
        match found {
            None => Ok(self.stored_receipt(id).await?.map(KnownRequest::Ended)),
            found => Ok(found),
        }
    }

    /// Oldest first.
    pub async fn running_anywhere(
        &self,
        tenant: Option<String>,
        after: Option<RequestId>,
        most: usize,
    ) -> Vec<Running> {
        let mut all = self.running_here(tenant.as_deref(), after, most);
        let others =
            self.ask_others::<Vec<Running>>(&PeerRequest::Running { tenant, after, most }).await;
        all.extend(others.into_iter().flatten());
        all.sort_unstable_by_key(|request| request.id);
        all
    }

    /// Cancels a request, and tells whether it was running.
    pub async fn stop_anywhere(&self, id: RequestId) -> bool {
        self.stop(id) || self.ask_others(&PeerRequest::Stop(id)).await.contains(&true)
    }

    /// Newest first, each with its number.
    pub async fn refusals(
        &self,
        tenant: Option<String>,
        before: u64,
        most: u32,
    ) -> Vec<(u64, Refused)> {
        let mut all = self.telemetry.refusals.latest(tenant.as_deref(), before, most);
        let others =
            self.ask_others::<Vec<_>>(&PeerRequest::Refusals { tenant, before, most }).await;
        all.extend(others.into_iter().flatten());
        all.sort_unstable_by_key(|(number, _)| std::cmp::Reverse(*number));
        all
    }

    /// Each replica's latest refusal by the budgets of each of these scopes.
    pub async fn budget_refusals(&self, scopes: Vec<TenantScope>) -> Vec<BudgetRefusal> {
        let mut all = self.telemetry.refusals.by_budgets.of(&scopes);
        if !scopes.is_empty() {
            let others = self.ask_others::<Vec<_>>(&PeerRequest::BudgetRefusals(scopes)).await;
            all.extend(others.into_iter().flatten());
        }
        all
    }

    /// Takes an end user's name out of the refusals, and out of the receipts of running requests.
    pub(super) async fn forget_name_anywhere(&self, tenant: String, end_user: String) {
        self.forget_name_here(&tenant, &end_user);
        self.ask_others::<bool>(&PeerRequest::ForgetName { tenant, end_user }).await;
    }

    /// What other replicas keep under these names, each with its position among them, and still sealed.
    pub(super) async fn kept_elsewhere(&self, names: Vec<Name>) -> Vec<(usize, String)> {
        let answers: Vec<Vec<_>> = self.ask_others(&PeerRequest::KeptResponses(names)).await;
        answers.into_iter().flatten().collect()
    }

    pub(super) async fn forget_responses_elsewhere(&self, names: Vec<Name>) {
        self.ask_others::<bool>(&PeerRequest::ForgetResponses(names)).await;
    }

    /// Frees what a session has cached in Tacho's own engines. Other replicas are asked only for those in their process.
    pub async fn delete_session(
        &self,
        tenant: &str,
        session: SessionDigest,
    ) -> Result<Released, ApiError> {
        let busy = |_| ApiError::new(Code::Overloaded, "Too many sessions are being deleted.");
        let acquired = tokio::time::timeout(DELETION_WAIT, self.session_deletions.acquire());
        let _permit = acquired.await.map_err(busy)?;
        let registry = &self.setup().registry;
        let here = registry.delete_session(tenant, &session, |_| true);
        let elsewhere = async {
            let query =
                PeerRequest::DeleteSession { tenant: tenant.into(), session: session.clone() };
            let has_own = registry.upstreams.iter().any(|upstream| upstream.is_in_process());
            let Some(cluster) = self.cluster.as_ref().filter(|_| has_own) else {
                return Released::NOTHING;
            };
            let (answers, is_complete) = cluster.peers.ask_all(json!(query), STEP_TIMEOUT).await;
            Released::sum(
                answers.into_iter().chain((!is_complete).then_some(Released::UNCONFIRMED)),
            )
        };
        let (here, elsewhere) = tokio::join!(here, elsewhere);
        Ok(Released::sum([here, elsewhere]))
    }

    /// Each other replica's load, by upstream.
    pub async fn load_elsewhere(&self) -> Vec<BTreeMap<Arc<str>, Load>> {
        self.ask_others(&PeerRequest::Load).await
    }

    /// Answers the other replicas' requests. It never returns.
    pub(super) async fn answer_peers(self: &Arc<Self>, cluster: &Arc<Cluster>) {
        let room = Arc::new(Semaphore::new(ANSWERS_AT_ONCE));
        while let Some(event) = cluster.next_event().await {
            match (event, room.clone().try_acquire_owned()) {
                (ClusterEvent::Released(tenant), _) => self.limiter.wake(&tenant),
                (ClusterEvent::SlotFree(engine), _) => {
                    self.setup().registry.dispatcher.report_soon(&engine)
                }
                (ClusterEvent::Timelines(updates), _) => {
                    let setup = self.setup();
                    for (name, update) in updates {
                        if let Some(upstream) = setup.registry.upstream(&name) {
                            upstream.timeline.merge(update);
                        }
                    }
                }
                (ClusterEvent::PeerRequest(message), Ok(place)) => {
                    let gateway = self.clone();
                    let cluster = cluster.clone();
                    tokio::spawn(async move {
                        let answer = gateway.answer(&message.body).await;
                        cluster.peers.answer(message, answer).await;
                        drop(place);
                    });
                }
                (ClusterEvent::PeerRequest(_), Err(_)) => {}
            }
        }
    }

    async fn answer(&self, query: &Value) -> Value {
        let Ok(query) = PeerRequest::deserialize(query) else { return Value::Null };
        match query {
            PeerRequest::Ship => {
                let id = self.store.membership.as_ref().map(|membership| &membership.replica_id);
                let (has_shipped, _) =
                    tokio::join!(self.store.ledger.catch_up(), self.store_refusals());
                json!((id, has_shipped))
            }
            PeerRequest::Receipt(id) => json!(self.store.ledger.get_unshipped(id).await.ok()),
            PeerRequest::Running { tenant, after, most } => {
                json!(self.running_here(tenant.as_deref(), after, most))
            }
            PeerRequest::WithoutReceipt(id) => json!(self.without_receipt_here(id).await),
            PeerRequest::Stop(id) => json!(self.stop(id)),
            PeerRequest::Refusals { tenant, before, most } => {
                json!(self.telemetry.refusals.latest(tenant.as_deref(), before, most))
            }
            PeerRequest::BudgetRefusals(scopes) => {
                json!(self.telemetry.refusals.by_budgets.of(&scopes))
            }
            PeerRequest::ForgetName { tenant, end_user } => {
                self.forget_name_here(&tenant, &end_user);
                json!(true)
            }
            PeerRequest::KeptResponses(names) => json!(self.sealed_responses(&names)),
            PeerRequest::ForgetResponses(names) => {
                self.forget_responses_here(&names);
                json!(true)
            }
            PeerRequest::DeleteSession { tenant, session } => {
                let registry = &self.setup().registry;
                json!(registry.delete_session(&tenant, &session, Upstream::is_in_process).await)
            }
            // The new process counts this one's slots already.
            PeerRequest::Load if self.handover.is_underway() => Value::Null,
            PeerRequest::Load => {
                let setup = self.setup();
                let views = setup.registry.upstreams.iter().map(|upstream| upstream.view());
                json!(
                    views
                        .map(|view| {
                            (view.name, Load { in_flight: view.in_flight, queued: view.queued })
                        })
                        .collect::<BTreeMap<_, _>>()
                )
            }
        }
    }

    async fn ask_others<A: DeserializeOwned>(&self, query: &PeerRequest) -> Vec<A> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let max_wait = if matches!(query, PeerRequest::Ship) { SHIP_TIMEOUT } else { TIMEOUT };
        cluster.peers.ask(json!(query), max_wait).await
    }

    async fn without_receipt_here(&self, id: RequestId) -> Option<KnownRequest> {
        if self.running.contains(id) {
            if let Some(running) = self.store.ledger.running(|receipt| receipt.id == id).pop() {
                return Some(KnownRequest::Running(running));
            }
            // It has just ended, and its receipt cannot be found until the journal has it.
            let _ =
                tokio::time::timeout(SETTLE_TIMEOUT, until(|| !self.running.contains(id))).await;
        }
        self.telemetry.refusals.get(id).map(KnownRequest::Refused)
    }

    fn forget_name_here(&self, tenant: &str, end_user: &str) {
        self.telemetry.refusals.forget_end_user(tenant, end_user);
        self.store.ledger.erase_from_running(tenant, end_user);
    }

    fn running_here(
        &self,
        tenant: Option<&str>,
        after: Option<RequestId>,
        most: usize,
    ) -> Vec<Running> {
        let is_wanted = |receipt: &Receipt| {
            tenant.is_none_or(|name| *name == *receipt.tenant) && Some(receipt.id) > after
        };
        let mut running = self.store.ledger.running(is_wanted);
        running.sort_unstable_by_key(|request| request.id);
        running.truncate(most);
        running
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::RpcMessage;

    fn assert_read_and_written<T: Serialize + DeserializeOwned>(message: Value) {
        assert_eq!(json!(T::deserialize(&message).unwrap()), message);
    }

    /// Replicas of two releases run side by side during an upgrade.
    #[test]
    fn messages_are_those_of_the_released_protocol() {
        let id = "req_066374048d2f37b1c1713698d90aa7c9";
        assert_read_and_written::<RpcMessage>(
            json!({"from": "tacho:answers:1", "number": 4, "body": "ship"}),
        );
        assert_read_and_written::<Vec<PeerRequest>>(json!([
            "ship", "load", {"receipt": id}, {"stop": id},
            {"running": {"tenant": "acme", "after": id, "most": 100}},
            {"refusals": {"tenant": null, "before": 9, "most": 100}},
        ]));
        assert_read_and_written::<Load>(json!({"in_flight": 3, "queued": 1}));
    }
}
