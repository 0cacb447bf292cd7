//! Clients that read, write and list while something is done to their cluster.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use common::cluster::Cluster;
use common::fixture::{KIB, assert_stored, numbered};
use common::ledger::Ledger;
use nvmerail::client::{Client, Error, ErrorKind, Options};

/// Ends the load, also if the test panics.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The keys that the load only reads.
pub fn fixed_keys() -> Vec<String> {
    let mut keys = numbered("fixed/", 600);
    keys.sort();
    keys
}

fn read_and_list(client: &mut Client, keys: &[String]) -> Result<(), Error> {
    for key in fastrand::choose_multiple(keys, 50) {
        assert_eq!(client.get(key)?.map(|value| value.bytes).as_deref(), Some(key.as_bytes()));
    }
    let (mut listed, mut cursor) = (Vec::new(), Some(0));
    while let Some(at) = cursor {
        let page = client.list_page("fixed/", at, 100)?;
        listed.extend(page.entries.into_iter().map(|entry| String::from_utf8(entry.key).unwrap()));
        cursor = page.next;
    }
    listed.sort();
    assert_eq!(listed, keys);
    Ok(())
}

/// The clients connect once, before `operate` begins. Returns one of them, once all keys have been verified.
pub fn under_load(
    cluster: &mut Cluster,
    allowed: &[ErrorKind],
    operate: impl FnOnce(&mut Cluster),
) -> Client {
    let (keys, is_over) = (fixed_keys(), AtomicBool::new(false));
    let [mut writer, mut reader] = [(); 2].map(|()| cluster.client(Options::new()));
    let mut ledger = Ledger::new(200, 128 * KIB);
    let goes_on = |error: Option<&Error>| {
        if let Some(error) = error {
            assert!(allowed.contains(&error.kind()), "{:?}: {error}", error.kind());
            std::thread::sleep(Duration::from_millis(2));
        }
        !is_over.load(Ordering::Relaxed)
    };
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| ledger.write(&mut writer, goes_on));
        scope.spawn(|| while goes_on(read_and_list(&mut reader, &keys).err().as_ref()) {});
        operate(cluster);
    });
    ledger.verify(&mut writer);
    read_and_list(&mut reader, &keys).unwrap();
    assert_stored(&mut reader, &keys);
    reader
}
