//! Matching saved tensors with a module's parameters and buffers, by name.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashSet},
    fmt,
};

use super::{
    Module, State, Weights,
    fill::{Filling, WeightSource},
    picking::listed,
    state::misfit,
    visitor::{Member, members, require_own_names},
};
use crate::{
    dtype::DType,
    engine::Form,
    error::Result,
    explain::{Cause, notice},
    io::quoted,
    kernel::Quantization,
    ops::Ops,
    tensor::Tensor,
};

/// What [`Weights::load_partial`] left out.
///
/// ```
/// use stepscope::{Weights, prelude::*};
///
/// let saved = Weights::from(nn::Linear::new(2, 2).state());
/// let report = saved.load_partial(&nn::Linear::new(2, 2).without_bias())?;
/// assert_eq!(report.to_string(), "missing: none; unused: `bias`");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "it names the weights that were not loaded: print it, or check `missing`"]
pub struct LoadReport {
    /// The module's parameters and buffers that were not there, and keep their values.
    pub missing: Vec<String>,
    /// The saved tensors that have no place in the module.
    pub unused: Vec<String>,
}

impl Weights {
    /// As [`Module::load`]: if any name is missing or left over, nothing changes.
    #[track_caller]
    pub fn load_into(&self, module: &(impl Module + ?Sized)) -> Result<()> {
        let members = members(module);
        self.part_for(&members)?.prepare(&members, true)?.0.commit()
    }

    /// Loads the tensors that the module has names for, and reports the rest. It is still an error,
    /// and nothing changes, if a shape differs or no name matches at all.
    #[track_caller]
    pub fn load_partial(&self, module: &(impl Module + ?Sized)) -> Result<LoadReport> {
        let members = members(module);
        let weights = self.part_for(&members)?;
        let (filling, report) = weights.prepare(&members, false)?;
        filling.commit()?;
        weights.notice_idle_rename(&members, &report);
        Ok(report)
    }

    /// A rule may be there for files of another naming, so it is at fault only if a tensor is left
    /// over that has the shape of one that is missing.
    fn notice_idle_rename(&self, members: &[Member], report: &LoadReport) {
        let Some(site) = self.idle_rename else { return };
        let missing = HashSet::<_>::from_iter(&report.missing);
        let missing = members.iter().filter(|one| missing.contains(&one.name));
        let shapes = HashSet::<_>::from_iter(missing.map(|one| &*one.store.shape));
        let fits = |name: &&String| shapes.contains(self.sources[*name].shape());
        let names = Vec::from_iter(report.unused.iter().filter(fits).map(|name| quoted(name)));
        if !names.is_empty() {
            let missing = Vec::from_iter(report.missing.iter().map(|name| quoted(name)));
            let sentence = format!(
                "The `rename` at {site} changes no name, and `load_partial` has left out {} while it lacks {}.",
                listed(&names),
                listed(&missing)
            );
            notice(Cause::PicksNothing, Some(site), sentence, || true);
        }
    }

