//! Giving a weight its form a piece at a time, so that no other copy of it is ever whole.

use std::{ops::Range, sync::Arc};

use smallvec::smallvec;

use super::{Fill, Tensor};
use crate::{
    autodiff::Expr,
    device,
    dtype::{DType, Literal},
    engine::{Form, Promise, Unmade},
    error::{Error, ErrorKind, Result, Site, blame},
    kernel::{Binary, Kernel, NF4, Packed, Quantization, Reduction, Unary},
    memory::{Place, Storage},
    shape::{Meta, Shape},
};

/// A weight of so many elements is made only when it is moved or used.
pub(crate) const WORTH_DEFERRING: usize = 1 << 18;

/// In elements. It is a multiple of [`Packed::RUN`].
const PIECE: usize = 1 << 21;

/// The next keys of this thread's random numbers.
#[track_caller]
pub(crate) fn random_keys<const N: usize>() -> [u64; N] {
    let mut keys = [0; N];
    Tensor::compute("rand", &[], &mut |recording, _| {
        keys = [(); N].map(|()| recording.random_key());
        smallvec![]
    });
    keys
}

/// The codes and the scales of some whole runs, but for the last of all.
fn pack(values: Expr<'_>, format: Quantization) -> [Expr<'_>; 2] {
    let (values, runs) = (
        values.cast(DType::F32),
        values.numel().div_ceil(Packed::RUN),
    );
    let zeros = values.recorder.zeros(Meta::new(
        &[runs * Packed::RUN - values.numel()],
        DType::F32,
    ));
    let values = if zeros.numel() > 0 {
        Expr::cat(&[values, zeros], 0)
    } else {
        values
    };
    let values = values.reshape(Shape::new(&[runs, Packed::RUN]));
    let scales = values
        .unary(Unary::Abs)
        .reduce(Reduction::Max, &[1])
        .reshape(Shape::new(&[runs, 1]));
    let units = values * (1.0 / scales.unless(scales.equals(scales.number(0.0)), 1.0));
    let codes = match format {
        Quantization::Int8 => {
            (units * 127.0)
                .unary(Unary::Round)
                .binary(Binary::Max, units.number(-127.0))
                + 128.0
        }
        Quantization::Nf4 => {
            let is_above = |pair: &[f32]| {
                units
                    .number(pair[0].midpoint(pair[1]).into())
                    .below(units)
                    .cast(DType::F32)
            };
            let codes = NF4
                .windows(2)
                .map(is_above)
                .reduce(|sum, term| sum + term)
                .expect("there are values");
            let pairs = codes
                .cast(DType::U8)
                .reshape(Shape::new(&[runs * Packed::RUN / 2, 2]))
                .cast(DType::F32);
            pairs.narrow(1, 0, 1) * 16.0 + pairs.narrow(1, 1, 1)
        }
        other => unreachable!("no rule gives the codes of {other:?}"),
    };
    [codes.cast(DType::U8), scales]
}

/// Storage of `len` elements, of which `piece` gives any range as a line in the form's type.
pub(crate) fn formed(
    len: usize,
    form: Form,
    place: Place,
    site: Site,
    piece: impl Fn(Range<usize>) -> Tensor,
) -> Result<Storage> {
    let shape = Shape::new(&[len]);
    let mut block = device::allocate_state(place, form.stored(shape).bytes(), site)?;
    for first in (0..len)
        .step_by(PIECE)
        .filter(|_| device::DryRun::current().is_none())
    {
        let values = piece(first..len.min(first + PIECE));
        let Some(packed) = form.packed(shape) else {
            device::write_part(
                &mut block,
                first * form.dtype.size(),
                &*values.promise.force()?,
            )?;
            continue;
        };
        let (values, run) = (values.moved_to(place), first / Packed::RUN);
        let parts = Tensor::compute("quantize", &[values.input()], &mut |_, x| {
            pack(x[0], packed.format).into_iter().collect()
        });
        let offsets = [
            run * packed.run_bytes(),
            packed.code_bytes() + run * size_of::<f32>(),
        ];
        for (part, offset) in parts.iter().zip(offsets) {
            device::write_part(&mut block, offset, &*part.promise.force()?)?;
        }
    }
    Ok(Arc::new(block))
}

