//! Connecting each rank to rank 0, which listens only until all have come.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use super::{LISTED_RANKS, Launch, launch::is_loopback, peer_error};
use crate::error::{Result, warn};

const MAGIC: &[u8; 8] = b"stepscop";
const PROTOCOL: u32 = 1;
const HELLO_BYTES: usize = 32;
const PAUSE: Duration = Duration::from_millis(10);
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// A longer wait says what it is for.
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// When more connections than this have yet to say who they are, the oldest is dropped. A rank
/// that is dropped tries again.
const MAX_STRANGERS: usize = 128;

/// The byte that follows [`MAGIC`] in rank 0's reply.
#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Welcome,
    OtherVersion,
    OtherJob,
    OtherDevice,
    RankTaken,
    GaveUp,
}

impl Answer {
    fn send(self, mut stream: &TcpStream) {
        // A rank that has gone is noticed when its line is first read.
        let _ = stream.write_all(&[&MAGIC[..], &[self as u8]].concat());
    }

    fn reason(byte: u8) -> &'static str {
        let reasons = [
            (Answer::OtherJob, "its job or its number of ranks differs"),
            (
                Answer::OtherDevice,
                "one of the two has a GPU, and the other only the CPU",
            ),
            (Answer::RankTaken, "another process already has that rank"),
            (
                Answer::GaveUp,
                "not all ranks came in time; rank 0's error lists them",
            ),
        ];
        let known = reasons.iter().find(|(answer, _)| *answer as u8 == byte);
        known.map_or("it is another version of stepscope", |(_, reason)| reason)
    }
}

/// The magic, the protocol, the size, the job, whether there is a GPU, and the rank.
fn hello(launch: &Launch, on_gpu: bool) -> Vec<u8> {
    let [size, on_gpu, rank] = [launch.size, on_gpu.into(), launch.rank].map(|n| n as u32);
    let parts: [&[u8]; 6] = [
        MAGIC,
        &PROTOCOL.to_le_bytes(),
        &size.to_le_bytes(),
        &launch.job.to_le_bytes(),
        &on_gpu.to_le_bytes(),
        &rank.to_le_bytes(),
    ];
    parts.concat()
}

/// Once every rank has come: rank 0's connections to the others in order, or another's to rank 0.
pub(super) fn meet(launch: &Launch, on_gpu: bool) -> Result<Vec<TcpStream>> {
    match (launch.rank, launch.size) {
        (_, 1) => Ok(Vec::new()),
        (0, _) => Host::open(launch, on_gpu)?.await_all(),
        _ => visit(launch, on_gpu).map(|stream| vec![stream]),
    }
}

fn addresses(launch: &Launch) -> io::Result<Vec<SocketAddr>> {
    Ok((&*launch.host, launch.port).to_socket_addrs()?.collect())
}

/// Listens on rank 0's own address. Other machines may know it by one that it lacks: Debian maps a
/// machine's name to loopback, a service has an address of its own, and DNS may lag. It then listens
/// on all that it has.
fn listen(launch: &Launch) -> io::Result<TcpListener> {
    if is_loopback(&launch.host) {
        return TcpListener::bind(&*addresses(launch)?);
    }
    let known = addresses(launch).unwrap_or_default();
    for address in known.iter().filter(|address| !address.ip().is_loopback()) {
        match TcpListener::bind(address) {
            Err(why) if why.kind() == io::ErrorKind::AddrInUse => return Err(why),
            Err(_) => {}
            listener => return listener,
        }
    }
    // Outside Windows the first takes IPv4 too.
    let any: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let any = any.map(|ip| SocketAddr::new(ip, launch.port));
    TcpListener::bind(&any[usize::from(known.iter().any(SocketAddr::is_ipv4))..])
}

fn is_out_of_descriptors(why: &io::Error) -> bool {
    // The same on every Unix.
    const EMFILE: i32 = 24;
    cfg!(unix) && why.raw_os_error() == Some(EMFILE)
}

struct Stranger {
    stream: TcpStream,
    hello: [u8; HELLO_BYTES],
    heard: usize,
}

struct Host<'a> {
    launch: &'a Launch,
    own_hello: Vec<u8>,
    listener: TcpListener,
    strangers: VecDeque<Stranger>,
    /// From rank 1 on.
    joined: Vec<Option<TcpStream>>,
    last_refusal: Option<Answer>,
}

impl<'a> Host<'a> {
    fn open(launch: &'a Launch, on_gpu: bool) -> Result<Self> {
        let ready = |listener: TcpListener| listener.set_nonblocking(true).map(|()| listener);
        let listener = listen(launch).and_then(ready).map_err(|why| {
            peer_error(format!(
                "rank 0 cannot listen on {:?}, port {}: {why}. STEPSCOPE_PORT chooses \
                 another port",
                launch.host, launch.port
            ))
        })?;
        Ok(Host {
            launch,
            own_hello: hello(launch, on_gpu),
            listener,
            strangers: VecDeque::new(),
            joined: (1..launch.size).map(|_| None).collect(),
            last_refusal: None,
        })
    }

