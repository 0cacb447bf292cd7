//! Two nodes on the same NVMe-oF namespaces.

use common::fixture::{KIB, Site};
use common::ledger::Ledger;
use common::program::{Server, nvmerail, run, wait_for};
use nvmerail::client::{DriveState, DriveStatus, ErrorKind, Operation, Options};
use rustix::process::Signal;

use crate::guest::{Undo, format, shell, site_on};
use crate::load::{Witnesses, under_load, write_some};
use crate::target::{KernelHost, SpdkTarget, Target};

fn only_one_serves(first: &Site, second: &Site, owner_pages: usize) {
    format(first);
    let (server, mut ledger) = (Server::start(first.folder.path()), Ledger::new(24, 64 * KIB));
    let says_so = |note: &&String| note.contains("an owner page") && note.contains("no reservations");
    assert_eq!(server.status.notes.iter().filter(says_so).count(), owner_pages, "{:?}", server.status.notes);
    let destroy = second.config.drives().map(|drive| format!("--destroy={drive}"));
    under_load(&server, &mut ledger, &[], |await_writes| {
        let refusal = ["another node has reserved it"];
        for command in ["serve", "check"] {
            run(&mut nvmerail(second.folder.path(), &[command, "-c", "node.toml"])).failed(1, &refusal);
        }
        run(nvmerail(second.folder.path(), &["format", "-c", "node.toml"]).args(destroy)).failed(1, &refusal);
        await_writes(20);
    });

    // A node that has died leaves its reservations behind.
    drop(server);
    let paused = Server::start(first.folder.path());
    let mut of_the_paused = paused.client(Options::new());
    ledger.verify(&mut of_the_paused);

    paused.process.signal(Signal::STOP);
    let successor = Server::start(second.folder.path());
    let mut client = successor.client(Options::new());
    write_some(&mut ledger, &mut client, 40);
    client.put("newer", b"").unwrap();
    // Its reservations must outlast it, or the target would take the paused node's writes again.
    successor.stop();
    let buffer = of_the_paused.buffers(1, KIB).unwrap().remove(0);
    of_the_paused.submit(Operation::put(b"late", buffer, KIB));
    of_the_paused.submit(Operation::stat(b"newer"));
    of_the_paused.flush();
    paused.process.signal(Signal::CONT);
    for _ in 0..2 {
        assert_eq!(of_the_paused.wait().unwrap().result.unwrap_err().kind(), ErrorKind::Unavailable);
    }
    wait_for("it to take the drives back", || {
        let is_back = |drive: &DriveStatus| drive.state == DriveState::Ok && drive.remounts == 1;
        of_the_paused.status().unwrap().drives().all(is_back).then_some(())
    });
    ledger.verify(&mut of_the_paused);
    paused.stop();
}

#[test]
fn a_second_node_is_refused_by_an_spdk_target_and_a_dead_or_paused_one_is_shut_out() {
    let _target = SpdkTarget::start();
    // Its connections outlast the pause, so that only the reservation stops it.
    only_one_serves(&site_on(&Target::DRIVES, 1, "io_timeout = '5m'"), &site_on(&Target::DRIVES, 1, ""), 0);
}

#[test]
fn a_node_on_the_kernel_s_driver_reserves_its_namespaces_of_an_spdk_target_too() {
    let (_target, host) = (SpdkTarget::start(), KernelHost::connect());
    only_one_serves(&site_on(&host.drives(), 1, ""), &site_on(&Target::DRIVES, 1, ""), 0);

    // The commands of docs/faults.md.
    let drive = host.drives()[0];
    shell(&format!(
        "nvme resv-register {drive} --rrega=2 --iekey --nrkey=1 || nvme resv-register {drive} --nrkey=1
        nvme resv-release {drive} --rrela=1 --crkey=1"
    ));
    assert!(shell(&format!("nvme resv-report {drive} --eds | tr -s ' '")).contains("rtype : 0"));
    drop(host);
}

/// More often than a faulty drive may fail.
fn recovers_after_each_silence(target: &SpdkTarget, site: &Site) {
    format(site);
    let server = Server::start(site.folder.path());
    let mut client = server.client(Options::new());
    let witnesses = Witnesses::store(&mut client);
    for times in 1..=5 {
        target.process.signal(Signal::STOP);
        for key in &witnesses.keys {
            let error = wait_for("the lease to end", || client.stat(key).err());
            assert!(
                error.kind() == ErrorKind::Unavailable && error.to_string().contains("reservation"),
                "{error}"
            );
        }
        target.process.signal(Signal::CONT);
        wait_for("both to come back", || {
            client.status().unwrap().drives().all(|drive| drive.remounts == times).then_some(())
        });
        (0..2).for_each(|drive| witnesses.assert_serves(&mut client, drive));
    }
    server.stop();
}

#[test]
fn spdk_recovers_its_drives_whenever_their_leases_have_run_out() {
    recovers_after_each_silence(&SpdkTarget::start(), &site_on(&Target::DRIVES, 1, "io_timeout = '5m'"));
}

#[test]
fn uring_recovers_the_drives_of_an_spdk_target_whenever_their_leases_have_run_out() {
    let (target, host) = (SpdkTarget::start(), KernelHost::connect());
    recovers_after_each_silence(&target, &site_on(&host.drives(), 1, ""));
    drop(host);
}

#[test]
fn an_owner_page_keeps_a_second_node_off_an_spdk_node_s_target_that_has_no_reservations() {
    let _target = Target::on_files();
    only_one_serves(&site_on(&Target::DRIVES, 1, "io_timeout = '5m'"), &site_on(&Target::DRIVES, 1, ""), 2);
}

#[test]
fn a_node_on_the_kernel_s_driver_and_one_on_spdk_heed_each_other_s_owner_page() {
    let (_target, host) = (Target::on_files(), KernelHost::connect());
    only_one_serves(&site_on(&host.drives(), 1, ""), &site_on(&Target::DRIVES, 1, ""), 2);
}

#[test]
fn a_node_on_a_volume_keeps_an_spdk_node_off_the_namespace_below_it() {
    let (_target, host) = (Target::on_files(), KernelHost::connect());
    let table = format!("0 $(blockdev --getsz {0}) linear {0} 0", host.drives()[0]);
    shell(&format!("dmsetup create whole --noudevsync --table \"{table}\""));
    let _volume = Undo("dmsetup remove whole --noudevsync".to_owned());
    let (first, second) = (site_on(&["/dev/dm-0"], 1, ""), site_on(&Target::DRIVES[..1], 1, ""));
    format(&first);
    let server = Server::start(first.folder.path());
    run(&mut nvmerail(second.folder.path(), &["serve", "-c", "node.toml"]))
        .failed(1, &["another node has reserved it"]);
    server.stop();
}
