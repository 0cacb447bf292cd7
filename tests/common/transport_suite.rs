//! What a client must be able to do over every transport.

use std::collections::BTreeSet;
use std::time::Duration;

use nvmerail::client::{
    Buffer, Client, Condition, ErrorKind, Expiry, MAX_BUFFERS, MAX_KEY, Operation, Options, Version,
};
use nvmerail::config::Token;
use nvmerail::node::Node;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::fixture::{EDGE_SIZES, KIB, MIB, Site, assert_holds, connect, random_bytes, scaffold};
use crate::program::wait_for;

pub fn check(listen: &str) {
    let mut site = Site::new(&scaffold().drive_size(48 << 20).listen([listen.parse().unwrap()]));
    let token = site.folder.path().join("secret");
    std::fs::write(&token, "open sesame\n").unwrap();
    site.config.token_file = Some(token);
    let (node, mut client) = site.start();
    for case in [
        every_size_reads_back,
        a_range_is_exactly_those_bytes,
        a_key_is_any_bytes_within_the_limits,
        conditions_decide_by_version,
        a_value_expires_when_its_last_write_says,
        a_listing_has_each_key_with_the_prefix_once,
        a_small_buffer_is_refused_untouched_with_the_size_needed,
        a_read_leaves_the_rest_of_its_buffer_and_its_neighbours_alone,
        ten_times_the_credits_all_complete_into_their_own_buffers,
        a_value_moves_between_any_two_sets_of_the_caller_s_buffers,
        an_event_loop_needs_only_the_descriptor,
    ] {
        case(&mut client);
    }
    assert!(client.status().unwrap().workers().all(|worker| worker.activity.gets > 0));
    drop(client);
    only_the_right_token_opens_a_connection(&node);
    a_connection_may_name_its_worker(&node, &site);
    a_client_that_leaves_in_mid_transfer_costs_nothing(&node, &site);
    a_client_outlives_a_restart(node, site);
}

fn every_size_reads_back(client: &mut Client) {
    for size in EDGE_SIZES {
        let value = random_bytes(size as u64, size);
        let version = client.put("sized", &value).unwrap();
        assert_holds(client, "sized", &value);
        let stat = client.stat("sized").unwrap().unwrap();
        assert_eq!((stat.version, stat.size), (version, size as u64));
    }
    assert!(client.delete("sized").unwrap() && !client.delete("sized").unwrap());
    assert_eq!((client.get("sized").unwrap(), client.stat("sized").unwrap()), (None, None));
}

fn a_value_expires_when_its_last_write_says(client: &mut Client) {
    let hour = Duration::from_secs(3600);
    let lifetime = |client: &mut Client| client.lifetime("brief").unwrap().unwrap();
    client.put_with("brief", b"small", |put| put.expiring(Expiry::After(hour)).pinned()).unwrap();
    let first = lifetime(client);
    assert!(first.is_pinned() && first.ttl().is_some_and(|left| left > hour / 2 && left <= hour));
    let buffers = client.buffers(2, MIB).unwrap();
    let version = client
        .call(Operation::put_vectored(b"brief", buffers).expiring(Expiry::Keep))
        .result
        .unwrap()
        .version;
    assert!(lifetime(client).is_pinned() && lifetime(client).expires_at() == first.expires_at());
    assert!(client.expire("brief", Expiry::Never).unwrap() && lifetime(client).ttl().is_none());
    assert_eq!(client.get("brief").unwrap().unwrap().version, version);
    assert!(client.expire("brief", Expiry::After(Duration::from_millis(20))).unwrap());
    wait_for("the value to expire", || client.get("brief").unwrap().is_none().then_some(()));
    assert!(!client.expire("brief", Expiry::Never).unwrap());
}

