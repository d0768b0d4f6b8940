//! What a request for sound, images or a moderation uses, as far as the request itself tells.

use super::{Field, Request};
use crate::api::endpoint::{Billing, Route};
use crate::api::estimate::{PromptSize, TOKENS_PER_ATTACHMENT};
use crate::pricing::{Quantity, Unit};

/// OpenAI's transcription models come to about 1,000 tokens for a minute of sound. Gemini's, at 32 a second, are the most.
const TOKENS_PER_SECOND_HEARD: u64 = 17;
const MAX_TOKENS_PER_SECOND_HEARD: u64 = 32;

/// Fast speech in a script that takes several tokens a word.
const MAX_TRANSCRIPT_TOKENS_PER_SECOND: u64 = 16;

/// OpenAI's speech comes to about 1,250 tokens for a minute, or 900 characters. The slowest speed takes four times as long.
const SPOKEN_TOKENS_PER_TEN_CHARACTERS: u64 = 14;
const MAX_SPOKEN_TOKENS_PER_CHARACTER: u64 = 8;

/// OpenAI's count for a square image of high quality, and room for one of 4K with its previews.
const TOKENS_PER_IMAGE: u64 = 4_160;
const MAX_TOKENS_PER_IMAGE: u64 = 24_000;

impl Request {
    /// The seconds, characters or images that it asks for.
    pub fn measured(&self) -> Option<(Unit, Quantity)> {
        match self.route.endpoint().billing {
            Billing::Measured(unit @ Unit::Second) => Some((unit, self.origin().seconds)),
            Billing::Measured(unit @ Unit::Character) => {
                Some((unit, Quantity::whole(self.characters)))
            }
            Billing::Measured(unit @ Unit::Image) => Some((unit, Quantity::whole(self.choices()))),
            _ => None,
        }
    }

    /// Its prompt's size with the files of its form, for a model that counts those in tokens.
    pub fn prompt_size_with_files(&self) -> PromptSize {
        let mut size = self.prompt_size();
        if self.route == Route::ImageEdits {
            let images = self.origin().files.len() as u64;
            size.estimated_tokens += images * TOKENS_PER_ATTACHMENT;
            size.images += images;
        }
        size.estimated_tokens += self.whole_seconds() * TOKENS_PER_SECOND_HEARD;
        size.text_bytes += self.whole_seconds() * MAX_TOKENS_PER_SECOND_HEARD;
        size
    }

    /// The tokens of sound or images that a model makes for it, if the reply does not say.
    pub fn estimated_media_output(&self) -> u64 {
        match self.route.endpoint().billing {
            Billing::Measured(Unit::Image) => u64::from(self.choices()) * TOKENS_PER_IMAGE,
            _ => (self.characters * SPOKEN_TOKENS_PER_TEN_CHARACTERS).div_ceil(10),
        }
    }

    /// The most output tokens of a request whose output cannot be capped. `None` where that is the model's own limit.
    pub fn max_uncapped_output(&self) -> Option<u64> {
        let most = match self.route.endpoint().billing {
            Billing::Measured(Unit::Second) => {
                self.whole_seconds() * MAX_TRANSCRIPT_TOKENS_PER_SECOND
            }
            Billing::Measured(Unit::Character) => self.characters * MAX_SPOKEN_TOKENS_PER_CHARACTER,
            Billing::Measured(Unit::Image) => u64::from(self.choices()) * MAX_TOKENS_PER_IMAGE,
            Billing::Measured(_) | Billing::Nothing => 0,
            _ => return None,
        };
        Some(most.max(1))
    }

    /// The content type of a transcript that was asked for as plain text or as subtitles.
    pub fn transcript_type(&self) -> Option<&'static str> {
        match self.value(Field::ResponseFormat).inner() {
            _ if self.route.endpoint().billing != Billing::Measured(Unit::Second) => None,
            b"text" | b"srt" => Some("text/plain; charset=utf-8"),
            b"vtt" => Some("text/vtt; charset=utf-8"),
            _ => None,
        }
    }

    fn whole_seconds(&self) -> u64 {
        self.origin().seconds.as_f64().ceil() as u64
    }
}
