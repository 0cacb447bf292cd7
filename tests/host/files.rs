//! Files that are stored in parts.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use common::fixture::{MIB, Site, assert_holds, random_bytes};
use common::program::{Running, nvmerail, wait_for};
use common::resp::{Redis, with_redis};
use nvmerail::client::{Client, Condition, Error, ErrorKind, FileWriter, MAX_PLAIN_FILE, Operation, Stat};
use nvmerail::node::Node;
use nvmerail_proto::parts::{PartList, UPLOADS, UploadId};
use rustix::process::Signal;

use crate::trees::shell;

const SIZE: usize = MAX_PLAIN_FILE + 5 * MIB + 3;

/// With room for two files, but not for three.
fn site() -> Site {
    let mut site = Site::new(&with_redis().drives(2).drive_size(128 << 20));
    site.config.upload_timeout = Duration::from_secs(3);
    site
}

fn store(client: &mut Client, key: &str, bytes: &[u8]) -> Result<Stat, Error> {
    let mut writer = FileWriter::new(key, Condition::Always);
    bytes.chunks(9 * MIB + 1).try_for_each(|chunk| writer.copy_from(client, chunk))?;
    writer.finish(client)
}

fn key_count(node: &Node) -> u64 {
    node.status().drives().map(|drive| drive.keys).sum()
}

#[test]
fn a_large_file_is_one_key_to_every_command_and_an_error_to_a_redis_client() {
    let (site, bytes) = (site(), random_bytes(1, SIZE));
    let (node, mut client) = site.start();
    std::fs::write(site.folder.path().join("big"), &bytes).unwrap();
    let script = "cat big | $0 put dir/big; $0 get dir/big | cmp - big
        echo old >linked; ln linked link; $0 get dir/big linked; cmp link big; rm link linked
        $0 get dir/big --offset 4194300 --length 9MiB | cmp - <(tail -c +4194301 big | head -c 9M)
        $0 get -r dir out >/dev/null; cmp out/big big; $0 put -r out dir >/dev/null; $0 ls --long | awk '{ print $1, $3 }'";
    assert_eq!(shell(&site, &node, script).succeeded().stdout, format!("{SIZE} dir/big\n").as_bytes());
    assert!(node.status().drives().all(|drive| drive.written_bytes > 8 * MIB as u64));
    assert_holds(&mut client, "dir/big", &bytes);
    shell(&site, &node, "$0 put dir/big big --if-absent").failed(1, &["the condition failed"]);

    let mut redis = Redis::to(&node);
    redis.ask("GET dir/big").assert_error("in parts");
    redis.ask("MGET absent dir/big").assert_error("in parts");
    assert_eq!(redis.scan(&[]), [b"dir/big"]);
    assert_eq!(shell(&site, &node, "$0 rm dir/big --json").succeeded().json()["size_bytes"], SIZE);
    assert_eq!(key_count(&node), 0);
}

#[test]
fn no_user_can_store_a_key_that_listings_leave_out() {
    let site = Site::new(&with_redis());
    let (node, mut client) = site.start();
    let (upload, mut redis) = (UploadId([7; 16]), Redis::to(&node));
    for key in [upload.record_key(), upload.part_key(3)] {
        assert_eq!(client.put(&key, b"mine").unwrap_err().kind(), ErrorKind::Invalid);
        redis.call(&[b"SET", &key, b"mine"]).assert_error("reserved for the parts of large files");
    }
    assert_eq!(key_count(&node), 0);

    let similar = [UPLOADS, b"mine"].concat();
    client.put(&similar, b"mine").unwrap();
    assert_eq!(Vec::from_iter(client.list("").map(|entry| entry.unwrap().key)), [similar]);
}

