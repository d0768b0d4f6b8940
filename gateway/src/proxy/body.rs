//! The body of a reply to a client.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;

use super::channel::BodyReceiver;

pub struct Body(Source);

enum Source {
    Whole(Bytes),
    Stream(BodyReceiver),
    /// The new process's response, relayed during an upgrade.
    Relayed(Incoming),
}

impl Default for Body {
    fn default() -> Body {
        Bytes::new().into()
    }
}

impl From<Bytes> for Body {
    fn from(whole: Bytes) -> Body {
        Body(Source::Whole(whole))
    }
}

impl Body {
    pub(super) fn streaming(receiver: BodyReceiver) -> Body {
        Body(Source::Stream(receiver))
    }

    pub fn relayed(body: Incoming) -> Body {
        Body(Source::Relayed(body))
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let bytes = match &mut self.0 {
            Source::Whole(whole) => {
                Poll::Ready(Some(std::mem::take(whole)).filter(|bytes| !bytes.is_empty()))
            }
            Source::Stream(receiver) => match receiver.poll_bytes(cx) {
                Poll::Ready(None) if receiver.is_aborted() => {
                    return Poll::Ready(Some(Err(io::Error::other("the request failed"))));
                }
                bytes => bytes,
            },
            Source::Relayed(body) => {
                return Pin::new(body).poll_frame(cx).map_err(io::Error::other);
            }
        };
        bytes.map(|bytes| bytes.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.0, Source::Whole(whole) if whole.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Source::Whole(whole) => SizeHint::with_exact(whole.len() as u64),
            Source::Stream(_) => SizeHint::default(),
            Source::Relayed(body) => body.size_hint(),
        }
    }
}
