//! The reference deployment in small: 4 nodes of 2 shards, each on a NIC of its own, and a client
//! with two more. Other tests that pull a cable share this guest.

mod moves;
mod wire;

use std::fs;

use common::cluster::Cluster;
use common::fixture::{KIB, MIB, assert_holds, random_bytes};
use common::ledger::{Ledger, key_name};
use common::program::{Server, wait_for};
use nvmerail::client::{Client, Error, ErrorKind, Operation, Options};
use rustix::process::Signal;

use crate::guest::{Undo, run_on, shell, site_on};
use crate::nics::{self, address, objects};

const NODES: usize = 4;
const SHARDS: usize = 2 * NODES;
const WORKERS: usize = 2;
const CLIENT_NICS: [usize; 2] = [SHARDS, SHARDS + 1];
const SIZE: usize = 32 * KIB;

type Values = Vec<(String, Vec<u8>)>;

/// Twelve for each node, by node.
fn store(cluster: &Cluster, client: &mut Client) -> Vec<Values> {
    let value = |key: String| {
        let bytes = random_bytes(fastrand::u64(..), SIZE);
        client.put(&key, &bytes).unwrap();
        (key, bytes)
    };
    let keys = (0..NODES).flat_map(|node| cluster.keys_on(node, "k", 12));
    keys.map(value).collect::<Vec<_>>().chunks(12).map(<[_]>::to_vec).collect()
}

/// Reads them all at once, four times over. `meanwhile` runs once the reads are on their way.
/// Returns how many ended on each of the client's NICs.
fn read_all(client: &mut Client, values: &[(String, Vec<u8>)], meanwhile: impl FnOnce()) -> [usize; 2] {
    let buffers = client.buffers(4 * values.len(), SIZE).unwrap();
    for ((place, (key, _)), buffer) in values.iter().enumerate().cycle().zip(buffers) {
        client.submit(Operation::get(key.as_bytes(), buffer).tag(place as u64));
    }
    client.flush();
    meanwhile();
    let mut by_nic = [0; 2];
    while let Some(done) = client.wait() {
        let (key, bytes) = &values[usize::try_from(done.tag).unwrap()];
        let len = done.result.unwrap().len;
        assert!(done.buffer.unwrap()[..len] == bytes[..], "{key} came back changed");
        by_nic[done.nic.unwrap()] += 1;
    }
    by_nic
}

/// Each worker must have one completion queue, and a queue pair to each of the client's NICs.
fn await_queues(cluster: &Cluster, client: &mut Client, client_nics: &[usize]) {
    wait_for("the client's connections", || {
        client.flush();
        (client.max_in_flight() == SHARDS * WORKERS * client_nics.len() * 128).then_some(())
    });
    let of_nodes = |kind, each: usize| {
        let shards = (0..NODES).flat_map(|node| &cluster.server(node).status.shards);
        let workers = shards.flat_map(|shard| shard.workers.iter().map(|_| shard.number));
        let expected: Vec<_> = workers.map(|nic| (each, nic)).collect();
        wait_for(&format!("{each} of {kind} for each worker"), || {
            let found: Vec<_> = objects(kind).into_iter().filter(|&(nic, _)| nic < SHARDS).collect();
            let by_thread = found.chunk_by(|one, other| one == other).map(|own| (own.len(), own[0].0));
            by_thread.eq(expected.iter().copied()).then_some(())
        });
    };
    of_nodes("qp", client_nics.len());
    of_nodes("cq", 1);
    let own: Vec<_> = objects("qp").into_iter().map(|(nic, _)| nic).filter(|&nic| nic >= SHARDS).collect();
    let expected = client_nics.iter().flat_map(|&nic| [nic; SHARDS * WORKERS]);
    assert_eq!(own, expected.collect::<Vec<_>>());
}

fn every_nic_and_worker_carries_traffic(cluster: &Cluster, client: &mut Client) -> Vec<Values> {
    let before: Vec<_> = (0..SHARDS + 2).map(nics::traffic).collect();
    let values = store(cluster, client);
    assert!(!read_all(client, &values.concat(), || ()).contains(&0));
    for (nic, before) in before.into_iter().enumerate() {
        let grown = nics::traffic(nic).into_iter().zip(before).map(|(now, then)| now - then);
        assert!(grown.min() > Some(SIZE as u64), "NIC {nic} did not carry a value each way");
    }
    for node in client.cluster_status().unwrap().nodes {
        for work in node.status.unwrap().workers().map(|worker| &worker.activity) {
            assert!(
                work.bytes_in > 0 && work.bytes_out > 0 && work.redirects == 0,
                "{}: {work:?}",
                node.name
            );
        }
    }
    values
}

/// Writes until 40 have ended after `fault`.
fn write_through(ledger: &mut Ledger, client: &mut Client, fault: impl FnOnce(), validate: impl Fn(&Error)) {
    let (mut fault, mut ended) = (Some(fault), 0);
    ledger.write(client, |error| {
        assert!(error.is_none() || fault.is_none(), "{error:?}");
        error.into_iter().for_each(&validate);
        ended += 1;
        fault.take_if(|_| ended == 20).into_iter().for_each(|fault| fault());
        ended < 60
    });
}

