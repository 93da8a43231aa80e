//! Changing the type of a module's weights, and quantizing them.

use std::{
    panic::Location,
    sync::{Arc, atomic::Ordering},
};

use super::{Member, notice_nothing_picked};
use crate::{
    device::Device,
    dtype::DType,
    engine::{Birth, Form, Held, Maker, Store},
    error::{Error, ErrorKind, Result, Site},
    kernel::Quantization,
    tensor::{Param, Tensor},
};

/// What a store is to hold in another form. One that is yet to be made stays so, if that rounds no differently.
fn reformed(store: &Store, form: Form, site: Site) -> Result<Held> {
    let held = store.held();
    let keeps_packing = held.form.quantization == form.quantization;
    match &held.birth {
        _ if keeps_packing && (form.quantization.is_some() || held.form == form) => {
            Ok(Held { form, ..held })
        }
        Some(_) if held.form.quantization.is_none() && !keeps_packing => Ok(Held { form, ..held }),
        Some(birth) if keeps_packing && (birth.dtype, form.dtype) == (DType::F32, DType::Bf16) => {
            Ok(Held {
                form,
                content: None,
                birth: Some(Birth {
                    dtype: form.dtype,
                    ..birth.clone()
                }),
            })
        }
        _ => {
            let storage = Tensor::snapshot_of(store).storage_as(form, store.place(), site)?;
            Ok(Held {
                form,
                content: Some(Ok(storage)),
                birth: None,
            })
        }
    }
}

#[track_caller]
fn reform(members: &[Member], change: impl Fn(&Store) -> Form) -> Result<()> {
    let site = Location::caller();
    let stores = members.iter().map(|member| &*member.store);
    let stores = Vec::from_iter(stores.filter(|store| change(store) != store.form()));
    stores
        .iter()
        .try_for_each(|store| Device::at(store.place()).take_parked())?;
    let all = stores
        .iter()
        .map(|store| reformed(store, change(store), site));
    let all = all.collect::<Result<Vec<_>>>().map_err(Error::delivered)?;
    Store::change_all(&stores, |claimed| {
        claimed
            .iter()
            .zip(all)
            .for_each(|(store, held)| store.set_held(held))
    });
    Ok(())
}

/// Changes the elements of a store. One that is yet to be made stays so.
#[track_caller]
pub(super) fn edit(
    param: &Param,
    change: impl Fn(Tensor) -> Tensor + Send + Sync + std::panic::RefUnwindSafe + 'static,
) {
    let (site, held, shape) = (Location::caller(), param.0.held(), param.0.shape);
    let Some(birth) = held.birth.clone().filter(|_| !param.0.is_only_planned()) else {
        return param.set(change(param.snapshot()));
    };
    let whole = birth.make.clone();
    let make: Maker = Arc::new(move |form, place| {
        let plain = Form::plain(form.dtype);
        let made = Tensor::from_storage(plain.stored(shape), whole(plain, place));
        change(made).storage_as(form, place, site)
    });
    let birth = Some(Birth { make, ..birth });
    Store::change_all(&[&param.0], |claimed| {
        claimed[0].set_held(Held { birth, ..held })
    });
}

#[track_caller]
pub(super) fn to_dtype(mut members: Vec<Member>, dtype: DType) -> Result<()> {
    if !dtype.is_float() {
        let message = format!(
            "a module's weights are floats, and cannot become {dtype}. For fewer bits, use `quantize`"
        );
        return Err(Error::new(ErrorKind::Usage, message));
    }
    members.retain(|member| member.store.dtype().is_float());
    reform(&members, |store| Form {
        dtype: match store.stays_wide.load(Ordering::Relaxed) {
            true => dtype.accumulator(),
            false => dtype,
        },
        ..store.form()
    })
}

#[track_caller]
pub(super) fn quantize(
    mut members: Vec<Member>,
    mut pick: impl FnMut(&str) -> bool,
    quantization: Quantization,
) -> Result<usize> {
    members.retain(|own| {
        own.is_param && !own.adapts && own.store.shape.len() > 1 && own.store.dtype().is_float()
    });
    let (picked, rest): (Vec<_>, Vec<_>) = members
        .into_iter()
        .partition(|member| member.names().any(&mut pick));
    if picked.is_empty() {
        notice_nothing_picked(
            "quantize",
            rest.iter().map(|member| &*member.name).collect(),
        );
    }
    reform(&picked, |store| Form {
        quantization: Some(quantization),
        ..store.form()
    })?;
    let real = picked
        .iter()
        .filter(|member| !member.store.is_only_planned());
    real.for_each(|member| Param(member.store.clone()).set_frozen(true));
    Ok(picked.len())
}