fn a_range_is_exactly_those_bytes(client: &mut Client) {
    for size in [100, 2 * MIB + 100] {
        let value = random_bytes(1, size);
        client.put("ranged", &value).unwrap();
        let offsets = [0, 1, 64 * KIB - 1, 64 * KIB, MIB - 1, MIB, 2 * MIB, size - 1, size];
        for offset in offsets.into_iter().filter(|&offset| offset <= size) {
            for length in [0, 1, 2, 4 * KIB + 1, 64 * KIB, MIB + 2] {
                let read = client.get_range("ranged", offset as u64, length as u64).unwrap().unwrap();
                assert!(read.bytes == value[offset..size.min(offset + length)], "{length} at {offset}");
                assert_eq!(read.size, size as u64);
            }
        }
        for past in [size as u64 + 1, u64::MAX] {
            assert_eq!(client.get_range("ranged", past, 1).unwrap_err().kind(), ErrorKind::OutOfRange);
        }
    }
}

fn a_key_is_any_bytes_within_the_limits(client: &mut Client) {
    for key in [vec![0], (0..=255).collect(), vec![0xff; MAX_KEY]] {
        let value = random_bytes(key.len() as u64, 4 * KIB);
        client.put(&key, &value).unwrap();
        assert!(client.get(&key).unwrap().unwrap().bytes == value);
        assert!(client.list(&key).any(|entry| entry.unwrap().key == key));
    }
    for key in [Vec::new(), vec![b'k'; MAX_KEY + 1]] {
        assert_eq!(client.put(key, b"").unwrap_err().kind(), ErrorKind::Invalid);
    }
}

fn conditions_decide_by_version(client: &mut Client) {
    let never = Condition::IfVersion(Version::from_u64(1));
    assert_eq!(client.put_if("cas", b"", never).unwrap_err().kind(), ErrorKind::ConditionFailed);
    let first = client.put_if("cas", b"1", Condition::IfAbsent).unwrap();
    let second = client.put_if("cas", b"2", Condition::IfVersion(first)).unwrap();
    let stale = Condition::IfVersion(first);
    for refused in [
        client.put_if("cas", b"3", Condition::IfAbsent).unwrap_err(),
        client.put_if("cas", &vec![3; MIB], stale).unwrap_err(),
        client.get_range_if("cas", 0, 1, stale).unwrap_err(),
        client.delete_if("cas", stale).unwrap_err(),
    ] {
        assert_eq!((refused.kind(), refused.found().unwrap().version), (ErrorKind::ConditionFailed, second));
    }
    let current = Condition::IfVersion(second);
    assert_eq!(client.get_range_if("cas", 0, 9, current).unwrap().unwrap().bytes, b"2");
    assert!(client.delete_if("cas", current).unwrap());

    for buffer in client.buffers(32, 1).unwrap() {
        client.submit(Operation::put(b"cas", buffer, 1).only(Condition::IfAbsent));
    }
    let winners = std::iter::from_fn(|| client.wait()).filter(|done| done.result.is_ok()).count();
    assert_eq!(winners, 1);
}

fn a_listing_has_each_key_with_the_prefix_once(client: &mut Client) {
    let name = |number| format!("listed/{number:0>900}").into_bytes();
    let keys: BTreeSet<_> = (0..200).map(name).collect();
    for (key, buffer) in keys.iter().zip(client.buffers(200, 1).unwrap()) {
        client.submit(Operation::put(key, buffer, 0));
    }
    assert!(std::iter::from_fn(|| client.wait()).all(|done| done.result.is_ok()));
    let (mut listed, mut cursor) = (Vec::new(), Some(0));
    while let Some(from) = cursor {
        let page = client.list_page("listed/", from, 7).unwrap();
        assert!(page.entries.len() <= 7);
        listed.extend(page.entries.into_iter().map(|entry| entry.key));
        cursor = page.next;
    }
    listed.sort();
    assert!(listed.iter().eq(&keys));
    assert_eq!((client.list("listed/").count(), client.list("listed/x").count()), (200, 0));
}

