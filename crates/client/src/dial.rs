//! Making one connection, and fetching the node's map if it is not the one that is known. It blocks.

use std::io;

use crate::job::Job;
use crate::network::Network;
use crate::session::ClientSession;
use crate::{Buffer, ErrorKind, Operation};
use nvmerail_net::{Call, ConnectionError};
use nvmerail_proto::config::{ClusterMap, Fingerprint, MapVersion};
use nvmerail_proto::limits::{CHUNK, PAGE, narrow};
use nvmerail_proto::wire::{Malformed, Op, Welcome};
use nvmerail_sys::host::wake::Watch;

#[derive(Clone, Copy)]
pub enum Known {
    Nothing,
    /// That of a node which is in no cluster.
    Map(Fingerprint),
    /// Any of a cluster's maps will do, since a later one is fetched beside the traffic.
    Cluster(MapVersion),
}

pub struct Reached {
    pub(super) session: ClientSession,
    pub(super) welcome: Welcome,
    /// Set if it differs from the known one.
    pub map: Option<ClusterMap>,
}

pub fn dial(network: &dyn Network, call: &Call, known: Known) -> Result<Reached, ConnectionError> {
    let (connection, welcome) = network.dial(call)?;
    let mut session = ClientSession::new(connection, &welcome, network.now());
    let map = match known {
        Known::Map(known) if known == welcome.map && welcome.version.is_none() => None,
        Known::Cluster(known) if welcome.version.is_some_and(|own| own.cluster == known.cluster) => None,
        Known::Nothing if welcome.is_alone => Some(ClusterMap::own([vec![call.address.clone()]])),
        _ => Some(fetch_map(network, &mut session, call, PAGE)?),
    };
    if map.as_ref().is_some_and(|map| welcome.shard >= map.shards().len()) {
        return Err(Malformed("the shard is not in its own map").into());
    }
    Ok(Reached { session, welcome, map })
}

fn fetch_map(
    network: &dyn Network,
    session: &mut ClientSession,
    call: &Call,
    capacity: usize,
) -> Result<ClusterMap, ConnectionError> {
    let buffer = Buffer::allocate(1, capacity).map_err(io::Error::other)?.remove(0);
    let (job, now) = (Job::new(Operation::new(Op::Map, b"", Some(buffer)), true), network.now());
    session.prepare(&job)?;
    session.submit(job, call.deadline.saturating_duration_since(now), now);
    let mut reply = None;
    let (buffer, result) = loop {
        session.connection.arm();
        let moved = session.poll(network, network.now(), |job, result| {
            reply = result.map(|result| (job.buffers.0.into_iter().next(), result))
        })?;
        if let Some(reply) = reply {
            break reply;
        }
        if let (false, Some(deadline)) = (moved, session.deadline()) {
            let mut watch = Watch::default();
            session.connection.watch(&mut watch);
            watch.sleep(deadline.saturating_duration_since(network.now()));
        }
    };
    match result {
        Ok(outcome) => {
            let map = buffer.and_then(|buffer| ClusterMap::decode(&buffer[..outcome.len]));
            Ok(map.ok_or(Malformed("bad cluster map"))?)
        }
        Err(error) if error.kind() == ErrorKind::BufferTooSmall && capacity < CHUNK => {
            let needed = narrow::<usize, _>(error.size.min(CHUNK as u64));
            fetch_map(network, session, call, needed.max(2 * capacity))
        }
        Err(error) => Err(io::Error::other(error).into()),
    }
}
