//! Picking parameters by name.

use std::panic::Location;

use super::Member;
use crate::{
    explain::{Cause, notice},
    tensor::Param,
};

/// The first few, and how many more there are.
pub(crate) fn listed(names: &[String]) -> String {
    const SHOWN: usize = 6;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// For a `call` that had these parameters to choose from.
#[track_caller]
pub(crate) fn notice_nothing_picked(call: &str, params: Vec<&str>) {
    let site = Location::caller();
    let names = listed(&Vec::from_iter(
        params.iter().map(|name| format!("`{name}`")),
    ));
    let sentence = format!(
        "The `{call}` at {site} picks no parameter, so it does nothing; the names are {names}."
    );
    if !params.is_empty() {
        notice(Cause::PicksNothing, Some(site), sentence, || true);
    }
}

#[track_caller]
pub(super) fn set_frozen(
    mut members: Vec<Member>,
    mut pick: impl FnMut(&str) -> bool,
    frozen: bool,
) -> usize {
    members.retain(|member| member.is_param);
    let mut picked = 0;
    for member in members
        .iter()
        .filter(|member| member.names().any(&mut pick))
    {
        Param(member.store.clone()).set_frozen(frozen);
        picked += 1;
    }
    if picked == 0 {
        let params = members.iter().map(|member| &*member.name);
        notice_nothing_picked(if frozen { "freeze" } else { "unfreeze" }, params.collect());
    }
    picked
}
