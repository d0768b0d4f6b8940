//! How large a model's weights are on a device.

use std::collections::HashMap;

use tacho_kernels::Device;
use tacho_kernels::formats::Format;

use crate::checkpoint::{Layouts, Role};
use crate::model::Formats;

pub(super) struct Sizes {
    pub parameters: usize,
    pub bytes: usize,
    pub bytes_per_step: usize,
    /// The commonest among the layers' weights.
    pub format: Format,
}

impl Sizes {
    pub fn on(device: &impl Device, Layouts(matrices): &Layouts, formats: Formats) -> Sizes {
        let mut sizes = Sizes { parameters: 0, bytes: 0, bytes_per_step: 0, format: Format::F32 };
        let mut inner = Vec::new();
        for (role, parts) in matrices {
            let parts = parts.iter().map(|part| formats.apply(*part, *role)).collect::<Vec<_>>();
            for ((format, bytes), part) in device.resident_formats(&parts).into_iter().zip(parts) {
                sizes.parameters += part.rows * part.width;
                sizes.bytes += bytes;
                sizes.bytes_per_step += match role {
                    Role::Table => 0,
                    Role::Experts(routing) => bytes / routing.experts * routing.used,
                    Role::Head | Role::Layer | Role::Exact => bytes,
                };
                inner.extend(role.is_inner().then_some((format, part.rows * part.width)));
            }
        }
        Sizes { format: commonest(inner.into_iter()), ..sizes }
    }
}

/// The format that has the most weights.
pub(crate) fn commonest(parts: impl Iterator<Item = (Format, usize)>) -> Format {
    let mut counts = HashMap::<u8, (usize, Format)>::new();
    for (format, weights) in parts {
        counts.entry(format as u8).or_insert((0, format)).0 += weights;
    }
    counts
        .into_iter()
        .max_by_key(|(number, total)| (total.0, *number))
        .map_or(Format::F32, |(_, (_, format))| format)
}
