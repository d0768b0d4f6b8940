//! The one call of cuBLAS.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::{
    self, cublasOperation_t as Operation, cublasStatus_t as Status, cudaDataType as Type,
};

use super::gpu::Gpu;
use super::libraries;
use crate::Error;

pub(super) struct Blas {
    gpu: Arc<Gpu>,
    handle: sys::cublasHandle_t,
}

// SAFETY: a handle may move between threads, as long as one uses it at a time.
unsafe impl Send for Blas {}

/// Each of `tokens` rows of halves times each of `rows` others, as floats.
#[derive(Clone, PartialEq)]
pub(super) struct Product {
    pub weights: u64,
    pub inputs: u64,
    pub products: u64,
    pub is_bf16: bool,
    pub rows: usize,
    pub tokens: usize,
    pub width: usize,
    /// Between one token's products and the next's.
    pub stride: usize,
}

impl Blas {
    /// The error says why there is none.
    pub fn start(gpu: &Arc<Gpu>) -> Result<Blas, String> {
        if !libraries::has_cublas() {
            return Err("cuBLAS (libcublas.so) was not found".into());
        }
        let started = |status| match status {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            _ => Err(format!("cuBLAS does not start (status {})", status as u32)),
        };
        let mut handle = null_mut();
        // SAFETY: the pointer is to a local, and the context is this thread's.
        started(unsafe { sys::cublasCreate_v2(&mut handle) })?;
        let blas = Blas { gpu: gpu.clone(), handle };
        // SAFETY: the stream outlives the handle.
        started(unsafe { sys::cublasSetStream_v2(handle, gpu.stream.cast()) }).map(|()| blas)
    }

    /// cuBLAS stores by columns, so to it each of our matrices is its own transpose.
    pub fn multiply(&self, it: &Product) -> Result<(), Error> {
        let halves = if it.is_bf16 { Type::CUDA_R_16BF } else { Type::CUDA_R_16F };
        let ([rows, tokens, width, stride], [one, zero]) =
            ([it.rows, it.tokens, it.width, it.stride].map(|it| it as i32), [1.0_f32, 0.0]);
        // SAFETY: the two scalars are read before it returns, and the rest lies on the GPU.
        let status = unsafe {
            sys::cublasGemmEx(
                self.handle,
                Operation::CUBLAS_OP_T,
                Operation::CUBLAS_OP_N,
                rows,
                tokens,
                width,
                (&raw const one).cast(),
                it.weights as _,
                halves,
                width,
                it.inputs as _,
                halves,
                width,
                (&raw const zero).cast(),
                it.products as _,
                Type::CUDA_R_32F,
                stride,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        };
        match status {
            Status::CUBLAS_STATUS_SUCCESS => Ok(()),
            _ => Err(self.gpu.fail("in cuBLAS", &format!("status {}", status as u32))),
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if self.gpu.enter().is_ok() {
            // SAFETY: every product has been waited for.
            unsafe { sys::cublasDestroy_v2(self.handle) };
        }
    }
}
