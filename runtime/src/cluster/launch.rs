//! What `torchrun` or SLURM says in the environment.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
    time::Duration,
};

use crate::error::{Error, ErrorKind, Result};

const MAX_RANKS: usize = 1 << 16;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// SLURM numbers its batch and interactive steps, which are one shell each, from here up.
const SHELL_STEPS: u64 = 0xffff_fff0;

/// This process's place in its job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launch {
    pub rank: usize,
    pub size: usize,
    /// Its number among the ranks of its machine.
    pub local_rank: Option<usize>,
    /// Where rank 0 listens.
    pub host: String,
    pub port: u16,
    /// Tells this job's connections from another's.
    pub job: u64,
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

const PROCESS: Environment = Environment(&|name| std::env::var(name).ok());

/// The value of an environment variable that must be `expected`, if it is set.
pub(crate) fn setting<T: FromStr>(name: &str, expected: &str) -> Result<Option<T>> {
    PROCESS.parsed(name, expected)
}

/// This process's rank, if a launcher started it with others, whether or not it ever joins them.
pub(crate) fn rank_among_several() -> Option<usize> {
    let (rank, size) = PROCESS.rank_and_size().ok()??;
    (size > 1).then_some(rank)
}

/// This rank's share of the cores that it may run on.
pub(crate) fn share_of(cores: usize) -> usize {
    PROCESS.share_of(cores)
}

fn misuse(message: String) -> Error {
    Error::new(ErrorKind::Usage, message)
}

fn missing(name: &str) -> Error {
    misuse(format!(
        "{name} is not set, though other variables say that this is one rank of a job. Start the \
         program with `torchrun --no-python` or `srun`, or set RANK, WORLD_SIZE, MASTER_ADDR and \
         MASTER_PORT"
    ))
}

