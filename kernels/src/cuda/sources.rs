//! The kernels' sources, and which kernel is in which.

use strum::VariantArray;

use crate::formats::Format;

/// A name and its text.
pub(super) type File = (&'static str, &'static str);

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

pub(super) const MODULES: [File; 6] =
    files!["batch.cu", "attention.cu", "decode.cu", "sample.cu", "rows.cu", "rope.cu"];
pub(super) const HEADERS: [File; 7] = files![
    "words.cuh",
    "ptx.cuh",
    "common.cuh",
    "weights.cuh",
    "operands.cuh",
    "cache.cuh",
    "sweep.cuh"
];

/// How many tokens a block of `batch.cu` can have.
pub(super) const BATCH_TOKENS: [usize; 3] = [8, 16, 32];
/// What a head is filled out to.
pub(super) const HEAD_SIZES: [usize; 2] = [64, 128];

/// A format that kernels read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub(super) enum Native {
    F16,
    BF16,
    Q8_0,
    Q4_0,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Kernel {
    #[strum(to_string = "embed_{format}")]
    Embed {
        format: Native,
    },
    #[strum(to_string = "decode_{format}")]
    Decode {
        format: Native,
    },
    #[strum(to_string = "batch_{tokens}_{format}")]
    Batch {
        tokens: usize,
        format: Native,
    },
    #[strum(to_string = "expand_{format}")]
    Expand {
        format: Native,
    },
    #[strum(to_string = "tiled_{size}")]
    Tiled {
        size: usize,
    },
    #[strum(to_string = "split_{size}")]
    Split {
        size: usize,
    },
    Prepare,
    GemmEpilogue,
    CompactRows,
    Stream,
    Rope,
    Merge,
    Sample,
}

impl Native {
    pub fn format(self) -> Format {
        [Format::F16, Format::BF16, Format::Q8_0, Format::Q4_0][self as usize]
    }

    /// How many weights there are in 16 bytes.
    pub fn weights_per_unit(self) -> usize {
        [8, 8, 16, 32][self as usize]
    }
}

impl Kernel {
    pub fn all() -> Vec<Kernel> {
        use Kernel::*;
        let mut all = vec![Prepare, GemmEpilogue, CompactRows, Stream, Rope, Merge, Sample];
        for &format in Native::VARIANTS {
            all.extend([Embed { format }, Decode { format }]);
            all.extend(BATCH_TOKENS.map(|tokens| Batch { tokens, format }));
            all.extend(format.format().is_quantised().then_some(Expand { format }));
        }
        all.extend(HEAD_SIZES.into_iter().flat_map(|size| [Tiled { size }, Split { size }]));
        all
    }

    pub fn module(self) -> &'static str {
        match self {
            Kernel::Decode { .. } => "decode.cu",
            Kernel::Batch { .. } => "batch.cu",
            Kernel::Tiled { .. } | Kernel::Split { .. } | Kernel::Merge => "attention.cu",
            Kernel::Rope => "rope.cu",
            Kernel::Sample => "sample.cu",
            _ => "rows.cu",
        }
    }

    pub fn threads(self) -> usize {
        match self {
            Kernel::Tiled { .. } | Kernel::Split { .. } | Kernel::Merge | Kernel::Rope => 128,
            Kernel::Sample => 512,
            _ => 256,
        }
    }
}
