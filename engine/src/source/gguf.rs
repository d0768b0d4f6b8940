//! Chooses a GGUF file by its quantisation, and finds the parts of a split one.

use std::path::PathBuf;

use super::folder::{Fetch, Folder, WeightFile};
use super::hub::Repository;
use crate::error::{Result, refuse};

/// Where no quantisation is named, in the order of llama.cpp's preference.
const USUAL_TAGS: [&str; 2] = ["Q4_K_M", "Q8_0"];

/// Files that are published beside a model, and are not one.
const COMPANIONS: [&str; 3] = ["mmproj", "imatrix", "mtp-"];

/// Any one part stands for all of a split file.
pub(crate) enum GgufFile {
    Local(PathBuf),
    Hub(Folder, String),
}

impl GgufFile {
    /// The very file, if it is cached, is taken without asking the hub.
    pub(super) fn by_tag(mut repository: Box<Repository>, tag: Option<&str>) -> Result<GgufFile> {
        let cached = repository.cached_files();
        let name = match choose(&cached, tag.or(Some(USUAL_TAGS[0]))) {
            Some(name) => name,
            None => {
                // With no tag, what is cached may not be the usual file, but it serves where the hub is out of reach.
                let files = match repository.list() {
                    Err(_) if choose(&cached, tag).is_some() => cached,
                    listed => listed?,
                };
                let Some(name) = choose(&files, tag) else {
                    let models = models(&files).collect::<Vec<_>>();
                    refuse!(
                        "{} has no GGUF file in {}; it has {}",
                        repository.id,
                        tag.map_or_else(|| USUAL_TAGS.join(" or "), Into::into),
                        if models.is_empty() { "none".into() } else { models.join(", ") }
                    )
                };
                name
            }
        };
        Ok(GgufFile::Hub(Folder::Hub(repository), name))
    }

    /// How many parts its name says that there are.
    pub fn parts(&self) -> usize {
        self.split().map_or(1, |(_, count)| count)
    }

    pub fn open(&mut self, part: usize, fetch: Fetch) -> Result<WeightFile> {
        let numbered =
            self.split().map(|(stem, count)| format!("{stem}-{:05}-of-{count:05}.gguf", part + 1));
        match self {
            GgufFile::Local(path) => {
                WeightFile::local(numbered.map_or_else(|| path.clone(), Into::into))
            }
            GgufFile::Hub(folder, name) => {
                folder.weights(&[numbered.as_ref().unwrap_or(name)], fetch)
            }
        }
    }

    fn split(&self) -> Option<(&str, usize)> {
        let name = match self {
            GgufFile::Local(path) => path.to_str()?,
            GgufFile::Hub(_, name) => name,
        };
        split_name(name.strip_suffix(".gguf")?).map(|(stem, _, count)| (stem, count))
    }
}

pub(super) fn without_part_number(name: &str) -> &str {
    split_name(name).map_or(name, |(stem, ..)| stem)
}

/// Takes `name-00002-of-00003` apart.
fn split_name(name: &str) -> Option<(&str, usize, usize)> {
    let number = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    Some((stem, number(part)?, number(count)?))
}

/// The files that are a model, or the first part of one.
fn models(files: &[String]) -> impl Iterator<Item = &str> {
    files.iter().map(String::as_str).filter(|file| {
        let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
        let is_first = |stem| split_name(stem).is_none_or(|(_, part, _)| part == 1);
        name.strip_suffix(".gguf").is_some_and(is_first)
            && !COMPANIONS
                .iter()
                .any(|word| name.starts_with(word) || name.contains(&format!(".{word}")))
    })
}

/// Of several files with the tag, the one with the shortest name is the plain one.
fn choose(files: &[String], tag: Option<&str>) -> Option<String> {
    let with_tag = |tag: &str| {
        let as_words = |text: &str| format!("-{}-", text.to_lowercase().replace(['.', '/'], "-"));
        models(files)
            .filter(|file| as_words(file).contains(&as_words(tag)))
            .min_by_key(|file| (file.len(), *file))
    };
    let only = || models(files).next().filter(|_| models(files).count() == 1);
    match tag {
        Some(tag) => with_tag(tag),
        None => USUAL_TAGS.into_iter().find_map(with_tag).or_else(only),
    }
    .map(Into::into)
}

#[cfg(test)]
mod tests {
    use super::choose;

    #[test]
    fn a_tag_is_a_whole_word_of_a_model_s_first_file() {
        let files = [
            "README.md",
            "mmproj-F16.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "m.IQ4_XS.gguf",
            "m-BF16.gguf",
            "Q8_0/m-00002-of-00002.gguf",
            "Q8_0/m-00001-of-00002.gguf",
        ]
        .map(String::from);
        for (tag, expected) in [
            (None, Some("m-Q4_K_M.gguf")),
            (Some("q4_k_m"), Some("m-Q4_K_M.gguf")),
            (Some("UD-Q4_K_M"), Some("m-UD-Q4_K_M.gguf")),
            (Some("IQ4_XS"), Some("m.IQ4_XS.gguf")),
            (Some("Q8_0"), Some("Q8_0/m-00001-of-00002.gguf")),
            (Some("m-BF16.gguf"), Some("m-BF16.gguf")),
            (Some("Q4_K"), None),
            (Some("F16"), None),
        ] {
            assert_eq!(choose(&files, tag).as_deref(), expected, "{tag:?}");
        }
        assert_eq!(choose(&files[..2], None), None);
        assert_eq!(choose(&files[4..5], None).as_deref(), Some("m.IQ4_XS.gguf"));
    }
}
