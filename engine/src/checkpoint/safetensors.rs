//! The header of a safetensors file: its length, and then JSON that says where each tensor lies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use tacho_kernels::formats::Format;

use super::tensors::Index;
use crate::error::{LoadError, Result, in_file, refuse};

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

pub(super) fn add_to(index: &mut Index, path: &Path) -> Result<()> {
    let file = Arc::new(File::open(path).map_err(in_file(path))?);
    let size = file.metadata().map_err(in_file(path))?.len();
    read(index, &file, size).map_err(in_file(path))
}

fn read(index: &mut Index, file: &Arc<File>, size: u64) -> Result<()> {
    let corrupt = |cause: &dyn std::fmt::Display| {
        LoadError(format!("the file is cut short or is not safetensors: {cause}"))
    };
    let mut length = [0; 8];
    (&**file).read_exact(&mut length).map_err(|cause| corrupt(&cause))?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES.min(size) {
        return Err(corrupt(&format_args!("it has {size} bytes, and claims a header of {length}")));
    }
    let mut json = vec![0; length as usize];
    (&**file).read_exact(&mut json).map_err(|cause| corrupt(&cause))?;
    let header: Header = serde_json::from_slice(&json).map_err(|cause| corrupt(&cause))?;
    for (name, Entry { dtype, shape, data_offsets: [start, end] }) in header.tensors {
        let format = match &*dtype {
            "F32" => Format::F32,
            "F16" => Format::F16,
            "BF16" => Format::BF16,
            _ => refuse!(
                "the tensor {name:?} is {dtype:?}, which is not supported; F32, F16 and BF16 are"
            ),
        };
        if index.add(
            name.clone(),
            (file, size),
            start.saturating_add(8 + length),
            format,
            &shape,
        )? != end.wrapping_sub(start)
        {
            refuse!("the file is corrupt: the bytes of the tensor {name:?} do not fit its shape");
        }
    }
    Ok(())
}
