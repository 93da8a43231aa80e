//! Weights on their way into a module: renamed, matched by name, and read only as they are loaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    panic::Location,
    path::{Path, PathBuf},
};

use super::{
    Module, State,
    fill::{Filling, WeightSource},
    module::{Member, members, require_own_names},
    picking::listed,
    state::misfit,
};
use crate::{
    engine::{Form, Unmade},
    error::{Error, ErrorKind, Result, Site},
    explain::{Cause, notice},
    io::{self, quoted, safetensors::Checksums},
    kernel::Quantization,
    memory::Place,
    ops::Ops,
    shape::Shape,
    tensor::Tensor,
};

/// The note that marks a checkpoint and gives its version, and the start of its model's names.
pub(crate) const CHECKPOINT_NOTE: &str = "stepscope.checkpoint";
pub(crate) const CHECKPOINT_MODEL: &str = "model/";

/// Saved weights, for when [`Module::load`] is too strict: they have other names or layouts, or are
/// for a part of the model. Opening reads only their names and shapes.
///
/// ```
/// use stepscope::{Weights, prelude::*};
///
/// #[derive(Module)]
/// struct Classifier { body: nn::Linear, head: nn::Linear }
///
/// # let path = std::env::temp_dir().join("stepscope-doc-body.safetensors");
/// nn::Linear::new(4, 8).save(&path)?;
/// let model = Classifier { body: nn::Linear::new(4, 8), head: nn::Linear::new(8, 2) };
/// let report = Weights::open(&path)?.rename(|name| format!("body.{name}"))?.load_partial(&model)?;
/// assert_eq!(report.missing, ["head.weight", "head.bias"]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Weights {
    pub(crate) sources: BTreeMap<String, WeightSource>,
    /// For messages.
    pub(crate) path: Option<PathBuf>,
    /// A `rename` that has changed no name.
    idle_rename: Option<Site>,
}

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
    /// Opens a safetensors file, an index of shards (`model.safetensors.index.json`), a folder that
    /// holds either, or the model in a [`Checkpoint`](crate::Checkpoint).
    ///
    /// What stepscope saved is held to its checksums: the names and shapes now, and each tensor as
    /// it is read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Weights::read(path.as_ref(), Checksums::Verify)
    }

    /// As [`Weights::open`], for weights that another program has changed on purpose and left with
    /// stale checksums. It ignores them, so damage to the numbers goes unnoticed too.
    ///
    /// ```no_run
    /// use stepscope::prelude::*;
    ///
    /// let model = nn::Linear::new(4, 8);
    /// Weights::open_edited("pruned.safetensors")?.load_into(&model)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn open_edited(path: impl AsRef<Path>) -> Result<Self> {
        Weights::read(path.as_ref(), Checksums::Ignore)
    }

    fn read(path: &Path, checksums: Checksums) -> Result<Self> {
        let contents = io::shards::open(path, checksums)?;
        let weights = Weights::stored(contents.tensors, path);
        if contents.notes.contains_key(CHECKPOINT_NOTE) {
            return Ok(weights.under(CHECKPOINT_MODEL));
        }
        Ok(weights)
    }

    pub(crate) fn stored(tensors: BTreeMap<String, io::Stored>, path: &Path) -> Self {
        let source = |(name, stored)| (name, WeightSource::Stored(stored));
        Weights {
            sources: tensors.into_iter().map(source).collect(),
            path: Some(path.to_owned()),
            idle_rename: None,
        }
    }

    /// Those whose names start with `prefix`, without it.
    pub(crate) fn under(&self, prefix: &str) -> Self {
        let sources = self.sources.iter().filter_map(|(name, source)| {
            Some((name.strip_prefix(prefix)?.to_owned(), source.clone()))
        });
        Weights {
            sources: sources.collect(),
            path: self.path.clone(),
            idle_rename: self.idle_rename,
        }
    }

    /// Each name with its shape, in the order of the names.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let sources = self.sources.iter();
        sources.map(|(name, source)| (name.as_str(), source.shape()))
    }

    /// Gives each tensor the name that `new_name` makes of its own. No two may end up with one name.
    #[track_caller]
    pub fn rename(mut self, mut new_name: impl FnMut(&str) -> String) -> Result<Self> {
        let mut is_idle = true;
        for (old, source) in std::mem::take(&mut self.sources) {
            let new = new_name(&old);
            is_idle &= new == old;
            if self.sources.contains_key(&new) {
                let (old, new) = (quoted(&old), quoted(&new));
                return Err(self.fault(format!("{old} and another tensor are both renamed {new}")));
            }
            self.sources.insert(new, source);
        }
        if is_idle {
            self.idle_rename = Some(Location::caller());
        }
        Ok(self)
    }

    /// Leaves out the tensors whose names `keep` refuses.
    pub fn retain(mut self, mut keep: impl FnMut(&str) -> bool) -> Self {
        self.sources.retain(|name, _| keep(name));
        self
    }

    /// Transposes the matrices whose names `pick` accepts, such as those of GPT-2's `Conv1D` layers.
    /// Tensors of other ranks stay as they are.
    #[track_caller]
    pub fn transpose(mut self, mut pick: impl FnMut(&str) -> bool) -> Self {
        let mut is_idle = true;
        for (name, source) in &mut self.sources {
            if source.shape().len() == 2 && pick(name) {
                is_idle = false;
                match source {
                    WeightSource::Held(tensor) => *tensor = tensor.t(),
                    WeightSource::Stored(stored) => stored.transpose(),
                }
            }
        }
        let matrices = self
            .shapes()
            .filter(|(_, shape)| is_idle && shape.len() == 2);
        let names = Vec::from_iter(matrices.map(|(name, _)| quoted(name)));
        if !names.is_empty() {
            let site = Location::caller();
            let sentence = format!(
                "The `transpose` at {site} picks no matrix, so it does nothing; the names are {}.",
                listed(&names)
            );
            notice(Cause::PicksNothing, Some(site), sentence, || true);
        }
        self
    }

    /// Reads one tensor. f16 becomes f32, and narrow integers become i32.
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        match self.sources.get(name) {
            Some(source) => source.tensor(),
            None => Err(self.fault(format!("{} is missing", quoted(name)))),
        }
    }

    /// Reads every tensor, as [`Weights::tensor`] does.
    #[track_caller]
    pub fn state(&self) -> Result<State> {
        let mut state = State::new();
        for (name, source) in &self.sources {
            state.insert(name, source.tensor()?);
        }
        Ok(state)
    }

    /// As [`Weights::state`], but a tensor in a file takes memory only while it is read.
    #[track_caller]
    pub(crate) fn fleeting_state(&self) -> Result<State> {
        let site = Location::caller();
        let tensor = |source: &WeightSource| match source {
            WeightSource::Stored(stored) if stored.shape().iter().product::<usize>() > 64 => {
                let (make, form) = (stored.maker(site), Form::plain(stored.dtype()?));
                Ok(Tensor::unmade(
                    Shape::new(stored.shape()),
                    Unmade {
                        make,
                        form,
                        place: Place::Cpu,
                        is_fleeting: true,
                    },
                ))
            }
            _ => source.tensor(),
        };
        self.sources
            .iter()
            .map(|(name, source)| Ok((name, tensor(source)?)))
            .collect()
    }

    /// As [`Module::load`]: if any name is missing or left over, nothing changes.
    #[track_caller]
    pub fn load_into(&self, module: &(impl Module + ?Sized)) -> Result<()> {
        self.prepare(&members(module), true)?.0.commit()
    }

    /// Loads the tensors that the module has names for, and reports the rest. It is still an error,
    /// and nothing changes, if a shape differs or no name matches at all.
    #[track_caller]
    pub fn load_partial(&self, module: &(impl Module + ?Sized)) -> Result<LoadReport> {
        let members = members(module);
        let (filling, report) = self.prepare(&members, false)?;
        filling.commit()?;
        self.notice_idle_rename(&members, &report);
        Ok(report)
    }

    /// A rule may be there for files of another naming, so it is at fault only if a tensor is left
    /// over that has the shape of one that is missing.
    fn notice_idle_rename(&self, members: &[Member], report: &LoadReport) {
        let Some(site) = self.idle_rename else { return };
        let missing = BTreeSet::from_iter(&report.missing);
        let missing = members.iter().filter(|one| missing.contains(&one.name));
        let shapes = BTreeSet::from_iter(missing.map(|one| &*one.store.shape));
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

    pub(crate) fn fault(&self, fault: String) -> Error {
        match &self.path {
            Some(path) => io::bad_data(path, fault),
            None => Error::new(ErrorKind::BadData, fault),
        }
    }

    #[track_caller]
    pub(crate) fn prepare<'a>(
        &self,
        members: &'a [Member],
        strict: bool,
    ) -> Result<(Filling<'a>, LoadReport)> {
        require_own_names(members)?;
        let (mut targets, mut faults) = (Vec::new(), Vec::new());
        let (mut report, mut used) = (LoadReport::default(), BTreeSet::new());
        for member in members {
            // Tied weights may be saved under any of their names, or under all.
            let names = member.names();
            let found = Vec::from_iter(names.filter_map(|name| self.sources.get_key_value(name)));
            used.extend(found.iter().map(|(name, _)| *name));
            match found.first() {
                None => report.missing.push(member.name.clone()),
                Some(&(_, source)) => {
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
        let is_prefixed = |name| {
            self.sources
                .contains_key(&format!("{CHECKPOINT_MODEL}{name}"))
        };
        match misfit(&faults, missing, unused) {
            // As in a checkpoint that was rewritten without its metadata.
            Some(fault) if missing.iter().any(is_prefixed) => Err(self.fault(format!(
                "{fault}. For the tensors under `{CHECKPOINT_MODEL}`, use `Weights::open`, `retain` and `rename`"
            ))),
            Some(fault) => Err(self.fault(fault)),
            None => Ok((Filling::prepare(targets)?, report)),
        }
    }
}

/// Why the tensors `found` under a member's names cannot be its value.
#[track_caller]
fn mismatch(member: &Member, found: &[(&String, &WeightSource)]) -> Result<Option<String>> {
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
    let (first, source) = found[0];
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

impl From<State> for Weights {
    fn from(state: State) -> Self {
        let source = |(name, tensor)| (name, WeightSource::Held(tensor));
        Weights {
            sources: state.into_iter().map(source).collect(),
            path: None,
            idle_rename: None,
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_map().entries(self.shapes()).finish()
    }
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
