//! Reaching the nodes that a map lists.
//!
//! A node serves by no map but etcd's. It asks its peers only for reasons not to serve: that it has been removed,
//! that they have another token, or that etcd lacks a map which they have seen.

use std::sync::Arc;
use std::time::Duration;

use super::ClusterState;
use nvmerail_client::{Client, Error, Options};
use nvmerail_proto::config::{Address, Scheme};
use nvmerail_sys::host::random;

/// Enough that one is likely to answer while several are down.
pub const PEERS_TO_ASK: usize = 8;
/// Nodes that start together wait this long for each other.
const TIMEOUT: Duration = Duration::from_secs(1);

/// How one node asks the others.
pub struct Peers {
    pub own_name: String,
    pub options: Options,
}

impl ClusterState {
    /// It connects to a shard only when that is needed, over TCP if all have it. `None` if there are no nodes.
    pub fn client(&self, options: &Options) -> Result<Option<Client>, Error> {
        let is_everywhere = |address: &&Address| {
            self.members()
                .all(|(_, shard)| shard.addresses.iter().any(|other| other.scheme() == address.scheme()))
        };
        let Some((number, first)) = self.members().next() else { return Ok(None) };
        let native = first.addresses.iter().filter(|address| address.is_native());
        let seed = native.min_by_key(|address| (!is_everywhere(address), address.scheme() != Scheme::Tcp));
        let options = options.clone().single_connection();
        let client = |seed: &Address| {
            Client::with_map(Arc::new(options.dialer()), &self.assignment(number), seed.clone(), &options)
        };
        seed.map(client).transpose()
    }
}

impl Peers {
    /// Asks up to `most` shards of other nodes at once for their maps, and gives each node's name with its answer.
    pub fn ask<'a>(
        &self,
        map: &'a ClusterState,
        most: usize,
    ) -> Vec<(&'a str, Result<Option<ClusterState>, Error>)> {
        let mut others = Vec::from_iter(map.members().filter(|(_, shard)| shard.node != self.own_name));
        others.sort_by_cached_key(|_| random::<8>());
        let options = self.options.clone().timeout(TIMEOUT);
        let ask = |number| {
            let document = map.client(&options)?.map(|mut client| client.cluster_document(Some(number)));
            Ok(document.transpose()?.and_then(|bytes| ClusterState::decode(&bytes).ok()))
        };
        std::thread::scope(|scope| {
            let chosen = others.into_iter().take(most);
            let asking = Vec::from_iter(
                chosen.map(|(number, shard)| (&*shard.node, scope.spawn(move || ask(number)))),
            );
            asking
                .into_iter()
                .map(|(node, thread)| (node, thread.join().expect("a client does not panic")))
                .collect()
        })
    }
}
