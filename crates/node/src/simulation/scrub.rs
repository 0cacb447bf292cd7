//! How long a pass of the scrub takes. Seconds stand for the days of a large drive, at as many reads a second.

use std::collections::BTreeSet;
use std::time::Duration;

use super::sparse::{NO_SCRUB, Sparse, SparseNode, key};
use crate::config::ScrubPace;
use nvmerail_client::Operation;
use nvmerail_device::PageCount;
use nvmerail_proto::limits::{BLOCK, CHUNK, PAGE};
use nvmerail_store::Layout;

fn layout() -> Layout {
    Layout::plan(PageCount::within(1 << 30), None).unwrap()
}

fn holding(keys: u32, size: usize) -> Sparse {
    let mut node = SparseNode::boot(Sparse::formatted(layout()), NO_SCRUB);
    node.put_all((0..keys).map(key), size);
    node.crash()
}

fn auto(pass_time: Duration) -> ScrubPace {
    ScrubPace { rate: 1 << 20, pass_time: Some(pass_time), ..NO_SCRUB }
}

/// The first pages of the records that have been read.
fn records_read(node: &SparseNode) -> Vec<u64> {
    let data = layout().data();
    node.drive().read_at.range(data.start.0..data.end.0).copied().collect()
}

#[test]
fn a_pass_reads_every_record_in_the_time_that_was_planned_and_that_status_shows() {
    // Those of 30 TB in a week are 50, 730 and 6,200 reads a second.
    for (keys, size, seconds) in [(200, CHUNK, 4), (2920, BLOCK, 4), (24_800, PAGE, 4)] {
        let planned = Duration::from_secs(seconds);
        let mut node = SparseNode::boot(holding(keys, size), auto(planned));
        let took = node.idle_until(planned * 5 / 4, |node| node.status().scrub_passes == 1);
        assert!(took >= planned * 3 / 4, "{took:?} for {keys} keys");
        assert_eq!(records_read(&node).len(), keys as usize);
        assert!(node.status().scrub_pass_s.unwrap().abs_diff(seconds) <= 1, "{:?}", node.status());
    }
}

#[test]
fn behind_a_saturated_drive_a_pass_gives_way_to_clients_and_still_ends_in_twice_the_planned_time() {
    // The first load fills only the drive's queue, and the second the arena as well.
    for (keys, size, clients, speed) in [(2000, PAGE, 8, 4), (300, 2 * BLOCK, 24, 1)] {
        let planned = Duration::from_secs(4);
        let mut node = SparseNode::boot(holding(keys, size), auto(planned));
        node.drive().speed = Some(speed);
        let (mut clients, mut served) = (Vec::from_iter((0..clients).map(|_| node.connect())), 0);
        for client in &mut clients {
            for buffer in client.buffers(16, size).unwrap() {
                client.submit(Operation::get(&key(0), buffer));
            }
        }
        let took = node.idle_until(2 * planned, |node| {
            for client in &mut clients {
                while let Some(done) = client.poll() {
                    done.result.unwrap();
                    served += 1;
                    client.submit(Operation::get(&key(0), done.buffer.unwrap()));
                }
            }
            node.status().scrub_passes == 1
        });
        assert_eq!(records_read(&node).len(), keys as usize);
        assert!(took > planned * 3 / 2 && served > 10 * keys, "{served} GETs in {took:?}");
    }
}

#[test]
fn with_many_reads_in_flight_the_scrub_blames_exactly_the_damaged_key() {
    let mut drive = holding(3000, PAGE);
    // The first value's payload is the last page of the data area.
    drive.written.get_mut(&(layout().data().end.0 - 1)).unwrap()[0] ^= 1;
    let mut node = SparseNode::boot(drive, auto(Duration::from_secs(1)));
    node.idle_until(Duration::from_secs(2), |node| node.status().scrub_passes == 1);
    assert_eq!(node.status().damaged_keys, [nvmerail_proto::text::Escaped(&key(0)).to_string()]);
}

#[test]
fn status_shows_a_longer_pass_where_the_drive_cannot_keep_up_with_the_rate() {
    // One read at a time, and one poll a millisecond.
    let mut node = SparseNode::boot(holding(20_000, 1), ScrubPace { rate: 1 << 40, ..NO_SCRUB });
    let began = node.now();
    node.idle_until(Duration::from_secs(20), |node| node.now() - began > Duration::from_secs(15));
    assert!((18..=22).contains(&node.status().scrub_pass_s.unwrap()), "{:?}", node.status());
}

#[test]
fn a_node_that_restarts_ten_times_in_each_pass_still_reads_every_record_in_the_time_of_two() {
    let (mut drive, mut read) = (holding(2000, 1), BTreeSet::new());
    let pass_time = Duration::from_secs(100);
    for _ in 0..20 {
        let mut node = SparseNode::boot(drive, auto(pass_time));
        let began = node.now();
        node.idle_until(pass_time, |node| node.now() - began >= pass_time / 10);
        assert_eq!(node.status().scrub_passes, 0);
        read.extend(records_read(&node));
        drive = node.crash();
    }
    assert_eq!(read.len(), 2000);
}
