//! Placement on the sysfs trees of two-socket machines.

use super::*;
use nvmerail_sys::host::fake::{ALTERNATING, BY_SOCKET, Board, GEN4_X4, Numbering, THREADS_ADJACENT};

/// A shard's NUMA node and CPUs.
type Placed = (Option<usize>, Vec<usize>);

struct Machine(Board, Topology);

impl Machine {
    /// Socket N has the NIC `ethN`, and `nvmeNn1` with the number 259:N.
    fn new(numbering: Numbering) -> Self {
        let mut board = Board::numbered(numbering);
        for node in 0..2 {
            board.nic(&format!("eth{node}"), node, GEN4_X4, 25);
            board.drive(node, GEN4_X4);
        }
        let topology = board.topology();
        Self(board, topology)
    }

    /// Also returns the notes.
    fn place(&self, allowed: &[usize], shards: &[TestShard]) -> (Vec<Placed>, Vec<String>) {
        let shards: Vec<_> = shards.iter().enumerate().map(|(number, shard)| shard.devices(number)).collect();
        let mut notes = Vec::new();
        let placements = place(&self.1, allowed, &shards, &mut notes).unwrap();
        let ids =
            |placement: &Placement| (placement.numa_node, placement.cpus.iter().map(|cpu| cpu.id).collect());
        (placements.iter().map(ids).collect(), notes)
    }
}

struct TestShard {
    config: ShardConfig,
    nic: Option<usize>,
    drives: Vec<usize>,
}

fn shard(workers: usize, nic: Option<usize>, drives: &[usize]) -> TestShard {
    TestShard {
        config: ShardConfig { workers: Some(workers), ..ShardConfig::default() },
        nic,
        drives: drives.to_vec(),
    }
}

fn on_socket(socket: usize, workers: usize) -> TestShard {
    shard(workers, Some(socket), &[socket])
}

fn pinned(socket: usize, cpus: &[usize]) -> TestShard {
    TestShard {
        config: ShardConfig { cpus: Some(cpus.to_vec()), ..ShardConfig::default() },
        ..on_socket(socket, 0)
    }
}

impl TestShard {
    fn devices(&self, number: usize) -> ShardDevices<'_> {
        let nic = |socket| (format!("NIC eth{socket}"), Attachment::Interface(format!("eth{socket}")));
        let drive = |&socket: &usize| {
            (
                format!("drive d{socket}"),
                Attachment::Block(rustix::fs::makedev(259, nvmerail_proto::limits::narrow(socket))),
            )
        };
        let (nics, drives) =
            (self.nic.map(nic).into_iter().collect(), self.drives.iter().map(drive).collect());
        ShardDevices { number, config: &self.config, nics, drives }
    }
}

fn all() -> Vec<usize> {
    (0..16).collect()
}

#[track_caller]
fn assert_notes(notes: &[String], expected: &[&str]) {
    let is_match =
        notes.len() == expected.len() && notes.iter().zip(expected).all(|(note, e)| note.contains(e));
    assert!(is_match, "{notes:?}");
}

#[test]
fn workers_go_to_their_devices_off_cpu_0_and_off_each_other_s_hyperthreads() {
    for (numbering, first, second) in [
        (BY_SOCKET, [4, 5, 6, 7], [1, 2, 3, 8]),
        (ALTERNATING, [1, 3, 5, 7], [2, 4, 6, 8]),
        (THREADS_ADJACENT, [8, 10, 12, 14], [2, 4, 6, 1]),
    ] {
        let (placements, notes) = Machine::new(numbering).place(&all(), &[on_socket(1, 4), on_socket(0, 4)]);
        assert_eq!(placements, [(Some(1), first.to_vec()), (Some(0), second.to_vec())]);
        assert_notes(&notes, &[]);
    }
}

#[test]
fn a_shard_that_outgrows_its_socket_takes_hyperthreads_then_cpu_0_then_what_others_leave() {
    let machine = Machine::new(BY_SOCKET);
    let (placements, notes) = machine.place(&all(), &[on_socket(0, 8)]);
    assert_eq!(placements[0].1, [1, 2, 3, 8, 9, 10, 11, 0]);
    assert_notes(&notes, &["share the hyperthreads"]);

    let (placements, notes) = machine.place(&all(), &[on_socket(0, 10), on_socket(1, 7)]);
    assert_eq!((&placements[0].1[8..], &placements[1].1[..]), (&[15, 1][..], &[4, 5, 6, 7, 12, 13, 14][..]));
    assert_notes(&notes, &["shard 0 is split across NUMA nodes: it belongs on node 0", "share a CPU ([1])"]);
}

