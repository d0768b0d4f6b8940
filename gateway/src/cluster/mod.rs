//! What replicas share through Valkey: limits, conversations' affinities and turns, upstreams' timelines, and questions to each other.

mod affinities;
mod counters;
mod peers;
mod turns;
mod valkey;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Context;
use redis::InfoDict;
use serde::{Deserialize, Serialize};
use tacho_core::explain::timeline::Update;
use tacho_core::meter::time::Timestamp;
use tacho_store::Store;
use tacho_store::cluster::Membership;
use tacho_store::wall_clock;
use tokio::sync::mpsc;

use self::affinities::AffinityTable;
pub use self::counters::{CounterReply, Counters, Query, SharedHold, Unavailable};
use self::peers::Peers;
pub use self::peers::RpcMessage;
use self::turns::SharedTurns;
use self::valkey::{Message, Session, Valkey, ValkeyUnavailable};
use crate::config::{ClusterSettings, ValkeySettings, WithoutValkey};

/// Channels.
const PEER_REQUESTS: &str = "questions";
const RELEASED: &str = "released";
const TIMELINES: &str = "timelines";

const INBOX: usize = 4_096;
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);

/// Beside the time-out, how long before a failure shows a call may have been lost.
const MARGIN: Duration = Duration::from_secs(1);

pub struct Cluster {
    pub counters: Arc<Counters>,
    pub affinities: AffinityTable,
    pub turns: SharedTurns,
    pub peers: Peers,
    pub membership: Arc<Membership>,
    pub budgets_without_valkey: WithoutValkey,
    valkey: Arc<Valkey>,
    inbox: tokio::sync::Mutex<mpsc::Receiver<Message>>,
}

pub enum ClusterEvent {
    /// Holds of this tenant have ended.
    Released(String),
    PeerRequest(RpcMessage),
    Timelines(TimelineUpdates),
}

/// By the name of the upstream.
pub type TimelineUpdates = Vec<(Arc<str>, Update)>;

#[derive(Serialize, Deserialize)]
struct TimelineMessage {
    from: String,
    updates: TimelineUpdates,
}

impl Cluster {
    /// `None` for a single node. It is run by tasks on the present runtime, and starts even if Valkey is away.
    pub async fn join(
        settings: Option<&ClusterSettings>,
        store: &Store,
    ) -> anyhow::Result<Option<Arc<Cluster>>> {
        let Some((settings, membership)) = settings.zip(store.membership.clone()) else {
            return Ok(None);
        };
        let valkey = Arc::new(Valkey::new(&settings.valkey, &membership.cluster_id)?);
        let ledger = store.ledger.clone();
        let directory = store.directory.clone();
        let (post, inbox) = mpsc::channel(INBOX);
        let cluster = Arc::new(Cluster {
            counters: Counters::new(
                valkey.clone(),
                ledger,
                directory,
                membership.clone(),
                settings.hold_lease,
            ),
            affinities: AffinityTable(valkey.clone()),
            turns: SharedTurns(valkey.clone()),
            peers: Peers::new(valkey.clone()),
            membership,
            budgets_without_valkey: settings.budgets_without_valkey,
            valkey,
            inbox: inbox.into(),
        });
        let first = match cluster.open(&post).await {
            Err(error) if valkey::is_misconfigured(&error) => {
                anyhow::bail!("cannot use Valkey: {error}")
            }
            other => other.inspect_err(|error| cluster.valkey.declare_outage(error)),
        };
        let shipments =
            cluster.membership.take_shipped_batches().context("it has joined before")?;
        let shared = cluster.clone();
        tokio::spawn(async move {
            let counters = &shared.counters;
            tokio::join!(
                shared.stay_connected(first, &post),
                shared.drop_hints_when_full(),
                counters.keep_holds_alive(),
                counters.follow_shipments(shipments),
                counters.reload_uncertain(),
            )
        });
        Ok(Some(cluster))
    }

    /// Why Valkey cannot be used, while that is so.
    pub fn outage(&self) -> Option<String> {
        self.valkey.outage()
    }

    /// Somebody must keep calling it, since answers to questions come the same way.
    pub async fn next_event(&self) -> Option<ClusterEvent> {
        let mut inbox = self.inbox.lock().await;
        loop {
            let Message { channel, payload } = inbox.recv().await?;
            if channel == self.peers.address {
                self.peers.take_answer(&payload);
            } else if channel.ends_with(RELEASED) {
                return Some(ClusterEvent::Released(String::from_utf8_lossy(&payload).into()));
            } else if channel.ends_with(TIMELINES) {
                let message = serde_json::from_slice::<TimelineMessage>(&payload).ok();
                if let Some(message) = message.filter(|message| message.from != self.peers.address)
                {
                    return Some(ClusterEvent::Timelines(message.updates));
                }
            } else if let Some(query) = self.peers.read_question(&payload) {
                return Some(ClusterEvent::PeerRequest(query));
            }
        }
    }

