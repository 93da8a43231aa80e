//! Ranks finding each other over loopback.

use std::{
    env,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use stepscope::prelude::*;

use crate::job::{Job, Place, assert_fails, is_rank, succeed};

fn job(test: &str) -> Job {
    Job::new(&format!("rendezvous::{test}"), Place::Cpu)
}

/// Joins, or fails with the text in `REFUSED`.
fn attend(job: &Job) {
    let Ok(part) = env::var("REFUSED") else {
        let world = job.join().unwrap();
        let port: u16 = env::var("MASTER_PORT").unwrap().parse().unwrap();
        if world.rank() == 0 && cfg!(unix) {
            TcpListener::bind(("127.0.0.1", port)).expect("the port is still open");
        }
        return world.barrier().unwrap();
    };
    assert_fails(job.join(), ErrorKind::Peer, &part);
}

/// Once rank 0 listens.
fn connect(job: &Job) -> TcpStream {
    let attempts = (0..3000).map(|_| {
        thread::sleep(Duration::from_millis(10));
        TcpStream::connect(("127.0.0.1", job.port))
    });
    attempts.flatten().next().expect("rank 0 never listened")
}

#[test]
fn strangers_are_ignored_and_the_port_closes() {
    let job = job("strangers_are_ignored_and_the_port_closes");
    if is_rank() {
        return attend(&job);
    }
    let host = job.start(0, 3);
    let _silent = connect(&job);
    let mut halting = connect(&job);
    halting.write_all(b"stepscop").unwrap();
    let mut browser = connect(&job);
    browser
        .write_all(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
        .unwrap();
    assert_eq!(
        browser.read(&mut [0; 16]).unwrap_or(0),
        0,
        "a stranger got a reply"
    );
    if cfg!(target_os = "linux") {
        // Another address of this machine is free, so rank 0 listens only on the one it was given.
        TcpListener::bind(("127.0.0.2", job.port)).unwrap();
    }
    let refused = job.with("REFUSED", "its job or its number of ranks differs");
    succeed(vec![
        refused.with("TORCHELASTIC_RUN_ID", "another").start(1, 3),
        refused.start(1, 2),
    ]);
    succeed(vec![host, job.start(1, 3), job.start(2, 3)]);
}

#[test]
fn ranks_may_come_before_rank_0() {
    let job = job("ranks_may_come_before_rank_0");
    if is_rank() {
        return attend(&job);
    }
    let early = job.start(1, 2);
    thread::sleep(Duration::from_millis(300));
    succeed(vec![job.start(0, 2), early]);
}

#[test]
fn absent_ranks_are_named() {
    let job = job("absent_ranks_are_named");
    if is_rank() {
        return attend(&job);
    }
    let hasty = job.with("STEPSCOPE_TIMEOUT", "0.3");
    let alone = |rank, part| succeed(vec![hasty.with("REFUSED", part).start(rank, 3)]);
    alone(
        0,
        "2 of 3 ranks did not join within 300ms, among them [1, 2]",
    );
    alone(2, "rank 2 could not join rank 0 on \"127.0.0.1\"");
    let _taken = TcpListener::bind(("127.0.0.1", job.port)).unwrap();
    alone(0, "STEPSCOPE_PORT chooses another port");
    alone(1, "has not replied");
}

#[test]
fn slurm_starts_a_job_too() {
    let job = job("slurm_starts_a_job_too");
    if let Ok(task) = env::var("SLURM_PROCID")
        && is_rank()
    {
        let world = job.join().unwrap();
        assert_eq!((world.rank().to_string(), world.size()), (task, 2));
        return world.barrier().unwrap();
    }
    let unset = ["RANK", "WORLD_SIZE", "MASTER_ADDR"].into_iter();
    let srun = (unset.fold(job, |job, name| job.with(name, "")))
        .with("SLURM_NTASKS", "2")
        .with("SLURM_STEP_ID", "0")
        .with("SLURM_JOB_NODELIST", "127.0.0.[1-2]");
    let task = |rank: usize| srun.with("SLURM_PROCID", &rank.to_string()).start(rank, 2);
    succeed(vec![task(0), task(1)]);
}

#[test]
fn rank_0_listens_though_it_lacks_the_address_that_the_job_names() {
    let job = job("rank_0_listens_though_it_lacks_the_address_that_the_job_names");
    if is_rank() {
        return attend(&job);
    }
    // A service's address, from the range for examples; and a name that nothing can resolve.
    for address in ["192.0.2.1", "not..yet"] {
        let host = job.with("MASTER_ADDR", address).start(0, 2);
        succeed(vec![host, job.start(1, 2)]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn rank_0_holds_one_descriptor_for_each_other_rank() {
    let job = job("rank_0_holds_one_descriptor_for_each_other_rank");
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    job.run(5, |world| {
        assert_eq!(
            descriptors() - before,
            if world.rank() == 0 { 4 } else { 1 }
        );
        world.barrier()
    });
}

#[test]
fn a_long_wait_says_what_it_is_for() {
    let job = job("a_long_wait_says_what_it_is_for");
    if is_rank() {
        return attend(&job);
    }
    let patient = job.with("STEPSCOPE_TIMEOUT", "10.5");
    let said = succeed(vec![
        patient.clone().with("REFUSED", "did not join").start(0, 3),
        patient.with("REFUSED", "could not join").start(1, 3),
    ]);
    assert!(said[0].contains("still waiting: 1 of 3 ranks"), "{said:?}");
    assert!(said[1].contains("rank 1 has connected"), "{said:?}");
}
