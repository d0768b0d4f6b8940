//! The members of a receipt that are inferred. They change no count or cost.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::id::RequestId;
use super::receipt::Word;
use crate::pricing::Money;

/// An inference: why the prompt was or was not in the upstream's cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cache {
    /// hit, first_turn, tools_changed, system_changed, message_changed, settings_changed, moved, engine_restarted,
    /// evicted or unknown. Releases may add more.
    pub cause: Word,
    /// The position of the first message that differs from the previous turn's.
    pub message: Option<u32>,
    /// What a hit would have saved.
    pub lost_tokens: Option<u64>,
    pub lost_ms: Option<f64>,
    pub lost_cost: Option<Money>,
    /// The conversation's previous turn.
    pub previous: Option<RequestId>,
    /// Why the cause is unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Word>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CacheCause {
    Hit,
    FirstTurn,
    ToolsChanged,
    SystemChanged,
    MessageChanged,
    SettingsChanged,
    Moved,
    EngineRestarted,
    Evicted,
    Unknown,
}

/// Why the cause of a miss cannot be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum UnknownReason {
    NoCachedCount,
    StoreUnavailable,
    TooManyMessages,
    CacheOff,
    CachingNotRequested,
    NoBreakpoint,
    ReasoningMayBeDropped,
}

/// An inference: how this request and others on the same engine held each other up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stalls {
    /// How long its stream stood still during other requests' prefills. Null if too few events were timed.
    pub ms: Option<f64>,
    /// How long other streams stood still during its prefill, added up.
    pub caused_ms: Option<f64>,
    /// How long it stood still beside no prefill.
    pub unexplained_ms: Option<f64>,
    /// These may be other tenants' requests, so [`Receipt::published`](super::receipt::Receipt::published) drops them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(skip)]
    pub by: Vec<StalledBy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StalledBy {
    pub request: RequestId,
    pub ms: f64,
}

impl UnknownReason {
    pub fn described(self) -> &'static str {
        match self {
            UnknownReason::NoCachedCount => "the upstream gave no count of cached tokens",
            UnknownReason::StoreUnavailable => {
                "a store of the cluster could not be reached, so the previous turn was not found"
            }
            UnknownReason::TooManyMessages => "only the first 4,096 messages are compared",
            UnknownReason::CacheOff => "the engine says that its prefix cache is off",
            UnknownReason::CachingNotRequested => {
                "the previous turn wrote nothing to the cache, which this provider does only for `cache_control`"
            }
            UnknownReason::NoBreakpoint => {
                "this provider reuses a prompt only up to a `cache_control`, and the previous turn may have had none where the two part"
            }
            UnknownReason::ReasoningMayBeDropped => {
                "the messages are the same, but many chat templates drop earlier reasoning at a new question"
            }
        }
    }
}
