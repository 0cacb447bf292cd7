//! How long a healthy client's GET takes when a worker's worth of new Redis clients ask for a value and stall.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use nvmerail::client::Client;
use nvmerail::node::Scaffold;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::server::{Server, folder_with};
use super::{MIB, Outcome};

const CROWD: usize = 4090;
const SIZE: usize = 8 * MIB;
const GET: &[u8] = b"GET long\r\n";
const ROUNDS: usize = 3;

enum Healthy {
    Native(Box<Client>),
    Redis(TcpStream),
}

impl Healthy {
    fn connect(server: &Server, is_redis: bool) -> Outcome<Self> {
        Ok(if is_redis { Self::Redis(server.redis()?) } else { Self::Native(Box::new(server.client()?)) })
    }

    /// Calls `meanwhile` once the request has left.
    fn get(&mut self, meanwhile: impl FnOnce() + Send) -> Outcome<Duration> {
        std::thread::scope(|scope| {
            let began = Instant::now();
            match self {
                Self::Native(client) => {
                    let buffer = client.buffers(1, SIZE)?.remove(0);
                    client.submit(nvmerail::client::Operation::get(b"long", buffer));
                    client.flush();
                    scope.spawn(meanwhile);
                    client.wait().ok_or("no completion")?.result?;
                }
                Self::Redis(socket) => {
                    socket.write_all(GET)?;
                    scope.spawn(meanwhile);
                    socket.read_exact(&mut vec![0; format!("${SIZE}\r\n\r\n").len() + SIZE])?;
                }
            }
            Ok(began.elapsed())
        })
    }
}

pub fn run() -> Outcome {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let folder = folder_with(Scaffold::new().workers(1).drives(1))?;
    Server::start(folder.path())?.client()?.put("long", &vec![1; SIZE])?;
    let alone = Healthy::connect(&Server::start(folder.path())?, true)?.get(|| ())?;
    println!("crowd: a GET of 8 MiB, which takes {alone:.1?} alone, beside {CROWD} Redis clients that stall");
    println!("protocol   connection  comes after  seconds in each round");
    for (is_redis, protocol) in [(false, "tcp"), (true, "redis")] {
        for (is_new, connection) in [(false, "used before"), (true, "new")] {
            for before in [CROWD / 2, CROWD] {
                let measure = |_| measure(&Server::start(folder.path())?, is_redis, is_new, before);
                let times = (0..ROUNDS).map(measure).collect::<Outcome<Vec<_>>>()?;
                println!("{protocol:>8} {connection:>12} {before:12}  {times:.2?}");
            }
        }
    }
    Ok(())
}

fn measure(server: &Server, is_redis: bool, is_new: bool, before: usize) -> Outcome<f64> {
    let stall = |count| {
        let one = |_| server.redis().and_then(|mut socket| socket.write_all(GET).map(|()| socket));
        (0..count).map(one).collect::<Result<Vec<_>, _>>()
    };
    let mut healthy = Healthy::connect(server, is_redis)?;
    healthy.get(|| ())?;
    let (_earlier, mut later) = (stall(before)?, Ok(Vec::new()));
    if is_new {
        healthy = Healthy::connect(server, is_redis)?;
    }
    let took = healthy.get(|| later = stall(CROWD - before))?;
    later?;
    Ok(took.as_secs_f64())
}
