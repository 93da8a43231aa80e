//! Training on several ranks. Each rank is a process: this binary, running the same test.

#[path = "../common/mod.rs"]
mod common;
#[macro_use]
mod job;
mod agreement;
mod averaging;
mod drift;
mod losses;
mod net;
mod norms;
mod rendezvous;
mod rules;
mod seeds;
mod sharding;

use stepscope::prelude::*;

/// Makes a test of each `fn(&World) -> Result<()>` on three CPU ranks. NCCL is slow to start, so one
/// test on two ranks runs them all on the GPU.
macro_rules! scenarios {
    ($($module:ident :: $body:ident),* $(,)?) => {
        $(
            #[test]
            fn $body() {
                job::Job::new(stringify!($body), job::Place::Cpu).run(3, $module::$body);
            }
        )*

        fn all_scenarios(world: &World) -> Result<()> {
            $(
                eprintln!("{}", stringify!($body));
                $module::$body(world)?;
            )*
            Ok(())
        }
    };
}

scenarios!(
    averaging::sgd_matches_one_rank_on_the_whole_batch,
    averaging::clipped_adamw_matches_one_rank,
    averaging::buckets_start_during_the_backward_pass,
    averaging::a_window_is_reduced_once_by_its_weights,
    averaging::ranks_may_lack_gradients,
    averaging::ranks_may_differ_in_shapes_and_reads,
    averaging::means_and_first_buffers,
    agreement::uneven_batches_are_all_used,
    agreement::a_skipped_batch_keeps_the_rate_equal,
    agreement::two_optimizers_out_of_step,
    agreement::one_rank_out_of_memory_fails_the_step_for_all,
    agreement::a_bad_index_cancels_the_update_for_all,
    agreement::a_non_finite_gradient_is_skipped_by_all,
    agreement::a_panic_fails_the_step_for_all,
    agreement::ranks_that_disagree_are_told,
    agreement::a_plan_needs_no_other_rank,
    drift::a_weight_changed_on_one_rank_is_refused,
    drift::a_parameter_assigned_in_each_step_is_compared_there,
    drift::a_model_without_its_optimizer_is_each_ranks_own,
    drift::what_once_restores_reaches_all,
    drift::an_update_leaves_the_statistics_equal,
    drift::buffers_of_every_type_arrive_exactly,
    drift::a_mean_over_different_statistics_is_refused,
    drift::a_cache_that_eval_steps_fill_is_not_refused,
    norms::the_norm_is_the_whole_batchs_whoever_asks,
    norms::ranks_without_a_batch_add_nothing_to_the_norm,
    norms::gradients_with_history_are_the_ranks_own,
    norms::a_windows_norm_follows_its_weights,
    norms::a_failure_before_the_norm_fails_the_step_for_all,
    rules::each_rule_matches_one_rank,
    rules::muon_shares_a_model_with_a_sparse_table,
    seeds::draws_agree_from_a_seed_until_a_step,
    seeds::every_rank_resumes_its_own_draws,
    sharding::each_rank_keeps_a_share,
    sharding::state_is_whole_whoever_asks,
    sharding::state_moves_between_layouts,
);

#[test]
fn every_scenario_on_two_ranks() {
    job::Job::new("every_scenario_on_two_ranks", job::Place::Cpu).run(2, all_scenarios);
}

#[test]
fn every_scenario_op_by_op() {
    let job = job::Job::new("every_scenario_op_by_op", job::Place::Cpu);
    job.with("STEPSCOPE_EAGER", "1").run(2, |world| {
        averaging::sgd_matches_one_rank_on_the_whole_batch(world)?;
        drift::an_update_leaves_the_statistics_equal(world)?;
        norms::the_norm_is_the_whole_batchs_whoever_asks(world)?;
        agreement::uneven_batches_are_all_used(world)
    });
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn every_scenario_on_a_gpu() {
    job::Job::new("every_scenario_on_a_gpu", job::Place::Gpu).run(2, all_scenarios);
}

#[test]
fn one_launched_rank_is_a_job_too() {
    let job = job::Job::new("one_launched_rank_is_a_job_too", job::Place::Cpu);
    job.run(1, averaging::sgd_matches_one_rank_on_the_whole_batch);
}

#[test]
fn without_a_launcher_there_is_one_rank() -> Result<()> {
    let world = World::join_on(&Device::cpu())?;
    assert_eq!((world.rank(), world.size()), (0, 1));
    averaging::sgd_matches_one_rank_on_the_whole_batch(&world)?;
    let refused = world.once(|| Err(std::io::Error::other("no room").into()));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Io);
    world.barrier()
}
