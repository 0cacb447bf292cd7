//! Flushes, as the guest's kernel counts them on their way to the drives.

use common::fixture::{KIB, Site};
use common::ledger::Ledger;
use common::program::Server;
use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::guest::{
    DRIVES, Trace, Undo, asking_for, bind, block_device, format, formatted_site, shell, site_on,
};
use crate::load::{Witnesses, write_some};
use crate::target::{KernelHost, Target};

fn flushes(device: &str) -> u64 {
    let counters = std::fs::read_to_string(format!("/sys/block/{device}/stat")).unwrap();
    counters.split_whitespace().nth(15).unwrap().parse().unwrap()
}

fn trace_flushes() -> Trace {
    Trace::of("nvme/nvme_setup_cmd", "qid != 0 && opcode == 0")
}

/// The block layer does not count commands that pass it by, but the driver can trace them.
fn traced_flushes(device: &str) -> u64 {
    Trace::lines().iter().filter(|line| line.contains(&format!("disk={device},"))).count() as u64
}

fn assert_every_write_is_flushed(site: &Site, backend: Backend) {
    let (devices, server) = (DRIVES.map(block_device), Server::start(site.folder.path()));
    assert_eq!(server.status.backend, backend);
    let mut client = server.client(Options::new());
    let flushes = if backend == Backend::Passthru { traced_flushes } else { flushes };
    let counts = || devices.each_ref().map(|device| flushes(device));
    for (drive, key) in Witnesses::store(&mut client).keys.iter().enumerate() {
        for _ in 0..4 {
            let before = counts();
            client.get(key).unwrap();
            assert_eq!(counts(), before, "something other than a write flushes");
            client.put(key, &[1; 8 * KIB]).unwrap();
            let after_put = counts();
            assert!(after_put[drive] > before[drive], "a put was acknowledged with no flush");
            assert!(client.delete(key).unwrap());
            assert!(counts()[drive] > after_put[drive], "a delete was acknowledged with no flush");
        }
    }
    let (before, mut ledger) = (counts(), Ledger::new(24, 64 * KIB));
    write_some(&mut ledger, &mut client, 60);
    assert!(counts().iter().zip(before).all(|(&after, before)| after > before));
    ledger.verify(&mut client);
    server.stop();
}

#[test]
fn uring_flushes_the_drive_before_it_acknowledges() {
    for settings in ["uring.iopoll = true", "uring.iopoll = false"] {
        assert_every_write_is_flushed(&formatted_site(Backend::Uring, 2, settings), Backend::Uring);
    }
}

#[test]
fn passthru_flushes_the_drive_before_it_acknowledges() {
    let _trace = trace_flushes();
    assert_every_write_is_flushed(&formatted_site(Backend::Passthru, 2, ""), Backend::Passthru);
}

/// QEMU's drives always report a cache, so the kernel is told otherwise.
#[test]
fn passthru_sends_no_flush_to_a_drive_with_no_volatile_cache() {
    let (site, devices) = (formatted_site(Backend::Passthru, 2, ""), DRIVES.map(block_device));
    let setting = format!("/sys/block/{}/queue/write_cache", devices[1]);
    let _cache = Undo(format!("echo write back >{setting}"));
    shell(&format!("echo write through >{setting}"));
    let (server, mut ledger) = (Server::start(site.folder.path()), Ledger::new(24, 64 * KIB));
    let (_trace, mut client) = (trace_flushes(), server.client(Options::new()));
    write_some(&mut ledger, &mut client, 60);
    assert_eq!(devices.map(|device| traced_flushes(&device) > 0), [true, false]);
    assert!(client.status().unwrap().drives().all(|drive| drive.writes > 0));
    ledger.verify(&mut client);
    server.stop();
}

#[test]
fn sync_flushes_the_drive_before_it_acknowledges() {
    assert_every_write_is_flushed(&formatted_site(Backend::Sync, 2, ""), Backend::Sync);
}

/// Nothing in the guest sees a command under vfio-pci, so these go through the kernel's target.
#[test]
fn spdk_flushes_the_drive_before_it_acknowledges() {
    bind(Backend::Uring);
    let _target = Target::on_block_devices(&DRIVES.map(block_device));
    let site = site_on(&Target::DRIVES, 2, "");
    format(&site);
    assert_every_write_is_flushed(&site, Backend::Spdk);
}

/// Whether the writes of a node on these drives force unit access: all of them, or none.
fn writes_with_fua(backend: Backend, drives: &[&str]) -> bool {
    let site = site_on(drives, 1, asking_for(backend));
    let _trace = Trace::of("nvme/nvme_setup_cmd", "qid != 0 && opcode == 1");
    format(&site);
    let server = Server::start(site.folder.path());
    write_some(&mut Ledger::new(24, 64 * KIB), &mut server.client(Options::new()), 20);
    server.stop();
    let (with, without): (Vec<_>, Vec<_>) =
        Trace::lines().into_iter().partition(|line| line.contains("ctrl=0x4000"));
    assert!(with.is_empty() != without.is_empty(), "{backend}: {with:#?} {without:#?}");
    without.is_empty()
}

#[test]
fn the_kernel_s_backends_write_past_the_cache_of_a_target_and_only_of_a_target() {
    bind(Backend::Uring);
    let (_target, host) = (Target::on_files(), KernelHost::connect());
    for backend in [Backend::Uring, Backend::Passthru, Backend::Sync] {
        assert!(writes_with_fua(backend, &host.drives()) && !writes_with_fua(backend, &DRIVES));
    }
    shell(&format!("dmsetup create part --noudevsync --table '0 32768 linear {} 0'", host.drives()[0]));
    let _volume = Undo("dmsetup remove part --noudevsync".to_owned());
    assert!(writes_with_fua(Backend::Uring, &["/dev/dm-0"]));
}

#[test]
fn a_drive_file_on_a_target_is_written_past_its_cache_too() {
    let (_target, host) = (Target::on_files(), KernelHost::connect());
    shell(&format!("mke2fs -qF -t ext4 {0}; mkdir -p /tmp/remote; mount {0} /tmp/remote", host.drives()[0]));
    let _mount = Undo("umount /tmp/remote".to_owned());
    shell("truncate -s 16M /tmp/remote/drive.img");
    let site = site_on(&["/tmp/remote/drive.img"], 1, "");
    format(&site);
    let server = Server::start(site.folder.path());
    // The file system decides between FUA and a flush, so this looks at how the file was opened.
    let flags = shell(&format!(
        "cd /proc/{}; grep flags fdinfo/$(find fd -lname /tmp/remote/drive.img -printf %f -quit) | cut -f2",
        server.process.id()
    ));
    assert_ne!(i32::from_str_radix(flags.trim(), 8).unwrap() & libc::O_DSYNC, 0);
    server.stop();
}
