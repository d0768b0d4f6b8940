//! Where the bytes come from. Each source is read by a thread, since a pipe may block for ever.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, ensure};
use tokio::sync::mpsc::{Receiver, Sender, channel};

const PIECE_BYTES: usize = 64 * 1024;
const PIECES_AHEAD: usize = 8;

pub(super) enum Piece {
    Bytes(Vec<u8>),
    /// The end of a file. Any bytes that follow are of another.
    Break,
}

pub(super) struct Source {
    name: String,
    pieces: Option<Receiver<io::Result<Piece>>>,
    program: Option<Program>,
}

pub(super) struct Sink(Sender<io::Result<Piece>>);

/// A child that does not outlive its use.
pub(super) struct Program(Option<Child>);

pub(super) fn is_standard_input(path: &Path) -> bool {
    path.as_os_str() == "-"
}

impl Source {
    pub fn none() -> Source {
        Source { name: String::new(), pieces: None, program: None }
    }

    pub fn path(path: &Path, follows: bool) -> Source {
        if is_standard_input(path) {
            return Source::read("standard input".into(), |sink| sink.forward_from(io::stdin()));
        }
        let path = path.to_owned();
        Source::read(path.display().to_string(), move |sink| {
            let file = File::open(&path)?;
            if follows && file.metadata()?.is_file() {
                super::tail::follow(&path, file, sink)
            } else {
                sink.forward_from(file)
            }
        })
    }

    pub fn program(mut command: Command) -> anyhow::Result<Source> {
        let name = command.get_program().display().to_string();
        let (program, output) =
            Program::start(&mut command).with_context(|| format!("cannot run {name}"))?;
        Ok(Source {
            program: Some(program),
            ..Source::read(name, |sink| sink.forward_from(output))
        })
    }

    fn read(name: String, work: impl FnOnce(&Sink) -> io::Result<()> + Send + 'static) -> Source {
        let (sender, pieces) = channel(PIECES_AHEAD);
        std::thread::spawn(move || {
            let sink = Sink(sender);
            if let Err(error) = work(&sink) {
                let _ = sink.0.blocking_send(Err(error));
            }
        });
        Source { name, pieces: Some(pieces), program: None }
    }

    pub fn is_open(&self) -> bool {
        self.pieces.is_some()
    }

    /// The last piece is a break. After it, this never returns.
    pub async fn next(&mut self) -> anyhow::Result<Piece> {
        let Some(pieces) = &mut self.pieces else { return std::future::pending().await };
        if let Some(piece) = pieces.recv().await {
            return piece.with_context(|| format!("cannot read {}", self.name));
        }
        self.pieces = None;
        if let Some(mut child) = self.program.as_mut().and_then(|program| program.0.take()) {
            let status = child.wait()?;
            // A terminal's Ctrl-C reaches the child too, and may be seen there first.
            let is_interrupted = status.signal() == Some(rustix::process::Signal::INT.as_raw());
            ensure!(status.success() || is_interrupted, "{} failed ({status})", self.name);
        }
        Ok(Piece::Break)
    }
}

impl Sink {
    pub fn send(&self, piece: Piece) -> io::Result<()> {
        self.0.blocking_send(Ok(piece)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn forward_from(&self, mut reader: impl Read) -> io::Result<()> {
        while let Some(bytes) = next_bytes(&mut reader)? {
            self.send(Piece::Bytes(bytes))?;
        }
        Ok(())
    }
}

pub(super) fn next_bytes(reader: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; PIECE_BYTES];
    let length = loop {
        match reader.read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => break result?,
        }
    };
    bytes.truncate(length);
    Ok((length > 0).then_some(bytes))
}

impl Program {
    pub fn start(command: &mut Command) -> io::Result<(Program, ChildStdout)> {
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
        let output = child.stdout.take().expect("its output is piped");
        Ok((Program(Some(child)), output))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill();
            // A process that is stuck in a GPU's driver does not die when it is killed.
            std::thread::spawn(move || child.wait());
        }
    }
}
