//! All three transports on one node, and a cache, on NVMe drives.

use common::fixture::{KIB, MIB, assert_holds, connect, random_bytes};
use common::program::Server;
use common::resp::{Redis, Reply};
use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::guest::{RDMA, format, formatted_site};

fn a_value_reads_back_over_every_transport(backend: Backend) {
    let mut site = formatted_site(backend, 1, "when_full = \"evict\"");
    let all = format!("{RDMA}\", \"tcp://127.0.0.1:0\", \"redis://127.0.0.1:0");
    site.edit(|text| text.replace(RDMA, &all).replace("4096", "8"));
    format(&site);
    let server = Server::start(site.folder.path());
    assert_eq!(server.status.backend, backend);
    let listen = &server.status.shards[0].listen;
    let mut native = [0, 1].map(|place| connect(&listen[place].to_string(), &site.config, Options::new()));
    let mut redis = Redis::among(listen);
    let mut stored = 0;
    for size in [0, 1, 3900, 4 * KIB, 4 * KIB + 1, 64 * KIB + 1, MIB, 2 * MIB + 1] {
        for writer in 0..3 {
            let (key, value) = (format!("{size}/{writer}"), random_bytes(stored, size));
            match native.get_mut(writer) {
                Some(client) => _ = client.put(&key, &value).unwrap(),
                None => assert_eq!(redis.call(&[b"SET", key.as_bytes(), &value]), Reply::ok()),
            }
            native.iter_mut().for_each(|client| assert_holds(client, &key, &value));
            assert_eq!(redis.ask(&format!("GET {key}")), Reply::Bulk(value));
            stored += 1;
        }
    }
    let status = native[0].status().unwrap();
    assert!(status.drives().all(|drive| drive.keys <= 8));
    assert_eq!(status.drives().map(|drive| drive.keys + drive.evictions).sum::<u64>(), stored);
    server.stop();
}

#[test]
fn uring_serves_a_cache_over_rdma_tcp_and_redis_alike() {
    a_value_reads_back_over_every_transport(Backend::Uring);
}

#[test]
fn spdk_serves_a_cache_over_rdma_tcp_and_redis_alike() {
    a_value_reads_back_over_every_transport(Backend::Spdk);
}
