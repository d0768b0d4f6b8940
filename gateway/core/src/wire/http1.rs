//! HTTP/1.1 as a client speaks it (RFC 9112): a request's head, a reply's head, and where its body ends.

use std::mem::MaybeUninit;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use crate::api::headers::listed;

const MAX_HEAD_BYTES: usize = 64 * 1024;
const MAX_HEADERS: usize = 100;

/// For the line before a chunk's data, and for the trailers.
const MAX_FRAMING_BYTES: u16 = 16 * 1024;

pub struct Head {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub framing: Framing,
    /// Whether the connection may serve again after the body.
    pub keeps_alive: bool,
}

#[derive(Debug, PartialEq)]
pub struct NotHttp;

/// What is left of a body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Length(u64),
    Chunked { next: Part, framing_bytes: u16 },
    UntilClose,
    Ended,
    Broken,
}

/// A place in a chunked body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Size(Option<u64>),
    Extension(u64),
    SizeEnd(u64),
    Data(u64),
    DataReturn,
    DataEnd,
    Trailers { is_line_empty: bool },
}

/// `spare` is the room to leave after it.
pub fn request_head(request: &http::request::Parts, body_bytes: usize, spare: usize) -> Vec<u8> {
    let target = request.uri.path_and_query().map_or("/", |it| it.as_str());
    let mut head = Vec::with_capacity(512 + spare);
    let mut write = |pieces: &[&[u8]]| pieces.iter().for_each(|it| head.extend_from_slice(it));
    write(&[request.method.as_str().as_bytes(), b" ", target.as_bytes(), b" HTTP/1.1\r\n"]);
    for (name, value) in &request.headers {
        write(&[name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    }
    if body_bytes > 0 || request.method != Method::GET {
        write(&[b"content-length: ", HeaderValue::from(body_bytes).as_bytes(), b"\r\n"]);
    }
    write(&[b"\r\n"]);
    head
}

/// The final reply's head and where its body starts, once `bytes` hold it. Interim replies are passed over.
pub fn read_head(bytes: &[u8]) -> Result<Option<(Head, usize)>, NotHttp> {
    let (allowed, mut start) = (&bytes[..bytes.len().min(MAX_HEAD_BYTES)], 0);
    loop {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut reply = httparse::Response::new(&mut []);
        let parser = httparse::ParserConfig::default();
        match parser.parse_response_with_uninit_headers(&mut reply, &allowed[start..], &mut fields)
        {
            Ok(httparse::Status::Complete(length))
                if matches!(reply.code, Some(100 | 102..200)) =>
            {
                start += length
            }
            Ok(httparse::Status::Complete(length)) => {
                let head = Head::of(&reply, &allowed[start..start + length]).ok_or(NotHttp)?;
                return Ok(Some((head, start + length)));
            }
            Ok(httparse::Status::Partial) if allowed.len() < MAX_HEAD_BYTES => return Ok(None),
            _ => return Err(NotHttp),
        }
    }
}

impl Head {
    fn of(reply: &httparse::Response<'_, '_>, raw: &[u8]) -> Option<Head> {
        let status = StatusCode::from_u16(reply.code?).ok().filter(|it| !it.is_informational())?;
        // The values share one copy.
        let (copy, mut headers) =
            (Bytes::copy_from_slice(raw), HeaderMap::with_capacity(reply.headers.len()));
        for field in &*reply.headers {
            let start = field.value.first().and_then(|it| raw.element_offset(it)).unwrap_or(0);
            let value =
                HeaderValue::from_maybe_shared(copy.slice(start..start + field.value.len()));
            headers.append(HeaderName::from_bytes(field.name.as_bytes()).ok()?, value.ok()?);
        }
        let is_old = reply.version? == 0;
        let says =
            |option: &[u8]| listed(&headers, CONNECTION).any(|it| it.eq_ignore_ascii_case(option));
        let (coding, has_length) =
            (listed(&headers, TRANSFER_ENCODING).last(), headers.contains_key(CONTENT_LENGTH));
        let framing = match coding {
            _ if matches!(status.as_u16(), 204 | 304) => Framing::Ended,
            Some(_) if is_old => return None,
            Some(coding) if coding.eq_ignore_ascii_case(b"chunked") => {
                Framing::Chunked { next: Part::Size(None), framing_bytes: 0 }
            }
            None if has_length => Framing::with_length(agreed_length(&headers)?),
            _ => Framing::UntilClose,
        };
        // With two framings, what follows the body cannot be trusted to be the next reply.
        let is_ambiguous = coding.is_some() && has_length;
        let keeps_alive = !(says(b"close") || is_ambiguous || framing == Framing::UntilClose)
            && (!is_old || says(b"keep-alive"));
        Some(Head { status, headers, framing, keeps_alive })
    }
}

fn agreed_length(headers: &HeaderMap) -> Option<u64> {
    let mut lengths = listed(headers, CONTENT_LENGTH);
    let first = lengths.next().filter(|it| it.iter().all(u8::is_ascii_digit))?;
    str::from_utf8(first).ok()?.parse().ok().filter(|_| lengths.all(|it| it == first))
}

impl Framing {
    fn with_length(left: u64) -> Framing {
        if left == 0 { Framing::Ended } else { Framing::Length(left) }
    }

    /// Hands on the body's bytes among `input`, and tells how many bytes lie beyond its end.
    pub fn read(&mut self, mut input: &[u8], mut content: impl FnMut(&[u8])) -> usize {
        while matches!(self, Framing::Chunked { next: Part::Size(None), .. })
            && let Some((data, rest)) = whole_chunk(input)
        {
            content(data);
            input = rest;
        }
        let mut take = |input: &mut &[u8], wanted: u64| {
            let (taken, rest) = input.split_at(wanted.min(input.len() as u64) as usize);
            content(taken);
            *input = rest;
            wanted - taken.len() as u64
        };
        while let [byte, rest @ ..] = input {
            *self = match *self {
                Framing::Ended | Framing::Broken => break,
                Framing::Length(left) => Framing::with_length(take(&mut input, left)),
                Framing::UntilClose => {
                    take(&mut input, u64::MAX);
                    Framing::UntilClose
                }
                Framing::Chunked { next: Part::Data(left), .. } => {
                    let left = take(&mut input, left);
                    let next = if left == 0 { Part::DataReturn } else { Part::Data(left) };
                    Framing::Chunked { next, framing_bytes: 0 }
                }
                Framing::Chunked { framing_bytes: MAX_FRAMING_BYTES.., .. } => Framing::Broken,
                Framing::Chunked { next, framing_bytes } => {
                    input = rest;
                    match (next, next.after(*byte)) {
                        (Part::Trailers { is_line_empty: true }, _) if *byte == b'\n' => {
                            Framing::Ended
                        }
                        (_, Some(next @ Part::Size(None))) => {
                            Framing::Chunked { next, framing_bytes: 0 }
                        }
                        (_, Some(next)) => {
                            Framing::Chunked { next, framing_bytes: framing_bytes + 1 }
                        }
                        (_, None) => Framing::Broken,
                    }
                }
            };
        }
        input.len()
    }
}

/// The data of a plain chunk that has come in one piece, as nearly all do, and what follows it.
fn whole_chunk(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let digits = input.iter().take(6).map_while(|&byte| char::from(byte).to_digit(16));
    let (length, size) =
        digits.fold((0, 0), |(length, size), digit| (length + 1, size * 16 + digit));
    let (data, rest) = input[length..].strip_prefix(b"\r\n")?.split_at_checked(size as usize)?;
    Some((data, rest.strip_prefix(b"\r\n")?)).filter(|_| size > 0)
}

impl Part {
    fn after(self, byte: u8) -> Option<Part> {
        Some(match (self, byte) {
            (Part::Size(Some(size)) | Part::Extension(size), b'\r') => Part::SizeEnd(size),
            (Part::Size(Some(size)), b';' | b' ' | b'\t') => Part::Extension(size),
            (Part::Size(size), _) => {
                let digit = u64::from(char::from(byte).to_digit(16)?);
                Part::Size(Some(size.unwrap_or(0).checked_mul(16)? + digit))
            }
            (Part::Extension(_), byte) if byte != b'\n' => self,
            (Part::SizeEnd(0) | Part::Trailers { .. }, b'\n') => {
                Part::Trailers { is_line_empty: true }
            }
            (Part::SizeEnd(size), b'\n') => Part::Data(size),
            (Part::DataReturn, b'\r') => Part::DataEnd,
            (Part::DataEnd, b'\n') => Part::Size(None),
            (Part::Trailers { .. }, b'\r') => self,
            (Part::Trailers { .. }, _) => Part::Trailers { is_line_empty: false },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

    /// Its body, how that stands, whether the connection lives on, and the bytes beyond it.
    fn read(reply: &str) -> (String, Framing, bool, usize) {
        let (head, start) = read_head(reply.as_bytes()).unwrap().unwrap();
        assert!(read_head(&reply.as_bytes()[..start - 1]).unwrap().is_none());
        let [whole, bytewise] = [usize::MAX, 1].map(|size| {
            let (mut framing, mut body) = (head.framing, Vec::new());
            let reads = reply.as_bytes()[start..].chunks(size);
            let beyond = reads.map(|it| framing.read(it, |it| body.extend_from_slice(it))).sum();
            (String::from_utf8(body).unwrap(), framing, head.keeps_alive, beyond)
        });
        assert_eq!(whole, bytewise);
        whole
    }

    #[test]
    fn a_body_ends_where_its_framing_says() {
        use Framing::{Ended, Length, UntilClose};
        let cases = [
            ("1.1 200 OK\r\nContent-Length: 2\r\n\r\nabc", "ab", Ended, true, 1),
            ("1.1 200\r\ncontent-length: 4, 4\r\nx-empty:\r\n\r\nabc", "abc", Length(1), true, 0),
            ("1.1 200 OK\r\n\r\nabc", "abc", UntilClose, false, 0),
            ("1.1 204 \r\nContent-Length: 2\r\n\r\n", "", Ended, true, 0),
            ("1.1 500 X\r\nConnection: a, Close\r\nContent-Length: 0\r\n\r\n", "", Ended, false, 0),
            ("1.0 200 OK\r\nContent-Length: 1\r\n\r\na", "a", Ended, false, 0),
            (
                "1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\na",
                "a",
                Ended,
                true,
                0,
            ),
            (
                "1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na",
                "a",
                Ended,
                true,
                0,
            ),
            (
                "1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
                "a",
                Ended,
                false,
                0,
            ),
        ];
        for (reply, body, framing, keeps_alive, beyond) in cases {
            assert_eq!(read(&format!("HTTP/{reply}")), (body.into(), framing, keeps_alive, beyond));
        }
    }

    #[test]
    fn chunks_lose_their_extensions_and_trailers() {
        let reply =
            format!("{CHUNKED}2;a=\"b\"\r\n\r\n\r\n0A \r\n0123456789\r\n0\r\nx: y\r\n\r\nz");
        assert_eq!(read(&reply), ("\r\n0123456789".into(), Framing::Ended, true, 1));
    }

    #[test]
    fn what_came_before_bad_framing_is_kept() {
        let (extension, trailers) =
            (format!("1;{:20000}", ""), format!("0\r\n{}", "a: b\r\n".repeat(4_000)));
        for bad in [
            "\r\n",
            "g\r\n",
            "1\n",
            "1;\n",
            "-1\r\n",
            "10000000000000000\r\n",
            &extension,
            &trailers,
        ] {
            let (body, framing, ..) = read(&format!("{CHUNKED}1\r\na\r\n{bad}"));
            assert_eq!((body.as_str(), framing), ("a", Framing::Broken), "{bad:.20}");
        }
        assert_eq!(read(&format!("{CHUNKED}1\r\nab\r\n")).1, Framing::Broken);
    }

    #[test]
    fn a_head_that_cannot_be_trusted_is_not_http() {
        let cases = [
            "SSH-2.0-OpenSSH\r\n".into(),
            "HTTP/1.1 101 Switching\r\n\r\n".into(),
            "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n".into(),
            "HTTP/1.1 200 OK\r\nContent-Length: +1\r\n\r\n".into(),
            "HTTP/1.0 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n".into(),
            format!("HTTP/1.1 200 OK\r\nx: {}", "y".repeat(70_000)),
            "HTTP/1.1 100 Continue\r\n\r\n".repeat(3_000),
        ];
        for reply in cases {
            assert_eq!(read_head(reply.as_bytes()).err(), Some(NotHttp), "{reply:.60}");
        }
    }
}
