//! The decoder on whole, split, cut and mutated streams.

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::*;

const LIMIT: usize = 4096;

/// Frames that botocore's parser has read, in `tests/data/make.py`, each with the event that it should give.
fn vectors() -> Vec<(Vec<u8>, String)> {
    let vectors: Vec<(String, String)> =
        serde_json::from_str(include_str!("../../tests/data/frames.json")).unwrap();
    vectors.into_iter().map(|(frame, event)| (STANDARD.decode(frame).unwrap(), event)).collect()
}

fn drain(decoder: &mut Decoder) -> Result<String, DecodeError> {
    let mut events = String::new();
    while let Some(event) = decoder.next_event()? {
        let event = String::from_utf8(event).unwrap();
        let (name, data) = event.strip_suffix("\n\n").unwrap().split_once("\ndata: ").unwrap();
        assert!(
            name.starts_with("event: ")
                && !name.contains(['\r', '\n'])
                && !data.contains(['\r', '\n'])
        );
        events += &event;
    }
    Ok(events)
}

fn decode(stream: &[u8]) -> Result<String, DecodeError> {
    let mut decoder = Decoder::new(LIMIT);
    decoder.push(stream);
    drain(&mut decoder)
}

fn chunk(data: &[u8]) -> Vec<u8> {
    let message = Message::new(json!({"bytes": STANDARD.encode(data)}).to_string())
        .add_header(Header::new(":message-type", HeaderValue::String("event".into())))
        .add_header(Header::new(":event-type", HeaderValue::String("chunk".into())));
    let mut frame = Vec::new();
    write_message_to(&message, &mut frame).unwrap();
    frame
}

#[test]
fn frames_give_anthropics_events_however_they_are_split() {
    let (frames, events): (Vec<_>, String) = vectors().into_iter().unzip();
    let stream = frames.concat();
    for size in [1, 5, 12, 13, 200, stream.len()] {
        let mut decoder = Decoder::new(LIMIT);
        let mut decoded = String::new();
        for piece in stream.chunks(size) {
            decoder.push(piece);
            decoded += &drain(&mut decoder).unwrap();
        }
        assert_eq!(decoded, events);
        assert!(!decoder.has_partial_frame());
    }
}

#[test]
fn a_stream_that_ends_inside_a_frame_is_noticed() {
    let frame = chunk(br#"{"type":"ping"}"#);
    for length in 1..frame.len() {
        let mut decoder = Decoder::new(LIMIT);
        decoder.push(&frame[..length]);
        assert_eq!(decoder.next_event(), Ok(None));
        assert!(decoder.has_partial_frame(), "{length}");
    }
}

#[test]
fn a_large_frame_is_refused_at_its_prelude_and_for_good() {
    let frame = chunk(br#"{"type":"ping"}"#);
    let mut decoder = Decoder::new(frame.len());
    decoder.push(&frame);
    assert!(decoder.next_event().unwrap().is_some());

    let large = chunk(br#"{"type":"message_stop"}"#);
    let error = Err(DecodeError::TooLarge { bytes: large.len(), limit: frame.len() });
    decoder.push(&large[..PRELUDE_BYTES]);
    assert_eq!(decoder.next_event(), error);
    decoder.push(&frame);
    assert_eq!(decoder.next_event(), error);
}

#[test]
fn every_flipped_bit_is_an_error() {
    let frame = chunk(br#"{"type":"ping"}"#);
    for bit in 0..frame.len() * 8 {
        let mut frame = frame.clone();
        frame[bit / 8] ^= 1 << (bit % 8);
        assert!(decode(&frame).is_err(), "{bit}");
    }
}

#[test]
fn a_chunk_cannot_forge_a_second_event() {
    let forged: [&[u8]; 4] = [
        br#"{"type":"a\n\nevent: b"}"#,
        b"{\"type\":\"a\"}\n\ndata: {}",
        br#"["a"]"#,
        b"{\"type\":\"a\",\"b\":\"\xff\"}",
    ];
    for data in forged {
        assert!(matches!(decode(&chunk(data)), Err(DecodeError::Malformed(_))));
    }
}

#[test]
fn mutated_frames_never_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    let vectors = vectors();
    for _ in 0..20_000 {
        let (frame, _) = &vectors[random.usize(..vectors.len())];
        let mut frame = mutate(frame, &mut random);
        // Without sound CRCs, nearly every mutation would stop at the first check.
        if frame.len() >= 16 && random.u8(..4) != 0 {
            let length = frame.len();
            if random.bool() {
                frame[..4].copy_from_slice(&(length as u32).to_be_bytes());
            }
            for end in [8, length - 4] {
                let crc = crc32fast::hash(&frame[..end]);
                frame[end..end + 4].copy_from_slice(&crc.to_be_bytes());
            }
        }
        let _ = decode(&frame);

        let data = mutate(br#"{"type": "ping", "text": "a\nb"}"#, &mut random);
        if let Some((_, data)) = decode(&chunk(&data)).unwrap_or_default().split_once("\ndata: ") {
            assert!(data.contains("\\u") || serde_json::from_str::<Value>(data).is_ok(), "{data}");
        }
    }
}

fn mutate(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        match random.u8(..5) {
            0 => bytes[at] = random.u8(..),
            1 => bytes[at] = random.u8(..16),
            2 => bytes.insert(at, random.u8(..)),
            3 if bytes.len() > 1 => drop(bytes.remove(at)),
            _ => bytes.truncate(at + 1),
        }
    }
    bytes
}
