//! Steps, and the values that cannot outlive them.

mod argument;
mod create;
mod custom;
mod differentiate;
mod ending;
mod grads;
mod hoard;
mod idle;
mod mean;
mod mode;
mod param_name;
mod ranks;
mod scope;
mod var;

use std::{
    cell::RefCell,
    fmt,
    panic::Location,
    sync::{Arc, atomic::Ordering},
};

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

pub(crate) use argument::{Argument, ToArgument};
pub use argument::{Assignable, Operand};
pub use custom::CustomOp;
pub(crate) use ending::Ending;
pub use grads::Grads;
pub use mean::{Mean, Sample};
pub(crate) use mode::innermost_is_training;
pub(crate) use param_name::ParamName;
pub(crate) use ranks::{OtherRanks, place_among_ranks, set_other_ranks};
pub use scope::Substitute;
pub use var::Var;

use crate::{
    autodiff::Node,
    device::{Device, DryRun},
    engine::{Context, Core, Input, RecordOp, StoreRole},
    error::{self, Error, ErrorKind, Result, blame, mistake},
    graph::{fill, mapped},
    memory::Label,
    random,
    tensor::{Buffer, Param, Tensor},
};

/// The handle `step` that `#[train_step]` and `#[eval_step]` put in scope. It owns the step's graph.
///
/// ```
/// use stepscope::prelude::*;
///
/// #[eval_step]
/// fn slope(x: &Tensor) -> Result<f32> {
///     let x = step.watch(x);
///     x.sqr().sum().grad(&x).item()
/// }
/// assert_eq!(slope(&Tensor::scalar(3.0))?, 6.0);
/// # Ok::<(), Error>(())
/// ```
pub struct Step {
    pub(crate) core: Ending,
    mode: mode::OpenMode,
    /// One cell, as the compiler reports each that a `Var` would take to another thread.
    scratch: RefCell<Scratch>,
}

/// What changes during a step, outside its graph.
#[derive(Default)]
struct Scratch {
    /// What stands in for parameters, by their ids. Each node is held once.
    substitutes: FxHashMap<u64, Node>,
    /// The checkpoint region being recorded, or zero.
    checkpoint: u32,
    checkpoints_so_far: u32,
    /// The custom ops that history refers to by number.
    customs: Vec<custom::Custom>,
    /// The values that have been tapped. Each node is held once.
    taps: Vec<(String, Node)>,
    /// How often a value has been read, and the length of the history at an early read.
    reads: usize,
    early_history: usize,
    conduct: idle::Conduct,
}

// Scoped changes are undone on unwinding, so a caught panic leaves the step whole.
impl std::panic::RefUnwindSafe for Step {}

impl Step {
    #[track_caller]
    pub(crate) fn begin(training: bool) -> Step {
        if DryRun::current().is_none() {
            random::begin_step();
        }
        error::set_landmark(None);
        Step {
            core: Ending(Core::new(true, Location::caller())),
            mode: mode::OpenMode::new(training),
            scratch: RefCell::default(),
        }
    }

    #[track_caller]
    pub(crate) fn context(&self) -> Context {
        Context {
            site: Location::caller(),
            checkpoint: self.scratch.borrow().checkpoint,
            cover: self.mode.cover().map(|mode| mode.serial),
        }
    }

    /// The node of a `Var`, after checking that it is this step's.
    pub(crate) fn own(&self, owner: &Step, node: Node) -> Node {
        if !std::ptr::eq(self, owner) {
            mistake!(
                "these values belong to two different steps. Bring the outer one into the inner step with `step.input(value.detach())`"
            );
        }
        node
    }

