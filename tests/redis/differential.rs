//! The same random pipelines go to redis-server and to a node, and must get the same replies.

use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::Command;

use common::fixture::{KIB, MIB, Site, random_bytes};
use common::program::{Running, wait_for};
use common::resp::{Redis, encode, with_redis};
use fastrand::Rng;

const SEEDS: u64 = 12;
const PIPELINES: usize = 60;
const PASSWORD: &str = "swordfish";
const KEYS: [&[u8]; 9] =
    [b"a", b"b", b"ab", b"abc", b"{a}b", b"a*", b"with space", b"\r\n\0\xff", &[b'k'; 1024]];
const NUMBERS: [&str; 16] = [
    "0",
    "1",
    "2",
    "-1",
    "-2",
    "-5",
    "4095",
    "65536",
    "-65537",
    "1048576",
    "9223372036854775807",
    "-9223372036854775808",
    "9223372036854775808",
    "01",
    "+1",
    "x",
];
const PATTERNS: [&str; 10] = ["*", "a*", "?", "*b*", "[a-b]?", "[^a]*", "a\\*", "[b-a", "{a}*", "*[ ]*e"];
const FIXED: [&str; 27] = [
    "PING",
    "ping a",
    "PING a b",
    "ECHO",
    "echo hello",
    "DBSIZE",
    "dbsize x",
    "SELECT 0",
    "SELECT 1",
    "SELECT x",
    "GET",
    "SET a",
    "DEL",
    "MGET",
    "STRLEN a b",
    "SCAN x",
    "SCAN 0 COUNT 0",
    "SCAN 0 MATCH",
    "NOSUCH a b",
    "HELLO 4",
    "HELLO x",
    "HELLO 3 x",
    "AUTH a b c",
    "AUTH swordfish",
    "CLIENT SETNAME me",
    "CLIENT GETNAME",
    "COMMAND GETKEYS mget a b",
];

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn command(random: &mut Rng) -> Vec<u8> {
    let name = pick(
        random,
        &[
            "SET", "set", "SET", "GET", "GeT", "GETRANGE", "GETRANGE", "STRLEN", "TYPE", "DEL", "UNLINK",
            "EXISTS", "MGET", "", "",
        ],
    );
    let mut words = vec![name.as_bytes().to_vec(), pick(random, &KEYS).to_vec()];
    match name {
        "" if random.bool() => return encode(&Vec::from_iter(pick(random, &FIXED).split(' '))),
        "" if random.bool() => return format!("{}\r\n", pick(random, &FIXED)).into_bytes(),
        "" => {
            return pick(
                random,
                &[&b"\r\n*0\r\nset a \"x\\n\\x41 \\\"y\"\n"[..], b"  set 'with space' 'it\\'s'  nx\r\n"],
            )
            .to_vec();
        }
        "SET" | "set" => {
            let most = pick(random, &[0, 9, 9, 5 * KIB, 5 * KIB, 200 * KIB, 200 * KIB, 3 * MIB]);
            words.push(random_bytes(random.u64(..), random.usize(..=most)));
            let options = pick(random, &["", "", "", "NX", "xx", "XX", "NX nx", "NX XX", "other"]);
            words.extend(options.split_whitespace().map(Vec::from));
        }
        "GETRANGE" => words.extend([(); 2].map(|()| pick(random, &NUMBERS).into())),
        "DEL" | "UNLINK" | "EXISTS" | "MGET" => {
            words.extend((0..random.usize(..4)).map(|_| pick(random, &KEYS).to_vec()))
        }
        _ => {}
    }
    encode(&words)
}

/// On an address of loopback that is this test's own.
fn start_redis(folder: &Path, password: &str) -> (Running, Redis) {
    let (host, port) = (Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), 1).to_string(), 17_379);
    let mut command = Command::new("redis-server");
    command.args(["--bind", &host, "--port", &port.to_string(), "--save", "", "--databases", "1"]);
    let server = Running::spawn(
        command.args(["--protected-mode", "no", "--requirepass", password]).current_dir(folder),
    );
    wait_for("redis-server", || TcpStream::connect((&*host, port)).ok());
    (server, Redis::at(&host, port))
}

fn compare(seed: u64) {
    let (mut site, password) =
        (Site::new(&with_redis().drive_size(64 << 20)), if seed % 4 < 2 { "" } else { PASSWORD });
    if !password.is_empty() {
        std::fs::write(site.config.redis.password_file.insert(site.folder.path().join("password")), password)
            .unwrap();
    }
    let ((node, _), (_server, theirs)) = (site.start(), start_redis(site.folder.path(), password));
    let (mut both, mut random) = ([Redis::to(&node), theirs], Rng::with_seed(seed));
    for line in ["GET a", "NOSUCH", "AUTH wrong", "AUTH nobody swordfish", "AUTH default swordfish"] {
        let [ours, theirs] = both.each_mut().map(|redis| redis.ask(line));
        assert_eq!(ours, theirs, "seed {seed}: {line}");
    }
    // Only the server's name and version, and the client's number, may differ.
    let hello = both.each_mut().map(|redis| redis.ask(&format!("HELLO {}", 2 + seed % 2)));
    (0..14)
        .filter(|place| ![1, 3, 7].contains(place))
        .for_each(|place| assert_eq!(hello[0].items()[place], hello[1].items()[place]));

    for _ in 0..PIPELINES {
        let commands = Vec::from_iter((0..random.usize(1..40)).map(|_| command(&mut random)));
        both.iter().for_each(|redis| redis.send(&commands.concat()));
        for command in commands {
            let [ours, theirs] = both.each_mut().map(Redis::reply);
            assert_eq!(ours, theirs, "seed {seed}: {}", command[..command.len().min(200)].escape_ascii());
        }
        // Cursors and the order of keys are each server's own.
        let (pattern, count, kind) = (
            pick(&mut random, &PATTERNS),
            pick(&mut random, &["1", "3", "100"]),
            pick(&mut random, &["string", "STRING", "list"]),
        );
        let [ours, theirs] = both.each_mut().map(|redis| {
            let mut keys = redis.scan(&["MATCH", pattern, "COUNT", count, "TYPE", kind].map(str::as_bytes));
            keys.dedup();
            keys
        });
        assert_eq!(ours, theirs, "seed {seed}: SCAN for {pattern}");
    }
    both.iter().for_each(|redis| {
        redis.send([&b"QUIT\r\n"[..], b"*1\r\n$-2\r\n", b"get \"a\r\n"][usize::try_from(seed % 3).unwrap()])
    });
    let [ours, theirs] = both.each_mut().map(|redis| String::from_utf8(redis.rest()).unwrap());
    assert_eq!(ours, theirs, "seed {seed}");
}

#[test]
fn random_pipelines_get_the_replies_that_redis_gives() {
    (0..SEEDS).for_each(compare);
}
