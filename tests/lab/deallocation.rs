//! Deallocating freed space on real drivers. The guest's drives read as zeros where they have.

use common::fixture::{MIB, assert_holds, random_bytes};
use common::program::{Server, wait_for};
use nvmerail::client::{Client, DriveStatus, Options};
use nvmerail::config::Backend;

use crate::guest::{DRIVES, bind, block_device, formatted_site, shell};

fn sum(client: &mut Client, of: fn(&DriveStatus) -> u64) -> u64 {
    client.status().unwrap().drives().map(of).sum()
}

/// Stores sixteen values, and deletes every other one. Returns how many of those the drives still hold.
fn remains_of_deleted_values(backend: Backend, settings: &str) -> usize {
    let (site, run) = (formatted_site(backend, 2, settings), fastrand::u64(..));
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    let value = |key: u64| {
        let mark = format!("\n{run}-{}\n", ["deleted", "kept"][usize::from(key % 2 == 1)]);
        [&random_bytes(key, [MIB, 100][usize::from(key % 4 > 1)])[..], mark.as_bytes()].concat()
    };
    (0..16).for_each(|key| _ = client.put(key.to_string(), &value(key)).unwrap());
    let free = sum(&mut client, |drive| drive.free_bytes);
    (0..16).step_by(2).for_each(|key| assert!(client.delete(key.to_string()).unwrap()));
    wait_for("the backlog", || {
        (sum(&mut client, |drive| drive.deallocation_backlog_bytes) == 0).then_some(())
    });
    let freed = sum(&mut client, |drive| drive.free_bytes) - free;
    assert_eq!(
        sum(&mut client, |drive| drive.deallocated_bytes),
        if settings.is_empty() { freed } else { 0 }
    );
    (1..16).step_by(2).for_each(|key| assert_holds(&mut client, &key.to_string(), &value(key)));
    server.stop();

    bind(Backend::Uring);
    // Large records lie near the start, and small ones near the end.
    let ends = DRIVES.map(|drive| {
        format!(
            "for skip in 0 15; do dd if=/dev/{} bs=16M skip=$skip count=1 iflag=direct status=none; done;",
            block_device(drive)
        )
    });
    let marks = shell(&format!("{{ {} }} | LC_ALL=C grep -aF {run}-", ends.concat()));
    assert_eq!(marks.matches("kept").count(), 8);
    marks.matches("deleted").count()
}

#[test]
fn each_kernel_backend_deallocates_exactly_what_was_freed() {
    for backend in [Backend::Uring, Backend::Passthru, Backend::Sync] {
        assert_eq!(remains_of_deleted_values(backend, ""), 0, "{backend}");
    }
}

#[test]
fn spdk_deallocates_exactly_what_was_freed() {
    assert_eq!(remains_of_deleted_values(Backend::Spdk, ""), 0);
}

#[test]
fn the_setting_turns_it_off() {
    assert_eq!(remains_of_deleted_values(Backend::Uring, "deallocate.rate = 'off'"), 8);
}
