//! `Module` and its derive.

use stepscope::prelude::*;

use crate::common::*;

on_both_devices!(
    buffers_are_saved_and_moved_but_never_trained,
    a_state_that_does_not_fit_changes_nothing,
    a_deep_copy_is_independent_and_stays_tied,
    a_failed_lerp_changes_nothing_and_is_reported,
    trait_objects_and_slices_are_modules_too,
);

#[derive(Module)]
struct Model {
    table: nn::Embedding,
    blocks: Vec<(nn::Linear, Option<Param>)>,
    head: nn::Linear,
    seen: Buffer,
    width: usize,
    name: &'static str,
    #[module(skip)]
    mask: Tensor,
}

fn model(device: &Device) -> Result<Model> {
    let table = nn::Embedding::new(3, 2);
    let gain = Param::new(Tensor::randn([2]));
    let model = Model {
        blocks: vec![
            (nn::Linear::new(2, 2).without_bias(), None),
            (nn::Linear::new(2, 2), Some(gain)),
        ],
        head: nn::Linear::from_params(table.weight.share(), None),
        table,
        seen: Buffer::new(Tensor::rand([])),
        width: 2,
        name: "tied",
        mask: Tensor::ones([2]),
    };
    model.to(device)?;
    Ok(model)
}

fn names(module: &(impl Module + ?Sized)) -> Vec<String> {
    module
        .named_params()
        .into_iter()
        .map(|(name, _)| name)
        .collect()
}

#[test]
fn each_parameter_is_named_once() -> Result<()> {
    let _alone = alone();
    let model = model(&Device::cpu())?;
    let expected = [
        "table.weight",
        "blocks.0.0.weight",
        "blocks.1.0.weight",
        "blocks.1.0.bias",
        "blocks.1.1",
    ];
    assert_eq!(names(&model), expected);
    assert_eq!(names(&Some(&&model)), expected);
    assert_eq!(model.state().len(), expected.len() + 1);
    assert_eq!(names(&[&model.head, &model.head]), ["0.weight"]);
    assert_eq!(names(&(&model.seen, vec![&model.table.weight])), ["1.0"]);
    assert_eq!(names(&model.head.weight), ["param"]);
    Ok(())
}

#[derive(Module)]
enum Either<A, const N: usize> {
    One(A),
    Many { parts: [A; N] },
    Neither,
}

#[derive(Module)]
struct Borrowing<'a, M: Module>(&'a M, #[module(skip)] fn(f32) -> f32);

#[test]
fn enums_and_generic_types_derive() {
    let _alone = alone();
    let param = || Param::new(Tensor::scalar(1.0));
    let all = [
        Either::One(param()),
        Either::Many {
            parts: [param(), param()],
        },
        Either::Neither,
    ];
    assert_eq!(names(&all.deep_copy()), ["0.0", "1.parts.0", "1.parts.1"]);
    assert_eq!(Borrowing(&all, f32::abs).num_params(), 3);
}

#[train_step]
fn descend(model: &Model, opt: &mut impl Optimizer) -> Result<()> {
    let logits = model
        .head
        .forward(&(model.table.forward(&step.arange(3)) * &model.mask));
    opt.step((logits * &model.seen).sum().backward())
}

fn buffers_are_saved_and_moved_but_never_trained(device: &Device) -> Result<()> {
    let (first, second) = (model(device)?, model(device)?);
    let seen = first.seen.snapshot().item()?;
    descend(&first, &mut AdamW::new(&first, 0.1))?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    first.save(&path)?;
    second.load(path.to_str().unwrap())?;
    assert_eq!(weights(&second), weights(&first));
    assert_eq!(
        (second.seen.snapshot().item()?, second.seen.device()),
        (seen, device.clone())
    );
    Ok(())
}

fn a_state_that_does_not_fit_changes_nothing(device: &Device) -> Result<()> {
    let (first, mut state) = (model(device)?, model(device)?.state());
    let before = weights(&first);
    state.remove("seen");
    state.insert("extra", Tensor::scalar(0.0));
    state.insert("blocks.1.1", Tensor::zeros([3]));
    let error = first.load_state(state).unwrap_err();
    assert!(
        ["seen", "extra", "blocks.1.1"]
            .iter()
            .all(|name| error.to_string().contains(name)),
        "{error}"
    );
    assert_eq!(
        (error.kind(), weights(&first)),
        (ErrorKind::BadData, before)
    );
    Ok(())
}

fn a_deep_copy_is_independent_and_stays_tied(device: &Device) -> Result<()> {
    let first = model(device)?;
    let (copy, before) = (first.deep_copy(), weights(&first));
    descend(&copy, &mut Sgd::new(&copy, 0.5))?;
    assert_eq!(
        (weights(&first), copy.width, copy.name),
        (before.clone(), 2, "tied")
    );
    assert_eq!(weights(&copy.head), weights(&copy.table));
    assert_ne!(weights(&copy), before);

    first.lerp_from(&copy, 0.25);
    let between = before
        .iter()
        .zip(weights(&copy))
        .map(|(own, other)| 0.75 * own + 0.25 * other);
    assert_close(&weights(&first), &Vec::from_iter(between), 1e-6);
    Ok(())
}

fn trait_objects_and_slices_are_modules_too(device: &Device) -> Result<()> {
    let parts: Vec<Box<dyn Module>> =
        vec![Box::new(model(device)?), Box::new(nn::Linear::new(1, 1))];
    let (object, slice): (&dyn Module, &[_]) = (&*parts[0], &parts[1..]);
    object.to(device)?;
    parts[0].load_state(object.state())?;
    Module::load_state(&slice, slice.state())?;
    assert_eq!(names(slice), ["0.weight", "0.bias"]);
    assert_eq!(Sgd::new(object, 0.5).lr(), AdamW::new(slice, 0.5_f32).lr());
    Ok(())
}

fn a_failed_lerp_changes_nothing_and_is_reported(device: &Device) -> Result<()> {
    let param = |value| Tensor::full([1 << 24], value).to(device).map(Param::new);
    let (teacher, student) = (param(1)?, param(3)?);
    // While this is held, the teacher cannot change in place.
    let _before = teacher.snapshot();
    device.empty_cache();
    // A limit would not do, as a GPU then makes room by moving weights to the host.
    device.refuse_memory_after(Some(0))?;
    teacher.lerp_from(&student, 0.5);
    device.refuse_memory_after(None)?;
    assert_eq!(
        device.synchronize().unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    assert_eq!(teacher.snapshot().select(0, -1).item()?, 1.0);
    Ok(())
}
