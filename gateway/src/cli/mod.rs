//! The `tacho` command.

mod banner;
mod check;
mod serve;
mod source;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An OpenAI-compatible gateway that measures every request.
#[derive(Parser)]
#[command(name = "tacho", version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway (what `tacho` does with no command)
    Serve(serve::Options),
    /// Validate a configuration without serving it
    Check(check::Options),
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let result = run(arguments.command.unwrap_or(Command::Serve(arguments.serve)));
    crate::telemetry::log::flush();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = match command {
        Command::Serve(options) => runtime.block_on(serve::run(options)),
        Command::Check(options) => runtime.block_on(check::run(options)),
    };
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// Prints to standard output. Unlike `println!`, it does not panic if the reader has gone.
fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stdout(), "{text}");
}
