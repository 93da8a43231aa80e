//! Following each NaN back to the op that made it.
//!
//! A NaN is reported only once it reaches a value that lasts. One that a `where_` discards, as some
//! gradient formulas' do, harms nothing.

use crate::{
    backend::Queue,
    compile::{Fate, Program, Source},
    dtype::{DType, bf16},
    error::{Error, ErrorKind, Result},
    graph::{Data, Phase, Primitive, ValueRef, Work},
    kernel::{Check, Kernel},
    memory::{Storage, filled},
};

/// Where a non-finite element comes from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Origin {
    /// The position of the work that made it, or that first read it.
    work: usize,
    /// Whether it was there before the program began.
    given: bool,
}

#[derive(Clone, Copy, Default)]
struct Origins {
    nan: Option<Origin>,
    infinity: Option<Origin>,
}

pub(super) struct NanTrail<'a> {
    program: &'a Program,
    /// By slot, once it has been looked at.
    origins: Vec<Option<Origins>>,
    /// Of the first NaN that has reached a lasting value.
    found: Option<Origin>,
}

/// Whether any element is a NaN, and whether any is infinite.
fn scan(queue: &mut Queue, storage: &Storage, dtype: DType) -> Result<(bool, bool)> {
    fn each<const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> f64) -> (bool, bool) {
        let values = bytes.as_chunks().0.iter().map(|bytes| decode(*bytes));
        values.fold((false, false), |(nan, infinite), x| {
            (nan | x.is_nan(), infinite | x.is_infinite())
        })
    }
    if !dtype.is_float() {
        return Ok((false, false));
    }
    let mut fetched;
    let bytes = match storage.host_bytes() {
        Some(bytes) => bytes,
        None => {
            fetched = filled(0, storage.len())?;
            queue.download(storage.span(), &mut fetched)?;
            &fetched
        }
    };
    Ok(match dtype {
        DType::Bf16 => each(bytes, |bytes| bf16::from_ne_bytes(bytes).into()),
        DType::F32 => each(bytes, |bytes| f32::from_ne_bytes(bytes).into()),
        DType::F64 => each(bytes, f64::from_ne_bytes),
        _ => (false, false),
    })
}

impl<'a> NanTrail<'a> {
    pub fn new(program: &'a Program) -> Self {
        let origins = vec![None; program.slots.len()];
        NanTrail {
            program,
            origins,
            found: None,
        }
    }

    /// The earliest origins among a work's inputs.
    fn inherited(&self, work: &Work) -> Origins {
        let known = work
            .inputs
            .iter()
            .filter_map(|input| self.origins[input.value as usize]);
        Origins {
            nan: known.clone().filter_map(|origins| origins.nan).min(),
            infinity: known.filter_map(|origins| origins.infinity).min(),
        }
    }

    /// Looks at the work that has just run. `values` still holds its inputs.
    pub fn check(
        &mut self,
        position: usize,
        queue: &mut Queue,
        values: &[Option<Storage>],
    ) -> Result<()> {
        let work = &self.program.works[position];
        let mut scan = |operand: &ValueRef| match &values[operand.value as usize] {
            Some(storage) => scan(queue, storage, operand.meta.dtype),
            None => Ok((false, false)),
        };
        let here = |given| Origin {
            work: position,
            given,
        };
        for input in &work.inputs {
            if self.origins[input.value as usize].is_none() {
                let (nan, infinite) = scan(input)?;
                let is_number = self.program.slots[input.value as usize].source == Source::Literal;
                self.origins[input.value as usize] = Some(Origins {
                    nan: nan.then_some(here(true)),
                    // Infinite bounds and masks are everyday numbers.
                    infinity: (infinite && !is_number).then_some(here(true)),
                });
            }
        }
        let inherited = self.inherited(work);
        for output in &work.outputs {
            let (nan, infinite) = scan(output)?;
            let origins = Origins {
                nan: nan.then(|| inherited.nan.unwrap_or(here(false))),
                infinity: infinite.then(|| inherited.infinity.unwrap_or(here(false))),
            };
            self.origins[output.value as usize] = Some(origins);
            // A gradient that a check keeps from the weights would have lasted.
            let lasts = self.program.slots[output.value as usize].fate >= Fate::Held
                || work.primitive == Primitive::Kernel(Kernel::Check(Check::Fail));
            self.found = self.found.or(origins.nan.filter(|_| lasts));
        }
        Ok(())
    }

    /// Asked only at the program's end, since other ranks may be waiting in its collectives.
    pub fn verdict(&self, inputs: &[Data]) -> Result<()> {
        match self.found {
            Some(origin) => Err(Error::new(ErrorKind::Nan, self.explain(origin, inputs))),
            None => Ok(()),
        }
    }

    fn describe(&self, origin: Origin) -> String {
        let work = &self.program.works[origin.work];
        let op = match work.phase {
            Phase::Backward => format!("the gradient of the op at {}", work.site),
            _ => format!("the op at {}", work.site),
        };
        match origin.given {
            true => format!("was already in a tensor, parameter or number given to {op}"),
            false => format!("was made by {op}"),
        }
    }

    /// The first weight of the work at `position`, or of the nearest that has one: before it in
    /// the model, if any is.
    fn nearest_weight(&self, position: usize, inputs: &[Data]) -> Option<String> {
        let works = &self.program.works;
        let name = |work: &Work| {
            (work.inputs.iter())
                .find_map(|input| inputs[input.value as usize].storage()?.weight_name())
        };
        // The backward pass meets the layers in reverse, so there the earlier ones come later.
        let (before, after) = (works[..position].iter().rev(), works[position + 1..].iter());
        let backward = |work: &&Work| work.phase == Phase::Backward;
        name(&works[position]).or_else(|| match works[position].phase {
            Phase::Backward => after.filter(backward).chain(before).find_map(name),
            _ => before.chain(after).find_map(name),
        })
    }

    fn explain(&self, origin: Origin, inputs: &[Data]) -> String {
        let mut message = format!("the first NaN {}.", self.describe(origin));
        let infinity = self.inherited(&self.program.works[origin.work]).infinity;
        if let Some(infinity) = infinity.filter(|_| !origin.given) {
            message += &format!(" It read an infinity, which {}.", self.describe(infinity));
        }
        if let Some(name) = self.nearest_weight(origin.work, inputs) {
            message += &format!(" The nearest parameter is `{name}`.");
        }
        message
    }
}
