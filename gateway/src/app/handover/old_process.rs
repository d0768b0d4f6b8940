//! The side of the process that is replaced.

use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{bail, ensure};
use pingora_core::server::Fds;
use tokio::io::BufReader;
use tokio::net::UnixListener;
use tokio::time::timeout;

use super::phase::Phase;
use super::{
    CONTROL, ControlStream, HandoverState, RELAY, RunningReport, SOCKETS, SocketFolder, Step,
    StepResult,
};
use crate::app::Gateway;

/// pingora passes no more.
const MAX_SOCKETS: usize = 32;

/// The longest that requests wait for the new process to start serving.
const PAUSE: Duration = Duration::from_secs(10);

const REPORT_INTERVAL: Duration = Duration::from_millis(25);

/// Where a new process calls.
pub struct ControlSocket {
    folder: Arc<SocketFolder>,
    listener: UnixListener,
    /// While the process that this one replaced still lives, nobody else may take over.
    pub is_inheriting: Arc<AtomicBool>,
}

/// The process that has taken over.
pub struct NewProcess {
    line: ControlStream,
    /// The path of its relay leads through it.
    _folder: Arc<SocketFolder>,
}

impl ControlSocket {
    pub fn open(data_dir: &Path) -> anyhow::Result<ControlSocket> {
        let folder = SocketFolder::open(data_dir)?;
        Ok(ControlSocket {
            listener: folder.listen(CONTROL)?,
            folder,
            is_inheriting: Arc::default(),
        })
    }

    /// Returns once a new process is serving.
    pub async fn wait_for_new_process(
        &self,
        gateway: &Gateway,
        sockets: &[(String, RawFd)],
    ) -> NewProcess {
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let mut line = ControlStream(BufReader::new(stream));
            match self.hand_over(&mut line, gateway, sockets).await {
                Ok(()) => return NewProcess { line, _folder: self.folder.clone() },
                Err(cause) => {
                    tracing::warn!(
                        "an upgrade was given up, and this process goes on serving: {cause}"
                    );
                    let _ = line.send(StepResult::<()>::Err(cause.to_string())).await;
                }
            }
        }
    }

    async fn hand_over(
        &self,
        line: &mut ControlStream,
        gateway: &Gateway,
        sockets: &[(String, RawFd)],
    ) -> anyhow::Result<()> {
        let Step::SendSockets = line.receive().await? else {
            bail!("the new process is out of step")
        };
        let is_inheriting = self.is_inheriting.load(Ordering::Acquire);
        ensure!(
            !is_inheriting,
            "the process before it is still finishing its requests; wait for that, or end it"
        );
        ensure!(sockets.len() <= MAX_SOCKETS, "it has more than {} threads", MAX_SOCKETS - 1);
        line.send(StepResult::Ok(())).await?;
        let mut fds = Fds::new();
        let path = self.folder.socket(SOCKETS);
        for (name, fd) in sockets.iter() {
            fds.add(name.clone(), *fd);
        }
        tokio::task::spawn_blocking(move || fds.send_to_sock(&*path.to_string_lossy())).await??;

        let Step::TakeOver = line.receive().await? else { bail!("the new process is out of step") };
        let pause = Pause::begin(gateway);
        let Some(report) = report(gateway).await else { bail!("its ledger is behind") };
        let journal_folder = std::path::absolute(&gateway.store.ledger.journal_folder)?;
        let affinities = gateway.setup().registry.dispatcher.affinities();
        let exchange = async {
            line.send(StepResult::Ok(HandoverState { journal_folder, affinities, report })).await?;
            line.receive().await
        };
        let Ok(Ok(Step::Serving)) = timeout(PAUSE, exchange).await else {
            bail!("the new process did not start to serve");
        };
        line.send(StepResult::Ok(())).await?;
        std::mem::forget(pause);
        gateway.handover.enter(Phase::HandedOver(self.folder.socket(RELAY).into()));
        Ok(())
    }
}

/// Dropping it goes back to serving.
struct Pause<'a>(&'a Gateway);

impl Pause<'_> {
    fn begin(gateway: &Gateway) -> Pause<'_> {
        gateway.handover.enter(Phase::Paused);
        gateway.store.ledger.set_shared(true);
        Pause(gateway)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.store.ledger.set_shared(false);
        self.0.handover.enter(Phase::Serving);
    }
}

impl NewProcess {
    pub fn process_id(&self) -> Option<u32> {
        self.line.0.get_ref().peer_cred().ok()?.pid()?.try_into().ok()
    }

    /// Reports what this process's requests hold whenever that changes. It never returns. The line closes with the
    /// process, which is how the new process learns of its end.
    pub async fn send_reports(mut self, gateway: Arc<Gateway>) {
        let mut told = None;
        loop {
            tokio::time::sleep(REPORT_INTERVAL).await;
            gateway.follow_directory().await;
            if let Some(report) =
                report(&gateway).await.filter(|latest| told.as_ref() != Some(latest))
            {
                let _ = self.line.send(&report).await;
                told = Some(report);
            }
        }
    }
}

/// The holds are read first. Whatever had ended by then is in the database once the ledger has caught up.
async fn report(gateway: &Gateway) -> Option<RunningReport> {
    let holds = gateway.limiter.holds();
    let views = gateway.setup().registry.dispatcher.views().into_iter();
    // Each slot that comes free here goes to this process's queue, so one is left out of the count. Otherwise the new
    // process would have to wait for the whole queue.
    let load = views
        .map(|view| (view.name, view.in_flight.saturating_sub((view.queued > 0).into())))
        .collect();
    gateway.store.ledger.store_now().await.then_some(RunningReport { holds, load })
}
