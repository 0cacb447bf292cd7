//! One Redis connection writes a few keys in turn, without waiting, while another reads them all at one moment.
//!
//! Each value holds the number of its write. Whatever a reader sees, also after a crash, must be what the first so many writes leave.

use std::time::Duration;

use super::machine::{Hardware, Machine};
use super::medium::Odds;
use super::redis_transport::RedisListener;
use super::run::Tally;
use super::run_seeds_with;
use super::scenario::{Scenario, layout};
use nvmerail_proto::limits::{BLOCK, PAGE};
use nvmerail_proto::wire::{CREDITS, WorkerId};

const MOST_UNANSWERED: usize = 12;
const DIGITS: usize = 8;
const STEP_LIMIT: u64 = 100_000;

fn faultless(random: &mut fastrand::Rng) -> Scenario {
    let drawn = Scenario::from(random);
    Scenario {
        layouts: drawn.layouts.iter().map(|_| layout(2000, 3, 64)).collect(),
        tail: drawn.tail.min(60),
        io_timeout: Duration::from_secs(3600),
        quota: u64::MAX,
        index_limit: u64::MAX,
        odds: Odds::default(),
        ..drawn
    }
}

/// The command that reads every key, and how many values its reply has.
fn read_all(keys: usize, random: &mut fastrand::Rng) -> (String, usize) {
    // More than fit in the pipeline, so that they are not all asked for in one step.
    let count = keys * (CREDITS / keys + 2);
    match random.bool() {
        true => (
            format!("MGET {}\r\nPING\r\n", Vec::from_iter((0..keys).map(|key| key.to_string())).join(" ")),
            keys,
        ),
        false => {
            let reads = String::from_iter(
                (0..count).map(|nth| format!("GETRANGE {} 0 {}\r\n", nth % keys, DIGITS - 1)),
            );
            (format!("MULTI\r\n{reads}EXEC\r\nPING\r\n"), count)
        }
    }
}

/// For each value of a reply, how many writes there have been up to its own.
fn writes_in(reply: &[u8]) -> Vec<usize> {
    let lines = str::from_utf8(reply).unwrap().split_terminator("\r\n");
    let values = lines.filter(|line| !line.starts_with(['+', '*', '$']) || *line == "$-1");
    values
        .map(|value| value.get(..DIGITS).map_or(0, |digits| digits.parse::<usize>().expect(value) + 1))
        .collect()
}

/// How many writes have taken effect, unless there is a gap among them.
fn prefix_of(seen: &[usize], keys: usize) -> Option<usize> {
    let count = *seen.iter().max()?;
    let is_latest = |(nth, &own): (usize, &usize)| {
        own == (0..count).rfind(|write| write % keys == nth % keys).map_or(0, |write| write + 1)
    };
    seen.iter().enumerate().all(is_latest).then_some(count)
}

fn run(hardware: &Hardware, seed: u64, orders_writes: bool) -> Tally {
    let mut random = fastrand::Rng::with_seed(seed);
    let scenario = faultless(&mut random);
    let (keys, mut listener) = (random.usize(2..8), RedisListener::default());
    listener.settings.orders_writes = orders_writes;
    let mut machine = Machine::new(scenario, random.fork(), hardware);
    machine.redis = Some(listener.clone());
    // So many writes have certainly taken effect.
    let mut known = 0;
    for _ in 0..6 {
        assert!(machine.boot(usize::MAX));
        let [writer, reader] = [(); 2].map(|()| {
            listener.dial(WorkerId(random.usize(..machine.workers.len())), random.usize(PAGE..4 * BLOCK))
        });
        let (mut asked, mut written, end) = (None, None, machine.record.step.get() + random.u64(..1500));
        while machine.record.step.get() < end || written.is_none() {
            assert!(machine.record.step.get() < end + STEP_LIMIT, "a read is stuck");
            machine.step();
            let (writer, reader) = (&mut *writer.borrow_mut(), &mut *reader.borrow_mut());
            let (count, least) = *asked.get_or_insert_with(|| {
                let (command, count) = read_all(keys, &mut random);
                reader.commands.extend(command.bytes());
                (count, known)
            });
            if reader.replies.ends_with(b"+PONG\r\n") {
                let seen = writes_in(&std::mem::take(&mut reader.replies));
                assert_eq!(seen.len(), count);
                let Some(prefix) = prefix_of(&seen, keys) else {
                    assert!(!orders_writes, "a write has overtaken another: {seen:?}");
                    return [("writes that overtook others", 1)].into();
                };
                assert!(prefix >= least, "{least} writes were known, but only {prefix} are left");
                machine.record.count(if written.is_none() {
                    "reads after a start"
                } else {
                    "reads beside writes"
                });
                (asked, known) = (None, known.max(prefix));
                written.get_or_insert((prefix, prefix));
            }
            let Some((first, next)) = &mut written else { continue };
            assert!(
                writer.replies.chunks(5).all(|reply| reply == b"+OK\r\n"),
                "{}",
                writer.replies.escape_ascii()
            );
            let answered = *first + writer.replies.len() / 5;
            known = known.max(answered);
            while *next < answered + MOST_UNANSWERED {
                let len = [DIGITS, DIGITS, random.usize(PAGE..3 * BLOCK)][random.usize(..3)];
                let head = format!("*3\r\n$3\r\nSET\r\n$1\r\n{}\r\n${len}\r\n{next:0DIGITS$}", *next % keys);
                writer.commands.extend([head.as_bytes(), &vec![b'.'; len - DIGITS], b"\r\n"].concat());
                *next += 1;
            }
            if random.u32(..2000) == 0 {
                writer.is_cut = true;
                machine.record.count("cut connections");
            }
        }
        machine.crash(random.bool());
    }
    machine.record.tally.take()
}

