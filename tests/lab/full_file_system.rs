//! Sparse drive files on a file system that fills.

use common::fixture::{KIB, MIB, Site, assert_holds, random_bytes, states};
use common::program::{Server, wait_for};
use nvmerail::client::{Client, DriveState, ErrorKind, Options};
use nvmerail::config::Backend;

use crate::guest::{DRIVES, RDMA, Undo, bind, block_device, run_on, shell, site_on};

const FILES: [&str; 2] = ["/tmp/small/a.img", "/tmp/small/b.img"];

/// Two sparse files of this size, on a file system of 48 MiB.
fn sparse_site(kind: &str, size: &str) -> (Site, Undo) {
    bind(Backend::Uring);
    let device = format!("/dev/{}", block_device(DRIVES[0]));
    let mount = match kind {
        "tmpfs" => "mount -t tmpfs -o size=48M small /tmp/small".to_owned(),
        _ => format!("mke2fs -qF -t {kind} -b 4096 -m 0 {device} 48M; mount -t ext4 {device} /tmp/small"),
    };
    shell(&format!("mkdir -p /tmp/small; {mount}; truncate -s {size} {}", FILES.join(" ")));
    let mut site = site_on(&FILES, 1, "");
    site.edit(|text| text.replace(RDMA, "tcp://127.0.0.1:0"));
    (site, Undo("umount /tmp/small".to_owned()))
}

fn fill_the_file_system() {
    // A file system gives back what it had set aside for delayed writes.
    shell("for round in 1 2 3; do ! dd if=/dev/zero bs=4k >>/tmp/small/filler; sync; done");
}

fn serve(site: &Site) -> (Server, Client) {
    let server = Server::start(site.folder.path());
    let client = server.client(Options::new());
    (server, client)
}

fn notes(server: &Server, words: &str) -> usize {
    server.status.notes.iter().filter(|note| note.contains(words)).count()
}

#[test]
fn a_file_s_space_is_reserved_at_format_and_again_at_the_start() {
    for is_sparse_again in [false, true] {
        let (site, _mount) = sparse_site("ext4", "16M");
        run_on(&site, "format").succeeded();
        if is_sparse_again {
            FILES.iter().for_each(|file| {
                _ = shell(&format!("cp --sparse=always {file} /tmp/small/copy; mv /tmp/small/copy {file}"))
            });
        } else {
            fill_the_file_system();
        }
        let (server, mut client) = serve(&site);
        fill_the_file_system();
        let value = random_bytes(1, MIB);
        (0..10).for_each(|key| _ = client.put(key.to_string(), &value).unwrap());
        assert!(client.delete("0").unwrap() && notes(&server, "reserved") == 0);
        assert_holds(&mut client, "9", &value);
        server.stop();
    }
}

/// ext2 has no `fallocate`, and the files on the other two are larger than their file system.
#[test]
fn with_only_the_metadata_reserved_puts_get_full_while_reads_and_deletes_work() {
    for (kind, size) in [("ext2", "16M"), ("ext4", "64M"), ("tmpfs", "64M")] {
        let (site, _mount) = sparse_site(kind, size);
        assert!(run_on(&site, "format").succeeded().stderr.contains("cannot be reserved"), "{kind}");
        let ((server, mut client), value) = (serve(&site), random_bytes(2, 100 * KIB));
        assert_eq!(notes(&server, "is a sparse file"), 2, "{kind}");
        // More deletes than a journal has space for before a checkpoint.
        (0..300).for_each(|key| _ = client.put(key.to_string(), b"").unwrap());
        client.put("kept", &value).unwrap();
        fill_the_file_system();
        let refusal = client.put("new", &vec![1; 2 * MIB]).unwrap_err();
        assert!(
            refusal.kind() == ErrorKind::Full && refusal.to_string().contains("file system"),
            "{refusal}"
        );
        assert!((0..299).all(|key| client.delete(key.to_string()).unwrap()));
        assert_holds(&mut client, "kept", &value);
        server.stop();

        let (server, mut client) = serve(&site);
        assert!(client.delete("299").unwrap() && client.get("new").unwrap().is_none());
        assert_holds(&mut client, "kept", &value);
        shell("rm /tmp/small/filler");
        client.put("new", &vec![1; 2 * MIB]).unwrap();
        assert_eq!(states(&mut client), [DriveState::Ok; 2]);
        server.stop();
    }
}

#[test]
fn on_a_full_file_system_the_space_of_deleted_values_goes_to_the_journal() {
    for kind in ["ext4", "tmpfs"] {
        let (site, _mount) = sparse_site(kind, "16M");
        run_on(&site, "format").succeeded();
        let ((server, mut client), value) = (serve(&site), random_bytes(3, 100 * KIB));
        (0..160).for_each(|key| _ = client.put(key.to_string(), &value).unwrap());
        assert!((0..160).step_by(2).all(|key| client.delete(key.to_string()).unwrap()));
        server.stop();
        FILES.iter().for_each(|file| _ = shell(&format!("fallocate --dig-holes {file}")));
        fill_the_file_system();

        let (server, mut client) = serve(&site);
        assert_eq!(notes(&server, "even a DELETE"), 0, "{kind}");
        fill_the_file_system();
        for key in (1..160).step_by(2).map(|key| key.to_string()) {
            assert_holds(&mut client, &key, &value);
            assert!(client.delete(&key).unwrap());
        }
        server.stop();
    }
}

#[test]
fn with_no_space_even_for_the_journal_a_node_starts_reads_and_writes_again_once_there_is_some() {
    let (site, _mount) = sparse_site("tmpfs", "16M");
    run_on(&site, "format").succeeded();
    let (server, mut client) = serve(&site);
    let keys: Vec<_> = (0..16).map(|key| key.to_string()).collect();
    keys.iter().for_each(|key| _ = client.put(key, key.as_bytes()).unwrap());
    server.stop();
    FILES.iter().for_each(|file| _ = shell(&format!("fallocate --dig-holes {file}")));
    fill_the_file_system();

    let (server, mut client) = serve(&site);
    assert_eq!(notes(&server, "even a DELETE"), 2);
    let kinds: Vec<_> = keys.iter().map(|key| client.delete(key).unwrap_err().kind()).collect();
    let count = |kind| kinds.iter().filter(|&&own| own == kind).count();
    assert_eq!([count(ErrorKind::OutcomeUnknown), count(ErrorKind::Full)], [2, 14]);
    keys.iter().for_each(|key| assert_holds(&mut client, key, key.as_bytes()));

    shell("rm /tmp/small/filler");
    let doubtful = || keys.iter().zip(&kinds).filter(|(_, kind)| **kind == ErrorKind::OutcomeUnknown);
    doubtful().for_each(|(key, _)| _ = wait_for("room", || client.put(key, key.as_bytes()).ok()));
    server.stop();
    let (server, mut client) = serve(&site);
    keys.iter().for_each(|key| assert_holds(&mut client, key, key.as_bytes()));
    assert_eq!(notes(&server, "reserved"), 0);
    server.stop();
}

#[test]
fn a_file_whose_metadata_does_not_fit_is_not_formatted() {
    let (site, _mount) = sparse_site("ext4", "64M");
    fill_the_file_system();
    run_on(&site, "format").failed(1, &["nothing was formatted", FILES[0], "free some room"]);
}
