//! The first GPU: its context, its one stream, and how its calls fail.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::libraries;
use super::unusable::{Unusable, Version};
use crate::Error;

/// Graphs keep the overlap of their kernels from this driver on.
const OLDEST_DRIVER: Version = Version(12, 4);
const OLDEST_GPU: Version = Version(8, 0);

/// Sleeping would add a tenth of a millisecond to every token, so only a long step is slept through.
const SPIN: Duration = Duration::from_millis(20);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

pub(super) struct Gpu {
    pub facts: DeviceProperties,
    device: sys::CUdevice,
    context: sys::CUcontext,
    pub stream: sys::CUstream,
    /// How long work may take before the GPU counts as hung.
    timeout: Duration,
    failure: OnceLock<String>,
    /// Memory that has been dropped, but that work not yet done may use.
    retired: Mutex<Vec<u64>>,
}

pub(super) struct DeviceProperties {
    pub name: String,
    pub driver: Version,
    pub capability: Version,
    pub multiprocessors: usize,
    /// The most block memory that a kernel may ask for.
    pub shared_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread that has made the context its own.
unsafe impl Send for Gpu {}
// SAFETY: the driver's calls are thread-safe.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(timeout: Duration) -> Result<Gpu, Unusable> {
        if !libraries::has_driver() {
            return Err(Unusable::NoDriver);
        }
        let started = |result| match result {
            CUresult::CUDA_SUCCESS => Ok(()),
            CUresult::CUDA_ERROR_STUB_LIBRARY => Err(Unusable::NoDriver),
            CUresult::CUDA_ERROR_NO_DEVICE => Err(Unusable::NoGpu),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Unusable::Full),
            _ => Err(Unusable::Driver(describe(result))),
        };
        let mut device = 0;
        let mut driver = 0;
        let mut name = [0_u8; 256];
        let mut context = null_mut();
        // SAFETY: each pointer is to a local of the type and size that the call fills.
        unsafe {
            started(sys::cuInit(0))?;
            started(sys::cuDriverGetVersion(&mut driver))?;
            started(sys::cuDeviceGet(&mut device, 0))?;
            started(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: as above.
            started(unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) })
                .map(|()| value as u32)
        };
        let facts = DeviceProperties {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            driver: Version(driver as u32 / 1_000, driver as u32 % 1_000 / 10),
            capability: Version(
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )? as usize,
        };
        if facts.capability < OLDEST_GPU {
            return Err(Unusable::OldGpu(facts.name, facts.capability));
        } else if facts.driver < OLDEST_DRIVER {
            return Err(Unusable::OldDriver(facts.driver));
        }
        // SAFETY: as above. It is the primary context, since that is the one cuBLAS works in.
        started(unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) })?;
        let (failure, retired) = Default::default();
        let mut gpu = Gpu { facts, device, context, stream: null_mut(), timeout, failure, retired };
        gpu.enter()?;
        // SAFETY: as above. The default stream cannot be captured, so this is another.
        started(unsafe {
            sys::cuStreamCreate(&mut gpu.stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
        })?;
        Ok(gpu)
    }

    /// Makes the context this thread's. Once the GPU has failed, nothing more is asked of it: a call
    /// might never return.
    pub fn enter(&self) -> Result<(), Error> {
        match self.failure.get() {
            Some(cause) => Err(Error::Device(cause.clone())),
            // SAFETY: the context is held until `self` is dropped.
            None => self
                .check("making its context current", unsafe { sys::cuCtxSetCurrent(self.context) }),
        }
    }

    pub fn check(&self, doing: &str, result: CUresult) -> Result<(), Error> {
        if result == CUresult::CUDA_SUCCESS {
            Ok(())
        } else {
            Err(self.fail(doing, &describe(result)))
        }
    }

    /// Checks a call that may find too little memory, which harms nothing.
    pub fn check_room(&self, bytes: usize, doing: &str, result: CUresult) -> Result<(), Error> {
        if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            Err(Error::OutOfMemory(bytes))
        } else {
            self.check(doing, result)
        }
    }

    pub fn fail(&self, doing: &str, cause: &str) -> Error {
        Error::Device(
            self.failure.get_or_init(|| format!("the GPU failed while {doing}: {cause}")).clone(),
        )
    }

    /// Waits until the stream is empty. It polls, since the driver's own wait has no time limit.
    pub fn wait(&self) -> Result<(), Error> {
        let started = Instant::now();
        loop {
            // SAFETY: the stream lives as long as `self`.
            match (unsafe { sys::cuStreamQuery(self.stream) }, started.elapsed()) {
                (CUresult::CUDA_ERROR_NOT_READY, waited) if waited < SPIN => {
                    std::thread::yield_now()
                }
                (CUresult::CUDA_ERROR_NOT_READY, waited) if waited < self.timeout => {
                    std::thread::sleep(POLL_INTERVAL)
                }
                (CUresult::CUDA_ERROR_NOT_READY, _) => {
                    return Err(
                        self.fail("working", &format!("it gave no answer in {:?}", self.timeout))
                    );
                }
                (result, _) => return self.check("working", result),
            }
        }
    }

    pub fn free_bytes(&self) -> Result<usize, Error> {
        let mut free = 0;
        let mut total = 0;
        self.enter()?;
        // SAFETY: both pointers are to locals.
        self.check("counting its memory", unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free)
    }

    pub fn retire(&self, address: u64) {
        self.retired.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).push(address);
    }

    /// No work may be waiting, in the stream or to be sent to it.
    pub fn free_retired(&self) -> Result<(), Error> {
        let retired = std::mem::take(
            &mut *self.retired.lock().unwrap_or_else(|poisoned| poisoned.into_inner()),
        );
        self.enter()?;
        for address in retired {
            // SAFETY: the address came from `cuMemAlloc`, and is retired once.
            self.check("freeing memory", unsafe { sys::cuMemFree_v2(address) })?;
        }
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.free_retired().is_ok() {
            // SAFETY: all that uses either holds this `Gpu`, and so is gone.
            unsafe {
                (!self.stream.is_null()).then(|| sys::cuStreamDestroy_v2(self.stream));
                sys::cuDevicePrimaryCtxRelease_v2(self.device);
            }
        }
    }
}

fn describe(result: CUresult) -> String {
    let mut text = null();
    // SAFETY: the driver gives null, or a string that it keeps.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) }
    };
    format!("{} (error {})", text.to_string_lossy(), result as u32)
}