    /// Tells the other replicas. Without Valkey the updates are lost, and the gaps that they would explain stay unexplained.
    pub async fn publish_timelines(&self, updates: TimelineUpdates) {
        if let Ok(json) =
            serde_json::to_vec(&TimelineMessage { from: self.peers.address.clone(), updates })
        {
            let _ = self
                .valkey
                .call::<()>(redis::cmd("PUBLISH").arg(self.valkey.name(TIMELINES)).arg(json))
                .await;
        }
    }

    /// Affinities and turns are only hints, so on a server that is full they are dropped to make room for the counters.
    /// It never returns.
    async fn drop_hints_when_full(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            if self.valkey.was_full.swap(false, Ordering::Relaxed) {
                for keys in [affinities::keys(&self.valkey), turns::keys(&self.valkey)] {
                    let _ = self.valkey.call::<()>(redis::cmd("UNLINK").arg(&keys)).await;
                }
            }
        }
    }

    async fn open(&self, post: &mpsc::Sender<Message>) -> anyhow::Result<Session> {
        let channels = [
            self.valkey.name(PEER_REQUESTS),
            self.valkey.name(RELEASED),
            self.valkey.name(TIMELINES),
            self.peers.address.clone(),
        ];
        let session = self.valkey.open(&channels, post.clone()).await?;
        // PostgreSQL's time is the cluster's, and Valkey's stands in until that has been heard.
        if !wall_clock::follows_a_store() {
            let asked = Instant::now();
            if let Ok((seconds, micros)) = self.valkey.call::<(i64, i64)>(&redis::cmd("TIME")).await
            {
                wall_clock::follow(Timestamp::from_unix_us(seconds * 1_000_000 + micros), asked);
            }
        }
        if let Some(warning) = warning(&session.about) {
            tracing::warn!("Valkey: {warning}");
        }
        Ok(session)
    }

    async fn stay_connected(
        &self,
        mut session: anyhow::Result<Session>,
        post: &mpsc::Sender<Message>,
    ) {
        // The epoch that has last been told everything, and from when on it has not.
        let mut told: Option<(String, Timestamp)> = None;
        loop {
            let error = match session {
                Ok(session) => {
                    let epoch = &session.link.epoch;
                    let unheard_since = match &told {
                        Some((earlier, since)) if earlier == epoch => Some(*since),
                        None if !session.has_begun_epoch => None,
                        _ => Some(Timestamp::default()),
                    };
                    let error = self.serve(&session, unheard_since).await;
                    if !self.valkey.is_joining() {
                        let since = wall_clock::now().before(self.valkey.timeout() + MARGIN);
                        told = Some((epoch.clone(), since));
                    }
                    error
                }
                Err(error) => error,
            };
            self.valkey.declare_outage(&error);
            tokio::time::sleep(RECONNECT_PAUSE).await;
            session = self.open(post).await;
        }
    }

    async fn serve(&self, session: &Session, unheard_since: Option<Timestamp>) -> anyhow::Error {
        let join = async {
            self.counters.restore_holds(unheard_since).await?;
            self.valkey.finish_joining();
            if session.has_begun_epoch {
                self.counters.mark_all_uncertain();
            }
            Ok::<_, ValkeyUnavailable>(())
        };
        tokio::select! {
            Err(error) = self.valkey.watch(session) => error,
            Err(ValkeyUnavailable) = join => anyhow::anyhow!("it did not take this replica's holds"),
        }
    }
}

/// Tells the server's version, and what is wrong with its settings. It changes nothing.
pub async fn probe(settings: &ValkeySettings) -> anyhow::Result<(String, Option<&'static str>)> {
    let about = Valkey::new(settings, "")?.probe().await?;
    let version = about.get("valkey_version").or_else(|| about.get("redis_version"));
    Ok((version.unwrap_or_default(), warning(&about)))
}

fn warning(about: &InfoDict) -> Option<&'static str> {
    let may_evict = about.get::<u64>("maxmemory") > Some(0)
        && about
            .get::<String>("maxmemory_policy")
            .is_some_and(|policy| policy.starts_with("allkeys"));
    match (may_evict, about.contains_key(&"run_id")) {
        (true, _) => Some("it may evict the holds on budgets; set `maxmemory-policy noeviction`"),
        (_, false) => Some(
            "its INFO has no `run_id`, so writes that a failover loses go unnoticed for minutes",
        ),
        _ => None,
    }
}
