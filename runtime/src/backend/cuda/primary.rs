//! Holding a GPU's primary context, and making sure that it goes when the last hold does.
//!
//! NVIDIA's libraries each keep a reference to the primary context after their handles are destroyed,
//! so releasing ours leaves its 500 MiB on the card. Only a reset frees them, and a reset would ruin
//! any other user of the context. So it is done only if the context was ours from the start.

use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::api::{Api, driver};
use crate::error::Result;

struct Holds {
    count: usize,
    /// Something else in the process was using the context before we first did.
    is_shared: bool,
}

static HOLDS: Mutex<FxHashMap<CUdevice, Holds>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

pub(super) struct Primary {
    api: &'static Api,
    device: CUdevice,
    pub handle: CUcontext,
}

fn is_active(api: &Api, device: CUdevice) -> Result<bool> {
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        driver!(
            api,
            cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)
        )
    }?;
    Ok(active != 0)
}

impl Primary {
    pub fn retain(api: &'static Api, device: CUdevice) -> Result<Primary> {
        let mut holds = HOLDS.lock();
        let is_shared = is_active(api, device)?;
        let holds = holds.entry(device).or_insert(Holds {
            count: 0,
            is_shared,
        });
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { driver!(api, cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
        holds.count += 1;
        Ok(Primary {
            api,
            device,
            handle,
        })
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        let Primary { api, device, .. } = *self;
        let mut holds = HOLDS.lock();
        let holds = holds.get_mut(&device).expect("it was retained");
        holds.count -= 1;
        // SAFETY: this matches the retain, and all that lived in the context under this hold is gone.
        unsafe { (api.cuDevicePrimaryCtxRelease_v2)(device) };
        if holds.count == 0 && !holds.is_shared && is_active(api, device).unwrap_or(false) {
            log::debug!("resetting the context of GPU {device}, which a library still holds");
            // SAFETY: every library handle, module and stream has been destroyed, since each holds us.
            unsafe { (api.cuDevicePrimaryCtxReset_v2)(device) };
        }
    }
}