impl Tensor {
    /// A tensor on the CPU that `make` computes anew for each use, and that takes no memory between
    /// them. A [`State`](crate::State) of these is saved in the memory of one.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// let weight = Tensor::ones([2, 3]);
    /// let transposed = Tensor::deferred([3, 2], weight.dtype(), move || weight.t());
    /// assert_eq!(transposed.sum_dim(1, false).to_vec::<f32>()?, [2.0; 3]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn deferred(
        shape: impl AsRef<[usize]>,
        dtype: DType,
        make: impl Fn() -> Tensor + Send + Sync + std::panic::RefUnwindSafe + 'static,
    ) -> Tensor {
        let site = std::panic::Location::caller();
        let meta = blame("deferred", || Meta::new(shape.as_ref(), dtype));
        let make = Arc::new(move |form, place| match make() {
            made if made.meta.shape == meta.shape => made.storage_as(form, place, site),
            made => Err(Error::new(
                ErrorKind::Usage,
                format!(
                    "the tensor deferred at {site} was to be {meta:?}, not {:?}",
                    made.meta
                ),
            )),
        });
        let unmade = Unmade {
            make,
            form: Form::plain(dtype),
            place: Place::Cpu,
            is_fleeting: true,
        };
        Tensor::unmade(meta.shape, unmade)
    }

    pub(crate) fn unmade(shape: Shape, unmade: Unmade) -> Tensor {
        Tensor {
            meta: Meta {
                shape,
                dtype: unmade.form.dtype,
            },
            promise: Promise::unmade(unmade),
        }
    }

    /// Any failure is the result's.
    #[track_caller]
    pub(crate) fn moved_to(&self, place: Place) -> Tensor {
        let site = std::panic::Location::caller();
        Tensor::from_storage(
            self.meta,
            self.promise
                .force()
                .and_then(|own| device::moved(&own, place, site)),
        )
    }

    /// This tensor's data, as a store of that form holds it.
    pub(crate) fn storage_as(&self, form: Form, place: Place, site: Site) -> Result<Storage> {
        if let Some(unmade) = self.promise.as_unmade() {
            return (unmade.make)(form, place);
        }
        let part = |range: Option<Range<usize>>| {
            let part = Tensor::compute("to_dtype", &[self.input()], &mut |_, x| {
                let own = range.as_ref().map_or(x[0], |range| {
                    x[0].flat().narrow(0, range.start, range.len())
                });
                smallvec![own.cast(form.dtype)]
            });
            { part }.remove(0)
        };
        match form.quantization {
            None => device::moved_state(&part(None).promise.force()?, place, site),
            Some(_) => formed(self.meta.shape.numel(), form, place, site, |range| {
                part(Some(range))
            }),
        }
    }

    /// Zeros that take memory only while they are read.
    #[track_caller]
    pub(super) fn blank(meta: Meta) -> Tensor {
        let zeros = move || {
            Tensor::filled(
                "snapshot",
                Fill::Constant(Literal::Int(0), meta.dtype),
                &meta.shape,
            )
        };
        Tensor::deferred(&*meta.shape, meta.dtype, zeros)
    }

    /// The floats that a quantized weight stands for. They take memory only while they are read.
    pub(super) fn unpacked(bytes: Storage, packed: Packed, meta: Meta, site: Site) -> Tensor {
        let (place, form) = (bytes.pool.place, Form::plain(meta.dtype));
        let bytes = Tensor::from_storage(Meta::new(&[bytes.len()], DType::U8), Ok(bytes));
        let make = Arc::new(move |form, place| {
            let floats = Tensor::compute("unpack", &[bytes.input()], &mut |recording, x| {
                smallvec![
                    recording
                        .recorder
                        .launch(Kernel::Unpack(packed), x, &[meta])[0]
                ]
            });
            floats[0].storage_as(form, place, site)
        });
        Tensor::unmade(
            meta.shape,
            Unmade {
                make,
                form,
                place,
                is_fleeting: true,
            },
        )
    }
}
