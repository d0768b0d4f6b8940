//! Replaces a running gateway with another process, on the same sockets and store.
//!
//! They talk in lines of JSON, over a socket in the data folder:
//!
//! 1. The new one, ready but for its sockets, asks for them. pingora passes them.
//! 2. It asks to take over. The old one stops admitting, and reports what its requests hold.
//! 3. The new one counts those, starts to serve, and says so. Only now does the old one stop accepting. If
//!    the new one goes away before this, the old one goes on as it was.
//! 4. The old one reports again whenever a request has ended, until it exits.
//!
//! Releases that differ must understand each other, so a message only ever gains fields that have defaults.

mod launch;
mod new_process;
mod old_process;
mod phase;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tacho_core::quota::HoldRecord;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

pub use self::launch::upgrade_on;
pub use self::new_process::OldProcess;
pub use self::old_process::{ControlSocket, NewProcess};
pub use self::phase::Handover;

const CONTROL: &str = "control.sock";
const SOCKETS: &str = "sockets.sock";
const RELAY: &str = "relay.sock";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    SendSockets,
    TakeOver,
    Serving,
}

/// The error is the reason for a refusal.
type StepResult<T> = Result<T, String>;

#[derive(Serialize, Deserialize)]
struct HandoverState {
    journal_folder: PathBuf,
    /// The digests of conversations, by upstream.
    #[serde(rename = "homes")]
    affinities: BTreeMap<Arc<str>, Vec<u64>>,
    report: RunningReport,
}

/// Every request that is missing from it has its receipt in the database.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct RunningReport {
    /// Each hold, with its tenant.
    holds: Vec<(Arc<str>, HoldRecord)>,
    /// The slots that are taken, by upstream.
    load: BTreeMap<Arc<str>, u32>,
}

/// `upgrade` in the data folder. Only its owner may enter it.
struct SocketFolder {
    path: PathBuf,
    handle: File,
}

struct ControlStream(BufReader<UnixStream>);

impl SocketFolder {
    fn open(data_dir: &Path) -> anyhow::Result<Arc<SocketFolder>> {
        let path = data_dir.join("upgrade");
        tacho_store::make_private_folder(&path)?;
        Ok(Arc::new(SocketFolder { handle: File::open(&path)?, path }))
    }

    /// A socket's path may have only some 100 bytes, so it goes through the open folder where it can.
    fn socket(&self, name: &str) -> PathBuf {
        let short = PathBuf::from(format!("/proc/self/fd/{}", self.handle.as_raw_fd()));
        if short.is_dir() { short.join(name) } else { self.path.join(name) }
    }

    fn listen(&self, name: &str) -> io::Result<UnixListener> {
        let _ = std::fs::remove_file(self.socket(name));
        UnixListener::bind(self.socket(name))
    }
}

impl ControlStream {
    async fn send(&mut self, message: impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(&message)?;
        line.push(b'\n');
        self.0.write_all(&line).await
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        if self.0.read_until(b'\n', &mut line).await? == 0 {
            return Err(io::Error::other("the other process has gone"));
        }
        Ok(serde_json::from_slice(&line)?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn assert_read_and_written<T: Serialize + DeserializeOwned>(message: Value) {
        let read: T = serde_json::from_str(&message.to_string()).unwrap();
        assert_eq!(json!(read), message);
    }

    /// The two processes of an upgrade are of different releases.
    #[test]
    fn messages_are_those_of_the_released_protocol() {
        assert_read_and_written::<Vec<Step>>(json!(["send_sockets", "take_over", "serving"]));
        assert_read_and_written::<Vec<StepResult<()>>>(
            json!([{"Ok": null}, {"Err": "It is stopping."}]),
        );
        let hold = json!({
            "id": "req_066374048d2f37b1c1713698d90aa7c9", "key_id": "key_1c0ed863eba3437404b6",
            "counted_at": "2026-12-25T09:00:00.000Z", "amount": {"tokens": 9, "cached": 2, "cost": 700},
        });
        let report = json!({"holds": [["acme", hold]], "load": {"gpu-1": 3}});
        assert_read_and_written::<StepResult<HandoverState>>(
            json!({"Ok": {"journal_folder": "journal/process-1", "homes": {"gpu-1": [7]}, "report": report}}),
        );
    }
}
