//! One fault at a time, on the simulated clock: whom it may hold up, and for how long.

use std::time::Duration;

use super::machine::{Hardware, Machine};
use super::medium::{Odds, Presence};
use super::scenario::{Scenario, layout};
use crate::config::ScrubPace;
use nvmerail_client::{Buffer, Client, Completion, ErrorKind, Operation};
use nvmerail_proto::limits::CHUNK;
use nvmerail_proto::wire::{CREDITS, WorkerId};

const STEP: Duration = Duration::from_millis(1);
const IO_TIMEOUT: Duration = Duration::from_secs(20);
const FOREVER: Duration = Duration::from_secs(100_000);

/// One worker and usually three drives, each with a value of 1 MiB under `keys[position]`.
struct Bench<'a> {
    machine: Machine<'a>,
    keys: [[u8; 1]; 3],
}

impl<'a> Bench<'a> {
    fn new(hardware: &'a Hardware, scrub_rate: u64) -> Self {
        Self::sized(hardware, scrub_rate, 3, 16)
    }

    fn sized(hardware: &'a Hardware, scrub_rate: u64, drives: usize, spare_slabs: usize) -> Self {
        Self::scrubbing(
            hardware,
            ScrubPace { rate: scrub_rate, interval: STEP, pass_time: None },
            drives,
            spare_slabs,
        )
    }

    fn scrubbing(hardware: &'a Hardware, scrub: ScrubPace, drives: usize, spare_slabs: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let scenario = Scenario {
            workers: 1,
            layouts: vec![layout(4096, 3, 64); drives],
            spare_slabs,
            quota: u64::MAX,
            index_limit: u64::MAX,
            queue_depth: 4,
            tail: 6,
            step_time: STEP,
            io_timeout: IO_TIMEOUT,
            scrub,
            odds: Odds::default(),
            ..Scenario::from(&mut random)
        };
        let mut machine = Machine::new(scenario, random, hardware);
        assert!(machine.boot(usize::MAX));
        let routing = machine.shard_state().routing();
        let key_at = |position| {
            (0..=255).map(|key| [key]).find(|key| routing.drives.position_of_key(key) == position % drives)
        };
        let mut bench = Self { keys: [0, 1, 2].map(|position| key_at(position).unwrap()), machine };
        let mut client = bench.machine.connect(FOREVER);
        for (key, buffer) in bench.keys.into_iter().zip(Buffer::allocate(3, CHUNK).unwrap()) {
            client.submit(Operation::put(&key, buffer, CHUNK));
            bench.next(&mut client, Duration::from_secs(1)).unwrap().result.unwrap();
        }
        bench
    }

    /// Runs the node until the client has a completion, or for `limit`.
    fn next(&mut self, client: &mut Client, limit: Duration) -> Option<Completion> {
        (0..limit.as_millis()).find_map(|_| {
            self.machine.step();
            client.poll()
        })
    }

    fn idle(&mut self, time: Duration) {
        (0..time.as_millis()).for_each(|_| self.machine.step());
    }

    /// A new client with `count` GETs on their way to one drive.
    fn reading(&self, position: usize, count: usize) -> Client {
        let mut client = self.machine.connect(FOREVER);
        for buffer in Buffer::allocate(count, CHUNK).unwrap() {
            client.submit(Operation::get(&self.keys[position], buffer));
        }
        client
    }

    /// A new client whose network buffers are full, and that has asked for the first MiB of a value.
    fn stalled_on(&self, position: usize) -> Client {
        let (mut client, key) = (self.machine.connect(FOREVER), &self.keys[position]);
        client.submit(Operation::stat(key));
        client.submit(Operation::get_range(
            key,
            0,
            CHUNK as u64,
            Buffer::allocate(1, CHUNK).unwrap().remove(0),
        ));
        client
    }

    fn set(&self, position: usize, presence: Presence) {
        self.machine.media[position].borrow_mut().presence = presence;
    }
}

#[test]
fn frozen_drives_hold_up_only_their_own_keys_and_only_until_the_timeout() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    (0..2).for_each(|position| bench.set(position, Presence::Frozen));
    let mut stuck = [bench.reading(0, 24), bench.reading(1, 24)];
    stuck[0].submit(Operation::delete(&bench.keys[0]));
    assert!(bench.next(&mut stuck[0], Duration::from_secs(1)).is_none());
    let mut other = bench.reading(2, 24);
    (0..24).for_each(|_| assert!(bench.next(&mut other, Duration::from_secs(1)).unwrap().result.is_ok()));

    bench.idle(IO_TIMEOUT);
    for client in &mut stuck {
        while client.outstanding() > 0 {
            let error = bench.next(client, Duration::from_secs(1)).unwrap().result.unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown), "{error}");
            assert!(error.to_string().contains("io_timeout"), "{error}");
        }
    }
    let free_bytes = hardware.free_bytes();
    (0..2).for_each(|position| bench.set(position, Presence::Present));
    bench.idle(Duration::from_secs(1));
    assert!(hardware.free_bytes() > free_bytes, "buffers came free while a drive could still write to them");
    assert!(bench.machine.has_all_buffers_back());
}

