//! Files in parts, on a node that has only RDMA.

use std::time::Duration;

use common::fixture::{MIB, Site, connect, random_bytes, scaffold};
use common::program::wait_for;
use nvmerail::client::{Condition, Error, FileWriter, MAX_PLAIN_FILE, Options};
use nvmerail::node::Node;

#[test]
fn a_file_moves_over_rdma_and_the_sweeper_reaches_a_wildcard_listener() {
    let mut site = Site::new(&scaffold().drive_size(64 << 20).listen(["rdma://0.0.0.0:0".parse().unwrap()]));
    site.config.upload_timeout = Duration::from_secs(20);
    let node = Node::start(&site.config).unwrap();
    let url = node.addresses()[0].to_string().replace("0.0.0.0", "192.0.2.1");
    let (mut client, bytes) =
        (connect(&url, &site.config, Options::new()), random_bytes(1, MAX_PLAIN_FILE + MIB));

    let mut writer = FileWriter::new("file", Condition::Always);
    writer.copy_from(&mut client, &bytes[..]).unwrap();
    writer.finish(&mut client).unwrap();
    let (file, mut tail) = (client.open("file").unwrap().unwrap(), Vec::new());
    let keep = |piece: &[u8]| {
        tail.extend_from_slice(piece);
        Ok::<_, Error>(())
    };
    client.read(&file, 55 << 20, u64::MAX, keep).unwrap();
    assert!(tail == bytes[55 << 20..]);

    client.delete("file").unwrap();
    wait_for("the sweeper", || node.status().drives().all(|drive| drive.keys == 0).then_some(()));
}
