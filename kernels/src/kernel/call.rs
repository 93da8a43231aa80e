//! A kernel with its arguments.

use std::ops::Index;

use super::{Kernel, Role};
use crate::{dtype::DType, shape::Shape};

/// A kernel's argument. Its address is a multiple of 16, and of 256 on CUDA unless it is a number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arg {
    pub address: u64,
    pub dtype: DType,
    pub shape: Shape,
}

impl Arg {
    pub fn bytes(&self) -> usize {
        self.shape.numel() * self.dtype.size()
    }
}

/// One run of a kernel. Outputs and the workspace start with arbitrary bytes, and overlap nothing
/// else except as [`Kernel::signature`] says. Inputs may coincide.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub kernel: Kernel,
    pub inputs: Vec<Arg>,
    pub outputs: Vec<Arg>,
    /// The address of the scratch memory that the back end asked for.
    pub workspace: u64,
    /// Names the call in a [`Report`](super::Report).
    pub tag: u32,
}

impl Call {
    /// The input with this role, if the kernel has one.
    pub fn input(&self, role: Role) -> Option<&Arg> {
        Some(&self.inputs[self.kernel.input(role)?])
    }

    pub fn output(&self, role: Role) -> Option<&Arg> {
        Some(&self.outputs[self.kernel.output(role)?])
    }
}

/// The input with a role that the kernel is known to have.
impl Index<Role> for Call {
    type Output = Arg;

    fn index(&self, role: Role) -> &Arg {
        let missing = || panic!("{} has no {role:?}", self.kernel.name());
        self.input(role).unwrap_or_else(missing)
    }
}
