//! What a GPU can do, as its driver tells.

use std::ffi::c_int;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute};

use super::{
    api::{Api, driver},
    library::unavailable,
};
use crate::error::Result;

/// What planning needs to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Card {
    /// The compute capability, as `10 * major + minor`.
    pub arch: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block can be given, in bytes.
    pub shared_memory: usize,
    /// The most bytes of parameters that a kernel can take.
    pub parameter_bytes: usize,
    /// Whether a kernel can be launched while the one ahead drains, in a graph too.
    pub launches_early: bool,
}

impl Card {
    /// What every driver and compiler allows.
    pub const FEW_PARAMETER_BYTES: usize = 4096;

    pub const H100: Card = Card {
        arch: 90,
        multiprocessors: 132,
        shared_memory: 227 << 10,
        parameter_bytes: 32764,
        launches_early: true,
    };

    /// Whether it has tensor cores for bf16 and TF32, and asynchronous copies.
    pub fn is_ampere_or_later(&self) -> bool {
        self.arch >= 80
    }

    pub fn has_wgmma(&self) -> bool {
        self.arch == 90
    }
}

pub(super) fn attribute(api: &Api, device: CUdevice, which: Attribute) -> Result<usize> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { driver!(api, cuDeviceGetAttribute(&mut value, which, device)) }?;
    Ok(value as usize)
}

/// Fails for a card that cannot be used.
pub(super) fn describe(api: &Api, device: CUdevice) -> Result<Card> {
    const OLDEST_ARCH: u32 = 70;
    const LARGE_PARAMETERS_DRIVER: c_int = 12010;
    const EARLY_LAUNCH_DRIVER: c_int = 12030;
    let attribute = |which| attribute(api, device, which);
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let arch = (10 * major + minor) as u32;
    if arch < OLDEST_ARCH {
        return Err(unavailable(format!(
            "this GPU has compute capability {major}.{minor}, and 7.0 (Volta) or later is needed"
        )));
    }
    if attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? == 0 {
        return Err(unavailable(
            "this GPU's driver does not offer virtual memory management, which is needed; on a \
             virtual GPU, ask for a profile with unified memory",
        ));
    }
    Ok(Card {
        arch,
        multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_memory: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        parameter_bytes: match api.version() {
            LARGE_PARAMETERS_DRIVER.. => 32764,
            _ => Card::FEW_PARAMETER_BYTES,
        },
        launches_early: arch >= 90 && api.version() >= EARLY_LAUNCH_DRIVER,
    })
}
