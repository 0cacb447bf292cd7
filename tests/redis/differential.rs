//! The same random pipelines go to redis-server and to a node, and must get the same replies.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use common::fixture::{KIB, MIB, Site, random_bytes};
use common::program::{Running, wait_for};
use common::resp::{Redis, Reply, encode, with_redis};
use fastrand::Rng;
use nvmerail::config::Switch;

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
/// Each is far off or past as any kind of time, or else is refused, so that no reply depends on the moment.
const TIMES: [&str; 8] =
    ["900000000", "900000000", "-5", "0", "x", "1.5", "9223372036854775807", "-9223372036854775808"];
const UNIX_TIMES: [&str; 8] = [
    "9000000000499",
    "9000000000499",
    "9000000000500",
    "8000000000000",
    "1",
    "-5",
    "x",
    "9223372036854775807",
];
const SET_OPTIONS: [&str; 20] = [
    "",
    "",
    "",
    "NX",
    "xx",
    "XX",
    "NX nx",
    "NX XX",
    "other",
    "EX 900000000",
    "px 900000000 NX",
    "PXAT 9000000000499",
    "XX EXAT 9000000000 EXAT 8000000000",
    "KEEPTTL",
    "keepttl XX",
    "EX",
    "EX 0",
    "EX x other",
    "PX 9223372036854775807",
    "EX 1 KEEPTTL",
];
const FIXED: &[&str] = &[
    "EXEC",
    "DISCARD",
    "MULTI x",
    "SETEX a 1",
    "EXPIRE a",
    "TTL",
    "TIME x",
    "KEYS",
    "KEYS nothing",
    "FLUSHDB x",
    "MEMORY USAGE none",
    "MEMORY USAGE none SAMPLES 0",
    "MEMORY USAGE a x",
    "MEMORY USAGE",
    "SLOWLOG GET 0",
    "SLOWLOG GET -2",
    "SLOWLOG RESET",
    "COMMAND GETKEYS setex a 1 b",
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

const READS: [&str; 12] = [
    "GET",
    "GeT",
    "GETRANGE",
    "GETRANGE",
    "STRLEN",
    "TYPE",
    "EXISTS",
    "MGET",
    "TOUCH",
    "TTL",
    "PTTL",
    "PEXPIRETIME",
];
const WRITES: [&str; 13] = [
    "SET",
    "set",
    "SET",
    "SET",
    "SETNX",
    "SETEX",
    "PSETEX",
    "GETDEL",
    "EXPIRE",
    "PEXPIRE",
    "EXPIREAT",
    "PEXPIREAT",
    "PERSIST",
];

/// One command, or a transaction of a kind that a node takes.
fn commands(random: &mut Rng) -> Vec<Vec<u8>> {
    let names = match random.u8(..200) {
        0 => return vec![encode(&[pick(random, &["FLUSHDB", "FLUSHALL"])])],
        1..12 => vec![pick(random, &WRITES)],
        12..24 => (0..random.usize(..5)).map(|_| pick(random, &READS)).collect(),
        _ => {
            let name =
                pick(random, &[&READS[..], &WRITES, &["DEL", "UNLINK", "EXPIRETIME", "", "", ""]].concat());
            return vec![command(name, random)];
        }
    };
    let mut all = vec![encode(&["MULTI"])];
    all.extend(names.iter().map(|name| command(name, random)));
    let is_a_write = names.iter().any(|name| WRITES.contains(name));
    let extra = pick(random, &["", "", "", "NOSUCH", "GET", "PING", "MULTI"]);
    all.extend((!is_a_write && !extra.is_empty()).then(|| encode(&[extra])));
    all.push(encode(&[pick(random, &["EXEC", "EXEC", "EXEC", "DISCARD"])]));
    all
}

/// The servers' clocks are read a moment apart, so a time that counts from now may differ a little.
fn is_alike(ours: &Reply, theirs: &Reply, slack: i64) -> bool {
    match (ours, theirs) {
        (Reply::Integer(ours @ 800_000..), Reply::Integer(theirs)) => {
            ours.abs_diff(*theirs) <= slack.unsigned_abs()
        }
        (Reply::Many(mark, ours), Reply::Many(other, theirs)) => {
            (mark, ours.len()) == (other, theirs.len())
                && ours.iter().zip(theirs).all(|(ours, theirs)| is_alike(ours, theirs, slack))
        }
        _ => ours == theirs,
    }
}

fn command(name: &str, random: &mut Rng) -> Vec<u8> {
    let mut words = vec![name.as_bytes().to_vec(), pick(random, &KEYS).to_vec()];
    match name {
        "" if random.bool() => return encode(&Vec::from_iter(pick(random, FIXED).split(' '))),
        "" if random.bool() => return format!("{}\r\n", pick(random, FIXED)).into_bytes(),
        "" => {
            return pick(
                random,
                &[&b"\r\n*0\r\nset a \"x\\n\\x41 \\\"y\"\n"[..], b"  set 'with space' 'it\\'s'  nx\r\n"],
            )
            .to_vec();
        }
        "SET" | "set" | "SETNX" | "SETEX" | "PSETEX" => {
            words.extend(name.ends_with("EX").then(|| pick(random, &TIMES).into()));
            let most = pick(random, &[0, 9, 9, 5 * KIB, 5 * KIB, 200 * KIB, 200 * KIB, 3 * MIB]);
            words.push(random_bytes(random.u64(..), random.usize(..=most)));
            let options = if name.len() == 3 { pick(random, &SET_OPTIONS) } else { "" };
            words.extend(options.split_whitespace().map(Vec::from));
        }
        "EXPIRE" | "PEXPIRE" | "EXPIREAT" | "PEXPIREAT" => {
            // Two times from now that are nearly the same could compare either way.
            let (times, flags): (_, &[_]) = match name.ends_with("AT") {
                true => {
                    (UNIX_TIMES, &["", "NX", "xx", "GT", "LT", "XX GT", "XX LT", "NX GT", "GT LT", "other"])
                }
                false => (TIMES, &["", "", "NX", "XX", "NX XX"]),
            };
            words.push(pick(random, &times).into());
            words.extend(pick(random, flags).split_whitespace().map(Vec::from));
        }
        "GETRANGE" => words.extend([(); 2].map(|()| pick(random, &NUMBERS).into())),
        "DEL" | "UNLINK" | "EXISTS" | "MGET" | "TOUCH" => {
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

fn compare_what_cannot_be_equal(both: &mut [Redis; 2]) {
    let [before, ours, after] = [1, 0, 1].map(|side| {
        let time = both[side].ask("TIME");
        time.items().iter().fold(0, |sum, part| sum * 1_000_000 + part.text().parse::<u64>().unwrap())
    });
    assert!((before..=after).contains(&ours));
    for redis in both {
        assert_eq!(
            [redis.ask("CLIENT SETNAME me"), redis.ask("SET a b PXAT 9000000000500")],
            [Reply::ok(), Reply::ok()]
        );
        assert!(redis.ask("CLIENT LIST").text().lines().any(|line| {
            ["id=", " addr=127.", " name=me ", " age="].iter().all(|field| line.contains(field))
        }));
        assert_eq!(
            [redis.ask("PEXPIRETIME a"), redis.ask("EXPIRETIME a")],
            [9_000_000_000_500, 9_000_000_001].map(Reply::Integer)
        );
        assert_eq!(redis.call(&[b"PSETEX", b"a", b"900000", &[1; 100_000]]), Reply::ok());
        assert!(matches!(redis.ask("MEMORY USAGE a"), Reply::Integer(100_000..=135_000)));
        assert_eq!(redis.ask("PEXPIRE a 20"), Reply::Integer(1));
        wait_for("the key to expire", || (redis.ask("TTL a") == Reply::Integer(-2)).then_some(()));
    }
}

fn compare(seed: u64) {
    let (mut site, password) =
        (Site::new(&with_redis().drive_size(64 << 20)), if seed % 4 < 2 { "" } else { PASSWORD });
    if !password.is_empty() {
        std::fs::write(site.config.redis.password_file.insert(site.folder.path().join("password")), password)
            .unwrap();
    }
    (site.config.redis.allow_flush, site.config.redis.ordered_writes) =
        (true, [Switch::On, Switch::Off][usize::from(seed % 3 == 0)]);
    let began = Instant::now();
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
        let commands = Vec::from_iter((0..random.usize(1..40)).flat_map(|_| commands(&mut random)));
        both.iter().for_each(|redis| redis.send(&commands.concat()));
        for command in commands {
            let [ours, theirs] = both.each_mut().map(Redis::reply);
            let is_about_time = ["TTL\r", "TIME\r", "EXEC\r"]
                .iter()
                .any(|name| command.windows(name.len()).take(20).any(|part| part == name.as_bytes()));
            let slack =
                if is_about_time { 1 + i64::try_from(began.elapsed().as_millis()).unwrap() } else { 0 };
            assert!(
                is_alike(&ours, &theirs, slack),
                "seed {seed}: {}: {ours:?}, {theirs:?}",
                command[..command.len().min(200)].escape_ascii()
            );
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
        let [ours, theirs] = both.each_mut().map(|redis| {
            let keys = redis.call(&[b"KEYS", pattern.as_bytes()]);
            BTreeSet::from_iter(keys.items().iter().map(|key| format!("{key:?}")))
        });
        assert_eq!(ours, theirs, "seed {seed}: KEYS {pattern}");
    }
    compare_what_cannot_be_equal(&mut both);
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
