//! Finds which vector instructions the processor has, and runs kernels with them.

#[cfg(test)]
use super::doubled;
#[cfg(target_arch = "aarch64")]
use super::neon;
use super::{Kernel, portable};
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// A set of instructions that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Instructions {
    #[cfg(target_arch = "x86_64")]
    avx2: Option<avx2::Avx2<false>>,
    #[cfg(target_arch = "x86_64")]
    avx512: Option<avx512::Avx512>,
    #[cfg(target_arch = "aarch64")]
    neon: Option<neon::Neon<false>>,
    #[cfg(target_arch = "aarch64")]
    neon_dot: Option<neon::Neon<true>>,
    #[cfg(test)]
    is_doubled: bool,
}

impl Instructions {
    /// What the compiler makes of plain loops, for any processor.
    pub const PORTABLE: Instructions = Instructions {
        #[cfg(target_arch = "x86_64")]
        avx2: None,
        #[cfg(target_arch = "x86_64")]
        avx512: None,
        #[cfg(target_arch = "aarch64")]
        neon: None,
        #[cfg(target_arch = "aarch64")]
        neon_dot: None,
        #[cfg(test)]
        is_doubled: false,
    };

    #[cfg(test)]
    pub(crate) const DOUBLED: Instructions = Instructions { is_doubled: true, ..Self::PORTABLE };

    pub fn best() -> Instructions {
        Instructions {
            #[cfg(target_arch = "x86_64")]
            avx2: avx2::Avx2::detect(),
            #[cfg(target_arch = "x86_64")]
            avx512: avx512::Avx512::detect(),
            #[cfg(target_arch = "aarch64")]
            neon: neon::Neon::detect(),
            #[cfg(target_arch = "aarch64")]
            neon_dot: neon::Neon::detect(),
            #[cfg(test)]
            is_doubled: false,
        }
    }

    /// Leaves out AVX-512, so that one processor can test what an older one runs.
    #[cfg(test)]
    pub(crate) fn without_avx512(self) -> Instructions {
        #[cfg(target_arch = "x86_64")]
        return Instructions { avx512: None, ..self };
        #[cfg(not(target_arch = "x86_64"))]
        self
    }

    pub fn name(self) -> &'static str {
        #[cfg(target_arch = "x86_64")]
        if self.avx2.is_some() {
            return if self.avx512.is_some() { "AVX-512" } else { "AVX2" };
        }
        #[cfg(target_arch = "aarch64")]
        if self.neon.is_some() {
            return if self.neon_dot.is_some() { "NEON with dot products" } else { "NEON" };
        }
        "portable"
    }

    pub(in crate::cpu) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = self.avx512 {
            return avx512.run(kernel);
        } else if let Some(avx2) = self.avx2 {
            return avx2.run(kernel);
        }
        #[cfg(target_arch = "aarch64")]
        if let Some(neon_dot) = self.neon_dot {
            return neon_dot.run(kernel);
        } else if let Some(neon) = self.neon {
            return kernel.run(neon);
        }
        #[cfg(test)]
        if self.is_doubled {
            return kernel.run_wide(doubled::Doubled);
        }
        kernel.run(portable::Portable)
    }
}
