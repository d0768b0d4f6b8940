//! Finds a model's files, on this machine or on Hugging Face.

mod download;
mod folder;
mod gguf;
mod hub;
mod web;

use std::path::{Path, PathBuf};

pub(crate) use self::folder::{Fetch, Folder, WeightFile};
pub(crate) use self::gguf::GgufFile;
use self::hub::Repository;
use crate::error::{Result, refuse};

/// What Ollama's and a browser's names for a repository start with.
const HUB_PREFIXES: [&str; 4] =
    ["hf.co/", "huggingface.co/", "https://hf.co/", "https://huggingface.co/"];

pub(crate) enum Source {
    Gguf(GgufFile),
    Folder(Folder),
}

/// What a model's setting names.
#[derive(Debug, PartialEq, Eq)]
enum Location<'a> {
    Folder(&'a Path),
    File(&'a Path),
    Repository(&'a str),
    FileInRepository {
        id: &'a str,
        file: &'a str,
    },
    /// A repository of GGUF files, and the quantisation to take.
    Quantised {
        id: &'a str,
        tag: Option<&'a str>,
    },
}

/// The name that a model is served under. It needs no network.
pub fn served_name(model: &str) -> Result<String> {
    let path = match Location::of(model)? {
        Location::Folder(path) => std::path::absolute(path).unwrap_or_default(),
        Location::File(_) | Location::FileInRepository { .. } => {
            PathBuf::from(model).with_extension("")
        }
        Location::Repository(_) | Location::Quantised { .. } => return Ok(model.into()),
    };
    let name = path.file_name().map_or("model".into(), |name| name.to_string_lossy());
    Ok(gguf::without_part_number(&name).into())
}

impl Source {
    pub fn find(model: &str) -> Result<Source> {
        let on_hub = |id| Repository::new(id).map(Box::new);
        Ok(match Location::of(model)? {
            Location::Folder(path) => Source::Folder(Folder::Local(path.into())),
            Location::File(path) => Source::Gguf(GgufFile::Local(path.into())),
            Location::Repository(id) => Source::Folder(Folder::Hub(on_hub(id)?)),
            Location::FileInRepository { id, file } => {
                Source::Gguf(GgufFile::Hub(Folder::Hub(on_hub(id)?), file.into()))
            }
            Location::Quantised { id, tag } => Source::Gguf(GgufFile::by_tag(on_hub(id)?, tag)?),
        })
    }
}

impl Location<'_> {
    fn of(model: &str) -> Result<Location<'_>> {
        let path = Path::new(model);
        if path.exists() {
            return Ok(if path.is_dir() { Location::Folder(path) } else { Location::File(path) });
        }
        let name =
            HUB_PREFIXES.iter().find_map(|prefix| model.strip_prefix(prefix)).unwrap_or(model);
        let (name, tag) =
            name.split_once(':').map_or((name, None), |(name, tag)| (name, Some(tag)));
        match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            _ if !hub::is_plain_path(name) || !tag.is_none_or(hub::is_plain_path) => {}
            [_, last] if last.ends_with(".gguf") => {}
            [_, last] if tag.is_some() || last.to_lowercase().contains("gguf") => {
                return Ok(Location::Quantised {
                    id: name,
                    tag: tag.filter(|tag| *tag != "latest"),
                });
            }
            [_, _] => return Ok(Location::Repository(name)),
            [owner, repository, file] if file.ends_with(".gguf") && tag.is_none() => {
                let in_browser = ["blob/main/", "resolve/main/"]
                    .iter()
                    .find_map(|prefix| file.strip_prefix(prefix));
                let id = &name[..owner.len() + 1 + repository.len()];
                return Ok(Location::FileInRepository { id, file: in_browser.unwrap_or(file) });
            }
            _ => {}
        }
        refuse!(
            "{model} is not a file or a folder, nor a Hugging Face id such as {}",
            crate::DEFAULT_MODEL
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_llama_cpp_ollama_and_browsers_write_them() {
        let quantised = |id, tag| Location::Quantised { id, tag };
        let file = |file| Location::FileInRepository { id: "o/r", file };
        for (model, location, name) in [
            ("o/r", Location::Repository("o/r"), "o/r"),
            ("hf.co/o/r", Location::Repository("o/r"), "hf.co/o/r"),
            ("o/r:Q4_K_M", quantised("o/r", Some("Q4_K_M")), "o/r:Q4_K_M"),
            ("hf.co/o/r-GGUF", quantised("o/r-GGUF", None), "hf.co/o/r-GGUF"),
            ("hf.co/o/r:latest", quantised("o/r", None), "hf.co/o/r:latest"),
            ("o/r/Q8/m-1.5-00001-of-00003.gguf", file("Q8/m-1.5-00001-of-00003.gguf"), "m-1.5"),
            ("https://huggingface.co/o/r/blob/main/m.gguf", file("m.gguf"), "m"),
        ] {
            assert_eq!(
                (Location::of(model).unwrap(), &*served_name(model).unwrap()),
                (location, name)
            );
        }
        for model in [
            "qwen3:8b",
            "o/r:",
            "o/r:../x",
            "models/m.gguf",
            "o/r/m.gguf:Q4_0",
            "https://example.com/o/r",
        ] {
            assert!(Location::of(model).is_err(), "{model}");
        }
    }
}
