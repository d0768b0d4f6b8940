//! Turns the binary event stream of Bedrock's `invoke-with-response-stream` into Anthropic's server-sent events.

#[cfg(test)]
mod tests;
mod translate;

use aws_smithy_eventstream::frame::{DecodedFrame, MessageFrameDecoder};
use aws_smithy_types::event_stream::Message;
use bytes::BytesMut;

/// The `Content-Type` of such a response.
pub const CONTENT_TYPE: &str = "application/vnd.amazon.eventstream";

/// A frame starts with its total length, its headers' length, and a CRC of the two.
const PRELUDE_BYTES: usize = 12;

/// Decodes a stream as it arrives. If it is drained after each `push`, it holds at most one frame and that push.
#[derive(Debug)]
pub struct Decoder {
    frames: MessageFrameDecoder,
    buffer: BytesMut,
    /// Whether `frames` has taken a prelude from the buffer, and waits for the rest of its frame.
    has_prelude: bool,
    max_frame_bytes: usize,
    error: Option<DecodeError>,
}

/// Why a stream cannot be read any further.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("an event stream frame of {bytes} bytes exceeds the limit of {limit}")]
    TooLarge { bytes: usize, limit: usize },
    /// A CRC or a length is wrong.
    #[error("an event stream frame is corrupt: {0}")]
    Corrupt(String),
    /// The frame is sound, and what it carries is not.
    #[error("an event stream frame is malformed: {0}")]
    Malformed(&'static str),
}

impl Decoder {
    /// A frame holds its event in base64, so it is a third larger than the event, plus about 200 bytes.
    pub fn new(max_frame_bytes: usize) -> Self {
        let frames = MessageFrameDecoder::new();
        Self { frames, buffer: BytesMut::new(), has_prelude: false, max_frame_bytes, error: None }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if self.error.is_none() {
            self.buffer.extend_from_slice(bytes);
        }
    }

    /// The next event as `event: <type>\ndata: <json>\n\n`, or `None` until more bytes are pushed.
    ///
    /// An exception from Bedrock is an `error` event. An `Err` is final: every later call returns it again.
    pub fn next_event(&mut self) -> Result<Option<Vec<u8>>, DecodeError> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        self.decode_event().inspect_err(|error| self.error = Some(error.clone()))
    }

    /// Whether part of a frame is left once `next_event` has returned `None`. If the stream ends then, it was cut off.
    pub fn has_partial_frame(&self) -> bool {
        self.has_prelude || !self.buffer.is_empty()
    }

    fn decode_event(&mut self) -> Result<Option<Vec<u8>>, DecodeError> {
        while let Some(frame) = self.decode_frame()? {
            if let Some(event) = translate::to_event(&frame).map_err(DecodeError::Malformed)? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn decode_frame(&mut self) -> Result<Option<Message>, DecodeError> {
        if !self.has_prelude {
            let Some(&[a, b, c, d, ..]) = self.buffer.first_chunk::<PRELUDE_BYTES>() else {
                return Ok(None);
            };
            let bytes = u32::from_be_bytes([a, b, c, d]) as usize;
            if bytes > self.max_frame_bytes {
                return Err(DecodeError::TooLarge { bytes, limit: self.max_frame_bytes });
            }
        }
        let frame = self.frames.decode_frame(&mut self.buffer);
        let frame = match frame.map_err(|error| DecodeError::Corrupt(error.to_string()))? {
            DecodedFrame::Complete(frame) => Some(frame),
            DecodedFrame::Incomplete => None,
        };
        self.has_prelude = frame.is_none();
        Ok(frame)
    }
}
