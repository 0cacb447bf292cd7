//! A write that ended as "outcome unknown" never undoes one that began after that.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, RwLock};
use std::thread;
use std::time::Duration;

use common::fixture::{MIB, Site, assert_holds, random_bytes, scaffold};
use common::program::wait_for;
use nvmerail::client::{Client, Error, ErrorKind, Options};
use nvmerail::node::Node;

/// A client behind a proxy, which passes nothing on to the node while `handshake` is locked.
struct Proxied {
    client: Client,
    handshake: Arc<RwLock<()>>,
    /// The proxy's end of the client's connection.
    near: TcpStream,
}

fn proxied(node: &Node, timeout: Duration) -> Proxied {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", listener.local_addr().unwrap());
    let (handshake, port) = (Arc::new(RwLock::new(())), node.addresses()[0].port());
    let held = Arc::clone(&handshake);
    let proxy = thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(("127.0.0.1", port)).unwrap());
        let [mut from_client, mut to_client, mut from_node] =
            [&near, &near, &far].map(|end| end.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from_node, &mut to_client));
        thread::spawn(move || {
            let mut bytes = vec![0; MIB];
            while let Ok(count @ 1..) = from_client.read(&mut bytes) {
                drop(held.read());
                (&far).write_all(&bytes[..count]).unwrap();
            }
            // The node must learn of the end only after it has had time to act on what came before.
            thread::sleep(Duration::from_millis(300));
            far.shutdown(Shutdown::Both)
        });
        near
    });
    let client = Client::connect_with(&url, Options::new().single_connection().timeout(timeout)).unwrap();
    Proxied { client, handshake, near: proxy.join().unwrap() }
}

fn sum(node: &Node, of: fn(&nvmerail::client::Activity) -> u64) -> u64 {
    node.status().workers().map(|worker| of(&worker.activity)).sum()
}

#[test]
fn a_write_that_a_proxy_held_past_its_timeout_or_a_reset_stays_undone() {
    type Write = fn(&mut Client) -> Result<(), Error>;
    let writes: [Write; 2] =
        [|client| client.put("k", b"old").map(drop), |client| client.delete("k").map(drop)];
    let site = Site::new(&scaffold());
    let (node, mut other) = site.start();
    let connections = sum(&node, |done| done.connections);
    for (write, is_reset) in [(writes[0], false), (writes[1], false), (writes[0], true)] {
        let Proxied { mut client, handshake, near } =
            proxied(&node, Duration::from_secs(if is_reset { 60 } else { 1 }));
        let (held, late_before) = (handshake.write().unwrap(), sum(&node, |done| done.late_writes));
        let error = thread::scope(|scope| {
            let writing = scope.spawn(|| write(&mut client).unwrap_err());
            if is_reset {
                thread::sleep(Duration::from_millis(200));
                near.shutdown(Shutdown::Both).unwrap();
            }
            writing.join().unwrap()
        });
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
        other.put("k", b"new").unwrap();
        drop(held);
        wait_for("the held connection to end", || {
            (sum(&node, |done| done.connections) == connections).then_some(())
        });
        assert_holds(&mut other, "k", b"new");
        assert_eq!(sum(&node, |done| done.late_writes), late_before + 1);
    }
}

#[test]
fn a_write_that_is_only_slow_is_renewed_and_stored() {
    let site = Site::new(&scaffold());
    let (node, mut other) = site.start();
    let (Proxied { mut client, handshake, .. }, value) =
        (proxied(&node, Duration::from_secs(60)), random_bytes(1, 3 * MIB));
    let held = handshake.write().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| client.put("k", &value).unwrap());
        thread::sleep(Duration::from_secs(2));
        drop(held);
    });
    assert_holds(&mut other, "k", &value);
    assert!(sum(&node, |done| done.late_writes) > 0);
}
