//! Decodes a compressed body: a client's request, or a reply that the gateway asked not to be compressed.
//!
//! Output is taken a block at a time, so a small body cannot unfold into a huge buffer.

use std::io::{self, ErrorKind, Read};

use bytes::{Buf, Bytes};
use flate2::read::{MultiGzDecoder, ZlibDecoder};

const BLOCK_BYTES: usize = 32 * 1024;

/// The 8 MiB that RFC 9659 allows for HTTP.
const ZSTD_MAX_WINDOW_LOG: u32 = 23;

/// How Brotli's extension for windows of up to a gigabyte starts. RFC 7932 has no such stream.
const BROTLI_LARGE_WINDOW: u8 = 0x11;

pub enum Decoder {
    Gzip(MultiGzDecoder<Input>),
    Deflate(ZlibDecoder<Input>),
    Brotli { decoder: Box<brotli_decompressor::Decompressor<Input>>, has_begun: bool },
    Zstd(zstd::Decoder<'static, io::BufReader<Input>>),
    Unknown,
}

pub enum Decoded {
    Bytes(Vec<u8>),
    NeedsInput,
    End,
}

/// What has arrived so far. The decoders resume where they were after `WouldBlock`.
#[derive(Default)]
pub struct Input {
    unread: Bytes,
    ended: bool,
}

impl Decoder {
    /// `None` if the coding changes nothing.
    pub fn new(coding: &[u8]) -> Option<Decoder> {
        let input = Input::default();
        Some(match &*coding.trim_ascii().to_ascii_lowercase() {
            b"" | b"identity" => return None,
            b"gzip" | b"x-gzip" => Decoder::Gzip(MultiGzDecoder::new(input)),
            b"deflate" => Decoder::Deflate(ZlibDecoder::new(input)),
            b"br" => Decoder::Brotli {
                decoder: Box::new(brotli_decompressor::Decompressor::new(input, BLOCK_BYTES)),
                has_begun: false,
            },
            b"zstd" => zstd_decoder(input).map_or(Decoder::Unknown, Decoder::Zstd),
            _ => Decoder::Unknown,
        })
    }

    /// Gives it more input, or `None` for the end.
    pub fn feed(&mut self, bytes: Option<Bytes>) {
        let input = match self {
            Decoder::Gzip(decoder) => decoder.get_mut(),
            Decoder::Deflate(decoder) => decoder.get_mut(),
            Decoder::Brotli { has_begun: false, .. }
                if bytes
                    .as_ref()
                    .is_some_and(|first| first.starts_with(&[BROTLI_LARGE_WINDOW])) =>
            {
                return *self = Decoder::Unknown;
            }
            Decoder::Brotli { decoder, has_begun } => {
                *has_begun = true;
                decoder.get_mut()
            }
            Decoder::Zstd(decoder) => decoder.get_mut().get_mut(),
            Decoder::Unknown => return,
        };
        *input = Input { ended: bytes.is_none(), unread: bytes.unwrap_or_default() };
    }

    pub fn read(&mut self) -> io::Result<Decoded> {
        let mut block = vec![0; BLOCK_BYTES];
        let read = match self {
            Decoder::Gzip(decoder) => decoder.read(&mut block),
            Decoder::Deflate(decoder) => decoder.read(&mut block),
            Decoder::Brotli { decoder, .. } => decoder.read(&mut block),
            Decoder::Zstd(decoder) => decoder.read(&mut block),
            Decoder::Unknown => {
                Err(io::Error::other("its content-encoding is not gzip, deflate, br or zstd"))
            }
        };
        match read {
            Ok(0) => Ok(Decoded::End),
            Ok(length) => {
                block.truncate(length);
                Ok(Decoded::Bytes(block))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Decoded::NeedsInput),
            Err(error) => Err(error),
        }
    }
}

fn zstd_decoder(input: Input) -> io::Result<zstd::Decoder<'static, io::BufReader<Input>>> {
    let mut decoder = zstd::Decoder::new(input)?;
    decoder.window_log_max(ZSTD_MAX_WINDOW_LOG)?;
    Ok(decoder)
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.ended {
            return Err(ErrorKind::WouldBlock.into());
        }
        let length = buffer.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}
