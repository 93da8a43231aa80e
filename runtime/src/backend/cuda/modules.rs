//! The kernels that are loaded on the GPU.

use std::{ffi::CString, ptr, sync::Arc};

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUmodule};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    api::driver,
    cache::{Compiled, DiskCache},
    context::Context,
    entry::{self, Entry},
    nvrtc::Compiler,
};
use crate::error::Result;

/// Far more than any model uses. Past it, the table starts again from the disk cache.
const MAX_FUNCTIONS: usize = 4096;

/// Up to this much dynamic shared memory needs no permission, whatever a kernel declares itself.
const SHARED_WITHOUT_ASKING: usize = 16 << 10;

pub(super) struct Module {
    context: Arc<Context>,
    handle: CUmodule,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above, and the driver locks them itself.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: no function of it is held or queued.
        let unload = || _ = unsafe { (self.context.api.cuModuleUnload)(self.handle) };
        self.context.when_idle(unload);
    }
}

#[derive(Clone)]
pub(super) struct Function {
    pub handle: CUfunction,
    /// Keeps the code loaded.
    _module: Arc<Module>,
    shared_allowed: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Function {}

/// Its methods need the context to be current.
pub(super) struct Modules {
    context: Arc<Context>,
    compiler: Compiler,
    disk: DiskCache,
    functions: FxHashMap<Entry, Function>,
}

impl Modules {
    pub fn new(context: Arc<Context>, compiler: Compiler) -> Self {
        Modules {
            context,
            compiler,
            disk: DiskCache::new(),
            functions: FxHashMap::default(),
        }
    }

    /// The function of each entry, allowed the given bytes of dynamic shared memory.
    pub fn resolve<'a>(
        &mut self,
        wanted: impl Iterator<Item = (&'a Entry, usize)> + Clone,
    ) -> Result<Vec<Function>> {
        if self.functions.len() > MAX_FUNCTIONS {
            self.functions.clear();
        }
        let mut resolved = Vec::new();
        for (entry, shared) in wanted.clone() {
            let function = match self.functions.get_mut(entry) {
                Some(function) => function,
                None => {
                    self.load_missing(wanted.clone().map(|(entry, _)| entry))?;
                    self.functions.get_mut(entry).expect("it was just loaded")
                }
            };
            if shared > function.shared_allowed {
                let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                let (api, handle) = (self.context.api, function.handle);
                // SAFETY: the function is loaded.
                unsafe { driver!(api, cuFuncSetAttribute(handle, limit, shared as i32)) }?;
                function.shared_allowed = shared;
            }
            resolved.push(function.clone());
        }
        Ok(resolved)
    }

    fn load_missing<'a>(&mut self, entries: impl Iterator<Item = &'a Entry>) -> Result<()> {
        let mut seen = FxHashSet::default();
        let missing = entries.filter(|e| !self.functions.contains_key(*e) && seen.insert(*e));
        let mut missing: Vec<_> = missing
            .map(|entry| (entry, entry.common_text(&self.compiler), entry.own_text()))
            .collect();
        let mut uncached = Vec::new();
        while let Some((_, common, own)) = missing.last() {
            let cached = self.disk.load(common, own);
            if cached.is_none_or(|module| self.load(&module, &mut missing).is_err()) {
                uncached.extend(missing.pop());
            }
        }
        if uncached.is_empty() {
            return Ok(());
        }
        let entries: Vec<_> = uncached.iter().map(|(entry, ..)| *entry).collect();
        log::debug!("compiling {} kernels", entries.len());
        let modules = entry::compile(&self.compiler, &entries)?;
        self.disk.store(&modules);
        modules.iter().try_for_each(|m| self.load(m, &mut uncached))
    }

    /// Loads a module, and strikes its kernels from `missing`.
    fn load(
        &mut self,
        compiled: &Compiled,
        missing: &mut Vec<(&Entry, String, String)>,
    ) -> Result<()> {
        let (api, mut handle) = (self.context.api, ptr::null_mut());
        // SAFETY: the image is as NVRTC made it, and the driver copies it.
        unsafe {
            driver!(
                api,
                cuModuleLoadData(&mut handle, compiled.cubin.as_ptr().cast())
            )
        }?;
        let context = self.context.clone();
        let module = Arc::new(Module { context, handle });
        for (entry, common, own) in missing.iter() {
            let Some(symbol) = compiled.symbol(common, own) else {
                continue;
            };
            let (symbol, mut handle) = (CString::new(symbol).unwrap_or_default(), ptr::null_mut());
            // SAFETY: the module is loaded, and the pointers are to locals.
            unsafe {
                driver!(
                    api,
                    cuModuleGetFunction(&mut handle, module.handle, symbol.as_ptr())
                )
            }?;
            let function = Function {
                handle,
                _module: module.clone(),
                shared_allowed: SHARED_WITHOUT_ASKING,
            };
            self.functions.insert((*entry).clone(), function);
        }
        missing.retain(|(_, common, own)| compiled.symbol(common, own).is_none());
        Ok(())
    }
}
