//! Slots move and fail over, over RDMA between two nodes, each with one NVMe drive.

use common::cluster::Cluster;
use common::fixture::{KIB, MIB, assert_holds, random_bytes};
use common::ledger::Ledger;
use common::program::{nvmerail, run};
use nvmerail::client::{ErrorKind, Options};
use nvmerail::config::Backend;

use crate::guest::{DRIVES, bind};
use crate::nics::address;
use crate::pci::Pulled;

/// Neither runs yet.
fn two_nodes(backend: Backend) -> Cluster {
    bind(backend);
    let cluster = Cluster::new([0, 1].map(|nic| vec![format!("rdma://{}:7400", address(nic))]).into());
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
    cluster
}

fn move_all_slots(backend: Backend) {
    let mut cluster = two_nodes(backend);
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

#[test]
fn two_copies_on_spdk_nodes_outlast_a_pulled_drive() {
    let mut cluster = two_nodes(Backend::Spdk).replicated(2);
    assert!((0..2).all(|node| cluster.server(node).status.backend == Backend::Spdk));
    let mut client = cluster.client(Options::new().nics([address(2)]));
    let (large, key) = (random_bytes(1, 3 * MIB + 1), cluster.keys_on(1, "large", 1).remove(0));
    client.put(&key, &large).unwrap();

    let (mut ledger, mut writes, mut pulled) = (Ledger::new(48, 32 * KIB), 0, None);
    ledger.write(&mut client, |error| {
        assert!(error.is_none_or(|error| error.kind() == ErrorKind::OutcomeUnknown), "{error:?}");
        writes += 1;
        if writes == 60 {
            pulled = Some(Pulled::new(Backend::Spdk));
        }
        writes < 200
    });
    assert_holds(&mut client, &key, &large);
    ledger.verify(&mut client);
    assert_eq!(cluster.status()["short_slots"], 16_384);

    pulled.take().unwrap().wait_until_gone();
    cluster.settle();
    cluster.servers[0].take().unwrap().stop();
    assert_holds(&mut client, &key, &large);
    ledger.verify(&mut client);
}
