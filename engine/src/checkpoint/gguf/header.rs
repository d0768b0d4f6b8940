//! The header of a GGUF file: named values, and then where each tensor lies.

use std::collections::HashMap;
use std::io::{BufReader, Read};

use tacho_kernels::formats::Format;

use crate::checkpoint::Family;
use crate::checkpoint::index::Index;
use crate::checkpoint::tensor::Place;
use crate::error::{LoadError, Result, refuse};
use crate::source::WeightFile;

/// The largest vocabularies take a tenth of this. A corrupt count is stopped by it.
const MAX_HEADER_BYTES: u64 = 128 << 20;
const MAX_ITEMS: u64 = 1 << 22;

/// By their numbers in a file.
const FORMATS: [(u32, Format); 16] = [
    (0, Format::F32),
    (1, Format::F16),
    (30, Format::BF16),
    (8, Format::Q8_0),
    (2, Format::Q4_0),
    (3, Format::Q4_1),
    (6, Format::Q5_0),
    (7, Format::Q5_1),
    (10, Format::Q2_K),
    (11, Format::Q3_K),
    (12, Format::Q4_K),
    (13, Format::Q5_K),
    (14, Format::Q6_K),
    (20, Format::IQ4_NL),
    (23, Format::IQ4_XS),
    (39, Format::MXFP4),
];
const OTHER_FORMATS: [(u32, &str); 10] = [
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
];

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
    bytes: BufReader<&'a mut dyn Read>,
    position: u64,
    size: u64,
}

/// Adds the file's tensors to the index.
pub(super) fn read(
    WeightFile { start, file, size, .. }: &mut WeightFile,
    index: &mut Index,
) -> Result<Metadata> {
    let size = *size;
    let mut reader = Reader { bytes: BufReader::with_capacity(1 << 16, start), position: 0, size };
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
    // What it is matters more to its owner than which of its tensors is the first that cannot be read.
    // The later parts of a split file do not say.
    if let Ok(architecture) = metadata.text("general.architecture") {
        Family::of_architecture(architecture)?;
    }
    for (name, dimensions, kind, offset) in tensors {
        let format = format(kind, &name)?;
        let place = Place { file: file.clone(), offset: offset.saturating_add(start) };
        index.add(name, (place, size), format, &dimensions)?;
    }
    Ok(metadata)
}

fn format(kind: u32, tensor: &str) -> Result<Format> {
    if let Some((_, format)) = FORMATS.iter().find(|(number, _)| *number == kind) {
        return Ok(*format);
    }
    let known = OTHER_FORMATS.iter().find(|(number, _)| *number == kind);
    let name = known.map_or_else(|| format!("of type {kind}"), |(_, name)| name.to_string());
    let supported = FORMATS.map(|(_, format)| format.to_string()).join(", ");
    refuse!("the tensor {tensor:?} is {name}, which is not supported; these are: {supported}")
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