#[test]
fn a_burst_of_reads_starts_with_two_records_whatever_came_before_it() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    let mut earlier = bench.reading(0, 64);
    (0..64).for_each(|_| assert!(bench.next(&mut earlier, Duration::from_secs(1)).unwrap().result.is_ok()));
    let free_bytes = hardware.free_bytes();
    bench.set(0, Presence::Frozen);
    assert!(bench.next(&mut bench.reading(0, 24), Duration::from_secs(1)).is_none());
    assert_eq!((free_bytes - hardware.free_bytes()) / CHUNK, 2);
}

#[test]
fn a_pulled_drive_ends_each_request_once_and_returns_every_buffer() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    let mut client = bench.reading(0, 40);
    bench.next(&mut client, Duration::from_secs(1)).unwrap().result.unwrap();
    bench.set(0, Presence::Gone);
    let ends: Vec<_> = std::iter::from_fn(|| bench.next(&mut client, Duration::from_secs(1))).collect();
    assert!(ends.len() == 39 && ends.iter().all(|done| done.buffer.is_some()) && ends[38].result.is_err());
    assert!(bench.machine.shard_state().shard.serving(0).is_err() && bench.machine.has_all_buffers_back());
}

#[test]
fn an_idle_node_notices_a_pulled_drive() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    bench.set(1, Presence::Gone);
    bench.idle(Duration::from_secs(6));
    assert_eq!(
        [0, 1, 2].map(|position| bench.machine.shard_state().shard.serving(position).is_ok()),
        [true, false, true]
    );
}

#[test]
fn however_many_clients_stall_a_good_one_waits_under_a_second() {
    let hardware = Hardware::new();
    for (stalled, quota) in [(2, u64::MAX), (160, u64::MAX), (160, 32 << 20), (160, 8 << 20)] {
        let mut bench = Bench::new(&hardware, 0);
        bench.machine.shard_state().quota(WorkerId(0)).set_limit(quota);
        let _stalled: Vec<_> = (0..stalled).map(|number| bench.reading(number % 3, 3)).collect();
        bench.idle(Duration::from_millis(300));
        let mut good = bench.reading(0, 1);
        let done = bench.next(&mut good, Duration::from_secs(1));
        assert!(done.is_some_and(|done| done.result.is_ok()), "beside {stalled}, with a quota of {quota}");
    }
}

#[test]
fn a_good_client_s_records_do_not_queue_at_the_drive_behind_an_arena_of_stalled_clients() {
    let hardware = Hardware::with_spare_slabs(128);
    let mut bench = Bench::sized(&hardware, 0, 1, 128);
    let (mut good, size) = (bench.machine.connect(FOREVER), 8 * CHUNK);
    good.submit(Operation::put(&bench.keys[0], Buffer::allocate(1, size).unwrap().remove(0), size));
    let buffer = bench.next(&mut good, Duration::from_secs(1)).unwrap().buffer.unwrap();
    let _stalled: Vec<_> = (0..500).map(|_| bench.stalled_on(0)).collect();
    bench.idle(Duration::from_millis(300));
    let mib_read =
        |bench: &Bench<'_>| bench.machine.shard_state().counters(WorkerId(0)).bytes_out.get() >> 20;
    let before = mib_read(&bench);
    good.submit(Operation::get(&bench.keys[0], buffer));
    bench.next(&mut good, Duration::from_secs(1)).unwrap().result.unwrap();
    let after = mib_read(&bench);
    assert!(after - before < 100 && after < 500, "from {before} MiB to {after}");
}

#[test]
fn a_client_that_has_been_served_does_not_wait_in_the_middle_of_a_burst_of_new_ones_that_stall() {
    let hardware = Hardware::new();
    let mut bench = Bench::sized(&hardware, 0, 1, 16);
    let mut good = bench.reading(0, 1);
    let buffer = bench.next(&mut good, Duration::from_secs(1)).unwrap().buffer.unwrap();
    let _before: Vec<_> = (0..200).map(|_| bench.reading(0, 3)).collect();
    bench.idle(Duration::from_millis(50));
    good.submit(Operation::get(&bench.keys[0], buffer));
    bench.idle(5 * STEP);
    let _after: Vec<_> = (0..200).map(|_| bench.reading(0, 3)).collect();
    bench.next(&mut good, Duration::from_millis(200)).unwrap().result.unwrap();
}

#[test]
fn a_put_that_never_sends_its_bytes_does_not_make_a_store_full() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    let [mut silent, mut good] = [(); 2].map(|()| bench.machine.connect(FOREVER));
    for (client, size) in [(&mut silent, 14 * CHUNK), (&mut good, 2 * CHUNK)] {
        client.submit(Operation::put(&bench.keys[0], Buffer::allocate(1, size).unwrap().remove(0), size));
        bench.idle(Duration::from_millis(100));
    }
    bench.next(&mut good, Duration::from_secs(7)).unwrap().result.unwrap();
}

