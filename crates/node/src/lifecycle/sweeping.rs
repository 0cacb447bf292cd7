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
use nvmerail_client::{Client, Options, Sweeper};
use nvmerail_proto::config::{Address, Scheme, Token};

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
    let Some(address) = own_address(&reporter.shards()[0], &node.addresses) else { return Ok(None) };
    let options = Options::new().single_connection().rdma(config.rdma).token(token);
    let (timeout, waker) = (config.upload_timeout, control.new_waker()?);
    let own_shards = Vec::from_iter(reporter.shards().iter().map(|state| state.assignment.number));
    let began_empty = reporter.shards().iter().all(|state| state.shard.key_count() == Ok(0));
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
            let (began, stop) = (Instant::now(), Arc::clone(&control));
            let outcome =
                Client::connect_with(&address.to_string(), options.clone()).and_then(|mut client| {
                    client.interrupt_when(move || stop.is_stopping());
                    sweeper.pass(&mut client, &own_shards)
                });
            pause = timeout / PASSES_PER_TIMEOUT;
            match outcome {
                // What is slow in a pass that fails is the wait for a node that is down.
                Ok(()) => (pause, has_warned) = (pause.max(began.elapsed() * REST), false),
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

/// Of a transport that every shard of the cluster has, and TCP if it can be.
fn own_address(state: &ShardState, listening: &[Address]) -> Option<Address> {
    let is_everywhere = |scheme| {
        state
            .assignment
            .map
            .shards()
            .iter()
            .all(|shard| shard.addresses.iter().any(|other| other.scheme() == scheme))
    };
    let own = state
        .assignment
        .shard()
        .addresses
        .iter()
        .filter(|address| address.is_native() && !listening.is_empty());
    own.min_by_key(|address| (!is_everywhere(address.scheme()), address.scheme() != Scheme::Tcp)).cloned()
}
