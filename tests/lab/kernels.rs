//! The main job on each of Debian 12's kernels. `scripts/lab-tests` boots the one that a module names.

use std::fs;

use common::fixture::{MIB, assert_holds, random_bytes};
use common::program::{Server, nvmerail, run};
use nvmerail::client::Options;
use nvmerail::config::Backend;

use crate::guest::{DRIVES, RDMA, Undo, bind, block_device, format, shell, site_on};

fn demo(backend: Backend) {
    // The demo takes only blank drives.
    bind(Backend::Uring);
    DRIVES.iter().for_each(|drive| _ = shell(&format!("blkdiscard -f /dev/{}", block_device(drive))));
    bind(backend);
    let words = format!(
        "demo --json --keys 16 --time 200ms --backend {backend} --listen {RDMA} --drive {} --drive {}",
        DRIVES[0], DRIVES[1]
    );
    let ended = run(&mut nvmerail("/tmp".as_ref(), &words.split(' ').collect::<Vec<_>>())).succeeded();
    let report = ended.json();
    assert!(report["backend"] == backend.to_string() && report["transport"] == "rdma", "{report}");
    assert_eq!(report["verified_sizes"][5], 9 * MIB);
    assert_eq!(report.to_string().contains("with IOPOLL"), backend == Backend::Uring, "{report}");
}

/// Stores full records, and reads them after a restart. Returns how the reader reached the drive.
fn assert_no_read_is_redone(drive: &str, settings: &str) -> String {
    let (site, value) = (site_on(&[drive], 1, settings), random_bytes(1, 3 * MIB));
    format(&site);
    let server = Server::start(site.folder.path());
    server.client(Options::new()).put("key", &value).unwrap();
    server.stop();

    let server = Server::start(site.folder.path());
    assert_holds(&mut server.client(Options::new()), "key", &value);
    // A worker that has only read gets such a thread only for an I/O that the block layer refused.
    let worker = server.status.workers().next().unwrap().clone();
    let threads = shell(&format!("cat /proc/{}/task/*/comm", server.process.id()));
    assert!(!threads.contains(&format!("iou-wrk-{}", worker.thread_id)), "{drive} {settings}: {threads}");
    server.stop();
    worker.io
}

fn whole_drives() {
    bind(Backend::Uring);
    for settings in ["", "memory.pages = '4k'", "uring.fixed_buffers = false", "uring.iopoll = false"] {
        let io = assert_no_read_is_redone(DRIVES[1], settings);
        assert_eq!(io.contains("IOPOLL"), !settings.contains("iopoll"), "{settings}: {io}");
    }
}

fn a_partition_and_a_file() {
    bind(Backend::Uring);
    let name = block_device(DRIVES[0]);
    let limit = format!("/sys/block/{name}/queue/max_sectors_kb");
    let _limit = Undo(format!("echo {} >{limit}", fs::read_to_string(&limit).unwrap().trim()));
    shell(&format!("echo 96 >{limit}; addpart /dev/{name} 1 63 131072"));
    let _partition = Undo(format!("delpart /dev/{name} 1"));
    assert!(assert_no_read_is_redone(&format!("/dev/{name}p1"), "").contains("IOPOLL"));

    shell(&format!("mke2fs -qF -t ext4 /dev/{name}p1; mkdir -p /tmp/ext4; mount /dev/{name}p1 /tmp/ext4"));
    let _mount = Undo("umount /tmp/ext4".to_owned());
    shell("truncate -s 24M /tmp/ext4/drive.img");
    assert_no_read_is_redone("/tmp/ext4/drive.img", "");
}

macro_rules! on_linux {
    ($module:ident, $series:literal) => {
        mod $module {
            use super::*;

            fn assert_kernel() {
                let release = shell("uname -r");
                assert!(release.starts_with(concat!($series, ".")), "this guest runs {release}");
            }

            #[test]
            fn the_demo_runs_on_uring_over_rdma() {
                assert_kernel();
                demo(Backend::Uring);
            }

            #[test]
            fn the_demo_runs_on_spdk_over_rdma() {
                assert_kernel();
                demo(Backend::Spdk);
            }

            #[test]
            fn a_record_is_cut_to_the_queue_s_limits_on_any_pages_polled_or_not() {
                assert_kernel();
                whole_drives();
            }

            #[test]
            fn a_record_is_cut_for_a_partition_and_for_a_file_on_it() {
                assert_kernel();
                a_partition_and_a_file();
            }
        }
    };
}

on_linux!(linux_6_1, "6.1");
on_linux!(linux_6_12, "6.12");
