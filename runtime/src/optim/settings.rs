//! An optimizer's settings as tensors of its state. Their names have no dot, unlike the parameters'.

use super::{
    Group,
    hyper::{AMOUNT, Hyper, Kind, Limits, Setting},
    updater::Updater,
};
use crate::{
    error::{Error, ErrorKind, Result},
    io::quoted,
    nn::State,
    tensor::Tensor,
};

/// A row for each group: its scale, and its decay. A state without it has no setting but `lr`, as
/// in checkpoints of version 1.
const GROUPS: &str = "groups";
/// In place of the decay of a group that has none of its own.
const INHERITED: f64 = -1.0;

/// What a state says of its optimizer, beside the counts and moments.
pub(super) struct Settings {
    hyper: Hyper,
    groups: Vec<Group>,
    /// Each parameter's group.
    membership: Vec<usize>,
}

fn group_name(param: &str) -> String {
    format!("{param}.group")
}

/// Stored numbers, if each is within limits. A bad one would turn every weight into NaN.
fn numbers(state: &State, name: &str, Limits(range, is_valid): Limits) -> Result<Vec<f64>> {
    let values = state[name].to_vec::<f64>()?;
    match values.iter().find(|value| !is_valid(**value)) {
        Some(value) => Err(refusal(name, range, *value)),
        None => Ok(values),
    }
}

fn refusal(name: &str, range: &str, value: f64) -> Error {
    let message = format!(
        "{} must be {range}, not {value}, so nothing was loaded",
        quoted(name)
    );
    Error::new(ErrorKind::BadData, message)
}

fn shape_of(setting: &Setting) -> Vec<usize> {
    Vec::from_iter(Some(setting.default.len()).filter(|len| *len > 1))
}

/// A stored rate, count or the like.
pub(super) fn amount(state: &State, name: &str) -> Result<f64> {
    Ok(numbers(state, name, AMOUNT)?[0])
}

fn read_groups(state: &State) -> Result<Vec<Group>> {
    let table = state[GROUPS].to_vec::<f64>()?;
    let groups = table.as_chunks().0.iter().map(|&[lr_scale, decay]| {
        let weight_decay = Some(decay).filter(|decay| *decay != INHERITED);
        match weight_decay
            .into_iter()
            .chain([lr_scale])
            .find(|x| !AMOUNT.1(*x))
        {
            Some(value) => Err(refusal(GROUPS, AMOUNT.0, value)),
            None => Ok(Group {
                lr_scale,
                weight_decay,
            }),
        }
    });
    groups.collect()
}

impl Updater {
    /// Leaves out the settings that are off, and the members of the first group.
    pub fn write_settings(&self, state: &mut State) {
        let (hyper, scalar) = (&self.hyper, |value: f64| Tensor::from_slice(&[value], []));
        let optional = [
            ("weight_decay", hyper.decay, hyper.decay > 0.0),
            ("clip_norm", hyper.max_norm, hyper.max_norm.is_finite()),
        ];
        for (name, value, _) in optional.into_iter().filter(|(.., is_on)| *is_on) {
            state.insert(name, scalar(value));
        }
        state.insert("lr", scalar(hyper.rate));
        for (setting, span) in hyper.settings() {
            if matches!(setting.kind, Kind::Number | Kind::Count) || hyper.is_on(setting.name) {
                let numbers = Tensor::from_slice(&hyper.own[span], &shape_of(setting)[..]);
                state.insert(setting.name, numbers);
            }
        }
        let row = |group: &Group| [group.lr_scale, group.weight_decay.unwrap_or(INHERITED)];
        let table = Vec::from_iter(self.groups.iter().flat_map(row));
        state.insert(GROUPS, Tensor::from_vec(table, [self.groups.len(), 2]));
        for trained in self.trained.iter().filter(|trained| trained.group > 0) {
            state.insert(group_name(&trained.name), scalar(trained.group as f64));
        }
    }

    /// The names and shapes that the settings in `state` must have, to suit this optimizer.
    pub fn settings_layout(&self, state: &State) -> Vec<(String, Vec<usize>)> {
        let mut layout = vec![("lr".to_owned(), vec![])];
        let Some(groups) = state.get(GROUPS) else {
            return layout;
        };
        let rows = groups.shape().first().map_or(1, |rows| 1.max(*rows));
        layout.push((GROUPS.into(), vec![rows, 2]));
        let mut optional = vec!["weight_decay".to_owned(), "clip_norm".to_owned()];
        optional.extend(self.trained.iter().map(|one| group_name(&one.name)));
        for setting in self.hyper.rule.settings {
            match setting.kind {
                Kind::Switch => optional.push(setting.name.into()),
                Kind::Part if !self.hyper.is_on(setting.name) => {}
                _ => layout.push((setting.name.into(), shape_of(setting))),
            }
        }
        optional.retain(|name| state.get(name).is_some());
        layout.extend(optional.into_iter().map(|name| (name, vec![])));
        layout
    }

    /// From a state that has the layout above.
    pub fn read_settings(&self, state: &State) -> Result<Settings> {
        let mut hyper = self.hyper.clone();
        hyper.rate = amount(state, "lr")?;
        if state.get(GROUPS).is_none() {
            return Ok(Settings {
                hyper,
                groups: self.groups.clone(),
                membership: self.trained.iter().map(|trained| trained.group).collect(),
            });
        }
        let amount_or = |name: &str, off| state.get(name).map_or(Ok(off), |_| amount(state, name));
        hyper.decay = amount_or("weight_decay", 0.0)?;
        hyper.max_norm = amount_or("clip_norm", f64::INFINITY)?;
        for (setting, span) in hyper.settings() {
            match state.get(setting.name) {
                Some(_) => {
                    hyper.own[span].copy_from_slice(&numbers(state, setting.name, setting.limits)?)
                }
                None => hyper.own[span].fill(0.0),
            }
        }
        let groups = read_groups(state)?;
        let membership = self.trained.iter().map(|trained| {
            let name = group_name(&trained.name);
            match amount_or(&name, 0.0)? {
                row if row.fract() == 0.0 && row < groups.len() as f64 => Ok(row as usize),
                other => Err(refusal(&name, "a row of `groups`", other)),
            }
        });
        Ok(Settings {
            hyper,
            membership: membership.collect::<Result<_>>()?,
            groups,
        })
    }

    pub fn adopt(&mut self, settings: Settings) {
        (self.hyper, self.groups) = (settings.hyper, settings.groups);
        for (trained, group) in self.trained.iter_mut().zip(settings.membership) {
            trained.group = group;
        }
    }
}