    /// The module's [`state`](Module::state) under the names, and in the layouts, that these weights had
    /// before any `rename` and `transpose`. Saved, it opens wherever they did. What the module has
    /// beyond them keeps its own name.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// let theirs = State::from_iter([("kernel", Tensor::ones([3, 2]))]);
    /// let weights = Weights::from(theirs).rename(|_| "weight".into())?.transpose(|_| true);
    /// let model = nn::Linear::new(3, 2).without_bias();
    /// weights.load_into(&model)?;
    /// assert_eq!(weights.original_state(&model)?["kernel"].shape(), [3, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn original_state(&self, module: &impl Module) -> Result<State> {
        let members = members(module);
        require_own_names(&members)?;
        let (weights, own, mut state) = (self.part_for(&members)?, module.state(), State::new());
        for member in &members {
            let tensor = &own[&*member.name];
            let found = BTreeSet::from_iter(
                member
                    .names()
                    .filter(|name| weights.sources.contains_key(*name)),
            );
            let names = if found.is_empty() {
                [&*member.name].into()
            } else {
                found
            };
            for name in names {
                let (origin, whole) = (weights.origin(name), tensor.clone());
                let tensor = match *tensor.shape() {
                    [rows, columns] if origin.is_transposed => {
                        Tensor::deferred([columns, rows], whole.dtype(), move || whole.t())
                    }
                    _ => whole,
                };
                if state.insert(&origin.name, tensor).is_some() {
                    return Err(self.fault(format!(
                        "two tensors would be saved as {}",
                        quoted(&origin.name)
                    )));
                }
            }
        }
        Ok(state)
    }

    /// Of a nested checkpoint, the dictionary that has the most of these names.
    fn part_for(&self, members: &[Member]) -> Result<Cow<'_, Weights>> {
        let wanted = HashSet::<_>::from_iter(
            members
                .iter()
                .filter(|_| !self.parts.is_empty())
                .flat_map(Member::names),
        );
        let count = |part: &str| {
            self.starting_with(part)
                .filter(|(name, _)| wanted.contains(name))
                .count()
        };
        let counts = Vec::from_iter(self.parts.iter().map(|part| (count(part), part)));
        let most = counts
            .iter()
            .map(|(count, _)| *count)
            .max()
            .filter(|most| *most > count(""));
        match Vec::from_iter(counts.iter().filter(|(count, _)| Some(*count) == most))[..] {
            [] => Ok(Cow::Borrowed(self)),
            [(_, part)] => Ok(Cow::Owned(self.under(part))),
            [(_, first), (_, second), ..] => Err(self.fault(format!(
                "the tensors under {} fit, and so do those under {}. Choose with `Weights::open` and `under`",
                quoted(first),
                quoted(second)
            ))),
        }
    }

    /// What stands before a missing name in the file, as `module.` does after `DataParallel`.
    fn prefix_of(&self, missing: &[String]) -> Option<&str> {
        let name = missing.iter().max_by_key(|name| name.len())?;
        let mut prefixes = self
            .sources
            .keys()
            .filter_map(|saved| saved.strip_suffix(name));
        prefixes.find(|prefix| {
            prefix.ends_with(['.', '/'])
                && missing
                    .iter()
                    .all(|name| self.sources.contains_key(&format!("{prefix}{name}")))
        })
    }

    #[track_caller]
    pub(crate) fn prepare<'a>(
        &self,
        members: &'a [Member],
        strict: bool,
    ) -> Result<(Filling<'a>, LoadReport)> {
        require_own_names(members)?;
        let (mut targets, mut faults) = (Vec::new(), Vec::new());
        let (mut report, mut used) = (LoadReport::default(), HashSet::new());
        for member in members {
            // Tied weights may be saved under any of their names, or under all.
            let names = member.names();
            let found = Vec::from_iter(names.filter_map(|name| self.sources.get_key_value(name)));
            used.extend(found.iter().map(|(name, _)| *name));
            let found = found
                .into_iter()
                .map(|(name, source)| Ok((name, adapted(source, member)?)));
            let found = found.collect::<Result<Vec<_>>>()?;
            match found.first() {
                None if member.is_optional => {}
                None => report.missing.push(member.name.clone()),
                Some((_, source)) => {
                    faults.extend(mismatch(member, &found)?);
                    targets.push((&member.store, source.clone(), member.store.place()));
                }
            }
        }
        let unused = self.sources.keys().filter(|name| !used.contains(name));
        report.unused.extend(unused.cloned());
        let (missing, unused) = match strict || targets.is_empty() {
            true => (&report.missing[..], &report.unused[..]),
            false => Default::default(),
        };
        match (misfit(&faults, missing, unused), self.prefix_of(missing)) {
            (Some(fault), Some(prefix)) => Err(self.fault(format!(
                "{fault}. For the tensors under {}, use `Weights::open` and `under`",
                quoted(prefix)
            ))),
            (Some(fault), None) => Err(self.fault(fault)),
            (None, _) => Ok((Filling::prepare(targets)?, report)),
        }
    }
}

/// As PyTorch's strict load takes it: a list of one for a number, and whole floats for a buffer of integers.
#[track_caller]
fn adapted(source: &WeightSource, member: &Member) -> Result<WeightSource> {
    let (meta, mut source) = (member.store.meta(), source.clone());
    if meta.shape.is_empty() && source.shape() == [1] {
        source = WeightSource::Held(source.tensor()?.squeeze(0));
    }
    if !meta.dtype.is_float() && source.dtype()?.is_float() && *source.shape() == *meta.shape {
        let floats = source.tensor()?;
        let whole = floats.to_dtype(meta.dtype);
        if whole
            .to_dtype(DType::F64)
            .eq(floats.to_dtype(DType::F64))
            .all()
            .item()?
            == 1.0
        {
            source = WeightSource::Held(whole);
        }
    }
    Ok(source)
}

/// Why the tensors `found` under a member's names cannot be its value.
#[track_caller]
fn mismatch(member: &Member, found: &[(&String, WeightSource)]) -> Result<Option<String>> {
    let (meta, form) = (member.store.meta(), member.store.form());
    for (name, source) in found
        .iter()
        .filter(|(_, source)| !source.is_packed_as(form, meta.shape))
    {
        let (name, shape, dtype) = (quoted(name), source.shape(), source.dtype()?);
        let fits = |format: &Quantization| {
            source.is_packed_as(
                Form {
                    quantization: Some(*format),
                    ..form
                },
                meta.shape,
            )
        };
        if let Some(format) = [Quantization::Nf4, Quantization::Int8]
            .into_iter()
            .find(fits)
            .filter(|_| meta.dtype.is_float())
        {
            return Ok(Some(format!(
                "{name} was saved as `Quantization::{format:?}`, so `quantize` it that way first"
            )));
        }
        if *shape != *meta.shape {
            return Ok(Some(format!(
                "{name} has shape {shape:?}, not {:?}",
                meta.shape
            )));
        }
        // Integers in place of weights are quantised, and mean nothing without their scales.
        if dtype.is_float() != meta.dtype.is_float() && (dtype.is_float() || member.is_param) {
            return Ok(Some(format!("{name} holds {dtype}, not {}", meta.dtype)));
        }
    }
    let (first, source) = &found[0];
    for (name, other) in &found[1..] {
        if source.fingerprint(meta.dtype)? != other.fingerprint(meta.dtype)? {
            let (first, name) = (quoted(first), quoted(name));
            return Ok(Some(format!(
                "{first} and {name} differ, but the module ties them"
            )));
        }
    }
    Ok(None)
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = |names: &[String]| match names {
            [] => "none".to_owned(),
            _ => Vec::from_iter(names.iter().map(|name| quoted(name))).join(", "),
        };
        let (missing, unused) = (list(&self.missing), list(&self.unused));
        write!(f, "missing: {missing}; unused: {unused}")
    }
}