fn a_dead_node_costs_only_its_keys(cluster: &mut Cluster, client: &mut Client, values: &[Values]) {
    let (mut ledger, names_it) =
        (Ledger::new(48, SIZE), |error: &Error| assert!(error.to_string().contains("node cedar"), "{error}"));
    write_through(&mut ledger, client, || cluster.kill(2), names_it);
    for (key, _) in &values[2] {
        let error = wait_for("the last connection to be found dead", || {
            client.get(key).err().inspect(names_it).filter(|error| error.kind() != ErrorKind::Connection)
        });
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
    read_all(client, &[0, 1, 3].map(|node| values[node].clone()).concat(), || ());

    cluster.start(2);
    await_queues(cluster, client, &CLIENT_NICS);
    values[2].iter().for_each(|(key, bytes)| assert_holds(client, key, bytes));
    ledger.verify(client);
    (0..48).for_each(|key| _ = client.delete(key_name(key)).unwrap());
}

fn the_client_carries_on_without_a_nic(cluster: &Cluster, client: &mut Client, values: &Values) {
    let [kept, lost] = CLIENT_NICS;
    let plug = || Undo(format!("rdma link add rxe{lost} type rxe netdev lab{lost}"));
    // The removal returns only once the client has let go of the NIC.
    let unplug = || std::thread::spawn(move || shell(&format!("rdma link del rxe{lost}")));

    // With its cable out first, the reads that took this NIC are sure to be caught on it.
    let (replug, mut removal) = (plug(), None);
    let cable = Undo(format!("ip link set port{lost} up"));
    shell(&format!("ip link set port{lost} down"));
    let by_nic = read_all(client, values, || removal = Some(unplug()));
    assert_eq!(by_nic, [4 * values.len(), 0]);
    removal.take().unwrap().join().unwrap();
    let errors = wait_for("the NIC to be missed", || {
        client.flush();
        Some(client.connection_errors()).filter(|errors| !errors.is_empty())
    });
    assert!(errors.iter().all(|error| error.to_string().contains(&address(lost))), "{errors:?}");
    drop((cable, replug));
    wait_for("the NIC to carry reads again", || (read_all(client, values, || ())[1] > 0).then_some(()));

    let (replug, mut ledger) = (plug(), Ledger::new(48, SIZE));
    let is_in_doubt = |error: &Error| assert_eq!(error.kind(), ErrorKind::OutcomeUnknown, "{error}");
    write_through(&mut ledger, client, || removal = Some(unplug()), is_in_doubt);
    removal.unwrap().join().unwrap();
    ledger.verify(client);
    assert!(!fs::exists(format!("/sys/class/infiniband/rxe{lost}")).unwrap());
    assert_eq!(client.max_in_flight(), SHARDS * WORKERS * 128);
    assert_eq!(objects("qp").iter().filter(|&&(nic, _)| nic == kept).count(), SHARDS * WORKERS);
    drop(replug);
    // Also, the nodes have let go of the queue pairs whose end they never heard of.
    await_queues(cluster, client, &CLIENT_NICS);
}

#[test]
fn a_client_with_two_nics_uses_all_of_four_nodes_and_outlives_a_node_and_a_nic() {
    let urls = |node: usize| (0..2).map(|own| format!("rdma://{}:7400", address(2 * node + own))).collect();
    let mut cluster = Cluster::new((0..NODES).map(urls).collect()).started();
    let mut client = cluster.client(Options::new().nics(CLIENT_NICS.map(|nic| format!("rxe{nic}"))));
    await_queues(&cluster, &mut client, &CLIENT_NICS);
    let values = every_nic_and_worker_carries_traffic(&cluster, &mut client);
    a_dead_node_costs_only_its_keys(&mut cluster, &mut client, &values);
    the_client_carries_on_without_a_nic(&cluster, &mut client, &values.concat());
}

#[test]
fn a_cache_evicts_nothing_for_an_rdma_put_whose_bytes_never_arrive() {
    shell("truncate -s 16M /tmp/cache.img");
    let site = site_on(&["/tmp/cache.img"], 1, "when_full = \"evict\"");
    run_on(&site, "format").succeeded();
    let server = Server::start(site.folder.path());
    let [mut local, mut remote] = [0, 1].map(|nic| server.client(Options::new().nics([address(nic)])));
    let (value, size) = (random_bytes(0, MIB), 8 * MIB);
    (0..8).for_each(|key| _ = local.put(key.to_string(), &value).unwrap());
    let before = local.status().unwrap().shards.remove(0).drives.remove(0);
    assert!(before.evictions == 0 && before.free_bytes < size as u64, "{before:?}");

    // The request reaches the node's NIC, but the cable is gone before the node can read the value.
    let buffer = remote.buffers(1, size).unwrap().remove(0);
    server.process.signal(Signal::STOP);
    shell(&format!("while grep -qv ') T ' /proc/{}/task/*/stat; do sleep 0.1; done", server.process.id()));
    remote.submit(Operation::put(b"large", buffer, size));
    remote.flush();
    shell("sleep 1; ip link set port1 down");
    let _cable = Undo("ip link set port1 up".to_owned());
    server.process.signal(Signal::CONT);

    let status = wait_for("the PUT to begin, and its connection to fail", || {
        let status = local.status().unwrap();
        let work = &status.shards[0].workers[0].activity;
        ((work.puts, work.connections) == (9, 1)).then_some(status)
    });
    assert_eq!(status.shards[0].drives[0].evictions, 0);
    (0..8).for_each(|key| assert_holds(&mut local, &key.to_string(), &value));
    server.stop();
}
