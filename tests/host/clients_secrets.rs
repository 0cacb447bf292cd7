//! Nothing is served without the token, and no client sees another's bytes.

use std::fs;

use common::fixture::{KIB, MIB, assert_holds};
use common::program::Server;
use common::raw::{Raw, TOKEN, head, kind, op, request, signature};
use nvmerail::client::Options;

use crate::clients::guarded_site;

const SECRET: u8 = 0xa7;
const CORRUPT: u8 = 7;

/// What a client sends in place of its proof.
type WayIn<'a> = &'a dyn Fn(&Raw) -> Vec<u8>;

#[test]
fn without_the_token_nothing_is_read_written_or_listed() {
    let site = guarded_site(1);
    let mut server = Server::start(site.folder.path());
    let (url, mut client) = (server.url(), server.client(Options::new()));
    client.put("guarded", b"treasure").unwrap();
    let overheard = Raw::open(&url, 0).proof(TOKEN);
    let ways_in: [WayIn; 8] = [
        &|_| Vec::new(),
        &|raw| raw.proof("open barley"),
        &|raw| raw.proof(""),
        &|_| overheard.clone(),
        &|raw| [raw.proof("open barley"), raw.proof(TOKEN)].concat(),
        &|raw| head(kind::PROOF, &signature(TOKEN, &raw.greetings, "node"), 0),
        &|raw| head(kind::PROOF, &signature(TOKEN, &raw.greetings, "client")[..1], 0),
        &|_| head(kind::PROOF, &[], 0),
    ];
    for asked in [
        request(0, op::GET, b"guarded", MIB),
        request(0, op::STAT, b"guarded", 0),
        request(0, op::PUT, b"guarded", 0),
        request(0, op::DELETE, b"guarded", 0),
        request(0, op::LIST, b"", 100),
        request(0, op::STATUS, b"", 0),
    ] {
        for way_in in ways_in {
            let raw = Raw::greeted(&url, 0);
            raw.send(&[way_in(&raw), asked.clone(), raw.proof(TOKEN), asked.clone()].concat());
            let answers = raw.rest();
            assert!(
                matches!(&answers[..], [only] if only.kind == kind::DENIED && only.message.is_empty()),
                "{answers:?}"
            );
        }
        let (no_hello, no_such_worker) = (Raw::silent(&url), Raw::greeted(&url, 9));
        no_hello.send(&asked);
        assert_eq!((no_hello.take(48).unwrap()[10], no_hello.take(1)), (1, None));
        no_such_worker.send(&[no_such_worker.proof(TOKEN), asked].concat());
        assert_eq!((no_such_worker.greetings[48 + 10], no_such_worker.take(1)), (2, None));
    }
    let did = client.status().unwrap().workers().next().unwrap().activity.clone();
    assert_eq!((did.gets, did.puts, did.deletes), (0, 1, 0));
    assert_holds(&mut client, "guarded", b"treasure");
    server.process.wait_for_log("did not prove the token");
    assert!(!server.process.log().contains(TOKEN));
}

/// Uploads that fail their digests pass through the arena and must never reach a drive.
fn fill_arena_with_secrets(raw: &mut Raw, size: usize) {
    for (len, count) in [(MIB, 16), (size.next_multiple_of(4 * KIB).min(MIB), 8), (3 * KIB, 8)] {
        let inline = vec![SECRET; if len <= 4 * KIB { len } else { 0 }];
        let put = |id| [request(id, op::PUT, &[SECRET; 100], len), inline.clone()].concat();
        raw.send(&(0..count).flat_map(put).collect::<Vec<_>>());
        let mut left = count;
        while left > 0 {
            let frame = raw.frame().unwrap();
            if frame.kind == kind::PULL {
                raw.send(&[head(kind::DATA, &frame.message, len), vec![SECRET; len]].concat());
            } else {
                assert_eq!(frame.status(), CORRUPT);
                left -= 1;
            }
        }
    }
}

fn has_secret(bytes: &[u8]) -> bool {
    bytes.chunks_exact(8).any(|chunk| chunk == [SECRET; 8])
}

#[test]
fn no_byte_of_another_request_reaches_the_wire_or_a_drive() {
    let site = guarded_site(1);
    let server = Server::start(site.folder.path());
    let (mut owner, mut reader) = (Raw::open(&server.url(), 0), Raw::open(&server.url(), 0));
    let mut writer = server.client(Options::new());
    for size in [1, 3900, 4 * KIB + 1, 64 * KIB + 1, MIB - 100, MIB + 1] {
        let (key, value) = (format!("plain/{size}"), vec![1; size]);
        fill_arena_with_secrets(&mut owner, size);
        writer.put(&key, &value).unwrap();
        for asked in [op::GET, op::LIST, op::STATUS] {
            fill_arena_with_secrets(&mut owner, size);
            reader.send(&request(0, asked, if asked == op::STATUS { b"" } else { key.as_bytes() }, 2 * MIB));
            // Every byte on the wire is parsed as part of a frame, so none can hide between them.
            let mut payload = Vec::new();
            loop {
                let reply = reader.expect(kind::REPLY);
                assert_eq!(
                    (reply.status(), reply.message.len()),
                    (0, 36 + 4 * usize::from(reply.message[7]))
                );
                assert!(!has_secret(&reply.message));
                payload.extend(reply.payload);
                if reply.message[6] == 0 {
                    break;
                }
            }
            match asked {
                op::GET => assert!(payload == value),
                op::LIST => assert_eq!(&payload[14..], key.as_bytes()),
                _ => assert!(serde_json::from_slice::<serde_json::Value>(&payload).is_ok()),
            }
        }
    }
    drop((owner, writer));
    server.stop();
    assert_eq!(reader.take(1), None);
    let drives = [0, 1].map(|drive| fs::read(site.folder.path().join(format!("drive-{drive}.img"))).unwrap());
    assert!(drives.iter().any(|drive| drive.chunks(4 * KIB).any(|page| page == [1; 4 * KIB])));
    assert!(!drives.iter().any(|drive| has_secret(drive)));
}
