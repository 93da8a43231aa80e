//! Starting the ranks of a test, as a launcher would.

use std::{
    env, fs,
    net::TcpListener,
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use stepscope::prelude::*;

/// A rank that runs longer than this has hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// Makes two tests of each `fn name(Job)`: on the CPU, and on the GPU if asked for.
macro_rules! jobs {
    ($($body:ident),* $(,)?) => { $(
        mod $body {
            use $crate::job::{Job, Place};

            fn name(test: &str) -> String {
                format!("{}::{test}", module_path!().split_once("::").unwrap().1)
            }

            #[test]
            fn cpu() {
                super::$body(Job::new(&name("cpu"), Place::Cpu));
            }

            #[test]
            #[ignore = "needs a GPU and NCCL"]
            fn gpu() {
                super::$body(Job::new(&name("gpu"), Place::Gpu));
            }
        }
    )* };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Cpu,
    Gpu,
}

#[derive(Clone)]
pub struct Job {
    test: String,
    pub place: Place,
    pub port: u16,
    variables: Vec<(&'static str, String)>,
}

/// A running rank. Dropping it kills it.
pub struct Rank {
    process: Child,
    log: PathBuf,
}

/// Whether a launcher, ours or a real one, has started this process.
pub fn is_rank() -> bool {
    env::var_os("RANK").is_some()
}

/// A path that the ranks of a test and their parent agree on.
pub fn shared_file(name: &str) -> PathBuf {
    let parent = env::var("TEST_PARENT").unwrap_or(std::process::id().to_string());
    env::temp_dir().join(format!("stepscope-ranks-{parent}-{name}"))
}

impl Job {
    pub fn new(test: &str, place: Place) -> Job {
        let free = TcpListener::bind("127.0.0.1:0").unwrap();
        Job {
            test: test.to_owned(),
            place,
            port: free.local_addr().unwrap().port(),
            variables: Vec::new(),
        }
    }

    pub fn with(&self, name: &'static str, value: &str) -> Job {
        let mut job = self.clone();
        job.variables.push((name, value.to_owned()));
        job
    }

    pub fn join(&self) -> Result<World> {
        World::join_on(&match self.place {
            Place::Cpu => Device::cpu(),
            Place::Gpu => Device::cuda(0)?,
        })
    }

    pub fn start(&self, rank: usize, size: usize) -> Rank {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let log = shared_file(&format!("{}.log", STARTED.fetch_add(1, Ordering::Relaxed)));
        let output = fs::File::create(&log).unwrap();
        let process = Command::new(env::current_exe().unwrap())
            .args([&self.test, "--exact", "--include-ignored", "--nocapture"])
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", size.to_string())
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", self.port.to_string())
            .env("STEPSCOPE_JOB", &self.test)
            .env("STEPSCOPE_TIMEOUT", "60")
            .env("STEPSCOPE_BUCKET_BYTES", "400")
            .env("RAYON_NUM_THREADS", "1")
            .env("TEST_PARENT", std::process::id().to_string())
            // NCCL lets ranks share a GPU if it takes them for machines of their own.
            .env("NCCL_HOSTID", format!("rank{rank}"))
            .env("NCCL_SOCKET_IFNAME", "lo")
            .envs(self.variables.iter().cloned())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn()
            .unwrap();
        Rank { process, log }
    }

    pub fn start_all(&self, size: usize) -> Vec<Rank> {
        (0..size).map(|rank| self.start(rank, size)).collect()
    }

    /// Runs `body` on each of `size` ranks, all of which must succeed.
    pub fn run(&self, size: usize, body: impl FnOnce(&World) -> Result<()>) {
        if is_rank() {
            return body(&self.join().unwrap()).unwrap();
        }
        succeed(self.start_all(size));
    }
}

impl Rank {
    pub fn output(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits until the rank has printed `text`.
    pub fn await_output(&self, text: &str) {
        let start = Instant::now();
        while !self.output().contains(text) {
            assert!(
                start.elapsed() < PATIENCE,
                "no {text:?} in:\n{}",
                self.output()
            );
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn wait(&mut self) -> ExitStatus {
        let start = Instant::now();
        loop {
            if let Some(status) = self.process.try_wait().unwrap() {
                return status;
            }
            assert!(
                start.elapsed() < PATIENCE,
                "a rank hangs:\n{}",
                self.output()
            );
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        let _ = fs::remove_file(&self.log);
    }
}

/// Waits for ranks that must all pass their test, and gives what they printed.
pub fn succeed(mut ranks: Vec<Rank>) -> Vec<String> {
    let statuses = Vec::from_iter(ranks.iter_mut().map(Rank::wait));
    let outputs = Vec::from_iter(ranks.iter().map(Rank::output));
    let passed = |output: &String| output.contains("1 passed");
    println!("{}", outputs.join("\n---- the next rank ----\n"));
    assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    assert!(outputs.iter().all(passed), "a rank ran no test");
    outputs
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, part: &str) {
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(part),
        "{error:?}"
    );
}
