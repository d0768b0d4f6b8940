//! Starting the process that is to take over.

use tokio::signal::unix::Signal;

/// Runs the command that started this process, with `--upgrade`. A link or a file that has been replaced since
/// leads to the new program.
pub async fn upgrade_on(mut signal: Signal) {
    let mut words =
        std::env::args_os().filter(|word| word != "--upgrade").collect::<Vec<_>>().into_iter();
    let Some(program) = words.next() else { return };
    let arguments = words.chain(["--upgrade".into()]).collect::<Vec<_>>();
    while signal.recv().await.is_some() {
        match std::process::Command::new(&program).args(&arguments).spawn() {
            // If it gives up, it must be reaped.
            Ok(mut child) => drop(std::thread::spawn(move || child.wait())),
            Err(error) => tracing::error!("{} cannot be started: {error}", program.display()),
        }
    }
}