fn a_small_buffer_is_refused_untouched_with_the_size_needed(client: &mut Client) {
    client.put("roomy", &[1; 10_000]).unwrap();
    let buffer = client.buffers(1, 9_999).unwrap().remove(0);
    client.submit(Operation::get(b"roomy", buffer));
    let done = client.wait().unwrap();
    let error = done.result.unwrap_err();
    assert_eq!((error.kind(), error.found().unwrap().size), (ErrorKind::BufferTooSmall, 10_000));
    assert!(done.buffer.unwrap().iter().all(|&byte| byte == 0));
}

fn a_read_leaves_the_rest_of_its_buffer_and_its_neighbours_alone(client: &mut Client) {
    const UNTOUCHED: u8 = 0x5a;
    let value = random_bytes(2, MIB + 5001);
    client.put("padded", &value).unwrap();
    let mut buffers = client.buffers(3, MIB + 16 * KIB).unwrap();
    for (offset, len) in [(0, 1), (3, 4 * KIB), (3, 4 * KIB + 1), (MIB - 1, 5002), (0, value.len())] {
        buffers.iter_mut().for_each(|buffer| buffer.fill(UNTOUCHED));
        client.submit(Operation::get_range(b"padded", offset as u64, len as u64, buffers.remove(1)));
        let done = client.wait().unwrap();
        buffers.insert(1, done.buffer.unwrap());
        assert!(buffers[1][..done.result.unwrap().len] == value[offset..][..len]);
        let rest = [&buffers[0][..], &buffers[1][len..], &buffers[2][..]];
        assert!(rest.concat().iter().all(|&byte| byte == UNTOUCHED), "{len} at {offset}");
    }
}

fn ten_times_the_credits_all_complete_into_their_own_buffers(client: &mut Client) {
    let values: Vec<_> = (0..8u8).map(|key| random_bytes(key.into(), 700 * usize::from(key))).collect();
    values.iter().zip(0u8..).for_each(|(value, key)| _ = client.put([key], value).unwrap());
    let count = 10 * client.max_in_flight();
    for (buffer, key) in client.buffers(count, 5 * KIB).unwrap().into_iter().zip((0..8).cycle()) {
        client.submit(Operation::get(&[key], buffer).tag(key.into()));
    }
    for _ in 0..count {
        let done = client.wait().unwrap();
        let expected = &values[usize::try_from(done.tag).unwrap()];
        assert!(done.buffer.unwrap()[..done.result.unwrap().len] == expected[..]);
    }
    assert!(client.wait().is_none());
}

/// Every other one shares its memory with the next.
fn buffers_of(bytes: &[u8], each: usize) -> Vec<Buffer> {
    let pair = |bytes: &[u8]| {
        let mut first = Buffer::from(bytes.to_vec());
        let second = first.split_off(each.min(bytes.len()));
        [first, second]
    };
    bytes.chunks(2 * each).flat_map(pair).collect()
}

fn a_value_moves_between_any_two_sets_of_the_caller_s_buffers(client: &mut Client) {
    // With the last, one MiB has more pieces than a send queue holds.
    for (size, gathered, scattered) in
        [(4000, 999, 17), (3 * MIB + 5, MIB + 1, 64 * KIB), (MIB + 9, 5001, 4500)]
    {
        let value = random_bytes(3, size);
        client.submit(Operation::put_vectored(b"vectored", buffers_of(&value, gathered)));
        assert_eq!(client.wait().unwrap().result.unwrap().size, size as u64);
        assert_holds(client, "vectored", &value);
        for offset in [0, 77] {
            let read = Operation::get_vectored(b"vectored", buffers_of(&vec![0; size], scattered));
            client.submit(read.range(offset as u64, u64::MAX));
            let done = client.wait().unwrap();
            assert_eq!(done.result.unwrap().len, size - offset);
            let joined = Vec::from_iter(done.buffers.iter().map(|buffer| &buffer[..])).concat();
            assert!(joined == [&value[offset..], &vec![0; offset]].concat(), "{size} bytes from {offset}");
        }
    }
    client.submit(Operation::put_vectored(b"vectored", buffers_of(&[0; MAX_BUFFERS + 2], 1)));
    let done = client.wait().unwrap();
    assert!(
        done.result.unwrap_err().to_string().contains("at most 256 buffers") && done.buffers.len() == 258
    );
}