#[test]
fn named_cpus_are_kept_for_their_shard_and_draw_a_warning_on_the_wrong_socket() {
    let (placements, notes) = Machine::new(BY_SOCKET).place(&all(), &[on_socket(1, 2), pinned(0, &[2, 12])]);
    assert_eq!(placements, [(Some(1), vec![5, 6]), (Some(0), vec![2, 12])]);
    assert_notes(
        &notes,
        &["shard 1 is split across NUMA nodes: it belongs on node 0, but has workers on CPUs [12]"],
    );
}

#[test]
fn a_shard_with_devices_on_both_sockets_follows_its_nic_or_most_of_its_drives() {
    let shards = [shard(1, Some(1), &[0, 0]), shard(1, None, &[0, 1, 1])];
    let (placements, notes) = Machine::new(BY_SOCKET).place(&all(), &shards);
    assert_eq!(placements, [(Some(1), vec![4]), (Some(1), vec![5])]);
    assert_notes(&notes, &["(drive d0, drive d0 on node 0; NIC eth1 on node 1)", "shard 1 is split"]);
}

#[test]
fn shards_whose_devices_have_no_place_each_take_the_emptiest_socket() {
    let machine = Machine::new(ALTERNATING);
    let (placements, notes) = machine.place(&all(), &[shard(2, None, &[]), shard(2, None, &[])]);
    assert_eq!((placements, notes), (vec![(None, vec![2, 4]), (None, vec![1, 3])], vec![]));
    assert_eq!(machine.place(&all(), &[shard(2, None, &[]), on_socket(0, 2)]).0[0], (None, vec![1, 3]));
}

#[test]
fn only_cpus_in_the_affinity_mask_are_used() {
    let machine = Machine::new(BY_SOCKET);
    let (placements, notes) = machine.place(&[0, 1, 2], &[on_socket(1, 2)]);
    assert_eq!(placements, [(Some(1), vec![1, 2])]);
    assert_notes(&notes, &["belongs on node 1, but has workers on CPUs [1, 2]"]);
    let refused = place(&machine.1, &[0, 2], &[pinned(0, &[1]).devices(0)], &mut Vec::new());
    let said = refused.unwrap_err().to_string();
    assert!(said.contains("CPU 1") && said.contains("[0, 2]"), "{said}");
}

#[test]
fn without_sysfs_cpu_0_is_still_the_last_resort() {
    let (placements, notes) =
        Machine(Board::new(), Topology::under("/dev/null")).place(&[0, 2, 5], &[on_socket(0, 4)]);
    assert_eq!(placements, [(None, vec![2, 5, 0, 2])]);
    assert_notes(&notes, &["share a CPU"]);
}

#[test]
fn virtual_devices_are_where_the_real_ones_below_them_are() {
    let machine = Machine::new(BY_SOCKET);
    let (net, block) = ("devices/virtual/net", "devices/virtual/block");
    for (path, target) in [
        ("class/net/bond0", format!("{net}/bond0")),
        (&format!("{net}/bond0/lower_eth0"), "class/net/eth0".to_owned()),
        (&format!("{net}/bond0/lower_eth1"), "class/net/eth1".to_owned()),
        ("class/net/vlan7", format!("{net}/vlan7")),
        (&format!("{net}/vlan7/lower_eth1"), "class/net/eth1".to_owned()),
        ("class/net/lo", format!("{net}/lo")),
        ("dev/block/253:0", format!("{block}/dm-0")),
        (&format!("{block}/dm-0/slaves/nvme1n1"), "dev/block/259:1".to_owned()),
        ("dev/block/259:7", "devices/virtual/nvme-subsystem/s1/nvme9n1/nvme9n1p1".to_owned()),
        ("devices/virtual/nvme-subsystem/s1/nvme9n1/device", "devices/virtual/nvme-subsystem/s1".to_owned()),
        ("devices/virtual/nvme-subsystem/s1/nvme1", "dev/block/259:1/..".to_owned()),
    ] {
        machine.0.link(path, &target);
    }
    machine.0.write("dev/block/259:7/partition", "1");
    for drive_or_port in ["../../..", "../../../.."] {
        machine.0.write(&format!("dev/block/259:0/{drive_or_port}/numa_node"), "-1");
    }
    let nic = |name: &str| Attachment::Interface(name.to_owned());
    let disk = |major, minor| Attachment::Block(rustix::fs::makedev(major, minor));
    for (attachment, expected) in [
        (nic("bond0"), &[0, 1][..]),
        (nic("vlan7"), &[1]),
        (nic("lo"), &[]),
        (disk(259, 1), &[1]),
        (disk(253, 0), &[1]),
        (disk(259, 7), &[1]),
        (disk(259, 0), &[]),
    ] {
        assert_eq!(Vec::from_iter(machine.1.numa_nodes(&attachment)), expected, "{attachment:?}");
    }
}
