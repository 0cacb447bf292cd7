//! What deallocating costs a client, and how fast it goes.

use std::time::Duration;

use super::machine::{Hardware, Machine};
use super::medium::Odds;
use super::scenario::{Scenario, layout};
use crate::config::{DeallocateConfig, ScrubPace};
use nvmerail_client::{Client, Operation};
use nvmerail_device::DriveId;
use nvmerail_proto::limits::{CHUNK, MAX_RECORD};
use nvmerail_proto::stats::DriveStatus;
use nvmerail_proto::wire::WorkerId;
use nvmerail_store::{Need, NoSpace};

const VALUES: u8 = 16;
const STEP: Duration = Duration::from_millis(1);

/// One drive that has space for exactly the values, and holds them.
fn full_machine(hardware: &Hardware, rate: u64) -> (Machine<'_>, Client) {
    let mut random = fastrand::Rng::with_seed(1);
    let scenario = Scenario {
        workers: 2,
        layouts: vec![layout(257 * u64::from(VALUES), 12, 64)],
        deallocate: DeallocateConfig { rate },
        // It may be reading the value that is deleted.
        scrub: ScrubPace { rate: 512 << 20, interval: STEP, pass_time: None },
        io_timeout: Duration::from_secs(3600),
        step_time: STEP,
        tail: 200,
        odds: Odds::default(),
        ..Scenario::from(&mut random)
    };
    let mut machine = Machine::new(scenario, random, hardware);
    assert!(machine.boot(usize::MAX));
    let mut client = machine.connect(Duration::from_secs(3600));
    (0..VALUES).for_each(|key| put(&mut machine, &mut client, key));
    (machine, client)
}

fn put(machine: &mut Machine<'_>, client: &mut Client, key: u8) {
    let buffer = client.buffers(1, CHUNK).unwrap().remove(0);
    machine.finish(client, Operation::put(&[key], buffer, CHUNK));
}

fn drive(machine: &Machine<'_>) -> DriveStatus {
    machine.shard_state().shard.status().remove(0)
}

/// A deallocation begins at a tick, which a PUT would rarely meet by chance.
fn step_until_space_is_withheld(machine: &mut Machine<'_>) {
    let has_begun = (0..1000).any(|_| {
        machine.step();
        let more_than_fits = CHUNK * usize::from(VALUES);
        machine.shard_state().shard.drive(DriveId(0)).space().allocate(Need::whole(more_than_fits, 1))
            == Err(NoSpace::Withheld)
    });
    assert!(has_begun, "no deallocation began");
}

#[test]
fn all_that_is_freed_is_deallocated_and_no_faster_than_the_rate() {
    let hardware = Hardware::new();
    let (mut machine, mut client) = full_machine(&hardware, 2 << 20);
    let began = machine.record.step.get();
    (0..VALUES).for_each(|key| machine.finish(&mut client, Operation::delete(&[key])));
    assert_eq!(drive(&machine).free_bytes, drive(&machine).capacity_bytes);
    while drive(&machine).deallocation_backlog_bytes > 0 {
        machine.step();
        let milliseconds = machine.record.step.get() - began;
        assert!(
            drive(&machine).deallocated_bytes <= (milliseconds + 750) * (2 << 20) / 1000
                && milliseconds < 20_000
        );
    }
    assert_eq!(drive(&machine).deallocated_bytes, u64::from(VALUES) * MAX_RECORD as u64);
}

#[test]
fn on_a_full_drive_the_room_of_a_deleted_value_takes_the_next_one_at_any_rate() {
    let hardware = Hardware::new();
    for rate in [1, 1 << 30] {
        let (mut machine, mut client) = full_machine(&hardware, rate);
        for key in (0..VALUES).cycle().take(200) {
            machine.finish(&mut client, Operation::delete(&[key]));
            if rate > 1 {
                step_until_space_is_withheld(&mut machine);
            }
            put(&mut machine, &mut client, key);
        }
        let waits: u64 = (0..2)
            .map(|worker| machine.shard_state().counters(WorkerId(worker)).deallocation_waits.get())
            .sum();
        assert!(rate == 1 || waits > 0, "no PUT met a deallocation");
    }
}
