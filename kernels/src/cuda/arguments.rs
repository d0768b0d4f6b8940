//! The structs that kernels take, field for field as in `cuda/`. A `u64` is an address on the GPU, and
//! `spare` is where C++ pads.

use bytemuck::{Pod, Zeroable};

macro_rules! mirrored {
    ($($name:ident { $($field:ident: $kind:ty),* })*) => {$(
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $kind),* }
    )*};
}

mirrored! {
    Matrix { units: u64, scales: u64, rows: i32, units_per_row: i32 }
    Input { values: u64, norm: u64, stride: i32, width: i32, epsilon: f32, spare: u32 }
    Output { values: u64, bias: u64, stride: i32, epilogue: i32 }
    Decode { matrix: Matrix, input: Input, output: Output }
    Batch { matrix: Matrix, output: Output, prepared: u64, factors: u64, tokens: i32, spare: u32 }

    Embed { table: Matrix, tokens: u64, output: u64, stride: i32, spare: u32 }
    Prepare { input: Input, prepared: u64, factors: u64, pieces_per_unit: i32, is_bf16: i32 }
    Expand { matrix: Matrix, halves: u64, first_row: i32, spare: u32 }
    GemmEpilogue { output: Output, products: u64, factors: u64, rows: i32, stride: i32 }
    CompactRows { values: u64, rows: u64, count: i32, stride: i32 }
    Stream { units: u64, sink: u64, count: u64 }

    Cache { pages: u64, heads: i32, kv_heads: i32, head_size: i32, spare: u32 }
    Place { position: i32, page: i32 }
    Rope {
        cache: Cache, qkv: u64, places: u64, frequencies: u64, query_norm: u64, key_norm: u64,
        stride: i32, query_epsilon: f32, key_epsilon: f32, spare: u32
    }
    Span { row: i32, tokens: i32, position: i32, table: i32 }
    Attend {
        cache: Cache, qkv: u64, spans: u64, tables: u64, output: u64, partials: u64,
        qkv_stride: i32, output_stride: i32, splits: i32, spare: u32
    }

    SamplingParams { temperature: f32, top_p: f32, min_p: f32, uniform: f32, top_k: i32, banned: [i32; 8] }
    Sample { logits: u64, samples: u64, keys: u64, tokens: u64, stride: i32, width: i32 }
}
