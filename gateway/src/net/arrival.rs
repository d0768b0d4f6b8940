//! Reads a socket along with the kernel's record of when its bytes came.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::AsRawFd;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt};
use tokio::io::{Interest, ReadBuf};
use tokio::net::TcpStream;

thread_local! {
    /// What the kernel reads into. hyper's own buffer would have to be zeroed before every read, which for a
    /// small event costs more than the copy.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; 32 * 1024].into());
}

/// Room for one stamp, aligned as the kernel's headers are.
#[repr(align(8))]
struct Control([u8; 64]);

/// Only Linux stamps TCP. Elsewhere, and in some sandboxes, bytes count as coming when they are read.
pub(super) fn ask_for_stamps(stream: &TcpStream) {
    let _ = setsockopt(stream, sockopt::ReceiveTimestamp, &true);
}

pub(super) fn poll_read(
    stream: &TcpStream,
    cx: &mut Context<'_>,
    buffer: &mut ReadBuf<'_>,
) -> Poll<io::Result<Option<SystemTime>>> {
    loop {
        ready!(stream.poll_read_ready(cx))?;
        let mut received = None;
        let tried = stream.try_io(Interest::READABLE, || {
            SCRATCH.with_borrow_mut(|scratch| {
                let room = scratch.len().min(buffer.remaining());
                let (length, arrival) = receive(stream, &mut scratch[..room])?;
                buffer.put_slice(&scratch[..length]);
                received = Some(arrival);
                // A short read has emptied the socket. Saying so spares the call that would find that out.
                if (1..room).contains(&length) { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
            })
        });
        match (received, tried) {
            (Some(arrival), _) => return Poll::Ready(Ok(arrival)),
            (None, Err(error)) if error.kind() != ErrorKind::WouldBlock => {
                return Poll::Ready(Err(error));
            }
            (None, _) => {}
        }
    }
}

fn receive(stream: &TcpStream, room: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
    let mut room = [IoSliceMut::new(room)];
    let mut control = Control([0; _]);
    let message =
        recvmsg::<()>(stream.as_raw_fd(), &mut room, Some(&mut control.0), MsgFlags::empty())?;
    let Some(ControlMessageOwned::ScmTimestamp(stamp)) =
        message.cmsgs().ok().and_then(|mut all| all.next())
    else {
        return Ok((message.bytes, None));
    };
    let since_1970 = Duration::from_secs(stamp.tv_sec().unsigned_abs())
        + Duration::from_micros(stamp.tv_usec() as u64);
    Ok((message.bytes, SystemTime::UNIX_EPOCH.checked_add(since_1970)))
}