#[test]
fn a_pipeline_s_writes_take_effect_in_order_and_a_snapshot_sees_one_moment() {
    let expected =
        ["reads after a start", "reads beside writes", "cut connections", "power cuts with unflushed writes"];
    run_seeds_with(0..200, &expected, Hardware::new, |hardware, seed| run(hardware, seed, true));
}

#[test]
fn without_that_order_a_write_overtakes_another() {
    run_seeds_with(0..10, &["writes that overtook others"], Hardware::new, |hardware, seed| {
        run(hardware, seed, false)
    });
}

const KEYS: usize = 40;

fn booted(hardware: &Hardware) -> (Machine<'_>, RedisListener) {
    let (mut random, mut listener) = (fastrand::Rng::with_seed(0), RedisListener::default());
    let mut machine = Machine::new(faultless(&mut random), random, hardware);
    listener.settings.orders_writes = true;
    machine.redis = Some(listener.clone());
    assert!(machine.boot(usize::MAX));
    (machine, listener)
}

/// The first reply to these commands. The connection is then cut.
fn ask(machine: &mut Machine<'_>, listener: &RedisListener, commands: String) -> String {
    let client = listener.dial(WorkerId(0), BLOCK);
    client.borrow_mut().commands.extend(commands.bytes());
    while client.borrow().replies.is_empty() {
        machine.step();
    }
    let client = &mut *client.borrow_mut();
    client.is_cut = true;
    str::from_utf8(&client.replies).unwrap().lines().next().unwrap().to_owned()
}

fn count_keys(machine: &mut Machine<'_>, listener: &RedisListener) -> usize {
    let keys = String::from_iter((0..KEYS).map(|key| format!(" {key}")));
    ask(machine, listener, format!("EXISTS{keys}\r\n"))[1..].parse().unwrap()
}

#[test]
fn writes_that_only_wait_for_their_turn_outlast_their_connection() {
    let hardware = Hardware::new();
    let (mut machine, listener) = booted(&hardware);
    let sets = (0..KEYS).map(|key| format!("SET {key} \"\"\r\n"));
    assert_eq!(ask(&mut machine, &listener, sets.collect()), "+OK");
    (0..STEP_LIMIT / 10).for_each(|_| machine.step());
    assert_eq!(count_keys(&mut machine, &listener), KEYS);
}

#[test]
fn a_snapshot_goes_by_one_time_while_its_keys_expire_one_after_another() {
    let hardware = Hardware::new();
    let (mut machine, listener) = booted(&hardware);
    let now_ms = |machine: &Machine<'_>| u128::from(machine.shard_state().wall_clock.now_ms());
    let step_ms = machine.scenario.step_time.as_millis();
    let first = now_ms(&machine) + u128::from(STEP_LIMIT / 10) * step_ms;
    for key in 0..KEYS {
        // Faster than they can be deleted.
        let set = format!("SET {key} value PXAT {}\r\n", first + key as u128 * step_ms);
        assert_eq!(ask(&mut machine, &listener, set), "+OK");
    }
    while now_ms(&machine) <= first {
        machine.step();
    }
    let found = count_keys(&mut machine, &listener);
    assert!((KEYS / 2..KEYS).contains(&found), "{found}");
}
