use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use super::{Helpers, Team};

#[test]
fn each_task_runs_once_in_a_seat_of_its_own() {
    let mut team = Team::new(4);
    for round in 0..2000 {
        let runs: Vec<AtomicUsize> = (0..round % 11).map(|_| 0.into()).collect();
        let seats: Vec<AtomicBool> = (0..runs.len().min(4)).map(|_| false.into()).collect();
        team.each(runs.len(), &|task, worker| {
            assert!(!seats[worker.seat].swap(true, SeqCst));
            runs[task].fetch_add(1, SeqCst);
            seats[worker.seat].store(false, SeqCst);
        });
        assert!(runs.iter().all(|count| count.load(SeqCst) == 1));
    }
}

#[test]
fn a_helpers_panic_reaches_the_caller_and_the_team_goes_on() {
    let (mut team, arrived) = (Team::new(2), AtomicBool::new(false));
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        team.each(2, &|_, worker| {
            if worker.seat == 1 {
                arrived.store(true, SeqCst);
                panic!("a task failed");
            }
            while !arrived.load(SeqCst) {
                std::thread::yield_now();
            }
        })
    }));
    assert!(outcome.is_err());
    let runs = AtomicUsize::new(0);
    team.each(5, &|_, _| _ = runs.fetch_add(1, SeqCst));
    assert_eq!(runs.into_inner(), 5);
}

#[test]
fn teams_with_the_same_helpers_run_side_by_side_and_are_both_helped() {
    let helpers = Helpers::new(3);
    // Each task ends only once two threads are inside each team's kernel.
    let all_inside = std::sync::Barrier::new(4);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| Team::with(helpers.clone()).each(2, &|_, _| _ = all_inside.wait()));
        }
    });
}
