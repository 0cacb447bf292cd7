//! Drives that are added to a shard and removed from it, while it serves.

use std::fs::{self, File};
use std::sync::atomic::{AtomicBool, Ordering};

use common::fixture::{KIB, Site, assert_stored, edit_config, numbered, random_bytes, scaffold, store};
use common::ledger::Ledger;
use common::program::{Ended, Running, Server, nvmerail, run, wait_for};
use nvmerail::client::{Client, Options};

const KEYS: usize = 300;

/// With these lines at the top of its config.
fn filled_site(drives: usize, settings: &str) -> (Site, Vec<String>) {
    let (site, keys) = (Site::new(&scaffold().drives(drives)), numbered("k", KEYS));
    edit_config(site.folder.path(), |text| {
        format!("{settings}\n{}", text.replace("when_full =", "# when_full ="))
    });
    let server = Server::start(site.folder.path());
    store(&mut server.client(Options::new()), &keys);
    server.stop();
    (site, keys)
}

fn list_a_new_drive(site: &Site) {
    let size = fs::metadata(site.folder.path().join("drive-0.img")).unwrap().len();
    File::create(site.folder.path().join("new.img")).unwrap().set_len(size).unwrap();
    edit_config(site.folder.path(), |text| text.replace("\"drive-0.img\"", "\"drive-0.img\", \"new.img\""));
}

fn drive(site: &Site, server: &Server, arguments: &[&str]) -> Ended {
    run(nvmerail(site.folder.path(), &["drive"]).args(arguments).args(["-s", &server.url()]))
}

fn keys_by_drive(client: &mut Client) -> Vec<u64> {
    client.status().unwrap().drives().map(|drive| drive.keys).collect()
}

fn copied(client: &mut Client) -> u64 {
    client.status().unwrap().shards[0].moves.copied_values
}

#[test]
fn only_the_keys_that_must_move_do() {
    let (site, keys) = filled_site(2, "");
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    list_a_new_drive(&site);
    drive(&site, &server, &["add", "new.img", "--dry-run"]).succeeded();
    let before = keys_by_drive(&mut client);
    assert_eq!(before.len(), 2);

    drive(&site, &server, &["add", "new.img"]).succeeded();
    let grown = keys_by_drive(&mut client);
    assert!(grown[0] < before[0] && grown[1] < before[1] && (60..140).contains(&grown[2]), "{grown:?}");
    assert_eq!((grown.iter().sum(), copied(&mut client)), (KEYS as u64, grown[2]));

    drive(&site, &server, &["remove", "drive-1.img"]).succeeded();
    assert_eq!(copied(&mut client), grown[2] + grown[1]);
    assert_eq!(keys_by_drive(&mut client).iter().sum::<u64>(), KEYS as u64);
    server.stop();

    // The drive that has left is harmless while the config still lists it.
    let server = Server::start(site.folder.path());
    assert!(!server.status.degraded && server.status.drives().count() == 2);
    assert_stored(&mut server.client(Options::new()), &keys);
}

#[test]
fn no_operation_fails_while_drives_come_and_go() {
    let (site, keys) = filled_site(2, "");
    let (server, mut ledger, is_over) =
        (Server::start(site.folder.path()), Ledger::new(100, 128 * KIB), AtomicBool::new(false));
    let mut client = server.client(Options::new());
    list_a_new_drive(&site);
    std::thread::scope(|scope| {
        let operator = scope.spawn(|| {
            for order in [["add", "new.img"], ["remove", "drive-0.img"], ["remove", "drive-1.img"]] {
                drive(&site, &server, &order).succeeded();
            }
        });
        scope.spawn(|| {
            let mut reader = server.client(Options::new());
            while !is_over.load(Ordering::Relaxed) {
                assert_stored(&mut reader, &keys);
                assert_eq!(reader.list("k").count(), KEYS);
            }
        });
        let mut failure = None;
        ledger.write(&mut client, |error| {
            failure = failure.take().or(error.map(ToString::to_string));
            !operator.is_finished()
        });
        is_over.store(true, Ordering::Relaxed);
        assert_eq!(failure, None);
    });
    ledger.verify(&mut client);
    assert_eq!(keys_by_drive(&mut client), [client.list("").count() as u64]);
}

