//! The thread that frees the parts of files which no key names. It is a client of its own node, because a
//! file's key, record and parts may each lie on another.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::Instant;

use super::Node;
use super::control::spawn;
use super::error::Cause;
use crate::config::Config;
use crate::worker::ShardState;
use nvmerail_client::{Client, Error, Options, Sweeper};
use nvmerail_proto::config::{Address, MapShard, Scheme, Token};
use nvmerail_proto::slots::SlotSet;
use nvmerail_sys::host::nic::Interface;

const PASSES_PER_TIMEOUT: u32 = 6;
/// A pass lists every key, so it is followed by a pause of at least this many times its length.
const REST: u32 = 50;

/// `None` if the node has no listener that could take a file.
pub(super) fn spawn_sweeper(
    config: &Config,
    token: Option<Token>,
    node: &Node,
) -> Result<Option<JoinHandle<()>>, Cause> {
    let (reporter, control) = (Arc::clone(&node.reporter), Arc::clone(&node.control));
    let addresses = own_addresses(&reporter.shards()[0], &reporter.status().shards[0].listen);
    if addresses.is_empty() || node.addresses.is_empty() {
        return Ok(None);
    }
    let options = Options::new().single_connection().rdma(config.rdma).token(token);
    let (timeout, waker) = (config.upload_timeout, control.new_waker()?);
    let own_shards = Vec::from_iter(reporter.shards().iter().map(|state| state.routing().assignment.number));
    let began_empty = reporter.shards().iter().all(|state| state.shard.key_count(&SlotSet::all()) == Ok(0));
    let run = move |_: &_| {
        let (mut sweeper, mut pause, mut has_warned) =
            (Sweeper::new(timeout), timeout / PASSES_PER_TIMEOUT, false);
        loop {
            control.pause(&waker, pause);
            if control.is_stopping() {
                return;
            }
            let has_seen_uploads =
                reporter.shards().iter().any(|state| state.has_seen_uploads.load(Ordering::Relaxed));
            if !has_seen_uploads && (began_empty || !sweeper.is_needed()) {
                continue;
            }
            let stop = Arc::clone(&control);
            let outcome = connect(&addresses, &options).and_then(|mut client| {
                let began = Instant::now();
                client.interrupt_when(move || stop.is_stopping());
                sweeper.pass(&mut client, &own_shards).map(|()| began.elapsed())
            });
            pause = timeout / PASSES_PER_TIMEOUT;
            match outcome {
                // What is slow in a pass that fails is the wait for a node that is down.
                Ok(took) => (pause, has_warned) = (pause.max(took * REST), false),
                Err(_) if control.is_stopping() => return,
                Err(error) if has_seen_uploads && !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!(
                        "some parts of deleted or unfinished files may not be freed for now: {error}"
                    );
                }
                Err(_) => {}
            }
        }
    };
    spawn("sweeper".to_owned(), &node.control, run).map(Some)
}

/// First those of a transport that every shard of the cluster has, and among those TCP.
fn own_addresses(state: &ShardState, listen: &[Address]) -> Vec<Address> {
    let map = Arc::clone(&state.routing().assignment.map);
    let is_everywhere = |scheme| {
        let has_it = |shard: &MapShard| shard.addresses.iter().any(|other| other.scheme() == scheme);
        map.members().all(|number| has_it(&map.shards()[number]))
    };
    let mut own = listen.to_vec();
    own.retain(Address::is_native);
    own.sort_by_key(|address| (!is_everywhere(address.scheme()), address.scheme() != Scheme::Tcp));
    own
}

/// Through the first address that works. RDMA cannot connect to a wildcard, so there it tries each of the machine's.
fn connect(addresses: &[Address], options: &Options) -> Result<Client, Error> {
    let interfaces = Interface::all().unwrap_or_default();
    let behind_wildcards = addresses.iter().filter(|address| address.is_wildcard()).flat_map(|wildcard| {
        interfaces.iter().map(|nic| Address::new(wildcard.scheme(), (nic.address, wildcard.port()).into()))
    });
    let attempt = |address: &Address| Client::connect_with(&address.to_string(), options.clone());
    let others = addresses[1..].iter().cloned().chain(behind_wildcards);
    attempt(&addresses[0])
        .or_else(|first| others.into_iter().find_map(|other| attempt(&other).ok()).ok_or(first))
}