impl Environment<'_> {
    fn text(self, name: &str) -> Option<String> {
        let value = self.0(name)?.trim().to_owned();
        (!value.is_empty()).then_some(value)
    }

    fn parsed<T: FromStr>(self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.parse()
                .map_err(|_| misuse(format!("{name} must be {expected}, not {text:?}")))
        };
        self.text(name).map(parse).transpose()
    }

    fn number<T: FromStr>(self, name: &str) -> Result<Option<T>> {
        self.parsed(name, "a whole number")
    }

    /// Whether SLURM started this as a task. It gives a job's script the first task's variables too.
    fn is_slurm_task(self) -> bool {
        let step = self.text("SLURM_STEP_ID").map(|step| step.parse::<u64>());
        self.text("SLURM_PROCID").is_some()
            && !self.is_under_slurm_terminal()
            && match step {
                Some(step) => step.is_ok_and(|step| step < SHELL_STEPS),
                None => self.text("ENVIRONMENT").as_deref() != Some("BATCH"),
            }
    }

    /// Whether this was typed at the shell of `srun --pty`, whose other tasks run nothing.
    fn is_under_slurm_terminal(self) -> bool {
        let is_first = self.text("SLURM_PROCID").as_deref() == Some("0");
        // An `srun` typed there passes the variable on, but gives its tasks a pipe to read.
        let is_fresh_task = self.text("SLURM_TASK_PID").is_some_and(|task| {
            let input = std::fs::read_link(format!("/proc/{task}/fd/0"));
            task == std::process::id().to_string()
                || input.is_ok_and(|input| input.to_string_lossy().starts_with("pipe:"))
        });
        is_first && self.text("SLURM_PTY_PORT").is_some() && !is_fresh_task
    }

    /// Whether the launcher says that all ranks share this machine.
    fn is_one_machine(self, size: usize) -> Result<bool> {
        Ok(match self.text("RANK") {
            Some(_) => self.number("LOCAL_WORLD_SIZE")? == Some(size),
            None => {
                self.number("SLURM_STEP_NUM_NODES")?
                    .or(self.number("SLURM_NNODES")?)
                    == Some(1)
            }
        })
    }

    fn share_of(self, cores: usize) -> usize {
        // A list of tasks on each node reads `4(x2),3`. Its first is the largest.
        let count = |name| {
            let first = self.text(name)?.split([',', '(']).next()?.parse().ok();
            first.filter(|count: &usize| *count > 0)
        };
        let of_node = || Some(count("SLURM_CPUS_ON_NODE")? / count("SLURM_STEP_TASKS_PER_NODE")?);
        let granted =
            count("SLURM_CPUS_PER_TASK").or_else(|| of_node().filter(|_| self.is_slurm_task()));
        granted.map_or(cores, |granted| granted.min(cores)) / count("LOCAL_WORLD_SIZE").unwrap_or(1)
    }

    fn rank_and_size(self) -> Result<Option<(usize, usize)>> {
        match (self.number("RANK")?, self.number("WORLD_SIZE")?) {
            (Some(rank), Some(size)) => Ok(Some((rank, size))),
            _ if self.is_slurm_task() => {
                let tasks = self.number("SLURM_STEP_NUM_TASKS")?;
                let size = tasks.or(self.number("SLURM_NTASKS")?);
                let size = size.ok_or_else(|| missing("SLURM_NTASKS"))?;
                Ok(self.number("SLURM_PROCID")?.zip(Some(size)))
            }
            (Some(1..), None) => Err(missing("WORLD_SIZE")),
            (None, Some(2..)) => Err(missing("RANK")),
            _ => Ok(None),
        }
    }

    fn host(self) -> Option<String> {
        let lists = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"];
        let nodes = || lists.iter().find_map(|name| self.text(name));
        let given = self.text("MASTER_ADDR");
        let given = given.map(|host| host.trim_matches(['[', ']']).to_owned());
        given.or_else(|| nodes().map(|list| first_host(&list)))
    }

    fn port(self) -> Result<Option<u16>> {
        let port = |name| {
            let port = self.parsed::<std::num::NonZeroU16>(name, "a port from 1 to 65535")?;
            Ok::<_, Error>(port.map(u16::from))
        };
        if let Some(chosen) = port("STEPSCOPE_PORT")? {
            return Ok(Some(chosen));
        }
        let is_taken = self.text("TORCHELASTIC_USE_AGENT_STORE");
        let is_taken = is_taken.is_some_and(|value| value.eq_ignore_ascii_case("true"));
        // Derived ports lie below those that the system hands to outgoing connections.
        Ok(match port("MASTER_PORT")? {
            Some(taken @ 10_000..20_000) if is_taken => Some(taken + 10_000),
            Some(taken) if is_taken => Some(10_000 + taken % 10_000),
            Some(free) => Some(free),
            None if self.is_slurm_task() => {
                let job = self.number::<u64>("SLURM_JOB_ID")?.unwrap_or(0) % 10_000;
                let step = self.number::<u64>("SLURM_STEP_ID")?.unwrap_or(0) % 10_000;
                Some(10_000 + ((job + 997 * step) % 10_000) as u16)
            }
            None => None,
        })
    }

    fn timeout(self) -> Result<Duration> {
        const EXPECTED: &str = "a number of seconds above zero";
        let Some(seconds) = self.parsed::<f64>("STEPSCOPE_TIMEOUT", EXPECTED)? else {
            return Ok(DEFAULT_TIMEOUT);
        };
        let timeout = Duration::try_from_secs_f64(seconds).ok();
        timeout.filter(|timeout| !timeout.is_zero()).ok_or_else(|| {
            misuse(format!(
                "STEPSCOPE_TIMEOUT must be {EXPECTED}, not {seconds}"
            ))
        })
    }

    fn launch(self) -> Result<Option<Launch>> {
        let Some((rank, size)) = self.rank_and_size()? else {
            return Ok(None);
        };
        if rank >= size || size > MAX_RANKS {
            return Err(misuse(format!(
                "the environment says that this is rank {rank} of {size}, but ranks count from 0, \
                 and a job has from 1 to {MAX_RANKS}"
            )));
        }
        // One rank has nobody to meet.
        let host = match self.host() {
            Some(host) if !is_loopback(&host) && self.is_one_machine(size)? => {
                Some(Ipv4Addr::LOCALHOST.to_string())
            }
            host => host.or((size == 1).then(String::new)),
        };
        let port = self.port()?.or((size == 1).then_some(0));
        // Each machine's `torchrun` may be a SLURM step of its own, so one launcher names the job.
        let job = match self.text("TORCHELASTIC_RUN_ID") {
            Some(run) => [Some(run), None],
            None if self.text("RANK").is_some() => [None, None],
            None => ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| self.text(name)),
        };
        let names = (job, self.text("STEPSCOPE_JOB"));
        Ok(Some(Launch {
            rank,
            size,
            local_rank: self.number("LOCAL_RANK")?.or(self.number("SLURM_LOCALID")?),
            host: host.ok_or_else(|| missing("MASTER_ADDR"))?,
            port: port.ok_or_else(|| missing("MASTER_PORT"))?,
            job: BuildHasherDefault::<DefaultHasher>::default().hash_one(names),
            timeout: self.timeout()?,
        }))
    }
}

