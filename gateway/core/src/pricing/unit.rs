//! The table of units: everything that a provider counts and bills.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, EnumString, IntoStaticStr, VariantArray, VariantNames};

/// Names a row of the table. The name is the unit's key in a price. Stored totals are in this order, so a new unit
/// goes at the end.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumCount,
    EnumString,
    IntoStaticStr,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Unit {
    Input,
    CachedInput,
    CacheWrite,
    Output,
    #[serde(rename = "cache_write_1h")]
    #[strum(serialize = "cache_write_1h")]
    CacheWrite1h,
    #[serde(rename = "cache_write_12h")]
    #[strum(serialize = "cache_write_12h")]
    CacheWrite12h,
    Reasoning,
    AudioInput,
    AudioOutput,
    ImageInput,
    ImageOutput,
    Second,
    Image,
    Search,
    Character,
    ToolCall,
}

pub(super) struct UnitRow {
    /// What is counted, as a bill names it.
    pub noun: &'static str,
    /// How many of it a rate is the price of.
    pub per: u32,
    /// The unit whose count includes this one's when a provider reports both. It comes earlier in the table.
    pub part_of: Option<Unit>,
    pub without_rate: WithoutRate,
    /// Its keys in a catalogue entry. Of several, the first that the entry has counts.
    pub catalog_keys: &'static [&'static str],
}

/// How usage is charged if the rate card does not name its unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WithoutRate {
    /// At the rate of the unit that it is part of, which is what providers charge then.
    Inherited,
    /// As `Inherited`, except that Claude's is twice the rate of input.
    LongCacheWrite,
    /// It stays in the line of the unit that it is part of.
    Merged,
    /// At the rate of the unit that it is part of, though providers charge more, so it is flagged.
    Nearest,
    /// At the rate of input, and flagged.
    NearestInput,
    /// It costs nothing, and is flagged.
    Unpriced,
}

const MILLION: u32 = 1_000_000;

impl Unit {
    #[rustfmt::skip]
    pub(super) const fn row(self) -> UnitRow {
        use Unit::*;
        use WithoutRate::*;
        let (noun, per, part_of, without_rate, catalog_keys): (_, _, _, _, &[&str]) = match self {
            Input         => ("Tokens", MILLION, None, Unpriced, &["input_cost_per_token"]),
            CachedInput   => ("Tokens", MILLION, Some(Input), Inherited, &["cache_read_input_token_cost", "input_cost_per_token_cache_hit"]),
            CacheWrite    => ("Tokens", MILLION, Some(Input), Inherited, &["cache_creation_input_token_cost"]),
            Output        => ("Tokens", MILLION, None, NearestInput, &["output_cost_per_token"]),
            CacheWrite1h  => ("Tokens", MILLION, Some(CacheWrite), LongCacheWrite, &["cache_creation_input_token_cost_above_1hr"]),
            CacheWrite12h => ("Tokens", MILLION, Some(CacheWrite), LongCacheWrite, &["cache_creation_input_token_cost_above_12hr"]),
            Reasoning     => ("Tokens", MILLION, Some(Output), Merged, &["output_cost_per_reasoning_token"]),
            AudioInput    => ("Tokens", MILLION, Some(Input), Nearest, &["input_cost_per_audio_token"]),
            AudioOutput   => ("Tokens", MILLION, Some(Output), Nearest, &["output_cost_per_audio_token"]),
            ImageInput    => ("Tokens", MILLION, Some(Input), Inherited, &["input_cost_per_image_token"]),
            ImageOutput   => ("Tokens", MILLION, Some(Output), Nearest, &["output_cost_per_image_token"]),
            Second        => ("Seconds", 1, None, Unpriced, &["input_cost_per_second", "input_cost_per_audio_per_second", "output_cost_per_second"]),
            Image         => ("Images", 1, None, Unpriced, &["output_cost_per_image"]),
            Search        => ("Searches", 1, None, Unpriced, &["search_context_cost_per_query", "input_cost_per_query"]),
            Character     => ("Characters", MILLION, None, Unpriced, &["input_cost_per_character"]),
            ToolCall      => ("Requests", 1, None, Unpriced, &[]),
        };
        UnitRow { noun, per, part_of, without_rate, catalog_keys }
    }

    pub fn all() -> impl DoubleEndedIterator<Item = Unit> + Clone {
        <Unit as VariantArray>::VARIANTS.iter().copied()
    }

    /// What is counted, as a bill names it: `Tokens`, `Seconds`.
    pub fn noun(self) -> &'static str {
        self.row().noun
    }

    /// Whether a provider's count of `whole` includes this unit. A unit is within itself.
    pub fn is_within(self, whole: Unit) -> bool {
        self == whole || self.row().part_of.is_some_and(|parent| parent.is_within(whole))
    }

    pub fn is_token(self) -> bool {
        self.is_within(Unit::Input) || self.is_within(Unit::Output)
    }
}
