//! The main job: NVMe, arena, CRC and RDMA, with the real program as the node.

use common::fixture::{KIB, MIB, Site, assert_holds, random_bytes};
use common::ledger::Ledger;
use common::program::{Server, nvmerail, run};
use nvmerail::client::Options;
use nvmerail::config::{Backend, Pages};
use rustix::process::Signal;

use crate::guest::{DRIVES, Undo, asking_for, bind, block_device, format, formatted_site, shell, site_on};

const SIZES: [usize; 6] = [0, 1, 4 * KIB, MIB, MIB + 1, 9 * MIB];

fn serve(site: &Site, backend: Backend) -> Server {
    bind(backend);
    let server = Server::start(site.folder.path());
    let notes = usize::from(backend == Backend::Passthru);
    assert_eq!(
        (server.status.backend, server.status.notes.len()),
        (backend, notes),
        "{:?}",
        server.status.notes
    );
    assert!(
        server.status.workers().all(|worker| worker.pages == Pages::Huge2M && worker.numa_node == Some(0))
    );
    server
}

/// Stores each size on each drive, through one worker, and reads it back through the other.
fn store(server: &Server) -> Vec<(String, Vec<u8>)> {
    let mut clients = [0, 1].map(|worker| server.client(Options::new().worker(worker)));
    let mut stored = Vec::new();
    for size in SIZES {
        let mut has_one = [false; 2];
        for number in 0.. {
            let (key, writer) = (format!("{size}/{number}"), stored.len() % 2);
            let keys_on_first =
                |client: &mut nvmerail::client::Client| client.status().unwrap().shards[0].drives[0].keys;
            let before = keys_on_first(&mut clients[writer]);
            clients[writer].put(&key, b"").unwrap();
            let drive = usize::from(keys_on_first(&mut clients[writer]) == before);
            if !std::mem::replace(&mut has_one[drive], true) {
                let value = random_bytes(number, size);
                clients[writer].put(&key, &value).unwrap();
                assert_holds(&mut clients[1 - writer], &key, &value);
                stored.push((key, value));
            }
            if has_one == [true; 2] {
                break;
            }
        }
    }
    let status = clients[0].status().unwrap();
    assert!(status.workers().all(|worker| worker.activity.bytes_in > 0 && worker.activity.bytes_out > 0));
    stored
}

fn write_then_read(writer: Backend, reader: Backend) {
    let site = formatted_site(writer, 2, "");
    let server = serve(&site, writer);
    let (stored, written) = (store(&server), server.status.workers().next().unwrap().io.clone());
    server.stop();
    let server = serve(&site, reader);
    let mut client = server.client(Options::new());
    stored.iter().for_each(|(key, value)| assert_holds(&mut client, key, value));
    let read = &server.status.workers().next().unwrap().io;
    println!("{} values of {SIZES:?} bytes over RDMA: written by {written}, read by {read}", stored.len());
    server.stop();
}

#[test]
fn uring_serves_every_size_over_rdma_from_both_sector_formats() {
    bind(Backend::Uring);
    let sectors = shell("lsblk -no SERIAL,LOG-SEC | tr -s ' '");
    assert!(sectors.contains("LAB512 512") && sectors.contains("LAB4K 4096"), "{sectors}");
    write_then_read(Backend::Uring, Backend::Uring);
}

#[test]
fn drives_written_through_spdk_read_through_uring() {
    write_then_read(Backend::Spdk, Backend::Uring);
}

#[test]
fn drives_written_through_uring_read_through_spdk() {
    write_then_read(Backend::Uring, Backend::Spdk);
}

#[test]
fn passthru_and_uring_read_each_other_s_drives_also_from_small_pages() {
    bind(Backend::Uring);
    for (writer, reader) in [("passthru", "uring"), ("uring", "passthru")] {
        format(&site_on(&DRIVES, 2, ""));
        let serve = |backend: &str| {
            let site = site_on(&DRIVES, 2, &format!("backend = \"{backend}\"\nmemory.pages = \"4k\""));
            (Server::start(site.folder.path()), site)
        };
        let (server, _site) = serve(writer);
        let stored = store(&server);
        server.stop();
        let (server, _site) = serve(reader);
        let mut client = server.client(Options::new());
        stored.iter().for_each(|(key, value)| assert_holds(&mut client, key, value));
        server.stop();
    }
}

#[test]
fn passthru_refuses_a_partition_and_a_file() {
    bind(Backend::Passthru);
    let (name, file) = (block_device(DRIVES[0]), tempfile::NamedTempFile::new().unwrap());
    shell(&format!("addpart /dev/{name} 1 2048 65536"));
    let _partition = Undo(format!("delpart /dev/{name} 1"));
    for drive in [&format!("/dev/{name}p1"), file.path().to_str().unwrap()] {
        let site = site_on(&[drive], 1, asking_for(Backend::Passthru));
        run(&mut nvmerail(site.folder.path(), &["format", "-c", "node.toml", "--destroy", drive]))
            .failed(1, &[drive, "not a whole NVMe namespace"]);
    }
}

fn survives_kill_9(backend: Backend) {
    let (site, mut ledger) = (formatted_site(backend, 2, ""), Ledger::new(24, MIB));
    let server = serve(&site, backend);
    let mut left = 100;
    ledger.write(&mut server.client(Options::new()), |error| {
        assert!(error.is_none(), "{error:?}");
        left -= 1;
        if left == 0 {
            server.process.signal(Signal::KILL);
        }
        left > 0
    });
    drop(server);
    ledger.verify(&mut serve(&site, backend).client(Options::new()));
}

#[test]
fn uring_keeps_acknowledged_writes_after_kill_9() {
    survives_kill_9(Backend::Uring);
}

#[test]
fn passthru_keeps_acknowledged_writes_after_kill_9() {
    survives_kill_9(Backend::Passthru);
}

#[test]
fn spdk_keeps_acknowledged_writes_after_kill_9() {
    survives_kill_9(Backend::Spdk);
}

#[test]
fn a_drive_that_another_process_has_open_is_not_formatted() {
    bind(Backend::Uring);
    let site = site_on(&DRIVES[..1], 1, "");
    let name = shell("lsblk -no NAME,SERIAL | awk '/LAB512/ { printf $1 }'");
    shell(&format!("addpart /dev/{name} 1 2048 65536"));
    for device in [name.clone(), format!("{name}p1"), name.replace("nvme", "ng")] {
        let _held = std::fs::File::open(format!("/dev/{device}")).unwrap();
        let format = ["format", "-c", "node.toml", "--destroy", DRIVES[0]];
        run(&mut nvmerail(site.folder.path(), &format)).failed(1, &[DRIVES[0], "open in process"]);
    }
    shell(&format!("delpart /dev/{name} 1"));
}

#[test]
fn a_drive_under_the_wrong_driver_says_how_to_rebind() {
    for (bound, wanted) in [(Backend::Uring, "spdk"), (Backend::Spdk, "uring")] {
        bind(bound);
        let site = site_on(&["pci:00:10.0"], 1, &format!("backend = \"{wanted}\""));
        run(&mut nvmerail(site.folder.path(), &["serve", "-c", "node.toml"]))
            .failed(1, &["pci:0000:00:10.0", "vfio-pci"]);
    }
}
