//! An optimizer's settings, which its rule lists.

use std::ops::Range;

use super::{group::non_negative, rule::Rule};
use crate::{distributed::fingerprint, dtype::Number};

pub(super) struct Setting {
    pub name: &'static str,
    pub default: &'static [f64],
    pub limits: Limits,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// The formula is the same for any value.
    Number,
    /// Zero turns it off, and a state then leaves it out.
    Switch,
    /// As `Switch`, but it decides what state is kept, so a state must agree on whether it is on.
    Part,
    /// Each value has a formula of its own.
    Count,
}

/// The values that a setting may have, in words and as a test.
#[derive(Clone, Copy)]
pub(super) struct Limits(pub &'static str, pub fn(f64) -> bool);

pub(super) const AMOUNT: Limits = Limits("zero or more", |x| (0.0..f64::INFINITY).contains(&x));
pub(super) const SHARE: Limits = Limits("from 0 to below 1", |x| (0.0..1.0).contains(&x));

impl Setting {
    pub const fn number(name: &'static str, default: &'static [f64], limits: Limits) -> Self {
        Setting {
            name,
            default,
            limits,
            kind: Kind::Number,
        }
    }

    pub const fn off(name: &'static str, kind: Kind) -> Self {
        Setting {
            kind,
            ..Setting::number(name, &[0.0], AMOUNT)
        }
    }

    pub const fn on(name: &'static str, kind: Kind) -> Self {
        Setting {
            default: &[1.0],
            ..Setting::off(name, kind)
        }
    }
}

#[derive(Clone)]
pub(super) struct Hyper {
    pub rule: &'static Rule,
    /// These two are before the groups' changes.
    pub rate: f64,
    pub decay: f64,
    pub max_norm: f64,
    /// The numbers of the rule's settings, in its order.
    pub own: Vec<f64>,
}

impl Hyper {
    #[track_caller]
    pub fn new(rule: &'static Rule, lr: impl Number, decay: f64) -> Self {
        let defaults = rule.settings.iter().flat_map(|setting| setting.default);
        Hyper {
            rule,
            rate: non_negative("the learning rate", lr),
            decay,
            max_norm: f64::INFINITY,
            own: defaults.copied().collect(),
        }
    }

    /// Each of the rule's settings, and where its numbers are.
    pub fn settings(&self) -> impl Iterator<Item = (&'static Setting, Range<usize>)> + use<> {
        self.rule.settings.iter().scan(0, |end, setting| {
            *end += setting.default.len();
            Some((setting, *end - setting.default.len()..*end))
        })
    }

    fn find(&self, name: &str) -> (&'static Setting, Range<usize>) {
        let found = self.settings().find(|(setting, _)| setting.name == name);
        found.expect("the rule lists it")
    }

    pub fn span(&self, name: &str) -> Range<usize> {
        self.find(name).1
    }

    pub fn get(&self, name: &str) -> f64 {
        self.own[self.span(name).start]
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name) > 0.0
    }

    #[track_caller]
    pub fn set(&mut self, name: &str, value: impl Number) {
        self.set_all(name, &[value.literal().float()]);
    }

    #[track_caller]
    pub fn set_all(&mut self, name: &str, values: &[f64]) {
        let (setting, span) = self.find(name);
        let Limits(limits, allows) = setting.limits;
        if let Some(value) = values.iter().find(|value| !allows(**value)) {
            panic!("{name} must be {limits}, not {value}");
        }
        self.own[span].copy_from_slice(values);
    }

    /// A word for all that shapes the formula.
    pub fn form(&self) -> u64 {
        let start = fingerprint(self.rule.name);
        self.settings().fold(start, |form, (setting, span)| {
            let value = self.own[span.start];
            match setting.kind {
                Kind::Number => form,
                Kind::Switch | Kind::Part => fingerprint((form, value > 0.0)),
                Kind::Count => fingerprint((form, value.to_bits())),
            }
        })
    }
}
