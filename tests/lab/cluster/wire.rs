//! What passes between two NICs: the traffic class of the packets, and what a pulled cable counts as.

use std::collections::BTreeSet;
use std::io::Read;

use common::fixture::{KIB, Site, assert_holds, connect, random_bytes};
use common::program::{Running, Server, nvmerail, run, wait_for};
use common::scrape::{get, values};
use common::stalled_node::freeze;
use nvmerail::client::{Client, Options, RdmaStatus};
use nvmerail::config::RdmaConfig;
use nvmerail_proto::stats::CLIENT_FAILED_COMPLETIONS;
use rustix::process::Signal;
use socket2::{Domain, Socket, Type};

use crate::guest::{RDMA, Undo, run_on, shell, site_on};
use crate::nics::address;

/// A node on NIC 0, and a client that watches it over TCP.
fn serve(settings: &str) -> (Site, Server, Client) {
    shell("rm -f /tmp/wire.img; truncate -s 64M /tmp/wire.img");
    let mut site = site_on(&["/tmp/wire.img"], 1, &format!("metrics = '127.0.0.1:0'\n{settings}"));
    site.edit(|text| text.replace(RDMA, &format!("{RDMA}\", \"tcp://127.0.0.1:0")));
    run_on(&site, "format").succeeded();
    let server = Server::start(site.folder.path());
    let observer = connect(&server.status.shards[0].listen[1].to_string(), &site.config, Options::new());
    (site, server, observer)
}

fn rdma_status(observer: &mut Client) -> RdmaStatus {
    observer.status().unwrap().shards.remove(0).rdma.unwrap()
}

/// The TOS bytes of the RDMA WRITEs that NIC 0 sends meanwhile.
fn classes_of_writes(meanwhile: impl FnOnce()) -> BTreeSet<u8> {
    const ROCE_PORT: [u8; 2] = 4791_u16.to_be_bytes();
    const WRITE_FIRST_TO_ONLY: std::ops::RangeInclusive<u8> = 6..=10;
    let ip = i32::from(u16::try_from(libc::ETH_P_ALL).unwrap().to_be());
    let mut capture = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), Some(ip.into())).unwrap();
    meanwhile();
    let (mut classes, mut packet) = (BTreeSet::new(), [0; 64]);
    while let Ok(len) = capture.read(&mut packet) {
        let is_udp_from_node =
            len > 28 && packet[0] == 0x45 && packet[9] == 17 && packet[12..16] == [192, 0, 2, 1];
        if is_udp_from_node && packet[22..24] == ROCE_PORT && WRITE_FIRST_TO_ONLY.contains(&packet[28]) {
            classes.insert(packet[1]);
        }
    }
    classes
}

#[test]
fn a_traffic_class_set_on_the_node_alone_is_on_its_writes_and_another_is_counted() {
    let (_site, mut server, mut observer) = serve("rdma.traffic_class = 106");
    let value = random_bytes(1, 16 * KIB);
    observer.put("key", &value).unwrap();
    let classes_with = |server: &Server, own| {
        let mut rdma = RdmaConfig::default();
        rdma.traffic_class = own;
        let mut client = server.client(Options::new().nics([address(1)]).rdma(rdma));
        classes_of_writes(|| assert_holds(&mut client, "key", &value))
    };
    assert_eq!([None, Some(106)].map(|own| classes_with(&server, own)), [[106].into(), [106].into()]);
    assert_eq!(rdma_status(&mut observer).traffic_class_mismatches, 0);
    assert!(!server.process.log().contains("away"), "{}", server.process.log());

    assert_eq!(classes_with(&server, Some(32)), [32].into());
    server.process.wait_for_log("uses traffic class 32");
    let metrics = get(server.status.metrics.unwrap(), "/metrics").1;
    assert_eq!(values(&metrics, "nvmerail_rdma_traffic_class_mismatches_total"), [1.0]);
    server.stop();
}

#[test]
fn a_cable_pulled_under_load_is_counted_at_both_ends_and_fails_qualify() {
    let (site, mut server, mut observer) = serve("rdma.ack_timeout = '200ms'");
    let mut bystander = server.client(Options::new().nics([address(2)]));
    let profile = "time = '4s'\n[network]\ndepth = 2\nworking_set = '2MiB'\ngbit_per_s = 0.001";
    std::fs::write(site.folder.path().join("brief.toml"), profile).unwrap();
    let reach = format!("--server {} --token-file token --nic {}", server.url(), address(1));
    let words = format!("qualify --json --profile brief.toml --timeout 10s {reach}");
    let load = Running::spawn(&mut nvmerail(site.folder.path(), &Vec::from_iter(words.split(' '))));
    let sent = || crate::nics::traffic(0)[0];
    let before = sent();
    wait_for("the load", || (sent() > before + (2 << 20)).then_some(()));

    // Requests gather at the frozen node, so it is sure to have replies to send once the cable is out.
    let cable = Undo("ip link set port0 up".to_owned());
    freeze(&server.process);
    shell("sleep 0.5; ip link set port0 down");
    server.process.signal(Signal::CONT);
    assert!(bystander.put("key", b"value").is_err());
    assert_eq!(CLIENT_FAILED_COMPLETIONS.read().get("retry_exc_err"), Some(&1));
    wait_for("the node to give up", || rdma_status(&mut observer).failed_completions.remove("retry_exc_err"));
    drop(cable);

    server.process.wait_for_log("failed with retry_exc_err");
    assert!(!server.process.log().contains("wr_flush_err"));
    let metrics = get(server.status.metrics.unwrap(), "/metrics").1;
    assert!(values(&metrics, "nvmerail_rdma_failed_completions_total retry_exc_err")[0] >= 1.0);
    let tcp = server.status.shards[0].listen[1].to_string();
    let status = run(&mut nvmerail(site.folder.path(), &["status", "-s", &tcp, "--token-file", "token"]));
    assert!(String::from_utf8_lossy(&status.stdout).contains("failed transfers: retry_exc_err"));

    let ended = load.finish().failed(1, &[]);
    let report = ended.json();
    let check =
        report["checks"].as_array().unwrap().iter().find(|check| check["name"] == "rdma_errors").unwrap();
    let detail = check["detail"].as_str().unwrap();
    println!("{detail}");
    assert!(
        check["status"] == "fail" && detail.contains("the node: retry_exc_err"),
        "{check}\n{}",
        ended.stderr
    );
    server.stop();
}
