//! The files of one model, in a folder or in a repository.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

use super::hub::{self, Repository};
use crate::error::{LoadError, Result, in_file};

/// A file up to this size is downloaded at once, since its header would not come much sooner.
const SMALL_FILE_BYTES: u64 = 32 << 20;

pub(crate) enum Folder {
    Local(PathBuf),
    Hub(Box<Repository>),
}

/// How much of a large file that is not on this machine is fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fetch {
    Header,
    Whole,
}

pub(crate) struct WeightFile {
    /// For messages.
    pub path: PathBuf,
    pub size: u64,
    /// Reads from its first byte on.
    pub start: Box<dyn Read>,
    /// `None` if it is not downloaded.
    pub file: Option<Arc<File>>,
}

impl WeightFile {
    pub(super) fn local(path: PathBuf) -> Result<WeightFile> {
        let file = Arc::new(File::open(&path).map_err(in_file(&path))?);
        let size = file.metadata().map_err(in_file(&path))?.len();
        Ok(WeightFile { path, size, start: Box::new(file.clone()), file: Some(file) })
    }
}

impl Folder {
    pub fn file(&mut self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| self.lacks(&[name]))
    }

    /// The first of these that there is. It looks for all on this machine before it asks the hub.
    pub fn weights(&mut self, names: &[&str], fetch: Fetch) -> Result<WeightFile> {
        if let Some(path) = names.iter().find_map(|name| self.local_file(name)) {
            return WeightFile::local(path);
        }
        if let Folder::Hub(repository) = self {
            for name in names {
                let Some(remote) = repository.describe(name)? else { continue };
                return if fetch == Fetch::Whole || remote.size <= SMALL_FILE_BYTES {
                    WeightFile::local(repository.download(&remote)?)
                } else {
                    let path = PathBuf::from(&repository.id).join(name);
                    Ok(WeightFile {
                        path,
                        size: remote.size,
                        start: repository.stream(&remote)?,
                        file: None,
                    })
                };
            }
        }
        Err(self.lacks(names))
    }

    /// With no network, a file that is not in the cache is taken not to exist. So ask for these before
    /// the weights: a download that broke off then fails, and is not served without them.
    pub fn optional(&mut self, name: &str) -> Option<PathBuf> {
        self.find(name)
            .inspect_err(|_| {
                tracing::warn!("the model may have a {name}, but the hub could not be asked")
            })
            .ok()?
    }

    /// The file, if it is on this machine. The hub is not asked.
    pub fn local_file(&self, name: &str) -> Option<PathBuf> {
        match self {
            _ if !hub::is_plain_path(name) => None,
            Folder::Local(folder) => Some(folder.join(name)).filter(|path| path.exists()),
            Folder::Hub(repository) => repository.known("snapshots", name),
        }
    }

    fn find(&mut self, name: &str) -> Result<Option<PathBuf>> {
        match (self.local_file(name), self) {
            (None, Folder::Hub(repository)) => {
                repository.describe(name)?.map(|remote| repository.download(&remote)).transpose()
            }
            (found, _) => Ok(found),
        }
    }

    fn lacks(&self, names: &[&str]) -> LoadError {
        let place = match self {
            Folder::Local(folder) => folder.display().to_string(),
            Folder::Hub(repository) => format!("{} on Hugging Face", repository.id),
        };
        LoadError(format!("{place} has no {}", names.join(" or ")))
    }
}
