//! Calls broken down into commands for the stream. Making a plan needs no GPU, and runs nothing.

use std::{ffi::c_void, ops::Range, ptr};

use cudarc::driver::sys::{
    CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig,
};
use smallvec::SmallVec;

use super::{api::driver, card::Card, context::Context, entry::Entry, modules::Function};
use crate::{backend::Arg, error::Result};

/// Null for an argument that is absent.
pub(super) fn address(arg: Option<&Arg>) -> u64 {
    arg.map_or(0, |arg| arg.address)
}

/// A launch's geometry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    /// Below 2^31 for the first, and 2^16 for the others. If any is zero, nothing is launched.
    pub blocks: [usize; 3],
    pub threads: usize,
    /// Bytes of dynamic shared memory.
    pub shared: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Grid {
        Grid {
            blocks: [blocks, 1, 1],
            threads,
            shared: 0,
        }
    }
}

/// A kernel's parameter, with the size and layout that the kernel declares. A pointer is a `u64`.
pub(super) trait Parameter {
    fn bytes(&self) -> &[u8];
}

impl<T: bytemuck::NoUninit> Parameter for T {
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// A parameter whose size is known only at run time.
pub(super) struct Bytes(pub Vec<u8>);

impl Parameter for Bytes {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

type LibraryCall = Box<dyn Fn(&Context) -> Result<()> + Send>;

enum Command {
    Launch(Entry, Grid, Range<usize>),
    Zero { address: u64, bytes: usize },
    Call(LibraryCall),
    Preload(Entry),
}

pub(super) struct Commands {
    pub card: Card,
    /// The address of the device's `Signals`.
    pub signals: u64,
    /// The address of the tickets that the next call may use.
    pub tickets: u64,
    commands: Vec<Command>,
    /// Where each launch's parameters start in `words`.
    parameters: Vec<usize>,
    words: Vec<u64>,
    /// How many commands there are up to the end of each call.
    call_ends: Vec<usize>,
    workspace: Range<u64>,
}

impl Commands {
    pub fn new(card: Card) -> Commands {
        Commands {
            card,
            signals: 0,
            tickets: 0,
            commands: Vec::new(),
            parameters: Vec::new(),
            words: Vec::new(),
            call_ends: Vec::new(),
            workspace: 0..0,
        }
    }

    /// Adds one call's commands, and says how much of its workspace `scratch` gave out.
    pub fn call(
        &mut self,
        workspace: u64,
        add: impl FnOnce(&mut Commands) -> Result<()>,
    ) -> Result<usize> {
        self.workspace = workspace..workspace;
        add(self)?;
        self.call_ends.push(self.commands.len());
        Ok(self.scratch_used())
    }

    pub fn scratch_used(&self) -> usize {
        (self.workspace.end - self.workspace.start) as usize
    }

    /// The next part of the call's workspace. Each takes a multiple of 256 bytes.
    pub fn scratch(&mut self, bytes: usize) -> u64 {
        let address = self.workspace.end;
        self.workspace.end += bytes.next_multiple_of(256) as u64;
        address
    }

    pub fn launch(&mut self, entry: Entry, grid: Grid, parameters: &[&dyn Parameter]) {
        if grid.blocks.contains(&0) {
            return;
        }
        let first = self.parameters.len();
        for parameter in parameters {
            let (bytes, start) = (parameter.bytes(), self.words.len());
            self.parameters.push(start);
            self.words.resize(start + bytes.len().div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut self.words[start..])[..bytes.len()]
                .copy_from_slice(bytes);
        }
        let parameters = first..self.parameters.len();
        self.commands.push(Command::Launch(entry, grid, parameters));
    }

    /// Has a kernel compiled along with the others, because the same call at another size needs it.
    pub fn preload(&mut self, entry: Entry) {
        self.commands.push(Command::Preload(entry));
    }

    pub fn zero(&mut self, address: u64, bytes: usize) {
        if bytes > 0 {
            self.commands.push(Command::Zero { address, bytes });
        }
    }

    /// Adds a call into a library or the driver. It runs with the context current, perhaps during a capture, and
    /// must only queue work on the context's stream. A capture keeps what the closure owns.
    pub fn enqueue(&mut self, call: impl Fn(&Context) -> Result<()> + Send + 'static) {
        self.commands.push(Command::Call(Box::new(call)));
    }

    /// Each launch's entry and dynamic shared memory.
    pub fn launches(&self) -> impl Iterator<Item = (&Entry, usize)> + Clone {
        self.commands.iter().filter_map(|command| match command {
            Command::Launch(entry, grid, _) => Some((entry, grid.shared)),
            Command::Preload(entry) => Some((entry, 0)),
            _ => None,
        })
    }

    /// Queues the commands, and runs `after_call` after each call's.
    ///
    /// # Safety
    /// The context is current, `functions` are those of `launches`, and the planned calls meet the
    /// terms of [`crate::backend::Backend::launch`].
    pub unsafe fn issue(
        &self,
        context: &Context,
        functions: &[Function],
        mut after_call: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let Context { api, stream, .. } = *context;
        let (mut functions, mut start) = (functions.iter(), 0);
        for &end in &self.call_ends {
            for command in &self.commands[start..end] {
                match command {
                    Command::Launch(entry, grid, parameters) => {
                        let function = functions.next().expect("each launch has a function");
                        // SAFETY: by the caller's terms.
                        unsafe { self.start(context, entry, function, grid, parameters) }.map_err(
                            |error| error.noting(format!("launching {entry:?} on {grid:?}")),
                        )?;
                    }
                    Command::Zero { address, bytes } => {
                        // SAFETY: by the caller's terms.
                        unsafe { driver!(api, cuMemsetD8Async(*address, 0, *bytes, stream)) }?;
                    }
                    Command::Call(call) => call(context)?,
                    Command::Preload(_) => _ = functions.next(),
                }
            }
            after_call()?;
            start = end;
        }
        Ok(())
    }

    /// # Safety
    /// As for `issue`.
    unsafe fn start(
        &self,
        context: &Context,
        entry: &Entry,
        function: &Function,
        grid: &Grid,
        parameters: &Range<usize>,
    ) -> Result<()> {
        let starts = self.parameters[parameters.clone()].iter();
        let mut pointers: SmallVec<[*mut c_void; 24]> = starts
            .map(|start| self.words[*start..].as_ptr().cast_mut().cast())
            .collect();
        // The driver refuses a saturated count, where a truncated one would skip work.
        let [x, y, z] = grid.blocks.map(|n| u32::try_from(n).unwrap_or(u32::MAX));
        let mut early = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { pad: [0; 64] },
        };
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared as u32,
            hStream: context.stream,
            attrs: &mut early,
            numAttrs: (self.card.launches_early && entry.awaits).into(),
        };
        let (handle, pointers, extra) = (function.handle, pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: by the caller's terms, and a kernel that starts early awaits the one ahead
        // before it touches memory. The driver copies the parameters, and does not write them.
        unsafe {
            driver!(
                context.api,
                cuLaunchKernelEx(&config, handle, pointers, extra)
            )
        }
    }
}
