//! Finds a model's files, on this machine or on Hugging Face.

mod download;
mod hub;
mod web;

use std::path::{Path, PathBuf};

use self::hub::Repository;
use crate::error::{LoadError, Result, refuse};

pub(crate) enum Source {
    Gguf(PathBuf),
    Folder(Folder),
}

/// The files that Transformers saves.
pub(crate) enum Folder {
    Local(PathBuf),
    Hub(Box<Repository>),
}

impl Source {
    /// Also gives the name that the model is served under.
    pub fn find(model: &str) -> Result<(Source, String)> {
        let path = Path::new(model);
        let named = |name: Option<&std::ffi::OsStr>| {
            name.map_or("model".into(), |name| name.to_string_lossy().into_owned())
        };
        if path.is_dir() {
            let name = named(std::path::absolute(path).unwrap_or_default().file_name());
            return Ok((Source::Folder(Folder::Local(path.into())), name));
        } else if path.exists() {
            return Ok((Source::Gguf(path.into()), named(path.file_stem())));
        }
        match model.splitn(3, '/').collect::<Vec<_>>()[..] {
            _ if !hub::is_plain_path(model) => {}
            [_, name] if !name.ends_with(".gguf") => {
                return Ok((
                    Source::Folder(Folder::Hub(Box::new(Repository::new(model)?))),
                    model.into(),
                ));
            }
            [owner, name, file] if file.ends_with(".gguf") => {
                let file = Folder::Hub(Box::new(Repository::new(&format!("{owner}/{name}"))?))
                    .file(file)?;
                return Ok((Source::Gguf(file), named(path.file_stem())));
            }
            _ => {}
        }
        refuse!(
            "{model} is not a file or a folder, nor a Hugging Face id such as {}",
            crate::DEFAULT_MODEL
        )
    }
}

impl Folder {
    pub fn file(&mut self, name: &str) -> Result<PathBuf> {
        self.first_of(&[name])
    }

    /// Looks for all the names on this machine before it downloads any.
    pub fn first_of(&mut self, names: &[&str]) -> Result<PathBuf> {
        let place = match self {
            Folder::Local(folder) => folder.display().to_string(),
            Folder::Hub(repository) => format!("{} on Hugging Face", repository.id),
        };
        self.find(names)?.ok_or_else(|| LoadError(format!("{place} has no {}", names.join(" or "))))
    }

    /// With no network, a file that is not in the cache is taken not to exist. So ask for these before
    /// the weights: a download that broke off then fails, and is not served without them.
    pub fn optional(&mut self, name: &str) -> Option<PathBuf> {
        self.find(&[name])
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

    fn find(&mut self, names: &[&str]) -> Result<Option<PathBuf>> {
        match (names.iter().find_map(|name| self.local_file(name)), self) {
            (None, Folder::Hub(repository)) => repository.download_first_of(names),
            (found, _) => Ok(found),
        }
    }
}
