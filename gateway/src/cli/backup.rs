//! `tacho backup`.

use std::path::PathBuf;

use anyhow::Context;

use super::location::Location;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tacho backup /backups/tacho-2026-12-25
  tacho serve --config tacho.toml --data-dir /backups/tacho-2026-12-25    # to restore")]
pub(super) struct Options {
    /// A new or empty folder
    #[arg(value_name = "DIR")]
    destination: PathBuf,
    #[command(flatten)]
    location: Location,
}

pub(super) fn run(Options { destination, location }: Options) -> anyhow::Result<()> {
    let folder = location.data_dir()?;
    let size = tacho_store::back_up(&folder, &destination)
        .with_context(|| format!("cannot back up {}", folder.display()))?;
    let from = folder.display();
    let to = destination.display();
    let size = bytesize::ByteSize(size);
    super::print_line(format_args!("Copied {from} to {to} ({size})."));
    Ok(())
}
