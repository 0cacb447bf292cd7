//! Values of up to 64 KiB, which have no header page.

use common::fixture::{KIB, Site, assert_holds, random_bytes, scaffold};
use common::program::{nvmerail, run, wait_for};
use nvmerail::client::{Client, DriveStatus, ErrorKind, Operation};
use nvmerail::config::Verify;
use nvmerail::node::Node;

use crate::repair::flip_bit;

const DRIVE: u64 = 64 << 20;

fn drive(node: &Node) -> DriveStatus {
    node.status().shards.remove(0).drives.remove(0)
}

/// A drive that is full of values of 4 KiB, and their number. They lie in the order of their keys.
fn full_site() -> (Site, u64) {
    let mut site = Site::new(&scaffold().drives(1).workers(1).drive_size(DRIVE));
    site.config.scrub.rate = Some(0);
    let (node, mut client) = site.start();
    let (pages, mut buffers) = (drive(&node).free_bytes / 4096, client.buffers(64, 4 * KIB).unwrap());
    for batch in Vec::from_iter(0..pages).chunks(buffers.len()) {
        for (key, buffer) in batch.iter().zip(buffers.drain(..batch.len())) {
            client.submit(Operation::put(key.to_string().as_bytes(), buffer, 4 * KIB));
        }
        buffers.extend(
            std::iter::from_fn(|| client.wait())
                .map(|done| done.result.map(|_| done.buffer.unwrap()).unwrap()),
        );
    }
    assert_eq!(client.put("one more", b"x").unwrap_err().kind(), ErrorKind::Full);
    (site, pages)
}

fn delete_every_other(client: &mut Client, keys: u64) {
    (0..keys).step_by(2).for_each(|key| client.submit(Operation::delete(key.to_string().as_bytes())));
    std::iter::from_fn(|| client.wait()).for_each(|done| _ = done.result.unwrap());
}

#[test]
fn values_of_4_kib_fill_over_80_percent_of_a_drive_and_a_read_moves_4_kib() {
    let (site, keys) = full_site();
    assert!(keys * 4096 * 100 / DRIVE >= 80, "{keys} values");
    let (node, mut client) = site.start();
    (0..100).for_each(|key| assert_holds(&mut client, &key.to_string(), &[0; 4 * KIB]));
    // The superblocks are read too, a page at a time.
    let drive = drive(&node);
    assert!(drive.reads >= 100 && drive.read_bytes == 4096 * drive.reads, "{drive:?}");
}

#[test]
fn every_scattered_free_page_serves_values_of_up_to_64_kib_and_status_shows_that_no_larger_one_fits() {
    let (site, keys) = full_site();
    let (node, mut client) = site.start();
    delete_every_other(&mut client, keys);
    assert_eq!(
        (drive(&node).free_bytes, drive(&node).free_bytes_for_large_values),
        (keys.div_ceil(2) * 4096, 0)
    );
    let refusal = client.put("large", &[1; 64 * KIB + 1]).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Full);
    assert!(refusal.to_string().contains("the 0 B that is free for values over 64 KiB"), "{refusal}");

    let mut stored = Vec::new();
    for size in [64 * KIB, 64 * KIB - 1, 4 * KIB + 1, 4 * KIB].into_iter().cycle() {
        let size = size.min(usize::try_from(drive(&node).free_bytes).unwrap());
        if size == 0 {
            break;
        }
        let (key, value) = (format!("new/{}", stored.len()), random_bytes(stored.len() as u64, size));
        client.put(&key, &value).unwrap();
        stored.push((key, value));
    }
    drop(node);
    let (_node, mut client) = site.start();
    stored.iter().for_each(|(key, value)| assert_holds(&mut client, key, value));
    let range = client.get_range("new/0", 10_000, 30_000).unwrap().unwrap();
    assert!(range.bytes == stored[0].1[10_000..40_000]);
}

#[test]
fn damage_in_any_extent_of_a_scattered_value_is_found_by_a_get_by_the_scrub_and_by_check() {
    let ((mut site, keys), values) = (full_site(), [1, 2].map(|seed| random_bytes(seed, 40 * KIB)));
    let (node, mut client) = site.start();
    delete_every_other(&mut client, keys);
    client.put("sound", &values[0]).unwrap();
    client.put("damaged", &values[1]).unwrap();
    drop(node);
    flip_bit(&site, 0, &values[1][36 * KIB..][..32]);

    let report =
        run(&mut nvmerail(site.folder.path(), &["check", "--json", "-c", "node.toml"])).failed(1, &[]).json();
    let damaged = &report["drives"][0]["damaged"];
    assert!(damaged.as_array().unwrap().len() == 1 && damaged[0]["key"] == "damaged", "{report}");

    site.config.scrub.rate = Some(1 << 40);
    let (node, mut client) = site.start();
    wait_for("a pass", || (drive(&node).scrub_passes > 0).then_some(()));
    assert_eq!(drive(&node).damaged_keys, ["damaged"]);
    assert_eq!(client.get_range("damaged", 0, 1).unwrap_err().kind(), ErrorKind::Corrupt);
    assert_holds(&mut client, "sound", &values[0]);
}

#[test]
fn a_lost_write_of_a_value_that_ends_in_its_own_crc_is_an_error_whatever_the_node_verifies() {
    let [old, new] = [1, 2].map(|seed| {
        let body = random_bytes(seed, 4 * KIB - 4);
        [&body[..], &crc_fast::crc32_iscsi(&body).to_le_bytes()].concat()
    });
    let mut site = Site::holding(&scaffold().drives(1), "key", &new);
    let path = site.folder.path().join("drive-0.img");
    let mut image = std::fs::read(&path).unwrap();
    image.chunks_mut(4 * KIB).find(|page| **page == new).unwrap().copy_from_slice(&old);
    std::fs::write(path, image).unwrap();
    for verify in [Verify::Crc, Verify::Touch, Verify::Off] {
        site.config.verify = verify;
        let (_node, mut client) = site.start();
        assert_eq!(client.get("key").unwrap_err().kind(), ErrorKind::Corrupt);
    }
}