#[test]
fn a_client_whose_buffers_were_spilled_gets_its_values_once_it_reads_again() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    let mut paused: Vec<_> = (0..12).map(|number| bench.reading(number % 3, 6)).collect();
    bench.idle(Duration::from_secs(1));
    assert!(bench.machine.shard_state().quota(WorkerId(0)).used() > CHUNK as u64, "nothing was spilled");
    for client in &mut paused {
        (0..6).for_each(|_| assert!(bench.next(client, Duration::from_secs(1)).unwrap().result.is_ok()));
    }
    assert!(bench.machine.has_all_buffers_back());
}

#[test]
fn a_late_write_waits_for_its_client_but_not_for_ever() {
    let hardware = Hardware::new();
    for (away, is_stored) in [(60, true), (130, false)] {
        let mut bench = Bench::new(&hardware, 0);
        let free = |bench: &Bench<'_>| bench.machine.shard_state().shard.status()[0].free_bytes;
        let (mut client, before) = (bench.machine.connect(Duration::from_secs(30)), free(&bench));
        bench.set(0, Presence::Frozen);
        client.submit(Operation::put(&bench.keys[0], Buffer::allocate(1, 1).unwrap().remove(0), 1));
        bench.idle(Duration::from_secs(2));
        bench.set(0, Presence::Present);
        bench.idle(Duration::from_secs(away));
        assert_eq!(free(&bench) < before, is_stored);
        let result = bench.next(&mut client, Duration::from_secs(1)).unwrap().result;
        assert_eq!(result.err().map(|error| error.kind()), (!is_stored).then_some(ErrorKind::Unavailable));
    }
}

#[test]
fn the_scrub_keeps_to_its_rate() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 4 << 20);
    bench.idle(Duration::from_secs(20));
    for drive in bench.machine.shard_state().shard.status() {
        assert!((40 << 20..82 << 20).contains(&drive.scrubbed_bytes), "{drive:?}");
    }
}

#[test]
fn a_scrub_that_falls_behind_on_a_frozen_drive_holds_an_eighth_of_the_arena_at_most() {
    let hardware = Hardware::with_spare_slabs(40);
    let pace = ScrubPace { rate: 64 << 20, interval: STEP, pass_time: Some(Duration::from_secs(2)) };
    let mut bench = Bench::scrubbing(&hardware, pace, 1, 40);
    let mut client = bench.machine.connect(FOREVER);
    for key in 10..22 {
        client.submit(Operation::put(&[key], Buffer::allocate(1, CHUNK).unwrap().remove(0), CHUNK));
        bench.next(&mut client, Duration::from_secs(1)).unwrap().result.unwrap();
    }
    let free = hardware.free_bytes();
    let is_reading_records = |_| {
        bench.machine.step();
        hardware.free_bytes() < free
    };
    assert!((0..5000).any(is_reading_records));
    bench.set(0, Presence::Frozen);
    bench.idle(Duration::from_secs(10));
    assert!((2..=7).contains(&((free - hardware.free_bytes()) / CHUNK)), "{}", free - hardware.free_bytes());
}

#[test]
fn the_scrub_goes_on_while_requests_always_wait_for_the_arena_and_so_do_they() {
    let hardware = Hardware::new();
    let mut bench = Bench::sized(&hardware, 4 << 20, 3, 0);
    let mut clients = [0, 1, 2].map(|position| bench.reading(position, 16));
    let scrubbed = |bench: &Bench<'_>| bench.machine.shard_state().shard.status();
    let (before, mut served) = (scrubbed(&bench), [0; 3]);
    for _ in 0..20_000 {
        bench.machine.step();
        for (position, client) in clients.iter_mut().enumerate() {
            while let Some(done) = client.poll() {
                done.result.unwrap();
                served[position] += 1;
                client.submit(Operation::get(&bench.keys[position], done.buffer.unwrap()));
            }
        }
    }
    for ((before, after), served) in before.iter().zip(scrubbed(&bench)).zip(served) {
        let records = (after.scrubbed_bytes - before.scrubbed_bytes) / CHUNK as u64;
        assert!(records >= 20 && served >= 4 * records, "{records} records scrubbed, and {served} served");
    }
}

#[test]
fn clients_that_come_and_go_cannot_pile_up_requests_for_a_frozen_drive() {
    let hardware = Hardware::new();
    let mut bench = Bench::new(&hardware, 0);
    bench.set(0, Presence::Frozen);
    let refusal = (0..600).find_map(|_| {
        let mut client = bench.machine.connect(FOREVER);
        (0..CREDITS).for_each(|_| client.submit(Operation::delete(&bench.keys[0])));
        let done = bench.next(&mut client, 3 * STEP);
        bench.machine.network.state().cut_one(&mut fastrand::Rng::with_seed(0));
        done
    });
    assert!(refusal.unwrap().result.unwrap_err().to_string().contains("all the requests that it takes"));
}
