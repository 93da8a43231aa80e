//! A state has one tensor for each name, so two parameters may not share one.

use std::{collections::HashMap, fmt};

use stepscope::prelude::*;

use crate::{
    common::{alone, panic_message},
    support::*,
};

struct Named(Vec<(&'static str, Param)>);

impl Module for Named {
    fn visit(&self, visitor: &mut nn::Visitor<'_>) {
        for (name, param) in &self.0 {
            visitor.child(name, param);
        }
    }
}

fn param(value: f32) -> Param {
    Param::new(Tensor::scalar(value))
}

#[track_caller]
fn assert_refused(model: &impl Module) -> Result<()> {
    let (folder, single) = (folder(), Named(vec![("w", param(9.0))]));
    let (path, said) = (folder.path().join("file"), "both named `w`");
    let numbers = || {
        Vec::from_iter(
            model
                .named_params()
                .iter()
                .map(|(_, one)| one.snapshot().item().unwrap()),
        )
    };
    let (mut opt, before) = (Sgd::new(&single, 0.1), numbers());
    assert_says(model.save(&path), ErrorKind::Usage, &[said]);
    assert!(listing(folder.path()).is_empty());
    single.save(&path)?;
    let outcomes = [
        model.load(&path),
        model.load_state(single.state()),
        Weights::open(&path)?.load_partial(model).map(drop),
        Checkpoint::new(&single, &opt).restore(model, &mut opt),
    ];
    for outcome in outcomes {
        assert_says(outcome, ErrorKind::Usage, &[said]);
    }
    assert!(panic_message(|| model.state()).contains(said));
    assert!(panic_message(|| Checkpoint::new(model, &opt)).contains(said));
    assert!(panic_message(|| model.lerp_from(&single, 0.5)).contains(said));
    assert_eq!(numbers(), before);
    Ok(())
}

#[test]
fn two_parameters_with_one_name_are_refused() -> Result<()> {
    let (_alone, tied) = (alone(), param(2.0));
    assert_refused(&Named(vec![("w", param(1.0)), ("w", param(2.0))]))?;
    assert_refused(&Named(vec![
        ("w", param(1.0)),
        ("v", tied.share()),
        ("w", tied),
    ]))
}

#[test]
fn an_optimizer_refuses_them_too() {
    let (_alone, model) = (alone(), Named(vec![("w", param(1.0)), ("w", param(2.0))]));
    let (mut opt, single) = (AdamW::new(&model, 0.1), Named(vec![("w", param(1.0))]));
    assert!(panic_message(|| opt.state()).contains("both named `w`"));
    let outcome = opt.load_state(AdamW::new(&single, 0.1).state());
    assert_says(outcome, ErrorKind::Usage, &["both named `w`"]);
}

#[test]
fn keys_that_print_alike_hide_no_parameter() -> Result<()> {
    #[derive(PartialEq, Eq, Hash)]
    struct Key(u8);
    impl fmt::Display for Key {
        fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("w")
        }
    }
    let _alone = alone();
    let model = HashMap::from([(Key(0), param(1.0)), (Key(1), param(2.0))]);
    assert_eq!(model.num_params(), 2);
    assert_refused(&model)
}

#[test]
fn one_parameter_may_be_reached_twice_by_one_name() -> Result<()> {
    let (_alone, tied) = (alone(), param(1.0));
    let model = Named(vec![("w", tied.share()), ("w", tied.share())]);
    model.load_state(Named(vec![("w", param(3.0))]).state())?;
    assert_eq!(model.state()["w"].item()?, 3.0);
    Ok(())
}
