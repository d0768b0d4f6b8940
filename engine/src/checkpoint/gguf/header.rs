//! The header of a GGUF file: named values, and then where each tensor lies.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;

use tacho_kernels::formats::Format;

use crate::checkpoint::tensors::Index;
use crate::error::{LoadError, Result, refuse};

/// The largest vocabularies take a tenth of this. A corrupt count is stopped by it.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_ITEMS: u64 = 1 << 22;

const ARRAY: u32 = 9;
const TEXT: u32 = 8;

pub(super) enum Item {
    /// Flags too. No integer that matters here is beyond what this holds exactly.
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
}

pub(super) struct Metadata(HashMap<String, Item>);

struct Reader<'a> {
    bytes: BufReader<&'a File>,
    position: u64,
    size: u64,
}

pub(super) fn read(file: File, size: u64) -> Result<(Metadata, Index)> {
    let file = Arc::new(file);
    let mut reader = Reader { bytes: BufReader::with_capacity(1 << 16, &file), position: 0, size };
    if reader.array().ok() != Some(*b"GGUF") {
        refuse!("it is not a GGUF file; for safetensors, name their folder");
    }
    let version = reader.u32()?;
    if !(2..=3).contains(&version) {
        refuse!("GGUF version {version} is not supported; 2 and 3 are");
    }
    let tensor_count = reader.count()?;
    let item_count = reader.count()?;
    let items = (0..item_count).map(|_| Ok((reader.text()?, reader.item()?)));
    let metadata = Metadata(items.collect::<Result<_>>()?);

    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        let name = reader.text()?;
        let mut dimensions =
            (0..reader.u32()?.min(5)).map(|_| reader.u64()).collect::<Result<Vec<_>>>()?;
        dimensions.reverse();
        tensors.push((name, dimensions, reader.u32()?, reader.u64()?));
    }
    let alignment = metadata
        .optional_number("general.alignment")
        .map_or(32, |alignment| (alignment as u64).clamp(1, 1 << 30));
    let start = reader.position.next_multiple_of(alignment);
    let mut index = Index::default();
    // What it is matters more to its owner than which of its tensors is the first that cannot be read.
    crate::checkpoint::Architecture::named(metadata.text("general.architecture")?)?;
    for (name, dimensions, kind, offset) in tensors {
        let format = format(kind, &name)?;
        index.add(name, (&file, size), offset.saturating_add(start), format, &dimensions)?;
    }
    Ok((metadata, index))
}

fn format(kind: u32, tensor: &str) -> Result<Format> {
    let name = match kind {
        0 => return Ok(Format::F32),
        1 => return Ok(Format::F16),
        2 => return Ok(Format::Q4_0),
        6 => return Ok(Format::Q5_0),
        8 => return Ok(Format::Q8_0),
        12 => return Ok(Format::Q4_K),
        13 => return Ok(Format::Q5_K),
        14 => return Ok(Format::Q6_K),
        30 => return Ok(Format::BF16),
        3 => return Ok(Format::Q4_1),
        7 => return Ok(Format::Q5_1),
        10 => "Q2_K".into(),
        11 => "Q3_K".into(),
        16..=23 | 29 => "one of the IQ formats".into(),
        _ => format!("of type {kind}"),
    };
    refuse!(
        "the tensor {tensor:?} is {name}, which is not supported; F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K and Q6_K are"
    )
}

impl Metadata {
    pub fn optional_number(&self, key: &str) -> Option<f64> {
        if let Item::Number(number) = self.0.get(key)? { Some(*number) } else { None }
    }

    pub fn number(&self, key: &str) -> Result<f64> {
        self.optional_number(key).ok_or_else(|| missing(key))
    }

    pub fn text(&self, key: &str) -> Result<&str> {
        if let Some(Item::Text(text)) = self.0.get(key) { Ok(text) } else { Err(missing(key)) }
    }

    pub fn numbers(&self, key: &str) -> Result<&[f64]> {
        if let Some(Item::Numbers(numbers)) = self.0.get(key) {
            Ok(numbers)
        } else {
            Err(missing(key))
        }
    }

    pub fn texts(&self, key: &str) -> Result<&[String]> {
        if let Some(Item::Texts(texts)) = self.0.get(key) { Ok(texts) } else { Err(missing(key)) }
    }
}

fn missing(key: &str) -> LoadError {
    LoadError(format!("`{key}` is missing, or is of the wrong type"))
}

impl Reader<'_> {
    fn item(&mut self) -> Result<Item> {
        Ok(match self.u32()? {
            TEXT => Item::Text(self.text()?),
            ARRAY => match (self.u32()?, self.count()?) {
                (TEXT, count) => {
                    Item::Texts((0..count).map(|_| self.text()).collect::<Result<_>>()?)
                }
                (kind, count) => {
                    Item::Numbers((0..count).map(|_| self.number(kind)).collect::<Result<_>>()?)
                }
            },
            kind => Item::Number(self.number(kind)?),
        })
    }

    fn number(&mut self, kind: u32) -> Result<f64> {
        Ok(match kind {
            0 | 7 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            10 => self.u64()? as f64,
            11 => self.u64()?.cast_signed() as f64,
            12 => f64::from_bits(self.u64()?),
            _ => return Err(self.corrupt()),
        })
    }

    fn text(&mut self) -> Result<String> {
        let length = self.u64()?;
        let mut bytes = vec![0; self.claim(length)?];
        self.bytes.read_exact(&mut bytes).map_err(|_| self.corrupt())?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|bytes| String::from_utf8_lossy(bytes.as_bytes()).into_owned()))
    }

    fn count(&mut self) -> Result<u64> {
        Some(self.u64()?).filter(|count| *count <= MAX_ITEMS).ok_or_else(|| self.corrupt())
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        self.claim(LENGTH as u64)?;
        self.bytes.read_exact(&mut bytes).map_err(|_| self.corrupt())?;
        Ok(bytes)
    }

    fn claim(&mut self, length: u64) -> Result<usize> {
        if length > self.size.min(MAX_HEADER_BYTES) - self.position {
            return Err(self.corrupt());
        }
        self.position += length;
        Ok(length as usize)
    }

    fn corrupt(&self) -> LoadError {
        LoadError(format!(
            "the file is cut short or corrupt, in its header at byte {} of {}",
            self.position, self.size
        ))
    }
}