#[test]
fn a_listing_has_the_size_of_a_file_of_any_size() {
    let site = Site::new(&with_redis());
    let (_node, mut client) = site.start();
    let list = PartList { upload: UploadId([1; 16]), size: 5 << 40, part_size: 4 * MIB };
    client.call(Operation::put_part_list(b"huge", &list)).result.unwrap();
    assert_eq!(Vec::from_iter(client.list("").map(|entry| entry.unwrap().size)), [5 << 40]);
    let error = client.get_range("huge", 1 << 40, 1).unwrap_err();
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains("has lost a part"), "{error}");
}

#[test]
fn a_copy_shares_the_parts_until_its_last_key_goes_even_by_a_redis_del_after_a_restart() {
    let (site, bytes) = (site(), random_bytes(2, SIZE));
    let (node, mut client) = site.start();
    store(&mut client, "first", &bytes).unwrap();
    let (first, one_file) = (client.open("first").unwrap().unwrap(), key_count(&node));
    client.copy(&first, "second").and(client.rename(&first, "third")).unwrap();
    assert_eq!((client.stat("first").unwrap(), key_count(&node)), (None, one_file + 1));
    client.remove("second", Condition::Always).unwrap();
    node.stop().unwrap();

    let (node, mut client) = site.start();
    assert_holds(&mut client, "third", &bytes);
    let third = client.open("third").unwrap().unwrap();
    Redis::to(&node).ask("DEL third");
    wait_for("the sweeper", || (key_count(&node) == 0).then_some(()));
    let error = client.read(&third, 0, 9, |_| Ok::<_, Error>(())).unwrap_err();
    assert!(error.to_string().contains("deleted while it was read"), "{error}");
}

#[test]
fn a_file_that_does_not_fit_leaves_the_old_one_and_no_part() {
    let (site, bytes) = (site(), random_bytes(3, SIZE));
    let (node, mut client) = site.start();
    store(&mut client, "file", &bytes).unwrap();
    let one_file = key_count(&node);
    assert_eq!(store(&mut client, "file", &vec![0; 3 * SIZE]).unwrap_err().kind(), ErrorKind::Full);
    wait_for("the room", || (key_count(&node) == one_file).then_some(()));
    assert_holds(&mut client, "file", &bytes);
}

#[test]
fn a_writer_that_is_killed_or_stopped_loses_its_parts_and_one_that_waits_for_its_input_does_not() {
    let (site, old, new) = (site(), random_bytes(4, SIZE), random_bytes(5, SIZE));
    let (node, mut client) = site.start();
    store(&mut client, "file", &old).unwrap();
    let (one_file, url) = (key_count(&node), node.addresses()[0].to_string());
    let begin = || {
        let (output, mut input) = std::io::pipe().unwrap();
        let writer = Running::spawn(
            nvmerail(site.folder.path(), &["put", "file", "-s", &url]).stdin(Stdio::from(output)),
        );
        input.write_all(&new).unwrap();
        wait_for("its parts", || (key_count(&node) > one_file + 9).then_some(()));
        (writer, input)
    };
    for signal in [Signal::KILL, Signal::STOP] {
        let (writer, input) = begin();
        writer.signal(signal);
        wait_for("the sweeper", || (key_count(&node) == one_file).then_some(()));
        drop(input);
        if signal == Signal::STOP {
            writer.signal(Signal::CONT);
            writer.finish().failed(1, &["\"file\" is unchanged"]);
        }
        wait_for("its late parts", || (key_count(&node) == one_file).then_some(()));
        assert_holds(&mut client, "file", &old);
    }

    let (writer, input) = begin();
    // The sweeper takes as long to give up on a record that no one keeps open.
    let abandoned = UploadId([7; 16]).record_key();
    client.call(Operation::put_upload(&abandoned, vec![1].into(), 1)).result.unwrap();
    wait_for("the timeout", || client.stat(&abandoned).unwrap().is_none().then_some(()));
    drop(input);
    writer.finish().succeeded();
    assert_holds(&mut client, "file", &new);
    assert_eq!(client.list(UPLOADS).count() as u64, one_file - 1);
}