    #[inline(always)]
    fn inputs<'a>(&self, arguments: &[Argument<'a>]) -> SmallVec<[Input<'a>; 4]> {
        let mut params = arguments.iter().filter_map(|argument| match argument {
            Argument::Param { param, .. } => Some(&param.0),
            _ => None,
        });
        if let Some(first) = params.next() {
            self.scratch.borrow_mut().conduct.has_run_trained |= first.career.has_learned();
            error::set_landmark(Some(Arc::<Label>::downgrade(&first.label)));
            if self
                .mode
                .in_force(|mode| mode.trains && mode.training.load(Ordering::Relaxed))
            {
                [first]
                    .into_iter()
                    .chain(params)
                    .for_each(|param| param.career.note_run());
            }
        }
        let input = |argument: &Argument<'a>| match *argument {
            Argument::Number(number) => Input::Number(number),
            Argument::Tensor(tensor) => tensor.input(),
            Argument::Var(owner, node) => Input::Node(self.own(owner, *node)),
            Argument::Buffer(buffer) => {
                if !self.trains() {
                    buffer.0.edit.note_evaluation(&self.core);
                }
                Input::State(&buffer.0, StoreRole::Buffer)
            }
            Argument::Param { param, factor } => {
                match self.scratch.borrow().substitutes.get(&param.0.id) {
                    Some(node) => Input::Node(*node),
                    None => Input::State(
                        &param.0,
                        StoreRole::Param {
                            tracked: self.trains(),
                            factor,
                        },
                    ),
                }
            }
        };
        let mut inputs = SmallVec::new();
        fill(&mut inputs, arguments.iter().map(input));
        inputs
    }

    /// Records an op.
    #[track_caller]
    pub(crate) fn record(
        &self,
        name: &str,
        arguments: &[Argument],
        op: &mut RecordOp,
    ) -> SmallVec<[Var<'_>; 1]> {
        let context = self.context();
        let nodes = blame(name, || {
            self.core.record(context, &self.inputs(arguments), op)
        });
        mapped(&nodes, |node| Var::adopt(self, *node))
    }

    /// Any operand as a value of this step.
    #[track_caller]
    pub(crate) fn admit(&self, name: &str, argument: Argument) -> Var<'_> {
        self.record(name, &[argument], &mut |_, x| smallvec![x[0]])
            .remove(0)
    }

    /// Brings a tensor in. If the step runs on a GPU, it is copied there without blocking.
    #[track_caller]
    pub fn input(&self, tensor: impl AsRef<Tensor>) -> Var<'_> {
        self.admit("input", Argument::Tensor(tensor.as_ref()))
    }

    /// Brings in a float tensor to differentiate by with [`Var::grad`], in eval steps too.
    #[track_caller]
    pub fn watch(&self, tensor: impl AsRef<Tensor>) -> Var<'_> {
        self.input(tensor).watched()
    }

    /// The value that layers use for this parameter.
    #[track_caller]
    pub fn param(&self, param: &Param) -> Var<'_> {
        self.admit("param", param.argument())
    }

    /// The present value of a buffer.
    #[track_caller]
    pub fn buffer(&self, buffer: &Buffer) -> Var<'_> {
        self.admit("buffer", buffer.argument())
    }

    /// Gives a [`Param`] or [`Buffer`] a new value, without its history. Later ops see it, and it
    /// lasts if the step succeeds. Assigning a parameter in an eval step fails that step.
    ///
    /// # Panics
    /// If the shape differs.
    #[track_caller]
    pub fn assign<'s>(&'s self, target: &impl Assignable, value: impl Operand<Var<'s>>) {
        self.assign_argument(target.argument(), value.argument());
    }

    #[track_caller]
    fn assign_argument(&self, target: Argument, value: Argument) {
        let (store, role) = match target {
            Argument::Param { param, .. } => (
                &param.0,
                StoreRole::Param {
                    tracked: false,
                    factor: false,
                },
            ),
            Argument::Buffer(buffer) => (&buffer.0, StoreRole::Buffer),
            _ => unreachable!("only parameters and buffers are assignable"),
        };
        if let (StoreRole::Param { .. }, Err(error)) = (role, self.require_training("assign")) {
            return self.core.refuse(error);
        }
        self.scratch.borrow_mut().conduct.has_trained |= role != StoreRole::Buffer;
        let context = self.context();
        // A value that has failed changes nothing, and the step has already reported why.
        let _ = blame("assign", || {
            self.core.assign(
                context,
                store,
                role,
                &self.inputs(&[value]),
                &mut |old, new| {
                    if new[0].node.weak {
                        new[0].convert(old.meta())
                    } else {
                        new[0]
                    }
                },
            )
        });
    }

    #[track_caller]
    pub(crate) fn require_training(&self, action: &str) -> Result<()> {
        if self.trains() {
            return Ok(());
        }
        let message = format!(
            "{action} at {} would change parameters in an eval step. Use `#[train_step]`, or under `#[train_step(if train)]` update only when `train` holds",
            Location::caller()
        );
        Err(Error::new(ErrorKind::Usage, message))
    }

    /// Whether this is a train step, whatever mode its layers are in.
    pub(crate) fn trains(&self) -> bool {
        self.mode.in_force(|mode| mode.trains)
    }

    /// Whether dropout applies, for an op that is about to apply it.
    pub(crate) fn drops(&self) -> bool {
        let conduct = &mut self.scratch.borrow_mut().conduct;
        if conduct.dropout_in.is_none() && self.is_training() && self.trains() {
            conduct.dropout_in = Some(self.core.began_at());
        }
        self.is_training()
    }

    /// Whether layers are in training mode.
    pub fn is_training(&self) -> bool {
        self.mode
            .in_force(|mode| mode.training.load(Ordering::Relaxed))
    }

    pub(crate) fn keep_tap(&self, name: &str, value: &Var) {
        self.core.retain(&value.node);
        self.scratch
            .borrow_mut()
            .taps
            .push((name.to_owned(), value.node));
    }

    pub(crate) fn kept_taps(&self) -> Vec<(String, Var<'_>)> {
        let adopt = |(name, node): &(String, Node)| {
            self.core.retain(node);
            (name.clone(), Var::adopt(self, *node))
        };
        self.scratch.borrow().taps.iter().map(adopt).collect()
    }

    /// Where the step runs, as far as is known: with its parameters.
    pub fn device(&self) -> Device {
        self.core.device()
    }

    /// Runs the pending work now, and returns the step's failure if it has one. The step's end then
    /// reports that failure no more, so a loop can skip the batch and go on.
    ///
    /// On a GPU this waits for the work if only the device can tell whether it fails.
    pub fn flush(&self) -> Result<()> {
        self.core.flush()
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Step")
            .field("training", &self.is_training())
            .field("device", &self.device())
            .finish()
    }
}
