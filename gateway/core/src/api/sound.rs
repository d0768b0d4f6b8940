//! The length of a sound file, from its packets. Nothing is decoded, and no length in a header is believed.

use std::io::{Cursor, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;

use super::error::{ApiError, Code};
use crate::pricing::Quantity;

/// No speech server takes more, and sums of tokens and money stay far from overflow.
const MAX_SECONDS: f64 = 7.0 * 86_400.0;

pub fn seconds(file: Bytes) -> Result<Quantity, ApiError> {
    // The parsers are not proof against every damaged file.
    let measured = catch_unwind(AssertUnwindSafe(|| measure(file)));
    let problem = match measured {
        Ok(Ok(seconds)) if seconds > MAX_SECONDS => "claims to last more than a week",
        Ok(Ok(seconds)) if seconds > 0.0 => return Ok(Quantity::nearest(seconds).max(Quantity(1))),
        Ok(Ok(_)) => "has no sound in it",
        Ok(Err(_)) | Err(_) => {
            "is damaged, or is not a sound in WAV, MP3, FLAC, Ogg, WebM, MP4, M4A, AAC, AIFF or CAF"
        }
    };
    Err(ApiError::in_field(Code::InvalidAudio, "file", problem))
}

fn measure(file: Bytes) -> Result<f64, Error> {
    let source = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
    let probe = symphonia::default::get_probe();
    let mut reader = probe.probe(&Hint::new(), source, Default::default(), Default::default())?;
    let Some(track) = reader.default_track(TrackType::Audio) else { return Ok(0.0) };
    let time_base = track.time_base.ok_or(Error::Unsupported("no time base"))?;
    let seconds_per_tick = f64::from(time_base.numer.get()) / f64::from(time_base.denom.get());
    let codec =
        track.codec_params.as_ref().and_then(|codec| codec.audio()).map(|audio| audio.codec);
    let track_id = track.id;

    let mut by_durations = 0.0;
    let mut first_and_last = None;
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) if packet.track_id == track_id => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break,
            // A recorder that streams its file leaves the lengths in it open, and its last packet may be cut.
            Err(Error::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            Err(error) => return Err(error),
        };
        let duration = match packet.dur.get() {
            0 if codec == Some(CODEC_ID_OPUS) => opus_seconds(&packet.data),
            ticks => ticks as f64 * seconds_per_tick,
        };
        by_durations += duration;
        if duration == 0.0 {
            let at = packet.pts.get() as f64 * seconds_per_tick;
            first_and_last.get_or_insert((at, at)).1 = at;
        }
    }
    // Matroska need not give a packet's duration, only its time.
    Ok(first_and_last.map_or(by_durations, |(first, last)| f64::max(by_durations, last - first)))
}

/// The duration that an Opus packet's first bytes give (RFC 6716, section 3.1).
fn opus_seconds(packet: &[u8]) -> f64 {
    let Some(&toc) = packet.first() else { return 0.0 };
    let configuration = usize::from(toc >> 3);
    let frame_ms = match configuration {
        0..12 => [10.0, 20.0, 40.0, 60.0][configuration % 4],
        12..16 => [10.0, 20.0][configuration % 2],
        _ => [2.5, 5.0, 10.0, 20.0][configuration % 4],
    };
    let frames = match toc & 3 {
        0 => 1,
        1 | 2 => 2,
        _ => packet.get(1).map_or(0, |count| count & 0x3f),
    };
    frame_ms * f64::from(frames) / 1_000.0
}
