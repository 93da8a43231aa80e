//! Programs that have followed an error's advice do what their author meant.

use stepscope::prelude::*;
use stepscope_ui_tests::fixed::*;

type Fit<T> = fn(&Param, &mut Sgd, &[Tensor]) -> Result<T>;

/// The weight that `fit` leaves, from 1, at a rate of 1/4 on the batches 1 and 2; and its result.
fn fitted<T>(fit: Fit<T>) -> (f32, T) {
    let w = Param::new(Tensor::ones([1]));
    let data = [1.0, 2.0].map(|x| Tensor::full([1], x));
    let result = fit(&w, &mut Sgd::new(&w, 0.25), &data).unwrap();
    (w.snapshot().item().unwrap(), result)
}

macro_rules! assert_weights {
    ($($expected:expr => $($twin:ident),*;)*) => {
        $($(assert_eq!(fitted($twin::fit).0, $expected, stringify!($twin));)*)*
    };
}

#[test]
fn every_term_of_the_loss_is_learned_from() {
    assert_weights! {
        // The gradients are 1 and 2.
        0.25 => sum_then_backward, inner_sum_then_backward, episode_kept_outside,
            episode_unmarked_and_outside, closure_takes_var, closure_returns_var,
            closure_without_types, compared_with_number, compared_on_the_right, mask_as_condition,
            zero_grad, backward_on_number, step_without_gradients, missing_attribute;
        // Their mean.
        0.625 => sum_then_backward_in_loop, update_after_loop;
        // 1 + 2w at 1, then 2 + 2w at 1/4.
        -0.375 => sum_in_later_step, sum_in_map, sum_in_match, sum_in_vec, sum_from_closure,
            sum_as_argument, sum_given_to_helper;
        // Twice 1 and twice 2.
        -0.5 => sum_of_changed_constant;
        // 1 + w at 1, then 2 + w at 1/2.
        -0.125 => sum_copied_from_field;
        // 2w at 1, then 4(2w - 1/2) at 1/2.
        0.0 => sum_in_next_pass;
        // Only the last product counts.
        0.5 => detach_in_time_loop;
    }
}

#[test]
fn a_critic_learns_and_its_generator_does_not() -> Result<()> {
    let (generator, critic) = (Param::new(Tensor::ones([1])), nn::Linear::new(1, 1));
    critic.weight.set(Tensor::ones([1, 1]));
    let mut opt = Sgd::new(&(&generator, &critic), 0.25);
    detach_for_stop_grad::fit(&generator, &critic, &mut opt, &Tensor::ones([1, 1]))?;
    assert_eq!(generator.snapshot().item()?, 1.0);
    assert_eq!(critic.weight.snapshot().item()?, 0.75);

    let model = nn::Linear::new(1, 1).without_bias();
    model.weight.set(Tensor::zeros([1, 1]));
    tensor_into_layer::fit(&model, &mut Sgd::new(&model, 0.25), &[Tensor::ones([1, 1])])?;
    assert_eq!(model.weight.snapshot().item()?, 0.25);
    Ok(())
}

#[test]
fn validation_has_no_dropout() -> Result<()> {
    assert_eq!(fitted(unmarked_beside_mark::fit), (0.25, 3.0));
    assert_eq!(fitted(unmarked_after_mark::fit), (0.25, 1.0));
    assert_eq!(fitted(validation_in_train_loop::fit), (0.25, 3.0));
    assert_eq!(fitted(validation_before_update::fit), (0.25, 3.0));
    assert_eq!(fitted(validation_after_helper::fit), (0.25, 3.0));
    assert_eq!(fitted(validation_then_plateau::fit), (0.25, 1.0));
    let data = [Tensor::ones([256])];
    for dropped in [
        mark_drops_condition::dropped,
        ambiguous_with_condition::dropped,
    ] {
        assert_eq!(dropped(&data, false), 0);
        assert!(dropped(&data, true) > 0);
    }
    for predict in [model_eval::predict, model_eval_in_caller::predict] {
        assert_eq!(predict(&nn::Dropout::new(0.5), &data[0]).min().item()?, 1.0);
    }
    Ok(())
}

#[test]
fn evaluations_give_their_values() -> Result<()> {
    let data = [1.0, 2.0].map(|x| Tensor::full([1], x));
    assert_eq!(eval_sum_differentiated::slope(&data[1])?, 5.0);
    assert_eq!(requires_grad::slope(&data[1])?, 4.0);
    assert_eq!(carried_generic_state::last(&data).item()?, 3.0);
    let joined = predictions_joined::predict(&Param::new(Tensor::scalar(3.0)), &data);
    assert_eq!(joined.to_vec::<f32>()?, [3.0, 6.0]);
    let all = Tensor::from_vec(vec![1.0_f32, 2.0, 3.0, 4.0], [4]);
    assert_eq!(whole_data_set::score(&all)?, 5.0);
    assert_eq!(whole_data_set_summed::score(&all)?, 5.0);

    let (lstm, sequence) = (nn::Lstm::new(1, 1), all.reshape([4, 1, 1]));
    let whole = carried_lstm_state::last(&lstm, std::slice::from_ref(&sequence));
    let in_halves = carried_lstm_state::last(&lstm, &sequence.split(2, 0));
    assert!((whole - in_halves).abs().item()? < 1e-6);
    Ok(())
}
