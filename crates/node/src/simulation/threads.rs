//! The same model against a real node: real threads, files and sockets.

use parking_lot::Mutex;
use slab::Slab;

use super::workload::{LARGEST, Workload};
use crate::lifecycle::{Node, Scaffold};
use nvmerail_client::Client;
use nvmerail_proto::limits::{CHUNK, PAGE, narrow};

const OPERATIONS: usize = 4000;
const DEPTH: usize = 3;

fn race(url: &str, workload: &Mutex<Workload>, seed: u64) {
    let (mut client, mut random) = (Client::connect(url).unwrap(), fastrand::Rng::with_seed(seed));
    let names: Vec<_> = workload.lock().names().map(<[u8]>::to_vec).collect();
    let (mut buffers, mut in_flight, mut left) =
        (client.buffers(DEPTH, LARGEST).unwrap(), Slab::new(), OPERATIONS);
    while left > 0 || !in_flight.is_empty() {
        while left > 0
            && in_flight.len() < DEPTH
            && let Some(intent) = { workload.lock().choose(&mut random) }
        {
            let operation = Workload::operation(&intent, &names[intent.key], &mut buffers);
            client.submit(operation.tag(in_flight.insert(intent) as u64));
            left -= 1;
        }
        let Some(done) = client.wait() else {
            std::thread::yield_now();
            continue;
        };
        let error = workload.lock().end(in_flight.remove(narrow(done.tag)), &done);
        assert!(error.is_none(), "{error:?}");
        buffers.extend(done.buffer);
    }
}

#[test]
fn the_histories_of_a_node_with_several_workers_are_linearizable() {
    let folder = tempfile::tempdir().unwrap();
    let scaffold =
        Scaffold::new().drive_size(48 << 20).workers(4).listen(["tcp://127.0.0.1:0".parse().unwrap()]);
    let mut config = scaffold.create(folder.path()).unwrap();
    config.memory.per_worker = 8 << 20;
    let node = Node::start(&config).unwrap();
    let sizes = [vec![CHUNK + 1], [0, 100, PAGE, 70_000].repeat(4)].concat();
    let (url, workload) =
        (node.addresses()[0].to_string(), Mutex::new(Workload::new([8; 4].into_iter(), sizes)));
    std::thread::scope(|scope| {
        let (url, workload) = (&url, &workload);
        (0..4).for_each(|seed| _ = scope.spawn(move || race(url, workload, seed)));
    });
    workload.into_inner().check();
    let status = node.status();
    assert!(status.workers().all(|worker| worker.activity.puts > 0 && worker.activity.gets > 0));
    assert!(status.drives().any(|drive| drive.checkpoints > 0));
}
