//! Zero-copy sends between two virtio NICs. The node has a network namespace of its own, or Linux would use loopback.

use std::process::Command;

use common::fixture::{KIB, MIB, Site, assert_holds, random_bytes};
use common::program::{Server, program_path, wait_for};
use common::raw::{Raw, TOKEN, kind, op, request};
use common::resp::{Redis, encode};
use nvmerail::client::{Activity, Client, Options};
use socket2::SockRef;

use crate::guest::{RDMA, run_on, shell, site_on};

const VALUE: usize = 2 * MIB + 100 * KIB;

fn site(settings: &str) -> Site {
    shell(
        "rm -f /tmp/zero.img; truncate -s 64M /tmp/zero.img
        [ ! -e /run/netns/node ] || exit 0
        rdma link delete rxe0; ip netns add node; ip link set lab0 netns node
        ip -n node address add 192.0.2.1/24 dev lab0; ip -n node link set lab0 up",
    );
    let mut site = site_on(&["/tmp/zero.img"], 1, &format!("insecure = true\n{settings}"));
    std::fs::write(site.folder.path().join("token"), TOKEN).unwrap();
    site.edit(|text| {
        text.replace(RDMA, "tcp://192.0.2.1:0\", \"redis://192.0.2.1:0").replace("32MiB", "12MiB")
    });
    run_on(&site, "format").succeeded();
    site
}

fn serve(site: &Site, wrapper: &[&str]) -> Command {
    let mut command = Command::new("ip");
    command.current_dir(site.folder.path()).args(["netns", "exec", "node"]).args(wrapper);
    command.args([program_path(), "serve", "-c", "node.toml", "--json"]);
    command
}

fn activity(client: &mut Client) -> Activity {
    client.status().unwrap().workers().next().unwrap().activity.clone()
}

/// Each asks for a value, and leaves most of it in the node's socket.
fn stalled(server: &Server, count: usize) -> Vec<Raw> {
    let stall = |_| {
        let raw = Raw::open(&server.url(), 0);
        SockRef::from(&raw.socket).set_recv_buffer_size(64 * KIB).unwrap();
        raw.send(&request(0, op::GET, b"wanted", VALUE));
        wait_for("its first bytes", || raw.has_bytes().then_some(()));
        raw
    };
    (0..count).map(stall).collect()
}

#[test]
fn clients_that_stall_get_their_own_bytes_and_hold_up_no_other() {
    let site = site("tcp.zero_copy = true");
    let server = Server::of(site.folder.path(), &mut serve(&site, &[]));
    let (mut client, wanted, other) =
        (server.client(Options::new()), random_bytes(1, VALUE), random_bytes(2, VALUE));
    client.put("wanted", &wanted).unwrap();
    client.put("other", &other).unwrap();
    let all_but_the_tails_are_lent = |client: &mut Client| {
        let before = activity(client).zero_copy_bytes;
        assert_holds(client, "other", &other);
        (activity(client).zero_copy_bytes - before > VALUE as u64 * 9 / 10).then_some(())
    };
    wait_for("a zero-copy send", || all_but_the_tails_are_lent(&mut client));

    let before = activity(&mut client).zero_copy_bytes;
    let mut redis = Redis::among(&server.status.shards[0].listen);
    redis.send(&encode(&["GET", "wanted"]));
    wait_for("a zero-copy send to it", || (activity(&mut client).zero_copy_bytes > before).then_some(()));
    let mut waiting = stalled(&server, 3);
    // These reuse every buffer that the node takes to be free.
    (0..3).for_each(|_| assert_holds(&mut client, "other", &other));
    assert!(redis.reply() == common::resp::Reply::Bulk(wanted.clone()));
    for raw in &mut waiting {
        assert!(Vec::from_iter((0..3).flat_map(|_| raw.expect(kind::REPLY).payload)) == wanted);
    }

    // More than the arena has buffers.
    let crowd = stalled(&server, 14);
    assert_holds(&mut client, "other", &other);
    drop(crowd);
    wait_for("their buffers to come back", || all_but_the_tails_are_lent(&mut client));
    let _left_waiting = stalled(&server, 1);
    server.stop();
}

#[test]
fn what_is_sent_again_after_an_outage_is_still_the_value() {
    let site = site("tcp.zero_copy = true");
    let server = Server::of(site.folder.path(), &mut serve(&site, &[]));
    let (mut client, wanted) = (server.client(Options::new()), random_bytes(1, 200 * KIB));
    client.put("wanted", &wanted).unwrap();
    client.put("other", &random_bytes(2, 200 * KIB)).unwrap();
    assert_holds(&mut client, "wanted", &wanted);
    let mut raw = Raw::open(&server.url(), 0);
    let port = raw.socket.local_addr().unwrap().port();

    // The node's packets to this one client are lost.
    let rule = format!("ipproto tcp dport {port} blackhole");
    shell(&format!("ip -n node rule add {rule}; ip -n node route flush cache"));
    let before = activity(&mut client).zero_copy_bytes;
    raw.send(&request(0, op::GET, b"wanted", wanted.len()));
    wait_for("the send", || (activity(&mut client).zero_copy_bytes > before).then_some(()));
    (0..3).for_each(|_| _ = client.get("other").unwrap().unwrap());
    assert!(!raw.has_bytes());
    shell(&format!("ip -n node rule delete {rule}"));
    assert!(raw.expect(kind::REPLY).payload == wanted);
    server.stop();
}

#[test]
fn with_a_low_memlock_limit_auto_copies_and_says_so_and_true_fails() {
    let limited = ["prlimit", "--memlock=20971520", "setpriv", "--bounding-set=-ipc_lock"];
    let words = ["the memlock limit is 20 MiB", "raise it to 28 MiB"];
    common::program::run(&mut serve(&site("tcp.zero_copy = true"), &limited)).failed(2, &words);

    let site = site("uring.fixed_buffers = true");
    let server = Server::of(site.folder.path(), &mut serve(&site, &limited));
    let notes = &server.status.notes;
    assert!(notes.iter().any(|note| words.iter().all(|word| note.contains(word))), "{notes:?}");
    let (mut client, value) = (server.client(Options::new()), random_bytes(1, MIB));
    client.put("key", &value).unwrap();
    assert_holds(&mut client, "key", &value);
    assert_eq!(activity(&mut client).zero_copy_bytes, 0);
    server.stop();
}

#[test]
fn true_fails_if_the_arena_is_too_small_to_lend_from() {
    let mut site = site("tcp.zero_copy = true");
    site.edit(|text| text.replace("12MiB", "4MiB"));
    common::program::run(&mut serve(&site, &[])).failed(2, &["tcp.zero_copy", "raise `memory.per_worker`"]);
}