    fn await_all(mut self) -> Result<Vec<TcpStream>> {
        let (start, mut is_quiet) = (Instant::now(), true);
        while self.joined.iter().any(Option::is_none) {
            if start.elapsed() > self.launch.timeout {
                let waiting = self.joined.iter().flatten();
                waiting.for_each(|stream| Answer::GaveUp.send(stream));
                return Err(peer_error(self.absentees(self.launch.timeout)));
            }
            if start.elapsed() > QUIET_WAIT && std::mem::take(&mut is_quiet) {
                warn(format_args!(
                    "still waiting: {}",
                    self.absentees(QUIET_WAIT)
                ));
            }
            match self.listener.accept() {
                Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
                    self.strangers.push_back(Stranger {
                        stream,
                        hello: [0; HELLO_BYTES],
                        heard: 0,
                    })
                }
                Err(why) if is_out_of_descriptors(&why) && self.strangers.is_empty() => {
                    return Err(peer_error(format!(
                        "rank 0 needs a connection for each of {} ranks: {why}. Raise `ulimit -n`",
                        self.launch.size
                    )));
                }
                _ => thread::sleep(PAUSE),
            }
            for stranger in std::mem::take(&mut self.strangers) {
                self.hear(stranger);
            }
            if self.strangers.len() > MAX_STRANGERS {
                self.strangers.pop_front();
            }
        }
        drop(self.listener);
        let streams = Vec::from_iter(self.joined.into_iter().flatten());
        for stream in &streams {
            stream.set_nonblocking(false)?;
            Answer::Welcome.send(stream);
        }
        Ok(streams)
    }

    fn hear(&mut self, mut stranger: Stranger) {
        match stranger.stream.read(&mut stranger.hello[stranger.heard..]) {
            Ok(count @ 1..) => stranger.heard += count,
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
        if stranger.heard < HELLO_BYTES {
            return self.strangers.push_back(stranger);
        }
        let differs = |end: usize| stranger.hello[..end] != self.own_hello[..end];
        let rank = u32::from_le_bytes(bytemuck::pod_read_unaligned(&stranger.hello[28..]));
        let refusal = match self.joined.get_mut((rank as usize).wrapping_sub(1)) {
            _ if differs(8) => return,
            _ if differs(12) => Answer::OtherVersion,
            _ if differs(24) => Answer::OtherJob,
            _ if differs(28) => Answer::OtherDevice,
            Some(place @ None) => return *place = Some(stranger.stream),
            _ => Answer::RankTaken,
        };
        refusal.send(&stranger.stream);
        self.last_refusal = Some(refusal);
    }

    fn absentees(&self, waited: Duration) -> String {
        let absent = (1..).zip(&self.joined).filter(|(_, place)| place.is_none());
        let absent = Vec::from_iter(absent.map(|(rank, _)| rank));
        let address = self.listener.local_addr();
        let address = address.map_or(self.launch.host.clone(), |address| address.to_string());
        let refused = self.last_refusal.map(|answer| Answer::reason(answer as u8));
        format!(
            "{} of {} ranks did not join within {:?}, among them {:?}. Rank 0 listened on \
             {address}, which every machine must be able to reach{}",
            absent.len(),
            self.launch.size,
            waited,
            &absent[..absent.len().min(LISTED_RANKS)],
            refused.map_or(String::new(), |why| format!(
                ". A process was refused: {why}"
            )),
        )
    }
}

fn visit(launch: &Launch, on_gpu: bool) -> Result<TcpStream> {
    let start = Instant::now();
    let left = || launch.timeout.saturating_sub(start.elapsed()).max(PAUSE);
    let is_silence = |why: io::Error| {
        matches!(
            why.kind(),
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut
        )
    };
    let knock = |address: &SocketAddr| {
        let mut stream = TcpStream::connect_timeout(address, left().min(CONNECT_LIMIT))?;
        // With nobody listening, the system may pick that very port for this end.
        if stream.local_addr()? == *address {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.write_all(&hello(launch, on_gpu))?;
        stream.set_read_timeout(Some(left().min(QUIET_WAIT)))?;
        if stream.peek(&mut [0]).is_err_and(is_silence) && left() > PAUSE {
            warn(format_args!(
                "still waiting: rank {} has connected to {address}, and has no reply. Rank 0 may be \
                 waiting for other ranks, or another program has the port",
                launch.rank
            ));
        }
        stream.set_read_timeout(Some(left()))?;
        let mut reply = [0; MAGIC.len() + 1];
        stream
            .read_exact(&mut reply)
            .map_err(|why| match why.kind() {
                io::ErrorKind::WouldBlock => io::Error::other("it is there, but has not replied"),
                _ => why,
            })?;
        match reply.strip_prefix(MAGIC) {
            Some(&[answer]) => Ok((stream, answer)),
            _ => Err(io::Error::other("another program has the port")),
        }
    };
    let fail = |why: &str| {
        let (rank, host, port) = (launch.rank, &launch.host, launch.port);
        peer_error(format!(
            "rank {rank} could not join rank 0 on {host:?}, port {port}: {why}"
        ))
    };
    let mut is_quiet = true;
    loop {
        let outcome = addresses(launch).and_then(|addresses| {
            let none = Err(io::Error::other("the name has no address"));
            (addresses.iter()).fold(none, |outcome, address| outcome.or_else(|_| knock(address)))
        });
        match outcome {
            Ok((stream, answer)) if answer == Answer::Welcome as u8 => {
                stream.set_read_timeout(None)?;
                return Ok(stream);
            }
            Ok((_, answer)) => return Err(fail(Answer::reason(answer))),
            Err(why) if start.elapsed() > launch.timeout => {
                return Err(fail(&format!("{why}, after {:?}", launch.timeout)));
            }
            Err(why) if start.elapsed() > QUIET_WAIT && std::mem::take(&mut is_quiet) => {
                warn(format_args!("still waiting: {}", fail(&why.to_string())));
            }
            Err(_) => thread::sleep(5 * PAUSE),
        }
    }
}
