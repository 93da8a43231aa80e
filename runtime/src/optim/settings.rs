//! An optimizer's settings as tensors of its state. Their names have no dot, unlike the parameters'.

use super::{Group, updater::Updater};
use crate::{
    error::{Error, ErrorKind, Result},
    io::quoted,
    kernel::{Hyper, UpdateRule},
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
    rule: UpdateRule,
    hyper: Hyper,
    groups: Vec<Group>,
    /// Each parameter's group.
    membership: Vec<usize>,
}

fn group_name(param: &str) -> String {
    format!("{param}.group")
}

/// Stored numbers, if `is_valid` accepts each. A bad one would turn every weight into NaN.
fn numbers(
    state: &State,
    name: &str,
    range: &str,
    is_valid: impl Fn(f64) -> bool,
) -> Result<Vec<f64>> {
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

fn is_amount(value: f64) -> bool {
    (0.0..f64::INFINITY).contains(&value)
}

/// A stored rate, count or the like.
pub(super) fn amount(state: &State, name: &str) -> Result<f64> {
    Ok(numbers(state, name, "zero or more", is_amount)?[0])
}

fn read_groups(state: &State) -> Result<Vec<Group>> {
    let table = state[GROUPS].to_vec::<f64>()?;
    let groups = table.as_chunks().0.iter().map(|&[lr_scale, decay]| {
        let weight_decay = Some(decay).filter(|decay| *decay != INHERITED);
        match weight_decay
            .into_iter()
            .chain([lr_scale])
            .find(|x| !is_amount(*x))
        {
            Some(value) => Err(refusal(GROUPS, "zero or more", value)),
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
        let (hyper, scalar) = (self.hyper, |value: f64| Tensor::from_slice(&[value], []));
        let optional = [
            ("weight_decay", hyper.decay, hyper.decay > 0.0),
            ("clip_norm", hyper.max_norm, hyper.max_norm.is_finite()),
            (
                "nesterov",
                1.0,
                self.rule == UpdateRule::Momentum { nesterov: true },
            ),
        ];
        for (name, value, _) in optional.into_iter().filter(|(.., is_on)| *is_on) {
            state.insert(name, scalar(value));
        }
        state.insert("lr", scalar(hyper.rate));
        match self.rule {
            UpdateRule::Sgd => {}
            UpdateRule::Momentum { .. } => {
                state.insert("momentum", scalar(hyper.beta1));
            }
            UpdateRule::AdamW => {
                state.insert(
                    "betas",
                    Tensor::from_slice(&[hyper.beta1, hyper.beta2], [2]),
                );
                state.insert("eps", scalar(hyper.eps));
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
        match self.rule {
            UpdateRule::Sgd => {}
            UpdateRule::Momentum { .. } => {
                layout.push(("momentum".into(), vec![]));
                optional.push("nesterov".into());
            }
            UpdateRule::AdamW => layout.extend([("betas".into(), vec![2]), ("eps".into(), vec![])]),
        }
        optional.retain(|name| state.get(name).is_some());
        layout.extend(optional.into_iter().map(|name| (name, vec![])));
        layout
    }

    /// From a state that has the layout above.
    pub fn read_settings(&self, state: &State) -> Result<Settings> {
        let (mut rule, mut hyper) = (self.rule, self.hyper);
        hyper.rate = amount(state, "lr")?;
        if state.get(GROUPS).is_none() {
            return Ok(Settings {
                rule,
                hyper,
                groups: self.groups.clone(),
                membership: self.trained.iter().map(|trained| trained.group).collect(),
            });
        }
        let amount_or = |name: &str, off| state.get(name).map_or(Ok(off), |_| amount(state, name));
        hyper.decay = amount_or("weight_decay", 0.0)?;
        hyper.max_norm = amount_or("clip_norm", f64::INFINITY)?;
        match &mut rule {
            UpdateRule::Sgd => {}
            UpdateRule::Momentum { nesterov } => {
                hyper.beta1 = amount(state, "momentum")?;
                *nesterov = amount_or("nesterov", 0.0)? > 0.0;
            }
            UpdateRule::AdamW => {
                let is_beta = |beta| (0.0..1.0).contains(&beta);
                let betas = numbers(state, "betas", "from 0 to below 1", is_beta)?;
                (hyper.beta1, hyper.beta2, hyper.eps) = (betas[0], betas[1], amount(state, "eps")?);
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
            rule,
            hyper,
            membership: membership.collect::<Result<_>>()?,
            groups,
        })
    }

    pub fn adopt(&mut self, settings: Settings) {
        (self.rule, self.hyper, self.groups) = (settings.rule, settings.hyper, settings.groups);
        for (trained, group) in self.trained.iter_mut().zip(settings.membership) {
            trained.group = group;
        }
    }
}
