//! The header of a safetensors file: its length, and then JSON that says where each tensor lies.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tacho_kernels::formats::Format;

use crate::checkpoint::index::Index;
use crate::checkpoint::tensor::Place;
use crate::error::{LoadError, Result, in_file, refuse};
use crate::source::WeightFile;

const MAX_HEADER_BYTES: u64 = 100 << 20;

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    _metadata: Option<IgnoredAny>,
    #[serde(flatten)]
    tensors: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

pub(super) fn add_to(index: &mut Index, mut file: WeightFile) -> Result<()> {
    read(index, &mut file).map_err(in_file(&file.path))
}

fn read(index: &mut Index, WeightFile { start, file, size, .. }: &mut WeightFile) -> Result<()> {
    let size = *size;
    let corrupt = |cause: &dyn std::fmt::Display| {
        LoadError(format!("the file is cut short or is not safetensors: {cause}"))
    };
    let mut length = [0; 8];
    start.read_exact(&mut length).map_err(|cause| corrupt(&cause))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES.min(size) {
        return Err(corrupt(&format_args!("it has {size} bytes, and claims a header of {length}")));
    }
    let mut json = vec![0; length as usize];
    start.read_exact(&mut json).map_err(|cause| corrupt(&cause))?;
    let header: Header = serde_json::from_slice(&json).map_err(|cause| corrupt(&cause))?;
    for (name, Entry { dtype, shape, data_offsets: [first, end] }) in header.tensors {
        let place = (Place { file: file.clone(), offset: first.saturating_add(8 + length) }, size);
        let bytes = end.wrapping_sub(first);
        let format = match &*dtype {
            "F32" => Format::F32,
            "F16" => Format::F16,
            "BF16" => Format::BF16,
            _ => {
                index.add_other(name, place, dtype, bytes)?;
                continue;
            }
        };
        if index.add(name.clone(), place, format, &shape)? != bytes {
            refuse!("the file is corrupt: the bytes of the tensor {name:?} do not fit its shape");
        }
    }
    Ok(())
}