impl Launch {
    /// `None` if no launcher started this process.
    pub fn of_process() -> Result<Option<Launch>> {
        PROCESS.launch()
    }
}

/// Whether `host` means loopback on every machine, and not only by this one's `/etc/hosts`.
pub(super) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// The first name of a SLURM host list, such as `rack[2-3]-gpu[07,09],login1`.
fn first_host(list: &str) -> String {
    let (mut host, mut in_range, mut past_first) = (String::new(), false, false);
    for character in list.chars() {
        match character {
            '[' | ']' => (in_range, past_first) = (character == '[', false),
            ',' | '-' if in_range => past_first = true,
            ',' => break,
            _ if past_first => {}
            _ => host.push(character),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From `NAME=value` pairs, of which the last wins.
    fn within<T>(variables: &str, ask: fn(Environment) -> T) -> T {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        let find = |name: &str| Some(pairs.clone().rfind(|pair| pair.0 == name)?.1.to_owned());
        ask(Environment(&find))
    }

    fn launch(variables: &str) -> Result<Option<Launch>> {
        within(variables, |environment| environment.launch())
    }

    const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500";
    const SRUN: &str = "ENVIRONMENT=BATCH SLURM_JOB_ID=71234 SLURM_STEP_ID=0 SLURM_PROCID=9 \
                        SLURM_NTASKS=16 SLURM_LOCALID=1 SLURM_JOB_NODELIST=gpu[007-008]";

    fn place(variables: &str) -> String {
        let launch = launch(variables).unwrap().unwrap();
        let (rank, size, local) = (launch.rank, launch.size, launch.local_rank.unwrap());
        format!("{rank}/{size} {local} {}:{}", launch.host, launch.port)
    }

    #[test]
    fn reads_each_launcher() {
        let agent = format!("{TORCHRUN} TORCHELASTIC_USE_AGENT_STORE=True");
        let step = "SLURM_STEP_NUM_TASKS=10 SLURM_STEP_NODELIST=a,b";
        for (variables, expected) in [
            (TORCHRUN.to_owned(), "5/8 1 head:29500"),
            (format!("{TORCHRUN} MASTER_ADDR=[::1]"), "5/8 1 ::1:29500"),
            (format!("{agent} MASTER_PORT=12345"), "5/8 1 head:22345"),
            (format!("{agent} STEPSCOPE_PORT=7000"), "5/8 1 head:7000"),
            (format!("{SRUN} {agent}"), "5/8 1 head:19500"),
            (SRUN.to_owned(), "9/16 1 gpu007:11234"),
            (format!("{TORCHRUN} LOCAL_WORLD_SIZE=4"), "5/8 1 head:29500"),
            (
                format!("{TORCHRUN} LOCAL_WORLD_SIZE=8"),
                "5/8 1 127.0.0.1:29500",
            ),
            (
                format!("{SRUN} SLURM_STEP_NUM_NODES=1"),
                "9/16 1 127.0.0.1:11234",
            ),
            (format!("{SRUN} {step}"), "9/10 1 a:11234"),
            (
                format!("{SRUN} WORLD_SIZE=16 MASTER_ADDR=b MASTER_PORT=80"),
                "9/16 1 b:80",
            ),
        ] {
            assert_eq!(place(&variables), expected, "{variables}");
        }
    }

    #[test]
    fn the_ranks_of_a_machine_share_its_cores() {
        let node = "SLURM_CPUS_ON_NODE=16 SLURM_STEP_TASKS_PER_NODE=8(x2)";
        for (variables, expected) in [
            ("", 16),
            ("LOCAL_WORLD_SIZE=4", 4),
            ("SLURM_CPUS_PER_TASK=8 LOCAL_WORLD_SIZE=4", 2),
            (&format!("{SRUN} {node}"), 2),
            (
                &format!("{SRUN} {node} SLURM_PROCID=0 SLURM_PTY_PORT=1"),
                16,
            ),
        ] {
            let share = within(variables, |environment| environment.share_of(16));
            assert_eq!(share, expected, "{variables}");
        }
    }

    #[test]
    fn a_shell_is_alone_even_inside_an_allocation() {
        let script = format!("{SRUN} SLURM_PROCID=0 SLURM_STEP_ID=");
        let interactive = format!("{SRUN} SLURM_PROCID=0 SLURM_STEP_ID=4294967290");
        for variables in ["", "RANK=0", "WORLD_SIZE=1", &script, &interactive] {
            assert_eq!(launch(variables).unwrap(), None, "{variables}");
        }
    }

    #[test]
    fn a_command_typed_under_srun_pty_is_alone() {
        let terminal = format!("{SRUN} SLURM_PROCID=0 SLURM_PTY_PORT=40001");
        assert_eq!(launch(&terminal).unwrap(), None);
        let task = format!("{terminal} SLURM_TASK_PID={}", std::process::id());
        assert_eq!(place(&task), "0/16 1 gpu007:11234");
    }

    #[test]
    fn jobs_differ_by_their_launchers_names() {
        let job = |variables: String| launch(&variables).unwrap().unwrap().job;
        let run = |id, step| {
            job(format!(
                "{TORCHRUN} TORCHELASTIC_RUN_ID={id} SLURM_STEP_ID={step}"
            ))
        };
        assert_eq!(run("a", 0), run("a", 1));
        assert_ne!(run("a", 0), run("b", 0));
        assert_ne!(job(SRUN.into()), job(format!("{SRUN} SLURM_STEP_ID=1")));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (change, part) in [
            ("RANK=8", "rank 8 of 8"),
            ("RANK=-1", "RANK must be a whole number"),
            ("RANK=", "RANK is not set"),
            ("WORLD_SIZE=", "WORLD_SIZE is not set"),
            ("WORLD_SIZE=1000000", "from 1 to 65536"),
            ("MASTER_ADDR=", "MASTER_ADDR is not set"),
            ("MASTER_PORT=0", "MASTER_PORT must be a port"),
            ("STEPSCOPE_TIMEOUT=10s", "STEPSCOPE_TIMEOUT must be"),
            ("STEPSCOPE_TIMEOUT=NaN", "STEPSCOPE_TIMEOUT must be"),
            ("STEPSCOPE_TIMEOUT=0", "STEPSCOPE_TIMEOUT must be"),
        ] {
            let error = launch(&format!("{TORCHRUN} {change}")).unwrap_err();
            assert!(error.to_string().contains(part), "{change}: {error}");
        }
    }

    #[test]
    fn expands_the_first_host_of_a_list() {
        for (list, host) in [
            ("solo", "solo"),
            ("a-1,b[2-3]", "a-1"),
            ("rack[2-3]-gpu[07,09],login1", "rack2-gpu07"),
            ("n[0012].cluster", "n0012.cluster"),
        ] {
            assert_eq!(first_host(list), host);
        }
    }
}
