//! Ranks that die, stall or leave.

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use stepscope::prelude::*;

use crate::{
    common::weights,
    job::{Job, Place, assert_fails, is_rank, shared_file, succeed},
    net::{self, Net, ROWS, assert_matches, own_rows},
};

jobs!(
    a_killed_rank_ends_the_job_which_then_resumes,
    a_rank_that_stalls_between_steps_times_out,
    a_rank_that_stalls_in_a_collective_times_out,
);

fn ranks(job: &Job) -> usize {
    if job.place == Place::Cpu { 3 } else { 2 }
}

fn a_killed_rank_ends_the_job_which_then_resumes(job: Job) {
    let path = shared_file(&format!("{}.checkpoint", job.place == Place::Cpu));
    let train_until_killed = |world: &World| -> Result<()> {
        let (net, mut opt) = net::replicated(world, true)?;
        net.train(&mut opt, 0..5, own_rows(world))?;
        world.once(|| Checkpoint::new(&net, &opt).with("step", 5).save(&path))?;
        println!("saved");
        let outcome = net.train(&mut opt, 5..usize::MAX, own_rows(world));
        println!("{outcome:?}");
        let victim = format!("rank {} has died", world.size() - 1);
        assert_fails(outcome, ErrorKind::Peer, &victim);
        assert_fails(world.barrier(), ErrorKind::Peer, &victim);
        Ok(())
    };
    let resume = |world: &World| {
        let (alone, mut opt) = net::reference(world)?;
        alone.train(&mut opt, 0..10, 0..ROWS)?;
        let (net, mut opt) = net::replicated(world, true)?;
        let saved = Checkpoint::load(&path)?;
        saved.restore(&net, &mut opt)?;
        net.train(&mut opt, saved.get("step")?..10, own_rows(world))?;
        assert_matches(world, &net, &alone).map(drop)
    };
    if is_rank() && env::var_os("RESUMES").is_none() {
        return train_until_killed(&job.join().unwrap()).unwrap();
    } else if !is_rank() {
        let mut survivors = job.start_all(ranks(&job));
        let victim = survivors.pop().unwrap();
        victim.await_output("saved");
        drop(victim);
        let killed = Instant::now();
        succeed(survivors);
        println!(
            "the others had exited {:?} after the kill",
            killed.elapsed()
        );
    }
    job.with("RESUMES", "1").run(2, resume);
    if !is_rank() {
        fs::remove_file(path).unwrap();
    }
}

/// One rank calls `stall` in place of its third step, and the others must give up in time.
fn outlast(job: Job, stalled: usize, stall: fn(&Net, &mut Sgd) -> Result<()>) {
    let train = |world: &World| -> Result<()> {
        let (net, mut opt) = net::replicated(world, false)?;
        net.train(&mut opt, 0..2, own_rows(world))?;
        let before = weights(&net);
        world.barrier()?;
        if world.rank() == stalled {
            return stall(&net, &mut opt);
        }
        world.set_timeout(Duration::from_secs(1));
        let start = Instant::now();
        let outcome = net.train(&mut opt, 2..3, own_rows(world));
        let outcome = outcome.and_then(|()| world.device().synchronize());
        println!("after {:?}: {outcome:?}", start.elapsed());
        let blame = format!("waited 1s for the others, of which [{stalled}] stalled");
        assert_fails(outcome, ErrorKind::Peer, &blame);
        assert_eq!(weights(&net), before);
        // The device is still of use.
        net.train(&mut net::sgd(&net), 0..1, 0..ROWS)?;
        assert_ne!(weights(&net), before);
        Ok(())
    };
    if is_rank() {
        return train(&job.join().unwrap()).unwrap();
    }
    let mut survivors = job.start_all(ranks(&job));
    let _stalled = survivors.remove(stalled);
    succeed(survivors);
}

fn sleep_for_ever() -> ! {
    loop {
        thread::park();
    }
}

fn a_rank_that_stalls_between_steps_times_out(job: Job) {
    outlast(job, 0, |_, _| sleep_for_ever());
}

/// The others have then queued their collectives, with the update behind them.
fn a_rank_that_stalls_in_a_collective_times_out(job: Job) {
    struct Trap;
    impl log::Log for Trap {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            if record.args().to_string().starts_with("starting Mean") {
                sleep_for_ever();
            }
        }

        fn flush(&self) {}
    }
    outlast(job, 1, |net, opt| {
        log::set_logger(&Trap).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        net.train(opt, 2..3, 0..2)
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    let job = Job::new("losses::a_rank_that_leaves_early_is_named", Place::Cpu);
    job.run(3, |world| {
        let (net, mut opt) = net::replicated(world, false)?;
        net.train(&mut opt, 0..2, own_rows(world))?;
        if world.rank() != 1 {
            let outcome = net.train(&mut opt, 2..3, own_rows(world));
            assert_fails(outcome, ErrorKind::Peer, "rank 1 has left the job");
        }
        Ok(())
    });
}

#[test]
fn a_rank_may_go_on_alone_after_the_others_finish() {
    let job = Job::new(
        "losses::a_rank_may_go_on_alone_after_the_others_finish",
        Place::Cpu,
    );
    job.run(3, |world| {
        world.barrier()?;
        if world.rank() == 0 {
            thread::sleep(Duration::from_millis(700));
            let (alone, mut opt) = net::reference(world)?;
            alone.train(&mut opt, 0..2, 0..ROWS)?;
        }
        Ok(())
    });
}

#[test]
fn an_optimizer_that_others_need_must_not_be_dropped() {
    let job = Job::new(
        "losses::an_optimizer_that_others_need_must_not_be_dropped",
        Place::Cpu,
    );
    job.run(2, |world| {
        let (net, mut opt) = net::replicated(world, false)?;
        let outcome = net.train(&mut opt, 0..1 + world.rank(), own_rows(world));
        drop(opt);
        assert_fails(
            outcome.and(world.barrier()),
            ErrorKind::Peer,
            "rank 0 has dropped that",
        );
        Ok(())
    });
}
