use super::*;
use crate::simulation::device::SimulatedDisk;
use crate::simulation::run_seeds_with;
use nvmerail_device::DriveId;
use nvmerail_store::{Members, Superblock};

#[test]
fn no_seed_loses_or_hides_a_key_that_moves() {
    let expected = [
        "swaps",
        "swaps that lost a race",
        "swaps that landed after their sender had gone",
        "late swaps that were fenced off",
        "plans that replaced others",
        "additions of drives",
        "removals of drives",
        "drives that came back",
        "partitions",
        "stalls of etcd",
        "crashes of a learner",
        "crashes of a source while it was copied",
        "crashes of a source while it paused",
        "crashes of a source while it gave slots up",
        "crashes of a source after the swap",
        "crashes while drives copied",
        "crashes while a resize paused",
        "crashes while drives switched",
    ];
    run_seeds_with(0..400, &expected, Simulator::new, |simulator, seed| simulator.run(seed, Theme::Moves));
}

#[test]
fn no_seed_loses_or_hides_a_key_that_has_backups() {
    let expected = [
        "failovers",
        "backups that were dropped",
        "learners that were promoted",
        "handovers",
        "rebuilds",
        "planned stops",
        "changes of the number of copies",
        "replaced drives",
        "additions of drives",
        "drives that came back",
        "crashes while slots were taken over",
    ];
    run_seeds_with(0..200, &expected, Simulator::new, |simulator, seed| simulator.run(seed, Theme::Backups));
}

#[test]
fn no_run_of_failovers_loses_a_write_or_serves_a_stale_one() {
    let expected = [
        "failovers during a repair",
        "paused nodes",
        "one-way partitions",
        "stalls of etcd",
        "pulled drives",
    ];
    run_seeds_with(0..40, &expected, Simulator::new, |simulator, seed| simulator.run(seed, Theme::Failovers));
}

#[test]
fn a_backup_that_takes_over_too_early_loses_no_write_and_causes_no_stale_read() {
    run_seeds_with(0..60, &["failovers"], Simulator::new, |simulator, seed| {
        simulator.run(seed, Theme::FalseSuspicions)
    });
}

#[test]
fn no_move_or_failover_changes_when_a_key_expires_or_brings_it_back() {
    let expected = ["failovers", "handovers", "additions of drives", "crashes after keys expired"];
    run_seeds_with(0..160, &expected, Simulator::new, |simulator, seed| {
        simulator.run_changed(seed, if seed % 2 == 0 { Theme::Moves } else { Theme::Backups }, |scenario| {
            (scenario.when_full, scenario.has_expiry) = (WhenFull::Refuse, true);
        })
    });
}

#[test]
fn no_client_sees_damage_that_another_copy_can_repair() {
    run_seeds_with(0..40, &["repaired values"], Simulator::new, |simulator, seed| {
        simulator.run(seed, Theme::Damage)
    });
}

#[test]
fn slow_learners_of_one_source_all_come_to_an_end() {
    let slow = |seed| Simulator::new().run_changed(seed, Theme::Moves, |scenario| scenario.move_rate = 1400);
    assert!((0..6).filter(|&seed| slow(seed).contains_key("handovers")).count() > 0);
}

#[test]
fn a_purge_goes_back_for_slots_that_were_kept_while_it_passed_them() {
    let hardware = Hardware::new();
    for steps in 1..8 {
        let mut random = fastrand::Rng::with_seed(steps);
        let layouts = vec![layout(2000, 12, 256)];
        let mut machine =
            Machine::new(Scenario { layouts, workers: 1, ..scenario(&mut random) }, random, &hardware);
        assert!(machine.boot(usize::MAX));
        let mut client = machine.connect(Duration::from_secs(3600));
        for key in 0..100 {
            let buffer = client.buffers(1, PAGE).unwrap().remove(0);
            machine.finish(&mut client, Operation::put(&[key], buffer, 1));
        }
        for (kept, steps) in
            [(SlotSet::default(), steps), (SlotSet::all(), steps), (SlotSet::default(), 20_000)]
        {
            machine.shard_state().reroute(|routing| routing.kept = Some(kept));
            (0..steps).for_each(|_| machine.step());
        }
        assert_eq!(machine.shard_state().shard.status()[0].keys, 0, "after {steps} steps");
    }
}

#[test]
fn the_take_out_of_a_drive_stands_if_only_some_others_have_recorded_that_it_was_called_off() {
    let (hardware, mut random) = (Hardware::new(), fastrand::Rng::with_seed(1));
    let cache = Scenario { when_full: WhenFull::Evict, ..scenario(&mut random) };
    let mut machine = Machine::new(cache, random, &hardware);
    assert!(machine.boot(usize::MAX));
    machine.crash(false);
    for (drive, is_called_off) in [(0, false), (1, true)] {
        let disk = &mut SimulatedDisk {
            media: Rc::clone(&machine.media),
            id: DriveId(drive),
            ios_until_crash: usize::MAX,
        };
        let mut own = Superblock::read(disk).unwrap();
        let without = own.members.without(&[2]);
        own.members =
            if is_called_off { Members { epoch: without.epoch + 1, ..own.members } } else { without };
        own.write(disk).unwrap();
    }
    assert!(machine.boot(usize::MAX));
    assert_eq!(Vec::from_iter(machine.shard_state().shard.positions()), [0, 1]);
}
