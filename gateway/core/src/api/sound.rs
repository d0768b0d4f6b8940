//! The length of a sound file, from its packets. Nothing is decoded, and no length in a header is believed.

use std::io::{Cursor, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;

use super::error::{ApiError, Code};
use crate::pricing::Quantity;

/// No speech server takes more, and sums of tokens and money stay far from overflow.
const MAX_SECONDS: f64 = 7.0 * 86_400.0;

/// Encoders add some milliseconds of silence, which players leave out. A file's word is taken for no more than this.
const MAX_PADDING_SECONDS: f64 = 0.15;

/// How far into a WAV its `data` chunk is looked for.
const WAV_HEADER_BYTES: usize = 4_096;

pub fn seconds(file: Bytes) -> Result<Quantity, ApiError> {
    // The parsers are not proof against every damaged file.
    let measured = catch_unwind(AssertUnwindSafe(|| measure(with_open_length(file))));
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
    let audio = track.codec_params.as_ref().and_then(|codec| codec.audio());
    let codec = audio.map(|audio| audio.codec);
    let mut padding = match codec {
        Some(CODEC_ID_OPUS) => {
            audio.and_then(|audio| opus_pre_skip(audio.extra_data.as_deref()?)).unwrap_or(0.0)
        }
        Some(CODEC_ID_MP3) => {
            (f64::from(track.delay.unwrap_or(0)) + f64::from(track.padding.unwrap_or(0)))
                * seconds_per_tick
        }
        _ => 0.0,
    };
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
        // Browsers time Opus packets by a clock, and Matroska need not time them at all.
        let duration = if codec == Some(CODEC_ID_OPUS) {
            padding += packet.trim_end.get() as f64 * seconds_per_tick;
            opus_seconds(&packet.data)
        } else {
            packet.dur.get() as f64 * seconds_per_tick
        };
        by_durations += duration;
        if duration == 0.0 {
            let at = packet.pts.get() as f64 * seconds_per_tick;
            first_and_last.get_or_insert((at, at)).1 = at;
        }
    }
    // Matroska need not give a packet's duration, only its time.
    let by_times = first_and_last.map_or(0.0, |(first, last)| last - first);
    Ok(f64::max(by_durations - padding.min(MAX_PADDING_SECONDS).min(by_durations / 2.0), by_times))
}

/// A recorder that never goes back to its WAV's header leaves the lengths zero, which decoders read as "to the end".
fn with_open_length(file: Bytes) -> Bytes {
    let header = &file[..file.len().min(WAV_HEADER_BYTES)];
    let data = memchr::memmem::find(header, b"data").filter(|_| header.starts_with(b"RIFF"));
    let Some(data) = data.filter(|&data| header[data..].starts_with(b"data\0\0\0\0")) else {
        return file;
    };
    let mut file = file.to_vec();
    for length in [4, data + 4] {
        file[length..length + 4].fill(0xff);
    }
    file.into()
}

/// The seconds that an Opus header says to leave out at the start. MP4's has the version 0, and is big-endian.
fn opus_pre_skip(header: &[u8]) -> Option<f64> {
    let &[version, _, first, second] = header.get(8..12)? else { return None };
    let samples = if version == 0 { [first, second] } else { [second, first] };
    Some(f64::from(u16::from_be_bytes(samples)) / 48_000.0)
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
