//! Runs one call at a time on a back end, in poisoned memory.

use super::value::Value;
use crate::{
    backend::{Arg, Backend, Call, cpu::Cpu, cuda},
    memory::Driver,
};

const ARENA_BYTES: usize = 256 << 20;
/// All ones is a NaN of every float type.
const POISON: u8 = 0xff;
const GUARD_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Launch,
    Replay,
}

/// What holds a machine's arena.
enum Memory {
    Card(Box<dyn Driver>),
    Host { _words: Vec<u128> },
}

pub struct Machine {
    pub backend: Box<dyn Backend>,
    memory: Memory,
    pub arena: u64,
}

impl Machine {
    pub fn gpu() -> Machine {
        let crate::backend::Gpu {
            memory: mut driver,
            backend,
            ..
        } = cuda::open(0).unwrap();
        let arena = driver.reserve(ARENA_BYTES).unwrap();
        // SAFETY: the range has just been reserved.
        unsafe { driver.map(arena, ARENA_BYTES) }.unwrap();
        Machine {
            backend,
            memory: Memory::Card(driver),
            arena,
        }
    }

    pub fn cpu() -> Machine {
        let mut words = vec![0u128; ARENA_BYTES / size_of::<u128>()];
        Machine {
            backend: Box::new(Cpu::with_threads(crate::backend::cpu::default_threads())),
            arena: words.as_mut_ptr().expose_provenance() as u64,
            memory: Memory::Host { _words: words },
        }
    }

    /// Gives the call's outputs, having checked that it wrote nothing else but its workspace.
    pub fn run(&mut self, call: &Call, inputs: &[Value], mode: Mode) -> Vec<Value> {
        self.run_in_place(call, inputs, &[], mode)
    }

    /// As `run`, with each `(input, output)` of `shared` given one address.
    pub fn run_in_place(
        &mut self,
        call: &Call,
        inputs: &[Value],
        shared: &[(usize, usize)],
        mode: Mode,
    ) -> Vec<Value> {
        let size = |arg: &Arg| arg.shape.numel() * arg.dtype.size();
        let (mut call, mut image) = (call.clone(), vec![POISON; GUARD_BYTES]);
        let mut place = |bytes: usize| {
            let start = image.len();
            image.resize((start + bytes + GUARD_BYTES).next_multiple_of(256), POISON);
            self.arena + start as u64
        };
        let workspace = self.backend.workspace(&call);
        call.workspace = place(workspace);
        for arg in call.inputs.iter_mut().chain(&mut call.outputs) {
            arg.address = place(size(arg));
        }
        for &(input, output) in shared {
            call.outputs[output].address = call.inputs[input].address;
        }
        assert!(image.len() <= ARENA_BYTES);
        let range = |address: u64, bytes: usize| {
            let start = (address - self.arena) as usize;
            start..start + bytes
        };
        for (arg, value) in call.inputs.iter().zip(inputs) {
            image[range(arg.address, size(arg))].copy_from_slice(&value.bytes);
        }

        let (mut after, calls) = (vec![0; image.len()], std::slice::from_ref(&call));
        // SAFETY: each argument and the workspace has its own part of the mapped arena.
        unsafe {
            self.backend.upload(self.arena, &image).unwrap();
            match mode {
                Mode::Launch => self.backend.launch(calls, None).unwrap(),
                Mode::Replay => {
                    let capture = self.backend.capture(calls).unwrap().expect("a capture");
                    // The second run finds whatever the first left in the workspace.
                    if shared.is_empty() {
                        self.backend.replay(&capture).unwrap();
                    }
                    self.backend.replay(&capture).unwrap();
                }
            }
            let finished = self.backend.download(self.arena, &mut after);
            finished.unwrap_or_else(|error| panic!("{error} in {call:?}"));
        }

        let mut take = |address, bytes| {
            let taken = after[range(address, bytes)].to_vec();
            after[range(address, bytes)].copy_from_slice(&image[range(address, bytes)]);
            taken
        };
        take(call.workspace, workspace);
        let outputs = (call.outputs.iter())
            .map(|arg| Value {
                dtype: arg.dtype,
                shape: arg.shape,
                bytes: take(arg.address, size(arg)),
            })
            .collect();
        assert!(after == image, "{:?} wrote out of bounds", call.kernel);
        outputs
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let Memory::Card(driver) = &mut self.memory else {
            return;
        };
        // SAFETY: `gpu` reserved and mapped the range, and nothing uses it any more.
        unsafe {
            driver.unmap(self.arena, ARENA_BYTES);
            driver.release(self.arena, ARENA_BYTES);
        }
    }
}
