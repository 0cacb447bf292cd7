//! Slots move over RDMA between two nodes, each with one NVMe drive.

use common::cluster::Cluster;
use common::fixture::{KIB, MIB, assert_holds, random_bytes};
use common::ledger::Ledger;
use common::program::{nvmerail, run};
use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::guest::{DRIVES, bind};
use crate::nics::address;

fn move_all_slots(backend: Backend) {
    bind(backend);
    let mut cluster = Cluster::new([0, 1].map(|nic| vec![format!("rdma://{}:7400", address(nic))]).into());
    for (node, drive) in DRIVES.iter().enumerate() {
        cluster.edit_config(node, |text| {
            let text = text.replace("\"drive-00.img\", \"drive-01.img\"", &format!("{drive:?}"));
            format!(
                "backend = '{backend}'\n{}",
                text.replace("workers = 2", "workers = 1").replace("8MiB", "32MiB")
            )
        });
        run(&mut nvmerail(&cluster.folder_of(node), &["format", "-c", "node.toml", "--destroy", drive]))
            .succeeded();
    }
    cluster.start(0);
    cluster.operate(&["rebalance"]).succeeded();
    cluster.start(1);
    assert!((0..2).all(|node| cluster.server(node).status.backend == backend));
    let mut client = cluster.client(Options::new().nics([address(2)]));
    let values =
        [0, 1, 4 * KIB, 65 * KIB, MIB, 5 * MIB + 1].map(|size| (size.to_string(), random_bytes(1, size)));
    values.iter().for_each(|(key, value)| _ = client.put(key, value).unwrap());

    let mut ledger = Ledger::new(48, 32 * KIB);
    std::thread::scope(|scope| {
        let drain = scope.spawn(|| cluster.operate(&["drain", "ash"]).succeeded());
        ledger.write(&mut client, |error| {
            assert!(error.is_none(), "{error:?}");
            !drain.is_finished()
        });
    });
    let learner = cluster.server(1).client(Options::new()).status().unwrap().shards.remove(0);
    assert!(learner.moves.copied_bytes > 6 * MIB as u64, "{:?}", learner.moves);
    cluster.servers[0].take().unwrap().stop();
    values.iter().for_each(|(key, value)| assert_holds(&mut client, key, value));
    ledger.verify(&mut client);
}

#[test]
fn slots_move_between_spdk_nodes() {
    move_all_slots(Backend::Spdk);
}

#[test]
fn slots_move_between_uring_nodes() {
    move_all_slots(Backend::Uring);
}
