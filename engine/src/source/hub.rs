//! A repository on Hugging Face, through the cache that its own tools use.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::download::{self, Blob};
use super::web;
use crate::error::{LoadError, Result, in_file, refuse};

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: u32 = 5;

pub(crate) struct Repository {
    pub id: String,
    folder: PathBuf,
    /// The commit that every file comes from once it is known, so that none is of another version.
    commit: Option<String>,
    endpoint: String,
    token: Option<String>,
    /// Why the hub is not asked again.
    failure: Option<String>,
}

/// A file that the hub has.
pub(super) struct Remote {
    name: String,
    commit: String,
    etag: String,
    pub size: u64,
}

#[derive(Deserialize)]
struct Listing {
    siblings: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    rfilename: String,
}

/// Whether it can be joined to a folder or a URL without leading out of it.
pub(super) fn is_plain_path(path: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    path.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.') && part.bytes().all(is_plain))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Repository {
    pub(super) fn new(id: &str) -> Result<Repository> {
        let caches = variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home =
            variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches?.join("huggingface")));
        let Some(cache) = variable("HF_HUB_CACHE")
            .map(PathBuf::from)
            .or_else(|| Some(home.as_ref()?.join("hub")))
        else {
            refuse!("this user has no home folder to keep {id} in; name one with HF_HOME")
        };
        let read = |path: PathBuf| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        let is_offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
        Ok(Repository {
            id: id.into(),
            commit: read(folder.join("refs/main")).filter(|commit| is_plain_path(commit)),
            folder,
            endpoint: variable("HF_ENDPOINT")
                .unwrap_or("https://huggingface.co".into())
                .trim_end_matches('/')
                .into(),
            token: variable("HF_TOKEN")
                .or_else(|| read(home?.join("token")))
                .filter(|token| !token.is_empty()),
            failure: is_offline.then(|| "HF_HUB_OFFLINE is set".into()),
        })
    }

    /// `None` if the repository has no such file.
    pub(super) fn describe(&mut self, name: &str) -> Result<Option<Remote>> {
        if !is_plain_path(name) || self.known(".no_exist", name).is_some() {
            return Ok(None);
        }
        self.online(|repository| repository.ask_about(name))
    }

    pub(super) fn download(&mut self, remote: &Remote) -> Result<PathBuf> {
        self.online(|repository| repository.save(remote))
    }

    /// Reads a file from its start, and keeps none of it.
    pub(super) fn stream(&mut self, remote: &Remote) -> Result<Box<dyn Read>> {
        self.online(|repository| {
            Ok(Box::new(download::stream(&repository.blob(remote))?) as Box<dyn Read>)
        })
    }

    /// The names of all its files.
    pub(super) fn list(&mut self) -> Result<Vec<String>> {
        self.online(|Repository { endpoint, id, commit, token, .. }| {
            let url = format!(
                "{endpoint}/api/models/{id}/revision/{}",
                commit.as_deref().unwrap_or("main")
            );
            let listing = download::read_small(&url, token.as_deref())?;
            let listing: Listing = serde_json::from_slice(&listing).map_err(|cause| {
                LoadError(format!("{endpoint} did not list its files as a hub does: {cause}"))
            })?;
            Ok(listing.siblings.into_iter().map(|file| file.rfilename).collect())
        })
    }

    /// The names of its files that are on this machine. Large ones are published at most one folder down.
    pub(super) fn cached_files(&self) -> Vec<String> {
        let Some(snapshot) = self.known("snapshots", "") else { return Vec::new() };
        let within = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let paths = within(&snapshot).flat_map(|path| within(&path).chain([path]));
        paths
            .filter(|path| path.is_file())
            .filter_map(|path| Some(path.strip_prefix(&snapshot).ok()?.to_str()?.into()))
            .collect()
    }

    /// After one failure the hub is not asked again, since each try may take long.
    fn online<T>(&mut self, call: impl FnOnce(&mut Repository) -> Result<T>) -> Result<T> {
        let outcome =
            self.failure.clone().map_or_else(|| call(self), |cause| Err(LoadError(cause)));
        outcome.or_else(|LoadError(cause)| {
            let cause = self.failure.insert(cause);
            refuse!("{} is not in the cache, and cannot be downloaded: {cause}", self.id)
        })
    }

    pub(super) fn known(&self, kind: &str, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(kind).join(self.commit.as_ref()?).join(name))
            .filter(|path| path.exists())
    }

    fn url(&self, revision: &str, name: &str) -> String {
        format!("{}/{}/resolve/{revision}/{name}", self.endpoint, self.id)
    }

    fn blob<'a>(&'a self, Remote { name, commit, etag, size }: &'a Remote) -> Blob<'a> {
        Blob { name, url: self.url(commit, name), token: self.token.as_deref(), etag, size: *size }
    }

    fn ask_about(&self, name: &str) -> Result<Option<Remote>> {
        let answer = self.ask(self.url(self.commit.as_deref().unwrap_or("main"), name))?;
        let header = |names: &[&str]| {
            let value = names.iter().find_map(|name| answer.headers().get(*name)?.to_str().ok())?;
            Some(value.trim_start_matches("W/").trim_matches('"'))
                .filter(|value| is_plain_path(value))
        };
        match (answer.status().as_u16(), &self.commit) {
            (200..=399, _) => {}
            // Other tools trust this mark for ever, so a 404 from a proxy on the way is not enough.
            (404, Some(commit)) if header(&["x-error-code"]) == Some("EntryNotFound") => {
                // A cache that cannot be written to is only asked about again.
                let _ = write(&self.folder.join(".no_exist").join(commit).join(name), "");
                return Ok(None);
            }
            (404, _) => return Ok(None),
            (status, _) => return Err(download::refusal(status).into()),
        }
        let size = header(&["x-linked-size", "content-length"]).and_then(|size| size.parse().ok());
        let commit = self.commit.as_deref().or(header(&["x-repo-commit"])).map(str::to_owned);
        let (Some(commit), Some(etag), Some(size)) =
            (commit, header(&["x-linked-etag", "etag"]), size)
        else {
            refuse!(
                "{} did not give the commit, tag and size of {name}, as a hub does",
                self.endpoint
            )
        };
        Ok(Some(Remote { name: name.into(), commit, etag: etag.into(), size }))
    }

    fn save(&mut self, remote: &Remote) -> Result<PathBuf> {
        let Remote { name, commit, etag, .. } = remote;
        download::save(&self.blob(remote), &self.folder.join("blobs").join(etag))?;

        let link = self.folder.join("snapshots").join(commit).join(name);
        let target = format!("{}blobs/{etag}", "../".repeat(name.split('/').count() + 1));
        fs::create_dir_all(link.parent().unwrap_or(&link)).map_err(in_file(&link))?;
        // The link may be there already, from another process or from before its blob was deleted.
        if let Err(error) = std::os::unix::fs::symlink(target, &link)
            && !link.exists()
        {
            return Err(in_file(&link)(error));
        }
        if self.commit.is_none() {
            write(&self.folder.join("refs/main"), commit)?;
        }
        self.commit = Some(commit.clone());
        Ok(link)
    }

    /// Follows redirects only within the hub, since the one that leaves it describes the file.
    fn ask(&self, mut url: String) -> Result<http::Response<ureq::Body>> {
        let agent = web::agent(&self.endpoint, TIMEOUT);
        for _ in 0..MAX_REDIRECTS {
            let answer = download::authorised(agent.head(&url), self.token.as_deref()).call();
            let answer = answer.map_err(|cause| {
                LoadError(format!("{} cannot be reached ({cause})", self.endpoint))
            })?;
            match answer.headers().get("location").and_then(|location| location.to_str().ok()) {
                Some(path) if path.starts_with('/') => {
                    url = self.endpoint.split('/').take(3).collect::<Vec<_>>().join("/") + path
                }
                _ => return Ok(answer),
            }
        }
        refuse!("the hub redirects without end")
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| fs::write(path, text))
        .map_err(in_file(path))
}