fn an_event_loop_needs_only_the_descriptor(client: &mut Client) {
    let is_ready = |client: &mut Client, tv_sec| {
        let mut descriptor = [PollFd::from_borrowed_fd(client.descriptor().unwrap(), PollFlags::IN)];
        rustix::event::poll(&mut descriptor, Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap() == 1
    };
    // It has no connection yet.
    let (mut client, value) = (client.try_clone().unwrap(), random_bytes(4, 6 * MIB));
    for operation in [
        Operation::put(b"polled", value.clone().into(), value.len()),
        Operation::get(b"polled", vec![0; value.len()].into()),
    ] {
        client.submit(operation);
        let done = std::iter::repeat_with(|| {
            assert!(is_ready(&mut client, 100));
            client.poll()
        });
        let done = done.flatten().next().unwrap();
        assert!(done.result.is_ok() && done.buffer.unwrap()[..] == value[..]);
    }
    wait_for("an idle client to leave its loop alone", || (!is_ready(&mut client, 0)).then_some(()));
}

fn only_the_right_token_opens_a_connection(node: &Node) {
    for options in [Options::new(), Options::new().token(Token::new("open barley"))] {
        let refused = Client::connect_with(&node.addresses()[0].to_string(), options).unwrap_err();
        assert!(refused.kind() == ErrorKind::Denied && refused.to_string().contains("token"), "{refused}");
    }
}

fn a_connection_may_name_its_worker(node: &Node, site: &Site) {
    let url = node.addresses()[0].to_string();
    let gets = || node.status().workers().map(|worker| worker.activity.gets).collect::<Vec<_>>();
    let before = gets();
    assert_eq!(connect(&url, &site.config, Options::new().worker(1)).get("absent").unwrap(), None);
    assert_eq!(gets(), [before[0], before[1] + 1]);
    let mut thrifty = connect(&url, &site.config, Options::new().workers(9));
    let before = gets();
    wait_for("its second connection", || {
        assert_eq!(thrifty.get("absent").unwrap(), None);
        (gets()[0] > before[0] && gets()[1] > before[1]).then_some(())
    });
    let options = Options::new().token(site.config.token().unwrap().unwrap()).worker(2);
    assert!(Client::connect_with(&url, options).unwrap_err().to_string().contains("no such worker"));
}

fn a_client_that_leaves_in_mid_transfer_costs_nothing(node: &Node, site: &Site) {
    let free = || node.status().drives().map(|drive| drive.free_bytes).sum::<u64>();
    let before = free();
    let mut client = connect(&node.addresses()[0].to_string(), &site.config, Options::new());
    let mut buffers = client.buffers(4, 8 * MIB).unwrap();
    client.submit(Operation::put(b"abandoned", buffers.remove(0), 8 * MIB));
    buffers.into_iter().for_each(|buffer| client.submit(Operation::get(b"ranged", buffer)));
    client.flush();
    drop(client);
    wait_for("the connections to close", || {
        node.status().workers().all(|worker| worker.activity.connections == 0).then_some(())
    });
    let mut client = connect(&node.addresses()[0].to_string(), &site.config, Options::new());
    // Over RDMA the node may have read the whole value in time.
    wait_for("its space", || client.delete("abandoned").map(|_| (free() == before).then_some(())).unwrap());
}

fn a_client_outlives_a_restart(node: Node, mut site: Site) {
    let mut client = connect(&node.addresses()[0].to_string(), &site.config, Options::new());
    client.put("lasting", b"here").unwrap();
    site.config.shards[0].listen = node.addresses().to_vec();
    node.stop().unwrap();
    assert_eq!(client.get("lasting").unwrap_err().kind(), ErrorKind::Connection);
    let _node = wait_for("the port to come free", || Node::start(&site.config).ok());
    assert_holds(&mut client, "lasting", b"here");
}