#[test]
fn a_removal_goes_on_after_the_node_is_killed() {
    let (site, keys) = filled_site(2, "moves.rate = '1MiB/s'");
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    drive(&site, &server, &["remove", "drive-0.img", "--no-wait"]).succeeded();
    wait_for("the first copies", || (copied(&mut client) > 0).then_some(()));
    drop(server);
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    assert_stored(&mut client, &keys);
    wait_for("the drive to leave", || (keys_by_drive(&mut client) == [KEYS as u64]).then_some(()));
    assert_stored(&mut client, &keys);
}

#[test]
fn a_stopped_node_takes_a_drive_too() {
    let (site, keys) = filled_site(1, "");
    list_a_new_drive(&site);
    Running::spawn(&mut nvmerail(site.folder.path(), &["drive", "add", "new.img", "-c", "node.toml"]))
        .finish()
        .succeeded();
    let server = Server::start(site.folder.path());
    assert!(server.status.drives().count() == 2 && server.status.drives().all(|drive| drive.keys > 0));
    assert_stored(&mut server.client(Options::new()), &keys);
}

#[test]
fn an_order_that_cannot_be_carried_out_changes_nothing() {
    let (site, _) = filled_site(2, "");
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    let values = server.status.drives().map(|drive| drive.capacity_bytes).sum::<u64>() * 6 / 10 / (256 << 10);
    (0..values).for_each(|key| _ = client.put(key.to_string(), &random_bytes(key, 256 * KIB)).unwrap());
    let before = keys_by_drive(&mut client);
    drive(&site, &server, &["remove", "drive-0.img"]).failed(1, &["no room", "add a drive first"]);
    drive(&site, &server, &["remove", "drive-0.img", "--drop"]).failed(1, &["only a cache"]);
    drive(&site, &server, &["remove", "other.img"]).failed(1, &["none of this node's drives"]);
    drive(&site, &server, &["add", "drive-1.img"]).failed(1, &["belongs to its shard already"]);
    drive(&site, &server, &["add", "new.img"]).failed(1, &["new.img", "`drives`"]);
    list_a_new_drive(&site);
    fs::write(site.folder.path().join("new.img"), random_bytes(1, 32 << 20)).unwrap();
    drive(&site, &server, &["add", "new.img"]).failed(1, &["--destroy"]);
    assert_eq!(keys_by_drive(&mut client), before);
}

#[test]
fn a_cache_goes_on_without_a_lost_drive_which_can_then_only_come_back_empty() {
    let (site, keys) = filled_site(3, "when_full = 'evict'\nmoves.drive_timeout = '100ms'");
    let [there, away] = ["drive-1.img", "away.img"].map(|name| site.folder.path().join(name));
    fs::rename(&there, &away).unwrap();
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    wait_for("the drive to be given up", || (!client.status().unwrap().degraded).then_some(()));
    let lost = Vec::from_iter(keys.iter().filter(|key| client.get(key).unwrap().is_none()));
    assert!((60..140).contains(&lost.len()), "{}", lost.len());
    store(&mut client, &numbered("new", 50));
    server.stop();

    fs::rename(&away, &there).unwrap();
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    drive(&site, &server, &["add", "drive-1.img", "--destroy"]).succeeded();
    assert!(lost.iter().all(|key| client.get(key).unwrap().is_none()));
    assert_stored(&mut client, &numbered("new", 50));
}

#[test]
fn a_drive_that_is_listed_but_not_added_is_named_and_left_alone() {
    let (site, keys) = filled_site(2, "");
    list_a_new_drive(&site);
    let server = Server::start(site.folder.path());
    let notes = &server.status.notes;
    assert!(
        notes.iter().any(|note| note.contains("new.img") && note.contains("nvmerail drive add")),
        "{notes:?}"
    );
    assert_stored(&mut server.client(Options::new()), &keys);
    assert!(fs::read(site.folder.path().join("new.img")).unwrap().iter().all(|&byte| byte == 0));
}
